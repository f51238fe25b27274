"""Reads Kafka without a consumer group: backlogs, gaps in the live consumer's offsets, and recent history."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.backends.connection import Connection
from orcast.streams.client import subscribe
from orcast.streams.runtime.message_log import LOOKBACK_SECONDS, FetchResult, RecordFilter

REQUEST_TIMEOUT_SECONDS = 15

# A read stops at either limit, so that one partition's backlog does not block the worker's other partitions.
_MAX_FETCH_MESSAGES = 5_000
_MAX_FETCH_SECONDS = 0.25
_FETCH_MAX_WAIT_MS = 50


@dataclass(frozen=True)
class KafkaHistory:
    """The `MessageHistory` for Kafka."""

    connection: Connection

    def read_recent_messages(self, topic: str) -> list[AnyMessage]:
        since = to_utc_datetime(time.time() - LOOKBACK_SECONDS)
        try:
            return list(subscribe(topic, since=since, until_end=True, connection=self.connection))
        except OrcastError as error:
            raise ConnectionError from error


class KafkaPartitionReader:
    """The `PartitionReader` for Kafka.

    Args:
        connection: The deployment.
        topics: Topic names, without the prefix.
        partition: The partition to read in each topic.
    """

    def __init__(self, connection: Connection, topics: tuple[str, ...], partition: int) -> None:
        self._topic_partitions = {
            topic: TopicPartition(connection.get_topic_name(topic), partition) for topic in topics
        }
        self.history = KafkaHistory(connection)
        self._active_positions: dict[str, int] = {}  # the next offset of each topic that is not paused
        self._consumer = AIOKafkaConsumer(
            **connection.build_aiokafka_options(),
            enable_auto_commit=False,
            auto_offset_reset="none",  # the other policies skip deleted messages silently
            isolation_level="read_committed",
            fetch_max_wait_ms=_FETCH_MAX_WAIT_MS,
            request_timeout_ms=REQUEST_TIMEOUT_SECONDS * 1000,
        )

    async def start(self) -> None:
        await self._consumer.start()
        self._consumer.assign(list(self._topic_partitions.values()))
        for topic_partition in self._topic_partitions.values():
            self._consumer.seek(topic_partition, 0)
            self._consumer.pause(topic_partition)

    async def stop(self) -> None:
        await self._consumer.stop()

    async def fetch_beginning_offsets(self) -> dict[str, int]:
        return self._index_by_topic(await self._consumer.beginning_offsets(list(self._topic_partitions.values())))

    async def fetch_end_offsets(self) -> dict[str, int]:
        return self._index_by_topic(await self._consumer.end_offsets(list(self._topic_partitions.values())))

    async def fetch_offsets_for_times(self, timestamps: Mapping[str, float]) -> dict[str, int]:
        end_offsets = await self.fetch_end_offsets()
        timestamps_ms = {
            self._topic_partitions[topic]: int(timestamp * 1000) for topic, timestamp in timestamps.items()
        }
        first_matches = self._index_by_topic(await self._consumer.offsets_for_times(timestamps_ms))
        return {
            topic: first_match.offset if first_match else end_offsets[topic]
            for topic, first_match in first_matches.items()
        }

    async def read_messages(
        self,
        start_offsets: Mapping[str, int],
        end_offsets: Mapping[str, int],
        record_filter: RecordFilter | None = None,
    ) -> FetchResult:
        for topic in end_offsets:
            self._resume_at(topic, start_offsets[topic])
        result = FetchResult()
        started_at = time.monotonic()
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            while self._active_positions:
                await self._fetch_batch(result, record_filter)
                for topic, offset in list(self._active_positions.items()):
                    if offset >= end_offsets[topic]:
                        self._consumer.pause(self._topic_partitions[topic])
                        del self._active_positions[topic]
                is_full = sum(map(len, result.messages.values())) >= _MAX_FETCH_MESSAGES
                if is_full or (result.next_offsets and time.monotonic() - started_at >= _MAX_FETCH_SECONDS):
                    break
        return result

    def _resume_at(self, topic: str, offset: int) -> None:
        # A seek discards prefetched messages, so it is avoided if the position is already correct.
        if self._active_positions.get(topic) != offset:
            self._consumer.seek(self._topic_partitions[topic], offset)
            self._consumer.resume(self._topic_partitions[topic])
            self._active_positions[topic] = offset

    async def _fetch_batch(self, result: FetchResult, record_filter: RecordFilter | None) -> None:
        try:
            fetched = await self._consumer.getmany(timeout_ms=_FETCH_MAX_WAIT_MS, max_records=_MAX_FETCH_MESSAGES)
        except OffsetOutOfRangeError:
            await self._skip_deleted_offsets(result)
            return
        for topic, offset in self._active_positions.items():
            topic_partition = self._topic_partitions[topic]
            if messages := fetched.get(topic_partition):
                result.messages.setdefault(topic, []).extend(
                    record_filter(topic, messages) if record_filter else messages
                )
            position = await self._consumer.position(topic_partition)
            if position > offset:
                self._active_positions[topic] = position
                result.next_offsets[topic] = position

    async def _skip_deleted_offsets(self, result: FetchResult) -> None:
        beginning_offsets = await self.fetch_beginning_offsets()
        for topic, offset in self._active_positions.items():
            if offset < beginning_offsets[topic]:
                result.lost_offsets[topic] = range(offset, beginning_offsets[topic])
                result.next_offsets[topic] = beginning_offsets[topic]
                self._resume_at(topic, beginning_offsets[topic])

    def _index_by_topic(self, values_by_partition: Mapping[TopicPartition, Any]) -> dict[str, Any]:
        return {
            topic: values_by_partition[topic_partition] for topic, topic_partition in self._topic_partitions.items()
        }
