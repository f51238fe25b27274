"""A counterfactual simulation of a day on which all advice is followed and each case takes its actual duration.

Turnovers and first-case delays take the site's median, patients are ready when called, and no case is added or
cancelled.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal, NamedTuple

import numpy as np

from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.engine.site import SiteEngine
from orcast.evaluation.backtest import TICK_INTERVAL_MINUTES, BacktestDataset
from orcast.models.model import Model
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.sampling import compute_median
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.optimization.moves import Move, apply_move
from orcast.optimization.problem import SchedulingProblem, SiteSchedule
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.optimization.search import find_best_moves
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS, CaseUpdate
from orcast.schemas.records import CaseRecord

# The optimiser's source of case durations: the model's forecasts, the booking, or the actual outcome.
DurationSource = Literal["model", "booked", "hindsight"]

# The remaining time assumed for a case that has exceeded its estimated duration.
_OVERDUE_REMAINING_MINUTES = 5.0
_TICK_SECONDS = TICK_INTERVAL_MINUTES * MINUTE


@dataclass(frozen=True, slots=True)
class ObservedCase:
    """A past case with its actual duration and the model's forecasts.

    Attributes:
        booking: The booking from which the plan is made.
        actual_minutes: The actual duration.
        preop_quantiles: The preoperative duration quantiles, in minutes.
        forecast_elapsed_seconds: The elapsed time at each intraoperative forecast.
        remaining_quantiles: The remaining minutes, with one row for each forecast.
    """

    booking: CaseRecord
    actual_minutes: float
    preop_quantiles: list[float]
    forecast_elapsed_seconds: list[float]
    remaining_quantiles: FloatArray

    def get_duration_quantiles(self, duration_source: DurationSource) -> list[float]:
        """Return the quantiles of total duration, in minutes, according to `duration_source`."""
        if duration_source == "model":
            return self.preop_quantiles
        booked_minutes = self.booking.scheduled_minutes or self.preop_quantiles[MEDIAN_INDEX]
        return _build_constant_quantiles(booked_minutes if duration_source == "booked" else self.actual_minutes)

    def get_remaining_quantiles(self, duration_source: DurationSource, elapsed_seconds: float) -> list[float]:
        """Return the quantiles of remaining minutes at `elapsed_seconds`, from the latest forecast made by then."""
        forecast_index = bisect_right(self.forecast_elapsed_seconds, elapsed_seconds) - 1
        if duration_source == "model" and forecast_index >= 0:
            minutes_since_forecast = (elapsed_seconds - self.forecast_elapsed_seconds[forecast_index]) / MINUTE
            remaining_quantiles: list[float] = np.maximum(
                self.remaining_quantiles[forecast_index] - minutes_since_forecast, 0
            ).tolist()
            return remaining_quantiles
        return [
            max(minutes - elapsed_seconds / MINUTE, _OVERDUE_REMAINING_MINUTES)
            for minutes in self.get_duration_quantiles(duration_source)
        ]


def build_observed_cases(cases: Sequence[PastCase], bookings: Sequence[CaseRecord], model: Model) -> list[ObservedCase]:
    """Forecast each of `cases` with `model`, using the corresponding one of `bookings` before surgery."""
    estimates = model.predict_durations(bookings).tolist()
    dataset = BacktestDataset.from_cases(cases, model.span, {}, include_progress_rows=False)
    quantiles = dataset.predict_quantiles(model)
    case_boundaries = dataset.case_indices.searchsorted(np.arange(len(cases) + 1))
    observed_cases = []
    for index, (case, booking) in enumerate(zip(cases, bookings, strict=True)):
        rows = slice(case_boundaries[index], case_boundaries[index + 1])
        elapsed = (dataset.timestamps[rows] - case.start).tolist()
        observed_cases.append(ObservedCase(booking, case.minutes, estimates[index], elapsed, quantiles[rows]))
    return observed_cases


class PatientReadiness(NamedTuple):
    """Whether a patient's room was ready before the ready time that the plan gave the patient."""

    has_room_waited: bool
    is_first_case: bool


class PolicyOutcome(NamedTuple):
    """One day's overtime and move counts. `readiness` is measured after the day-ahead moves only."""

    planned_overtime_minutes: float
    live_overtime_minutes: float
    planned_move_count: int
    live_move_count: int
    readiness: list[PatientReadiness]


