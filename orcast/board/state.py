"""The board's state for one site. It is derived from messages alone, regardless of their order or duplicates."""

from collections import defaultdict
from typing import Literal, NamedTuple

from pydantic import Field

from orcast.board.accuracy import RECENT_CASE_COUNT, CaseScore
from orcast.board.tracked_case import TrackedCase
from orcast.common.time import DAY, HOUR, MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.rooms.messages import build_single_case_room
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.schemas.base import Instant
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.rooms import Alert, Room, RoomAction

SiteMessage = CaseUpdate | Room | Alert | RoomAction

_MAX_SCORE_COUNT = 10 * RECENT_CASE_COUNT
_RETENTION_SECONDS = 3 * DAY
_STARTED_CASE_RETENTION_SECONDS = DAY


class RowKey(NamedTuple):
    """Identifies a timeline row: a room by its name, or a case that has no room by its id."""

    kind: Literal["room", "case"]
    name: str


class OpenAlert(Alert):
    """A raised alert, with its acknowledgement and its current forecast. The other fields are as first raised."""

    acknowledged_at: Instant | None = None
    acknowledged_by: str | None = None
    current_as_of: Instant | None = Field(default=None, description="The time of the current forecast, if it has one")
    current_probability: float | None = None
    current_expected_end: Instant | None = None
    current_message: str | None = None


