"""The live consumer and the producer of a worker, on Faust. This is the only module that imports Faust.

The state store holds the authoritative offsets, so Faust commits only offsets that are already stored. This requires
overriding internals of Faust 0.15.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import faust
from aiokafka import AIOKafkaConsumer
from faust.auth import OAuthCredentials, SASLCredentials, SSLCredentials
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from orcast.config.environment import reveal_secret
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.oauth import AsyncTokenProvider
from orcast.streams.backends.kafka.producer import MAX_PRODUCER_BATCH_BYTES, send_in_batches
from orcast.streams.backends.kafka.reader import REQUEST_TIMEOUT_SECONDS
from orcast.streams.backends.security import KAFKA_MAX_IDLE_MS, KAFKA_MAX_REQUEST_BYTES, KafkaSecurity
from orcast.streams.runtime.batch_buffer import BatchBuffer
from orcast.streams.runtime.lag import BACKLOG_THRESHOLD_MESSAGES
from orcast.streams.runtime.message_log import Batch
from orcast.streams.topics import ProducerRecord

# The delay before a crashed worker's partitions are reassigned. It is the brokers' default minimum.
SESSION_TIMEOUT_SECONDS = 6.0


class _BacklogSkippingThread(driver.AIOKafkaConsumerThread):
    """A consumer thread that fetches only committed messages, and skips backlogs."""

    def _create_worker_consumer(self, transport: driver.Transport) -> AIOKafkaConsumer:
        consumer = super()._create_worker_consumer(transport)
        # Faust's own setting for this also makes its producer transactional.
        consumer._isolation_level = "read_committed"
        return consumer

    async def _fetch_records(self, consumer: AIOKafkaConsumer, *arguments: Any, **options: Any) -> Mapping[TP, Any]:
        """Seek past a backlog to its newest message. The task detects the gap, and reads it directly much faster."""
        fetched = await super()._fetch_records(consumer, *arguments, **options)
        live_records = {}
        for topic_partition, records in fetched.items():
            end_offset = consumer.last_stable_offset(topic_partition)
            if end_offset - records[0].offset > BACKLOG_THRESHOLD_MESSAGES:
                consumer.seek(topic_partition, end_offset - 1)
            else:
                live_records[topic_partition] = records
        return live_records


class _StoredOffsetConsumer(driver.Consumer):
    """Commits the app's `stored_offsets`, because Faust's acknowledgement tracking cannot handle a seek."""

    app: "FaustApp"

    def _new_consumer_thread(self) -> _BacklogSkippingThread:
        return _BacklogSkippingThread(self, loop=self.loop, beacon=self.beacon)

    def _filter_committable_offsets(self, tps: Iterable[TP]) -> dict[TP, int]:
        assigned = self.assignment()
        return {
            topic_partition: offset
            for topic_partition, offset in self.app.stored_offsets.items()
            if topic_partition in assigned and self._should_commit(topic_partition, offset)
        }


class _Transport(driver.Transport):
    Consumer = _StoredOffsetConsumer


def _build_credentials(security: KafkaSecurity) -> OAuthCredentials | SASLCredentials | SSLCredentials | None:
    if security.fetch_token:
        return OAuthCredentials(oauth_cb=AsyncTokenProvider(security.fetch_token), ssl_context=security.ssl_context)
    if security.sasl_mechanism:
        return SASLCredentials(
            username=security.credentials.username,
            password=reveal_secret(security.credentials.password),
            ssl_context=security.ssl_context,
            mechanism=security.sasl_mechanism,
        )
    return SSLCredentials(security.ssl_context) if security.uses_tls else None


def build_faust_settings(connection: Connection) -> dict[str, Any]:
    """Return the keyword arguments of a `faust.App` for `connection`."""
    return {
        "broker": [f"kafka://{server}" for server in connection.bootstrap_servers],
        "broker_client_id": "orcast",
        "broker_credentials": _build_credentials(connection.security),
        "web_enabled": False,
        "topic_allow_declare": False,
        "topic_disable_leader": True,
        "key_serializer": "raw",
        "value_serializer": "raw",
        "broker_session_timeout": SESSION_TIMEOUT_SECONDS,
        "broker_heartbeat_interval": SESSION_TIMEOUT_SECONDS / 6,
        "broker_rebalance_timeout": 2 * REQUEST_TIMEOUT_SECONDS,
        "broker_request_timeout": 3 * REQUEST_TIMEOUT_SECONDS,
        "broker_commit_interval": 1,
        "producer_request_timeout": REQUEST_TIMEOUT_SECONDS,
        "producer_max_batch_size": MAX_PRODUCER_BATCH_BYTES,
        "producer_max_request_size": KAFKA_MAX_REQUEST_BYTES,
        "producer_connections_max_idle_ms": KAFKA_MAX_IDLE_MS,
        "consumer_connections_max_idle_ms": KAFKA_MAX_IDLE_MS,
        "stream_buffer_maxsize": 16_384,
        "stream_recovery_delay": 0,
        # A rebalance need not wait for a commit, because the next owner's fencing token rejects it.
        "stream_wait_empty": False,
    }


class FaustApp(faust.App):
    """A Faust app that commits the offsets given to `acknowledge_offsets`, about once a second.

    Its methods name topics without the deployment's prefix.
    """

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection.prefix, **build_faust_settings(connection))
        self._connection = connection
        self.stored_offsets: dict[TP, int] = {}

    def register_batch_handler(
        self,
        name: str,
        topics: Sequence[str],
        handle_batches: Callable[[Mapping[int, Batch]], Awaitable[None]],
        run_guarded: Callable[..., Coroutine[Any, Any, None]],
    ) -> None:
        """Register a Faust agent that consumes `topics`.

        Args:
            name: The agent's name.
            topics: The topics to consume.
            handle_batches: Receives the messages by partition.
            run_guarded: Takes the agent's coroutine function and its argument, and runs it. It must not return or
                raise after an error, because Faust would restart the agent after the batch that failed.
        """
        short_names = {self._connection.get_topic_name(topic): topic for topic in topics}

        async def consume_stream(stream: faust.Stream[Any]) -> None:
            buffer = BatchBuffer()
            async with asyncio.TaskGroup() as group:
                flusher = group.create_task(run_guarded(buffer.flush_continuously, handle_batches))
                async for event in stream.noack().events():
                    message = event.message
                    await buffer.add_message(short_names[message.topic], message.partition, message)
                flusher.cancel()

        register_agent = self.agent(self.topic(*short_names, allow_empty=True, acks=False), name=name)
        register_agent(partial(run_guarded, consume_stream))

    def register_rebalance_handlers(
        self, on_revoked: Callable[[], None], on_assigned: Callable[[Mapping[str, set[int]]], None]
    ) -> None:
        """Call `on_revoked` when a rebalance starts, and `on_assigned` with each topic's partitions when it ends."""

        async def handle_revocation(*_: object, **__: object) -> None:
            on_revoked()

        async def handle_assignment(_app: object, /, *signal_arguments: Any, **__: object) -> None:
            partitions_by_topic: dict[str, set[int]] = defaultdict(set)
            for topic, partition in signal_arguments[0]:
                partitions_by_topic[topic.removeprefix(f"{self._connection.prefix}.")].add(partition)
            on_assigned(partitions_by_topic)

        self.on_partitions_revoked.connect(handle_revocation)
        self.on_partitions_assigned.connect(handle_assignment)

    def acknowledge_offsets(self, partition: int, offsets: Mapping[str, int]) -> None:
        """Allow the consumer group to commit `offsets`, the next offset to read in each topic of `partition`."""
        for topic, offset in offsets.items():
            self.stored_offsets[TP(self._connection.get_topic_name(topic), partition)] = offset

    def discard_offsets(self, partition: int, topics: Iterable[str]) -> None:
        """Stop committing the acknowledged offsets of `partition` in `topics`."""
        for topic in topics:
            self.stored_offsets.pop(TP(self._connection.get_topic_name(topic), partition), None)

    async def send_records(self, records: Sequence[ProducerRecord]) -> None:
        """Send `records` and wait for their acknowledgement."""
        await send_in_batches(cast(driver.Producer, self.producer)._ensure_producer(), self._connection, records)

    def _new_transport(self) -> _Transport:
        return _Transport(self.conf.broker_consumer, self)

    async def on_first_start(self) -> None:
        """Skip the creation of Faust's data directory, since the app has no tables."""
