"""Tracks each partition's consumer lag, and a worker's progress through a backlog."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from orcast.schemas.control import CatchingUp
from orcast.streams.logs import log_event
from orcast.streams.runtime.message_log import Batch, RawMessage

END_OFFSET_INTERVAL_SECONDS = 1.0
# More unread messages than this in one topic partition are a backlog, which the live consumer skips.
BACKLOG_THRESHOLD_MESSAGES = 500
# A partition that lags by more than this stops following the wall clock, as its forecasts would omit records.
MAX_LAG_SECONDS = 15.0

_PROGRESS_LOG_INTERVAL_SECONDS = 5


class _EndOffsetSnapshot(NamedTuple):
    """The topics' end offsets, sampled at a time on the monotonic clock."""

    sampled_at: float
    end_offsets: dict[str, int]

    def is_reached_by(self, offsets: Mapping[str, int]) -> bool:
        return all(offsets[topic] >= end_offset for topic, end_offset in self.end_offsets.items())


class LagTracker:
    """Compares a partition's offsets with its topics' end offsets, which the task samples about once a second.

    The live consumer does not deliver a backlog, a transaction marker, a batch dropped at a rebalance, or offsets that
    it committed before the state store lost them. Any offset that it has skipped, or has not delivered by the next
    sample, must therefore be read directly.

    Attributes:
        lag: The number of unread messages at the last sample.
    """

    def __init__(self) -> None:
        self.lag = 0
        self._end_offsets: dict[str, int] = {}
        self._direct_read_targets: dict[str, int] = {}
        self._pending_snapshots: list[_EndOffsetSnapshot] = []  # oldest first
        self._created_at = time.monotonic()
        self._sampled_at = -math.inf
        self._caught_up_at = -math.inf

    def should_sample_end_offsets(self) -> bool:
        return time.monotonic() - self._sampled_at >= END_OFFSET_INTERVAL_SECONDS

    def record_end_offsets(self, end_offsets: dict[str, int], offsets: Mapping[str, int], *, read_to_end: bool) -> None:
        """Record a sample of the topics' end offsets.

        Args:
            end_offsets: The current end offset of each topic.
            offsets: The next offset that the task will read in each topic.
            read_to_end: Read directly up to `end_offsets`, without waiting for the live consumer.
        """
        now = time.monotonic()
        self._sampled_at = now
        self._pending_snapshots = [
            snapshot for snapshot in self._pending_snapshots if now - snapshot.sampled_at < MAX_LAG_SECONDS
        ]
        self._pending_snapshots.append(_EndOffsetSnapshot(now, end_offsets))

        for topic, end_offset in end_offsets.items():
            is_backlog = end_offset - offsets[topic] > BACKLOG_THRESHOLD_MESSAGES
            self._extend_direct_read(
                topic, end_offset if read_to_end or is_backlog else self._end_offsets.get(topic, end_offset)
            )
        self._end_offsets = end_offsets
        self.lag = sum(max(end_offset - offsets[topic], 0) for topic, end_offset in end_offsets.items())

    def record_delivery(self, batch: Batch, offsets: Mapping[str, int]) -> None:
        """Extend the direct read over any topic of `batch` that follows or contains a gap in offsets."""
        for topic, messages in batch.items():
            has_gap = _has_offset_gap(messages, expected_offset=offsets[topic])
            if has_gap or topic in self.get_direct_read_targets(offsets):
                self._extend_direct_read(topic, messages[-1].offset + 1)

    def get_direct_read_targets(self, offsets: Mapping[str, int]) -> dict[str, int]:
        """Return the offset up to which each topic must be read directly, omitting topics that need no read."""
        return {
            topic: end_offset for topic, end_offset in self._direct_read_targets.items() if offsets[topic] < end_offset
        }

    def check_caught_up(self, offsets: Mapping[str, int]) -> bool:
        """Record that the task has reached `offsets`, and return whether its clock may follow the wall clock."""
        while self._pending_snapshots and self._pending_snapshots[0].is_reached_by(offsets):
            self._caught_up_at = self._pending_snapshots.pop(0).sampled_at
        return self.is_caught_up and not self.get_direct_read_targets(offsets)

    @property
    def is_caught_up(self) -> bool:
        return time.monotonic() - self._caught_up_at < MAX_LAG_SECONDS

    @property
    def lag_seconds(self) -> float:
        return time.monotonic() - max(self._caught_up_at, self._created_at)

    def _extend_direct_read(self, topic: str, end_offset: int) -> None:
        self._direct_read_targets[topic] = max(end_offset, self._direct_read_targets.get(topic, 0))


def _has_offset_gap(messages: Sequence[RawMessage], expected_offset: int) -> bool:
    for message in messages:
        if message.offset > expected_offset:
            return True
        expected_offset = max(expected_offset, message.offset + 1)
    return False


class TaskLag(Protocol):
    """A task's unread messages, and whether it has recently reached its end offsets."""

    lag: int
    is_caught_up: bool


class _PeakLag(NamedTuple):
    """The largest lag of the current backlog, and its time on the monotonic clock."""

    unread_count: int
    observed_at: float


class CatchUpMonitor:
    """Estimates and logs the time to clear a backlog."""

    def __init__(self) -> None:
        self._peak: _PeakLag | None = None
        self._logged_at = 0.0

    def update_progress(self, tasks: Iterable[TaskLag]) -> CatchingUp | None:
        """Sample `tasks` and return the progress, or None if there is no backlog. Call it every few seconds."""
        now = time.monotonic()
        unread_count = sum(task.lag for task in tasks if not task.is_caught_up)
        if unread_count <= BACKLOG_THRESHOLD_MESSAGES:
            if self._peak:
                log_event("Caught up", messages=self._peak.unread_count, seconds=round(now - self._peak.observed_at))
            self._peak = None
            return None

        if self._peak is None or unread_count > self._peak.unread_count:
            self._peak = _PeakLag(unread_count, now)
        read_count = self._peak.unread_count - unread_count
        remaining_seconds = round((now - self._peak.observed_at) * unread_count / read_count) if read_count else None
        progress = CatchingUp(read=read_count, unread=unread_count, seconds_left=remaining_seconds)
        if now - self._logged_at >= _PROGRESS_LOG_INTERVAL_SECONDS:
            self._logged_at = now
            log_event("Catching up", **dict(progress))
        return progress
