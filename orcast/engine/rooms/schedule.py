"""A room's remaining schedule for the working day, and coordinators' overrides."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from orcast.common.arrays import FloatArray
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.config.sites import Site
from orcast.engine.rooms.case_status import CaseStatus, find_next_start
from orcast.models.rooms.site_parameters import is_booked_in_advance
from orcast.schemas.rooms import RoomAction

# A night case joins the morning's schedule if it ends within this margin of the first booking.
_NIGHT_CASE_MARGIN_SECONDS = 1.5 * HOUR
# A room is assumed to be staffed for at least this long after its first case starts.
_MIN_STAFFED_SECONDS = 8 * HOUR


class OverrideFlag(NamedTuple):
    """A last-write-wins flag. Tuple ordering makes the later write the greater."""

    updated_at: float
    is_set: bool


_NOT_CLOSED = OverrideFlag(0.0, False)


@dataclass(slots=True)
class RoomOverrides:
    """A coordinator's overrides of one room: whether it is closed, and whether it is relieved at each shift end."""

    closed: OverrideFlag = _NOT_CLOSED
    relieved: dict[float, OverrideFlag] = field(default_factory=dict)

    def apply_action(self, action: RoomAction) -> bool:
        """Apply `action`, and return whether it changed a flag. A duplicate or superseded action does not."""
        previous_flags = (self.closed, dict(self.relieved))
        flag = OverrideFlag(action.as_of.timestamp(), is_set=action.action in ("closed", "relieved"))
        if action.action in ("closed", "reopened"):
            self.closed = max(self.closed, flag)
        elif action.shift_end:
            shift_end = action.shift_end.timestamp()
            self.relieved[shift_end] = max(self.relieved.get(shift_end, flag), flag)
        return (self.closed, self.relieved) != previous_flags

    def find_last_revoked_relief(self, timestamp: float) -> float | None:
        """Return the last shift end up to `timestamp` whose relief was revoked, or None."""
        return max(
            (shift_end for shift_end, flag in self.relieved.items() if not flag.is_set and shift_end <= timestamp),
            default=None,
        )

    def evict_before(self, timestamp: float) -> bool:
        """Discard the relief flags written by `timestamp`, and return whether any later flag remains."""
        self.relieved = {shift_end: flag for shift_end, flag in self.relieved.items() if flag.updated_at > timestamp}
        return bool(self.relieved) or self.closed.updated_at > timestamp


# Treat it as immutable. `frozen=True` would triple the cost of constructing it.
@dataclass(slots=True)
class RoomSchedule:
    """A room's remaining work for the day. Times are seconds since the epoch.

    Attributes:
        room: The room's name.
        running: The case in the room, if any.
        waiting: The cases still expected, in order. It is empty if the room is closed.
        first_start: When the day's first case started.
        free_since: When the last case left the room.
        is_closed: Whether a coordinator has closed the room.
        relieved_shift_ends: The shift ends at which another team takes over.
        displaced_cases: The waiting cases of a closed room, which need another room.
        is_booked_ahead: Whether the day's cases are booked in advance.
        expects_add_on: Whether an empty room that is not booked ahead will probably get another case.
        surgeon_ready_times: By index in `waiting`, samples of when the surgeon arrives from another room.
    """

    room: str
    running: CaseStatus | None
    waiting: list[CaseStatus]
    first_start: float | None
    free_since: float | None = None
    is_closed: bool = False
    relieved_shift_ends: Collection[float] = ()
    displaced_cases: Collection[CaseStatus] = ()
    is_booked_ahead: bool = True
    expects_add_on: bool = False
    surgeon_ready_times: Mapping[int, FloatArray] = field(default_factory=dict, compare=False)

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.expects_add_on)

    @property
    def start_time(self) -> float:
        return self.waiting[0].due_time if self.first_start is None else self.first_start


def is_shift_end_relieved(shift_end: float, relieved_shift_ends: Collection[float], timestamp: float) -> bool:
    """Return whether `shift_end` is relieved, directly or by relief at a later shift end that has passed."""
    return any(relief_time == shift_end or shift_end < relief_time <= timestamp for relief_time in relieved_shift_ends)


def build_room_schedule(
    room: str, cases: Collection[CaseStatus], overrides: RoomOverrides, timestamp: float, site: Site
) -> RoomSchedule:
    """Return the schedule of `room` at `timestamp`, from all its retained `cases` and its `overrides`."""
    started_cases = [case for case in cases if case.has_started]
    relieved_shift_ends = [shift_end for shift_end, flag in overrides.relieved.items() if flag.is_set]
    is_closed = _is_closed(overrides.closed, started_cases, timestamp, site)
    running = _find_running_case(started_cases, timestamp, site, is_closed=is_closed)

    day_end = site.get_day_end(timestamp)
    # A case that continues into a new working day belongs to the schedule of the day on which it started.
    schedule_day_end = site.get_day_end(running.effective_start) if running else day_end
    schedule_day = site.get_working_day(min(day_end, schedule_day_end) - 1)
    day_start = site.to_timestamp(schedule_day, site.day_starts)
    started_today = [case for case in started_cases if case.effective_start >= day_start]
    first_start = min([case.effective_start for case in started_today]) if started_today else None
    exit_times = [case.exit_time for case in cases if case.exit_time is not None and case is not running]
    free_since = max(exit_times) if exit_times else None

    waiting = [
        case
        for case in cases
        if case.state == "waiting" and timestamp - DAY < case.due_time < day_end and case.quantiles
    ]
    waiting.sort(key=build_queue_sort_key)
    if is_closed:
        # The no-show timer stops at the closure, since the room is then empty for another reason.
        displaced_cases = _drop_no_shows(waiting, running, started_cases, free_since, overrides.closed.updated_at, site)
        return RoomSchedule(room, running, [], first_start, free_since, is_closed, relieved_shift_ends, displaced_cases)
    if running and schedule_day_end < day_end and _is_clear_of_next_schedule(running, waiting, schedule_day_end):
        waiting = [case for case in waiting if case.due_time < schedule_day_end]
    expected_cases = _drop_no_shows(waiting, running, started_cases, free_since, timestamp, site)
    if len(expected_cases) < len(waiting):
        unreached_cases = _find_unreached_cases(
            room, waiting, started_today, timestamp if running else free_since, timestamp, site
        )
        expected_cases = [case for case in waiting if case in expected_cases or case in unreached_cases]
    is_booked_ahead = bool(expected_cases) or any(_was_booked_ahead(case) for case in started_today)
    return RoomSchedule(
        room,
        running,
        expected_cases,
        first_start,
        free_since,
        is_closed,
        relieved_shift_ends,
        is_booked_ahead=is_booked_ahead,
    )


