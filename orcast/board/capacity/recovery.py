"""The recovery room's forecast for a scheduling problem, by the engine's method."""

from orcast.engine.recovery.forecast import LIVE_INTERVAL_COUNT, forecast_recovery
from orcast.engine.rooms.case_status import CaseStatus
from orcast.optimization.problem import SchedulingProblem
from orcast.schemas.recovery import RecoveryForecast

_DAY_INTERVAL_COUNT = 28


def forecast_problem_recovery(problem: SchedulingProblem, *, is_whole_day: bool = False) -> RecoveryForecast:
    """Forecast the next four hours or, if `is_whole_day`, 14 hours from the day's first case."""
    site_schedule = problem.build_site_schedule()
    rooms = [(schedule, end) for schedule, end in map(site_schedule.forecast_room, site_schedule.rooms) if end]
    start_time = problem.timestamp
    if is_whole_day and rooms:
        start_time = max(start_time, min(schedule.start_time for schedule, _ in rooms))
    return forecast_recovery(
        problem.site_name,
        problem.site,
        problem.room_model.get_site_parameters(problem.site_name),
        rooms,
        map(CaseStatus.from_update, problem.updates),
        problem.timestamp,
        start_time=start_time,
        interval_count=_DAY_INTERVAL_COUNT if is_whole_day else LIVE_INTERVAL_COUNT,
    )
