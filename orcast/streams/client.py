"""The Python client, which sends records and reads forecasts, rooms and alerts as typed messages."""

import logging
import math
import time
from collections.abc import Collection, Generator, Iterable
from contextlib import closing
from datetime import datetime
from typing import Any, Literal, overload

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import OffsetOutOfRangeError

from orcast.common.errors import OrcastError
from orcast.schemas.control import Rejection, Watermark
from orcast.schemas.forecasts import Forecast
from orcast.schemas.rooms import Alert, Room
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.admin import ensure_topics, translate_kafka_errors
from orcast.streams.backends.security import KAFKA_MAX_REQUEST_BYTES
from orcast.streams.protocols import POLL_TIMEOUT_SECONDS, LogProducer, LogSubscription, MessageAddress, Offsets
from orcast.streams.topics import ALL_TOPICS, ProducerRecord

log = logging.getLogger(__name__)

_MAX_PENDING_SENDS = 10_000
_ATTEMPTS_PER_TIMEOUT = 4
_MAX_RECONNECT_BACKOFF_MS = 2_000


class Producer(LogProducer):
    """Sends messages to a deployment's topics. It is thread-safe.

    Each method returns only after Kafka has acknowledged every message. After an error some messages may have been
    written; sending them again is harmless. The account needs access only to the topics that it sends to.

    Args:
        connection: The deployment. Defaults to the one that the ORCAST_* variables describe.
        timeout: The approximate maximum duration of a send, in seconds.
        required_topics: Topics, without the prefix, whose access is checked immediately.

    Raises:
        OrcastError: Kafka is unreachable, or one of `required_topics` is unusable.
    """

    def __init__(
        self, connection: Connection | None = None, *, timeout: float = 120, required_topics: Collection[str] = ()
    ) -> None:
        self.connection = connection or Connection.from_environment()
        self.topics = ensure_topics(self.connection, required_topics)
        timeout_ms = int(timeout * 1000)
        with translate_kafka_errors(self.connection):
            self._producer = KafkaProducer(
                **self.connection.build_kafka_options(),
                acks="all",
                batch_size=256 * 1024,
                max_request_size=KAFKA_MAX_REQUEST_BYTES,
                linger_ms=100,  # `flush` sends without waiting for this
                request_timeout_ms=timeout_ms // _ATTEMPTS_PER_TIMEOUT,
                delivery_timeout_ms=timeout_ms,
                max_block_ms=timeout_ms,
                reconnect_backoff_max_ms=_MAX_RECONNECT_BACKOFF_MS,
                metrics_enabled=False,
            )

    def send_encoded(self, records: Iterable[ProducerRecord]) -> None:
        """Send `records`, which are already encoded and routed, and wait for their acknowledgement."""
        with translate_kafka_errors(self.connection):
            futures = []
            for topic, partition, key, value in records:
                futures.append(
                    self._producer.send(self.connection.get_topic_name(topic), value, key, partition=partition)
                )
                if len(futures) == _MAX_PENDING_SENDS:
                    self._wait_for_acks(futures)
                    futures = []
            self._wait_for_acks(futures)

    def _wait_for_acks(self, futures: list[Any]) -> None:
        # `flush` does not raise for failed sends, so each future is checked.
        self._producer.flush()
        for future in futures:
            future.get()

    def close(self) -> None:
        """Close the connection to Kafka."""
        self._producer.close(timeout=1)


