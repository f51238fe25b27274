"""Builds the page's alert list: one row per room, headed by the required action, in order of priority.

A room that may need relief has a row even if it has no alert yet. An alert's message has the forecast from when it was
raised, and a row uses the current forecast.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, get_args

from orcast.board.action_history import HistoryEntry
from orcast.board.page_messages import Acknowledgement, AlertRow, Severity
from orcast.board.state import OpenAlert, SiteState
from orcast.common.time import MINUTE
from orcast.config.sites import AlertThresholds
from orcast.optimization.relief import Relief, ReliefRoom
from orcast.presentation.text import AlertText, TextFormatter, format_subject_label
from orcast.schemas.base import Instant
from orcast.schemas.rooms import Room

_SEVERITIES: tuple[Severity, ...] = get_args(Severity)
# The page displays these types in separate panels.
_UNLISTED_ALERT_TYPES = ("finishing_soon", "move_case")
# How long a relieved room keeps its row, with an Undo button.
_RELIEF_DISPLAY_SECONDS = 5 * MINUTE
# The default threshold for raising an alert.
_LIKELY_PROBABILITY = AlertThresholds().raise_at


class _Subject(NamedTuple):
    """The subject of a row: a room, a case that has no room, or the whole site if both are None."""

    room: str | None
    case_id: str | None = None

    @property
    def key(self) -> str:
        if self.room:
            return f"room {self.room}"
        return f"case {self.case_id}" if self.case_id else "site"

    @property
    def label(self) -> str:
        return format_subject_label(self.room, self.case_id) if self.room or self.case_id else "the feed"


class _RowItem(NamedTuple):
    """One message in a row. Rows of equal severity sort by `due_time`, and then by descending overtime."""

    severity: Severity
    text: AlertText
    probability: float | None = None
    relief_shift_end: Instant | None = None
    due_time: float = 0.0
    overtime_minutes: float = 0.0
    is_about_to_finish: bool = False

    @property
    def is_likely(self) -> bool:
        return self.severity != "done" and (self.probability is None or self.probability >= _LIKELY_PROBABILITY)


class _ReliefNeed(NamedTuple):
    """A room's entry on the relief list of the earliest shift end at which it is not relieved."""

    shift_end: Instant
    entry: ReliefRoom


def build_alert_rows(
    state: SiteState,
    rooms: Sequence[Room],
    open_alerts: Sequence[OpenAlert],
    relief_lists: Sequence[Relief],
    entries: Sequence[HistoryEntry],
) -> list[AlertRow]:
    """Group the open alerts and the needs for relief into rows, highest priority first.

    Args:
        state: The site's state.
        rooms: Today's rooms, including a single-case room for each running case that has no room.
        open_alerts: The open alerts.
        relief_lists: The rooms that may be running at each shift end, in time order.
        entries: The recent action history, newest first.
    """
    alerts: dict[_Subject, list[OpenAlert]] = defaultdict(list)
    for alert in open_alerts:
        if alert.type not in _UNLISTED_ALERT_TYPES:
            alerts[_Subject(alert.room) if alert.room else _Subject(None, alert.case_id)].append(alert)
    reliefs = {_Subject(entry.room): entry for entry in reversed(entries) if _is_recent_relief(entry, state.now)}
    stranded_subjects = {_Subject(room.room) for room in rooms if room.stranded}
    rooms_by_name = {room.room: room for room in rooms}
    needs = _find_relief_needs(state, relief_lists)
    subjects = {*alerts, *reliefs, *stranded_subjects}
    case_subjects = {
        room.room: _Subject(None, room.cases[0].case_id)
        for room in rooms
        if state.get_room(room.room) is None and room.cases
    }
    subjects |= {case_subjects.get(name) or _Subject(name) for name in needs}
    sortable_rows = []
    for subject in subjects:
        room = rooms_by_name.get(subject.room or subject.label)
        unresolved_alerts = [alert for alert in alerts[subject] if not _is_relieved(alert, room, state.now)]
        need = needs.get(subject.room or subject.label)
        if items := _build_items(state, subject, room, unresolved_alerts, need, reliefs.get(subject)):
            row = _build_row(subject, room, items, unresolved_alerts, reliefs.get(subject))
            sortable_rows.append((_build_sort_key(row, items[0]), row))
    return [row for _, row in sorted(sortable_rows)]


def _find_relief_needs(state: SiteState, relief_lists: Sequence[Relief]) -> dict[str, _ReliefNeed]:
    needs: dict[str, _ReliefNeed] = {}
    for relief in relief_lists:
        if relief.shift_end.timestamp() < state.site.get_day_end(state.now):
            for entry in relief.rooms:
                if not entry.relieved:
                    needs.setdefault(entry.room, _ReliefNeed(relief.shift_end, entry))
    return needs


def _build_sort_key(row: AlertRow, first_item: _RowItem) -> tuple[object, ...]:
    is_done = row.severity == "done"
    is_acknowledged = row.acknowledgement is not None
    return (
        is_done,
        not row.is_likely,
        is_acknowledged,
        _SEVERITIES.index(row.severity),
        first_item.due_time,
        -first_item.overtime_minutes,
        row.key,
    )


def _is_recent_relief(entry: HistoryEntry, now: float) -> bool:
    is_in_effect = entry.action == "relieved" and entry.undo is not None
    return is_in_effect and now - entry.as_of.timestamp() < _RELIEF_DISPLAY_SECONDS


