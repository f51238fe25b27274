from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.evaluation.baselines.simple import BookingBaseline, LogNormalBaseline, NaiveBaseline
from orcast.models.bayesian import BayesianForecaster
from orcast.models.distributions.log_t import NormalInverseGammaPrior
from orcast.models.forecaster import build_scoring_requests
from orcast.schemas.records import CaseRecord, EventRecord, MedicationRecord

START = 1_800_000_000


def make_case_records(case_id, minutes, emergence_minutes=10, **booking):
    def make_time_fields(minute, delay_minutes=0):
        return {
            "case_id": case_id,
            "occurred_at": to_utc_datetime(START + 60 * minute),
            "documented_at": to_utc_datetime(START + 60 * (minute + delay_minutes)),
        }

    return [
        CaseRecord(case_id=case_id, documented_at=to_utc_datetime(START - 3600), **booking),
        EventRecord(name="anaesthesia_start", **make_time_fields(0)),
        MedicationRecord(
            name="Sugammadex 100 mg/mL", **make_time_fields(minutes - 2 * emergence_minutes, delay_minutes=3)
        ),
        EventRecord(name="procedure_finish", **make_time_fields(minutes - emergence_minutes)),
        EventRecord(name="anaesthesia_stop", **make_time_fields(minutes)),
    ]


@pytest.fixture(scope="module")
def bayesian():
    rng, records = np.random.default_rng(0), []
    for number in range(400):
        surgeon, median_minutes = ("quick", 80) if number % 2 else ("slow", 160)
        minutes, emergence_minutes = rng.lognormal(np.log([median_minutes, 10]), 0.15)
        records += make_case_records(
            f"c{number}", minutes, emergence_minutes, procedure="Secret op", surgeon=surgeon, scheduled_minutes=120
        )
    return BayesianForecaster.fit(History.from_charts(build_charts(records).values()))


def forecast_medians(forecaster, minutes, **booking):
    history = History.from_charts(build_charts(make_case_records("new", 200, **booking)).values())
    requests = build_scoring_requests(history.cases[0], history.span, START + 60.0 * np.array(minutes))
    return forecaster.forecast(requests).quantiles(np.array([0.5]))[:, 0]


def test_posterior_predictive_matches_numerical_integration():
    prior, log_durations, log_booked = NormalInverseGammaPrior(0.1, 2.0, 3.0, 0.4), np.log([70, 95, 88]), np.log([120])
    mean, variance = np.meshgrid(np.linspace(2, 7, 600), np.geomspace(0.005, 8, 600))
    weight = (
        stats.norm.pdf(mean, log_booked + 0.1, np.sqrt(variance / 2))
        * stats.invgamma.pdf(variance, 3, scale=0.4)
        * variance
    )
    weight *= np.prod([stats.norm.pdf(log_duration, mean, np.sqrt(variance)) for log_duration in log_durations], axis=0)
    [(degrees, location, scale)] = prior.predict(
        log_booked, np.array([[3, log_durations.sum(), log_durations @ log_durations]])
    )
    expected = np.average(stats.norm.cdf(5, mean, np.sqrt(variance)), weights=weight)
    assert stats.t.cdf(5, degrees, location, scale) == pytest.approx(expected, abs=1e-3)


KNOWN_BOOKING = {"procedure": "SECRET  OP.", "scheduled_minutes": 120}


@pytest.mark.parametrize(("surgeon", "expected_minutes"), [("quick", 80), ("slow", 160)])
def test_surgeon_history_outweighs_booked_duration(bayesian, surgeon, expected_minutes):
    medians = forecast_medians(bayesian, [0], surgeon=surgeon, **KNOWN_BOOKING)

    assert medians == pytest.approx(expected_minutes, rel=0.05)


def test_unknown_procedure_uses_booked_duration(bayesian):
    assert forecast_medians(bayesian, [0], procedure="Other", scheduled_minutes=300) == pytest.approx(300, rel=0.15)


def test_log_normal_baseline_ignores_surgeon(bayesian):
    medians = forecast_medians(LogNormalBaseline(bayesian), [0], surgeon="slow", **KNOWN_BOOKING)

    assert medians == pytest.approx(113, rel=0.05)


def test_reversal_affects_forecast_only_once_documented(bayesian):
    before_documented, after_documented = forecast_medians(bayesian, [182, 183], scheduled_minutes=400)

    assert before_documented > 100
    assert after_documented == pytest.approx(17, abs=0.5)


def test_procedure_finish_overrides_reversal(bayesian):
    assert forecast_medians(bayesian, [191], scheduled_minutes=400) == pytest.approx(9, abs=0.5)


def test_booking_baseline_subtracts_elapsed_time(bayesian):
    assert forecast_medians(BookingBaseline(bayesian), [100, 183], scheduled_minutes=400) == pytest.approx([300, 217])


def test_booking_baseline_uses_procedure_median_without_booked_duration(bayesian):
    assert forecast_medians(BookingBaseline(bayesian), [13], procedure="Secret op") == pytest.approx(100, rel=0.05)


def test_naive_baseline_ignores_booking_after_reversal(bayesian):
    medians = forecast_medians(NaiveBaseline(bayesian), [100, 183], scheduled_minutes=400)

    assert medians == pytest.approx([300, 17], abs=0.5)


def test_bayesian_forecaster_round_trips_through_json(bayesian):
    assert BayesianForecaster.from_json(bayesian.to_json()) == bayesian


def test_bayesian_json_omits_procedure_names(bayesian):
    assert "secret" not in bayesian.to_json().lower()


def test_bayesian_json_with_newer_version_is_rejected(bayesian):
    text = bayesian.to_json().replace('"version":1', '"version":2')

    with pytest.raises(OrcastError, match="newer release"):
        BayesianForecaster.from_json(text)


@pytest.fixture
def identical_history():
    records = [record for index in range(3) for record in make_case_records(f"c{index}", 60, procedure="x")]
    return History.from_charts(build_charts(records).values())


def test_few_identical_cases_give_wide_interval(identical_history):
    forecaster = BayesianForecaster.fit(identical_history)

    low, *_, high = forecaster.predict_durations([identical_history.cases[0].booking])[0]

    assert high - low > 15


def test_fit_without_cases_raises_error(identical_history):
    with pytest.raises(OrcastError, match="finished cases"):
        BayesianForecaster.fit(replace(identical_history, cases=[]))
