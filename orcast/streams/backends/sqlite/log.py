"""The `MessageLog` for SQLite. Each topic has one partition, and one process has the file open."""

import struct
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from itertools import accumulate, chain, pairwise, repeat
from typing import NamedTuple

from orcast.common.time import to_utc_datetime
from orcast.config.environment import DEFAULT_PREFIX
from orcast.schemas.records import Record
from orcast.schemas.rooms import RoomAction
from orcast.schemas.staff import Roster, StaffAction
from orcast.schemas.wire import avro
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.frame_tags import build_frame_tag, find_current_frames
from orcast.streams.protocols import LogProducer, LogSubscription, MessageAddress, Offsets
from orcast.streams.runtime.message_log import LOOKBACK_SECONDS, FetchResult, RecordFilter
from orcast.streams.topics import ALL_TOPICS, ProducerRecord, TopicCodec, TopicRouter

# A row holds a batch of messages, because the cost of a bulk read or write is mostly per row.
_MAX_BATCH_MESSAGES = 200
_VALUES_PER_MESSAGE = 3  # the key, the value and the frame tag
_LENGTH_BYTES = 4
_MAX_READ_MESSAGES = 5_000
_MAX_DELETED_BATCHES = 500  # in one transaction


class StoredMessage(NamedTuple):
    """A `LogRecord` from SQLite."""

    topic: str
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes
    partition: int = 0
    headers: None = None


def _pack_values(values: Sequence[bytes]) -> bytes:
    """Concatenate `values` after their count and lengths, as little-endian 32-bit integers."""
    return struct.pack(f"<{len(values) + 1}I", len(values), *map(len, values)) + b"".join(values)


def _unpack_values(data: bytes) -> list[bytes]:
    """Reverse `_pack_values`."""
    [count] = struct.unpack_from("<I", data)
    lengths = struct.unpack_from(f"<{count}I", data, _LENGTH_BYTES)
    return [data[start:end] for start, end in pairwise(accumulate(lengths, initial=_LENGTH_BYTES * (count + 1)))]


class _NativeCodec:
    """The `TopicCodec` of a log that only orcast writes."""

    def get_topic_name(self, name: str) -> str:
        return f"{DEFAULT_PREFIX}.{name}"

    def encode(self, topic: str, message: AnyMessage) -> bytes:
        return avro.encode_message(message)

    def decode(self, data: bytes, headers: object = None) -> AnyMessage:
        return avro.decode_message(data)

    def to_native_encoding(self, message: AnyMessage, data: bytes) -> bytes:
        return data


