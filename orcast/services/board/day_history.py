"""Sources of a past day's messages for the board: a deployment's topics, or the demo's memory."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from datetime import date
from pathlib import Path

from orcast.analytics.daily_review.day_log import DayLog
from orcast.board.state import SiteMessage
from orcast.common.errors import OrcastError
from orcast.common.time import HOUR, to_utc_datetime
from orcast.config.sites import Site
from orcast.services.board.archived_days import add_archived_messages
from orcast.streams.protocols import LogSubscription, MessageLog

# A day's last case can end well after the next working day has begun.
_MAX_END_DELAY_SECONDS = 12 * HOUR


def read_day_logs(
    message_log: MessageLog,
    sites: Mapping[str, Site],
    clock: str,
    site_name: str,
    days: list[date],
    *,
    archive_directory: Path | None = None,
) -> list[DayLog]:
    """Read the rooms, alerts and actions of `site_name` on each of `days` from `message_log` and any archive."""
    logs = [DayLog(site_name, sites[site_name], day) for day in days]
    # Kafka indexes by send time, which equals event time only on the wall clock.
    since = to_utc_datetime(min(log.start_time for log in logs)) if clock == "wall" else None
    until = max(log.end_time for log in logs) + _MAX_END_DELAY_SECONDS
    for topic in ("rooms", "alerts", "updates"):
        with closing(message_log.open_subscription(topic, since=since, from_start=True)) as subscription:
            for message in _iter_site_messages(subscription, site_name):
                if message.as_of.timestamp() > until:
                    break
                for log in logs:
                    log.add_message(message)
    if archive_directory:
        for log in logs:
            add_archived_messages(archive_directory, log)
            if log.list_case_times():
                break  # The caller shows the first day that had cases.
    return logs


def _iter_site_messages(subscription: LogSubscription, site_name: str) -> Iterator[SiteMessage]:
    while not subscription.is_caught_up:
        records = subscription.poll_raw(1)
        if not records:
            subscription.fetch_lag()  # Raises if Kafka is unavailable.
        for record in records:
            if record.key == site_name.encode() and record.value is not None:
                # The board's main consumer has already logged undecodable messages.
                with suppress(OrcastError):
                    message = subscription.codec.decode(record.value, record.headers)
                    if isinstance(message, SiteMessage):
                        yield message


class InMemoryDayHistory:
    """Stores the demo's messages by site and working day. It is thread-safe."""

    def __init__(self, sites: Mapping[str, Site]) -> None:
        self._sites = sites
        self._logs: dict[tuple[str, date], DayLog] = {}
        self._lock = threading.Lock()

    def add_messages(self, messages: Iterable[SiteMessage]) -> None:
        with self._lock:
            for message in messages:
                if site := self._sites.get(message.site):
                    self._get_or_create_log(message.site, site.get_working_day(message.as_of.timestamp())).add_message(
                        message
                    )

    def get_day_logs(self, site_name: str, days: list[date]) -> list[DayLog]:
        with self._lock:
            return [self._get_or_create_log(site_name, day).copy() for day in days]

    def _get_or_create_log(self, site_name: str, day: date) -> DayLog:
        if (site_name, day) not in self._logs:
            self._logs[site_name, day] = DayLog(site_name, self._sites[site_name], day)
        return self._logs[site_name, day]
