"""The interfaces of a backend: a message log, and what a worker needs to run tasks on it.

There are two implementations, Kafka with Redis and SQLite. `tests/streams/test_conformance.py` runs against both.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Protocol, Self

from orcast.common.errors import OrcastError
from orcast.schemas.control import Watermark
from orcast.schemas.records import Record
from orcast.schemas.rooms import RoomAction
from orcast.schemas.staff import Roster, StaffAction
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.runtime.message_log import FetchedMessage, PartitionReader
from orcast.streams.state import StateStore
from orcast.streams.topics import INPUT_TOPICS, ProducerRecord, TopicCodec, TopicRouter

log = logging.getLogger(__name__)

POLL_TIMEOUT_SECONDS = 0.2

# A topic's full name, a partition and an offset.
MessageAddress = tuple[str, int, int]
# The next offset to read, by a topic's full name and a partition.
Offsets = Mapping[tuple[str, int], int]


class LogRecord(FetchedMessage, Protocol):
    """An undecoded message with its address. `topic` is the full name."""

    @property
    def topic(self) -> str: ...

    @property
    def partition(self) -> int: ...


class LogProducer(ABC):
    """Appends messages to a log. It is thread-safe, and each method returns only once its messages are durable.

    Attributes:
        topics: Routes and encodes the messages.
    """

    topics: TopicRouter

    def send(self, *messages: Record | RoomAction | Roster | StaffAction) -> None:
        """Send each of `messages` to the topic for its type and the partition for its key.

        Raises:
            OrcastError: The log did not acknowledge every message within the timeout.
        """
        self.send_encoded([self.topics.build_record(message) for message in messages])

    def mark(self, moment: datetime) -> None:
        """Send a watermark to every input partition, for workers on the stream clock.

        Args:
            moment: A timezone-aware time. Every record documented at or before it must already have been sent.

        Raises:
            OrcastError: The log did not acknowledge the watermark within the timeout.
        """
        watermark = Watermark(as_of=moment)
        self.send_encoded(
            record for topic in INPUT_TOPICS for record in self.topics.build_broadcast_records(topic, watermark)
        )

    @abstractmethod
    def send_encoded(self, records: Iterable[ProducerRecord]) -> None:
        """Send `records`, which are already encoded and routed, and wait for their acknowledgement."""

    @abstractmethod
    def close(self) -> None:
        """Release the producer's resources."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class LogSubscription(ABC):
    """Reads every message of some topics, in order within each partition. One thread uses it at a time.

    Attributes:
        codec: Decodes the messages.
        lost_count: The number of messages that were deleted before they were read.
    """

    codec: TopicCodec
    lost_count: int

    @property
    @abstractmethod
    def is_caught_up(self) -> bool:
        """Whether every message that the topics held at construction has been read."""

    @property
    @abstractmethod
    def offsets(self) -> dict[tuple[str, int], int]:
        """The next offset to read, by full topic name and partition."""

    @abstractmethod
    def fetch_lag(self) -> int:
        """Return the current number of unread messages in the topics."""

    @abstractmethod
    def poll_raw(self, timeout_seconds: float) -> Sequence[LogRecord]:
        """Return undecoded records, waiting up to `timeout_seconds` for the first."""

    @abstractmethod
    def fetch_records(self, addresses: Iterable[MessageAddress]) -> Generator[LogRecord | None, None, None]:
        """Yield the undecoded record at each of `addresses`, or None if it was deleted. This may move `offsets`."""

    @abstractmethod
    def close(self) -> None:
        """Release the subscription's resources."""

    def poll(self, timeout_seconds: float) -> list[AnyMessage]:
        """Return decoded messages, including watermarks. Undecodable messages are logged and skipped.

        Args:
            timeout_seconds: The maximum wait for the first message.
        """
        messages = []
        for record in self.poll_raw(timeout_seconds):
            try:
                if record.value is not None:
                    messages.append(self.codec.decode(record.value, record.headers))
            except OrcastError as error:
                log.warning(
                    "Skipped %s partition %d offset %d: %s", record.topic, record.partition, record.offset, error
                )
        return messages


class MessageLog(Protocol):
    """A deployment's topics. Topic arguments have no prefix. Methods raise `OrcastError` if it is unavailable."""

    @property
    def prefix(self) -> str:
        """The prefix of the topics' full names."""

    @property
    def codec(self) -> TopicCodec:
        """Names the topics and encodes their messages."""

    def open_producer(self, *, timeout: float = 120, required_topics: Collection[str] = ()) -> LogProducer:
        """Open a producer whose sends fail after about `timeout` seconds, and check its access to `required_topics`."""

    def open_subscription(
        self, *topics: str, from_start: bool = False, since: datetime | None = None, offsets: Offsets | None = None
    ) -> LogSubscription:
        """Open a subscription. It starts at `offsets`, or else `since`, or else the start or the end of a partition."""

    def create_partition_reader(self, topics: tuple[str, ...], partition: int) -> PartitionReader:
        """Create a reader of `partition` in each of `topics`."""

    def fetch_topic_ids(self, topics: Collection[str]) -> dict[str, str]:
        """Return the id of each of `topics` that has one, by full name. A recreated topic has a new id."""


class WorkerBackend(Protocol):
    """What a worker's tasks use: the log, the state stores, and the live consumer's offsets.

    Attributes:
        message_log: The deployment's topics.
        transient_errors: The exceptions after which a task is restored and retried. Any other is fatal.
    """

    @property
    def message_log(self) -> MessageLog: ...

    @property
    def transient_errors(self) -> tuple[type[Exception], ...]: ...

    def create_state_store(self, processor_name: str, partition: int) -> StateStore:
        """Create the state store of one processor's partition."""

    async def send_records(self, records: Sequence[ProducerRecord]) -> None:
        """Send `records`, and return once they are durable."""

    def acknowledge_offsets(self, partition: int, offsets: Mapping[str, int]) -> None:
        """Report that the state store holds `offsets` for `partition`."""

    def discard_offsets(self, partition: int, topics: Iterable[str]) -> None:
        """Withdraw the acknowledged offsets of `partition` in `topics`."""

    async def recover_from_error(self, error: Exception) -> str:
        """Prepare for a retry after one of `transient_errors`, and return its cause, with no record values."""
