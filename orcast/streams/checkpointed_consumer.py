"""A consumer for services that store their own offsets and export their lag as metrics."""

import logging
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from prometheus_client import Counter, Gauge

from orcast.common.errors import OrcastError
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.protocols import POLL_TIMEOUT_SECONDS, LogRecord, LogSubscription, MessageAddress, MessageLog

log = logging.getLogger(__name__)

LAG_MESSAGES = Gauge("orcast_follower_lag_messages", "Messages in Kafka that the command has not read", ["command"])
LAG_CHECK_TIMESTAMP = Gauge(
    "orcast_follower_checked_timestamp_seconds", "Time of the last successful lag check", ["command"]
)
LOST_MESSAGES = Gauge(
    "orcast_follower_lost_messages", "Messages that Kafka deleted before the command read them", ["command"]
)
UNREADABLE_MESSAGES = Counter("orcast_follower_unreadable", "Messages that the command could not decode", ["command"])

_LAG_CHECK_INTERVAL_SECONDS = 10
# The time of each command's last successful lag check, on the monotonic clock.
_lag_check_times: dict[str, float] = {}


def get_seconds_since_contact(command: str) -> float:
    """Return the time since the consumer of `command` last reached its log, or infinity if it never has."""
    return time.monotonic() - _lag_check_times.get(command, -math.inf)


class ConsumerRecord(NamedTuple):
    """A consumed message.

    Attributes:
        message: The decoded message, or None if decoding failed.
        raw: The undecoded record.
    """

    message: AnyMessage | None
    raw: LogRecord

    @property
    def sent_at(self) -> float:
        """The record's send time, in epoch seconds."""
        return float(self.raw.timestamp / 1000)


class CheckpointedConsumer:
    """Resumes reading from offsets that the caller has stored.

    An offset is valid only in the topic that issued it, so the caller stores `topic_ids` with `offsets`. A topic whose
    id has changed, while the consumer was stopped or running, is read again as if it had no stored offsets.

    Args:
        command: The value of the `command` label in the metrics.
        message_log: The deployment's topics.
        topics: Topic names, without the prefix.
        offsets: The next address to read in each partition, from an earlier consumer's `offsets`.
        since: The start time for a partition that `offsets` lacks. Defaults to its oldest message.
        topic_ids: The earlier consumer's `topic_ids`. Offsets in a topic that it lacks are assumed to be valid.

    Attributes:
        offsets: The address of the next message to read in each partition.
        topic_ids: The id of the topic that each offset refers to, by full name.
    """

    def __init__(
        self,
        command: str,
        message_log: MessageLog,
        topics: Sequence[str],
        offsets: Iterable[MessageAddress],
        since: datetime | None = None,
        topic_ids: Mapping[str, str] | None = None,
    ) -> None:
        self._command = command
        self._log = message_log
        self._topics = topics
        self._since = since
        self.offsets = list(offsets)
        self.topic_ids = dict(topic_ids or {})
        self._lag_checked_at = -math.inf
        self._subscription: LogSubscription | None = self._open_subscription()

    @property
    def is_caught_up(self) -> bool:
        return self._subscription is not None and self._subscription.is_caught_up

    def poll(self) -> list[ConsumerRecord]:
        """Return the available records. While the log is unreachable, log a warning and return none."""
        try:
            records = self._poll_verified_records()
        except OrcastError as error:
            log.warning("Waiting for Kafka: %s", error)
            self.close()
            time.sleep(POLL_TIMEOUT_SECONDS)
            return []
        return [ConsumerRecord(self._decode_value(raw, raw.value), raw) for raw in records if raw.value is not None]

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()
            self._subscription = None

    def _open_subscription(self) -> LogSubscription:
        current_ids = self._log.fetch_topic_ids(self._topics)
        recreated_topics = [topic for topic, topic_id in self.topic_ids.items() if current_ids.get(topic) != topic_id]
        for topic in recreated_topics:
            log.warning("The topic %s has been recreated; reading it from the beginning", topic)
        valid_offsets = {
            (topic, partition): offset for topic, partition, offset in self.offsets if topic not in recreated_topics
        }
        subscription = self._log.open_subscription(
            *self._topics, offsets=valid_offsets, since=self._since, from_start=True
        )
        self.offsets = _list_addresses(subscription)
        # Opening a subscription creates any missing topics.
        self.topic_ids = self._log.fetch_topic_ids(self._topics) | current_ids
        return subscription

    def _poll_verified_records(self) -> Sequence[LogRecord]:
        subscription = self._subscription = self._subscription or self._open_subscription()
        records = subscription.poll_raw(POLL_TIMEOUT_SECONDS)
        offsets = _list_addresses(subscription)
        is_lag_check_due = time.monotonic() - self._lag_checked_at > _LAG_CHECK_INTERVAL_SECONDS
        # The ids are checked after the read, so that no batch from the middle of a new topic is returned.
        if (is_lag_check_due or offsets != self.offsets) and self._log.fetch_topic_ids(self._topics) != self.topic_ids:
            self.close()
            return []
        if is_lag_check_due:
            self._update_lag_metrics(subscription)
        self.offsets = offsets
        return records

    def _decode_value(self, raw: LogRecord, value: bytes) -> AnyMessage | None:
        try:
            return self._log.codec.decode(value, raw.headers)
        except OrcastError as error:
            UNREADABLE_MESSAGES.labels(self._command).inc()
            log.warning("Could not read %s partition %d offset %d: %s", raw.topic, raw.partition, raw.offset, error)
            return None

    def _update_lag_metrics(self, subscription: LogSubscription) -> None:
        LOST_MESSAGES.labels(self._command).inc(subscription.lost_count)
        subscription.lost_count = 0
        LAG_MESSAGES.labels(self._command).set(subscription.fetch_lag())
        LAG_CHECK_TIMESTAMP.labels(self._command).set_to_current_time()
        self._lag_checked_at = _lag_check_times[self._command] = time.monotonic()


def _list_addresses(subscription: LogSubscription) -> list[MessageAddress]:
    return [(topic, partition, offset) for (topic, partition), offset in subscription.offsets.items()]
