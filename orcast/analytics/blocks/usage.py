"""Infers a block schedule from history, and measures how each block was used.

Timestamps are seconds since the epoch.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, time
from functools import cached_property, lru_cache
from statistics import median
from typing import Any

from orcast.analytics.review import estimators
from orcast.analytics.review.cases import (
    MAX_TURNOVER_MINUTES,
    BookedCase,
    PerformedCase,
    RoomDay,
    TimeRange,
    build_room_days,
    create_room_day,
    infer_opening_time,
)
from orcast.analytics.review.metrics import compute_duration_minutes
from orcast.common.errors import OrcastError
from orcast.common.time import HOUR, MINUTE
from orcast.config.sites import WEEKDAYS, Site
from orcast.presentation.text import build_natural_sort_key
from orcast.schemas.blocks import Block

NOON = time(12)

_DEFAULT_TURNOVER_MINUTES = 30
# A day is split into two blocks only if each half has a different service with this fraction of its case time.
_MIN_HALF_DAY_FRACTION = 0.6
# A room has no block on a weekday if it worked on fewer than this fraction of those days.
_MIN_OPEN_FRACTION = 0.5
# A date on which fewer than this fraction of the weekday's usual rooms worked is a holiday.
_MIN_WORKING_DAY_FRACTION = 0.25


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def is_owner_case(block: Block, case: BookedCase) -> bool:
    """Return whether `case` belongs to the surgeon of `block` or, if it has none, to its service."""
    if block.surgeon:
        names = map(normalize_name, filter(None, (block.surgeon, block.surgeon_pseudonym)))
        return normalize_name(case.surgeon) in names
    return normalize_name(case.service) == normalize_name(block.service)


@dataclass(frozen=True)
class RoomHistory:
    """One site's room-days, with the lookups that block analysis needs.

    Attributes:
        room_days: The room-days that had a case.
        site: The site's settings.
        opening: The opening time of rooms that have no `staffed_hours`.
    """

    room_days: Sequence[RoomDay]
    site: Site
    opening: time

    @classmethod
    def from_cases(cls, cases: Sequence[PerformedCase], site: Site) -> "RoomHistory":
        opening = infer_opening_time(cases, site)
        return cls(build_room_days(cases, site, opening), site, opening)

    @cached_property
    def cases(self) -> list[PerformedCase]:
        return [case for room_day in self.room_days for case in room_day.cases]

    @cached_property
    def working_dates(self) -> list[date]:
        """The dates with staffed rooms, in order, without holidays."""
        room_counts = Counter(room_day.day for room_day in self.room_days if room_day.staffed_hours)
        median_counts = {
            weekday: median(count for day, count in room_counts.items() if day.weekday() == weekday)
            for weekday in {day.weekday() for day in room_counts}
        }
        return sorted(
            day
            for day, count in room_counts.items()
            if count >= _MIN_WORKING_DAY_FRACTION * median_counts[day.weekday()]
        )

    @cached_property
    def turnover_seconds(self) -> float:
        """The site's median turnover."""
        turnovers = [minutes for room_day in self.room_days for _, minutes in room_day.iter_turnovers()]
        return median(turnovers or [_DEFAULT_TURNOVER_MINUTES]) * MINUTE

    @cached_property
    def _room_day_by_key(self) -> dict[tuple[str, date], RoomDay]:
        return {(room_day.room, room_day.day): room_day for room_day in self.room_days}

    def get_room_day(self, room: str, day: date) -> RoomDay:
        """Return the room-day of `room` on `day`, which has no cases if the room was empty."""
        return self._room_day_by_key.get((room, day)) or create_room_day(room, day, [], self.site, self.opening)

    def get_block_range(self, block: Block, day: date) -> TimeRange | None:
        """Return the period that `block` reserves on `day`, or None if it does not apply then."""
        room_settings = self.site.rooms.get(block.room)
        if not block.is_active_on(day) or (room_settings and day in room_settings.closed_on):
            return None
        room_day = self.get_room_day(block.room, day)
        start = self.site.to_timestamp(day, block.start) if block.start else room_day.open_hours.start
        if block.end:
            end = self.site.to_timestamp(day, block.end)
        elif block.hours:
            end = start + block.hours * HOUR
        else:
            end = min(room_day.shift_end or start, room_day.open_hours.end)
        return TimeRange(start, end) if end > start else None

    def iter_occurrences(self, block: Block) -> Iterator[tuple[date, TimeRange]]:
        """Yield each working date on which `block` applied, with its period."""
        for day in self.working_dates:
            if block_range := self.get_block_range(block, day):
                yield day, block_range


