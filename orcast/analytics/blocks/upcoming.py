"""Forecasts which blocks of the coming days will go unused, from their bookings so far and from history."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta
from statistics import median
from typing import NamedTuple

from orcast.analytics.blocks.usage import RoomHistory, is_owner_case, iter_occupied_ranges
from orcast.analytics.review.cases import BookedCase, TimeRange
from orcast.analytics.review.metrics import compute_duration_minutes
from orcast.common.limits import BOOKING_HORIZON_DAYS
from orcast.common.time import HOUR, MINUTE
from orcast.schemas.blocks import Block

# A block counts as unused if its owner fills less than this fraction.
_UNUSED_FRACTION = 0.5
_MIN_PAST_OCCURRENCES = 5


class UpcomingBlock(NamedTuple):
    """One future occurrence of a block.

    Attributes:
        block: The block.
        period: Its start and end, in seconds since the epoch.
        booked_hours: The owner's booked cases in it so far, with their turnovers.
        unused_probability: The probability that the owner fills less than half of it. None with too little history.
    """

    block: Block
    period: TimeRange
    booked_hours: float
    unused_probability: float | None


def forecast_upcoming_blocks(
    blocks: Sequence[Block], history: RoomHistory, bookings: Iterable[BookedCase], now: float
) -> list[UpcomingBlock]:
    """Return every block of the `BOOKING_HORIZON_DAYS` days after the working day of `now`, in time order.

    Args:
        blocks: The block schedule.
        history: Past room-days, which show how much is usually booked at shorter notice.
        bookings: The future cases that are not cancelled.
        now: The current time, in seconds since the epoch.
    """
    bookings_by_room_day = defaultdict(list)
    for booking in bookings:
        bookings_by_room_day[booking.room, booking.day].append(booking)
    default_minutes = median([compute_duration_minutes(case) for case in history.cases] or [0.0])
    days = [history.site.get_working_day(now) + timedelta(days=offset + 1) for offset in range(BOOKING_HORIZON_DAYS)]

    upcoming_blocks = []
    for block in blocks:
        for day in days:
            if period := history.get_block_range(block, day):
                durations = [
                    (booking.booked_minutes or default_minutes) * MINUTE
                    for booking in bookings_by_room_day[block.room, day]
                    if is_owner_case(block, booking)
                ]
                booked_seconds = sum(durations) + max(len(durations) - 1, 0) * history.turnover_seconds
                booked_fraction = booked_seconds / (period.end - period.start)
                probability = _estimate_unused_probability(block, history, booked_fraction, period.start - now)
                upcoming_blocks.append(UpcomingBlock(block, period, booked_seconds / HOUR, probability))
    return sorted(upcoming_blocks, key=lambda upcoming: upcoming.period.start)


def _estimate_unused_probability(
    block: Block, history: RoomHistory, booked_fraction: float, lead_seconds: float
) -> float | None:
    """Add each past occurrence's later bookings to `booked_fraction`, and count the totals that stay under half."""
    if booked_fraction >= _UNUSED_FRACTION:
        return 0.0
    final_fractions = []
    for day, period in history.iter_occurrences(block):
        early_fraction = late_fraction = 0.0
        for case, case_range in iter_occupied_ranges(history.get_room_day(block.room, day)):
            if is_owner_case(block, case):
                fraction = (case_range.end - case_range.start) / (period.end - period.start)
                if case.booked_at <= period.start - lead_seconds:
                    early_fraction += fraction
                else:
                    late_fraction += fraction
        # An export dates all bookings the night before, so its late bookings may include those now already made.
        final_fractions.append(
            booked_fraction + late_fraction if early_fraction else max(booked_fraction, late_fraction)
        )
    if len(final_fractions) < _MIN_PAST_OCCURRENCES:
        return None
    # Jeffreys' prior keeps a short history from giving certainty.
    return (sum(fraction < _UNUSED_FRACTION for fraction in final_fractions) + 0.5) / (len(final_fractions) + 1)
