"""Synthetic days of real cases, and a roster, for the relief benchmark."""

from dataclasses import replace
from datetime import date, time, timedelta
from random import Random

from benchmarks.plans import MAX_BOOKING_ATTEMPTS, STAFFED_SECONDS, TURNOVER_SECONDS
from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.schemas.records import EventRecord

SITE = Site(timezone="UTC", shift_ends=["15:00", "17:00", "19:00"])
ROOM_COUNT = 16
# The number of providers, and the start and end of their shift.
SHIFTS = ((8, "07:00", "15:00"), (5, "07:00", "17:00"), (3, "07:00", "19:00"), (2, "11:00", "21:00"))


def write_roster(path, shifts=SHIFTS):
    rows = [f"{end[:2]}-{number},{start},{end}\n" for count, start, end in shifts for number in range(1, count + 1)]
    path.write_text("staff_id,start,end\n" + "".join(rows))


def add_booked_minutes(cases, estimate_minutes):
    return [
        replace(case, booking=case.booking.model_copy(update={"scheduled_minutes": estimate_minutes(case.booking)}))
        for case in cases
    ]


def generate_records(pool, day_count, seed, first_day=date(2027, 3, 1), room_count=ROOM_COUNT):
    """Yield the bookings and milestones of `day_count` days, sampled from the cases in `pool`.

    Each room is booked to a random 70% to 115% of eight hours. Its cases run from 08:00, one turnover apart.
    """
    rng = Random(seed)
    for day in (first_day + timedelta(days=offset) for offset in range(day_count)):
        opening_time = SITE.to_timestamp(day, time(8))
        unused_cases = rng.sample(pool, min(len(pool), room_count * MAX_BOOKING_ATTEMPTS))
        for room_number in range(1, room_count + 1):
            scheduled_start = actual_start = opening_time
            target_end = opening_time + rng.uniform(0.7, 1.15) * STAFFED_SECONDS
            for _ in range(MAX_BOOKING_ATTEMPTS):
                case = unused_cases.pop()
                if scheduled_start + case.booking.scheduled_minutes * MINUTE > target_end:
                    continue
                case_id = f"{day}-{case.booking.case_id}"
                yield case.booking.model_copy(
                    update={
                        "case_id": case_id,
                        "room": f"OR {room_number}",
                        "scheduled_start": to_utc_datetime(round(scheduled_start / MINUTE) * MINUTE),
                        "documented_at": to_utc_datetime(opening_time - 17 * HOUR),
                    }
                )
                for name, timestamp in case.milestones.items():
                    occurred_at = to_utc_datetime(actual_start + round((timestamp - case.start) / MINUTE) * MINUTE)
                    yield EventRecord(case_id=case_id, name=name, occurred_at=occurred_at, documented_at=occurred_at)
                scheduled_start += case.booking.scheduled_minutes * MINUTE + TURNOVER_SECONDS
                actual_start += round(case.minutes) * MINUTE + TURNOVER_SECONDS