class PolicySimulation:
    """Simulates one site's day under reassignment advice.

    Args:
        site_name: The site's name.
        site: The site's settings.
        room_model: The room model that the optimiser uses.
        cases: The day's cases. Each booking must have a room and a scheduled start.
        actual_parameters: The distributions whose medians the simulated day follows. The default is the site's.
    """

    def __init__(
        self,
        site_name: str,
        site: Site,
        room_model: RoomModel,
        cases: Sequence[ObservedCase],
        actual_parameters: SiteParameters | None = None,
    ) -> None:
        self.cases = {case.booking.case_id: case for case in cases}
        self._site_name = site_name
        self._site = site
        self._room_model = room_model
        self._actual_parameters = actual_parameters
        first_scheduled_start = min(
            case.booking.scheduled_start.timestamp() for case in cases if case.booking.scheduled_start
        )
        self._day_start = site.to_timestamp(site.get_working_day(first_scheduled_start), site.day_starts)
        site_parameters = room_model.get_site_parameters(site_name)
        deterministic_parameters = _build_deterministic_parameters(actual_parameters or site_parameters).model_copy(
            update={"room_profiles": site_parameters.room_profiles, "day_start": site_parameters.day_start}
        )
        self._actual_day = self._build_booked_day("hindsight", RoomModel(sites={site_name: deterministic_parameters}))

    def allow_any_room(self) -> "PolicySimulation":
        """Return the simulation of the same day with `match_services` off."""
        advice = self._site.advice.model_copy(update={"match_services": False})
        site = self._site.model_copy(update={"advice": advice})
        return PolicySimulation(
            self._site_name, site, self._room_model, list(self.cases.values()), self._actual_parameters
        )

    @property
    def baseline_overtime_minutes(self) -> float:
        """The day's overtime without advice."""
        return _compute_total_overtime(self._actual_day)

    def simulate_policy(self, duration_source: DurationSource, *, include_live_moves: bool = True) -> PolicyOutcome:
        """Apply up to `max_moves` day-ahead moves, and then up to as many intraday moves.

        Args:
            duration_source: Where the optimiser takes case durations from.
            include_live_moves: Whether to simulate the intraday moves.

        Returns:
            The overtime after each phase.
        """
        advice = self._site.advice
        planned_day = (
            self._actual_day
            if duration_source == "hindsight"
            else self._build_booked_day(duration_source, self._room_model)
        )
        actual_day = self._actual_day
        steps = find_best_moves(planned_day, advice.max_moves, advice.least_saving_minutes)
        for step in steps:
            planned_day = step.after
            actual_day = apply_move(actual_day, step.move, self._day_start)
        readiness = [
            PatientReadiness(
                has_room_waited=_get_start_time(actual_day, case_id) < planned_day.compute_ready_time(case_id),
                is_first_case=index == 0,
            )
            for case_id, (_, index) in actual_day.case_positions.items()
        ]
        final_day, live_move_count = (
            self._simulate_live_advice(duration_source, planned_day, actual_day)
            if include_live_moves
            else (actual_day, 0)
        )
        return PolicyOutcome(
            _compute_total_overtime(actual_day),
            _compute_total_overtime(final_day),
            len(steps),
            live_move_count,
            readiness,
        )

    def _build_booked_day(self, duration_source: DurationSource, room_model: RoomModel) -> SiteSchedule:
        # A schedule's breaks depend on expected durations. The model's are used, so all sources get the same breaks.
        updates = [self._build_waiting_update(case, case.preop_quantiles) for case in self.cases.values()]
        day = SchedulingProblem(self._site_name, self._site, room_model, self._day_start, updates).build_site_schedule()
        rooms = []
        for room in day.rooms.values():
            queue = []
            for case in room.queue:
                quantiles = tuple(self.cases[case.case_id].get_duration_quantiles(duration_source))
                queue.append(replace(case, quantiles=quantiles, status=replace(case.status, quantiles=quantiles)))
            rooms.append(replace(room, queue=tuple(queue)))
        return day.replace_rooms(*rooms)

    def _build_waiting_update(self, case: ObservedCase, quantiles: list[float]) -> CaseUpdate:
        booking = case.booking
        return CaseUpdate(
            case_id=booking.case_id,
            site=self._site_name,
            room=booking.room,
            state="waiting",
            as_of=to_utc_datetime(self._day_start),
            procedure=booking.procedure,
            service=booking.service,
            surgeon=booking.surgeon,
            pinned=booking.pinned,
            scheduled_start=booking.scheduled_start,
            scheduled_minutes=booking.scheduled_minutes,
            quantiles=quantiles,
        )

    def _simulate_live_advice(
        self, duration_source: DurationSource, planned_day: SiteSchedule, actual_day: SiteSchedule
    ) -> tuple[SiteSchedule, int]:
        """Run the site engine through the day, applying each move immediately. Return the day and the move count."""
        engine = SiteEngine(
            self._site_name,
            _enable_only_move_alerts(self._site),
            self._room_model,
            advisor_factory=ReassignmentAdvisor,
            every_minutes=TICK_INTERVAL_MINUTES,
            emit_rooms=False,
        )
        updates = {}
        for case_id, (room, _) in planned_day.case_positions.items():
            case = self.cases[case_id]
            rebooked_fields = {
                "room": room.name,
                "scheduled_start": to_utc_datetime(
                    round(compute_median(planned_day.simulate_case(case_id).start_times))
                ),
            }
            updates[case_id] = self._build_waiting_update(
                case, case.get_duration_quantiles(duration_source)
            ).model_copy(update=rebooked_fields)
            engine.accept_message(updates[case_id])

        move_count = 0
        first_tick = (
            min(_get_start_time(actual_day, case_id) for case_id in actual_day.case_positions)
            // _TICK_SECONDS
            * _TICK_SECONDS
        )
        for timestamp in count(first_tick, _TICK_SECONDS):
            for update in self._iter_case_updates(duration_source, actual_day, updates, timestamp):
                updates[update.case_id] = update
                engine.accept_message(update)
            for alert in engine.advance_to(timestamp).alerts:
                is_advice = alert.type == "move_case" and alert.state == "raised"
                if is_advice and alert.case_id and alert.to_room and move_count < self._site.advice.max_moves:
                    actual_day = apply_move(actual_day, Move(alert.case_id, alert.to_room), timestamp)
                    moved_fields = {
                        "room": alert.to_room,
                        "as_of": to_utc_datetime(timestamp + 1),
                        "moved_at": to_utc_datetime(timestamp),
                        "has_original_start": True,
                    }
                    updates[alert.case_id] = updates[alert.case_id].model_copy(update=moved_fields)
                    engine.accept_message(updates[alert.case_id])
                    move_count += 1
            if move_count == self._site.advice.max_moves or all(
                case_update.state != "waiting" for case_update in updates.values()
            ):
                break
        return actual_day, move_count

    def _iter_case_updates(
        self,
        duration_source: DurationSource,
        actual_day: SiteSchedule,
        updates: dict[str, CaseUpdate],
        timestamp: float,
    ) -> Iterator[CaseUpdate]:
        for case_id, update in updates.items():
            start = _get_start_time(actual_day, case_id)
            if update.state == "finished" or start > timestamp:
                continue
            case = self.cases[case_id]
            stop = start + case.actual_minutes * MINUTE
            if stop <= timestamp:
                changed_fields = {"state": "finished", "ended_at": to_utc_datetime(stop), "quantiles": []}
            else:
                changed_fields = {
                    "state": "running",
                    "quantiles": case.get_remaining_quantiles(duration_source, timestamp - start),
                }
            yield update.model_copy(
                update={**changed_fields, "as_of": to_utc_datetime(timestamp), "started_at": to_utc_datetime(start)}
            )