def _is_relieved(alert: OpenAlert, room: Room | None, now: float) -> bool:
    """Return whether a relief is about to clear `alert`. Relief at a past shift end also covers earlier ones."""
    if room is None or alert.shift_end is None:
        return False
    relieved_shift_ends = [overrun.shift_end for overrun in room.overruns if overrun.relieved]
    return any(
        end == alert.shift_end or alert.shift_end.timestamp() < end.timestamp() <= now for end in relieved_shift_ends
    )


def _build_items(
    state: SiteState,
    subject: _Subject,
    room: Room | None,
    alerts: list[OpenAlert],
    need: _ReliefNeed | None,
    relief: HistoryEntry | None,
) -> list[_RowItem]:
    """Build a row's messages. An overrun is first, because its button is displayed beside the headline."""
    formatter = TextFormatter(state.site, state.now)
    items = []
    overrun_alerts = {alert.shift_end: alert for alert in alerts if alert.shift_end}
    if overrun_alerts or need:
        items += _build_overrun_items(formatter, subject, room, overrun_alerts, need)
    if room and room.stranded:
        items.append(_RowItem("urgent", formatter.format_rooms_needed(subject.label, len(room.stranded))))
    for alert in alerts:
        if alert.shift_end is None:
            # A case's data error sorts after rooms that are in overtime. A stale feed sorts before them.
            due_time = state.now if alert.case_id else 0.0
            items.append(_RowItem("urgent", AlertText.from_message(alert.message, subject.label), due_time=due_time))
    if not items and relief and relief.shift_end:
        headline = formatter.format_relieved(subject.label, relief.shift_end.timestamp()).headline
        author_suffix = f" by {relief.by}" if relief.by else ""
        items.append(
            _RowItem(
                "done",
                AlertText(headline, f"Entered at {formatter.format_time(relief.as_of.timestamp())}{author_suffix}"),
            )
        )
    return items


def _build_overrun_items(
    formatter: TextFormatter,
    subject: _Subject,
    room: Room | None,
    alerts: dict[Instant, OpenAlert],
    need: _ReliefNeed | None,
) -> list[_RowItem]:
    """Describe the earliest shift end that needs relief, and then each later one that has an alert.

    If several have passed, relief applies to the last of them.
    """
    first_shift_end, *later_shift_ends = sorted({*alerts, *([need.shift_end] if need else [])})
    alert = alerts.get(first_shift_end)
    due_time = first_shift_end.timestamp()
    expected_end = ((room and room.expected_end) or (alert and alert.expected_end) or first_shift_end).timestamp()
    overruns = {overrun.shift_end: overrun for overrun in room.overruns} if room else {}
    overrun = overruns.get(first_shift_end)
    probability = overrun.probability if overrun else (alert.probability if alert else None)
    past_shift_ends = [
        end for end in (*alerts, *overruns) if first_shift_end <= end and end.timestamp() <= formatter.now
    ]

    text = formatter.format_relief_needed(subject.label, due_time, expected_end)
    severity: Severity = "warning" if expected_end > due_time else "calm"
    if alert is None and (probability or 0.0) < _LIKELY_PROBABILITY:
        severity = "calm"
        text = text._replace(headline=f"{subject.label} may need relief at {formatter.format_time(due_time)}")
    elif past_shift_ends:
        severity, probability = "urgent", None
    first_item = _RowItem(
        severity,
        text,
        probability,
        max(past_shift_ends, default=first_shift_end) if subject.room else None,
        due_time,
        overrun.overtime_minutes if overrun else 0.0,
        is_about_to_finish=need is not None and need.shift_end == first_shift_end and need.entry.about_to_finish,
    )
    later_items = []
    for shift_end in later_shift_ends:
        if shift_end in alerts:
            verb = "has also run" if shift_end.timestamp() <= formatter.now else "should also run"
            message = AlertText(f"It {verb} past {formatter.format_time(shift_end.timestamp())}")
            later_items.append(first_item._replace(text=message))
    return [first_item, *later_items]


def _build_row(
    subject: _Subject, room: Room | None, items: list[_RowItem], alerts: list[OpenAlert], relief: HistoryEntry | None
) -> AlertRow:
    first_item, *other_items = items
    unacknowledged_ids = [alert.id for alert in alerts if alert.acknowledged_at is None]
    return AlertRow(
        key=subject.key,
        room=subject.room,
        label=subject.label,
        severity=min((item.severity for item in items), key=_SEVERITIES.index),
        headline=first_item.text.headline,
        reason=first_item.text.reason,
        probability=first_item.probability,
        other_messages=[item.text.message for item in other_items],
        relief_shift_end=first_item.relief_shift_end,
        is_closed=bool(room and room.closed),
        unacknowledged_ids=unacknowledged_ids,
        acknowledgement=None if unacknowledged_ids else _find_acknowledgement(alerts),
        relief=relief,
        is_likely=any(item.is_likely for item in items),
        overtime_minutes=first_item.overtime_minutes,
        is_about_to_finish=first_item.is_about_to_finish,
        expected_end=room.expected_end if room else None,
    )


def _find_acknowledgement(alerts: list[OpenAlert]) -> Acknowledgement | None:
    authors_by_time = {alert.acknowledged_at: alert.acknowledged_by for alert in alerts if alert.acknowledged_at}
    if not authors_by_time:
        return None
    latest_time = max(authors_by_time)
    return Acknowledgement(at=latest_time, by=authors_by_time[latest_time], alert_ids=[alert.id for alert in alerts])
