"""The topics, and the routing of each message to a topic and partition."""

from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

from kafka.partitioner.default import murmur2

from orcast.common.errors import OrcastError
from orcast.schemas.control import Rejection, Watermark
from orcast.schemas.forecasts import CaseUpdate, Forecast
from orcast.schemas.records import CaseRecord, EventRecord, MedicationRecord, VitalsRecord
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.schemas.staff import Roster, StaffAction, StaffAdvice
from orcast.schemas.wire.message_types import AnyMessage

INPUT_TOPICS = ("cases", "events", "vitals", "medications")
OUTPUT_TOPICS = ("forecasts", "rooms", "alerts", "rejected")
# Only orcast reads these, so they always use its native encoding. `forwarded` carries a record that arrived on the
# wrong partition to its case's partition. `updates` repartitions case updates by site.
INTERNAL_TOPICS = ("forwarded", "updates")
ALL_TOPICS = INPUT_TOPICS + OUTPUT_TOPICS + INTERNAL_TOPICS

# A state rebuild needs bookings made long in advance, and the events that show which of those cases have ended.
BOOKING_TOPICS = ("cases", "events", "forwarded")
BOOKING_RETENTION_DAYS = 120
# A booking can precede its case by any time, so a rebuild reads all of `cases`, which keeps at least this long.
MIN_CASES_RETENTION_DAYS = 730

# The topic and the key field of each message type.
_ROUTES: dict[type, tuple[str, str]] = {
    CaseRecord: ("cases", "case_id"),
    EventRecord: ("events", "case_id"),
    VitalsRecord: ("vitals", "case_id"),
    MedicationRecord: ("medications", "case_id"),
    Forecast: ("forecasts", "case_id"),
    Room: ("rooms", "site"),
    Alert: ("alerts", "site"),
    Rejection: ("rejected", "topic"),
    CaseUpdate: ("updates", "site"),
    RoomAction: ("updates", "site"),
    Roster: ("updates", "site"),
    StaffAction: ("updates", "site"),
    # It has names, so it stays on an internal topic. The board serves it to those who have the right.
    StaffAdvice: ("updates", "site"),
}

_POSITIVE_INT32_MASK = 0x7FFFFFFF


class ProducerRecord(NamedTuple):
    """An encoded and routed message. `topic` has no prefix."""

    topic: str
    partition: int
    key: bytes | None
    value: bytes


class TopicCodec(Protocol):
    """Names a deployment's topics and encodes their messages. `topic` and `name` have no prefix."""

    def get_topic_name(self, name: str) -> str:
        """Return the topic's full name."""

    def encode(self, topic: str, message: AnyMessage) -> bytes:
        """Encode `message` for `topic`."""

    def decode(self, data: bytes, headers: Iterable[tuple[str, bytes | None]] | None = None) -> AnyMessage:
        """Decode `data`, raising `OrcastError` only if the message itself is invalid."""

    def to_native_encoding(self, message: AnyMessage, data: bytes) -> bytes:
        """Return `message`, which was decoded from `data`, in orcast's native Avro encoding."""


@lru_cache(maxsize=65_536)
def compute_partition(key: str, partition_count: int) -> int:
    """Return the partition of `key`, as the default partitioner of Kafka's Java client does."""
    return int(murmur2(key.encode()) & _POSITIVE_INT32_MASK) % partition_count


class TopicRouter:
    """Routes and encodes a deployment's messages. It performs no I/O to the broker.

    Args:
        codec: Names the topics and encodes their messages.
        partition_counts: The partition count of each usable topic.
        errors: The reason why each other topic is unusable. Routing to one raises `OrcastError` with it.

    Raises:
        OrcastError: The input and internal topics have different partition counts.
    """

    def __init__(
        self, codec: TopicCodec, partition_counts: Mapping[str, int], errors: Mapping[str, str] | None = None
    ) -> None:
        self.codec = codec
        self._partition_counts = partition_counts
        self._errors = errors or {}

        copartitioned_counts = {
            name: partition_counts[name] for name in INPUT_TOPICS + INTERNAL_TOPICS if name in partition_counts
        }
        if len(set(copartitioned_counts.values())) > 1:
            summary = ", ".join(
                f"{codec.get_topic_name(name)} has {count}" for name, count in copartitioned_counts.items()
            )
            raise OrcastError(f"these topics need equal partition counts, so that a case has one owner: {summary}")

    @cached_property
    def partition_count(self) -> int:
        """The partition count that the input and internal topics share."""
        return self._get_partition_count("cases")

    def build_record(self, message: AnyMessage) -> ProducerRecord:
        """Encode `message` for the topic of its type and the partition of its key."""
        topic, key_field = _ROUTES[type(message)]
        key = getattr(message, key_field)
        partition = compute_partition(key, self._get_partition_count(topic))
        return ProducerRecord(topic, partition, key.encode(), self.codec.encode(topic, message))

    def build_broadcast_records(self, topic: str, watermark: Watermark) -> list[ProducerRecord]:
        """Encode `watermark` for every partition of `topic`."""
        value = self.codec.encode(topic, watermark)
        return [ProducerRecord(topic, partition, None, value) for partition in self.list_partitions(topic)]

    def list_partitions(self, topic: str) -> range:
        """Return the partition numbers of `topic`, or raise `OrcastError` if it is unusable."""
        return range(self._get_partition_count(topic))

    def _get_partition_count(self, topic: str) -> int:
        if topic in self._errors:
            raise OrcastError(self._errors[topic])
        return self._partition_counts[topic]
