"""Sends a worker's outputs to Kafka, in batches."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Sequence

from aiokafka import AIOKafkaProducer

from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.reader import REQUEST_TIMEOUT_SECONDS
from orcast.streams.backends.security import KAFKA_MAX_REQUEST_BYTES
from orcast.streams.topics import ProducerRecord

MAX_PRODUCER_BATCH_BYTES = 256 * 1024


def create_producer(connection: Connection) -> AIOKafkaProducer:
    """Return a producer with the same settings as Faust's. It has not been started."""
    return AIOKafkaProducer(
        **connection.build_aiokafka_options(),
        acks="all",
        max_batch_size=MAX_PRODUCER_BATCH_BYTES,
        max_request_size=KAFKA_MAX_REQUEST_BYTES,
        request_timeout_ms=REQUEST_TIMEOUT_SECONDS * 1000,
    )


async def send_in_batches(
    producer: AIOKafkaProducer, connection: Connection, records: Sequence[ProducerRecord]
) -> None:
    """Send `records` and wait for their acknowledgement. Batches cost much less than a future for each message."""
    records_by_partition: dict[tuple[str, int], list[ProducerRecord]] = defaultdict(list)
    for record in records:
        records_by_partition[connection.get_topic_name(record.topic), record.partition].append(record)
    sends = [
        _send_to_partition(producer, topic, partition, partition_records)
        for (topic, partition), partition_records in records_by_partition.items()
    ]
    # Wait for every send even if one fails, so that none is still in flight during the retry.
    for result in await asyncio.gather(*sends, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def _send_to_partition(
    producer: AIOKafkaProducer, topic: str, partition: int, records: list[ProducerRecord]
) -> None:
    pending_records = deque(records)
    while pending_records:
        batch = producer.create_batch()
        # `append` returns None when the batch is full. An empty batch accepts a message of any size.
        while pending_records and batch.append(
            key=pending_records[0].key, value=pending_records[0].value, timestamp=None
        ):
            pending_records.popleft()
        ack_future = await producer.send_batch(batch, topic, partition=partition)
        await ack_future
