"""The stream task, which binds a processor to one partition and commits its results."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from orcast.common.errors import OrcastError
from orcast.common.time import MINUTE
from orcast.schemas.control import Rejection
from orcast.streams import metrics
from orcast.streams.logs import log_event
from orcast.streams.processors.base import PendingCommit, Processor, ProcessorContext
from orcast.streams.runtime.catch_up import MIN_LAG_FOR_FILTERING, CatchUpFilter, compute_rebuild_start
from orcast.streams.runtime.lag import BACKLOG_THRESHOLD_MESSAGES, LagTracker
from orcast.streams.runtime.message_log import Batch, FetchResult, PartitionReader, RawMessage, RecordFilter
from orcast.streams.state import Checkpoint, FencedError, StateChanges, StateStore
from orcast.streams.topics import ProducerRecord

SendCallback = Callable[[Sequence[ProducerRecord]], Awaitable[None]]
AcknowledgeCallback = Callable[[Mapping[str, int]], None]  # receives the stored offsets, by topic

# Partitions emit each minute's tick in staggered slots, just after the minute starts.
TICK_SLOT_COUNT = 4
TICK_SLOT_SECONDS = 0.4

_ADVANCE_EXECUTOR = ThreadPoolExecutor(max_workers=1)


class _InvalidStateError(Exception):
    """The stored state is inconsistent, and must be rebuilt from the topics."""


class StreamTask:
    """Performs a processor's I/O. Call `initialize` once, then `commit` for each batch; discard it after any error.

    Args:
        processor_type: The processor class to run.
        partition: The partition number.
        context: The worker's shared configuration.
        store: The partition's state store.
        reader: Reads the partition's input topics directly.
        send_records: Sends records, and returns once all are acknowledged.
    """

    def __init__(
        self,
        processor_type: type[Processor],
        partition: int,
        context: ProcessorContext,
        store: StateStore,
        reader: PartitionReader,
        send_records: SendCallback,
    ) -> None:
        self._processor_type = processor_type
        self._partition = partition
        self.context = context
        self._codec = context.router.codec
        self._store = store
        self._reader = reader
        self._send_records = send_records

        self._processor = processor_type(context, partition, processor_type.build_initial_checkpoint(context))
        self._stored_offsets: dict[str, int] = {}
        self._stored_minute = -math.inf
        self._has_more_work = False
        self._catch_up_filter: CatchUpFilter | None = None  # set during a long backlog on the wall clock

        self.lag_tracker = LagTracker()
        self.last_progress_at = -math.inf
        self.last_tick_at = time.monotonic()

    @property
    def labels(self) -> dict[str, object]:
        """The labels that identify this task in logs and metrics."""
        return {"stage": self._processor.name, "partition": self._partition}

    @property
    def stale_feeds(self) -> dict[str, bool]:
        return self._processor.stale_feeds

    @property
    def entry_count(self) -> int:
        return self._processor.entry_count

    @property
    def has_pending_reads(self) -> bool:
        """Whether the next commit has messages to read even if its batch is empty."""
        return bool(self.lag_tracker.get_direct_read_targets(self._offsets))

    @property
    def has_deferred_work(self) -> bool:
        """Whether part of the last tick has not been emitted yet."""
        return self._processor.has_deferred_work

    @property
    def has_backlog(self) -> bool:
        """Whether many messages are unread, or the clock needs further commits to reach its target."""
        return self.lag_tracker.lag > BACKLOG_THRESHOLD_MESSAGES or self._has_more_work

    @property
    def _offsets(self) -> dict[str, int]:
        return self._processor.checkpoint.offsets

    async def initialize(self) -> None:
        """Fence the previous owner, and restore its state or rebuild it from the topics."""
        # Reach the log before claiming, so that a worker that is disconnected from it never fences a healthy one.
        await self._reader.start()
        await self._reader.fetch_end_offsets()
        await self._store.claim_ownership()
        try:
            await self._restore_state(
                await self._store.load_checkpoint(self._processor_type.build_initial_checkpoint(self.context))
            )
        except _InvalidStateError as error:
            log_event("Rebuilding from the topics", logging.WARNING, **self.labels, cause=str(error))
            await self._reset_state()
        if self._processor.checkpoint == self._processor_type.build_initial_checkpoint(self.context):
            self._offsets.update(await self._find_initial_offsets())
        for topic in self._processor.reconciled_topics:
            self._processor.restore_published(await asyncio.to_thread(self._reader.history.read_recent_messages, topic))
        log_event("Partition initialized", **self.labels, offsets=self._offsets)

    async def commit(
        self, batch: Batch, acknowledge: AcknowledgeCallback, *, runs_deferred_slice: bool = False
    ) -> None:
        """Process `batch`, publish the outputs and store the state.

        docs/concepts/worker.md lists the six steps, and the effect of a crash after each.

        Args:
            batch: Messages from the live consumer, by topic. It may be empty, since the clock advances without
                messages.
            acknowledge: Called with the stored offsets after everything else has succeeded.
            runs_deferred_slice: Whether to also emit a slice of any deferred work.

        Raises:
            FencedError: Another worker owns the partition, or the store has lost data.
        """
        processor = self._processor
        wall_time = self.context.get_wall_time()
        is_tick_due = processor.is_tick_due(wall_time)
        defers_tick = is_tick_due and not self._can_emit_tick(wall_time, batch)
        emits_tick = is_tick_due and not defers_tick

        # 1. Read what the live consumer skipped. A tick is emitted only once, so it first reads to the end offsets.
        fetch_result = await self._fetch_messages(batch, read_to_end=emits_tick)

        # 2. Decode each new message and process or reject it.
        for topic, messages in fetch_result.messages.items():
            self._process_messages(topic, messages)
        for topic, lost_offsets in fetch_result.lost_offsets.items():
            self._report_lost_offsets(topic, lost_offsets)
        self._offsets.update(fetch_result.next_offsets)

        if processor.has_deferred_work and runs_deferred_slice:
            processor.run_deferred_slice()
        follows_wall_clock = self.lag_tracker.check_caught_up(self._offsets) and not defers_tick
        while True:
            # 3. Advance the clock.
            self._has_more_work = await self._advance_clock(wall_time if follows_wall_clock else None)
            pending = processor.take_pending()

            # 4. Send the outputs, and send the watermarks only after the outputs that they cover are acknowledged.
            if pending.outputs or pending.watermarks:
                await self._store.verify_ownership()
                await self._send_records(pending.outputs)
                await self._send_records(pending.watermarks)

            # 5. Store the records, the clock and the offsets in one fenced write.
            if not pending.is_empty or self._offsets != self._stored_offsets:
                await self._write_state(pending)
                self._record_commit(pending)
            self._record_tick()
            self.last_progress_at = time.monotonic()
            if not self._has_more_work:
                break

        # 6. Acknowledge, so that the consumer group commits the offsets.
        acknowledge(self._stored_offsets)

    async def close(self) -> None:
        await self._reader.stop()

    async def _restore_state(self, checkpoint: Checkpoint) -> None:
        self._processor = self._processor_type(self.context, self._partition, checkpoint)
        self._stored_offsets = dict(checkpoint.offsets)
        end_offsets = await self._reader.fetch_end_offsets()
        if any(checkpoint.offsets[topic] > end_offset for topic, end_offset in end_offsets.items()):
            raise _InvalidStateError("the stored offsets are beyond the topics' end offsets")
        async for state_key, fields in self._store.iter_entries():
            if not fields:
                raise _InvalidStateError("an entry is missing from the state store")
            try:
                self._processor.restore_entry(state_key, fields)
            except OrcastError as error:
                raise _InvalidStateError(error) from None
            self.last_progress_at = time.monotonic()

    async def _reset_state(self) -> None:
        initial_checkpoint = self._processor_type.build_initial_checkpoint(self.context)
        state_keys = set(await self._store.list_state_keys())
        await self._store.write_state(initial_checkpoint, StateChanges(deleted_keys=state_keys))
        await self._restore_state(initial_checkpoint)

    async def _find_initial_offsets(self) -> dict[str, int]:
        """Return the start offsets of a partition with no state. The wall clock needs only recent messages."""
        beginning_offsets = await self._reader.fetch_beginning_offsets()
        initial_offsets = beginning_offsets
        if self._processor.uses_wall_clock:
            now = self.context.get_wall_time()
            initial_offsets = await self._reader.fetch_offsets_for_times(
                {topic: compute_rebuild_start(topic, now) for topic in beginning_offsets}
            )
        if truncated_topics := [
            topic for topic, offset in initial_offsets.items() if 0 < offset <= beginning_offsets[topic]
        ]:
            log_event(
                "Kafka has deleted messages that a rebuild would read",
                logging.WARNING,
                **self.labels,
                topics=truncated_topics,
            )
        return initial_offsets

    def _can_emit_tick(self, wall_time: float, batch: Batch) -> bool:
        """Allow the tick in this partition's slot, or earlier if `batch` has more than vitals, so events never wait."""
        slot_start = TICK_SLOT_SECONDS * (1 + self._partition % TICK_SLOT_COUNT)
        has_slot_started = wall_time % MINUTE >= slot_start
        has_urgent_input = any(topic != "vitals" for topic in batch)
        return (has_slot_started or has_urgent_input) and self.lag_tracker.is_caught_up

    async def _fetch_messages(self, batch: Batch, *, read_to_end: bool) -> FetchResult:
        """Return each topic's next messages: those in `batch`, or a direct read if earlier ones are missing."""
        if read_to_end or self.lag_tracker.should_sample_end_offsets():
            read_to_end = read_to_end or not self._processor.has_live_consumer
            await self._store.verify_ownership()
            self.lag_tracker.record_end_offsets(
                await self._reader.fetch_end_offsets(), self._offsets, read_to_end=read_to_end
            )
        self.lag_tracker.record_delivery(batch, self._offsets)
        direct_read_targets = self.lag_tracker.get_direct_read_targets(self._offsets)

        fetch_result = FetchResult()
        if direct_read_targets:
            fetch_result = await self._reader.read_messages(
                self._offsets, direct_read_targets, await self._get_record_filter()
            )
            metrics.MESSAGES_READ_DIRECTLY.labels(self._processor.name).inc(
                sum(map(len, fetch_result.messages.values()))
            )
        else:
            self._catch_up_filter = None
        fetch_result.messages |= {
            topic: list(messages) for topic, messages in batch.items() if topic not in direct_read_targets
        }
        return fetch_result

    async def _get_record_filter(self) -> RecordFilter | None:
        if (
            self._catch_up_filter is None
            and self._processor.uses_wall_clock
            and self.lag_tracker.lag > MIN_LAG_FOR_FILTERING
        ):
            self._catch_up_filter = await CatchUpFilter.from_history(
                self._reader.history, self.context.model.span, self.context.get_wall_time()
            )
        return self._catch_up_filter.filter_records if self._catch_up_filter else None

    def _process_messages(self, topic: str, messages: Sequence[RawMessage]) -> None:
        offsets = self._offsets
        new_message_count = 0
        for raw_message in messages:
            if raw_message.offset < offsets[topic]:
                continue
            offsets[topic] = raw_message.offset + 1
            new_message_count += 1
            if raw_message.value is None:
                continue
            try:
                message = self._codec.decode(raw_message.value, raw_message.headers)
                self._processor.process_message(
                    topic, message, self._codec.to_native_encoding(message, raw_message.value)
                )
            except OrcastError as error:
                self._emit_rejection(topic, raw_message.offset, str(error))
        metrics.MESSAGES_READ.labels(self._processor.name).inc(new_message_count)

    def _report_lost_offsets(self, topic: str, lost_offsets: range) -> None:
        log_event(
            "Kafka deleted messages before they were read",
            logging.ERROR,
            **self.labels,
            topic=topic,
            count=len(lost_offsets),
        )
        metrics.MESSAGES_LOST.inc(len(lost_offsets))
        self._emit_rejection(
            topic,
            lost_offsets.start,
            f"Kafka deleted {len(lost_offsets):,} messages, starting at this offset, before they were read",
        )

    def _emit_rejection(self, topic: str, offset: int, reason: str) -> None:
        full_name = self._codec.get_topic_name(topic)
        self._processor.emit_messages(
            [Rejection(topic=full_name, partition=self._partition, offset=offset, reason=reason)]
        )

    async def _advance_clock(self, wall_time: float | None) -> bool:
        if self._processor.should_advance_in_thread:
            return await asyncio.get_running_loop().run_in_executor(
                _ADVANCE_EXECUTOR, self._processor.advance_clock, wall_time
            )
        return self._processor.advance_clock(wall_time)

    async def _write_state(self, pending: PendingCommit) -> None:
        try:
            await self._store.write_state(self._processor.checkpoint, pending.changes)
        except FencedError:
            if any(record.topic in self._processor.reconciled_topics for record in pending.outputs):
                # The new owner may have read the topic before these outputs reached it. Fencing that owner forces it to
                # read the topic again.
                await self._store.claim_ownership()
            raise

    def _record_commit(self, pending: PendingCommit) -> None:
        self._stored_offsets = dict(self._offsets)

        sent_counts = Counter(record.topic for record in pending.outputs)
        for topic, count in sent_counts.items():
            metrics.MESSAGES_SENT.labels(topic).inc(count)
        if rejected_count := sent_counts["rejected"]:
            metrics.MESSAGES_REJECTED.inc(rejected_count)
            log_event("Rejected messages; `orcast subscribe rejected` lists them", **self.labels, count=rejected_count)

    def _record_tick(self) -> None:
        now = self._processor.checkpoint.now
        if now is not None and now // MINUTE > self._stored_minute:
            self._stored_minute = now // MINUTE
            self.last_tick_at = time.monotonic()
