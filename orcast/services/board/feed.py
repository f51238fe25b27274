"""Feeds a board from a message log."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from datetime import timedelta

from orcast.board.board import STALE_AFTER_SECONDS, Board, BoardInput
from orcast.board.staff_state import StaffMessage
from orcast.board.state import SiteMessage
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.schemas.control import Watermark
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.wire.avro import decode_message
from orcast.schemas.wire.message_types import AnyMessage
from orcast.services.board.history_filter import HistoryFilter
from orcast.services.probes import LIVENESS_TIMEOUT_SECONDS
from orcast.streams import metrics
from orcast.streams.protocols import POLL_TIMEOUT_SECONDS, LogSubscription, MessageLog

# The history needed to rebuild the board. Bookings are announced a day ahead, and a case lasts at most two days.
LOOKBACK_BY_TOPIC = {"alerts": timedelta(days=4), "updates": timedelta(days=2), "rooms": timedelta(days=1)}
_CONTACT_INTERVAL_SECONDS = 5
_DEFERRED_UPDATES_PER_POLL = 200
_READINESS_TIMEOUT_SECONDS = 20


class BoardFeed:
    """Applies the recent messages of `message_log` to `board` on construction, and then passes on new ones.

    It is also the `Probes` of a board that has its own process.

    Args:
        message_log: The deployment's topics.
        board: The board to feed.
        defers_history: Load the cases' past forecasts only after start-up. It needs the wall clock, and a log in
            orcast's native encoding.
    """

    def __init__(self, message_log: MessageLog, board: Board, *, defers_history: bool = False) -> None:
        self._board = board
        self._history_filter = HistoryFilter()
        start_time = to_utc_datetime(time.time())
        for topic, lookback in LOOKBACK_BY_TOPIC.items():
            with closing(message_log.open_subscription(topic, since=start_time - lookback)) as subscription:
                if defers_history:
                    self._apply_filtered_backlog(subscription)
                else:
                    self._apply_backlog(subscription, is_historical=True)
        # The overlap covers messages sent during catch-up, and duplicates are idempotent. A worker's message in
        # the overlap also shows that the worker is alive.
        self._subscription = message_log.open_subscription(
            *LOOKBACK_BY_TOPIC, since=start_time - timedelta(seconds=STALE_AFTER_SECONDS)
        )
        self._apply_backlog(self._subscription, is_historical=False)
        self._polled_at = self._contacted_at = time.monotonic()

    def consume_messages(self) -> None:
        """Queue new messages for the board until it closes."""
        with closing(self._subscription):
            while not self._board.is_closing:
                for message in _poll_updates(self._subscription):
                    self._board.enqueue_message(message)
                self._enqueue_deferred_updates()
                self._polled_at = time.monotonic()
                if self._polled_at - self._contacted_at > _CONTACT_INTERVAL_SECONDS:
                    with suppress(OrcastError):  # an empty poll does not show whether the log is reachable
                        self._subscription.fetch_lag()
                        self._contacted_at = time.monotonic()

    def is_live(self) -> bool:
        return time.monotonic() - self._polled_at < LIVENESS_TIMEOUT_SECONDS

    def is_ready(self) -> bool:
        return time.monotonic() - self._contacted_at < _READINESS_TIMEOUT_SECONDS

    def refresh_metrics(self) -> None:
        metrics.READY.set(self.is_ready())

    def _apply_filtered_backlog(self, subscription: LogSubscription) -> None:
        encoded_messages = self._history_filter.filter_messages(_iter_encoded_backlog(subscription))
        for message in _select_board_inputs(map(decode_message, encoded_messages)):
            self._board.apply_message(message, is_historical=True)

    def _enqueue_deferred_updates(self) -> None:
        deferred_updates = self._history_filter.deferred_updates
        for _ in range(min(len(deferred_updates), _DEFERRED_UPDATES_PER_POLL)):
            update = decode_message(deferred_updates.popleft())
            assert isinstance(update, CaseUpdate)
            # An update of a case that has been evicted would bring it back as running.
            if (channel := self._board.channels.get(update.site)) and update.case_id in channel.state.cases:
                self._board.enqueue_message(update)

    def _apply_backlog(self, subscription: LogSubscription, *, is_historical: bool) -> None:
        while not subscription.is_caught_up:
            for message in _poll_updates(subscription):
                self._board.apply_message(message, is_historical=is_historical)


def _iter_encoded_backlog(subscription: LogSubscription) -> Iterator[bytes]:
    while not subscription.is_caught_up:
        yield from (record.value for record in subscription.poll_raw(POLL_TIMEOUT_SECONDS) if record.value)


def _poll_updates(subscription: LogSubscription) -> Iterator[BoardInput]:
    return _select_board_inputs(subscription.poll(POLL_TIMEOUT_SECONDS))


def _select_board_inputs(messages: Iterable[AnyMessage]) -> Iterator[BoardInput]:
    for message in messages:
        if isinstance(message, Watermark):
            yield message.as_of.timestamp()
        elif isinstance(message, StaffMessage | SiteMessage):
            yield message
