"""The effect of following the recommended moves, in a simulation with known durations."""

from dataclasses import replace

import numpy as np
import pytest

from orcast.evaluation.advice.savings import compute_advice_metrics
from orcast.evaluation.advice.simulation import ObservedCase, PolicySimulation
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.schemas.records import CaseRecord
from tests.optimization.builders import make_site
from tests.site_builders import (
    make_quantiles,
    parse_local_datetime,
)

DETERMINISTIC_PARAMETERS = SiteParameters(turnover=(30.0,) * 19, first_delay=(0.0,) * 19)


def make_case(case_id, room, scheduled_start, *, booked, estimated, actual):
    """Return a case with `booked`, `estimated` and `actual` durations in minutes, and no intraoperative forecast."""
    booking = CaseRecord(
        case_id=case_id,
        documented_at=parse_local_datetime("01:00"),
        room=room,
        scheduled_start=parse_local_datetime(scheduled_start),
        scheduled_minutes=booked,
    )
    return ObservedCase(booking, actual, make_quantiles(estimated), [], np.empty((0, 19)))


def make_simulation(*cases):
    return PolicySimulation("main", make_site(), RoomModel(sites={"main": DETERMINISTIC_PARAMETERS}), cases)


OVERRUNNING_CASE = make_case("a1", "A", "08:00", booked=200, estimated=200, actual=400)
ON_TIME_CASES = [
    make_case("a2", "A", "11:50", booked=120, estimated=120, actual=120),
    make_case("b", "B", "08:00", booked=280, estimated=280, actual=280),
]


def test_model_policy_removes_overtime_that_booked_policy_misses():
    simulation = make_simulation(
        make_case("a1", "A", "08:00", booked=200, estimated=300, actual=310),
        make_case("a2", "A", "11:50", booked=200, estimated=200, actual=210),
        make_case("b", "B", "08:00", booked=200, estimated=200, actual=190),
    )

    metrics = compute_advice_metrics([simulation])

    assert metrics.baseline_overtime_minutes == pytest.approx(310 + 30 + 210 - 480)
    assert metrics.policies["model"].planned.minutes == 0
    assert metrics.policies["booked"].planned.share.value == pytest.approx(1)
    assert metrics.policies["hindsight"].planned.minutes == 0


def test_plan_does_not_reduce_unpredicted_overrun():
    simulation = make_simulation(OVERRUNNING_CASE, *ON_TIME_CASES)

    outcome = simulation.simulate_policy("model")

    assert outcome.planned_overtime_minutes == simulation.baseline_overtime_minutes == pytest.approx(70)


def test_live_move_removes_overrun_detected_during_case():
    detected_case = replace(
        OVERRUNNING_CASE, forecast_elapsed_seconds=[4 * 3600], remaining_quantiles=np.array([make_quantiles(160)])
    )

    outcome = make_simulation(detected_case, *ON_TIME_CASES).simulate_policy("model")

    assert outcome.planned_overtime_minutes == pytest.approx(70)
    assert (outcome.live_overtime_minutes, outcome.live_move_count) == (0, 1)


def test_room_waits_for_patient_after_unexpectedly_short_case():
    simulation = make_simulation(
        make_case("a1", "A", "08:00", booked=200, estimated=200, actual=60),
        make_case("a2", "A", "11:50", booked=60, estimated=60, actual=60),
    )

    outcome = simulation.simulate_policy("model", include_live_moves=False)

    assert outcome.readiness == [(False, True), (True, False)]
