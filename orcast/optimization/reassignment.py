"""Intraday reassignment: raises `move_case` as a room becomes free, and clears it when the move no longer applies."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.engine.advisor import Cooldowns
from orcast.engine.alerts.manager import AlertManager
from orcast.engine.rooms.case_status import CasesByRoom, CaseStatus
from orcast.engine.rooms.end_forecast import RoomEndForecaster
from orcast.engine.rooms.schedule import RoomOverrides
from orcast.optimization.advice import build_advice
from orcast.optimization.candidates import find_candidate_moves
from orcast.optimization.moves import (
    Move,
    MoveEvaluation,
    evaluate_move,
    find_schedule_violation,
    find_target_violation,
)
from orcast.optimization.problem import SiteSchedule
from orcast.optimization.room_filter import CandidateRoomFilter, is_schedule_in_progress
from orcast.optimization.search import select_beneficial_moves
from orcast.optimization.simulation import ScheduleSimulator
from orcast.presentation.text import AlertText, format_room_label
from orcast.schemas.rooms import Alert, ClearReason, RoomAction

_SUBJECT = "moves"
_SEARCH_INTERVAL_SECONDS = 5 * MINUTE
_MAX_SIMULATED_MOVES = 8
# An alert clears when its saving falls below this fraction of `least_saving_today_minutes`.
_CLEAR_SAVING_FRACTION = 0.5
# The cooldown of a case after its alert is withdrawn, and of its room after the alert is declined.
_COOLDOWN_SECONDS = 30 * MINUTE
# The cooldown of a target room after a recommended move did not happen, to limit the rate of alerts.
_SHORT_COOLDOWN_SECONDS = 15 * MINUTE


class ReassignmentAdvisor:
    """Maintains one site's `move_case` alerts. It implements `orcast.engine.advisor.Advisor`.

    A move is recommended only when the target room is about to run out of work, since the most is known then and
    waiting has cost nothing. A room appears in at most one open alert, so each can be accepted or declined
    independently.

    Args:
        site: The site's settings.
        forecaster: The engine's room forecaster.
        alert_manager: Raises and clears the alerts.
        cooldowns: Suppression deadlines, updated in place. They are part of the engine's snapshot.
        tick_seconds: The interval between calls of `update_advice`.
    """

    def __init__(
        self,
        site: Site,
        forecaster: RoomEndForecaster,
        alert_manager: AlertManager,
        cooldowns: Cooldowns,
        tick_seconds: float,
    ) -> None:
        self._site = site
        self._simulator = ScheduleSimulator(forecaster, site.advice)
        self._alert_manager = alert_manager
        self._cooldowns = cooldowns
        self._tick_seconds = tick_seconds

    def apply_decision(self, action: RoomAction, timestamp: float) -> None:
        """Accept or decline a move, or undo either. Of the actions on one case, the latest applies.

        An accepted alert stays open until the booking changes room, or the move becomes impossible. A declined one is
        cleared, and its case stays in its room for the rest of the day. The alert is matched by id or by case, since
        the engine may not know the id after its state is rebuilt.
        """
        alerts = [
            alert for alert in self._get_open_alerts() if alert.id == action.alert_id or alert.case_id == action.case_id
        ]
        case_id = action.case_id or next((alert.case_id for alert in alerts), None)
        previous = self._cooldowns.decisions.get(case_id or "")
        if case_id is None or (previous and previous.as_of > action.as_of):
            return
        self._cooldowns.decisions[case_id] = action
        if action.action == "decline":
            self._cooldowns.cases[case_id] = self._site.get_day_end(action.as_of.timestamp())
            for alert in alerts:
                self._cooldowns.rooms[alert.room or ""] = timestamp + _COOLDOWN_SECONDS
                self._close_for_day(alert, timestamp, "declined", f"The move of case {case_id} was declined")
        elif action.action == "undecline" and previous and previous.action == "decline":
            self._cooldowns.cases.pop(case_id, None)
            self._cooldowns.rooms.pop(action.room or "", None)
            self._cooldowns.is_search_requested = True

    def update_advice(
        self,
        cases: Mapping[str, CaseStatus],
        rooms: CasesByRoom,
        overrides: Mapping[str, RoomOverrides],
        timestamp: float,
        *,
        is_feed_stale: bool,
    ) -> None:
        """Reevaluate the open alerts, and search for moves every `_SEARCH_INTERVAL_SECONDS`.

        If `is_feed_stale`, withdraw every open alert that has not been accepted.
        """
        is_search_due = timestamp % _SEARCH_INTERVAL_SECONDS < self._tick_seconds or self._cooldowns.is_search_requested
        self._cooldowns.is_search_requested = False
        for alert in self._get_open_alerts():
            if is_feed_stale and not self._is_accepted(alert):
                self._withdraw_alert(alert, timestamp, "Records are missing, so the rooms may not be as they seem")
            else:
                self._clear_if_obsolete(alert, cases.get(alert.case_id or ""), timestamp)
        open_alerts = self._get_open_alerts()
        if is_feed_stale or not (is_search_due or open_alerts):
            return
        if not (open_alerts or is_schedule_in_progress(cases.values(), self._site, timestamp)):
            return
        self._cooldowns.evict_expired(timestamp)
        room_filter = CandidateRoomFilter(self._site, self._simulator, rooms, overrides, timestamp)
        advised_rooms = {room or "" for alert in open_alerts for room in (alert.room, alert.to_room)}
        excluded_rooms = {*advised_rooms, *self._cooldowns.rooms}
        target_rooms = (
            room_filter.find_target_rooms(excluded_rooms=excluded_rooms)
            if is_search_due and self._site.alerts.move_case.enabled
            else []
        )
        source_rooms = room_filter.find_source_rooms(excluded_rooms=excluded_rooms) if target_rooms else []
        if not (open_alerts or source_rooms):
            return
        searched_rooms = [*source_rooms, *target_rooms] if source_rooms else []
        linked_rooms = room_filter.find_linked_rooms(
            [*advised_rooms, *searched_rooms, *room_filter.find_equipment_rooms()]
        )
        cases_by_room = {name: self._apply_cooldowns(rooms[name]) for name in linked_rooms}
        site_schedule = SiteSchedule.from_cases(self._site, self._simulator, timestamp, cases_by_room, overrides)
        for alert in open_alerts:
            self._reevaluate_alert(alert, site_schedule)
        self._search_moves(site_schedule, source_rooms, target_rooms)

    def _is_accepted(self, alert: Alert) -> bool:
        decision = self._cooldowns.decisions.get(alert.case_id or "")
        return decision is not None and decision.action == "accept" and decision.as_of >= alert.as_of

    def _clear_if_obsolete(self, alert: Alert, case: CaseStatus | None, timestamp: float) -> None:
        if case and case.room and case.room != alert.room:
            self._close_for_day(
                alert, timestamp, "case_moved", f"Case {alert.case_id} has moved to {format_room_label(case.room)}"
            )
        elif case and case.has_started:
            self._cooldowns.rooms[alert.to_room or ""] = timestamp + _SHORT_COOLDOWN_SECONDS
            reason = "The move was accepted, but its booking never changed" if self._is_accepted(alert) else ""
            self._clear_alert(
                alert, timestamp, "case_started", f"Case {alert.case_id} has begun where it was booked", reason
            )
        elif case is None or case.state != "waiting":
            self._clear_alert(alert, timestamp, "withdrawn", f"Case {alert.case_id} is no longer on the list")

    def _close_for_day(self, alert: Alert, timestamp: float, clear_reason: ClearReason, headline: str) -> None:
        self._cooldowns.cases[alert.case_id or ""] = self._site.get_day_end(timestamp)
        self._clear_alert(alert, timestamp, clear_reason, headline)

    def _apply_cooldowns(self, cases: Mapping[str, CaseStatus]) -> list[CaseStatus]:
        """Return `cases`, with those in cooldown marked as pinned."""
        return [
            replace(case, pinned=True) if case.case_id in self._cooldowns.cases else case for case in cases.values()
        ]

    def _reevaluate_alert(self, alert: Alert, site_schedule: SiteSchedule) -> None:
        if reason := self._find_withdrawal_reason(alert, site_schedule):
            self._withdraw_alert(alert, site_schedule.timestamp, reason)

    def _withdraw_alert(self, alert: Alert, timestamp: float, reason: str) -> None:
        self._cooldowns.cases[alert.case_id or ""] = timestamp + _COOLDOWN_SECONDS
        self._cooldowns.rooms[alert.to_room or ""] = timestamp + _SHORT_COOLDOWN_SECONDS
        headline = f"Do not move case {alert.case_id} to {format_room_label(alert.to_room or '')}"
        self._clear_alert(alert, timestamp, "withdrawn", headline, reason)

    def _find_withdrawal_reason(self, alert: Alert, site_schedule: SiteSchedule) -> str | None:
        move = Move(alert.case_id or "", alert.to_room or "", keeps_start=True)
        if move.to_room in site_schedule.rooms and site_schedule.rooms[move.to_room].schedule.is_closed:
            return f"{format_room_label(move.to_room)} is closed"
        if self._is_accepted(alert):
            return None
        if move.case_id in site_schedule.displaced_cases:
            return f"{format_room_label(alert.room or '')} is closed"
        if move.case_id not in site_schedule.case_positions or move.to_room not in site_schedule.rooms:
            return "The lists have changed"
        case = site_schedule.get_case(move.case_id)
        target = site_schedule.rooms[move.to_room]
        if case.pinned:
            return "It is pinned"
        if target.queue:
            return f"{format_room_label(move.to_room)} has been given another case"
        evaluation = evaluate_move(site_schedule, move)
        if reason := find_target_violation(site_schedule, target, case.status) or find_schedule_violation(evaluation):
            return reason
        if evaluation.saving_minutes < _CLEAR_SAVING_FRACTION * self._site.advice.least_saving_today_minutes:
            return "Moving it would now save little"
        return None

    def _search_moves(
        self, site_schedule: SiteSchedule, source_rooms: Collection[str], target_rooms: Collection[str]
    ) -> None:
        settings = self._site.advice
        sources = [name for name in source_rooms if site_schedule.rooms[name].queue]
        targets = [name for name in target_rooms if not site_schedule.rooms[name].queue] if sources else []
        # Most rooms' services do not match, which is much cheaper to check than to simulate.
        feasible_pairs = {
            (source, target)
            for source in sources
            for case in site_schedule.rooms[source].queue
            if case.moved_at is None and not case.pinned
            for target in targets
            if find_target_violation(site_schedule, site_schedule.rooms[target], case.status) is None
        }
        sources = [name for name in sources if any((name, target) in feasible_pairs for target in targets)]
        targets = [name for name in targets if any((source, name) in feasible_pairs for source in sources)]
        latest_start = site_schedule.timestamp + self._site.alerts.move_case.lead_minutes * MINUTE
        while sources and targets and len(self._get_open_alerts()) < settings.max_moves:
            moves = find_candidate_moves(
                site_schedule,
                [*sources, *targets],
                _MAX_SIMULATED_MOVES,
                target_rooms=targets,
                latest_start=latest_start,
            )
            moves = [move._replace(keeps_start=True) for move in moves]
            evaluations = select_beneficial_moves(site_schedule, moves, settings.least_saving_today_minutes)
            best_evaluation = next(evaluations, None)
            if best_evaluation is None:
                return
            self._raise_alert(best_evaluation)
            sources.remove(best_evaluation.from_room)
            targets.remove(best_evaluation.move.to_room)

    def _raise_alert(self, evaluation: MoveEvaluation) -> None:
        advice = build_advice(evaluation)
        headline = f"{advice.headline}, to save about {evaluation.saving_minutes:.0f} min of overtime"
        self._alert_manager.raise_alert(
            _SUBJECT,
            advice.case_id,
            "move_case",
            evaluation.before.timestamp,
            AlertText(headline, advice.reason.removesuffix(".")),
            room=advice.room,
            case_id=advice.case_id,
            to_room=advice.to_room,
            saves_minutes=advice.saves_minutes,
        )

    def _clear_alert(
        self, alert: Alert, timestamp: float, clear_reason: ClearReason, headline: str, reason: str = ""
    ) -> None:
        self._alert_manager.clear_alert(
            _SUBJECT, alert.case_id or "", timestamp, AlertText(headline, reason), clear_reason
        )

    def _get_open_alerts(self) -> list[Alert]:
        return [alert for _, alert in self._alert_manager.get_open_alerts(_SUBJECT)]
