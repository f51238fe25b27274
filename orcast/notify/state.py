"""The notifier's persistent state, and the notifications that are pending in it.

The state holds the consumer's offsets and each alert's deliveries. The functions take the time as an argument, and only
`save` and `load` do I/O.
"""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.files import open_atomic_text
from orcast.common.time import DAY, MINUTE
from orcast.config.sites import Site
from orcast.notify.settings import ALL_SITES, Route
from orcast.schemas.rooms import Alert, RoomAction

# Covers the period in which a worker can redeliver a message.
RETENTION_SECONDS = 4 * DAY

NotificationKind = Literal["raised", "escalated", "cleared"]


class TrackedAlert(BaseModel):
    """The delivery state of one alert, which is retained for `RETENTION_SECONDS` after it clears.

    Attributes:
        alert: The alert's latest message.
        sent_at: When that message reached Kafka, in wall-clock seconds since the epoch.
        received_at: When the notifier first read the alert, on the same clock.
        notified: The destinations that received any notification of it.
        escalated: The destinations that received its escalation.
        resolution_sent: The destinations that received its all clear.
        partial_deliveries: By destination and kind, digests of the recipients that accepted a failed notification.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    alert: Alert
    sent_at: float
    received_at: Annotated[float, Field(alias="learnt_at")]
    notified: Annotated[set[str], Field(alias="told")] = Field(default_factory=set)
    escalated: Annotated[set[str], Field(alias="told_again")] = Field(default_factory=set)
    resolution_sent: Annotated[set[str], Field(alias="told_all_clear")] = Field(default_factory=set)
    partial_deliveries: dict[str, dict[NotificationKind, set[str]]] = Field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return self.alert.state == "raised"


class NotifierState(BaseModel):
    """The contents of the notifier's state file. The aliases are its stored keys.

    Attributes:
        version: The file format's version.
        offsets: The consumer's checkpoint, as (topic, partition, offset).
        topic_ids: The id of the topic that each offset refers to, by name. Release 0.2.0 stored none.
        alerts: The delivery state by alert id.
        acknowledged_at: The time of each acknowledgement, by alert id. It is separate from `alerts` because an
            action can be consumed before the alert that it refers to.
        last_heartbeat_at: The time of the latest watermark from a worker on the wall clock, if there has been one.
        known_rooms: The rooms that case updates have named, in lower case.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    version: Literal[1] = 1
    offsets: list[tuple[str, int, int]] = Field(default_factory=list)
    alerts: dict[str, TrackedAlert] = Field(default_factory=dict)
    acknowledged_at: Annotated[dict[str, float], Field(alias="seen_at")] = Field(default_factory=dict)
    topic_ids: dict[str, str] = Field(default_factory=dict)
    last_heartbeat_at: float | None = None
    known_rooms: set[str] = Field(default_factory=set)

    def record_alert(self, alert: Alert, sent_at: float, now: float) -> None:
        """Store an alert message. A duplicate, which a worker's crash can cause, has no effect.

        Args:
            alert: The raised or cleared alert.
            sent_at: When the message reached Kafka, in seconds since the epoch.
            now: The current time, in seconds since the epoch.
        """
        tracked = self.alerts.get(alert.id)
        if tracked is None:
            self.alerts[alert.id] = TrackedAlert(alert=alert, sent_at=sent_at, received_at=now)
        elif _should_replace(alert, tracked.alert):
            tracked.alert = alert
            tracked.sent_at = sent_at

    def record_action(self, action: RoomAction, now: float) -> None:
        """Mark the alert of `action` as acknowledged at `now`, or remove the mark for `unacknowledge`."""
        if action.alert_id is None:
            return
        if action.action == "unacknowledge":
            self.acknowledged_at.pop(action.alert_id, None)
        else:
            self.acknowledged_at[action.alert_id] = now

    def evict_expired(self, now: float) -> None:
        """Remove the cleared alerts and orphaned acknowledgements that are `RETENTION_SECONDS` older than `now`."""
        cutoff = now - RETENTION_SECONDS
        self.alerts = {
            alert_id: tracked
            for alert_id, tracked in self.alerts.items()
            if tracked.is_open or tracked.sent_at > cutoff
        }
        self.acknowledged_at = {
            alert_id: acknowledged_at
            for alert_id, acknowledged_at in self.acknowledged_at.items()
            if alert_id in self.alerts or acknowledged_at > cutoff
        }

    def save(self, path: Path) -> None:
        """Write the state to `path` atomically, readable only by its owner."""
        with open_atomic_text(path, private=True) as file:
            file.write(self.model_dump_json())

    @classmethod
    def load(cls, path: Path) -> "NotifierState":
        """Read the state from `path`, or return an empty state if there is no such file.

        Raises:
            OrcastError: If the file is corrupt or has an unknown version.
        """
        if not path.exists():
            return cls()
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise OrcastError(
                f"{path} is damaged or from a newer release ({format_validation_error(error)}). "
                "If it is deleted, the alerts that are open now are sent again"
            ) from None


