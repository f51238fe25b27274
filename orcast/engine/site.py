"""The site engine: a state machine for one site's room forecasts and alerts."""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from orcast.common.time import DAY, HOUR, MINUTE
from orcast.config.sites import Site
from orcast.engine.advisor import AdvisorFactory, StaffAdvisor, StaffAdvisorFactory, StaffContext
from orcast.engine.alerts.feed_monitor import FeedMonitor
from orcast.engine.alerts.manager import AlertManager, build_room_subject
from orcast.engine.alerts.rules import AlertEvaluator
from orcast.engine.recovery.alerts import EVALUATION_INTERVAL_SECONDS, evaluate_recovery_alert, has_recovery_alert
from orcast.engine.recovery.forecast import forecast_recovery
from orcast.engine.rooms.case_index import RoomCaseIndex
from orcast.engine.rooms.case_status import CaseStatus, find_next_start, has_overlap
from orcast.engine.rooms.end_distribution import RoomEndForecast
from orcast.engine.rooms.end_forecast import RoomEndForecaster
from orcast.engine.rooms.lookahead import TickLookahead
from orcast.engine.rooms.messages import build_room_message
from orcast.engine.rooms.schedule import OverrideFlag, RoomOverrides, RoomSchedule, build_room_schedule
from orcast.engine.site_state import (
    SiteEngineState,
    is_case_expired,
    is_newer_status,
    load_site_state,
    serialize_site_state,
)
from orcast.models.rooms.room_model import RoomModel
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.recovery import RecoveryForecast
from orcast.schemas.rooms import MOVE_ACTIONS, Alert, CaseIssue, Room, RoomAction
from orcast.schemas.staff import Assignment, StaffAdvice, StaffInput

_STOP_BEFORE_START_ALERT_SECONDS = 12 * HOUR
# How long `clock_ahead` stays open after the record's time, so that a wrong clock raises one alert.
_FUTURE_RECORD_ALERT_SECONDS = 30 * MINUTE
# A room with more cases is evaluated only at ticks, so that a burst of bookings costs one evaluation.
_MAX_IMMEDIATE_CASE_COUNT = 50
_OVERRIDE_RETENTION_SECONDS = 2 * DAY
_NO_OVERRIDES = RoomOverrides()
_NO_LOOKAHEAD = TickLookahead([], MINUTE, until=-math.inf)


@dataclass(slots=True)
class SiteOutputs:
    """The room messages, the raised and cleared alerts, and the recovery forecasts from one advance of the clock."""

    rooms: list[Room] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    staff_advice: list[StaffAdvice] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)  # those that have ended
    recovery: list[RecoveryForecast] = field(default_factory=list)


class _PendingMessage(NamedTuple):
    due_time: float
    message: CaseStatus | RoomAction | StaffInput


@dataclass(slots=True)
class _Subjects:
    """The rooms and cases to evaluate."""

    rooms: set[str] = field(default_factory=set)
    case_ids: set[str] = field(default_factory=set)
    has_staff_input: bool = False


