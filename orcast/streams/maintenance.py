"""Commands that read the input topics again: exporting their records, and resending rejected messages."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import datetime
from hashlib import blake2b
from typing import Any

from orcast.common.errors import OrcastError
from orcast.schemas.control import Rejection, Watermark
from orcast.schemas.records import Record
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.serde import prepend_schema_id
from orcast.streams.client import Subscription
from orcast.streams.protocols import POLL_TIMEOUT_SECONDS, LogProducer, LogSubscription, MessageLog
from orcast.streams.topics import INPUT_TOPICS, ProducerRecord, TopicCodec

_MAX_REPORTED_ERRORS = 10


def export_records(on_progress: Callable[[str], None]) -> Iterator[Record]:
    """Yield every record that the input topics held when iteration began.

    Args:
        on_progress: Receives a line about undecodable messages, which the worker rejects too, and deleted ones.
    """
    connection = Connection.from_environment()
    unreadable_count = 0
    with closing(Subscription(*INPUT_TOPICS, from_start=True, connection=connection)) as subscription:
        for raw_record in _poll_until_caught_up(subscription):
            try:
                message = connection.decode(raw_record.value, raw_record.headers)
            except OrcastError as error:
                unreadable_count += 1
                if unreadable_count <= _MAX_REPORTED_ERRORS:
                    location = f"{raw_record.topic} partition {raw_record.partition} offset {raw_record.offset}"
                    on_progress(f"Skipped {location}: {error}")
                continue
            if isinstance(message, Record):
                yield message
    if subscription.lost_count:
        on_progress(f"Kafka deleted {subscription.lost_count:,} messages before they could be read")
    if unreadable_count > _MAX_REPORTED_ERRORS:
        on_progress(f"Skipped {unreadable_count:,} unreadable messages in all")


def _poll_until_caught_up(subscription: LogSubscription) -> Iterator[Any]:
    """Yield the undecoded records, except tombstones."""
    while not subscription.is_caught_up:
        yield from (
            raw_record for raw_record in subscription.poll_raw(POLL_TIMEOUT_SECONDS) if raw_record.value is not None
        )


def read_rejections(message_log: MessageLog, since: datetime | None = None) -> Iterator[tuple[float, Rejection]]:
    """Yield each rejection published at or after `since`, after its send time in epoch seconds."""
    with closing(message_log.open_subscription("rejected", from_start=True, since=since)) as subscription:
        for record in _poll_until_caught_up(subscription):
            with suppress(OrcastError):
                if isinstance(message := message_log.codec.decode(record.value, record.headers), Rejection):
                    yield record.timestamp / 1000, message


def resend_rejected(
    message_log: MessageLog, producer: LogProducer, *, since: datetime | None = None, reason: str = ""
) -> tuple[int, int]:
    """Resend the original bytes of rejected messages to their original partitions.

    Args:
        message_log: The deployment's topics.
        producer: The producer of the deployment.
        since: Select only rejections published at or after this time.
        reason: Select only rejections whose reason contains this text.

    Returns:
        The number of distinct messages sent, and the number that the log has already deleted.
    """
    codec = message_log.codec
    short_names = {codec.get_topic_name(name): name for name in (*INPUT_TOPICS, "forwarded")}
    addresses = {
        (rejection.topic, rejection.partition, rejection.offset)
        for _, rejection in read_rejections(message_log, since)
        if rejection.topic in short_names and reason in rejection.reason
    }
    # A message that was resent and rejected again has two rejections, so messages are deduplicated by content.
    sent_digests: set[bytes] = set()
    deleted_count = 0
    with closing(message_log.open_subscription(*short_names.values())) as subscription:
        for record in subscription.fetch_records(sorted(addresses)):
            if record is None or record.value is None:
                deleted_count += 1
                continue
            value = prepend_schema_id(record.value, record.headers)
            digest = blake2b(value).digest()
            if digest in sent_digests or _is_watermark(codec, value):
                continue
            sent_digests.add(digest)
            producer.send_encoded([ProducerRecord(short_names[record.topic], record.partition, record.key, value)])
    return len(sent_digests), deleted_count


def _is_watermark(codec: TopicCodec, data: bytes) -> bool:
    """Return whether `data` is a watermark, which is valid only at its original offset."""
    try:
        return isinstance(codec.decode(data), Watermark)
    except OrcastError:
        return False
