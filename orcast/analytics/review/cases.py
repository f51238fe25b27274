"""The review's input: cases with their room times, grouped into room-days with their staffed hours.

Timestamps are seconds since the epoch.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, time, timedelta
from functools import cached_property
from itertools import pairwise, starmap
from operator import attrgetter
from statistics import median_low
from typing import Any, NamedTuple

from orcast.charts.chart import END_OF_TIME, Chart
from orcast.charts.history import get_booking_at_start
from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.names import find_canonical_names
from orcast.common.time import HOUR, MINUTE, is_undated
from orcast.config.sites import Site
from orcast.models.rooms.room_days import CompletedCase, compute_day_end
from orcast.presentation.text import format_count
from orcast.schemas.records import SPANS, CaseRecord

MAX_TURNOVER_MINUTES = 90

_NOON = time(12)
# An export dates every booking at the previous midnight, even that of a night emergency. A case is therefore treated as
# added to its room's schedule no earlier than this before it was due.
_MAX_NOTICE_SECONDS = 2 * HOUR


@dataclass(frozen=True, slots=True)
class BookedCase:
    """The attributes that metrics are grouped by. A name that the records lack is an empty string."""

    day: date
    room: str
    service: str
    surgeon: str
    procedure: str
    scheduled_start: float | None
    booked_minutes: float | None

    @property
    def has_date(self) -> bool:
        """Whether `day` is real. A table with no dates is imported with synthetic ones."""
        return not is_undated((self.day - date(1970, 1, 1)).total_seconds())


@dataclass(frozen=True, slots=True)
class PerformedCase(BookedCase):
    """A case that started. `room_out_time` is None if its end is missing or invalid."""

    room_in_time: float
    room_out_time: float | None
    booked_at: float = math.inf

    @property
    def added_at(self) -> float:
        """The time from which the case counts as part of its room's schedule."""
        due_time = min(self.scheduled_start or math.inf, self.room_in_time)
        return min(max(self.booked_at, due_time - _MAX_NOTICE_SECONDS), self.room_in_time)


@dataclass
class SiteCases:
    """One site's cases."""

    performed: list[PerformedCase] = field(default_factory=list)
    cancelled: list[BookedCase] = field(default_factory=list)
    # The number of excluded or incomplete cases, by the description that the report displays.
    caveat_counts: Counter[str] = field(default_factory=Counter)


def select_reviewed_cases(
    charts: Iterable[Chart], sites: Mapping[str, Site], source_name: str
) -> tuple[dict[str, SiteCases], list[str]]:
    """Return the cases of each site that has a performed case, and notes on what cannot be reviewed.

    Raises:
        OrcastError: No case in `charts` began at one of `sites`. The message names `source_name`.
    """
    all_cases, unknown_site_counts = group_cases_by_site(charts, sites)
    notes = [
        f"The review leaves out {format_count(count, 'case')}, as the settings have no site {name!r}."
        for name, count in unknown_site_counts.items()
    ]
    cases = {name: site_cases for name, site_cases in all_cases.items() if site_cases.performed}
    if not cases:
        remarks = [
            f"{count:,} {reason}."
            for site_cases in all_cases.values()
            for reason, count in site_cases.caveat_counts.items()
        ]
        raise OrcastError(
            " ".join([f"{source_name} has no case that began at a site in the settings.", *notes, *remarks])
        )
    return cases, [*notes, *filter(None, starmap(_describe_missing_field, cases.items()))]


def _describe_missing_field(site_name: str, cases: SiteCases) -> str | None:
    """Return a warning if no case has a date, or none has a room, since most figures then cannot be computed."""
    if not any(case.has_date for case in cases.performed):
        missing_field = "date"
    elif not any(case.room for case in cases.performed):
        missing_field = "room and times"
    else:
        return None
    return (
        f"Warning: no column or record gives the {missing_field} of a case at {site_name}, so overtime, "
        "utilisation and turnovers are unknown. Only booked lengths are reviewed."
    )


def group_cases_by_site(
    charts: Iterable[Chart], sites: Mapping[str, Site]
) -> tuple[dict[str, SiteCases], Counter[str]]:
    """Classify `charts` as performed or cancelled cases of `sites`.

    Returns:
        The cases by site name, and the case count of each site that is not in `sites`.
    """
    cases_by_name: dict[str, SiteCases] = {}
    unknown_site_counts = Counter[str]()
    for chart in charts:
        booking = chart.get_booking(END_OF_TIME) or get_booking_at_start(chart, SPANS["room"])
        if booking.site in sites:
            _classify_case(chart, booking, sites[booking.site], cases_by_name.setdefault(booking.site, SiteCases()))
        else:
            unknown_site_counts[booking.site] += 1
    for name, site_cases in cases_by_name.items():
        _unify_spellings(site_cases, sites[name])
    return {name: cases_by_name[name] for name in sites if name in cases_by_name}, unknown_site_counts