class SiteEngine:
    """Turns one site's case updates and coordinators' actions into room forecasts and alerts.

    Call `accept_message` in any order, and `advance_to` to move time. The outputs depend on the messages' event times
    and not on their arrival order, so replay and the worker agree. All times are seconds since the epoch.

    Args:
        name: The site's name.
        site: The site's settings.
        room_model: The fitted turnover, delay and end-time parameters.
        advisor_factory: Creates the advisor that maintains `move_case` alerts.
        staff_advisor_factory: Creates the advisor of a roster. Without it, rosters are ignored.
        every_minutes: The interval between ticks.
        emit_rooms: Whether to emit `Room` messages. Computing only alerts is much faster.
        emit_alerts: Whether to evaluate the alerts about rooms and cases, which room messages do not depend on.
        emit_recovery: Whether to emit a recovery-room forecast at each tick at which a room or a case is active.
        snapshot: A result of `create_snapshot` to resume from.
        on_room: Called before each room is evaluated, so that a caller's thread can pause for more urgent work.

    Attributes:
        emit_staff_advice: Whether `StaffAdvice` messages are emitted along with `Room` messages.
        is_staff_only: Whether to evaluate only the roster, with no room messages and no other alerts.

    Raises:
        OrcastError: If `snapshot` is corrupt or from a newer release.
    """

    def __init__(
        self,
        name: str,
        site: Site,
        room_model: RoomModel,
        *,
        advisor_factory: AdvisorFactory,
        staff_advisor_factory: StaffAdvisorFactory | None = None,
        every_minutes: int = 1,
        emit_rooms: bool = True,
        emit_alerts: bool = True,
        emit_recovery: bool = False,
        snapshot: bytes | None = None,
        on_room: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_room = on_room
        self._name = name
        self._site = site
        self._tick_seconds = every_minutes * MINUTE
        self.emit_rooms = emit_rooms
        self._emit_alerts = emit_alerts
        self._emit_recovery = emit_recovery
        self._site_parameters = room_model.get_site_parameters(name)
        self._end_forecaster = RoomEndForecaster(name, site, room_model)
        self._state = SiteEngineState() if snapshot is None else load_site_state(name, snapshot)
        self._alert_manager = AlertManager(name, self._state.alerts)
        self._alert_evaluator = AlertEvaluator(site, self._alert_manager, self._tick_seconds)
        self._feed_monitor = FeedMonitor(site, self._alert_manager, self._state.feed)
        self._alert_evaluator.is_feed_stale = self._feed_monitor.is_stale
        self._advisor = advisor_factory(
            site, self._end_forecaster, self._alert_manager, self._state.cooldowns, self._tick_seconds
        )
        self._case_index = RoomCaseIndex(self._state.cases.values())
        self._cases_by_room = self._case_index.by_room
        self._lookahead = _NO_LOOKAHEAD
        self.emit_staff_advice = True
        self.is_staff_only = False
        self._staff_advisor_factory = staff_advisor_factory
        self._staff_advisor = self._create_staff_advisor() if self._state.staff else None

    def _create_staff_advisor(self) -> StaffAdvisor | None:
        context = StaffContext(
            self._name, self._site, self._end_forecaster, self._build_schedule, self._alert_manager, self._tick_seconds
        )
        return self._staff_advisor_factory(context, self._state.staff) if self._staff_advisor_factory else None

    def build_staff_advice(self) -> StaffAdvice | None:
        """Return the current advice without changing the state, or None if the site has had no roster."""
        advisor = self._staff_advisor
        return advisor.build_advice(self._cases_by_room, self._state.now or 0.0) if advisor else None

    def list_open_assignments(self, end: float) -> list[Assignment]:
        """Return the current assignments as if they ended at `end`."""
        return self._staff_advisor.list_open_assignments(end) if self._staff_advisor else []

    @property
    def now(self) -> float | None:
        return self._state.now

    @property
    def is_feed_stale(self) -> bool:
        return self._feed_monitor.is_stale

    @property
    def open_alerts(self) -> list[Alert]:
        return self._alert_manager.get_all_open_alerts()

    @property
    def cases(self) -> Collection[CaseStatus]:
        return self._state.cases.values()

    @property
    def published_rooms(self) -> set[str]:
        """The rooms that still need a final message."""
        return set(self._state.published_rooms)

    def request_room_messages(self, rooms: Iterable[str]) -> None:
        """Make the next tick emit a message for each of `rooms`, even if it has no work."""
        for room in rooms:
            self._state.published_rooms.add(room)
            self._state.active_rooms.add(room)

    def create_snapshot(self) -> bytes:
        """Return the complete state as JSON."""
        if self._staff_advisor:
            self._state.staff = self._staff_advisor.create_snapshot()
        return serialize_site_state(self._state)

    def build_current_rooms(self) -> list[Room]:
        """Return a message for each room that has work, without changing the state. It is for occasional sampling."""
        now = self._state.now or 0.0
        return [self._build_room_message(schedule, end, now) for schedule, end in self._forecast_active_rooms(now)]

    def build_recovery_forecast(self, timestamp: float) -> RecoveryForecast:
        """Forecast the recovery room at the current time, `timestamp`, without changing the state."""
        rooms = self._forecast_active_rooms(timestamp)
        return forecast_recovery(self._name, self._site, self._site_parameters, rooms, self.cases, timestamp)

    def accept_message(self, message: CaseUpdate | CaseStatus | RoomAction | StaffInput) -> None:
        """Buffer `message` until the clock reaches its time. A late message takes effect at the next tick."""
        if isinstance(message, CaseStatus):
            self._state.pending_updates.append(message)
        elif isinstance(message, CaseUpdate):
            self._state.pending_updates.append(CaseStatus.from_update(message, self._site))
        elif isinstance(message, StaffInput):
            self._state.pending_staff_inputs.append(message)
        elif message.action in MOVE_ACTIONS or (message.alert_id is None and message.case_id is None):
            self._state.pending_actions.append(message)

    def skip_to(self, timestamp: float) -> None:
        """Move the clock to `timestamp` with no outputs. The next tick reports what changed in between."""
        if self._state.now is None or timestamp > self._state.now:
            self._state.now = timestamp
        self._state.has_skipped = True

    def advance_to(self, until: float, max_room_messages: float = math.inf) -> SiteOutputs:
        """Move the clock to `until`.

        Args:
            until: The target time.
            max_room_messages: Stop early once this many room messages are built. `now` is then the time reached.

        Returns:
            The outputs in (`now`, `until`]: every active room at each tick, and a room whose schedule changes between
            ticks.
        """
        state = self._state
        outputs = SiteOutputs()
        if state.now is not None and until <= state.now:
            return outputs
        queue = self._build_queue()
        now = state.now
        if now is None:
            # A new engine's clock starts just before its first message.
            now = min(until, _peek_due_time(queue) - 1)
        if _peek_due_time(queue) <= now:
            queue = self._defer_late_messages(queue, now)
        self._lookahead = TickLookahead(state.pending_updates, self._tick_seconds, until)
        while (timestamp := self._get_next_step_time(now, _peek_due_time(queue))) <= until:
            immediate = _Subjects()
            while _peek_due_time(queue) <= timestamp:
                self._apply_message(queue.pop().message, timestamp, immediate)
            self._evaluate_subjects(immediate, timestamp, outputs)
            if immediate.has_staff_input or timestamp % self._tick_seconds == 0:
                self._evaluate_staff(timestamp, outputs)
            now = timestamp
            if len(outputs.rooms) >= max_room_messages:
                until = timestamp
        state.now = until
        self._lookahead = _NO_LOOKAHEAD
        self._end_forecaster.clear_cache()
        state.pending_updates = [message for _, message in queue if isinstance(message, CaseStatus)]
        state.pending_actions = [message for _, message in queue if isinstance(message, RoomAction)]
        state.pending_staff_inputs = [message for _, message in queue if isinstance(message, StaffInput)]
        outputs.alerts = self._alert_manager.drain_outbox()
        if self._staff_advisor:
            outputs.assignments = self._staff_advisor.drain_assignments()
        return outputs

    def _build_queue(self) -> list[_PendingMessage]:
        """Return the buffered messages by descending event time, so that `pop` gives the earliest."""
        queue = [_PendingMessage(case.as_of, case) for case in self._state.pending_updates]
        queue += [_PendingMessage(action.as_of.timestamp(), action) for action in self._state.pending_actions]
        queue += [_PendingMessage(entry.as_of.timestamp(), entry) for entry in self._state.pending_staff_inputs]
        queue.sort(key=attrgetter("due_time"), reverse=True)
        return queue

    def _defer_late_messages(self, queue: list[_PendingMessage], now: float) -> list[_PendingMessage]:
        """Move late and duplicate messages to the next tick, so that they delay no on-time message."""
        next_tick = self._get_next_tick(now)
        deferred = [pending if pending.due_time > now else pending._replace(due_time=next_tick) for pending in queue]
        return sorted(deferred, key=attrgetter("due_time"), reverse=True)

    def _get_next_step_time(self, now: float, next_message_time: float) -> float:
        """Return the time of the next message or tick, skipping ticks at which nothing can change."""
        state = self._state
        is_active = state.active_rooms or state.active_case_ids or state.future_record_notices
        has_active_staff = self._staff_advisor is not None and self._staff_advisor.is_active
        if is_active or has_active_staff or has_recovery_alert(self._alert_manager):
            return min(self._get_next_tick(now), next_message_time)
        if state.cases:
            cleanup_tick = self._get_next_tick(max(now, state.next_cleanup_time - 1))
            return min(cleanup_tick, next_message_time)
        return next_message_time

    def _get_next_tick(self, timestamp: float) -> float:
        return (timestamp // self._tick_seconds + 1) * self._tick_seconds

    def _apply_message(
        self, message: CaseStatus | RoomAction | StaffInput, timestamp: float, immediate: _Subjects
    ) -> None:
        """Apply `message`, and add to `immediate` the subjects that must be evaluated before the next tick."""
        if isinstance(message, CaseStatus):
            if message.future_record_time is None:
                self._apply_update(message, timestamp, immediate)
            else:
                self._state.future_record_notices[message.case_id] = message
        elif isinstance(message, StaffInput):
            self._staff_advisor = self._staff_advisor or self._create_staff_advisor()
            if self._staff_advisor:
                self._staff_advisor.apply_input(message, timestamp)
                immediate.has_staff_input = True
        elif message.action in MOVE_ACTIONS:
            self._advisor.apply_decision(message, timestamp)
        else:
            self._apply_action(message, immediate)

    def _apply_action(self, action: RoomAction, immediate: _Subjects) -> None:
        room = action.room or ""
        if self._state.overrides.setdefault(room, RoomOverrides()).apply_action(action):
            self.request_room_messages([room])
            immediate.rooms.add(room)

    def _apply_update(self, case: CaseStatus, timestamp: float, immediate: _Subjects) -> None:
        state = self._state
        previous = state.cases.get(case.case_id)
        if previous and not is_newer_status(case, previous):
            return
        self._feed_monitor.observe_case(case)
        if previous is None and is_case_expired(case, timestamp):
            return
        affected_rooms = {case.room} if case.room else set()
        if previous and previous.room:
            affected_rooms.add(previous.room)
        state.cases[case.case_id] = case
        self._case_index.put_case(case, previous)
        state.active_rooms |= affected_rooms
        state.active_case_ids.add(case.case_id)
        if case.state != "running":
            immediate.rooms |= {
                room for room in affected_rooms if len(self._cases_by_room.get(room, ())) <= _MAX_IMMEDIATE_CASE_COUNT
            }
            immediate.case_ids.add(case.case_id)

    def _evaluate_subjects(self, immediate: _Subjects, timestamp: float, outputs: SiteOutputs) -> None:
        """Evaluate every active subject if `timestamp` is a tick, and only those in `immediate` otherwise."""
        state = self._state
        is_tick = timestamp % self._tick_seconds == 0
        if is_tick and timestamp >= state.next_cleanup_time:
            self._evict_expired(timestamp)
        if self.is_staff_only:
            state.active_rooms.clear()
            state.active_case_ids.clear()
            state.future_record_notices.clear()
            return
        if is_tick:
            self._feed_monitor.evaluate_feed(state.cases.values(), self._cases_by_room, timestamp)
            self._alert_evaluator.is_feed_stale = self._feed_monitor.is_stale
            self._evaluate_future_record_notices(timestamp)
        subjects = _Subjects(state.active_rooms, state.active_case_ids) if is_tick else immediate
        for room in sorted(self._select_rooms_to_evaluate(subjects.rooms, timestamp)):
            self._on_room()
            self._evaluate_room(room, timestamp, outputs, is_tick=is_tick)
        if not self._emit_alerts:
            state.active_case_ids.clear()
        for case_id in sorted(subjects.case_ids & state.active_case_ids):
            self._evaluate_case(state.cases[case_id], timestamp, is_tick=is_tick)
        if self._emit_alerts and (is_tick or state.cooldowns.is_search_requested):
            self._advisor.update_advice(
                state.cases,
                self._cases_by_room,
                state.overrides,
                timestamp,
                is_feed_stale=self._alert_evaluator.is_feed_stale,
            )
        if is_tick:
            self._evaluate_recovery(timestamp, outputs)
            state.has_skipped = False

    def _select_rooms_to_evaluate(self, rooms: set[str], timestamp: float) -> Iterable[str]:
        """Far from a shift end few alerts can change, and an hourly evaluation suffices to deactivate a room."""
        state = self._state
        is_first_tick_of_hour = timestamp % HOUR < self._tick_seconds
        if (
            self.emit_rooms
            or is_first_tick_of_hour
            or state.has_skipped
            or self._alert_evaluator.has_upcoming_shift_end(timestamp)
        ):
            return rooms
        return [
            room for room in rooms if room in state.overrides or build_room_subject(room) in state.alerts.open_alerts
        ]

    def _evaluate_recovery(self, timestamp: float, outputs: SiteOutputs) -> None:
        site = self._site
        is_alert_due = self._emit_alerts and timestamp % EVALUATION_INTERVAL_SECONDS < self._tick_seconds
        is_monitored = site.alerts.recovery_full.enabled and site.recovery.bays and self._site_parameters.recovery
        is_output_due = self._emit_recovery and (self._state.active_rooms or self._state.active_case_ids)
        forecast = None
        if is_output_due or (is_alert_due and is_monitored):
            forecast = self.build_recovery_forecast(timestamp)
            if is_output_due:
                outputs.recovery.append(forecast)
        if is_alert_due and not self._alert_evaluator.is_feed_stale:
            evaluate_recovery_alert(forecast if is_monitored else None, site, self._alert_manager, timestamp)

    def _forecast_active_rooms(self, timestamp: float) -> list[tuple[RoomSchedule, RoomEndForecast]]:
        schedules = (self._build_schedule(room, timestamp) for room in sorted(self._state.active_rooms))
        needed_until = math.inf if self._emit_recovery else timestamp
        return [
            (schedule, self._predict_end_time(schedule, timestamp, needed_until))
            for schedule in schedules
            if schedule.has_work
        ]

    def _evaluate_staff(self, timestamp: float, outputs: SiteOutputs) -> None:
        if advisor := self._staff_advisor:
            has_changed = advisor.update_advice(
                self._cases_by_room, self._state.overrides, timestamp, is_feed_stale=self.is_feed_stale
            )
            if has_changed and self.emit_rooms and self.emit_staff_advice:
                outputs.staff_advice.append(advisor.build_advice(self._cases_by_room, timestamp))

    def _evaluate_future_record_notices(self, timestamp: float) -> None:
        for case_id, notice in sorted(self._state.future_record_notices.items()):
            has_ended = timestamp > (notice.future_record_time or 0.0) + _FUTURE_RECORD_ALERT_SECONDS
            self._alert_evaluator.evaluate_future_record_notice(notice, timestamp, has_ended=has_ended)
            if has_ended:
                del self._state.future_record_notices[case_id]

    def _evaluate_room(self, room: str, timestamp: float, outputs: SiteOutputs, *, is_tick: bool) -> None:
        state = self._state
        subject = build_room_subject(room)
        monitored_shift_ends = self._get_monitored_shift_ends(room, timestamp, is_tick=is_tick)
        past_alert_cutoff = self._get_past_alert_cutoff(room, timestamp, is_tick=is_tick)
        needs_forecast = self.emit_rooms or past_alert_cutoff is not None
        is_first_tick_of_hour = timestamp % HOUR < self._tick_seconds
        if not (needs_forecast or monitored_shift_ends or subject in state.alerts.open_alerts or is_first_tick_of_hour):
            return
        schedule = self._build_schedule(room, timestamp)
        end_forecast = None
        if schedule.has_work and (
            needs_forecast
            or self._alert_evaluator.has_relieved_alert(schedule, timestamp)
            or not all(
                self._alert_evaluator.is_alert_determined(schedule, shift_end) for shift_end in monitored_shift_ends
            )
        ):
            needed_until = (
                math.inf if self.emit_rooms or self._emit_recovery else max(monitored_shift_ends, default=timestamp)
            )
            end_forecast = self._predict_end_time(schedule, timestamp, needed_until)
        self._alert_evaluator.evaluate_room(schedule, end_forecast, monitored_shift_ends, timestamp)
        if end_forecast and past_alert_cutoff is not None:
            self._alert_evaluator.evaluate_past_shift_ends(schedule, end_forecast, past_alert_cutoff, timestamp)
        has_content = schedule.has_work or bool(schedule.displaced_cases)
        if self.emit_rooms and (has_content or room in state.published_rooms):
            outputs.rooms.append(self._build_room_message(schedule, end_forecast, timestamp))
        if has_content:
            state.published_rooms.add(room)
        else:
            state.published_rooms.discard(room)
            if is_tick:
                state.active_rooms.discard(room)

    def _predict_end_time(self, schedule: RoomSchedule, timestamp: float, needed_until: float) -> RoomEndForecast:
        """Return the forecast at `timestamp`. Those of the next ticks before `needed_until` are computed with it."""
        next_ticks = self._lookahead.iter_next_ticks(
            schedule.running, timestamp, needed_until, len(self._state.active_rooms)
        )
        return self._end_forecaster.predict_end_time(schedule, timestamp, next_ticks)

    def _get_monitored_shift_ends(self, room: str, timestamp: float, *, is_tick: bool) -> list[float]:
        """Return the shift ends to evaluate. Between ticks, that is only one whose relief was just revoked."""
        if not self._emit_alerts:
            return []
        shift_ends = self._alert_evaluator.get_monitored_shift_ends(build_room_subject(room), room, timestamp)
        if is_tick:
            return shift_ends
        relieved = self._state.overrides.get(room, _NO_OVERRIDES).relieved
        return [end for end in shift_ends if relieved.get(end) == OverrideFlag(timestamp, is_set=False)]

    def _get_past_alert_cutoff(self, room: str, timestamp: float, *, is_tick: bool) -> float | None:
        """Return the time up to which past shift ends of `room` may lack alerts, or None."""
        if is_tick and self._state.has_skipped and not self._alert_evaluator.is_feed_stale:
            return timestamp
        overrides = self._state.overrides.get(room)
        return overrides.find_last_revoked_relief(timestamp) if overrides else None

    def _build_schedule(self, room: str, timestamp: float) -> RoomSchedule:
        linked_rooms = self._case_index.get_linked_rooms(room)
        if len(linked_rooms) == 1:
            return self._build_unlinked_schedule(room, timestamp)
        schedules = (self._build_unlinked_schedule(name, timestamp) for name in linked_rooms)
        return self._end_forecaster.link_schedules(schedules, timestamp)[room]

    def _build_unlinked_schedule(self, room: str, timestamp: float) -> RoomSchedule:
        cases = self._cases_by_room.get(room, {}).values()
        schedule = build_room_schedule(
            room, cases, self._state.overrides.get(room, _NO_OVERRIDES), timestamp, self._site
        )
        return self._end_forecaster.apply_add_on_expectation(schedule, timestamp)

    def _build_room_message(
        self, schedule: RoomSchedule, end_forecast: RoomEndForecast | None, timestamp: float
    ) -> Room:
        return build_room_message(
            self._name,
            self._site,
            schedule,
            end_forecast,
            self._site_parameters.get_median_turnover(schedule.room),
            timestamp,
        )

    def _evaluate_case(self, case: CaseStatus, timestamp: float, *, is_tick: bool) -> None:
        issue: CaseIssue | None = None
        has_ended = True
        if case.state == "running":
            settings = self._site.alerts.stale_case
            room_cases = self._cases_by_room.get(case.room or "", {}).values()
            next_start = find_next_start(case, room_cases)
            issue = case.detect_issue(timestamp, next_start, settings)
            has_ended = issue == "no_stop" or case.is_superseded(next_start, settings) or not case.quantiles
            issue = (
                issue or case.start_issue or ("overlap" if not has_ended and has_overlap(case, room_cases) else None)
            )
        elif case.has_stop_before_start and timestamp < case.as_of + _STOP_BEFORE_START_ALERT_SECONDS:
            issue = "stop_before_start"
        elif is_tick:
            self._state.active_case_ids.discard(case.case_id)
        self._alert_evaluator.evaluate_case(case, issue, timestamp, has_ended=has_ended, is_tick=is_tick)

    def _evict_expired(self, timestamp: float) -> None:
        """At the start of a working day, evict expired state and activate the rooms that have waiting cases."""
        state = self._state
        state.next_cleanup_time = self._site.get_day_end(timestamp)
        for case_id in sorted(case_id for case_id, case in state.cases.items() if is_case_expired(case, timestamp)):
            case = state.cases.pop(case_id)
            self._case_index.remove_case(case)
            self._alert_evaluator.clear_case_alerts(case_id, timestamp)
            state.active_case_ids.discard(case_id)
        state.active_rooms |= {case.room for case in state.cases.values() if case.room and case.state == "waiting"}
        state.overrides = {
            room: overrides
            for room, overrides in state.overrides.items()
            if overrides.evict_before(timestamp - _OVERRIDE_RETENTION_SECONDS)
        }
        state.alerts.evict_expired(timestamp)


def _peek_due_time(queue: list[_PendingMessage]) -> float:
    return queue[-1].due_time if queue else math.inf
