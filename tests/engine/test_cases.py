"""The case engine's forecasts and updates."""

from datetime import UTC, datetime

import numpy as np
import pytest
from scipy.stats import norm

from orcast.common import limits
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS
from tests.builders import NOON, make_booking, make_event, make_medication, make_vitals, to_timestamp
from tests.engine.builders import BOOKING, START_EVENT, compute_forecast, make_case_engine

MINUTES_PER_DAY = 1440
UNKNOWN_NAME_RECORDS = make_medication("tea", 3, dose=1), make_event("fire_drill", 4), make_vitals({"humidity": 40}, 5)
WRONG_EVENT = make_event("procedure_finish", 20, id="e1")
RETRACTION = make_event("procedure_finish", 20, delay_minutes=5, id="e1", retracted=True)


def get_minutes(messages):
    return [(message.as_of.timestamp() - NOON) / 60 for message in messages]


def to_datetime(minute):
    return to_utc_datetime(to_timestamp(minute))


@pytest.fixture(scope="module")
def forecast(model):
    """A forecast 20 minutes into a case."""
    return compute_forecast(model, 20, BOOKING, START_EVENT)


@pytest.fixture
def expiring_engine(model):
    """An engine with a finished case, a case with no stop, and a case with no start."""
    records = (
        START_EVENT,
        make_event("anaesthesia_stop", 30),
        make_event("anaesthesia_start", 0, case_id="c2"),
        make_vitals({"bis": 40}, 0, case_id="c3"),
    )
    return make_case_engine(model, *records, every_minutes=60)


def test_case_runs_from_documented_start_to_documented_stop(model):
    records = (
        BOOKING,
        make_event("anaesthesia_start", 0, delay_minutes=2.5),
        make_medication("tea", 4.25),
        make_event("anaesthesia_stop", 4, delay_minutes=1.5),
    )

    forecasts = make_case_engine(model, *records).advance_to(to_timestamp(60)).forecasts

    assert get_minutes(forecasts) == [2.5, 3, 4, 4.25, 5, 5.5]
    assert [forecast.state for forecast in forecasts] == ["running"] * 5 + ["finished"]
    assert [forecast.elapsed_minutes for forecast in forecasts] == [2.5, 3, 4, 4.25, 5, 4]


def test_remaining_quantiles_increase_from_zero(forecast):
    assert (np.diff([0, *forecast.remaining_quantiles]) > 0).all()


def test_expected_end_is_median(forecast):
    expected = to_timestamp(20 + forecast.remaining_quantiles[MEDIAN_INDEX])

    assert forecast.expected_end.timestamp() == pytest.approx(expected, abs=1)


def test_lognormal_parameters_match_quantiles(forecast):
    log_minutes = np.log(20 + np.array(forecast.remaining_quantiles))
    slope = np.polyfit(norm.ppf(QUANTILE_LEVELS), log_minutes, 1)[0]

    assert forecast.lognormal.mu == pytest.approx(log_minutes.mean(), abs=0.03)
    assert forecast.lognormal.sigma == pytest.approx(slope, rel=0.2)


def test_overrun_probabilities_match_quantiles(forecast):
    assert [overrun.shift_end for overrun in forecast.overruns] == [to_datetime(60), to_datetime(180)]
    for overrun, horizon_minutes in zip(forecast.overruns, (40, 160), strict=True):
        expected = 1 - np.interp(horizon_minutes, forecast.remaining_quantiles, QUANTILE_LEVELS)
        assert overrun.probability == pytest.approx(expected, abs=0.051)
        assert overrun.flag == (overrun.probability > 0.5)


def test_shift_ends_follow_daylight_saving_change(model):
    saturday_evening = (datetime(2027, 3, 14, 0, tzinfo=UTC).timestamp() - NOON) / 60

    forecast = compute_forecast(model, saturday_evening, make_event("anaesthesia_start", saturday_evening - 5))

    expected = [datetime(2027, 3, 14, hour, tzinfo=UTC) for hour in (18, 20)]
    assert [overrun.shift_end for overrun in forecast.overruns] == expected


def test_unconfigured_site_has_no_overruns(model):
    assert compute_forecast(model, 5, make_booking(site="elsewhere"), START_EVENT).overruns == []


def test_closing_records_shorten_forecast(model):
    records = BOOKING, START_EVENT, make_event("procedure_start", 20)
    closing_records = (
        make_event("procedure_finish", 48),
        make_medication("sugammadex", 49, dose=200),
        make_event("extubation", 54),
    )

    baseline = compute_forecast(model, 55, *records)
    closing = compute_forecast(model, 55, *records, *closing_records)

    assert baseline.remaining_quantiles[MEDIAN_INDEX] > 25
    assert closing.remaining_quantiles[MEDIAN_INDEX] < 12