def _unify_spellings(site_cases: SiteCases, site: Site) -> None:
    """Give each room, service and surgeon one spelling, since records from several sources may differ."""
    for attribute, preferred_names in (("room", list(site.rooms)), ("service", []), ("surgeon", [])):
        get_name = attrgetter(attribute)
        spellings = find_canonical_names(map(get_name, [*site_cases.performed, *site_cases.cancelled]), preferred_names)
        if any(spelling != name for spelling, name in spellings.items()):
            changes: dict[str, dict[str, Any]] = {spelling: {attribute: name} for spelling, name in spellings.items()}
            site_cases.performed = [replace(case, **changes[get_name(case)]) for case in site_cases.performed]
            site_cases.cancelled = [replace(case, **changes[get_name(case)]) for case in site_cases.cancelled]


def _classify_case(chart: Chart, booking: CaseRecord, site: Site, site_cases: SiteCases) -> None:
    milestone_times = {name: entry.occurred_time for name, entry in chart.get_milestones(END_OF_TIME).items()}
    room_in_time = milestone_times.get("room_in", milestone_times.get("anaesthesia_start"))
    room_out_time = milestone_times.get("room_out", milestone_times.get("anaesthesia_stop"))
    if room_in_time is None:
        _classify_unstarted_case(chart, booking, site, site_cases)
        return

    if room_out_time is not None and not 0 < room_out_time - room_in_time <= MAX_CASE_MINUTES * MINUTE:
        room_out_time = None
    if room_out_time is None:
        site_cases.caveat_counts["with no usable end, counted only for the start"] += 1
    elif "room_in" not in milestone_times or "room_out" not in milestone_times:
        site_cases.caveat_counts["with anaesthesia's start or stop standing in for the room's"] += 1
    if is_undated(room_in_time):
        site_cases.caveat_counts["with no date, counted only for booked lengths"] += 1
    elif not booking.room:
        site_cases.caveat_counts["with no room, counted only for booked lengths"] += 1

    # Use the booking as of the start, because a schedule corrected afterwards would make every case punctual.
    booking_before_start = get_booking_at_start(chart, SPANS["room" if "room_in" in milestone_times else "anaesthesia"])
    scheduled_start = booking_before_start.scheduled_start or booking.scheduled_start
    site_cases.performed.append(
        PerformedCase(
            day=site.get_working_day(room_in_time),
            room=booking.room or "",
            service=booking.service or "",
            surgeon=booking.surgeon or "",
            procedure=booking_before_start.procedure or booking.procedure or "",
            scheduled_start=scheduled_start.timestamp() if scheduled_start else None,
            booked_minutes=booking_before_start.scheduled_minutes or None,
            room_in_time=room_in_time,
            room_out_time=room_out_time,
            booked_at=min(
                (entry.documented_time for entry in chart.get_state_entries() if entry.booking), default=math.inf
            ),
        )
    )


def _classify_unstarted_case(chart: Chart, final_booking: CaseRecord, site: Site, site_cases: SiteCases) -> None:
    # A cancellation record often omits the booking's fields.
    bookings = [entry.booking for entry in chart.get_state_entries() if entry.booking and entry.booking.scheduled_start]
    if not final_booking.cancelled:
        site_cases.caveat_counts["with neither a start nor a cancellation, left out"] += 1
    elif bookings and (scheduled_start := bookings[-1].scheduled_start):
        booking = bookings[-1]
        site_cases.cancelled.append(
            BookedCase(
                day=site.get_working_day(scheduled_start.timestamp()),
                room=booking.room or "",
                service=booking.service or "",
                surgeon=booking.surgeon or "",
                procedure=booking.procedure or "",
                scheduled_start=scheduled_start.timestamp(),
                booked_minutes=booking.scheduled_minutes or None,
            )
        )
    else:
        site_cases.caveat_counts["cancelled with no scheduled start, left out"] += 1


class TimeRange(NamedTuple):
    start: float
    end: float