class SqliteLog:
    """The topics in `database`. It is thread-safe, and is also its own `MessageHistory`.

    Attributes:
        router: Routes and encodes messages for these topics.
        end_offsets: The offset after each topic's last durable message. An append replaces the whole mapping.
        on_append: Functions that are called with the topics of each append, in the appending thread.
    """

    prefix = DEFAULT_PREFIX

    def __init__(self, database: Database) -> None:
        self._database = database
        self.codec: TopicCodec = _NativeCodec()
        self.router = TopicRouter(self.codec, dict.fromkeys(ALL_TOPICS, 1))
        self.on_append: list[Callable[[Collection[str]], None]] = []
        self._append_lock = threading.Lock()
        self._append_condition = threading.Condition()
        # An existing log opens without a write, and so on a full disk too.
        if missing_topics := set(ALL_TOPICS) - {name for (name,) in database.fetch_rows("SELECT name FROM topics")}:
            with database.open_transaction(is_durable=True) as connection:
                connection.executemany(
                    "INSERT INTO topics VALUES (?, ?, 0)", [(name, str(uuid.uuid4())) for name in missing_topics]
                )
        self._topic_ids: dict[str, str] = dict(database.fetch_rows("SELECT name, id FROM topics"))
        self.end_offsets: Mapping[str, int] = dict(database.fetch_rows("SELECT name, end_offset FROM topics"))

    def open_producer(self, *, timeout: float = 120, required_topics: Collection[str] = ()) -> LogProducer:
        return _SqliteProducer(self)

    def open_subscription(
        self, *topics: str, from_start: bool = False, since: datetime | None = None, offsets: Offsets | None = None
    ) -> LogSubscription:
        positions = {}
        for topic in topics:
            if since:
                start_offset = self.find_offset_for_time(topic, since.timestamp())
            else:
                start_offset = self.fetch_beginning_offset(topic) if from_start else self.end_offsets[topic]
            positions[topic] = (offsets or {}).get((self.codec.get_topic_name(topic), 0), start_offset)
        return _SqliteSubscription(self, positions)

    def create_partition_reader(self, topics: tuple[str, ...], partition: int) -> "_SqlitePartitionReader":
        return _SqlitePartitionReader(self, topics)

    def fetch_topic_ids(self, topics: Collection[str]) -> dict[str, str]:
        return {self.codec.get_topic_name(name): self._topic_ids[name] for name in topics}

    def read_recent_messages(self, topic: str) -> list[AnyMessage]:
        messages = []
        since = to_utc_datetime(time.time() - LOOKBACK_SECONDS)
        with closing(self.open_subscription(topic, since=since)) as subscription:
            while not subscription.is_caught_up:
                messages += subscription.poll(0)
        return messages

    def append_records(self, records: Iterable[ProducerRecord], tags: Iterable[bytes] = ()) -> None:
        """Append all of `records` durably, or none of them. `tags` has their frame tags, if any.

        Raises:
            StorageError: The write failed, as on a full disk.
        """
        values_by_topic: dict[str, list[bytes]] = defaultdict(list)
        for (topic, _, key, value), tag in zip(records, chain(tags, repeat(b"")), strict=False):
            values_by_topic[topic] += (key or b"", value, tag)
        if not values_by_topic:
            return
        with self._append_lock:
            end_offsets = dict(self.end_offsets)
            timestamp_ms = int(time.time() * 1000)
            with self._database.open_transaction(is_durable=True) as connection:
                for topic, values in values_by_topic.items():
                    for index in range(0, len(values), _VALUES_PER_MESSAGE * _MAX_BATCH_MESSAGES):
                        batch = values[index : index + _VALUES_PER_MESSAGE * _MAX_BATCH_MESSAGES]
                        start_offset = end_offsets[topic]
                        end_offsets[topic] += len(batch) // _VALUES_PER_MESSAGE
                        connection.execute(
                            "INSERT INTO batches VALUES (?, ?, ?, ?, ?)",
                            (topic, start_offset, end_offsets[topic], timestamp_ms, _pack_values(batch)),
                        )
                    connection.execute("UPDATE topics SET end_offset = ? WHERE name = ?", (end_offsets[topic], topic))
            self.end_offsets = end_offsets
        for callback in self.on_append:
            callback(values_by_topic.keys())
        with self._append_condition:
            self._append_condition.notify_all()

    def wait_for_messages(self, positions: Mapping[str, int], timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` until some topic has a message at or after its offset in `positions`."""
        with self._append_condition:
            self._append_condition.wait_for(
                lambda: any(self.end_offsets[topic] > offset for topic, offset in positions.items()), timeout_seconds
            )

    def read_messages(
        self, topic: str, start_offset: int, max_count: int = _MAX_READ_MESSAGES, *, skip_superseded: bool = False
    ) -> tuple[list[StoredMessage], int]:
        """Read about `max_count` retained messages from `start_offset`, and return them with the next offset.

        With `skip_superseded`, vitals that cannot affect a chart are left out.
        """
        end_offset = self.end_offsets[topic]
        if start_offset >= end_offset:
            return [], start_offset
        rows = self._database.fetch_rows(
            """SELECT start_offset, timestamp_ms, messages FROM batches
            WHERE topic = ?1 AND end_offset > ?2 AND end_offset <= min(
                ?3, ?4 + (SELECT min(end_offset) FROM batches WHERE topic = ?1 AND end_offset > ?2)
            ) ORDER BY end_offset""",
            topic,
            start_offset,
            end_offset,
            max_count,
        )
        packed_values: list[bytes] = []
        offsets: list[int] = []
        timestamps_ms: list[int] = []
        for batch_offset, timestamp_ms, data in rows:
            skipped_count = max(start_offset - batch_offset, 0)
            batch_values = _unpack_values(data)
            packed_values += batch_values[skipped_count * _VALUES_PER_MESSAGE :]
            offsets += range(batch_offset + skipped_count, batch_offset + len(batch_values) // _VALUES_PER_MESSAGE)
            timestamps_ms += [timestamp_ms] * (len(offsets) - len(timestamps_ms))
        keys, values, tags = (packed_values[index::_VALUES_PER_MESSAGE] for index in range(_VALUES_PER_MESSAGE))
        full_name = self.codec.get_topic_name(topic)
        messages = [
            StoredMessage(full_name, offsets[index], timestamps_ms[index], keys[index] or None, values[index])
            for index in (find_current_frames(keys, tags) if skip_superseded else range(len(offsets)))
        ]
        return messages, offsets[-1] + 1 if offsets else end_offset

    def fetch_beginning_offset(self, topic: str) -> int:
        end_offset = self.end_offsets[topic]
        query = "SELECT start_offset FROM batches WHERE topic = ? ORDER BY end_offset LIMIT 1"
        return next((offset for (offset,) in self._database.fetch_rows(query, topic)), end_offset)

    def find_offset_for_time(self, topic: str, timestamp: float) -> int:
        """Return the first offset sent at or after `timestamp`, in epoch seconds, or else the end offset."""
        end_offset = self.end_offsets[topic]
        query = "SELECT min(start_offset) FROM batches INDEXED BY batches_by_time WHERE topic = ? AND timestamp_ms >= ?"
        [(offset,)] = self._database.fetch_rows(query, topic, int(timestamp * 1000))
        return end_offset if offset is None else int(offset)

    def delete_messages(self, topic: str, before_offset: int, retained_offsets: Collection[int] = ()) -> None:
        """Delete the batches that end by `before_offset`, except those that contain one of `retained_offsets`."""
        rows = self._database.fetch_rows(
            "SELECT rowid, start_offset, end_offset FROM batches WHERE topic = ? AND end_offset <= ?",
            topic,
            before_offset,
        )
        retained = frozenset(retained_offsets)
        row_ids = [(row_id,) for row_id, start, end in rows if retained.isdisjoint(range(start, end))]
        for index in range(0, len(row_ids), _MAX_DELETED_BATCHES):
            with self._database.open_transaction(is_durable=False) as connection:
                connection.executemany(
                    "DELETE FROM batches WHERE rowid = ?", row_ids[index : index + _MAX_DELETED_BATCHES]
                )


class _SqliteProducer(LogProducer):
    def __init__(self, log: SqliteLog) -> None:
        self._log = log
        self.topics = log.router

    def send(self, *messages: Record | RoomAction | Roster | StaffAction) -> None:
        now = time.time()
        records = [self.topics.build_record(message) for message in messages]
        self._log.append_records(records, [build_frame_tag(message, now) for message in messages])

    def send_encoded(self, records: Iterable[ProducerRecord]) -> None:
        self._log.append_records(records)

    def close(self) -> None:
        """Do nothing, because the log owns the connection."""


class _SqliteSubscription(LogSubscription):
    def __init__(self, log: SqliteLog, positions: dict[str, int]) -> None:
        self._log = log
        self._positions = positions
        self._initial_end_offsets = log.end_offsets
        self.codec = log.codec
        self.lost_count = 0
        for topic, offset in positions.items():
            beginning_offset = log.fetch_beginning_offset(topic)
            self.lost_count += max(beginning_offset - offset, 0)
            if not beginning_offset <= offset <= log.end_offsets[topic]:
                positions[topic] = beginning_offset

    @property
    def is_caught_up(self) -> bool:
        return all(offset >= self._initial_end_offsets[topic] for topic, offset in self._positions.items())

    @property
    def offsets(self) -> dict[tuple[str, int], int]:
        return {(self.codec.get_topic_name(topic), 0): offset for topic, offset in self._positions.items()}

    def fetch_lag(self) -> int:
        return sum(self._log.end_offsets[topic] - offset for topic, offset in self._positions.items())

    def poll_raw(self, timeout_seconds: float) -> list[StoredMessage]:
        self._log.wait_for_messages(self._positions, timeout_seconds)
        results = {topic: self._log.read_messages(topic, offset) for topic, offset in self._positions.items()}
        self._positions = {topic: next_offset for topic, (_, next_offset) in results.items()}
        return [message for messages, _ in results.values() for message in messages]

    def fetch_records(self, addresses: Iterable[MessageAddress]) -> Generator[StoredMessage | None, None, None]:
        for full_name, _, offset in addresses:
            messages, _ = self._log.read_messages(full_name.removeprefix(f"{self._log.prefix}."), offset, max_count=0)
            yield next((message for message in messages if message.offset == offset), None)

    def close(self) -> None:
        """Do nothing, because the log owns the connection."""


class _SqlitePartitionReader:
    """The `PartitionReader` for SQLite. Its reads are local and bounded, so they run on the event loop."""

    def __init__(self, log: SqliteLog, topics: Sequence[str]) -> None:
        self.history = log
        self._topics = topics

    async def start(self) -> None:
        """Do nothing, because the log owns the connection."""

    async def stop(self) -> None:
        """Do nothing, because the log owns the connection."""

    async def fetch_beginning_offsets(self) -> dict[str, int]:
        return {topic: self.history.fetch_beginning_offset(topic) for topic in self._topics}

    async def fetch_end_offsets(self) -> dict[str, int]:
        return {topic: self.history.end_offsets[topic] for topic in self._topics}

    async def fetch_offsets_for_times(self, timestamps: Mapping[str, float]) -> dict[str, int]:
        return {topic: self.history.find_offset_for_time(topic, timestamp) for topic, timestamp in timestamps.items()}

    async def read_messages(
        self,
        start_offsets: Mapping[str, int],
        end_offsets: Mapping[str, int],
        record_filter: RecordFilter | None = None,
    ) -> FetchResult:
        result = FetchResult()
        for topic in end_offsets:
            beginning_offset = self.history.fetch_beginning_offset(topic)
            if start_offsets[topic] < beginning_offset:
                result.lost_offsets[topic] = range(start_offsets[topic], beginning_offset)
            messages, result.next_offsets[topic] = self.history.read_messages(
                topic, start_offsets[topic], skip_superseded=topic == "vitals"
            )
            result.messages[topic] = list(record_filter(topic, messages) if record_filter else messages)
        return result
