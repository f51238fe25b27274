"""Reconciles the alerts topic with the site engines on the wall clock.

After a rebuild or a reprocessing of past minutes, an engine may hold different alerts from those published, or the same
alerts with different ids. Only the difference is published. An alert keeps its published id, and no id is raised twice.
"""

from collections.abc import Iterable
from hashlib import blake2b
from itertools import count

from orcast.common.time import DAY, to_utc_datetime
from orcast.schemas.rooms import Alert

# How long a published id is not reused. It exceeds the time for which the board remembers a cleared alert.
_ID_RETENTION_SECONDS = 4 * DAY

AlertKey = tuple[object, ...]


def build_alert_key(alert: Alert) -> AlertKey:
    """Return the identity of `alert`, independent of its id. A room's overrun does not depend on the running case."""
    if alert.type == "stale_feed":
        # Each part of a backlog changes `since` and can change `cause`, but the outage is the same.
        return alert.site, alert.type
    if alert.staff_keys:
        return alert.site, alert.type, alert.room, *alert.staff_keys
    is_room_level = alert.type == "shift_overrun" and alert.room is not None
    case_id = None if is_room_level else alert.case_id
    return alert.site, alert.type, alert.room, case_id, alert.shift_end, alert.cause, alert.to_room


class PublishedAlerts:
    """Tracks which alerts a subscriber of the topic considers open.

    Args:
        history: The topic's recent messages, in order.
    """

    def __init__(self, history: Iterable[Alert] = ()) -> None:
        self._last_published_times: dict[str, float] = {}  # by id
        self._open_alerts: dict[AlertKey, Alert] = {}
        # Open alerts with the same key as another. Two overlapping owners of a partition can leave these.
        self._duplicate_alerts: list[Alert] = []
        latest_by_id: dict[str, Alert] = {}
        for alert in history:
            self._last_published_times[alert.id] = alert.as_of.timestamp()
            # As on the board, a cleared id is never reopened.
            if alert.id not in latest_by_id or alert.state == "cleared":
                latest_by_id[alert.id] = alert
        for alert in latest_by_id.values():
            if alert.state == "raised" and self._open_alerts.setdefault(build_alert_key(alert), alert) is not alert:
                self._duplicate_alerts.append(alert)

    def publish_changes(self, alerts: Iterable[Alert]) -> list[Alert]:
        """Return those of `alerts` that change the published state, with the ids to send, and record them as sent."""
        messages = []
        for alert in alerts:
            alert_key = build_alert_key(alert)
            if alert.state == "raised" and alert_key not in self._open_alerts:
                self._open_alerts[alert_key] = self._record_published(alert, self._allocate_id(alert.id))
                messages.append(self._open_alerts[alert_key])
            elif alert.state == "cleared" and alert_key in self._open_alerts:
                raised = self._open_alerts.pop(alert_key)
                cleared = alert.model_copy(update={"cause": raised.cause, "since": raised.since})
                messages.append(self._record_published(cleared, raised.id))
        return messages

    def reconcile_alerts(
        self, open_alerts: Iterable[Alert], replayed_alerts: Iterable[Alert], timestamp: float
    ) -> list[Alert]:
        """Return the messages that make the topic's open alerts equal `open_alerts`, and record them as sent.

        Args:
            open_alerts: The alerts that are open in the engines.
            replayed_alerts: The engines' unpublished messages for past minutes, which may explain why an alert cleared.
            timestamp: The `as_of` of the returned messages, in epoch seconds.
        """
        expected_by_key = {build_alert_key(alert): alert for alert in open_alerts}
        clear_messages = {build_alert_key(alert): alert for alert in replayed_alerts if alert.state == "cleared"}
        changes = [
            clear_messages.get(alert_key) or _build_clear_message(alert)
            for alert_key, alert in self._open_alerts.items()
            if alert_key not in expected_by_key
        ]
        changes += [alert for alert_key, alert in expected_by_key.items() if alert_key not in self._open_alerts]
        corrections = [*map(_build_clear_message, self._duplicate_alerts), *self.publish_changes(changes)]
        self._duplicate_alerts = []
        for alert in corrections:
            self._last_published_times[alert.id] = timestamp
        return [alert.model_copy(update={"as_of": to_utc_datetime(timestamp)}) for alert in corrections]

    def evict_expired_ids(self, now: float) -> None:
        self._last_published_times = {
            alert_id: published_at
            for alert_id, published_at in self._last_published_times.items()
            if published_at > now - _ID_RETENTION_SECONDS
        }

    def _record_published(self, alert: Alert, alert_id: str) -> Alert:
        self._last_published_times[alert_id] = alert.as_of.timestamp()
        return alert.model_copy(update={"id": alert_id})

    def _allocate_id(self, alert_id: str) -> str:
        if alert_id not in self._last_published_times:
            return alert_id
        candidate_ids = (
            blake2b(f"{alert_id} again {attempt}".encode(), digest_size=10).hexdigest() for attempt in count(1)
        )
        return next(candidate_id for candidate_id in candidate_ids if candidate_id not in self._last_published_times)


def _build_clear_message(alert: Alert) -> Alert:
    message = f"After recomputing from the records, this alert is withdrawn: “{alert.message}”"
    return alert.model_copy(update={"state": "cleared", "reason": "recomputed", "message": message})
