"""The notes of a plan: its assumptions, and what it could not check."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from orcast.common.time import MINUTE
from orcast.engine.rooms.case_status import CaseStatus, normalize_surgeon
from orcast.optimization.moves import MoveEvaluation
from orcast.optimization.problem import SiteSchedule
from orcast.presentation.text import format_room_label
from orcast.schemas.forecasts import CaseUpdate

_MAX_LISTED_NAMES = 6


def build_notes(
    updates: Sequence[CaseUpdate], site_schedule: SiteSchedule, evaluations: Sequence[MoveEvaluation]
) -> Iterator[str]:
    """Yield user-facing notes on the plan's assumptions and on what it could not check."""
    waiting = [update for update in updates if update.case_id in site_schedule.case_positions]
    if conflicts := list(_find_surgeon_conflicts(waiting)):
        names = _format_names(conflicts)
        yield f"A surgeon is booked in two rooms at once, so the later case waits in this plan: {names}."

    moved_case_ids = [case_id for evaluation in evaluations for case_id in evaluation.move.case_ids]
    if ids_without_surgeon := [
        case_id for case_id in moved_case_ids if site_schedule.get_case(case_id).surgeon is None
    ]:
        names = _format_names(ids_without_surgeon)
        yield f"No surgeon is named for {names}. Check that theirs can follow them to the other room."

    if out_of_distribution_ids := [update.case_id for update in waiting if update.unfamiliar]:
        yield f"The model has seen nothing like {_format_names(out_of_distribution_ids)}, so their times are rough."

    active_rooms = [room for room in site_schedule.rooms.values() if room.has_work]
    if labels_without_shift_end := [
        format_room_label(room.name) for room in active_rooms if room.overtime_start == math.inf
    ]:
        names = _format_names(labels_without_shift_end)
        yield f"No shift end is left on this day for {names}, so no overtime is counted there."

    unscheduled_rooms = [
        room
        for room in active_rooms
        if not room.schedule.first_start and all(case.due_time == math.inf for case in room.queue)
    ]
    if unscheduled_rooms:
        rooms = [
            f"{format_room_label(room.name)} at {site_schedule.format_time(room.start_time)}"
            for room in unscheduled_rooms
        ]
        yield f"Lists with no start times are taken in their order, beginning in {_format_names(rooms)}."


def _find_surgeon_conflicts(waiting: Sequence[CaseUpdate]) -> Iterator[str]:
    by_surgeon = defaultdict(list)
    for update in waiting:
        if update.scheduled_start and (surgeon := normalize_surgeon(update.surgeon)):
            by_surgeon[surgeon].append(CaseStatus.from_update(update))
    for cases in by_surgeon.values():
        for first, second in pairwise(sorted(cases, key=lambda case: case.due_time)):
            if first.room != second.room and second.due_time <= first.due_time + max(
                first.booked_minutes * MINUTE - 1, 0
            ):
                yield f"{second.case_id} for {first.case_id}"


def _format_names(names: Collection[str]) -> str:
    text = ", ".join(list(names)[:_MAX_LISTED_NAMES])
    return text if len(names) <= _MAX_LISTED_NAMES else f"{text} and {len(names) - _MAX_LISTED_NAMES} more"
