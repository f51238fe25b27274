"""The `MessageLog` for Kafka."""

import threading
from collections.abc import Collection
from datetime import datetime

from kafka import KafkaAdminClient

from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.admin import translate_kafka_errors
from orcast.streams.backends.kafka.reader import KafkaPartitionReader
from orcast.streams.client import Producer, Subscription
from orcast.streams.protocols import Offsets


class KafkaLog:
    """The topics of the deployment that `connection` describes, or by default the ORCAST_* variables."""

    def __init__(self, connection: Connection | None = None) -> None:
        self.codec = connection or Connection.from_environment()
        self.prefix = self.codec.prefix
        self._admin: KafkaAdminClient | None = None
        self._admin_lock = threading.Lock()

    def open_producer(self, *, timeout: float = 120, required_topics: Collection[str] = ()) -> Producer:
        return Producer(self.codec, timeout=timeout, required_topics=required_topics)

    def open_subscription(
        self, *topics: str, from_start: bool = False, since: datetime | None = None, offsets: Offsets | None = None
    ) -> Subscription:
        return Subscription(*topics, from_start=from_start, since=since, offsets=offsets, connection=self.codec)

    def create_partition_reader(self, topics: tuple[str, ...], partition: int) -> KafkaPartitionReader:
        return KafkaPartitionReader(self.codec, topics, partition)

    def fetch_topic_ids(self, topics: Collection[str]) -> dict[str, str]:
        # Consumers call this for every batch, so the connection is kept open.
        with self._admin_lock, translate_kafka_errors(self.codec):
            self._admin = self._admin or KafkaAdminClient(**self.codec.build_kafka_options())
            descriptions = self._admin.describe_topics([self.codec.get_topic_name(name) for name in topics])
        # Brokers before Kafka 2.8 report no ids.
        return {topic["name"]: str(topic["topic_id"]) for topic in descriptions if topic.get("topic_id")}

    def close(self) -> None:
        """Close the connection that `fetch_topic_ids` opened, if any."""
        if self._admin:
            self._admin.close()
