"""Selects the messages that a worker on the wall clock can skip in a backlog, as no current room depends on them."""

import asyncio
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from operator import attrgetter

from orcast.charts.chart import END_OF_TIME, Chart
from orcast.common.errors import OrcastError
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.schemas.records import MILESTONES, OPENING_MILESTONES, EventRecord, MedicationRecord, Span, VitalsRecord
from orcast.schemas.wire import avro
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.runtime.message_log import LOOKBACK_SECONDS, FetchedMessage, MessageHistory
from orcast.streams.topics import BOOKING_RETENTION_DAYS, BOOKING_TOPICS

# Below this many unread messages, processing all of them is as fast as building a filter.
MIN_LAG_FOR_FILTERING = 100_000
# A case that ended longer ago than this is never forecast again, and its updates are never reissued.
ENDED_CASE_EXPIRY_SECONDS = 3 * HOUR
# Watermarks older than this are superseded by later ones.
_WATERMARK_EXPIRY_SECONDS = 10 * MINUTE

_LOOKUP_EXECUTOR = ThreadPoolExecutor(max_workers=1)


def compute_rebuild_start(topic: str, now: float) -> float:
    """Return the send time of the oldest message that a state rebuild needs from `topic`, in epoch seconds."""
    if topic == "cases":
        return 0.0  # bookings of past cases are evicted as they are read
    return now - (BOOKING_RETENTION_DAYS * DAY if topic in BOOKING_TOPICS else LOOKBACK_SECONDS)


class CatchUpFilter:
    """Drops expired measurements and watermarks without decoding them.

    Args:
        ended_keys: The message keys of cases that can no longer affect a forecast.
        now: The wall time, in epoch seconds.
    """

    def __init__(self, ended_keys: frozenset[bytes], now: float) -> None:
        self._ended_keys = ended_keys
        self._measurement_cutoff_ms = compute_rebuild_start("vitals", now) * 1000
        self._watermark_cutoff_ms = (now - _WATERMARK_EXPIRY_SECONDS) * 1000

    @classmethod
    async def from_history(cls, history: MessageHistory, span: Span, now: float) -> "CatchUpFilter":
        """Build the filter from the recent events in `history`. `span` gives the milestone that ends a case."""
        # A worker's partitions call this together. With one thread, the first call fills the cache for the others.
        keys = await asyncio.get_running_loop().run_in_executor(
            _LOOKUP_EXECUTOR, _load_ended_case_keys, history, span, now - now % MINUTE - ENDED_CASE_EXPIRY_SECONDS
        )
        return cls(keys, now)

    def filter_records(self, topic: str, messages: Sequence[FetchedMessage]) -> Sequence[FetchedMessage]:
        if topic in ("vitals", "medications"):
            ended_keys = self._ended_keys
            return [message for message in messages if message.key not in ended_keys]
        if topic == "forwarded":
            return [message for message in messages if not self._is_expired_measurement(message)]
        if topic == "updates":
            # Only watermarks have no key.
            return [
                message
                for message in messages
                if message.key is not None or message.timestamp >= self._watermark_cutoff_ms
            ]
        return messages

    def _is_expired_measurement(self, message: FetchedMessage) -> bool:
        is_expired = message.key in self._ended_keys or message.timestamp < self._measurement_cutoff_ms
        return is_expired and avro.find_message_type(message.value or b"") in (VitalsRecord, MedicationRecord)


@lru_cache(maxsize=1)
def _load_ended_case_keys(history: MessageHistory, span: Span, before: float) -> frozenset[bytes]:
    """Read the events of all partitions, because a producer may send a case's records to any of them."""
    return frozenset(
        case_id.encode() for case_id in find_ended_cases(history.read_recent_messages("events"), span, before)
    )


def find_ended_cases(messages: Iterable[AnyMessage], span: Span, before: float) -> set[str]:
    """Return the ids of the cases that have ended, with no milestone or correction documented since `before`."""
    charts: dict[str, Chart] = {}
    over_limit_ids = set()
    for event in messages:
        # An event with an id may correct or retract a milestone.
        if isinstance(event, EventRecord) and (event.name in MILESTONES or event.id):
            try:
                charts.setdefault(event.case_id, Chart(event.case_id)).add_record(event)
            except OrcastError:
                over_limit_ids.add(event.case_id)
    ended_ids = {
        case_id for case_id, chart in charts.items() if chart.last_documented_time < before and _has_ended(chart, span)
    }
    return ended_ids - over_limit_ids


def _has_ended(chart: Chart, span: Span) -> bool:
    """Return whether the last boundary event is a stop. A later start, as with a reused case id, reopens the case."""
    valid_entries = [entry for entry in chart.get_state_entries() if entry.is_valid_at(END_OF_TIME)]
    boundary_entries = [entry for entry in valid_entries if entry.name == span.stop or entry.name in OPENING_MILESTONES]
    if not boundary_entries:
        return False
    last_to_occur = max(boundary_entries, key=attrgetter("occurred_time"))
    last_documented = max(boundary_entries, key=attrgetter("documented_time"))
    return last_to_occur.name == last_documented.name == span.stop