def _get_start_time(actual_day: SiteSchedule, case_id: str) -> float:
    """Return the start of `case_id`. The day is deterministic, so all samples are equal."""
    return float(actual_day.simulate_case(case_id).start_times[0])


def _compute_total_overtime(actual_day: SiteSchedule) -> float:
    return actual_day.compute_queue_overtime(actual_day.rooms)


def _build_constant_quantiles(minutes: float) -> list[float]:
    return [minutes] * len(QUANTILE_LEVELS)


def _build_deterministic_parameters(site_parameters: SiteParameters) -> SiteParameters:
    return SiteParameters(
        turnover=tuple(_build_constant_quantiles(site_parameters.turnover[MEDIAN_INDEX])),
        first_delay=tuple(_build_constant_quantiles(site_parameters.first_delay[MEDIAN_INDEX])),
        cancellation_rates=(0.0,) * len(site_parameters.cancellation_rates),
        room_turnover_offsets=site_parameters.room_turnover_offsets,
    )


def _enable_only_move_alerts(site: Site) -> Site:
    """Disable the other alert rules, which would only slow the simulation."""
    rules = {name: rule.model_copy(update={"enabled": name == "move_case"}) for name, rule in site.alerts}
    return site.model_copy(update={"alerts": site.alerts.model_copy(update=rules)})
