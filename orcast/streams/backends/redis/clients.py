"""Creates Redis clients, for a fixed server or for the primary that Sentinel names."""

from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio

from orcast.common.errors import OrcastError
from orcast.config.environment import reveal_secret
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.security import Credentials


def create_client(connection: Connection, **options: Any) -> redis.Redis:
    """Return a synchronous client for `connection`, with the additional redis-py `options`."""
    client: redis.Redis = _create_client(redis, connection, options)
    return client


def create_async_client(connection: Connection, **options: Any) -> redis.asyncio.Redis:
    """Return an asyncio client for `connection`, with the additional redis-py `options`."""
    client: redis.asyncio.Redis = _create_client(redis.asyncio, connection, options)
    return client


def _create_client(package: Any, connection: Connection, options: dict[str, Any]) -> Any:
    options = connection.build_redis_options() | options
    if not connection.redis_sentinels:
        return package.Redis.from_url(**options)
    url_parts = urlsplit(options.pop("url"))
    url_options = package.connection.parse_url(url_parts.geturl())
    options |= {key: value for key, value in url_options.items() if key in ("username", "password", "db")}
    options["ssl"] = url_parts.scheme == "rediss"
    credentials = Credentials.from_environment("ORCAST_REDIS_SENTINEL")
    sentinel_options = {key: value for key, value in options.items() if key.startswith(("ssl", "socket_", "retry"))}
    sentinel_options |= {"username": credentials.username, "password": reveal_secret(credentials.password)}
    addresses = [urlsplit(f"//{server.strip()}") for server in connection.redis_sentinels.split(",")]
    sentinel = package.Sentinel(
        [(address.hostname, address.port) for address in addresses], sentinel_kwargs=sentinel_options
    )
    # A service name is case-sensitive, unlike the parsed host name.
    service_name = url_parts.netloc.rpartition("@")[2].partition(":")[0]
    return sentinel.master_for(service_name, **options)


async def reject_cluster(client: redis.asyncio.Redis, prefix: str) -> None:
    """Raise `OrcastError` if `client` is connected to a Redis Cluster, which cannot write a partition atomically."""
    try:
        # A command with keys in several slots needs no permission beyond the worker's own, unlike INFO.
        await client.exists(*(f"{prefix}:{index}" for index in range(8)))
    except redis.ResponseError as error:
        if not isinstance(error, redis.exceptions.ClusterCrossSlotError | redis.exceptions.ClusterDownError):
            raise
        raise OrcastError(
            "ORCAST_REDIS is a Redis Cluster; expected a single primary, with or without Sentinel"
        ) from None
