"""The `WorkerBackend` and the live consumer for SQLite."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from orcast.streams.backends.sqlite.database import Database, StorageError
from orcast.streams.backends.sqlite.log import SqliteLog
from orcast.streams.backends.sqlite.state_store import SqliteStateStore
from orcast.streams.runtime.lag import BACKLOG_THRESHOLD_MESSAGES
from orcast.streams.runtime.message_log import Batch
from orcast.streams.topics import ProducerRecord

# Vitals are used only at the next tick, which reads to the end of the log, so they are collected for this long.
_VITALS_BATCH_SECONDS = 0.25


class SqliteWorkerBackend:
    """Runs tasks on `message_log`, with their state in the same `database`.

    Attributes:
        stored_offsets: The offset up to which the state stores hold each topic's messages.
    """

    transient_errors = (StorageError,)

    def __init__(self, database: Database, message_log: SqliteLog) -> None:
        self._database = database
        self.message_log = message_log
        self.stored_offsets: dict[str, int] = {}

    def create_state_store(self, processor_name: str, partition: int) -> SqliteStateStore:
        return SqliteStateStore(self._database, processor_name, partition)

    async def send_records(self, records: Sequence[ProducerRecord]) -> None:
        self.message_log.append_records(records)

    def acknowledge_offsets(self, partition: int, offsets: Mapping[str, int]) -> None:
        self.stored_offsets.update(offsets)

    def discard_offsets(self, partition: int, topics: Iterable[str]) -> None:
        for topic in topics:
            self.stored_offsets.pop(topic, None)

    async def recover_from_error(self, error: Exception) -> str:
        return str(error)

    async def consume_topics(
        self, topics: Sequence[str], handle_batches: Callable[[Mapping[int, Batch]], Awaitable[None]]
    ) -> None:
        """Pass new messages of `topics` to `handle_batches` until cancelled. A backlog is left for a direct read."""
        log = self.message_log
        loop = asyncio.get_running_loop()
        append_event = asyncio.Event()
        urgent_topics = set(topics) - {"vitals"}

        def handle_append(appended_topics: Collection[str]) -> None:
            if not urgent_topics.isdisjoint(appended_topics):
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(append_event.set)

        positions = {topic: log.end_offsets[topic] for topic in topics}
        log.on_append = [*log.on_append, handle_append]
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_VITALS_BATCH_SECONDS):
                        await append_event.wait()
                append_event.clear()
                batch = {}
                for topic, offset in positions.items():
                    if log.end_offsets[topic] - offset > BACKLOG_THRESHOLD_MESSAGES:
                        offset = log.end_offsets[topic] - 1
                    messages, positions[topic] = log.read_messages(topic, offset)
                    if messages:
                        batch[topic] = messages
                if batch:
                    await handle_batches({0: batch})
        finally:
            log.on_append = [callback for callback in log.on_append if callback is not handle_append]
