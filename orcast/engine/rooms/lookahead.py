"""The ticks that a site engine is about to reach, so that a room's forecasts at all of them can be one batch."""

from collections.abc import Iterable, Iterator

from orcast.engine.rooms.case_status import CaseStatus
from orcast.models.rooms.simulation import RoomTick

# Larger batches gain little, and waste more when a schedule changes.
_MAX_TICKS_PER_ROOM = 24
# Bounds the memory of a site's cached forecasts, which take about 50 KiB each.
_MAX_TICKS_PER_SITE = 1_000


class TickLookahead:
    """Looks ahead through one advance of the clock. A live engine advances one tick at a time, so it has none.

    Args:
        pending_cases: The statuses that the engine has buffered.
        tick_seconds: The interval between ticks.
        until: The end of the advance, in seconds since the epoch.
    """

    def __init__(self, pending_cases: Iterable[CaseStatus], tick_seconds: float, until: float) -> None:
        self._running_cases = {(case.case_id, case.as_of): case for case in pending_cases if case.state == "running"}
        self._tick_seconds = tick_seconds
        self._until = until

    def iter_next_ticks(
        self, running: CaseStatus | None, after: float, before: float, room_count: int
    ) -> Iterator[RoomTick]:
        """Yield a room's first ticks between `after` and `before`, for as long as its case `running`, if any, runs.

        `room_count` is the number of rooms that share the site's limit.
        """
        for index in range(1, min(_MAX_TICKS_PER_ROOM, _MAX_TICKS_PER_SITE // max(room_count, 1))):
            timestamp = (after // self._tick_seconds + index) * self._tick_seconds
            status = self._running_cases.get((running.case_id, timestamp)) if running else None
            if timestamp > self._until or timestamp >= before or (running and not (status and status.quantiles)):
                return
            yield RoomTick(timestamp, status)
