"""A site's open alerts, and the messages that raise and clear them."""

from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from typing import Annotated, NamedTuple, TypedDict, Unpack

from pydantic import Field, with_config

from orcast.common.time import DAY, to_utc_datetime
from orcast.presentation.text import AlertText
from orcast.schemas.base import STORED_BY_ALIAS
from orcast.schemas.rooms import Alert, AlertType, ClearReason, StaleCause

_EPISODE_RETENTION_SECONDS = 4 * DAY


class EpisodeCounter(NamedTuple):
    raise_count: int
    last_raised_at: float


@with_config(STORED_BY_ALIAS)
@dataclass(slots=True)
class AlertState:
    """The alert part of the site snapshot.

    A subject is a string such as `room OR 4` or `case c1`. A topic identifies a shift end, a data issue or `finishing`.
    Both strings are stored, and are hashed into alert ids.

    Attributes:
        open_alerts: The open alerts, by subject and then by topic.
        episodes: How many times each alert has been raised.
        low_probability_seconds: By alert id, the total time below probability 0.5 since it last reached `raise_at`.
        expired_finishing_case_ids: The cases whose `finishing_soon` alert expired, and is suppressed.
    """

    open_alerts: Annotated[dict[str, dict[str, Alert]], Field(alias="open")] = field(default_factory=dict)
    episodes: dict[str, EpisodeCounter] = field(default_factory=dict)
    low_probability_seconds: Annotated[dict[str, float], Field(alias="doubted")] = field(default_factory=dict)
    expired_finishing_case_ids: Annotated[set[str], Field(alias="lapsed")] = field(default_factory=set)

    def evict_expired(self, timestamp: float) -> None:
        cutoff = timestamp - _EPISODE_RETENTION_SECONDS
        self.episodes = {key: counter for key, counter in self.episodes.items() if counter.last_raised_at > cutoff}


class AlertDetails(TypedDict, total=False):
    """The fields of an `Alert` that depend on its type."""

    room: str | None
    case_id: str
    cause: StaleCause
    shift_end: datetime
    probability: float
    expected_end: datetime
    since: datetime
    to_room: str
    saves_minutes: float
    staff_keys: list[str]


def build_room_subject(room: str) -> str:
    return f"room {room}"


def build_case_subject(case_id: str) -> str:
    return f"case {case_id}"


class AlertManager:
    """Raises and clears one site's alerts in `state`, and buffers the resulting messages. Callers decide when."""

    def __init__(self, site_name: str, state: AlertState) -> None:
        self.state = state
        self._site_name = site_name
        self._outbox: list[Alert] = []

    def drain_outbox(self) -> list[Alert]:
        """Return the alerts raised and cleared since the last call."""
        alerts = self._outbox
        self._outbox = []
        return alerts

    def get_all_open_alerts(self) -> list[Alert]:
        return [alert for alerts in self.state.open_alerts.values() for alert in alerts.values()]

    def get_open_alerts(self, subject: str) -> list[tuple[str, Alert]]:
        """Return the (topic, alert) pairs of `subject`, as a copy so that the caller can clear them while iterating."""
        alerts = self.state.open_alerts.get(subject)
        return list(alerts.items()) if alerts else []

    def find_alert(self, subject: str, topic: str) -> Alert | None:
        alerts = self.state.open_alerts.get(subject)
        return alerts.get(topic) if alerts else None

    def raise_alert(
        self,
        subject: str,
        topic: str,
        alert_type: AlertType,
        timestamp: float,
        alert_text: AlertText,
        **details: Unpack[AlertDetails],
    ) -> None:
        """Open an alert for `subject` and `topic` at `timestamp`, with a new id."""
        alert_id = self._generate_id(subject, topic, alert_type, timestamp)
        alert = Alert(
            id=alert_id,
            type=alert_type,
            state="raised",
            site=self._site_name,
            as_of=to_utc_datetime(timestamp),
            message=alert_text.message,
            **details,
        )
        self.state.open_alerts.setdefault(subject, {})[topic] = alert
        self._outbox.append(alert)

    def clear_alert(
        self,
        subject: str,
        topic: str,
        timestamp: float,
        alert_text: AlertText,
        reason: ClearReason,
        **details: Unpack[AlertDetails],
    ) -> None:
        """Close the open alert for `subject` and `topic`. If it has a `probability`, the new value defaults to 0."""
        alert = self.state.open_alerts[subject].pop(topic)
        if not self.state.open_alerts[subject]:
            del self.state.open_alerts[subject]
        self.state.low_probability_seconds.pop(alert.id, None)
        if alert.probability is not None:
            details.setdefault("probability", 0.0)
        changes = {
            "state": "cleared",
            "as_of": to_utc_datetime(timestamp),
            "message": alert_text.message,
            "reason": reason,
            **details,
        }
        self._outbox.append(alert.model_copy(update=changes))

    def _generate_id(self, subject: str, topic: str, alert_type: AlertType, timestamp: float) -> str:
        """Return an id that is deterministic across runs, and distinct each time that the alert is raised."""
        key = repr((alert_type, self._site_name, subject, topic))
        counter = self.state.episodes.get(key)
        episode = counter.raise_count + 1 if counter else 1
        self.state.episodes[key] = EpisodeCounter(episode, timestamp)
        return blake2b(f"{key}{episode}".encode(), digest_size=10).hexdigest()
