"""Publishes coordinators' actions, and settles those whose first attempt had an unknown outcome.

A send that times out may still be written. Sending the identical action again is idempotent, so the publisher retries
until one attempt is acknowledged.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi.concurrency import run_in_threadpool

from orcast.board.board import Board
from orcast.common.errors import OrcastError
from orcast.schemas.records import ROOM_ESTIMATE, EventRecord
from orcast.schemas.rooms import RoomAction
from orcast.schemas.staff import StaffAction

MAX_PENDING_ACTIONS = 600
_RETRY_INTERVAL_SECONDS = 1.0
# How long a request waits for an attempt. It is shorter than the page's request timeout.
_ATTEMPT_TIMEOUT_SECONDS = 12.0


@dataclass(slots=True)
class _PendingAction:
    task: asyncio.Task[None]
    attempt_finished: asyncio.Event = field(default_factory=asyncio.Event)


class ActionPublisher:
    """Sends actions through `board.send`, and applies each to `board` once it is durable. It runs in the event loop."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._pending: dict[RoomAction | StaffAction, _PendingAction] = {}
        # Retries are serialized, so that an outage cannot exhaust the thread pool.
        self._retry_lock = asyncio.Lock()

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= MAX_PENDING_ACTIONS

    def find_action(self, site: str, author: str, idempotency_key: str) -> RoomAction | None:
        """Return the pending or stored action that `author` sent to `site` with `idempotency_key`, if any."""
        actions = (
            *(action for action in self._pending if isinstance(action, RoomAction)),
            *self._board.channels[site].state.actions,
        )
        identity = (idempotency_key, site, author)
        return next(
            (action for action in actions if (action.idempotency_key, action.site, action.by) == identity), None
        )

    def list_pending_staff_actions(self, site: str) -> list[StaffAction]:
        return [action for action in self._pending if isinstance(action, StaffAction) and action.site == site]

    async def publish_action(self, action: RoomAction | StaffAction, on_saved: Callable[[], None]) -> bool:
        """Start publishing `action` unless it is pending, and wait for the next attempt to finish.

        Args:
            action: The action.
            on_saved: Called once `action` is durable, which may be after this method returns. It is ignored if
                `action` is already pending.

        Returns:
            True if `action` is durable, and False if its outcome is still unknown.
        """
        if action not in self._pending:
            self._pending[action] = _PendingAction(asyncio.create_task(self._send_until_saved(action, on_saved)))
        pending = self._pending[action]
        with suppress(TimeoutError):
            await asyncio.wait_for(pending.attempt_finished.wait(), _ATTEMPT_TIMEOUT_SECONDS)
        if pending.task.done():
            pending.task.result()  # re-raises an unexpected error
        return pending.task.done()

    async def _send_until_saved(self, action: RoomAction | StaffAction, on_saved: Callable[[], None]) -> None:
        pending = self._pending[action]
        try:
            is_saved = await self._try_send(action)
            while not is_saved:
                pending.attempt_finished.set()
                pending.attempt_finished = asyncio.Event()
                await asyncio.sleep(_RETRY_INTERVAL_SECONDS)
                async with self._retry_lock:
                    is_saved = await self._try_send(action)
            self._board.apply_message(action)
            on_saved()
        finally:
            del self._pending[action]
            pending.attempt_finished.set()

    async def _try_send(self, action: RoomAction | StaffAction) -> bool:
        try:
            # Publish the action first, so that every charted estimate has a recorded author.
            await run_in_threadpool(self._board.send, action)
            if isinstance(action, RoomAction) and action.action in ("estimate", "withdraw_estimate"):
                await run_in_threadpool(self._board.send, build_estimate_event(action))
        except OrcastError:
            return False
        return True


def build_estimate_event(action: RoomAction) -> EventRecord:
    """Build the `room_estimate` event for `action`. An event with no value withdraws the earlier estimates."""
    return EventRecord(
        case_id=action.case_id or "",
        name=ROOM_ESTIMATE,
        value=action.minutes,
        occurred_at=action.as_of,
        documented_at=action.as_of,
    )
