"""Runs one processor's stream tasks on a backend, for the partitions assigned to this worker."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from orcast.services.worker.stage_status import StageStatus, TaskStatus
from orcast.streams import metrics
from orcast.streams.logs import log_event
from orcast.streams.priority import URGENT_TOPICS
from orcast.streams.processors.base import Processor, ProcessorContext
from orcast.streams.protocols import WorkerBackend
from orcast.streams.runtime.message_log import Batch
from orcast.streams.runtime.task import StreamTask
from orcast.streams.state import FencedError

IDLE_INTERVAL_SECONDS = 0.1
# The next slice of a tick waits for an interval in which the event loop is mostly idle, or else for the maximum.
_IDLE_SAMPLE_SECONDS = 0.01
_MAX_IDLE_CPU_FRACTION = 0.3
_MAX_SLICE_DELAY_SECONDS = 0.2
RETRY_DELAY_SECONDS = 1.0
# Long enough for a fenced worker to learn of the rebalance, so that it does not reclaim the partition.
FENCED_DELAY_SECONDS = 3.0


class _CommitFailure(NamedTuple):
    """The cause of a partition's last failed commit, and the retry time on the monotonic clock."""

    cause: str
    retry_at: float


class TaskManager:
    """Dispatches batches to one processor's tasks, and recreates a task whenever its commit fails.

    Args:
        backend: The log and the state stores.
        processor_type: The processor class to run.
        context: The worker's configuration. If the attribute is reassigned, as for a new model, the tasks are recreated
            one at a time.
    """

    def __init__(
        self,
        backend: WorkerBackend,
        processor_type: type[Processor],
        context: ProcessorContext,
    ) -> None:
        self._backend = backend
        self._processor_type = processor_type
        self._transient_errors: tuple[type[Exception], ...] = (FencedError, *backend.transient_errors)
        self._failures: dict[int, _CommitFailure] = {}
        self._last_commit_at = -math.inf
        self._has_fatal_error = False

        self.context = context
        self.name = processor_type.name
        self.input_topics = processor_type.input_topics
        self.assigned_partitions: set[int] | None = None  # None during a rebalance
        self.tasks: dict[int, StreamTask] = {}
        self.commit_lock = asyncio.Lock()
        self.last_progress_at = time.monotonic()

    def get_status(self) -> StageStatus:
        tasks = dict(self.tasks)
        return StageStatus(
            name=self.name,
            assigned_partitions=self.assigned_partitions,
            # One commit can take minutes during a state rebuild, so the tasks' own progress counts too.
            last_progress_at=max([self.last_progress_at, *(task.last_progress_at for task in tasks.values())]),
            tasks=[_build_task_status(partition, task) for partition, task in tasks.items()],
        )

    async def commit_batches(self, batches: Mapping[int, Batch]) -> None:
        """Commit every assigned partition, with its messages from `batches` if it has any."""
        is_urgent = not self.has_backlog and any(URGENT_TOPICS & batch.keys() for batch in batches.values())
        async with self.commit_lock:
            with self.context.priority_gate.pause_background() if is_urgent else nullcontext():
                await self._commit_all(batches)

    async def run_idle_commits(self) -> None:
        """Commit empty batches while none arrives, so that tasks read their backlogs and advance their clocks."""
        while True:
            if self._list_deferring_partitions() and not self._has_pending_reads:
                await _wait_for_idle_loop()
            else:
                await asyncio.sleep(0 if self._has_pending_reads else IDLE_INTERVAL_SECONDS)
            async with self.commit_lock:
                if self._has_pending_reads or time.monotonic() - self._last_commit_at >= IDLE_INTERVAL_SECONDS:
                    await self._commit_all({})
                await self._commit_deferred_slice()

    def _list_deferring_partitions(self) -> list[int]:
        assigned_partitions = (self.assigned_partitions or set()) if self._can_commit else set()
        return [index for index, task in self.tasks.items() if task.has_deferred_work and index in assigned_partitions]

    async def _commit_deferred_slice(self) -> None:
        """Commit one slice of one partition's tick. The lock is then released, so that a waiting batch goes next."""
        for partition in self._list_deferring_partitions()[:1]:
            await self._commit_partition(partition, {}, runs_deferred_slice=True)

    @property
    def _has_pending_reads(self) -> bool:
        return self._can_commit and any(task.has_pending_reads for task in self.tasks.values())

    @property
    def has_backlog(self) -> bool:
        return any(task.has_backlog for task in self.tasks.values())

    @property
    def _can_commit(self) -> bool:
        return self.assigned_partitions is not None and not self._has_fatal_error

    async def _commit_all(self, batches: Mapping[int, Batch]) -> None:
        """Drop any batch that cannot be committed now. Its partition's next task detects the gap and reads it."""
        if not self._can_commit:
            return
        partitions = sorted(self.assigned_partitions or ())
        outdated_partitions = [partition for partition, task in self.tasks.items() if task.context is not self.context]
        for partition in (self.tasks.keys() - partitions) | set(outdated_partitions[:1]):
            await self._close_task(partition)

        await asyncio.gather(
            *(self._commit_partition(partition, batches.get(partition, {})) for partition in partitions)
        )
        self._last_commit_at = time.monotonic()
        if self._failures.keys().isdisjoint(partitions):
            self.last_progress_at = self._last_commit_at

    async def _commit_partition(self, partition: int, batch: Batch, *, runs_deferred_slice: bool = False) -> None:
        """Commit `batch`. After a transient error, discard the task and restore it from the store after a delay."""
        failure = self._failures.get(partition)
        if failure and time.monotonic() < failure.retry_at:
            return
        try:
            if partition not in self.tasks:
                await self._open_task(partition)
            acknowledge = partial(self._acknowledge_offsets, partition)
            await self.tasks[partition].commit(batch, acknowledge, runs_deferred_slice=runs_deferred_slice)
            self._failures.pop(partition, None)
        except self._transient_errors as error:
            await self._handle_failure(partition, error)
        except Exception:
            # The worker is exiting. Another commit would store an offset past the message that caused the error.
            self._has_fatal_error = True
            raise

    def _acknowledge_offsets(self, partition: int, offsets: Mapping[str, int]) -> None:
        self._backend.acknowledge_offsets(partition, offsets)

    async def _handle_failure(self, partition: int, error: Exception) -> None:
        if isinstance(error, FencedError):
            cause, delay_seconds = (
                ("another owner", FENCED_DELAY_SECONDS) if error.has_other_owner else ("Redis lost data", 0.0)
            )
        else:
            cause, delay_seconds = await self._backend.recover_from_error(error), RETRY_DELAY_SECONDS
        previous_failure = self._failures.get(partition)
        if previous_failure is None or previous_failure.cause != cause:
            log_event("A commit failed", logging.WARNING, stage=self.name, partition=partition, cause=cause)
        metrics.COMMIT_FAILURES.labels(cause).inc()
        await self._close_task(partition)
        self._failures[partition] = _CommitFailure(cause, time.monotonic() + delay_seconds)

    async def _open_task(self, partition: int) -> None:
        store = self._backend.create_state_store(self.name, partition)
        reader = self._backend.message_log.create_partition_reader(self.input_topics, partition)
        self.tasks[partition] = StreamTask(
            self._processor_type, partition, self.context, store, reader, self._backend.send_records
        )
        await self.tasks[partition].initialize()

    async def _close_task(self, partition: int) -> None:
        self._backend.discard_offsets(partition, self.input_topics)
        await self.tasks.pop(partition).close()


def _build_task_status(partition: int, task: StreamTask) -> TaskStatus:
    return TaskStatus(
        partition=partition,
        lag=task.lag_tracker.lag,
        lag_seconds=task.lag_tracker.lag_seconds,
        is_caught_up=task.lag_tracker.is_caught_up,
        last_tick_at=task.last_tick_at,
        entry_count=task.entry_count,
        stale_feeds=task.stale_feeds,
    )


async def _wait_for_idle_loop() -> None:
    """Wait until the consumer has delivered what it has, so that slices cannot starve it on a slow machine."""
    deadline = time.monotonic() + _MAX_SLICE_DELAY_SECONDS
    while time.monotonic() < deadline:
        cpu_seconds_before = time.thread_time()
        await asyncio.sleep(_IDLE_SAMPLE_SECONDS)
        if time.thread_time() - cpu_seconds_before < _MAX_IDLE_CPU_FRACTION * _IDLE_SAMPLE_SECONDS:
            return
