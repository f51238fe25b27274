"""Detection of a booking that changed room and kept its day."""

from typing import NamedTuple

from orcast.charts.chart import Chart
from orcast.common.time import DAY
from orcast.schemas.records import CaseRecord


class RoomMove(NamedTuple):
    """A case's latest change of room.

    Attributes:
        moved_at: When the change was documented, in seconds since the epoch.
        original_room: The room in which the case was first booked for that day.
        has_original_start: Whether the scheduled start is the same as before the change.
    """

    moved_at: float
    original_room: str
    has_original_start: bool


def find_room_move(chart: Chart, timestamp: float) -> RoomMove | None:
    """Return the move documented by `timestamp`, or None if the case is in the room in which it was first booked."""
    original = latest = before_move = None
    moved_at = 0.0
    for entry in chart.get_state_entries():
        booking = entry.booking
        if booking is None or entry.documented_time > timestamp:
            continue
        if entry.is_retracted or booking.cancelled or not booking.room:
            original = latest = None
            continue
        if latest is None or not _is_same_site_and_day(latest, booking):
            original, before_move = booking, None
        elif booking.room != latest.room:
            before_move, moved_at = latest, entry.documented_time
        latest = booking
    if not (original and latest and before_move) or latest.room == original.room:
        return None
    return RoomMove(moved_at, original.room or "", latest.scheduled_start == before_move.scheduled_start)


def _is_same_site_and_day(first: CaseRecord, second: CaseRecord) -> bool:
    if first.scheduled_start and second.scheduled_start:
        shift_seconds = abs(first.scheduled_start.timestamp() - second.scheduled_start.timestamp())
        return first.site == second.site and shift_seconds <= DAY / 2
    return first.site == second.site
