"""Copies the open cases, entries and alerts of a data directory to Kafka."""

import asyncio
from collections.abc import Iterator
from contextlib import closing
from threading import Event

from orcast.archive.reader import is_archive, read_manifest
from orcast.archive.writer import open_archive
from orcast.common.arguments import ProgressCallback
from orcast.common.errors import OrcastError
from orcast.schemas.control import Watermark
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.staff import StaffAdvice
from orcast.schemas.wire.message_types import AnyMessage
from orcast.services.archiver import ARCHIVED_TOPICS, run_archiver
from orcast.services.serve.data_directory import DataDirectory
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.log import SqliteLog
from orcast.streams.backends.sqlite.state_store import SqliteStateStore
from orcast.streams.processors.cases import CaseProcessor, decode_stored_records
from orcast.streams.protocols import MessageLog
from orcast.streams.state import Checkpoint
from orcast.streams.topics import INPUT_TOPICS


def migrate_to_log(data: DataDirectory, target_log: MessageLog, on_progress: ProgressCallback) -> int:
    """Send `target_log` what its workers need to continue the day, and point the archive at it.

    The log in `data` is unchanged, so the command can be repeated after a failure. Repeated messages have no effect.

    Returns:
        The number of messages sent.

    Raises:
        OrcastError: `orcast serve` is running on `data`, or `target_log` is unavailable.
    """
    data.require_database()
    with data.lock_directory(), closing(Database(data.database)) as database:
        source_log = SqliteLog(database)
        if is_archive(data.archive) and read_manifest(data.archive).topic_ids not in (
            {},
            source_log.fetch_topic_ids(ARCHIVED_TOPICS),
        ):
            raise OrcastError(f"--data {data.root} has already been migrated")
        run_archiver(source_log, Event(), data.archive, None, once=True, on_progress=on_progress)
        with target_log.open_producer(required_topics=ARCHIVED_TOPICS) as producer:
            records = [producer.topics.build_record(message) for message in _iter_messages(database, source_log)]
            producer.send_encoded(records)
        # The archive already has these messages, so its next consumer starts after them.
        with (
            closing(target_log.open_subscription(*ARCHIVED_TOPICS)) as subscription,
            open_archive(data.archive, source_log.prefix) as archive,
        ):
            offsets = [(topic, partition, offset) for (topic, partition), offset in subscription.offsets.items()]
            archive.switch_deployment(target_log.prefix, offsets, target_log.fetch_topic_ids(ARCHIVED_TOPICS))
    return len(records)


def _iter_messages(database: Database, source_log: SqliteLog) -> Iterator[AnyMessage]:
    # Alerts come first, so that a worker adopts their ids and nobody is notified again.
    for topic in ("alerts", "updates"):
        for message in source_log.read_recent_messages(topic):
            if not isinstance(message, CaseUpdate | Watermark | StaffAdvice):
                yield message
    # Measurements have been trimmed from the log, but the state holds those of every open case.
    store = SqliteStateStore(database, CaseProcessor.name)
    yield from asyncio.run(_load_stored_records(store))
    checkpoint = asyncio.run(store.load_checkpoint(Checkpoint(clock="wall", partition_count=1)))
    unprocessed_offsets = {
        (source_log.codec.get_topic_name(topic), 0): offset for topic, offset in checkpoint.offsets.items()
    }
    with closing(source_log.open_subscription(*INPUT_TOPICS, from_start=True, offsets=unprocessed_offsets)) as tail:
        while not tail.is_caught_up:
            yield from tail.poll(0)


async def _load_stored_records(store: SqliteStateStore) -> list[AnyMessage]:
    return [record async for _, fields in store.iter_entries() for record in decode_stored_records(fields)]
