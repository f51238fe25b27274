"""Detects that forecasts have stopped, which no worker can report. It raises a local alert in the notifier's state."""

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.notify.settings import ALL_SITES
from orcast.notify.state import NotifierState
from orcast.schemas.rooms import Alert

# Workers on the wall clock send a watermark at least once a minute.
HEARTBEAT_TIMEOUT_SECONDS = 3 * MINUTE
# After a start or a backlog, the time allowed for reading the latest watermark.
_GRACE_SECONDS = 20
_STOPPED_MESSAGE = "Forecasts have stopped, so no alert will be sent. Phone the rooms, and tell whoever runs orcast."
_RESUMED_MESSAGE = "Forecasts are back, and alerts will be sent again."


class HeartbeatMonitor:
    """Keeps one alert open in `state` while watermarks are missing. All times are wall-clock seconds since the epoch.

    It is inactive until it has seen a worker on the wall clock, since one on the stream clock may be idle for days.
    """

    def __init__(self, state: NotifierState, now: float) -> None:
        self._state = state
        self._last_backlog_time = now

    def observe_watermark(self, timestamp: float, sent_at: float) -> None:
        """Record a watermark for `timestamp` that reached the log at `sent_at`."""
        if abs(sent_at - timestamp) < HEARTBEAT_TIMEOUT_SECONDS:
            self._state.last_heartbeat_at = max(sent_at, self._state.last_heartbeat_at or 0.0)

    def observe_backlog(self, now: float) -> None:
        """Record that messages are still unread, which may include newer watermarks."""
        self._last_backlog_time = now

    def update_alert(self, now: float) -> None:
        """Raise or clear the alert."""
        heartbeat_at = self._state.last_heartbeat_at
        if heartbeat_at is None:
            return
        alerts = (tracked.alert for tracked in self._state.alerts.values() if tracked.is_open)
        open_alert = next((alert for alert in alerts if alert.site == ALL_SITES), None)
        is_stopped = now - heartbeat_at > HEARTBEAT_TIMEOUT_SECONDS
        as_of = to_utc_datetime(now)
        if open_alert and not is_stopped:
            changes = {"state": "cleared", "reason": "records_resumed", "as_of": as_of, "message": _RESUMED_MESSAGE}
            self._state.record_alert(open_alert.model_copy(update=changes), now, now)
        elif not open_alert and is_stopped and now - self._last_backlog_time > _GRACE_SECONDS:
            alert = Alert(
                id=f"forecasts-stopped-{heartbeat_at:.0f}",
                type="stale_feed",
                state="raised",
                site=ALL_SITES,
                as_of=as_of,
                message=_STOPPED_MESSAGE,
            )
            self._state.record_alert(alert, now, now)
