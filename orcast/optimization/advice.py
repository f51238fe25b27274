"""The messages that describe a move, from the same forecasts as the board."""

import math

from pydantic import Field

from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.models.rooms.sampling import compute_median, compute_quantile
from orcast.optimization.moves import MoveEvaluation, find_constraint_violation
from orcast.optimization.problem import SiteSchedule
from orcast.presentation.text import format_room_label
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message

_REPORTED_LEVELS = (0.1, 0.5, 0.9)
# A move's reason mentions a patient who is needed at least this much earlier than booked.
_MIN_REPORTED_ADVANCE_SECONDS = 1.5 * HOUR


class RoomEnd(Message):
    """A room's end time as the board forecasts it: the median and the 80% interval."""

    room: str
    expected_end: Instant | None = Field(description="Null if it has nothing left to do")
    low: Instant | None
    high: Instant | None
    overtime_from: Instant | None = Field(description="Its first shift end at which it is not relieved")
    overrun_probability: float
    overtime_minutes: float = Field(description="The mean of those still to be worked")


class Advice(Message):
    """A move, with the end times of both rooms before and after it."""

    case_id: str
    room: str
    to_room: str
    swap_with: str | None = Field(description="The case that goes the other way, each taking the other's place")
    ahead_of: str | None = Field(description="The case that it goes before, if it does not go last")
    expected_start: Instant
    saves_minutes: float = Field(description="The mean overtime saved in the two rooms; negative if it adds some")
    reason: str
    objection: str | None = Field(description="Why orcast would not advise it, whatever it saves")
    before: list[RoomEnd]
    after: list[RoomEnd]
    approximate: bool = Field(default=False, description="The board has no model, so these differ from its forecasts")

    @property
    def headline(self) -> str:
        source = format_room_label(self.room)
        target = format_room_label(self.to_room)
        if self.swap_with:
            return f"Swap case {self.case_id} in {source} with case {self.swap_with} in {target}"
        return f"Move case {self.case_id} from {source} to {target}"


def build_advice(evaluation: MoveEvaluation) -> Advice:
    """Return the message that describes `evaluation`."""
    move = evaluation.move
    return Advice(
        case_id=move.case_id,
        room=evaluation.from_room,
        to_room=move.to_room,
        swap_with=move.swap_with,
        ahead_of=move.ahead_of,
        expected_start=to_utc_datetime(round(_get_expected_start(evaluation, move.case_id))),
        saves_minutes=round(evaluation.saving_minutes, 1),
        reason=_format_reason(evaluation),
        objection=find_constraint_violation(evaluation),
        before=[build_room_end(evaluation.before, room) for room in evaluation.rooms],
        after=[build_room_end(evaluation.after, room) for room in evaluation.rooms],
    )


def build_room_end(site_schedule: SiteSchedule, name: str) -> RoomEnd:
    """Return the end time and overtime of the room `name` under `site_schedule`."""
    room = site_schedule.rooms[name]
    end = site_schedule.forecast_room(name).end
    low = median_end = high = None
    if end:
        low, median_end, high = (
            to_utc_datetime(round(compute_quantile(end.end_time_samples, level))) for level in _REPORTED_LEVELS
        )
    return RoomEnd(
        room=name,
        expected_end=median_end,
        low=low,
        high=high,
        overtime_from=to_utc_datetime(room.overtime_start) if room.overtime_start < math.inf else None,
        overrun_probability=end.compute_overrun_probability(room.overtime_start) if end else 0.0,
        overtime_minutes=round(site_schedule.compute_overtime([name]), 1),
    )


def _format_reason(evaluation: MoveEvaluation) -> str:
    """Describe the effect of the move in words. It names no procedure, so an alert can include it."""
    source, target = evaluation.rooms

    def format_outcome(name: str) -> str:
        before, after = (schedule.forecast_room(name).end for schedule in (evaluation.before, evaluation.after))
        if after is None:
            return f"{format_room_label(name)} has nothing left to do"
        outcome = f"{format_room_label(name)} ends at about {evaluation.after.format_time(after.median_end_time)}"
        if before is None:
            return f"{outcome} where it would have stood empty"
        return f"{outcome} instead of {evaluation.before.format_time(before.median_end_time)}"

    probability_before = build_room_end(evaluation.before, source).overrun_probability
    probability_after = build_room_end(evaluation.after, source).overrun_probability
    sentence = f"{format_outcome(source)}, and {format_outcome(target)}"
    if probability_after < probability_before - 0.05:
        change_text = f"from {min(probability_before, 0.99):.0%} to {max(probability_after, 0.01):.0%}"
        sentence += f"; the chance that {format_room_label(source)} overruns falls {change_text}"
    for case_id in evaluation.move.case_ids:
        scheduled_start = evaluation.before.get_case(case_id).status.scheduled_start or -math.inf
        advance_seconds = scheduled_start - _get_expected_start(evaluation, case_id)
        if advance_seconds >= _MIN_REPORTED_ADVANCE_SECONDS:
            hours = round(advance_seconds / (30 * MINUTE)) / 2
            sentence += f". The patient of case {case_id} is needed about {hours:g} hours earlier than booked"
    return f"{sentence}."


def _get_expected_start(evaluation: MoveEvaluation, case_id: str) -> float:
    """Return the median start of a moved case: the board's if it keeps its scheduled start, and else the plan's."""
    site_schedule = evaluation.after
    schedule, end = site_schedule.forecast_room(site_schedule.get_case_room(case_id).name)
    waiting_ids = [case.case_id for case in schedule.waiting]
    if evaluation.move.keeps_start and end and case_id in waiting_ids:
        free_time = max(schedule.running.median_end_time if schedule.running else 0.0, site_schedule.timestamp)
        return end.compute_case_times(free_time)[waiting_ids.index(case_id)][0]
    return compute_median(site_schedule.simulate_case(case_id).start_times)
