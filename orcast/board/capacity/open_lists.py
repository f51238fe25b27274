"""Finds the coming days' lists in which a new case fits."""

from collections.abc import Iterator
from datetime import date, timedelta

from pydantic import Field

from orcast.board.planning.planner import Planner
from orcast.common.errors import OrcastError
from orcast.common.limits import BOOKING_HORIZON_DAYS
from orcast.optimization.add_ons import AddOn, rank_placements
from orcast.optimization.problem import SchedulingProblem
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import MEDIAN_INDEX, Message

# A case fits in a list that, with it, is less likely than this to run past its shift end.
_MAX_OVERRUN_PROBABILITY = 0.5
_MAX_LIST_COUNT = 30
_NEAREST_MISS_COUNT = 3


class OpenList(Message):
    """A room's list on one day, with the new case added last."""

    day: date
    room: str
    expected_start: Instant
    overrun_probability: float = Field(description="That the list then runs past its shift end")
    added_overtime_minutes: float


class OpenLists(Message):
    timezone: str
    estimated_minutes: float = Field(description="The new case's median length")
    fits: bool = Field(description="If false, `lists` has those in which it comes nearest to fitting")
    lists: list[OpenList] = Field(description="By day, and then by `overrun_probability`")


def iter_upcoming_problems(planner: Planner, site_name: str, today: date) -> Iterator[tuple[date, SchedulingProblem]]:
    """Yield each of the `BOOKING_HORIZON_DAYS` days after `today` that has bookings, with its problem."""
    for day in (today + timedelta(days=offset + 1) for offset in range(BOOKING_HORIZON_DAYS)):
        try:
            problem = planner.build_problem_from_bookings(site_name, day)
        except OrcastError:  # the site has no bookings
            continue
        if problem.updates:
            yield day, problem


def find_open_lists(case: AddOn, planner: Planner, today_problem: SchedulingProblem) -> OpenLists:
    """Return the lists after the day of `today_problem` that take the service of `case` and have time for it."""
    site = today_problem.site
    today = site.get_working_day(today_problem.timestamp)
    candidates = [
        OpenList(
            day=day,
            room=placement.room,
            expected_start=placement.expected_start,
            overrun_probability=placement.overrun_probability,
            added_overtime_minutes=placement.added_overtime_minutes,
        )
        for day, problem in iter_upcoming_problems(planner, today_problem.site_name, today)
        for placement in rank_placements(case, problem.build_site_schedule()).rooms
        if not placement.needs_team
    ]
    candidates.sort(key=lambda candidate: candidate.overrun_probability)
    fitting = [candidate for candidate in candidates if candidate.overrun_probability < _MAX_OVERRUN_PROBABILITY]
    return OpenLists(
        timezone=site.timezone.key,
        estimated_minutes=round(case.quantiles[MEDIAN_INDEX]),
        fits=bool(fitting),
        lists=sorted(fitting or candidates[:_NEAREST_MISS_COUNT], key=lambda found: found.day)[:_MAX_LIST_COUNT],
    )