def test_retraction_has_no_effect_before_it_is_documented(model):
    forecast = compute_forecast(model, 22, START_EVENT, WRONG_EVENT, RETRACTION)

    assert forecast == compute_forecast(model, 22, START_EVENT, WRONG_EVENT)
    assert forecast != compute_forecast(model, 22, START_EVENT)


def test_retraction_removes_effect_of_event(model):
    forecast = compute_forecast(model, 25, START_EVENT, WRONG_EVENT, RETRACTION)

    assert forecast == compute_forecast(model, 25, START_EVENT)


def test_correction_replaces_record_with_same_id(model):
    original = make_event("anaesthesia_start", 0, id="s")
    correction = make_event("anaesthesia_start", 8, delay_minutes=4, id="s")

    forecasts = [compute_forecast(model, minute, original, correction) for minute in (11, 12)]

    assert [forecast.elapsed_minutes for forecast in forecasts] == [11, 4]


def test_retraction_wins_tie_in_documentation_time(model):
    stop = make_event("anaesthesia_stop", 9, id="x")
    retraction = make_event("anaesthesia_stop", 9, id="x", retracted=True)

    assert compute_forecast(model, 10, START_EVENT, retraction, stop).state == "running"


def test_later_duplicate_start_is_ignored(model):
    forecast = compute_forecast(model, 30, START_EVENT, make_event("anaesthesia_start", 10))

    assert forecast == compute_forecast(model, 30, START_EVENT)


def test_earlier_duplicate_start_replaces_start(model):
    earlier_start = make_event("Anesthesia Start", -5, delay_minutes=20)

    assert compute_forecast(model, 30, START_EVENT, earlier_start).elapsed_minutes == 35


def test_booking_can_revert_to_previous_value(model):
    bookings = [make_booking(minute, room=room) for minute, room in ((-9, "A"), (2, "B"), (4, "A"))]

    rooms = [compute_forecast(model, minute, START_EVENT, *bookings).room for minute in (1, 3, 5)]

    assert rooms == ["A", "B", "A"]


def test_unknown_names_do_not_change_forecast(model):
    assert compute_forecast(model, 9, START_EVENT, *UNKNOWN_NAME_RECORDS) == compute_forecast(model, 9, START_EVENT)


def test_unknown_names_are_reported_as_ignored(model):
    updates = make_case_engine(model, START_EVENT, *UNKNOWN_NAME_RECORDS).advance_to(to_timestamp(5)).updates

    expected = [[], ["tea"], ["fire_drill", "tea"], ["fire_drill", "humidity", "tea"]]
    assert [update.ignored for update in updates[2:]] == expected


def test_remaining_time_stays_positive_beyond_training_durations(model):
    engine = make_case_engine(model, BOOKING, START_EVENT, every_minutes=60)

    forecasts = engine.advance_to(to_timestamp(47 * 60)).forecasts

    for forecast in forecasts[12:]:
        assert forecast.remaining_quantiles[MEDIAN_INDEX] > 15
        assert forecast.remaining_quantiles[-1] > 90


def test_late_record_takes_effect_at_next_tick(model):
    engine = make_case_engine(model, START_EVENT)
    engine.advance_to(to_timestamp(10.2))

    engine.accept_record(make_event("anaesthesia_stop", 8))
    before_tick = engine.advance_to(to_timestamp(10.9)).forecasts
    [final] = engine.advance_to(to_timestamp(12)).forecasts

    assert before_tick == []
    assert (final.state, final.as_of, final.expected_end) == ("finished", to_datetime(11), to_datetime(8))


def test_skip_omits_forecasts_for_skipped_minutes(model):
    records = START_EVENT, make_event("anaesthesia_start", 0, case_id="c2"), make_event("anaesthesia_stop", 20)
    engine = make_case_engine(model, *records)
    engine.advance_to(to_timestamp(5))

    engine.skip_to(to_timestamp(40.5))
    forecasts = engine.advance_to(to_timestamp(41)).forecasts

    assert [(forecast.case_id, forecast.state, forecast.as_of) for forecast in forecasts] == [
        ("c1", "finished", to_datetime(41)),
        ("c2", "running", to_datetime(41)),
    ]


def test_case_without_stop_is_abandoned_after_48_hours(expiring_engine):
    forecasts = expiring_engine.advance_to(to_timestamp(3 * MINUTES_PER_DAY)).forecasts

    assert (forecasts[-1].state, get_minutes(forecasts)[-1]) == ("abandoned", 48 * 60)


