"""The subprocess that `RoomSubprocess` starts. It reads `updates` directly, and commits like any other stage."""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from queue import SimpleQueue

import uvloop

from orcast.common.errors import OrcastError
from orcast.common.garbage_collection import tune_for_batches
from orcast.models.booked_lengths import BookedLengthModel
from orcast.services.worker.kafka_backend import KafkaWorkerBackend, WorkerContext, connect_redis
from orcast.services.worker.room_subprocess import (
    MESSAGE_INTERVAL_SECONDS,
    RELAYED_COUNTERS,
    RoomAssignment,
    RoomReport,
    RoomStageSettings,
)
from orcast.services.worker.task_manager import FENCED_DELAY_SECONDS, TaskManager
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.admin import ensure_topics
from orcast.streams.backends.kafka.producer import create_producer, send_in_batches
from orcast.streams.logs import configure_logging, log, log_event
from orcast.streams.processors.sites import RoomProcessor
from orcast.streams.topics import ProducerRecord, TopicRouter

# On a machine with no spare core, forecasts and alerts come first.
_NICE_INCREMENT = 5


class _ProducerOnlyClient:
    """A `KafkaClient` with no live consumer, and so no offsets to commit. It connects when it first sends."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._producer = create_producer(connection)
        self._start_lock = asyncio.Lock()

    async def send_records(self, records: Sequence[ProducerRecord]) -> None:
        async with self._start_lock:
            await self._producer.start()  # no effect once it has started
        await send_in_batches(self._producer, self._connection, records)

    def acknowledge_offsets(self, partition: int, offsets: Mapping[str, int]) -> None:
        """Do nothing, since the site stage commits the consumer group's offsets of the same topic."""

    def discard_offsets(self, partition: int, topics: Iterable[str]) -> None:
        """Do nothing, as for `acknowledge_offsets`."""


def _read_assignments(assignments: SimpleQueue[RoomAssignment]) -> None:
    """Queue each line of standard input, and exit when the worker closes it or is killed."""
    try:
        for line in sys.stdin.buffer:
            assignments.put(RoomAssignment.model_validate_json(line))
    finally:
        os._exit(0)


def _build_context(settings: RoomStageSettings, connection: Connection, router: TopicRouter) -> WorkerContext:
    # This stage forecasts no case, so it needs only the room model and does not import PyTorch.
    model = BookedLengthModel.create().model_copy(update={"habits": settings.room_model})
    return WorkerContext(model, settings.sites, "stream", router, connection=connection)


def _drain_counters() -> list[tuple[str, str, float]]:
    increments = []
    for name, counter in RELAYED_COUNTERS.items():
        samples = (sample for family in counter.collect() for sample in family.samples)
        increments += [
            (name, label, sample.value)
            for sample in samples
            if sample.name.endswith("_total")
            for label in sample.labels.values()
        ]
        counter.clear()
    return increments


async def _run_stage(assignments: SimpleQueue[RoomAssignment]) -> None:
    connection = Connection.from_environment()
    router = ensure_topics(connection)
    settings = assignments.get().settings
    assert settings is not None
    context = _build_context(settings, connection, router)
    backend = KafkaWorkerBackend(connection, _ProducerOnlyClient(connection), await connect_redis(context))
    manager = TaskManager(backend, RoomProcessor, context)
    commit_task = asyncio.create_task(manager.run_idle_commits())
    assigned_at = time.monotonic()
    while not commit_task.done():
        while not assignments.empty():
            assignment = assignments.get()
            assigned_at = time.monotonic()
            manager.assigned_partitions = assignment.partitions
            if assignment.settings:
                manager.context = _build_context(assignment.settings, connection, router)
        # A stalled worker may have lost its partitions, and this process must not fence their new owner.
        if time.monotonic() - assigned_at > FENCED_DELAY_SECONDS:
            manager.assigned_partitions = None
        else:
            print(
                RoomReport(status=manager.get_status(), counter_increments=_drain_counters()).model_dump_json(),
                flush=True,
            )
        await asyncio.wait([commit_task], timeout=MESSAGE_INTERVAL_SECONDS)
    await commit_task


def run_process() -> None:
    """Run until standard input closes, or exit with status 1 after an error."""
    configure_logging()
    os.nice(_NICE_INCREMENT)
    tune_for_batches()
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the worker stops first, and then closes standard input
        signal.signal(signal_number, signal.SIG_IGN)
    assignments = SimpleQueue[RoomAssignment]()
    threading.Thread(target=_read_assignments, args=(assignments,), daemon=True).start()
    try:
        uvloop.new_event_loop().run_until_complete(_run_stage(assignments))
    except OrcastError as error:
        log_event("The room stage failed", logging.ERROR, cause=str(error))
    except Exception:
        log.exception("The room stage failed")
    os._exit(1)


if __name__ == "__main__":
    run_process()
