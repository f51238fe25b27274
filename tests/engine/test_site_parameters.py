"""Site parameters fitted to the synthetic hospital, and the scoring of a room's day."""

import pytest

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.rooms.scorer import RoomScorer
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.schemas.forecasts import MEDIAN_INDEX
from orcast.simulator.hospital import simulate
from tests.site_builders import (
    SITE,
    make_finished_update,
    make_running_updates,
    make_update,
    make_waiting_update,
    parse_local_time,
)


def fit_room_model(records):
    return RoomModel.fit(History.from_charts(build_charts(records).values()), {})


@pytest.fixture(scope="module")
def records():
    return [record for record in simulate(1500, 3) if record.kind in ("case", "event")]


@pytest.fixture(scope="module")
def parameters(records):
    return fit_room_model(records).get_site_parameters("main")


@pytest.fixture(scope="module")
def scores():
    """The scores of a day with one overrunning case, one evening case, and one case that has no stop."""
    booking = {"scheduled_start": parse_local_time("11:30"), "scheduled_minutes": 120}
    updates = [
        *make_running_updates(
            "a", parse_local_time("12:00"), parse_local_time("15:39"), parse_local_time("15:45"), **booking
        ),
        make_finished_update("a", parse_local_time("12:00"), parse_local_time("15:40"), **booking),
        make_waiting_update("evening", parse_local_time("20:00"), 60, as_of=parse_local_time("19:00")),
        make_finished_update("evening", parse_local_time("20:00"), parse_local_time("21:00")),
        *make_running_updates(
            "no stop",
            parse_local_time("12:00"),
            parse_local_time("13:30"),
            parse_local_time("14:00"),
            room="OR 5",
            **booking,
        ),
        make_update("later", "cancelled", parse_local_time("23:00")),
    ]
    scorer = RoomScorer({"main": SITE}, RoomModel())
    scorer.add_updates(sorted(updates, key=lambda update: update.as_of))
    return scorer.compute_scores()


def test_fit_recovers_turnovers(parameters):
    # The simulated medians are 28 minutes, or 12 in suites, plus the time in the room outside anaesthesia.
    assert parameters.get_median_turnover("OR 1") == pytest.approx(32, abs=5)
    assert parameters.get_median_turnover("OR 3") < 24


def test_fit_recovers_start_delays(parameters):
    assert parameters.first_delay[MEDIAN_INDEX] == pytest.approx(6, abs=3)
    assert parameters.later_delay[MEDIAN_INDEX] == pytest.approx(-73, abs=15)


def test_fit_recovers_schedule_change_rates(parameters):
    assert parameters.cancellation_rates[-1] == pytest.approx(0.04, abs=0.02)
    assert parameters.move_probabilities[10] > 0.1 > parameters.move_probabilities[6]
    assert parameters.refill_probabilities[5] > 0.1 > parameters.refill_probabilities[9]


@pytest.mark.parametrize("missing_field", ["room", "scheduled_start"])
def test_fit_uses_default_delay_when_booking_field_is_missing(records, missing_field):
    incomplete_records = [
        record.model_copy(update={missing_field: None}) if record.kind == "case" else record
        for record in records[:6000]
    ]

    room_model = fit_room_model(incomplete_records)

    assert room_model.get_site_parameters("main").first_delay == SiteParameters().first_delay
    assert RoomModel.model_validate_json(room_model.model_dump_json()) == room_model


def test_end_of_day_scores_match_derived_values(scores):
    day = scores.end_of_day

    assert (day.room_days, day.coverage) == (1, 1)
    assert (day.error, day.schedule_error, day.shifted_schedule_error) == (5, 130, 100)


def test_overrun_alert_scores_match_derived_values(scores):
    alerts = scores.overrun_alerts

    assert (alerts.raised, alerts.per_room_day, alerts.precision, alerts.median_lead_minutes) == (1, 0.5, 1, 120)