def infer_blocks(history: RoomHistory) -> list[Block]:
    """Give each room and weekday to the service with most case time there, by half day where the halves differ."""
    working_dates = set(history.working_dates)
    date_counts = Counter(day.weekday() for day in working_dates)
    room_days_by_slot: dict[tuple[str, int], list[RoomDay]] = defaultdict(list)
    for room_day in history.room_days:
        if room_day.staffed_hours and room_day.day in working_dates:
            room_days_by_slot[room_day.room, room_day.day.weekday()].append(room_day)

    blocks = []
    for (room, weekday), room_days in room_days_by_slot.items():
        cases = [case for room_day in room_days for case in room_day.cases if case.service]
        if not cases or len(room_days) < _MIN_OPEN_FRACTION * date_counts[weekday]:
            continue
        morning_cases = [case for case in cases if case.room_in_time < history.site.to_timestamp(case.day, NOON)]
        afternoon_cases = [
            case
            for room_day in room_days
            for case in room_day.regular_cases
            if case.service and case.room_in_time >= history.site.to_timestamp(case.day, NOON)
        ]
        morning_service, morning_fraction = _find_main_service(morning_cases)
        afternoon_service, afternoon_fraction = _find_main_service(afternoon_cases)
        is_split = (
            morning_service != afternoon_service
            and min(morning_fraction, afternoon_fraction) >= _MIN_HALF_DAY_FRACTION
            and len({case.day for case in afternoon_cases}) >= _MIN_OPEN_FRACTION * len(room_days)
        )
        if is_split:
            blocks.append(Block(room, weekday, morning_service, end=NOON))
            blocks.append(Block(room, weekday, afternoon_service, start=NOON))
        else:
            blocks.append(Block(room, weekday, _find_main_service(cases)[0]))
    return _sort_blocks(blocks)


def match_blocks(blocks: Iterable[Block], history: RoomHistory) -> list[Block]:
    """Respell each block's room and service as the records do, and give a surgeon's block their main service.

    Raises:
        OrcastError: Two blocks reserve the same room at the same time, or the records lack a block's only owner or
            every block's room.
    """
    rooms = {normalize_name(room): room for room in (*history.site.rooms, *(case.room for case in history.cases))}
    services = {normalize_name(case.service): case.service for case in history.cases}
    matched_blocks = []
    for block in blocks:
        service = services.get(normalize_name(block.service), block.service)
        if block.surgeon:
            surgeon_cases = [case for case in history.cases if is_owner_case(block, case)]
            if not (surgeon_cases or service):
                raise OrcastError(
                    f"no case has the surgeon of the block in room {block.room!r} on "
                    f"{WEEKDAYS[block.weekday].capitalize()}; spell the name as the records do, or add a service"
                )
            service = service or _find_main_service(surgeon_cases)[0]
            # The records may identify surgeons differently, and the block must not then appear unused.
            block = block if surgeon_cases else replace(block, surgeon="")
        matched_blocks.append(replace(block, room=rooms.get(normalize_name(block.room), block.room), service=service))
    if matched_blocks and not any(block.room in rooms.values() for block in matched_blocks):
        raise OrcastError(
            f"no room of the block schedule is in the records: it has {matched_blocks[0].room!r}, "
            f"and the records have {next(iter(rooms.values()), '')!r}"
        )
    _validate_no_overlap(matched_blocks, history)
    return _sort_blocks(matched_blocks)


def _validate_no_overlap(blocks: Sequence[Block], history: RoomHistory) -> None:
    ranges_by_room_day: dict[tuple[str, date], list[TimeRange]] = defaultdict(list)
    for block in blocks:
        for day, block_range in history.iter_occurrences(block):
            earlier_ranges = ranges_by_room_day[block.room, day]
            if any(compute_overlap_seconds([other], block_range) for other in earlier_ranges):
                raise OrcastError(
                    f"the block schedule has overlapping blocks in room {block.room!r} on "
                    f"{WEEKDAYS[block.weekday].capitalize()}; give each its weeks or its hours"
                )
            earlier_ranges.append(block_range)


def _sort_blocks(blocks: Iterable[Block]) -> list[Block]:
    return sorted(blocks, key=lambda block: (build_natural_sort_key(block.room), block.weekday, block.start or time()))


