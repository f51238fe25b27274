"""Discrete-event simulation of the hospital's days: booking, running cases, add-ons, cancellations and moves."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from itertools import count
from operator import attrgetter, length_hint
from random import Random
from typing import NamedTuple
from zoneinfo import ZoneInfo

from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.schemas.records import Record
from orcast.simulator.hospital import catalogue
from orcast.simulator.hospital.bookings import Booking, sample_booking
from orcast.simulator.hospital.catalogue import DEDICATED_SUITE_SERVICES, sample_lognormal
from orcast.simulator.hospital.charting import generate_case_records
from orcast.simulator.hospital.timeline import sample_timeline

# Offsets from midnight. Schedules are published between 12:00 and 16:00 on the previous day.
EARLIEST_BOOKING_SECONDS = -12 * HOUR
EARLIEST_CANCELLATION_SECONDS = 5 * HOUR
DISPATCH_START_SECONDS = 6 * HOUR
FIRST_START_SECONDS = 7.5 * HOUR
LAST_REASSIGNMENT_SECONDS = 15.5 * HOUR
LATE_END_SECONDS = 16 * HOUR
LAST_BOOKED_END_SECONDS = 17 * HOUR

CANCELLATION_PROBABILITY = 0.04
ADD_ON_PROBABILITY = 0.4
DAYTIME_ADD_ON_PROBABILITY = 0.9
REASSIGNMENT_PROBABILITY = 0.3
TURNOVER_DELAY_PROBABILITY = 0.06
SUBSTITUTE_SURGEON_PROBABILITY = 0.1

# Each room has one surgeon per weekday, and one substitute.
_WEEKDAY_COUNT = 5
_SURGEONS_PER_ROOM = _WEEKDAY_COUNT + 1
_MAX_BOOKING_ATTEMPTS = 5
_BOOKING_STEP_SECONDS = 5 * MINUTE
_NO_ADD_ON = -1

ZONE = ZoneInfo("America/Chicago")
SITES = {"main": Site(timezone=ZONE, shift_ends=[time(15), time(17)])}
FIRST_DAY = date(2027, 3, 1)
DEFAULT_ROOM_COUNT = 16

_SATURDAY = 5
_DOCUMENTED_AT_KEY = attrgetter("documented_at")


@dataclass(slots=True, eq=False)
class OperatingRoom:
    """A room and its queue. `free_time` is when its latest patient leaves, and `expected_free_time` the dispatcher's
    estimate.
    """

    number: int
    free_time: float = -math.inf
    expected_free_time: float = -math.inf
    waiting: list[Booking] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"OR {self.number + 1}"

    @property
    def service(self) -> str:
        return catalogue.ROOM_SERVICES[self.number % len(catalogue.ROOM_SERVICES)]

    @property
    def turnover_seconds(self) -> float:
        minutes = 12 if self.service in DEDICATED_SUITE_SERVICES else 28
        return minutes * MINUTE

    def estimate_end_time(self, now: float) -> float:
        queued_seconds = sum(case.booked_minutes * MINUTE + self.turnover_seconds for case in self.waiting)
        if self.free_time > now:
            return max(now, self.expected_free_time) + queued_seconds
        return now + queued_seconds

    def accepts_cases_from(self, other: "OperatingRoom") -> bool:
        if self.service in DEDICATED_SUITE_SERVICES or other.service in DEDICATED_SUITE_SERVICES:
            return self.service == other.service
        return True


class _AddOn(NamedTuple):
    requested_at: float
    home_room: OperatingRoom
    case: Booking


class _DispatchEvent(NamedTuple):
    """A time at which a room is checked for its next case, or at which the add-on `add_on_index` is requested."""

    timestamp: float
    room_number: int
    add_on_index: int = _NO_ADD_ON


class DaySimulator:
    """Books one day's schedules and runs them.

    `midnight` is 12 hours before local noon, so that offsets from it are correct on days with a daylight saving change.
    """

    def __init__(
        self, rng: Random, rooms: list[OperatingRoom], midnight: float, weekday: int, case_ids: Iterator[str]
    ) -> None:
        self._rng = rng
        self._rooms = rooms
        self._midnight = midnight
        self._weekday = weekday
        self._case_ids = case_ids
        anaesthetist_numbers = rng.sample(range(2 * len(rooms)), len(rooms))
        self._anaesthetists = {room: catalogue.create_anaesthetist(anaesthetist_numbers[room.number]) for room in rooms}
        self._open_rooms: list[OperatingRoom] = []
        self._records: list[Record] = []

    def simulate_day(self, *, has_elective_lists: bool) -> list[Record]:
        """Return the day's records, unsorted. If the case ids run out, fewer rooms open."""
        add_ons = []
        add_on_probability = ADD_ON_PROBABILITY if has_elective_lists else ADD_ON_PROBABILITY / 2
        for room in self._rooms:
            if has_elective_lists:
                self._book_list(room)
            if self._rng.random() < add_on_probability and (case_id := next(self._case_ids, None)):
                add_ons.append(self._book_add_on(case_id, room))
        self._process_events(add_ons)
        return self._records

    def _process_events(self, add_ons: list[_AddOn]) -> None:
        event_heap = [_DispatchEvent(self._midnight + DISPATCH_START_SECONDS, room.number) for room in self._open_rooms]
        event_heap += [
            _DispatchEvent(add_on.requested_at, add_on.home_room.number, index) for index, add_on in enumerate(add_ons)
        ]
        heapq.heapify(event_heap)
        while event_heap:
            event = heapq.heappop(event_heap)
            now = event.timestamp
            room = self._rooms[event.room_number]
            if event.add_on_index != _NO_ADD_ON:
                room = self._place_add_on(add_ons[event.add_on_index].case, room, now)
            if now >= room.free_time:
                self._start_next_case(room, now)
            free_event = _DispatchEvent(room.free_time, room.number)
            if room.free_time > now and free_event not in event_heap:
                heapq.heappush(event_heap, free_event)

    def _select_surgeon(self, room: OperatingRoom, *, on_call: bool = False) -> catalogue.Surgeon:
        is_substitute = on_call or self._rng.random() < SUBSTITUTE_SURGEON_PROBABILITY
        surgeon_index = _WEEKDAY_COUNT if is_substitute else self._weekday % _WEEKDAY_COUNT
        return catalogue.create_surgeon(_SURGEONS_PER_ROOM * room.number + surgeon_index + 1, room.service)

    def _book_add_on(self, case_id: str, room: OperatingRoom) -> _AddOn:
        rng = self._rng
        is_daytime = rng.random() < DAYTIME_ADD_ON_PROBABILITY
        hour = rng.triangular(low=6, high=17, mode=9) if is_daytime else rng.uniform(17, 23)
        case = sample_booking(rng, case_id, room.service, self._select_surgeon(room, on_call=True), is_urgent=True)
        return _AddOn(self._midnight + hour * HOUR, room, case)

    def _book_list(self, room: OperatingRoom) -> None:
        rng = self._rng
        surgeon = self._select_surgeon(room)
        scheduled_start = self._midnight + FIRST_START_SECONDS
        target_end = self._midnight + rng.triangular(low=11.5, high=16.5, mode=14.5) * HOUR
        while scheduled_start < target_end and (case_id := next(self._case_ids, None)):
            # Resample until the case fits in the day.
            for _ in range(_MAX_BOOKING_ATTEMPTS):
                case = sample_booking(rng, case_id, room.service, surgeon)
                if scheduled_start + case.booked_minutes * MINUTE <= self._midnight + LAST_BOOKED_END_SECONDS:
                    break
            # The first patient is usually late, and later patients are asked to arrive early.
            is_first = not room.waiting
            minutes_late = sample_lognormal(rng, 12, 0.7) - 8 if is_first else -rng.uniform(30, 120)
            case.scheduled_start = scheduled_start
            case.ready_time = scheduled_start + minutes_late * MINUTE
            if rng.random() < CANCELLATION_PROBABILITY:
                case.cancelled_at = rng.uniform(self._midnight + EARLIEST_CANCELLATION_SECONDS, scheduled_start)
            room.waiting.append(case)
            scheduled_start += _round_up_to_booking_step(case.booked_minutes * MINUTE + room.turnover_seconds)
        published_at = self._midnight + EARLIEST_BOOKING_SECONDS + rng.uniform(0, 4) * HOUR
        for case in room.waiting:
            self._record_assignment(case, room, published_at, last_case=case is room.waiting[-1])
        if room.waiting:
            self._open_rooms.append(room)

    def _record_assignment(self, case: Booking, room: OperatingRoom, now: float, **changes: bool) -> None:
        self._records.append(
            case.build_record(now, room=room.name, anaesthetist=self._anaesthetists[room].name, **changes)
        )

    def _append_case(self, case: Booking, room: OperatingRoom, now: float, notice_seconds: float) -> None:
        """Append `case` to the queue of `room` on the day of surgery."""
        case.ready_time = now + notice_seconds
        case.scheduled_start = _round_up_to_booking_step(
            max(case.ready_time, room.estimate_end_time(now) + room.turnover_seconds)
        )
        room.waiting.append(case)
        self._record_assignment(case, room, now)

    def _place_add_on(self, case: Booking, home_room: OperatingRoom, now: float) -> OperatingRoom:
        """Assign `case` to the compatible room with the earliest noisy end estimate, and return that room."""
        compatible_rooms = [room for room in self._open_rooms if room.accepts_cases_from(home_room)] or [home_room]
        room = min(compatible_rooms, key=lambda room: room.estimate_end_time(now) + self._rng.gauss(0, 0.5) * HOUR)
        self._append_case(case, room, now, notice_seconds=sample_lognormal(self._rng, 60, 0.4) * MINUTE)
        return room

    def _start_next_case(self, room: OperatingRoom, now: float) -> None:
        while room.waiting and (cancelled_at := room.waiting[0].cancelled_at) is not None:
            case = room.waiting.pop(0)
            self._records.append(case.build_record(min(cancelled_at, now), cancelled=True))
        if (
            not room.waiting
            and now < self._midnight + LAST_REASSIGNMENT_SECONDS
            and self._rng.random() < REASSIGNMENT_PROBABILITY
        ):
            self._reassign_late_case(room, now)
        if room.waiting:
            self._simulate_case(room.waiting.pop(0), room, now)

    def _simulate_case(self, case: Booking, room: OperatingRoom, now: float) -> None:
        rng = self._rng
        anaesthetist = self._anaesthetists[room]
        delay_seconds = sample_lognormal(rng, 25, 0.6) * MINUTE if rng.random() < TURNOVER_DELAY_PROBABILITY else 0
        room_ready = room.free_time + sample_lognormal(rng, room.turnover_seconds, 0.33) + delay_seconds
        room_in = max(room_ready, case.ready_time, now + MINUTE)
        timeline = sample_timeline(rng, case, anaesthetist)
        self._records += generate_case_records(rng, case, timeline, anaesthetist, room_in)
        room.free_time = room_in + timeline.events["room_out"] * MINUTE
        room.expected_free_time = room_in + case.booked_minutes * MINUTE

    def _reassign_late_case(self, room: OperatingRoom, now: float) -> None:
        """Move the last case of the latest-running compatible room to the idle `room`, if that room is running late."""
        source_rooms = [
            other
            for other in self._open_rooms
            if other.waiting and other.waiting[-1].cancelled_at is None and room.accepts_cases_from(other)
        ]
        latest_room = max(source_rooms, key=lambda other: other.estimate_end_time(now), default=None)
        if latest_room and latest_room.estimate_end_time(now) > self._midnight + LATE_END_SECONDS:
            self._append_case(
                latest_room.waiting.pop(), room, now, notice_seconds=sample_lognormal(self._rng, 35, 0.3) * MINUTE
            )