class Subscription(LogSubscription):
    """Reads topics without a consumer group, so every subscription receives every message.

    Messages are ordered within a partition. The start offsets are fixed at construction, not at the first poll. The
    default is to read only new messages.

    Args:
        *topics: Topic names, with or without the deployment's prefix.
        from_start: Start at the oldest retained message.
        since: Start at the first message sent at or after this time. It overrides `from_start`.
        offsets: Start offsets from an earlier subscription's `offsets`. They override both other options for the
            partitions that they list.
        connection: The deployment. Defaults to the one that the ORCAST_* variables describe.

    Attributes:
        lost_count: The number of messages that Kafka deleted before they were read.

    Raises:
        OrcastError: A topic is unknown or unusable, or Kafka is unreachable.
    """

    def __init__(
        self,
        *topics: str,
        from_start: bool = False,
        since: datetime | None = None,
        offsets: Offsets | None = None,
        connection: Connection | None = None,
    ) -> None:
        connection = connection or Connection.from_environment()
        self._connection = connection
        self.codec = connection
        self.lost_count = 0
        topic_partitions = _list_topic_partitions(connection, topics)
        with translate_kafka_errors(connection):
            self._consumer = KafkaConsumer(
                **connection.build_kafka_options(),
                auto_offset_reset="none",  # the other policies skip deleted messages silently
                enable_auto_commit=False,
                isolation_level="read_committed",
                max_poll_records=5000,
                reconnect_backoff_max_ms=_MAX_RECONNECT_BACKOFF_MS,
                metrics_enabled=False,
            )
            self._consumer.assign(topic_partitions)
            self._initial_end_offsets: dict[TopicPartition, int] = self._consumer.end_offsets(topic_partitions)
            for topic_partition, start_offset in self._find_start_offsets(topic_partitions, from_start, since).items():
                self._consumer.seek(topic_partition, (offsets or {}).get(topic_partition, start_offset))

    def _find_start_offsets(
        self, topic_partitions: list[TopicPartition], from_start: bool, since: datetime | None
    ) -> dict[TopicPartition, int]:
        if since:
            since_ms = int(since.timestamp() * 1000)
            offsets_by_partition = self._consumer.offsets_for_times(dict.fromkeys(topic_partitions, since_ms))
            # A partition with no message since then starts at its end.
            return self._initial_end_offsets | {
                topic_partition: first_match.offset
                for topic_partition, first_match in offsets_by_partition.items()
                if first_match
            }
        if from_start:
            return dict(self._consumer.beginning_offsets(topic_partitions))
        return self._initial_end_offsets

    @property
    def is_caught_up(self) -> bool:
        """Whether every message that the topics held at construction has been read."""
        with translate_kafka_errors(self._connection):
            return all(
                self._consumer.position(topic_partition) >= end_offset
                for topic_partition, end_offset in self._initial_end_offsets.items()
            )

    @property
    def offsets(self) -> dict[tuple[str, int], int]:
        """The next offset to read, by full topic name and partition."""
        with translate_kafka_errors(self._connection):
            return {
                (topic_partition.topic, topic_partition.partition): self._consumer.position(topic_partition)
                for topic_partition in self._initial_end_offsets
            }

    def fetch_lag(self) -> int:
        """Return the current number of unread messages in the topics."""
        with translate_kafka_errors(self._connection):
            end_offsets = self._consumer.end_offsets(list(self._initial_end_offsets))
        return sum(max(end_offsets[topic_partition] - offset, 0) for topic_partition, offset in self.offsets.items())

    def poll_raw(self, timeout_seconds: float) -> list[Any]:
        """Return undecoded kafka-python records, waiting up to `timeout_seconds` for the first."""
        with translate_kafka_errors(self._connection):
            try:
                by_partition = self._consumer.poll(timeout_ms=timeout_seconds * 1000)
            except OffsetOutOfRangeError:
                self._reset_out_of_range_offsets()
                return []
        return [record for records in by_partition.values() for record in records]

    def _reset_out_of_range_offsets(self) -> None:
        topic_partitions = list(self._initial_end_offsets)
        beginning_offsets = self._consumer.beginning_offsets(topic_partitions)
        end_offsets = self._consumer.end_offsets(topic_partitions)
        for topic_partition in topic_partitions:
            position = self._consumer.position(topic_partition)
            if position < beginning_offsets[topic_partition]:
                lost_count = beginning_offsets[topic_partition] - position
                self.lost_count += lost_count
                log.error(
                    "Kafka deleted %d messages of %s partition %d before they were read", lost_count, *topic_partition
                )
            elif position > end_offsets[topic_partition]:
                log.error("%s partition %d was truncated; reading it from the beginning", *topic_partition)
            else:
                continue
            self._consumer.seek(topic_partition, beginning_offsets[topic_partition])

    def fetch_records(self, addresses: Iterable[MessageAddress]) -> Generator[Any, None, None]:
        """Yield the undecoded record at each of `addresses`, or None if it was deleted. This moves `offsets`."""
        with translate_kafka_errors(self._connection):
            beginning_offsets = self._consumer.beginning_offsets(list(self._initial_end_offsets))
        records_by_address: dict[MessageAddress, Any] = {}
        for address in addresses:
            topic, partition, offset = address
            topic_partition = TopicPartition(topic, partition)
            is_retained = (
                beginning_offsets.get(topic_partition, 0) <= offset < self._initial_end_offsets.get(topic_partition, 0)
            )
            if is_retained and address not in records_by_address:
                records_by_address = self._fetch_batch_at(topic_partition, offset)
            yield records_by_address.get(address)

    def _fetch_batch_at(self, topic_partition: TopicPartition, offset: int) -> dict[MessageAddress, Any]:
        """Seek to `offset` and return the first batch that has records of `topic_partition`, by address."""
        self._consumer.seek(topic_partition, offset)
        while not self.is_caught_up:
            records = self.poll_raw(1)
            if any(TopicPartition(record.topic, record.partition) == topic_partition for record in records):
                return {(record.topic, record.partition, record.offset): record for record in records}
        return {}

    def close(self) -> None:
        """Close the connection to Kafka."""
        self._consumer.close()