class SiteState:
    """One site's cases, rooms, alerts and actions.

    Attributes:
        name: The site's name.
        site: The site's settings.
        now: The time of the newest data, in seconds since the epoch. It lags the wall clock if the feed stalls.
        cases: The recent cases, by id.
        case_ids_by_row: The ids of the cases on each timeline row.
        dirty_rows: The rows that must be rebuilt.
        scores: The scores of finished cases, by id.
        actions: The recent actions.
    """

    def __init__(self, name: str, site: Site) -> None:
        self.name = name
        self.site = site
        self.now = 0.0
        self.cases: dict[str, TrackedCase] = {}
        self.case_ids_by_row: dict[RowKey, set[str]] = defaultdict(set)
        self.dirty_rows: set[RowKey] = set()
        self.scores: dict[str, CaseScore] = {}
        self._rooms: dict[str, Room] = {}
        self._latest_room_time = 0.0
        # By room, the actions that its latest message may not reflect yet.
        self._pending_actions: dict[str, list[RoomAction]] = defaultdict(list)
        self.actions: set[RoomAction] = set()
        self._alerts: dict[str, Alert] = {}
        self._open_feed_alerts: dict[str, Alert] = {}
        # By alert, the latest `acknowledge` or `unacknowledge`.
        self._acknowledgements: dict[str, RoomAction] = {}

    def apply_message(self, message: SiteMessage) -> bool:
        """Apply `message`, and return whether it changed the state."""
        if isinstance(message, RoomAction):
            return self._apply_action(message)
        self.advance_clock(message.as_of.timestamp())
        if isinstance(message, Room):
            return self._apply_room(message)
        if isinstance(message, Alert):
            return self._apply_alert(message)
        if message.held_until:
            return False  # Only the site engine uses this notice, to raise an alert.
        self._apply_case_update(message)
        return True

    def advance_clock(self, timestamp: float) -> None:
        """Advance `now` to `timestamp` if that is later. Expired data is evicted at each new hour."""
        is_new_hour = timestamp // HOUR > self.now // HOUR
        self.now = max(self.now, timestamp)
        if is_new_hour:
            self.dirty_rows.update(self.case_ids_by_row)
            self.dirty_rows.update(RowKey("room", name) for name in (*self._rooms, *self.site.rooms))
            self._evict_expired_cases()
            self._evict_expired_messages()

    @property
    def room_data_time(self) -> float:
        """The time that room messages have reached. Active rooms get one each minute, so a lag behind `now` shows."""
        has_work = any(room.cases and room.as_of.timestamp() == self._latest_room_time for room in self._rooms.values())
        return self._latest_room_time if has_work else self.now

    def get_room(self, name: str) -> Room | None:
        """Return today's latest message for room `name`, with later actions applied for immediate display."""
        room = self._rooms.get(name)
        if room is None or self._is_expired(room):
            room = self._build_idle_room(name)
        if room is None:
            return None
        self._pending_actions[name] = [action for action in self._pending_actions[name] if action.as_of > room.as_of]
        for action in sorted(self._pending_actions[name], key=lambda action: action.as_of):
            room = _apply_action_to_room(action, room)
        return room

    def list_rooms(self) -> list[Room]:
        """Return today's rooms, sorted by name."""
        rooms_with_cases = [key.name for key in self.case_ids_by_row if key.kind == "room"]
        names = {*self._rooms, *self.site.rooms, *rooms_with_cases}
        return [room for name in sorted(names) if (room := self.get_room(name))]

    def list_unassigned_cases_as_rooms(self) -> list[Room]:
        """Return a single-case room for each running case that has no room."""
        recent_updates = (
            case.update for case in self.cases.values() if case.update.as_of.timestamp() > self.now - HOUR
        )
        return [
            build_single_case_room(update, self.site)
            for update in recent_updates
            if is_running(update) and not update.room
        ]

    def list_open_alerts(self) -> list[OpenAlert]:
        return [self._attach_acknowledgement(alert) for alert in self._alerts.values() if alert.state == "raised"]

    def list_move_alerts(self) -> list[Alert]:
        """Return the latest message of each recent `move_case` alert, whether it is open or cleared."""
        return [alert for alert in self._alerts.values() if alert.type == "move_case"]

    def find_stale_feed_alert(self) -> Alert | None:
        return next(iter(self._open_feed_alerts.values()), None)

    def _attach_acknowledgement(self, alert: Alert) -> OpenAlert:
        acknowledgement = self._acknowledgements.get(alert.id)
        if acknowledgement is None or acknowledgement.action == "unacknowledge":
            return OpenAlert(**dict(alert))
        return OpenAlert(**dict(alert), acknowledged_at=acknowledgement.as_of, acknowledged_by=acknowledgement.by)

    def _apply_action(self, action: RoomAction) -> bool:
        if action in self.actions:
            return False
        self.actions.add(action)
        if action.action in ("acknowledge", "unacknowledge"):
            previous = self._acknowledgements.get(action.alert_id or "")
            if previous is None or action.as_of > previous.as_of:
                self._acknowledgements[action.alert_id or ""] = action
        elif action.action in ("estimate", "withdraw_estimate"):
            self._apply_estimate(action)
        elif action.alert_id is None:
            name = action.room or ""
            self._pending_actions[name].append(action)
            self.dirty_rows.add(RowKey("room", name))
        return True

    def _apply_estimate(self, action: RoomAction) -> None:
        """Apply an estimate immediately, without waiting for the case's next update."""
        if case := self.cases.get(action.case_id or ""):
            entered_at = action.as_of.timestamp()
            case.record_estimate(entered_at, None if action.minutes is None else entered_at + action.minutes * MINUTE)
            self.dirty_rows.add(get_row_key(case.update))

    def _apply_room(self, room: Room) -> bool:
        previous = self._rooms.get(room.room)
        if previous and (room.as_of < previous.as_of or room == previous):
            return False
        self._rooms[room.room] = room
        self._latest_room_time = max(self._latest_room_time, room.as_of.timestamp())
        self.dirty_rows.add(RowKey("room", room.room))
        return True

    def _apply_alert(self, alert: Alert) -> bool:
        previous = self._alerts.get(alert.id)
        if previous and previous.state in ("cleared", alert.state):
            return False
        self._alerts[alert.id] = alert
        if alert.type == "stale_feed" and alert.state == "raised":
            self._open_feed_alerts[alert.id] = alert
        else:
            self._open_feed_alerts.pop(alert.id, None)
        return True

    def _apply_case_update(self, update: CaseUpdate) -> None:
        case = self.cases.setdefault(update.case_id, TrackedCase(update))
        old_row = get_row_key(case.update)
        case.apply_update(update)
        new_row = get_row_key(case.update)
        self.case_ids_by_row[old_row].discard(update.case_id)
        self.case_ids_by_row[new_row].add(update.case_id)
        self.dirty_rows |= {old_row, new_row}
        if score := case.compute_score():
            self.scores[update.case_id] = score
        else:
            self.scores.pop(update.case_id, None)

    def _is_expired(self, room: Room) -> bool:
        as_of = room.as_of.timestamp()
        if room.cases:
            return as_of < self._latest_room_time - HOUR
        return self.site.get_day_end(as_of) <= self.now

    def _build_idle_room(self, name: str) -> Room | None:
        """Build a room that has no current message. Return None unless it is in the settings or had a case today."""
        day_start = to_utc_datetime(self.site.to_timestamp(self.site.get_working_day(self.now), self.site.day_starts))
        updates = [self.cases[case_id].update for case_id in self.case_ids_by_row.get(RowKey("room", name), ())]
        has_worked = any(update.ended_at and update.ended_at > day_start for update in updates)
        if not has_worked and name not in self.site.rooms:
            return None
        last_message = self._rooms.get(name)
        turnover_minutes = last_message.turnover_minutes if last_message else SiteParameters().get_median_turnover(name)
        return Room(site=self.name, room=name, as_of=day_start, state="done", turnover_minutes=turnover_minutes)

    def _evict_expired_cases(self) -> None:
        for case_id, case in list(self.cases.items()):
            retention_seconds = (
                _RETENTION_SECONDS if case.update.state == "waiting" else _STARTED_CASE_RETENTION_SECONDS
            )
            if case.update.as_of.timestamp() < self.now - retention_seconds:
                del self.cases[case_id]
                self.case_ids_by_row[get_row_key(case.update)].discard(case_id)
        self.case_ids_by_row = defaultdict(
            set, {key: case_ids for key, case_ids in self.case_ids_by_row.items() if case_ids}
        )
        self.scores = dict(list(self.scores.items())[-_MAX_SCORE_COUNT:])

    def _evict_expired_messages(self) -> None:
        cutoff = to_utc_datetime(max(self.now - _RETENTION_SECONDS, 0))
        self._rooms = {name: room for name, room in self._rooms.items() if room.as_of > cutoff}
        self.actions = {action for action in self.actions if action.as_of > cutoff}
        self._alerts = {
            alert_id: alert
            for alert_id, alert in self._alerts.items()
            if alert.state == "raised" or alert.as_of > cutoff
        }
        self._acknowledgements = {
            alert_id: acknowledgement
            for alert_id, acknowledgement in self._acknowledgements.items()
            if alert_id in self._alerts or acknowledgement.as_of > cutoff
        }


def get_row_key(update: CaseUpdate) -> RowKey:
    return RowKey("room", update.room) if update.room else RowKey("case", update.case_id)


def is_running(update: CaseUpdate) -> bool:
    return update.state == "running" and bool(update.quantiles)


def _apply_action_to_room(action: RoomAction, room: Room) -> Room:
    """Return `room` as its next message will be, once the worker has processed `action`."""
    if action.action == "closed":
        waiting_case_ids = [case.case_id for case in room.cases if case.state == "waiting"]
        return room.model_copy(update={"closed": True, "stranded": room.stranded or waiting_case_ids})
    if action.action == "reopened":
        return room.model_copy(update={"closed": False, "stranded": []})
    relief = {"relieved": action.action == "relieved"}
    overruns = [
        overrun.model_copy(update=relief) if overrun.shift_end == action.shift_end else overrun
        for overrun in room.overruns
        # Relief at a shift end that has passed also covers the earlier ones.
        if not (relief["relieved"] and action.shift_end and overrun.shift_end < action.shift_end <= room.as_of)
    ]
    return room.model_copy(update={"overruns": overruns})