def _round_up_to_booking_step(seconds: float) -> float:
    return _BOOKING_STEP_SECONDS * math.ceil(seconds / _BOOKING_STEP_SECONDS)


def simulate(cases: int, seed: int, *, rooms: int = DEFAULT_ROOM_COUNT, start: date = FIRST_DAY) -> Iterator[Record]:
    """Yield the records of a synthetic hospital in order of documentation, with at most two days in memory.

    Args:
        cases: The number of booked cases.
        seed: The random seed. The same arguments always produce the same records.
        rooms: The number of operating rooms.
        start: The first day. It always has elective lists; other Saturdays and Sundays have only emergencies.
    """
    rng = Random(f"hospital {seed}")
    theatres = [OperatingRoom(number) for number in range(rooms)]
    case_numbers = iter(range(1, cases + 1))
    case_ids = (f"c{seed}-{number}" for number in case_numbers)
    # Buffered because a later day's bookings may be documented before them.
    pending: list[Record] = []
    for day in (start + timedelta(days=offset) for offset in count()):
        if not length_hint(case_numbers):
            break
        midnight = datetime.combine(day, time(12), ZONE).timestamp() - 12 * HOUR
        final_count = bisect_left(pending, to_utc_datetime(midnight + EARLIEST_BOOKING_SECONDS), key=_DOCUMENTED_AT_KEY)
        yield from pending[:final_count]
        has_elective_lists = day.weekday() < _SATURDAY or day == start
        day_records = DaySimulator(rng, theatres, midnight, day.weekday(), case_ids).simulate_day(
            has_elective_lists=has_elective_lists
        )
        pending = sorted(pending[final_count:] + day_records, key=_DOCUMENTED_AT_KEY)
    yield from pending
