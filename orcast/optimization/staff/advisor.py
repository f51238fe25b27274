"""The staff advisor: a deterministic state machine that tracks who is where, and solves again when an input changes.

Advice that falls due is assumed to be followed, unless a coordinator's entry or a booking says otherwise.
"""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta

import numpy as np
from pydantic import TypeAdapter, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.limits import MAX_ROSTER_DAYS_AHEAD
from orcast.common.time import DAY, HOUR, MINUTE, to_utc_datetime
from orcast.engine.advisor import StaffContext
from orcast.engine.rooms.case_status import CasesByRoom, find_next_start
from orcast.engine.rooms.schedule import RoomOverrides, RoomSchedule
from orcast.optimization.staff.alerts import StaffAlerts
from orcast.optimization.staff.costs import SampledDays
from orcast.optimization.staff.coverage import StaffingProblem, solve_coverage
from orcast.optimization.staff.demand import find_shortage
from orcast.optimization.staff.messages import build_assignment, build_staff_advice
from orcast.optimization.staff.positions import PositionTracker
from orcast.optimization.staff.providers import Provider, group_shifts, select_providers
from orcast.optimization.staff.reliefs import plan_reliefs
from orcast.optimization.staff.state import AdvisorState, PlannedRelief
from orcast.optimization.staff.timelines import RoomTimeline, list_case_ids, sample_timeline
from orcast.schemas.staff import Assignment, Roster, StaffAction, StaffAdvice, StaffInput

_STATE_ADAPTER = TypeAdapter(AdvisorState)
_SOLVE_INTERVAL_SECONDS = 15 * MINUTE
# With no shift end within this time, solves are half as frequent, and the start of a case draws no new samples.
_DISTANT_SECONDS = 3 * HOUR
# A room is sampled again when its cases change, when its running case's median end moves by a fraction of the time to
# the next shift end, or when its samples are older than such a fraction. These are the bounds of both intervals.
_MIN_DRIFT_SECONDS, _MIN_SAMPLE_AGE_SECONDS, _MAX_SAMPLE_AGE_SECONDS = 15 * MINUTE, 30 * MINUTE, 2 * HOUR
_DRIFT_FRACTION = 0.25
_ENTRY_RETENTION_SECONDS = 2 * DAY
_LATE_STAY_RETENTION_SECONDS = 60 * DAY


