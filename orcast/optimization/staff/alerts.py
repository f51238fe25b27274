"""The alerts about staff. Their text has no names: a person is addressed by `compute_staff_key`."""

from collections.abc import Mapping

from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.alerts.manager import AlertManager
from orcast.optimization.staff.demand import Shortage
from orcast.optimization.staff.state import AdvisorState
from orcast.presentation.text import AlertText, TextFormatter, format_room_label
from orcast.schemas.staff import compute_staff_key

_CALL_IN_SUBJECT, _UNCOVERED_SUBJECT, _RELIEF_SUBJECT = "staff call-in", "staff uncovered", "staff relief"
# How long before a relief, or before a case that has no provider, its alert is raised.
_RELIEF_LEAD_SECONDS = 20 * MINUTE
_UNCOVERED_LEAD_SECONDS = 30 * MINUTE


class StaffAlerts:
    """Raises and clears one site's `call_in`, `uncovered_room` and `relief` alerts."""

    def __init__(self, site_name: str, site: Site, manager: AlertManager) -> None:
        self._site_name = site_name
        self._site = site
        self._manager = manager

    def update_call_in(self, shortage: Shortage | None, timestamp: float) -> None:
        """Keep one alert open while `shortage` is likely. It clears below half of `call_in_at`."""
        threshold = self._site.staffing.call_in_at
        staff_key = shortage and compute_staff_key(self._site_name, shortage.provider.staff_id)
        for topic, _ in self._manager.get_open_alerts(_CALL_IN_SUBJECT):
            if shortage is None or topic != staff_key or shortage.probability < threshold / 2:
                text = AlertText("The call to the on-call team is made, or is no longer needed")
                self._manager.clear_alert(_CALL_IN_SUBJECT, topic, timestamp, text, reason="unlikely")
        if not (shortage and staff_key) or shortage.probability < threshold:
            return
        if self._manager.find_alert(_CALL_IN_SUBJECT, staff_key) is None:
            at = TextFormatter(self._site, timestamp).format_time(shortage.at)
            self._manager.raise_alert(
                _CALL_IN_SUBJECT,
                staff_key,
                "call_in",
                timestamp,
                AlertText("Call in the first person on call", f"More rooms than teams are likely from {at}"),
                probability=round(shortage.probability, 2),
                staff_keys=[staff_key],
            )

    def update_uncovered(self, uncovered_since: Mapping[str, float], timestamp: float) -> None:
        for room, _ in self._manager.get_open_alerts(_UNCOVERED_SUBJECT):
            if room not in uncovered_since:
                text = AlertText(f"{format_room_label(room)} no longer lacks a provider")
                self._manager.clear_alert(_UNCOVERED_SUBJECT, room, timestamp, text, reason="relieved")
        for room, since in sorted(uncovered_since.items()):
            if since <= timestamp + _UNCOVERED_LEAD_SECONDS and not self._manager.find_alert(_UNCOVERED_SUBJECT, room):
                start = TextFormatter(self._site, timestamp).format_time(since)
                text = AlertText(
                    f"{format_room_label(room)} has no provider from {start}",
                    "Nobody on the roster is free who can cover it within the supervision ratios and services",
                )
                self._manager.raise_alert(_UNCOVERED_SUBJECT, room, "uncovered_room", timestamp, text, room=room)

    def update_reliefs(self, state: AdvisorState, timestamp: float) -> None:
        """Keep an alert open for the two people of each relief that is accepted or is nearly due."""
        accepted_rooms = state.get_pending_acceptances()
        reliefs = {}
        for room, relief in sorted(state.reliefs.items()):
            if relief.incoming_id:
                keys = [compute_staff_key(self._site_name, name) for name in (relief.incoming_id, relief.outgoing_id)]
                reliefs[" ".join((*keys, room))] = room, relief, keys
        for topic, alert in self._manager.get_open_alerts(_RELIEF_SUBJECT):
            if topic not in reliefs:
                text = AlertText(f"The relief in {format_room_label(alert.room or '')} is done, or has changed")
                self._manager.clear_alert(_RELIEF_SUBJECT, topic, timestamp, text, reason="replaced")
        for topic, (room, relief, keys) in reliefs.items():
            is_due = room in accepted_rooms or relief.at <= timestamp + _RELIEF_LEAD_SECONDS
            if is_due and not self._manager.find_alert(_RELIEF_SUBJECT, topic):
                at = TextFormatter(self._site, timestamp).format_time(relief.at)
                moment = "between cases" if relief.kind == "between_cases" else "during the case"
                self._manager.raise_alert(
                    _RELIEF_SUBJECT,
                    topic,
                    "relief",
                    timestamp,
                    AlertText(f"{format_room_label(room)} changes provider at about {at}, {moment}"),
                    room=room,
                    shift_end=to_utc_datetime(relief.shift_end),
                    staff_keys=keys,
                )
