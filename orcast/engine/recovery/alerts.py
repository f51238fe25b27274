"""Raises and clears the `recovery_full` alert."""

from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.engine.alerts.manager import AlertManager
from orcast.presentation.text import AlertText
from orcast.schemas.recovery import RecoveryForecast

# The forecast simulates every room, so the alert is evaluated less often than the others.
EVALUATION_INTERVAL_SECONDS = 5 * MINUTE

_SUBJECT = "recovery"
_TOPIC = "full"


def has_recovery_alert(alert_manager: AlertManager) -> bool:
    return alert_manager.find_alert(_SUBJECT, _TOPIC) is not None


def evaluate_recovery_alert(
    forecast: RecoveryForecast | None, site: Site, alert_manager: AlertManager, timestamp: float
) -> None:
    """Raise the alert if the bays are likely to be full within the lead time, and clear it once that is unlikely.

    `forecast` is None if the site has no bays, no fitted stays, or has disabled the alert.
    """
    settings = site.alerts.recovery_full
    is_open = has_recovery_alert(alert_manager)
    if forecast is None:
        if is_open:
            text = AlertText("The recovery room is no longer monitored")
            alert_manager.clear_alert(_SUBJECT, _TOPIC, timestamp, text, "disabled")
        return
    horizon = timestamp + settings.lead_minutes * MINUTE
    intervals = [interval for interval in forecast.intervals if interval.start.timestamp() < horizon]
    probability = max(interval.full_probability or 0.0 for interval in intervals)
    if not is_open and probability >= settings.raise_at:
        first = next(interval for interval in intervals if (interval.full_probability or 0.0) >= settings.raise_at)
        text = AlertText(
            f"The recovery room is likely to be full by {site.to_local_datetime(first.end.timestamp()):%H:%M}",
            f"About {first.expected_occupancy:.0f} patients will need its {forecast.bays} bays",
        )
        alert_manager.raise_alert(_SUBJECT, _TOPIC, "recovery_full", timestamp, text, probability=probability)
    elif is_open and probability < settings.clear_at:
        text = AlertText("The recovery room is no longer likely to be full")
        alert_manager.clear_alert(_SUBJECT, _TOPIC, timestamp, text, "unlikely", probability=probability)