@dataclass(frozen=True)
class RoomDay:
    """The cases of one room on one working day.

    Attributes:
        room: The room's name.
        day: The working day.
        cases: Its cases, sorted by `room_in_time`.
        open_hours: When the room is open.
        shift_end: The first shift end after opening. If it is None, as at a weekend, no hours count as staffed.
    """

    room: str
    day: date
    cases: list[PerformedCase]
    open_hours: TimeRange
    shift_end: float | None

    @cached_property
    def regular_cases(self) -> list[PerformedCase]:
        """The cases up to the end of the room's day, as forecasts define it. The others are out-of-hours work."""
        if self.shift_end is None or not self.cases:
            return self.cases
        completed_cases = [
            CompletedCase(case.added_at, case.room_in_time, case.room_out_time or case.room_in_time)
            for case in self.cases
        ]
        day_end = compute_day_end(completed_cases, self.shift_end)
        return [case for case in self.cases if case.room_in_time <= day_end]

    @property
    def last_room_out_time(self) -> float | None:
        """The end of the last of `regular_cases`."""
        return max((case.room_out_time for case in self.regular_cases if case.room_out_time), default=None)

    @property
    def staffed_hours(self) -> TimeRange | None:
        """The staffed period. None with no shift end, a case with no end, or a first case after that period."""
        if self.shift_end is None or not self.cases or any(case.room_out_time is None for case in self.cases):
            return None
        end = min(self.shift_end, self.open_hours.end)
        return TimeRange(self.open_hours.start, end) if self.cases[0].room_in_time < end else None

    def iter_turnovers(self) -> Iterator[tuple[PerformedCase, float]]:
        """Yield each case with the minutes since the previous one. A gap over `MAX_TURNOVER_MINUTES` is excluded."""
        for previous_case, next_case in pairwise(self.cases):
            if previous_case.room_out_time is not None:
                minutes = (next_case.room_in_time - previous_case.room_out_time) / MINUTE
                if 0 <= minutes <= MAX_TURNOVER_MINUTES:
                    yield next_case, minutes

    def list_busy_ranges(self, *, include_turnovers: bool) -> list[TimeRange]:
        """Return the periods in which the room was in use, with overlapping cases merged."""
        max_gap_seconds = MAX_TURNOVER_MINUTES * MINUTE if include_turnovers else 0
        merged: list[TimeRange] = []
        for case in self.cases:
            if case.room_out_time is None:
                continue
            if merged and case.room_in_time - merged[-1].end <= max_gap_seconds:
                merged[-1] = TimeRange(merged[-1].start, max(merged[-1].end, case.room_out_time))
            else:
                merged.append(TimeRange(case.room_in_time, case.room_out_time))
        return merged

    def compute_busy_minutes(self, within: TimeRange, *, include_turnovers: bool) -> float:
        """Return the minutes of `within` in which the room was in use."""
        busy_ranges = self.list_busy_ranges(include_turnovers=include_turnovers)
        overlaps = (min(busy_range.end, within.end) - max(busy_range.start, within.start) for busy_range in busy_ranges)
        return sum(max(overlap, 0) for overlap in overlaps) / MINUTE


def infer_opening_time(cases: Iterable[PerformedCase], site: Site) -> time:
    """Return the median first-case start, scheduled or else actual, rounded down to a quarter of an hour."""
    start_times = []
    for (day, room), room_cases in _group_by_day_and_room(cases).items():
        first_case = min(room_cases, key=lambda case: case.room_in_time)
        noon = site.to_timestamp(day, _NOON)
        afternoon_shift_ends = site.get_shift_ends_between(room, noon, site.get_day_end(noon))
        # A first case after the day shift is an emergency, and does not indicate when schedules start.
        if not afternoon_shift_ends or first_case.room_in_time < afternoon_shift_ends[0]:
            start_times.append(site.to_local_datetime(first_case.scheduled_start or first_case.room_in_time).time())
    if not start_times:
        return site.advice.first_start
    median_start = median_low(start_times)
    return time(median_start.hour, median_start.minute // 15 * 15)


def build_room_days(cases: Sequence[PerformedCase], site: Site, opening: time) -> list[RoomDay]:
    """Group `cases` by day and room. `opening` applies to the rooms that have no `staffed_hours` setting."""
    groups = sorted(_group_by_day_and_room(cases).items())
    return [create_room_day(room, day, room_cases, site, opening) for (day, room), room_cases in groups]


def create_room_day(room: str, day: date, cases: Iterable[PerformedCase], site: Site, opening: time) -> RoomDay:
    """Return the room-day with `cases`, and with the hours that `site` and `opening` give `room` on `day`."""
    hours = _get_staffed_hours(site, room, day) or TimeRange(site.to_timestamp(day, opening), math.inf)
    # A shift end at the opening time belongs to the night shift, and is excluded.
    day_end = site.get_day_end(site.to_timestamp(day, site.day_starts))
    shift_ends = site.get_shift_ends_between(room, hours.start, day_end)
    sorted_cases = sorted(cases, key=lambda case: case.room_in_time)
    return RoomDay(room, day, sorted_cases, hours, shift_ends[0] if shift_ends else None)


def _get_staffed_hours(site: Site, room: str, day: date) -> TimeRange | None:
    """Return the `staffed_hours` of `room` on `day`. Equal start and end times mean no restriction, and give None."""
    settings = site.rooms.get(room)
    if settings is None or settings.staffed_hours is None:
        return None
    opening_time, closing_time = settings.staffed_hours
    if opening_time == closing_time:
        return None
    closing_day = day + timedelta(days=1) if closing_time < opening_time else day
    return TimeRange(site.to_timestamp(day, opening_time), site.to_timestamp(closing_day, closing_time))


def _group_by_day_and_room(cases: Iterable[PerformedCase]) -> dict[tuple[date, str], list[PerformedCase]]:
    groups = defaultdict(list)
    for case in cases:
        if case.room and case.has_date:
            groups[case.day, case.room].append(case)
    return groups