def _was_booked_ahead(case: CaseStatus) -> bool:
    return is_booked_in_advance(case.booked_at, case.effective_start, is_scheduled=case.scheduled_start is not None)


def _find_unreached_cases(
    room: str,
    waiting: list[CaseStatus],
    started_today: list[CaseStatus],
    free_since: float | None,
    timestamp: float,
    site: Site,
) -> list[CaseStatus]:
    """Return the `waiting` cases that a started schedule has not yet reached, which are exempt from the no-show rule.

    The exemption ends `no_show_minutes` after the room's last shift end, or after its last case if that is later.
    """
    latest_scheduled_start = max(
        (case.scheduled_start for case in started_today if case.scheduled_start is not None), default=None
    )
    if latest_scheduled_start is None or free_since is None:
        return []
    day = site.get_working_day(latest_scheduled_start)
    first_start = min(case.effective_start for case in started_today)
    staffed_until = max((first_start + _MIN_STAFFED_SECONDS, *site.get_shift_ends_on(room, day)))
    if timestamp >= max(staffed_until, free_since) + site.no_show_minutes * MINUTE:
        return []
    return [
        case for case in waiting if case.scheduled_start is not None and case.scheduled_start >= latest_scheduled_start
    ]


def _is_closed(closed_flag: OverrideFlag, started_cases: list[CaseStatus], timestamp: float, site: Site) -> bool:
    """Return whether `closed_flag` still applies. A new working day or a newly started case reopens the room."""
    if not closed_flag.is_set or timestamp >= site.get_day_end(closed_flag.updated_at):
        return False
    return all(case.effective_start <= closed_flag.updated_at for case in started_cases)


def _find_running_case(
    started_cases: list[CaseStatus], timestamp: float, site: Site, *, is_closed: bool
) -> CaseStatus | None:
    """Return the case that occupies the room. If several do, return the one with the latest median end."""
    candidates = []
    for case in started_cases:
        if case.state != "running" or not case.quantiles:
            continue
        if case.has_fresh_vitals(site.alerts.stale_case):
            candidates.append(case)
            continue
        next_start = find_next_start(case, started_cases)
        issue = case.detect_issue(timestamp, next_start, site.alerts.stale_case)
        # In a closed room, any data issue is sufficient evidence that the case has ended.
        has_ended = (
            case.is_superseded(next_start, site.alerts.stale_case)
            or issue == "no_stop"
            or (is_closed and issue is not None)
        )
        if not has_ended:
            candidates.append(case)
    return max(candidates, key=_build_end_sort_key, default=None)


def _is_clear_of_next_schedule(running: CaseStatus, waiting: list[CaseStatus], day_end: float) -> bool:
    next_day_cases = [case for case in waiting if case.scheduled_start is not None and case.due_time >= day_end]
    return bool(next_day_cases) and next_day_cases[0].due_time > running.median_end_time + _NIGHT_CASE_MARGIN_SECONDS


def _drop_no_shows(
    waiting: list[CaseStatus],
    running: CaseStatus | None,
    started_cases: list[CaseStatus],
    free_since: float | None,
    timestamp: float,
    site: Site,
) -> list[CaseStatus]:
    """Remove from `waiting` each case whose room has been empty for `no_show_minutes` since the case was due."""
    no_show_timeout_seconds = site.no_show_minutes * MINUTE
    if all(timestamp - case.due_time < no_show_timeout_seconds for case in waiting):
        return waiting
    occupied_intervals = sorted(
        (case.effective_start, timestamp if case is running else case.exit_time or timestamp) for case in started_cases
    )
    # An unscheduled case is queued behind the scheduled ones.
    last_due_time = max((case.due_time for case in waiting if case.scheduled_start is not None), default=0.0)

    def is_expected(case: CaseStatus) -> bool:
        if case.scheduled_start is None:
            return (
                running is not None
                or timestamp - max(case.due_time, last_due_time, free_since or 0.0) < no_show_timeout_seconds
            )
        empty_since = max(case.due_time, case.moved_at or 0.0)
        for start, stop in occupied_intervals:
            if start - empty_since >= no_show_timeout_seconds:
                return False
            empty_since = max(empty_since, stop)
        return timestamp - empty_since < no_show_timeout_seconds

    return [case for case in waiting if is_expected(case)]


def _build_end_sort_key(case: CaseStatus) -> tuple[float, str]:
    return case.median_end_time, case.case_id


def build_queue_sort_key(case: CaseStatus) -> tuple[bool, float, str]:
    """Sort scheduled cases before unscheduled ones."""
    return case.scheduled_start is None, case.due_time, case.case_id
