"""The Redis cache of the boards' upcoming bookings."""

from orcast.streams.backends.connection import Connection
from orcast.streams.backends.redis.worker_status import open_redis_client


class RedisSnapshotStore:
    """The `SnapshotStore` that the boards of `connection` share."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._key = f"{connection.prefix}:bookings"

    def load_snapshot(self) -> bytes | None:
        with open_redis_client(self._connection) as client:
            snapshot = client.get(self._key)
        return snapshot if isinstance(snapshot, bytes) else None

    def save_snapshot(self, snapshot: bytes) -> None:
        with open_redis_client(self._connection) as client:
            client.set(self._key, snapshot)