def _find_main_service(cases: Iterable[PerformedCase]) -> tuple[str, float]:
    """Return the service with most case time, and its fraction of the total."""
    minutes_by_service: dict[str, float] = defaultdict(float)
    for case in cases:
        minutes_by_service[case.service] += compute_duration_minutes(case)
    total_minutes = sum(minutes_by_service.values())
    if not total_minutes:
        return "", 0.0
    service = max(sorted(minutes_by_service), key=minutes_by_service.__getitem__)
    return service, minutes_by_service[service] / total_minutes


def iter_occupied_ranges(room_day: RoomDay) -> Iterator[tuple[PerformedCase, TimeRange]]:
    """Yield each finished case with the time that it occupied, which includes its turnover. None overlap."""
    previous_end = None
    for case in room_day.cases:
        if case.room_out_time is None or (previous_end is not None and case.room_out_time <= previous_end):
            continue
        if previous_end is not None and case.room_in_time - previous_end <= MAX_TURNOVER_MINUTES * MINUTE:
            yield case, TimeRange(previous_end, case.room_out_time)
        else:
            yield case, TimeRange(case.room_in_time, case.room_out_time)
        previous_end = case.room_out_time


def compute_overlap_seconds(ranges: Iterable[TimeRange], within: TimeRange) -> float:
    return sum(max(min(end, within.end) - max(start, within.start), 0.0) for start, end in ranges)


def summarize_blocks(blocks: Sequence[Block], history: RoomHistory, *, include_surgeons: bool) -> list[dict[str, Any]]:
    """Return the `blocks` of review.json: each block's definition, and its hours over the whole period."""
    case_minutes: dict[tuple[str, int, str], float] = defaultdict(float)
    durations_by_service = defaultdict(list)
    for case in history.cases:
        case_minutes[case.room, case.day.weekday(), case.service] += compute_duration_minutes(case)
        if case.room_out_time:
            durations_by_service[case.service].append(compute_duration_minutes(case))
    all_durations = [minutes for durations in durations_by_service.values() for minutes in durations] or [0.0]

    summaries = []
    for block in blocks:
        occurrences = list(history.iter_occurrences(block))
        if not occurrences:
            continue
        min_gap_seconds = (
            median(durations_by_service[block.service] or all_durations) * MINUTE + history.turnover_seconds
        )
        usages = [
            _measure_occurrence(block, history.get_room_day(block.room, day), block_range, min_gap_seconds)
            for day, block_range in occurrences
        ]
        allocated_hours = [usage["allocated_hours"] for usage in usages]
        first_range = occurrences[0][1]
        summaries.append(
            {
                "room": block.room,
                "weekday": WEEKDAYS[block.weekday],
                "service": block.service,
                "surgeon": (block.surgeon or None) if include_surgeons else None,
                "weeks": block.weeks,
                "start": history.site.to_local_datetime(first_range.start).time(),
                "end": history.site.to_local_datetime(first_range.end).time(),
                "day_count": len(usages),
                "case_hours": case_minutes[block.room, block.weekday, block.service] * MINUTE / HOUR,
                **{name: sum(usage[name] for usage in usages) for name in usages[0]},
                "utilisation": estimators.estimate_mean_fraction(
                    [usage["used_hours"] / usage["allocated_hours"] for usage in usages], allocated_hours
                ),
            }
        )
    return summaries


def _measure_occurrence(
    block: Block, room_day: RoomDay, block_range: TimeRange, min_gap_seconds: float
) -> Mapping[str, float]:
    """Return the hours of one day of `block`. An unused gap is usable if it is at least `min_gap_seconds`."""
    occupied = list(iter_occupied_ranges(room_day))
    owner_ranges = [case_range for case, case_range in occupied if is_owner_case(block, case)]
    other_ranges = [case_range for case, case_range in occupied if not is_owner_case(block, case)]

    # The overrun is the owner's uninterrupted work past the block's end.
    overrun_end = block_range.end
    for case_range in owner_ranges:
        if case_range.start <= overrun_end < case_range.end:
            overrun_end = case_range.end

    gaps = []
    free_since = block_range.start
    for _, case_range in occupied:
        gaps.append(min(case_range.start, block_range.end) - free_since)
        free_since = max(free_since, case_range.end)
    gaps.append(block_range.end - free_since)
    seconds = {
        "allocated_hours": block_range.end - block_range.start,
        "used_hours": compute_overlap_seconds(owner_ranges, block_range),
        "used_by_others_hours": compute_overlap_seconds(other_ranges, block_range),
        "unused_hours": sum(gap for gap in gaps if gap > 0),
        "usable_hours": sum(gap for gap in gaps if gap >= min_gap_seconds),
        "overrun_hours": overrun_end - block_range.end,
    }
    return {name: value / HOUR for name, value in seconds.items()}
