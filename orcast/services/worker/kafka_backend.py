"""The `WorkerBackend` for Kafka and Redis."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from aiokafka.errors import KafkaError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from orcast.common.certificates import describe_certificate_error
from orcast.common.errors import OrcastError
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.log import KafkaLog
from orcast.streams.backends.kafka.schema_registry import RegistryUnavailableError
from orcast.streams.backends.redis.clients import create_async_client, reject_cluster
from orcast.streams.backends.redis.state_store import RedisStateStore
from orcast.streams.processors.base import ProcessorContext
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.topics import ProducerRecord

REDIS_CONNECT_TIMEOUT_SECONDS = 5
REDIS_REQUEST_TIMEOUT_SECONDS = 15


@dataclass(frozen=True, kw_only=True)
class WorkerContext(ProcessorContext):
    """The processors' configuration, with the connection to the deployment's Kafka and Redis."""

    connection: Connection


class KafkaClient(Protocol):
    """A producer, and the offsets of a live consumer. `FaustApp` documents the methods."""

    async def send_records(self, records: Sequence[ProducerRecord]) -> None: ...

    def acknowledge_offsets(self, partition: int, offsets: Mapping[str, int]) -> None: ...

    def discard_offsets(self, partition: int, topics: Iterable[str]) -> None: ...


class KafkaWorkerBackend:
    """Sends and acknowledges through `app`, and stores state in `redis`."""

    transient_errors = (RedisError, KafkaError, OSError)

    def __init__(self, connection: Connection, app: KafkaClient, redis: Redis) -> None:
        self.message_log = KafkaLog(connection)
        self._app = app
        self._redis = redis

    def create_state_store(self, processor_name: str, partition: int) -> RedisStateStore:
        return RedisStateStore(self._redis, self.message_log.prefix, processor_name, partition)

    async def send_records(self, records: Sequence[ProducerRecord]) -> None:
        await self._app.send_records(records)

    def acknowledge_offsets(self, partition: int, offsets: Mapping[str, int]) -> None:
        self._app.acknowledge_offsets(partition, offsets)

    def discard_offsets(self, partition: int, topics: Iterable[str]) -> None:
        self._app.discard_offsets(partition, topics)

    async def recover_from_error(self, error: Exception) -> str:
        if isinstance(error, RedisError):
            # After a failover, redis-py would keep its connections to the old primary, which returns READONLY.
            with suppress(RedisError, OSError):
                await self._redis.connection_pool.disconnect(inuse_connections=False)
        if isinstance(error, RegistryUnavailableError):
            return str(error)
        library = type(error).__module__.partition(".")[0]
        return f"{library} {type(error).__name__}"


async def connect_redis(context: WorkerContext) -> Redis:
    """Connect to Redis, and validate the stored checkpoints without modifying them.

    Raises:
        OrcastError: Redis is unreachable, is a cluster, or holds state for another clock mode or partition count.
    """
    connection = context.connection
    try:
        redis = create_async_client(
            connection,
            socket_timeout=REDIS_REQUEST_TIMEOUT_SECONDS,
            socket_connect_timeout=REDIS_CONNECT_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), retries=0),
            # Both processors may commit every partition at once, and redis-py's default limit is 100.
            max_connections=2 * context.router.partition_count + 1,
        )
        await reject_cluster(redis, connection.prefix)
        for partition in range(context.router.partition_count):
            store = RedisStateStore(redis, connection.prefix, CaseProcessor.name, partition)
            await store.load_checkpoint(CaseProcessor.build_initial_checkpoint(context))
    except (RedisError, ValueError) as error:
        raise OrcastError(f"Redis (ORCAST_REDIS): {describe_certificate_error(error) or error}") from None
    return redis
