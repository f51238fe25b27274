"""Computes the page's sections from a site's state. `page_messages` defines their format."""

from collections import Counter

from orcast.board.accuracy import compute_accuracy
from orcast.board.action_history import build_action_history
from orcast.board.alert_rows import build_alert_rows
from orcast.board.event_streams import PageStore
from orcast.board.move_cards import iter_move_cards
from orcast.board.page_messages import FinishingCase, PanelSections, TimelineRow
from orcast.board.state import OpenAlert, SiteState
from orcast.board.timeline import build_timeline_row
from orcast.common.time import HOUR
from orcast.optimization.relief import build_relief_lists, forecast_running_room_counts
from orcast.presentation.text import format_subject_label

_HOURS_BACK = 2
_HOURS_AHEAD = 8
_MAX_IGNORED_NAMES = 50
_DISPLAYED_ACTION_COUNT = 6
# Enough for one relief action in every room of the largest site.
_MAX_RECENT_ACTIONS = 500


def list_timeline_hours(state: SiteState) -> list[float]:
    """Return the axis ticks: whole local hours, stepped in UTC so that a clock change neither adds nor skips one."""
    current_hour = state.site.to_local_datetime(state.now).replace(minute=0, second=0, microsecond=0).timestamp()
    return [current_hour + HOUR * offset for offset in range(-_HOURS_BACK, _HOURS_AHEAD + 1)]


def update_page_sections(state: SiteState, store: PageStore) -> None:
    """Write the changed timeline rows and every panel to `store`, which discards unchanged content."""
    hours = list_timeline_hours(state)
    for key in state.dirty_rows:
        row = build_timeline_row(state, key, hours)
        store.set_section(f"row {key.kind} {key.name}", row.model_dump(mode="json") if row else None)
        store.set_section(f"names {key.kind} {key.name}", _get_procedure_names(state, row) if row else None)
    state.dirty_rows.clear()
    for name, content in _build_panel_sections(state, hours).model_dump(mode="json").items():
        store.set_section(name, content)


def _build_panel_sections(state: SiteState, hours: list[float]) -> PanelSections:
    rooms = state.list_rooms() + state.list_unassigned_cases_as_rooms()
    alerts = state.list_open_alerts()
    actions = build_action_history(state, limit=_MAX_RECENT_ACTIONS)
    relief_lists = build_relief_lists(rooms, state.site, state.now)
    return PanelSections(
        hours=hours,
        running=forecast_running_room_counts(rooms, hours[-_HOURS_AHEAD:]),
        relief=relief_lists,
        alerts=alerts,
        alert_rows=build_alert_rows(state, rooms, alerts, relief_lists, actions),
        finishing=_list_finishing_cases(state, alerts),
        actions=actions[:_DISPLAYED_ACTION_COUNT],
        accuracy=compute_accuracy(list(state.scores.values())),
        moves=list(iter_move_cards(state)),
        services=_list_services(state),
        ignored=_count_ignored_names(state),
        unassigned_count=_count_unassigned_cases(state),
    )


def _list_finishing_cases(state: SiteState, alerts: list[OpenAlert]) -> list[FinishingCase]:
    """Return the cases with a `finishing_soon` alert, in order of their current expected end."""
    finishing = []
    for alert in alerts:
        case = state.cases.get(alert.case_id or "")
        if alert.type == "finishing_soon" and case and case.steps:
            finishing.append((round(case.steps[-1].end), format_subject_label(alert.room, alert.case_id)))
    return [FinishingCase(label=label, end=end) for end, label in sorted(finishing)]


def _get_procedure_names(state: SiteState, row: TimelineRow) -> dict[str, str | None]:
    return {bar.id: state.cases[bar.id].update.procedure for bar in row.cases}


def _list_services(state: SiteState) -> list[str]:
    services = {case.update.service for case in state.cases.values() if case.update.service}
    for room in state.site.rooms.values():
        services.update(room.services)
    return sorted(services)


def _count_ignored_names(state: SiteState) -> list[tuple[str, int]]:
    """Return (name, case count) for the input names that the model ignores, most frequent first."""
    counts = Counter(name for case in state.cases.values() for name in case.ignored_names)
    names = sorted(counts, key=lambda name: (-counts[name], name))
    return [(name, counts[name]) for name in names[:_MAX_IGNORED_NAMES]]


def _count_unassigned_cases(state: SiteState) -> int:
    """Count the waiting cases that are scheduled before the end of today and have no room."""
    day_end = state.site.get_day_end(state.now)
    updates = (case.update for case in state.cases.values())
    unassigned = (update for update in updates if update.state == "waiting" and not update.room)
    return sum((update.scheduled_start or update.as_of).timestamp() < day_end for update in unassigned)
