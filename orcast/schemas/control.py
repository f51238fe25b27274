"""Control messages: watermarks, rejections and worker status."""

from pydantic import Field

from orcast.schemas.base import Instant
from orcast.schemas.forecasts import Message


class Watermark(Message):
    """A promise that everything documented by `as_of` is ahead of this mark in its partition."""

    as_of: Instant
    source: int | None = Field(default=None, ge=0, description="On internal topics, the case partition that promises")


class Rejection(Message):
    """Where to find a message that the worker could not use, and why. It holds nothing of the message."""

    topic: str
    partition: int
    offset: int
    reason: str


class LiveModel(Message):
    """A model that a worker is serving. `id` is the `model` field of its forecasts."""

    id: str
    trained_at: Instant


class CatchingUp(Message):
    """The workers' progress through a backlog. Some rooms get no forecasts until it is consumed."""

    read: int = Field(description="Messages read so far")
    unread: int
    seconds_left: float | None = Field(description="At the pace so far; null while the backlog is not shrinking")


class Workers(Message):
    """The status of the workers that reported recently. They serve several models only during a reload."""

    models: list[LiveModel] = Field(description="The newest first")
    catching_up: CatchingUp | None
