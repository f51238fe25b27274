"""The board's `Operations` on any message log."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing

from orcast.board.board import Board
from orcast.board.service_status import FeedStatus, FileResult, Probes, RefusedInput, RejectionGroup, ServiceStatus
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.schemas.forecasts import Forecast
from orcast.schemas.records import Record
from orcast.streams.maintenance import read_rejections, resend_rejected
from orcast.streams.protocols import POLL_TIMEOUT_SECONDS, LogProducer, LogSubscription, MessageLog
from orcast.streams.runtime.message_log import LOOKBACK_SECONDS
from orcast.streams.topics import INPUT_TOPICS

_MAX_LISTED_ITEMS = 20
_STATUS_CACHE_SECONDS = 1


class LogOperations:
    """Sends records to `message_log`, and reads its feeds, rejections and forecasts.

    Args:
        message_log: The deployment's topics.
        producer: A producer of those topics.
        board: The board that these operations belong to.
        probes: The process's health.
        extend_status: Adds what only this deployment knows to a status.
        import_history: See `Operations.import_history`.
    """

    def __init__(
        self,
        message_log: MessageLog,
        producer: LogProducer,
        board: Board,
        *,
        probes: Probes,
        extend_status: Callable[[ServiceStatus], None] = lambda status: None,
        import_history: Callable[[str, bytes], FileResult] | None = None,
    ) -> None:
        self._log = message_log
        self._producer = producer
        self._board = board
        self._extend_status = extend_status
        self.probes = probes
        self.import_history = import_history
        self._refusals: deque[RefusedInput] = deque(maxlen=_MAX_LISTED_ITEMS)
        self._status_lock = threading.Lock()
        self._cached_status: tuple[float, ServiceStatus] | None = None
        self._forecast_lock = threading.Lock()
        self._forecast_thread: threading.Thread | None = None

    def send_records(self, records: Sequence[Record]) -> None:
        self._producer.send(*records)

    def record_refusal(self, reason: str) -> None:
        self._refusals.append(RefusedInput(source="HTTP", at=to_utc_datetime(time.time()), reason=reason))
        self._cached_status = None

    def build_status(self) -> ServiceStatus:
        with self._status_lock:
            cached = self._cached_status
            if cached is None or time.monotonic() - cached[0] > _STATUS_CACHE_SECONDS:
                status = self._collect_status()
                cached = self._cached_status = (time.monotonic(), status)
            return cached[1]

    def resend_rejections(self, reason: str) -> int:
        since = to_utc_datetime(time.time() - LOOKBACK_SECONDS)
        sent_count, _ = resend_rejected(self._log, self._producer, since=since, reason=reason)
        return sent_count

    def start_forecast_feed(self) -> None:
        with self._forecast_lock:
            if self._forecast_thread is None or not self._forecast_thread.is_alive():
                subscription = self._log.open_subscription("forecasts")
                self._forecast_thread = threading.Thread(target=self._pass_forecasts, args=[subscription], daemon=True)
                self._forecast_thread.start()

    def _pass_forecasts(self, subscription: LogSubscription) -> None:
        with closing(subscription):
            while not self._board.is_closing:
                try:
                    messages = subscription.poll(POLL_TIMEOUT_SECONDS)
                except OrcastError:  # the board's own feed reports the outage
                    time.sleep(POLL_TIMEOUT_SECONDS)
                    continue
                for message in messages:
                    if isinstance(message, Forecast):
                        self._board.enqueue_message(message)

    def _collect_status(self) -> ServiceStatus:
        status = ServiceStatus(
            as_of=to_utc_datetime(time.time()), workers=self._board.workers, refused=list(self._refusals)
        )
        try:
            status.feeds = self._read_feeds()
            status.rejections = self._group_rejections()
        except OrcastError as error:
            status.problems.append(f"message log: {error}")
        self._extend_status(status)
        status.refused = sorted(status.refused, key=lambda refusal: refusal.at, reverse=True)[:_MAX_LISTED_ITEMS]
        return status

    def _read_feeds(self) -> list[FeedStatus]:
        last_times_ms: dict[str, int] = {}
        with closing(self._log.open_subscription(*INPUT_TOPICS)) as subscription:
            # A transaction's marker takes the offset after its last record.
            addresses = [
                (topic, partition, offset)
                for (topic, partition), end_offset in subscription.offsets.items()
                for offset in range(max(end_offset - 2, 0), end_offset)
            ]
            for record in filter(None, subscription.fetch_records(addresses)):
                last_times_ms[record.topic] = max(record.timestamp, last_times_ms.get(record.topic, 0))
        times_ms = {topic: last_times_ms.get(self._log.codec.get_topic_name(topic)) for topic in INPUT_TOPICS}
        return [
            FeedStatus(topic=topic, last_record_at=to_utc_datetime(time_ms / 1000) if time_ms else None)
            for topic, time_ms in times_ms.items()
        ]

    def _group_rejections(self) -> list[RejectionGroup]:
        groups: dict[tuple[str, str], RejectionGroup] = {}
        for sent_at, rejection in read_rejections(self._log, to_utc_datetime(time.time() - LOOKBACK_SECONDS)):
            topic = rejection.topic.removeprefix(f"{self._log.prefix}.")
            last_at = to_utc_datetime(sent_at)
            group = groups.setdefault(
                (topic, rejection.reason),
                RejectionGroup(topic=topic, reason=rejection.reason, count=0, last_at=last_at),
            )
            group.count += 1
            group.last_at = max(group.last_at, last_at)
        return sorted(groups.values(), key=lambda group: group.last_at, reverse=True)[:_MAX_LISTED_ITEMS]
