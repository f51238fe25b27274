"""Dispatch of pending notifications, with retries until each is delivered or no longer pending."""

import logging
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import prometheus_client

from orcast.common.errors import OrcastError
from orcast.config.sites import Site
from orcast.notify.delivery import Destination, format_alert_message
from orcast.notify.settings import ALL_SITES, NotifySettings
from orcast.notify.state import Notification, NotifierState, find_pending_notifications, record_delivery

log = logging.getLogger(__name__)

SENT_COUNTER = prometheus_client.Counter("orcast_notify_sent", "Notifications delivered", ["destination"])
FAILURE_COUNTER = prometheus_client.Counter("orcast_notify_failures", "Failed delivery attempts", ["destination"])
PENDING_GAUGE = prometheus_client.Gauge("orcast_notify_waiting", "Notifications pending", ["destination"])

_MAX_BACKOFF_SECONDS = 15


@dataclass
class _DeliveryChannel:
    """The delivery state of one destination. It has one request in flight at most, so an outage blocks no other."""

    destination: Destination
    in_flight: tuple[Notification, Future[None]] | None = None
    delivered_recipients: set[str] = field(default_factory=set)  # of the notification in flight
    next_attempt_at: float = 0.0
    backoff_seconds: float = 1.0
    failure_counts: Counter[Notification] = field(default_factory=Counter)


class Notifier:
    """Delivers the notifications that are pending in a `NotifierState`.

    The caller records alerts and actions in the state, and calls `collect_results` and `dispatch_pending` in a loop.
    Every `now` is wall-clock seconds since the epoch.

    Args:
        settings: The destinations and routes.
        sites: The site settings. With more than one site, each message names its site.
        state: The state to read, and to record deliveries in.

    Raises:
        OrcastError: If a destination's secret is missing or is not an Apprise URL.
    """

    def __init__(self, settings: NotifySettings, sites: Mapping[str, Site], state: NotifierState) -> None:
        self._settings = settings
        self._sites = sites
        self._state = state
        self._channels = {name: _DeliveryChannel(Destination(name, url)) for name, url in settings.destinations.items()}
        self._executor = ThreadPoolExecutor(len(self._channels))

    def dispatch_pending(self, now: float, *, is_caught_up: bool = True) -> None:
        """Start the next delivery to each destination that is idle and is not backing off at `now`.

        Unless `is_caught_up`, only the notifier's own alerts are sent, since an unread message may clear any other.
        """
        pending = [
            notification
            for notification in find_pending_notifications(self._state, self._settings.routes, self._sites, now)
            if is_caught_up or self._state.alerts[notification.alert_id].alert.site == ALL_SITES
        ]
        for name, channel in self._channels.items():
            notifications = [notification for notification in pending if notification.destination == name]
            if is_caught_up:
                PENDING_GAUGE.labels(name).set(len(notifications))
                if not notifications:
                    channel.failure_counts.clear()
            if notifications and channel.in_flight is None and now >= channel.next_attempt_at:
                # Fewest failures first, so that a notification that the service rejects does not block the others.
                self._start_delivery(channel, min(notifications, key=channel.failure_counts.__getitem__))

    def collect_results(self, now: float) -> bool:
        """Record the completed attempts.

        Returns:
            Whether the state has changed. If it has, the caller must save it immediately.
        """
        has_delivered = False
        for channel in self._channels.values():
            if channel.in_flight and channel.in_flight[1].done():
                notification, attempt = channel.in_flight
                channel.in_flight = None
                has_delivered |= self._record_attempt(channel, notification, attempt, now)
        return has_delivered

    def drain_deliveries(self, now: float) -> None:
        """Wait for the deliveries in flight and record them, so that a restart does not repeat them."""
        self._executor.shutdown()
        self.collect_results(now)

    def _start_delivery(self, channel: _DeliveryChannel, notification: Notification) -> None:
        board_url = self._settings.board_url
        tracked = self._state.alerts[notification.alert_id]
        content = format_alert_message(
            tracked.alert,
            notification.kind,
            include_site=len(self._sites) > 1,
            board_url=str(board_url) if board_url else None,
        )
        # The sending thread gets a copy, since the state may be serialized while it runs.
        partial_deliveries = tracked.partial_deliveries.get(notification.destination, {})
        channel.delivered_recipients = set(partial_deliveries.get(notification.kind, ()))
        attempt = self._executor.submit(channel.destination.send_message, content, channel.delivered_recipients)
        channel.in_flight = (notification, attempt)

    def _record_attempt(
        self, channel: _DeliveryChannel, notification: Notification, attempt: Future[None], now: float
    ) -> bool:
        try:
            attempt.result()
        except OrcastError as error:
            FAILURE_COUNTER.labels(notification.destination).inc()
            log.warning("Delivery to %s failed and will be retried: %s", notification.destination, error)
            channel.failure_counts[notification] += 1
            channel.next_attempt_at = now + channel.backoff_seconds
            channel.backoff_seconds = min(2 * channel.backoff_seconds, _MAX_BACKOFF_SECONDS)
            tracked = self._state.alerts.get(notification.alert_id)
            if tracked and channel.delivered_recipients:
                partial_deliveries = tracked.partial_deliveries.setdefault(notification.destination, {})
                partial_deliveries[notification.kind] = set(channel.delivered_recipients)
            return bool(channel.delivered_recipients)
        SENT_COUNTER.labels(notification.destination).inc()
        log.info("Notified %s of alert %s (%s)", notification.destination, notification.alert_id, notification.kind)
        channel.backoff_seconds = 1.0
        record_delivery(self._state, notification)
        return True