def _list_topic_partitions(connection: Connection, topics: tuple[str, ...]) -> list[TopicPartition]:
    """List the partitions of `topics`, which are named with or without the deployment's prefix."""
    names = [topic if topic in ALL_TOPICS else topic.removeprefix(f"{connection.prefix}.") for topic in topics]
    if not names or any(name not in ALL_TOPICS for name in names):
        raise OrcastError(f"expected one or more of the topics {', '.join(ALL_TOPICS)}; got {list(topics)}")
    router = ensure_topics(connection, names, for_writing=False)
    return [
        TopicPartition(connection.get_topic_name(name), partition)
        for name in names
        for partition in router.list_partitions(name)
    ]


MessageStream = Generator[AnyMessage, None, None]


@overload
def subscribe(topic: Literal["forecasts"], /, **options: Any) -> Generator[Forecast, None, None]: ...
@overload
def subscribe(topic: Literal["rooms"], /, **options: Any) -> Generator[Room, None, None]: ...
@overload
def subscribe(topic: Literal["alerts"], /, **options: Any) -> Generator[Alert, None, None]: ...
@overload
def subscribe(topic: Literal["rejected"], /, **options: Any) -> Generator[Rejection, None, None]: ...
@overload
def subscribe(*topics: str, **options: Any) -> MessageStream: ...
def subscribe(
    *topics: str, until_idle: float | None = None, until_end: bool = False, marks: bool = False, **options: Any
) -> MessageStream:
    """Iterate over the messages of `topics`. By default it yields only new messages and never ends.

    Args:
        *topics: Topic names, with or without the deployment's prefix.
        until_idle: Stop after this many seconds without a message.
        until_end: Stop after the messages that the topics held at the time of this call.
        marks: Also yield watermarks.
        **options: `from_start`, `since`, `offsets` and `connection`, as for `Subscription`.

    Returns:
        A generator of decoded messages. Closing it closes the connection.

    Raises:
        OrcastError: A topic is unknown or unusable, or Kafka is unreachable.
    """
    # Created outside the generator, so that this call fixes the start offsets.
    subscription = Subscription(*topics, **options)
    return _iter_messages(subscription, math.inf if until_idle is None else until_idle, until_end, marks)


def _iter_messages(
    subscription: Subscription, idle_timeout_seconds: float, until_end: bool, include_watermarks: bool
) -> MessageStream:
    with closing(subscription):
        last_message_at = time.monotonic()
        while True:
            if messages := subscription.poll(POLL_TIMEOUT_SECONDS):
                yield from (message for message in messages if include_watermarks or not isinstance(message, Watermark))
                last_message_at = time.monotonic()
            is_idle = time.monotonic() - last_message_at >= idle_timeout_seconds
            if (until_end or is_idle) and subscription.is_caught_up:
                return
