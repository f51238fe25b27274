"""The interfaces through which the runtime reads a message log, such as Kafka. Topic names have no prefix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from orcast.common.time import DAY
from orcast.schemas.wire.message_types import AnyMessage

# How far back recent history reaches, and how much of a measurement topic a state rebuild reads.
LOOKBACK_SECONDS = 4 * DAY


class RawMessage(Protocol):
    """An undecoded message. `value` is None for a tombstone."""

    @property
    def offset(self) -> int: ...

    @property
    def value(self) -> bytes | None: ...

    @property
    def headers(self) -> Any: ...


class FetchedMessage(RawMessage, Protocol):
    """A message from a direct read. `timestamp` is its send time, in epoch milliseconds."""

    @property
    def key(self) -> bytes | None: ...

    @property
    def timestamp(self) -> int: ...


# One partition's messages, by topic.
Batch = Mapping[str, Sequence[RawMessage]]
# Takes a topic and some of its messages, and returns those that must be processed.
RecordFilter = Callable[[str, Sequence[FetchedMessage]], Sequence[FetchedMessage]]


@dataclass
class FetchResult:
    """The result of one direct read. Each attribute is keyed by topic.

    Attributes:
        messages: The messages, in offset order.
        next_offsets: Where the read stopped. It can be beyond the last message, as transaction markers have offsets.
        lost_offsets: The requested offsets that had already been deleted.
    """

    messages: dict[str, list[RawMessage]] = field(default_factory=dict)
    next_offsets: dict[str, int] = field(default_factory=dict)
    lost_offsets: dict[str, range] = field(default_factory=dict)


class MessageHistory(Protocol):
    """Reads whole topics. It is used as a cache key, so instances for the same deployment must be equal."""

    def __hash__(self) -> int: ...

    def read_recent_messages(self, topic: str) -> list[AnyMessage]:
        """Return the last `LOOKBACK_SECONDS` of every partition of `topic`. This blocks.

        Raises:
            ConnectionError: The log is unavailable. The commit is retried.
        """


class PartitionReader(Protocol):
    """Reads one partition of a processor's input topics at explicit offsets."""

    @property
    def history(self) -> MessageHistory:
        """The reader of whole topics in the same log."""

    async def start(self) -> None:
        """Connect to the log."""

    async def stop(self) -> None:
        """Disconnect from the log."""

    async def fetch_beginning_offsets(self) -> dict[str, int]:
        """Return the offset of each topic's oldest retained message."""

    async def fetch_end_offsets(self) -> dict[str, int]:
        """Return the offset after each topic's last message that precedes any open transaction."""

    async def fetch_offsets_for_times(self, timestamps: Mapping[str, float]) -> dict[str, int]:
        """Return, for each topic, the first offset sent at or after its timestamp in epoch seconds, or else its end."""

    async def read_messages(
        self,
        start_offsets: Mapping[str, int],
        end_offsets: Mapping[str, int],
        record_filter: RecordFilter | None = None,
    ) -> FetchResult:
        """Read a bounded batch. It may stop before `end_offsets`, or continue past them.

        Args:
            start_offsets: The first offset to read in each topic.
            end_offsets: The topics to read, and the offset to reach in each.
            record_filter: Selects the messages to return. By default all are returned.
        """
