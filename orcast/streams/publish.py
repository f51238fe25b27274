"""Publishes records in order of `documented_at`, with watermarks."""

import math
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from orcast.common.errors import OrcastError
from orcast.common.time import HOUR, to_utc_datetime
from orcast.schemas.records import Record
from orcast.streams.client import Producer
from orcast.streams.topics import INPUT_TOPICS, ProducerRecord, TopicRouter

# Without pacing, a watermark follows this many records or this much event time. Each costs a round trip.
RECORDS_PER_WATERMARK = 5_000
SECONDS_PER_WATERMARK = 24 * HOUR
# With pacing, a watermark is sent at this interval of wall time.
PACING_INTERVAL_SECONDS = 0.2
# If only bookings arrive for this long, no case is running, and the time until the next record can be skipped.
IDLE_THRESHOLD_SECONDS = HOUR / 2

_EPSILON_SECONDS = 0.001

# Pairs of `documented_at`, in epoch seconds, and the encoded record, in time order.
_TimestampedRecords = Iterator[tuple[float, ProducerRecord]]


class _Window(NamedTuple):
    """A batch of records, and the watermark to send after it, in epoch seconds."""

    records: list[ProducerRecord]
    watermark: float


class _Spool:
    """Buffers encoded records in a temporary file, keeping only their timestamps and offsets in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._documented_times = array("d")
        self._topic_indices = array("H")  # indices into INPUT_TOPICS
        self._partitions = array("H")
        self._key_lengths = array("H")
        self._file_offsets = array("q", [0])  # each record ends where the next starts

    def write_records(self, records: Iterable[Record], router: TopicRouter) -> None:
        for record_number, record in enumerate(records, 1):
            try:
                topic, partition, key, value = router.build_record(record)
            except OrcastError as error:
                raise OrcastError(f"record {record_number}: {error}") from None
            assert key is not None
            length = self._file.write(key + value)
            self._documented_times.append(record.documented_at.timestamp())
            self._topic_indices.append(INPUT_TOPICS.index(topic))
            self._partitions.append(partition)
            self._key_lengths.append(len(key))
            self._file_offsets.append(self._file_offsets[-1] + length)

    def __len__(self) -> int:
        return len(self._documented_times)

    def iter_sorted(self) -> _TimestampedRecords:
        for index in sorted(range(len(self)), key=self._documented_times.__getitem__):
            yield self._documented_times[index], self._read_record(index)

    def _read_record(self, index: int) -> ProducerRecord:
        start = self._file_offsets[index]
        self._file.seek(start)
        data = self._file.read(self._file_offsets[index + 1] - start)
        key_length = self._key_lengths[index]
        return ProducerRecord(
            INPUT_TOPICS[self._topic_indices[index]], self._partitions[index], data[:key_length], data[key_length:]
        )


def publish_records(
    records: Iterable[Record], producer: Producer, *, speed: float | None = None, skip_idle: bool = False
) -> int:
    """Sort and send `records`. Nothing is sent until all of them have been read and encoded.

    Args:
        records: The records, in any order.
        producer: The producer of the deployment.
        speed: The ratio of event time to wall time. None sends as fast as possible.
        skip_idle: With `speed`, skip periods in which no case is running.

    Returns:
        The number of records sent.

    Raises:
        OrcastError: A record cannot be encoded, or Kafka did not acknowledge it.
    """
    with tempfile.TemporaryFile() as file:
        spool = _Spool(file)
        spool.write_records(records, producer.topics)
        timestamped_records = spool.iter_sorted()
        windows = (
            _iter_paced_windows(timestamped_records, speed, skip_idle)
            if speed
            else _iter_unthrottled_windows(timestamped_records)
        )
        for window_records, watermark in windows:
            # The watermark is sent only after the records are acknowledged, or a retried record could follow it.
            producer.send_encoded(window_records)
            producer.mark(to_utc_datetime(watermark))
        return len(spool)


def _iter_unthrottled_windows(timestamped_records: _TimestampedRecords) -> Iterator[_Window]:
    records: list[ProducerRecord] = []
    window_start = -math.inf
    previous_time = -math.inf
    for documented_at, record in timestamped_records:
        is_full = len(records) >= RECORDS_PER_WATERMARK or documented_at - window_start > SECONDS_PER_WATERMARK
        # A watermark covers every record with its timestamp, so it cannot separate two with the same timestamp.
        if is_full and documented_at > previous_time:
            yield _close_window(documented_at, records, previous_time)
            records = []
            window_start = documented_at
        records.append(record)
        previous_time = documented_at
    if records:
        yield _Window(records, previous_time)


def _iter_paced_windows(timestamped_records: _TimestampedRecords, speed: float, skip_idle: bool) -> Iterator[_Window]:
    records: list[ProducerRecord] = []
    previous_time = -math.inf
    last_activity_time = -math.inf  # the time of the last record that was not a booking
    # The event time, and the monotonic clock reading that corresponds to it.
    stream_time = -math.inf
    wall_time = -math.inf

    for documented_at, record in timestamped_records:
        is_first = previous_time == -math.inf
        follows_idle_period = documented_at > max(previous_time, last_activity_time + IDLE_THRESHOLD_SECONDS)
        if is_first or (skip_idle and follows_idle_period):
            yield _close_window(documented_at, records, previous_time)
            records = []
            stream_time = documented_at
            wall_time = time.monotonic()

        while stream_time < documented_at:
            yield _Window(records, stream_time)
            records = []
            stream_time += PACING_INTERVAL_SECONDS * speed
            wall_time += PACING_INTERVAL_SECONDS
            time.sleep(max(0.0, wall_time - time.monotonic()))

        records.append(record)
        previous_time = documented_at
        if record.topic != "cases":
            last_activity_time = documented_at
    if records:
        yield _Window(records, previous_time)


def _close_window(next_record_time: float, records: list[ProducerRecord], last_record_time: float) -> _Window:
    """Build the window that precedes `next_record_time`. An empty one gives workers the stream's start time."""
    return _Window(records, last_record_time if records else next_record_time - _EPSILON_SECONDS)