def _should_replace(alert: Alert, previous: Alert) -> bool:
    if alert.state == previous.state:
        return False
    return alert.state == "cleared" or alert.as_of > previous.as_of


class Notification(NamedTuple):
    """One message to one destination."""

    alert_id: str
    destination: str
    kind: NotificationKind


def find_pending_notifications(
    state: NotifierState, routes: Sequence[Route], sites: Mapping[str, Site], now: float
) -> list[Notification]:
    """Return the notifications that are due, oldest alert first.

    A destination gets at most one notification per alert, however many routes lead to it.

    Args:
        state: The alerts and their deliveries so far.
        routes: The routing rules.
        sites: The site settings, for their time zones.
        now: The current time, in seconds since the epoch.
    """
    notifications: dict[tuple[str, str], Notification] = {}
    for alert_id, tracked in state.alerts.items():
        is_acknowledged = alert_id in state.acknowledged_at
        for route in routes:
            if route.matches_alert(tracked.alert):
                site = sites.get(tracked.alert.site or next(iter(route.sites or sites)))
                for notification in _iter_route_notifications(tracked, route, site, is_acknowledged, now):
                    notifications.setdefault((alert_id, notification.destination), notification)
    return list(notifications.values())


def record_delivery(state: NotifierState, notification: Notification) -> None:
    """Record in `state` that the destination accepted `notification`."""
    tracked = state.alerts.get(notification.alert_id)
    if tracked is None:  # The cleared alert was evicted while its notification was in flight.
        return
    tracked.notified.add(notification.destination)
    if notification.kind == "escalated":
        tracked.escalated.add(notification.destination)
    elif notification.kind == "cleared":
        tracked.resolution_sent.add(notification.destination)


def _iter_route_notifications(
    tracked: TrackedAlert, route: Route, site: Site | None, is_acknowledged: bool, now: float
) -> Iterator[Notification]:
    alert = tracked.alert
    if not tracked.is_open:
        if route.all_clear or alert.site == ALL_SITES:
            for destination in (*route.to, *route.escalate_to):
                was_notified = destination in tracked.notified or destination in tracked.partial_deliveries
                if was_notified and destination not in tracked.resolution_sent:
                    yield Notification(alert.id, destination, "cleared")
        return

    # The alert's event time plus its wall-clock age gives the time of day on both the wall and the stream clock.
    raised_at = alert.as_of.timestamp()
    was_on_duty = route.is_on_duty(_to_local_time(raised_at, site))
    event_time = raised_at + max(now - tracked.sent_at, 0)
    is_on_duty_now = route.is_on_duty(_to_local_time(event_time, site))
    if not (was_on_duty or (is_on_duty_now and not is_acknowledged)):
        return
    for destination in route.to:
        if destination not in tracked.notified:
            yield Notification(alert.id, destination, "raised")
    delay_seconds = route.escalate_after_minutes * MINUTE
    # For an alert that was raised before the duty period, the delay runs from the start of that period.
    has_duty_lasted = was_on_duty or route.is_on_duty(_to_local_time(max(event_time - delay_seconds, raised_at), site))
    if not is_acknowledged and has_duty_lasted and now - tracked.received_at >= delay_seconds:
        for destination in route.escalate_to:
            if destination not in tracked.escalated:
                yield Notification(alert.id, destination, "escalated")


def _to_local_time(timestamp: float, site: Site | None) -> datetime:
    return site.to_local_datetime(timestamp) if site else datetime.fromtimestamp(timestamp, UTC)
