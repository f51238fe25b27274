"""The processor interface. A processor connects one partition to an engine, and performs no I/O."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from orcast.config.sites import Site
from orcast.models.booked_lengths import ServedModel
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.priority import PriorityGate
from orcast.streams.state import Checkpoint, ClockMode, StateChanges
from orcast.streams.topics import ProducerRecord, TopicRouter, compute_partition


def _get_wall_time() -> float:
    return time.time()


@dataclass(frozen=True)
class ProcessorContext:
    """The configuration that all of a worker's processors share.

    Attributes:
        model: The model that makes forecasts.
        sites: Site settings, by name.
        clock: Whether time follows the wall clock or the stream's watermarks.
        router: Routes and encodes output messages.
        get_wall_time: Returns epoch seconds. It is the processors' only source of wall time.
        priority_gate: Pauses the work that runs in a thread while urgent input is committed.
    """

    model: ServedModel
    sites: Mapping[str, Site]
    clock: ClockMode
    router: TopicRouter
    get_wall_time: Callable[[], float] = _get_wall_time
    priority_gate: PriorityGate = field(default_factory=PriorityGate)


@dataclass
class PendingCommit:
    """The results that one commit must make durable, in field order."""

    outputs: list[ProducerRecord] = field(default_factory=list)
    watermarks: list[ProducerRecord] = field(default_factory=list)
    changes: StateChanges = field(default_factory=StateChanges)

    @property
    def is_empty(self) -> bool:
        return not (self.outputs or self.watermarks or self.changes.fields or self.changes.deleted_keys)


class Processor(ABC):
    """A keyed, stateful operator that accumulates its outputs and state changes in `pending`.

    Args:
        context: The worker's shared configuration.
        partition: The partition number.
        checkpoint: The position to resume from. The processor updates it in place.

    Attributes:
        name: Identifies the processor in state store keys and metric labels.
        input_topics: The topics that it reads, without the prefix.
        has_live_consumer: Whether a live consumer delivers its messages. Otherwise they are all read directly.
    """

    name: ClassVar[str]
    has_live_consumer: ClassVar[bool] = True
    input_topics: ClassVar[tuple[str, ...]]

    def __init__(self, context: ProcessorContext, partition: int, checkpoint: Checkpoint) -> None:
        self.context = context
        self.partition = partition
        self.checkpoint = checkpoint
        self.uses_wall_clock = context.clock == "wall"
        self.pending = PendingCommit()
        # The watermark source of each case partition, which is its number as a string.
        self._case_partitions = [str(index) for index in range(context.router.partition_count)]
        self._site_partitions = {self._get_partition(site) for site in context.sites}

    @classmethod
    def build_initial_checkpoint(cls, context: ProcessorContext) -> Checkpoint:
        """Return the checkpoint of a partition that has read nothing."""
        return Checkpoint(
            clock=context.clock,
            partition_count=context.router.partition_count,
            offsets=dict.fromkeys(cls.input_topics, 0),
        )

    @property
    @abstractmethod
    def entry_count(self) -> int:
        """The number of cases or sites in memory."""

    @abstractmethod
    def restore_entry(self, state_key: str, fields: dict[str, bytes]) -> None:
        """Restore the case or site stored under `state_key` from its `fields`.

        Raises:
            OrcastError: The stored entry is corrupt.
        """

    @abstractmethod
    def process_message(self, topic: str, message: AnyMessage, data: bytes) -> None:
        """Process one input message.

        Args:
            topic: Its topic, without the prefix.
            message: The decoded message.
            data: The message in orcast's native Avro encoding, for storing or forwarding.

        Raises:
            OrcastError: The message is invalid and must be rejected.
        """

    @abstractmethod
    def advance_clock(self, wall_time: float | None) -> bool:
        """Advance the clock, adding the outputs that fall due to `pending`.

        Args:
            wall_time: Epoch seconds, or None while the wall clock must wait, as when the partition is lagging.

        Returns:
            Whether it stopped early, and must be called again after a commit.
        """

    def is_tick_due(self, wall_time: float) -> bool:
        """Return whether advancing to `wall_time` would publish a minute that later messages cannot revise."""
        return False

    @property
    def has_deferred_work(self) -> bool:
        """Whether `advance_clock` left work for `run_deferred_slice`, so that urgent input need not wait for it."""
        return False

    def run_deferred_slice(self) -> None:
        """Add the outputs of a short part of the deferred work to `pending`."""
        raise NotImplementedError

    @property
    def should_advance_in_thread(self) -> bool:
        """Whether `advance_clock` is slow enough to delay other partitions if it ran on the event loop."""
        return False

    @property
    def stale_feeds(self) -> dict[str, bool]:
        """Whether each site's feed of records is stale, by site name."""
        return {}

    @property
    def reconciled_topics(self) -> tuple[str, ...]:
        """The output topics whose recent messages `restore_published` needs, after the state is restored."""
        return ()

    def restore_published(self, messages: Iterable[AnyMessage]) -> None:
        """Record `messages` from one of `reconciled_topics` as published. The stored state may predate them."""
        raise NotImplementedError

    def emit_messages(self, messages: Iterable[AnyMessage]) -> None:
        """Queue `messages` for the next commit."""
        self.pending.outputs += map(self.context.router.build_record, messages)

    def take_pending(self) -> PendingCommit:
        """Return `pending`, and reset it."""
        pending = self.pending
        self.pending = PendingCommit()
        return pending

    def _get_partition(self, key: str) -> int:
        return compute_partition(key, self.context.router.partition_count)

    def _get_watermark(self, source: str) -> float:
        return self.checkpoint.watermarks.get(source, -math.inf)

    def _update_watermark(self, source: str, timestamp: float) -> None:
        self.checkpoint.watermarks[source] = max(timestamp, self._get_watermark(source))

    def _get_min_watermark(self, sources: Iterable[str]) -> float:
        return min(self._get_watermark(source) for source in sources)