class RosterAdvisor:
    """Assigns one site's roster to its rooms. It implements `StaffAdvisor`, and is its own `StaffAdvisorFactory`."""

    def __init__(self, context: StaffContext, snapshot: str | None) -> None:
        site_name, site = context.site_name, context.site
        try:
            self._state = AdvisorState() if snapshot is None else _STATE_ADAPTER.validate_json(snapshot)
        except ValidationError as error:
            raise OrcastError(
                f"the staff snapshot of site {site_name} is corrupt or from a newer release: "
                f"{format_validation_error(error)}"
            ) from None
        self._site_name = site_name
        self._site = site
        self._forecaster = context.forecaster
        self._build_schedule = context.build_schedule
        self._alerts = StaffAlerts(site_name, site, context.alert_manager)
        self._tracker = PositionTracker(site_name, self._state, context.tick_seconds)
        self._shifts_key: object = None
        self._shifts_by_id: dict[str, list[Provider]] = {}

    @property
    def is_active(self) -> bool:
        return bool(self._state.rosters or self._state.positions)

    def create_snapshot(self) -> str:
        return _STATE_ADAPTER.dump_json(self._state).decode()

    def drain_assignments(self) -> list[Assignment]:
        return self._tracker.drain_outbox()

    def list_open_assignments(self, end: float) -> list[Assignment]:
        positions = sorted(self._state.positions.items())
        return [build_assignment(self._site_name, room, place, end) for room, place in positions if place.since < end]

    def apply_input(self, message: StaffInput, timestamp: float) -> None:
        if isinstance(message, Roster):
            self._apply_roster(message, timestamp)
        else:
            # A worker that rebuilds its state reads entries long after they were made.
            entry_time = min(message.as_of.timestamp(), timestamp)
            if message.room is None or timestamp < self._site.get_day_end(entry_time):
                self._tracker.apply_action(message, self._select_providers(entry_time), timestamp)
        self._state.next_solve_time = 0.0

    def _apply_roster(self, roster: Roster, timestamp: float) -> None:
        last_day = self._site.get_working_day(timestamp) + timedelta(days=MAX_ROSTER_DAYS_AHEAD + 1)
        if roster.day > last_day.isoformat():
            return
        roster_json = roster.model_dump_json(exclude_defaults=True)
        previous_json = self._state.rosters.get(roster.day)
        if previous_json is None or (roster.as_of, roster_json) > (
            Roster.model_validate_json(previous_json).as_of,
            previous_json,
        ):
            self._state.rosters[roster.day] = roster_json
            self._shifts_key = None

    def _select_providers(self, timestamp: float) -> dict[str, Provider]:
        day = self._site.get_working_day(timestamp)
        if self._shifts_key != day:
            days = [(day + timedelta(days=offset)).isoformat() for offset in range(-2, 2)]
            rosters = (
                Roster.model_validate_json(self._state.rosters[key]) for key in days if key in self._state.rosters
            )
            self._shifts_by_id = group_shifts(rosters, self._site.staffing)
            self._shifts_key = day
        day_bounds = (self._site.to_timestamp(day, self._site.day_starts), self._site.get_day_end(timestamp))
        return select_providers(
            self._shifts_by_id, self._state.entries, self._state.get_engaged_ids(), timestamp, day_bounds
        )

    def update_advice(
        self, rooms: CasesByRoom, overrides: Mapping[str, RoomOverrides], timestamp: float, *, is_feed_stale: bool
    ) -> bool:
        state = self._state
        digest = _compute_digest(rooms, overrides)
        is_solve_due = digest != state.input_digest or timestamp >= state.next_solve_time
        if is_solve_due:
            state.input_digest = digest
            self._solve(rooms, timestamp, is_feed_stale=is_feed_stale)
        return is_solve_due or bool(state.timelines)

    def _solve(self, rooms: CasesByRoom, timestamp: float, *, is_feed_stale: bool) -> StaffingProblem:
        state = self._state
        self._evict_expired(timestamp)
        providers = self._select_providers(timestamp)
        schedules = self._build_schedules(rooms, timestamp) if providers else []
        booked_ids = self._tracker.apply_observations(schedules, providers, timestamp)
        next_shift_end = min(
            (provider.end for provider in providers.values() if provider.end > timestamp - HOUR), default=timestamp
        )
        state.timelines = {
            schedule.room: self._refresh_timeline(schedule, timestamp, next_shift_end - timestamp)
            for schedule in schedules
        }
        problem = self._build_problem(providers, schedules, timestamp)
        self._tracker.apply_coverage(solve_coverage(problem, state, booked_ids), schedules, timestamp)
        state.reliefs = plan_reliefs(problem, state) | self._list_turnover_changes(problem)
        if not is_feed_stale:
            self._update_alerts(problem)
        state.next_solve_time = self._compute_next_solve_time(providers, timestamp)
        return problem

    def _compute_next_solve_time(self, providers: Mapping[str, Provider], timestamp: float) -> float:
        """Return the next tick if somebody is in overtime, or else the next shift boundary, acceptance or interval."""
        if any(providers[staff_id].end <= timestamp for staff_id in self._state.get_engaged_ids()):
            return timestamp
        times = [boundary for provider in providers.values() for boundary in (provider.start, provider.end)]
        times += [entry.relief.at for entry in self._state.get_pending_acceptances().values() if entry.relief]
        if self._state.timelines:
            is_distant = all(not 0 < provider.end - timestamp < _DISTANT_SECONDS for provider in providers.values())
            interval = _SOLVE_INTERVAL_SECONDS * (2 if is_distant else 1)
            times.append((timestamp // interval + 1) * interval)
        return min([self._site.get_day_end(timestamp), *(time for time in times if time > timestamp)])

    def _update_alerts(self, problem: StaffingProblem) -> None:
        self._alerts.update_call_in(find_shortage(problem), problem.timestamp)
        self._alerts.update_uncovered(self._state.uncovered_since, problem.timestamp)
        self._alerts.update_reliefs(self._state, problem.timestamp)

    def _build_schedules(self, rooms: CasesByRoom, timestamp: float) -> list[RoomSchedule]:
        schedules = []
        day_end = self._site.get_day_end(timestamp)
        for room, cases in sorted(rooms.items()):
            if room not in self._state.positions and not any(
                case.state == "running" or (case.state == "waiting" and case.due_time < day_end)
                for case in cases.values()
            ):
                continue
            schedule = self._build_schedule(room, timestamp)
            if schedule.running is None and not schedule.is_closed:
                schedule = self._restore_long_case(schedule, rooms, timestamp)
            if schedule.has_work:
                schedules.append(schedule)
        return schedules

    def _restore_long_case(self, schedule: RoomSchedule, rooms: CasesByRoom, timestamp: float) -> RoomSchedule:
        """Keep a provider for up to a day in a case that the room's forecast has dropped only for its length."""
        position = self._state.positions.get(schedule.room)
        cases = rooms[schedule.room]
        case = cases.get(position.case_id or "") if position else None
        if case is None or case.state != "running" or not case.quantiles or timestamp - case.effective_start > DAY:
            return schedule
        has_end_evidence = case.room_out_time or case.last_vitals_at or find_next_start(case, cases.values())
        return schedule if has_end_evidence else replace(schedule, running=case, first_start=case.effective_start)

    def _refresh_timeline(self, schedule: RoomSchedule, timestamp: float, shift_end_seconds: float) -> RoomTimeline:
        timeline = self._state.timelines.get(schedule.room)
        running = schedule.running
        if timeline and running and not timeline.is_running and shift_end_seconds > _DISTANT_SECONDS:
            timeline = replace(timeline, is_running=True, running_median_end=running.median_end_time)
        if timeline and timeline.case_ids == list_case_ids(schedule) and timeline.is_running == (running is not None):
            tolerance = shift_end_seconds * _DRIFT_FRACTION
            max_age = min(max(tolerance, _MIN_SAMPLE_AGE_SECONDS), _MAX_SAMPLE_AGE_SECONDS)
            drift = abs(running.median_end_time - timeline.running_median_end) if running else 0.0
            if timestamp - timeline.sampled_at < max_age and drift <= max(tolerance, _MIN_DRIFT_SECONDS):
                return timeline
        return sample_timeline(
            schedule,
            self._forecaster.predict_end_time(schedule, timestamp),
            self._forecaster.simulator.sample_first_free_times(schedule, timestamp),
            self._forecaster.site_parameters.get_median_turnover(schedule.room) * MINUTE,
            timestamp,
        )

    def _build_problem(
        self, providers: Mapping[str, Provider], schedules: list[RoomSchedule], timestamp: float
    ) -> StaffingProblem:
        days = SampledDays.from_timelines([self._state.timelines[schedule.room] for schedule in schedules], timestamp)
        return StaffingProblem(timestamp, providers, schedules, days, self._site.staffing.handoff_cost_minutes)

    def _list_turnover_changes(self, problem: StaffingProblem) -> dict[str, PlannedRelief]:
        """Return the changes that the last solves made in rooms that are still between cases."""
        state = self._state
        accepted_reliefs = {entry.action.room: entry.relief for entry in state.entries if entry.relief}
        changes = {}
        for index, schedule in enumerate(problem.schedules):
            position = state.positions.get(schedule.room)
            outgoing = problem.providers.get(state.last_providers.get(schedule.room, ""))
            if schedule.running or not (position and outgoing) or position.staff_id == outgoing.staff_id:
                continue
            accepted = accepted_reliefs.get(schedule.room)
            if accepted and accepted.incoming_id == position.staff_id and position.is_pinned:
                changes[schedule.room] = accepted
            elif position.source == "advice" and schedule.room not in state.get_pending_acceptances():
                start_minutes = float(np.median(problem.days.starts[index, 0]))
                changes[schedule.room] = PlannedRelief(
                    "between_cases",
                    outgoing.staff_id,
                    position.staff_id,
                    problem.timestamp + round(start_minutes) * MINUTE,
                    outgoing.end,
                )
        return changes

    def build_advice(self, rooms: CasesByRoom, timestamp: float) -> StaffAdvice:
        providers = self._select_providers(timestamp)
        schedules = [
            schedule for schedule in self._build_schedules(rooms, timestamp) if schedule.room in self._state.timelines
        ]
        problem = self._build_problem(providers, schedules, timestamp)
        return build_staff_advice(self._site_name, self._site, problem, self._state, self._forecaster.predict_end_time)

    def _evict_expired(self, timestamp: float) -> None:
        state = self._state
        oldest_day = (self._site.get_working_day(timestamp) - timedelta(days=2)).isoformat()
        if min(state.rosters, default=oldest_day) < oldest_day:
            state.rosters = {day: roster for day, roster in state.rosters.items() if day >= oldest_day}
            state.released_at = {key: time for key, time in state.released_at.items() if time > timestamp - DAY}
            state.vacated_at = {room: time for room, time in state.vacated_at.items() if time > timestamp - DAY}
            cutoff = timestamp - _LATE_STAY_RETENTION_SECONDS
            state.late_stays = {key: time for key, time in state.late_stays.items() if time > cutoff}
        cutoff = timestamp - _ENTRY_RETENTION_SECONDS
        state.entries = [entry for entry in state.entries if entry.entry_time > cutoff]
        state.seen_entry_times = [time for time in state.seen_entry_times if time > cutoff]


class ReplayRosterAdvisor(RosterAdvisor):
    """The advisor of a replay, which has no coordinator, and so calls in whoever its own alert names."""

    def _solve(self, rooms: CasesByRoom, timestamp: float, *, is_feed_stale: bool) -> StaffingProblem:
        problem = super()._solve(rooms, timestamp, is_feed_stale=is_feed_stale)
        shortage = find_shortage(problem)
        if shortage and shortage.probability >= self._site.staffing.call_in_at:
            action = StaffAction(
                site=self._site_name,
                as_of=to_utc_datetime(problem.timestamp),
                action="call_in",
                staff_id=shortage.provider.staff_id,
            )
            self._tracker.apply_action(action, problem.providers, problem.timestamp)
            self._state.next_solve_time = timestamp
        return problem


def _compute_digest(rooms: CasesByRoom, overrides: Mapping[str, RoomOverrides]) -> int:
    """Hash what triggers a solve: which cases are running or waiting in each room, and which rooms are closed."""
    parts = [
        f"{room} {case.case_id} {case.state} {case.service} {case.anaesthetist}"
        for room, cases in rooms.items()
        for case in cases.values()
        if case.state in ("running", "waiting")
    ]
    parts += [room for room, override in overrides.items() if override.closed.is_set]
    return zlib.crc32("\n".join(sorted(parts)).encode())