def test_inactive_cases_expire(expiring_engine):
    outputs = expiring_engine.advance_to(to_timestamp(3 * MINUTES_PER_DAY))

    assert sorted(outputs.expired_case_ids) == ["c1", "c2", "c3"]
    assert expiring_engine.open_case_count == 0


def test_redelivered_record_does_not_reopen_expired_case(expiring_engine):
    expiring_engine.advance_to(to_timestamp(3 * MINUTES_PER_DAY))

    expiring_engine.accept_record(START_EVENT)
    outputs = expiring_engine.advance_to(to_timestamp(4 * MINUTES_PER_DAY))

    assert outputs.forecasts == []
    assert expiring_engine.open_case_count == 0


def test_booking_updates_follow_changes_from_one_day_ahead(model):
    schedule = {"room": "OR 1", "scheduled_start": to_datetime(0)}
    records = (
        make_booking(-9000, **schedule),
        make_booking(-60, site="north", **schedule),
        make_booking(-30, site="north", cancelled=True, **schedule),
    )

    updates = make_case_engine(model, *records).advance_to(to_timestamp(0)).updates

    assert get_minutes(updates) == [-1440, -60, -60, -30]
    assert [(update.site, update.state, len(update.quantiles)) for update in updates] == [
        ("main", "waiting", 19),
        ("main", "withdrawn", 0),
        ("north", "waiting", 19),
        ("north", "cancelled", 0),
    ]


def test_update_includes_room_estimate(model):
    engine = make_case_engine(model, START_EVENT, make_event("room_estimate", 2, value=20))

    update = engine.advance_to(to_timestamp(5)).updates[-1]

    assert (update.room_estimate_at, update.room_estimate_end) == (to_datetime(2), to_datetime(22))


def test_room_estimate_without_value_withdraws_previous_estimate(model):
    records = START_EVENT, make_event("room_estimate", 2, value=20), make_event("room_estimate", 3)

    update = make_case_engine(model, *records).advance_to(to_timestamp(5)).updates[-1]

    assert (update.room_estimate_at, update.room_estimate_end) == (to_datetime(3), None)


def test_fallback_is_used_only_for_failing_case(model, monkeypatch):
    expected = compute_forecast(model, 5, START_EVENT)
    forecast_incrementally = model.forecast_incrementally

    def inject_nan(requests, caches):
        distribution, caches = forecast_incrementally(requests, caches)
        is_failing = [[request.chart.case_id == "c2"] * len(request.timestamps) for request in requests]
        distribution.mu[np.concatenate(is_failing)] = np.nan
        return distribution, caches

    monkeypatch.setattr(model, "forecast_incrementally", inject_nan)
    engine = make_case_engine(model, START_EVENT, make_event("anaesthesia_start", 0, case_id="c2"))

    *_, healthy, failing = engine.advance_to(to_timestamp(5)).forecasts

    assert healthy == expected
    assert failing.fallback
    assert failing.remaining_quantiles[MEDIAN_INDEX] > 10


def test_failure_description_excludes_exception_message(model, monkeypatch):
    def raise_error(*_):
        raise TypeError("SECRET")

    monkeypatch.setattr(model, "forecast_incrementally", raise_error)
    monkeypatch.setattr(model, "predict_durations", raise_error)

    outputs = make_case_engine(model, BOOKING, START_EVENT).advance_to(to_timestamp(0))

    assert [(update.state, update.fallback) for update in outputs.updates] == [("waiting", True), ("running", True)]
    [failure] = outputs.failures
    assert failure.startswith("TypeError in raise_error")
    assert "SECRET" not in failure


def test_record_over_entry_limit_is_rejected_without_stopping_case(model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ENTRIES_PER_CASE", 2)
    engine = make_case_engine(model, START_EVENT, make_medication("a", 1))

    with pytest.raises(OrcastError, match="2 entries"):
        engine.accept_record(make_medication("b", 2))

    assert get_minutes(engine.advance_to(to_timestamp(2)).forecasts) == [0, 1, 2]


def test_outputs_contain_no_patient_details(model):
    booking = make_booking(
        note="SECRET", diagnosis="SECRET", patient_key="SECRET", attributes={"name": "SECRET"}, room="OR 1"
    )
    engine = make_case_engine(model, booking, START_EVENT, make_event("anaesthesia_stop", 3))

    outputs = engine.advance_to(to_timestamp(5))

    assert len(outputs.updates) == 5
    assert not any("SECRET" in message.model_dump_json() for message in outputs.forecasts + outputs.updates)
