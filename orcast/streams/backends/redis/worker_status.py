"""What workers store in Redis for boards to read: their settings, and periodic heartbeats.

With the shared settings, a board needs no site settings of its own. Heartbeats give it the live model and the progress
through any backlog.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any, Literal

import redis
from pydantic import BaseModel, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.config.sites import Site
from orcast.schemas.control import CatchingUp, LiveModel, Workers
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.redis.clients import create_client
from orcast.streams.state import ClockMode

_SOCKET_TIMEOUT_SECONDS = 10

HEARTBEAT_INTERVAL_SECONDS = 2
_HEARTBEAT_TTL_SECONDS = 20


class SharedSettings(BaseModel):
    """The sites and the clock mode that the workers run with."""

    version: Literal[1] = 1
    sites: dict[str, Site]
    clock: ClockMode


def save_shared_settings(connection: Connection, sites: Mapping[str, Site], clock: ClockMode) -> None:
    """Store `sites` and `clock` for the boards of `connection`."""
    settings = SharedSettings(sites=dict(sites), clock=clock)
    with open_redis_client(connection) as client:
        client.set(_format_settings_key(connection), settings.model_dump_json())


def load_shared_settings(connection: Connection) -> SharedSettings | None:
    """Return the settings of the most recently started worker, or None if none has started."""
    with open_redis_client(connection) as client:
        settings_json = client.get(_format_settings_key(connection))
    if not isinstance(settings_json, bytes):
        return None
    try:
        return SharedSettings.model_validate_json(settings_json)
    except ValidationError as error:
        raise OrcastError(f"the worker's settings are from a newer release: {format_validation_error(error)}") from None


def _format_settings_key(connection: Connection) -> str:
    return f"{connection.prefix}:settings"


@contextmanager
def open_redis_client(connection: Connection) -> Iterator[redis.Redis]:
    """Open a synchronous Redis client, converting its errors to `OrcastError`."""
    try:
        with create_client(connection, socket_timeout=_SOCKET_TIMEOUT_SECONDS) as client:
            yield client
    except redis.RedisError as error:
        raise OrcastError(f"Redis (ORCAST_REDIS): {error}") from None


class _Heartbeat(BaseModel):
    version: Literal[1] = 1
    at: float  # epoch seconds on the Redis server's clock, which workers and boards share
    model: LiveModel
    catching_up: CatchingUp | None


def save_heartbeat(connection: Connection, worker_id: str, model: LiveModel, catching_up: CatchingUp | None) -> None:
    """Store the heartbeat of `worker_id`, and delete expired heartbeats."""
    with open_redis_client(connection) as client:
        now = _fetch_server_time(client)
        heartbeat_json = _Heartbeat(at=now, model=model, catching_up=catching_up).model_dump_json()
        client.hset(_format_heartbeats_key(connection), worker_id, heartbeat_json)
        if expired_ids := [
            worker_key
            for worker_key, heartbeat in _load_heartbeats(client, connection).items()
            if now - heartbeat.at > _HEARTBEAT_TTL_SECONDS
        ]:
            client.hdel(_format_heartbeats_key(connection), *expired_ids)


def load_worker_status(connection: Connection) -> Workers | None:
    """Aggregate the unexpired heartbeats, or return None if there are none."""
    with open_redis_client(connection) as client:
        now = _fetch_server_time(client)
        recent_heartbeats = [
            heartbeat
            for heartbeat in _load_heartbeats(client, connection).values()
            if now - heartbeat.at <= _HEARTBEAT_TTL_SECONDS
        ]
    if not recent_heartbeats:
        return None
    models = {heartbeat.model.id: heartbeat.model for heartbeat in recent_heartbeats}
    return Workers(
        models=sorted(models.values(), key=attrgetter("trained_at"), reverse=True),
        catching_up=_aggregate_progress(
            [heartbeat.catching_up for heartbeat in recent_heartbeats if heartbeat.catching_up]
        ),
    )


def _aggregate_progress(progress_reports: list[CatchingUp]) -> CatchingUp | None:
    if not progress_reports:
        return None
    estimates = [progress.seconds_left for progress in progress_reports if progress.seconds_left is not None]
    return CatchingUp(
        read=sum(progress.read for progress in progress_reports),
        unread=sum(progress.unread for progress in progress_reports),
        seconds_left=max(estimates) if len(estimates) == len(progress_reports) else None,
    )


def _load_heartbeats(client: redis.Redis, connection: Connection) -> dict[Any, _Heartbeat]:
    heartbeats = {}
    for worker_key, heartbeat_json in client.hgetall(_format_heartbeats_key(connection)).items():
        with suppress(ValidationError):  # skip a heartbeat from a newer release
            heartbeats[worker_key] = _Heartbeat.model_validate_json(heartbeat_json)
    return heartbeats


def _fetch_server_time(client: redis.Redis) -> float:
    seconds, _ = client.time()
    return float(seconds)


def _format_heartbeats_key(connection: Connection) -> str:
    return f"{connection.prefix}:workers"
