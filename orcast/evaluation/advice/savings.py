"""Estimates the overtime that reassignment advice would have saved on a hospital's past days."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from orcast.charts.history import PastCase
from orcast.common.time import to_utc_datetime
from orcast.config.sites import Site
from orcast.evaluation import scores
from orcast.evaluation.advice.simulation import DurationSource, PolicyOutcome, PolicySimulation, build_observed_cases
from orcast.evaluation.scores import ReportModel, SerializedInterval
from orcast.models.model import Model
from orcast.schemas.records import CaseRecord


class OvertimeResult(ReportModel):
    """The mean daily result of a policy.

    Attributes:
        minutes: Overtime per day.
        share: Its ratio to the overtime without advice, as the fields of a `ConfidenceInterval`.
        moves: Reassignments per day.
    """

    minutes: float
    share: SerializedInterval
    moves: float


class PolicyResults(ReportModel):
    """The results with day-ahead moves only (`planned`), and with intraday moves too (`live`; None for hindsight)."""

    planned: OvertimeResult
    live: OvertimeResult | None


class AdviceMetrics(ReportModel):
    """The `advice` section of report.json.

    Attributes:
        day_count: The number of simulated site-days.
        case_count: The number of cases on those days.
        surgeon_fraction: The fraction of cases that name a surgeon.
        baseline_overtime_minutes: Overtime per day without advice.
        policies: The results for each source of case durations.
        room_wait_fraction: The fraction of patients whose room was ready before their planned ready time.
        later_room_wait_fraction: The same, excluding each room's first case.
        any_room: The results with the model's durations if any case can go to any room, which is the best case.
    """

    day_count: Annotated[int, Field(alias="days")]
    case_count: Annotated[int, Field(alias="cases")]
    surgeon_fraction: Annotated[float, Field(alias="with_surgeon")]
    baseline_overtime_minutes: Annotated[float, Field(alias="left_alone")]
    policies: Annotated[dict[DurationSource, PolicyResults], Field(alias="searches")]
    room_wait_fraction: Annotated[float, Field(alias="waited_for")]
    later_room_wait_fraction: Annotated[float, Field(alias="waited_for_later")]
    any_room: PolicyResults


class _SiteDay(NamedTuple):
    day: date
    site: str


def build_policy_simulations(
    cases: Iterable[PastCase], model: Model, sites: Mapping[str, Site], max_days: int
) -> list[PolicySimulation]:
    """Build a simulation of each of the latest `max_days` site-days with a shift end and two or more booked rooms.

    Each uses the schedule as it stood when its first case started. A day is excluded if `model` was trained on any of
    its cases, because their durations would leak.
    """
    cases_by_day = defaultdict(list)
    for case in cases:
        if site := sites.get(case.booking.site):
            cases_by_day[_SiteDay(site.get_working_day(case.start), case.booking.site)].append(case)
    simulations: list[PolicySimulation] = []
    for key in sorted(cases_by_day, reverse=True):
        if len(simulations) == max_days:
            break
        if any(map(model.is_trained_on, cases_by_day[key])):
            continue
        site = sites[key.site]
        booked_cases = _select_booked_cases(cases_by_day[key], site, key.day)
        rooms = {booking.room for _, booking in booked_cases}
        if len(rooms) > 1 and any(site.get_shift_ends_on(room, key.day) for room in rooms):
            observed_cases = build_observed_cases(
                [case for case, _ in booked_cases], [booking for _, booking in booked_cases], model
            )
            simulations.append(PolicySimulation(key.site, site, model.habits, observed_cases))
    return simulations


def _select_booked_cases(cases: Sequence[PastCase], site: Site, day: date) -> list[tuple[PastCase, CaseRecord]]:
    """Pair each case with its booking as of the day's first start, if any. `cases` are in order of actual start."""
    first_start = min(case.start for case in cases)
    first_start_by_room: dict[str, float] = {}
    booked_cases = []
    for index, case in enumerate(cases):
        booking = case.chart.get_booking(first_start)
        if booking is None or booking.cancelled or not booking.room:
            continue
        room_first_start = first_start_by_room.setdefault(booking.room, case.start)
        # Without scheduled starts, a room's cases are treated as booked back to back, in their actual order.
        scheduled_start = booking.scheduled_start.timestamp() if booking.scheduled_start else room_first_start + index
        if site.get_working_day(scheduled_start) == day:
            booked_cases.append(
                (case, booking.model_copy(update={"scheduled_start": to_utc_datetime(scheduled_start)}))
            )
    return booked_cases


def compute_advice_metrics(simulations: Iterable[PolicySimulation]) -> AdviceMetrics:
    """Run each of `simulations` with the model's durations, the booked durations and the actual durations."""
    baseline_overtime = []
    outcomes: dict[DurationSource, list[PolicyOutcome]] = {"model": [], "booked": [], "hindsight": []}
    any_room_outcomes = []
    bookings = []
    for simulation in simulations:
        baseline_overtime.append(simulation.baseline_overtime_minutes)
        bookings += [case.booking for case in simulation.cases.values()]
        any_room_outcomes.append(simulation.allow_any_room().simulate_policy("model"))
        for duration_source, collected_outcomes in outcomes.items():
            collected_outcomes.append(
                simulation.simulate_policy(duration_source, include_live_moves=duration_source != "hindsight")
            )

    def summarize_overtime(overtime: list[float], move_counts: list[int]) -> OvertimeResult:
        overtime_ratio = scores.bootstrap_ratio(
            np.array(overtime), np.array(baseline_overtime), np.arange(len(overtime))
        )
        return OvertimeResult(minutes=float(np.mean(overtime)), share=overtime_ratio, moves=float(np.mean(move_counts)))

    def summarize_outcomes(source_outcomes: list[PolicyOutcome], *, has_live_moves: bool) -> PolicyResults:
        planned = summarize_overtime(
            [outcome.planned_overtime_minutes for outcome in source_outcomes],
            [outcome.planned_move_count for outcome in source_outcomes],
        )
        live = summarize_overtime(
            [outcome.live_overtime_minutes for outcome in source_outcomes],
            [outcome.planned_move_count + outcome.live_move_count for outcome in source_outcomes],
        )
        return PolicyResults(planned=planned, live=live if has_live_moves else None)

    policies = {
        source: summarize_outcomes(outcomes[source], has_live_moves=source != "hindsight") for source in outcomes
    }
    waits = [wait for outcome in outcomes["model"] for wait in outcome.readiness]
    later_waits = [wait.has_room_waited for wait in waits if not wait.is_first_case]
    return AdviceMetrics(
        day_count=len(baseline_overtime),
        case_count=len(bookings),
        surgeon_fraction=float(np.mean([bool(booking.surgeon) for booking in bookings])),
        baseline_overtime_minutes=float(np.mean(baseline_overtime)),
        policies=policies,
        any_room=summarize_outcomes(any_room_outcomes, has_live_moves=True),
        room_wait_fraction=float(np.mean([wait.has_room_waited for wait in waits])),
        later_room_wait_fraction=sum(later_waits) / max(len(later_waits), 1),
    )
