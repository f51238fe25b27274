"""The `orcast archive` process, which copies a deployment's topics to the archive."""

import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Event

from prometheus_client import Counter, Gauge

from orcast.archive.writer import ArchiveWriter, delete_files_before, open_archive
from orcast.common.arguments import ProgressCallback
from orcast.streams.checkpointed_consumer import CheckpointedConsumer, ConsumerRecord
from orcast.streams.protocols import MessageLog
from orcast.streams.topics import INPUT_TOPICS

SAVED_MESSAGES = Counter("orcast_archive_saved", "Messages saved in the archive")
LAG_SECONDS = Gauge("orcast_archive_lag_seconds", "How long the oldest message of the last commit had waited in Kafka")

ARCHIVED_TOPICS = (*INPUT_TOPICS, "rooms", "alerts", "updates")
_COMMIT_INTERVAL_SECONDS = 2
_MAX_BATCH_SIZE = 50_000


def run_archiver(
    message_log: MessageLog,
    stop_event: Event,
    directory: Path,
    keep_days: int | None,
    *,
    once: bool,
    on_progress: ProgressCallback,
) -> None:
    """Archive messages until `stop_event` is set.

    Args:
        message_log: The deployment's topics.
        stop_event: Set to request a final commit and exit.
        directory: The archive's directory.
        keep_days: Delete files older than this many days. None keeps all.
        once: Return after reaching the end of the topics.
        on_progress: Receives status messages.
    """
    with (
        open_archive(directory, message_log.prefix) as archive,
        closing(
            CheckpointedConsumer("archive", message_log, ARCHIVED_TOPICS, archive.offsets, topic_ids=archive.topic_ids)
        ) as consumer,
    ):
        on_progress(f"Saving the topics of {message_log.prefix} in {directory}")
        saved_count = 0
        last_retention_date = None
        is_last_batch = False
        while not is_last_batch:
            consumer_records = _poll_batch(consumer, stop_event, once)
            is_last_batch = stop_event.is_set() or (once and consumer.is_caught_up)
            saved_count += _commit_batch(archive, consumer_records, consumer)

            today = datetime.now(UTC).date()
            if keep_days and (last_retention_date != today or is_last_batch) and consumer.is_caught_up:
                if deleted_count := delete_files_before(directory, today - timedelta(days=keep_days)):
                    on_progress(f"Deleted {deleted_count:,} files of days more than {keep_days} days ago")
                last_retention_date = today
        on_progress(f"Saved {saved_count:,} messages")


def _poll_batch(consumer: CheckpointedConsumer, stop_event: Event, once: bool) -> list[ConsumerRecord]:
    consumer_records: list[ConsumerRecord] = []
    deadline = time.monotonic() + _COMMIT_INTERVAL_SECONDS
    while time.monotonic() < deadline and len(consumer_records) < _MAX_BATCH_SIZE:
        consumer_records += consumer.poll()
        if stop_event.is_set() or (once and consumer.is_caught_up):
            break
    return consumer_records


def _commit_batch(
    archive: ArchiveWriter, consumer_records: list[ConsumerRecord], consumer: CheckpointedConsumer
) -> int:
    for message, raw_record in consumer_records:
        if message is None:
            archive.add_unreadable_message(
                raw_record.topic, raw_record.partition, raw_record.offset, raw_record.value or b""
            )
        else:
            archive.add_message(message)
    saved_count = archive.commit(consumer.offsets, consumer.topic_ids)
    SAVED_MESSAGES.inc(saved_count)
    now = time.time()
    LAG_SECONDS.set(now - min((consumer_record.sent_at for consumer_record in consumer_records), default=now))
    return saved_count
