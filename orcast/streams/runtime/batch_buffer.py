"""Collects a live consumer's messages into batches."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from orcast.streams.priority import URGENT_TOPICS
from orcast.streams.runtime.message_log import Batch, RawMessage

MAX_BATCH_MESSAGES = 4_000
MAX_BATCH_WAIT_SECONDS = 0.04


class BatchBuffer:
    """A batch is flushed when it has an urgent message, when it is full, or after `MAX_BATCH_WAIT_SECONDS`."""

    def __init__(self) -> None:
        self._batches: dict[int, dict[str, list[RawMessage]]] = defaultdict(dict)
        self._message_count = 0
        self._has_messages = asyncio.Event()
        self._is_due = asyncio.Event()
        self._has_space = asyncio.Event()

    async def add_message(self, topic: str, partition: int, message: RawMessage) -> None:
        """Add `message`. If that fills the batch, wait until it is flushed."""
        self._batches[partition].setdefault(topic, []).append(message)
        self._message_count += 1
        self._has_messages.set()
        is_full = self._message_count >= MAX_BATCH_MESSAGES
        if is_full or topic in URGENT_TOPICS:
            self._is_due.set()
        if is_full:
            self._has_space.clear()
            await self._has_space.wait()

    async def flush_continuously(self, handle_batches: Callable[[Mapping[int, Batch]], Awaitable[None]]) -> None:
        """Pass each batch to `handle_batches`, by partition, until cancelled."""
        while True:
            await self._has_messages.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_BATCH_WAIT_SECONDS):
                    await self._is_due.wait()
            batches, self._batches = self._batches, defaultdict(dict)
            self._message_count = 0
            self._has_messages.clear()
            self._is_due.clear()
            self._has_space.set()
            await handle_batches(batches)
