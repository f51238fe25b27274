"""Contract tests that the neural network and every baseline must pass."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from orcast.charts.chart import Chart, build_charts
from orcast.charts.history import History
from orcast.charts.state_intervals import build_blank_booking
from orcast.common.time import HOUR, to_utc_datetime
from orcast.evaluation.backtest import BacktestDataset
from orcast.evaluation.baselines.lightgbm_cases import LightGbmForecaster
from orcast.evaluation.report.baselines import build_simple_baselines
from orcast.evaluation.scores import LEVELS
from orcast.models.bayesian import BayesianForecaster
from orcast.models.forecaster import ForecastRequest, build_scoring_requests, build_tick_times
from orcast.models.model import Model
from orcast.models.training import PRESETS, train_model
from orcast.schemas.records import EventRecord
from orcast.simulator.hospital.scheduling import simulate
from orcast.simulator.replay import replay_cases

POINT_FORECASTERS = ("booking", "naive")


@pytest.fixture(scope="module")
def training_history():
    return History.from_charts(build_charts(simulate(300, 1)).values())


@pytest.fixture(scope="module", params=["model", "published", "lightgbm", "bayesian", "lognormal", *POINT_FORECASTERS])
def forecaster(request, training_history):
    if request.param == "model":
        return Model.load(request.getfixturevalue("small_model"))
    if request.param == "published":
        architecture, _ = PRESETS["published"]
        with patch.dict(PRESETS, quick=(architecture, PRESETS["quick"][1])):
            return train_model(replace(training_history, cases=training_history.cases[:60]), preset="quick")
    if request.param == "lightgbm":
        return LightGbmForecaster.fit(training_history, seed=0, quick=True, on_progress=print)
    return build_simple_baselines(BayesianForecaster.fit(training_history))[request.param]


@pytest.fixture(scope="module")
def records():
    return list(simulate(30, 2))


@pytest.fixture(scope="module")
def history(records):
    return History.from_charts(build_charts(records).values())


def build_requests(history):
    return [
        request
        for case in history.cases
        for request in build_scoring_requests(case, history.span, build_tick_times(case.start, case.stop, 5))
    ]


def make_start_only_request(*hours):
    """Return a request for a case that has only a start event, at each of `hours` after it."""
    start, chart = 1_800_000_000.0, Chart("start only")
    chart.add_record(
        EventRecord(
            case_id="start only",
            name="anaesthesia_start",
            occurred_at=to_utc_datetime(start),
            documented_at=to_utc_datetime(start),
        )
    )
    return ForecastRequest(chart, build_blank_booking("start only"), start, start + HOUR * np.array(hours))


@pytest.fixture(scope="module")
def all_requests(history):
    return [*build_requests(history), make_start_only_request(0, 1, 12, 47)]


@pytest.fixture(scope="module")
def distribution(forecaster, all_requests):
    return forecaster.forecast(all_requests)


def test_quantiles_are_valid_for_every_timestamp(distribution, all_requests):
    quantiles = distribution.quantiles(LEVELS)

    assert quantiles.shape == (sum(len(request.timestamps) for request in all_requests), 19)
    assert np.isfinite(quantiles).all()
    assert (np.diff(quantiles, prepend=0) >= 0).all()


def test_survival_function_inverts_quantiles(distribution):
    quantiles = distribution.quantiles(LEVELS)

    assert (distribution.survival(quantiles * 1.001 + 1e-9) <= 1 - LEVELS + 1e-3).all()
    assert (distribution.survival(quantiles * 0.999 - 1e-9) >= 1 - LEVELS - 1e-3).all()


def test_only_point_forecasters_reach_zero_for_overdue_case(forecaster):
    medians = forecaster.forecast([make_start_only_request(12, 30)]).quantiles(np.array([0.5]))
    assert (medians == 0).all() if forecaster.id in POINT_FORECASTERS else (medians > 1).all()


def test_forecast_depends_only_on_own_documented_records(forecaster, records, history):
    requests = build_requests(history)
    batched_quantiles = forecaster.forecast(requests).quantiles(LEVELS)
    rows = [(request, timestamp) for request in requests for timestamp in request.timestamps]
    for row in range(3, len(rows), 17):
        request, timestamp = rows[row]
        documented_records = [
            record
            for record in records
            if record.case_id == request.chart.case_id and record.documented_at.timestamp() <= timestamp
        ]
        single_request = ForecastRequest(
            build_charts(reversed(documented_records))[request.chart.case_id],
            request.booking,
            request.start,
            np.array([timestamp]),
        )
        assert forecaster.forecast([single_request]).quantiles(LEVELS)[0] == pytest.approx(
            batched_quantiles[row], abs=1e-3
        )


def test_backtest_predictions_match_replay(forecaster, records, history):
    end = max(record.documented_at for record in records).timestamp()
    case_outputs = replay_cases(build_charts(records).values(), forecaster, {}, every_minutes=5, until=end)
    replay_quantiles = {
        (forecast.case_id, forecast.as_of.timestamp()): forecast.remaining_quantiles
        for case_output in case_outputs
        for forecast in case_output.forecasts
    }
    spans_by_case = {case.chart.case_id: (case.start, case.stop) for case in history.cases}
    expected = {
        (case_id, forecast_time)
        for case_id, forecast_time in replay_quantiles
        if case_id in spans_by_case and forecast_time < spans_by_case[case_id][1]
    }
    dataset = BacktestDataset.from_cases(history.cases, history.span, {})
    scored_keys = [
        (history.cases[dataset.case_indices[row]].chart.case_id, dataset.timestamps[row]) for row in dataset.tick_rows
    ]
    assert set(scored_keys) == expected
    assert (
        np.abs(
            dataset.score_forecaster(forecaster).quantiles[dataset.tick_rows]
            - [replay_quantiles[key] for key in scored_keys]
        ).max()
        <= 0.011
    )


def test_preop_median_correlates_with_actual_duration(forecaster, history):
    durations = forecaster.predict_durations(
        [*(case.booking for case in history.cases), build_blank_booking("start only")]
    )
    assert (np.diff(durations, prepend=0) >= 0).all()
    assert np.corrcoef(np.log(durations[:-1, 9]), np.log([case.minutes for case in history.cases]))[0, 1] > 0.4
