"""The combination of a room's own estimate with the model's forecast."""

from dataclasses import dataclass
from random import Random

import numpy as np
import pytest
from scipy.stats import lognorm

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import MINUTE, to_utc_datetime
from orcast.models.estimate_pooling import fit_estimate_reliability, pool_room_estimates
from orcast.models.forecaster import ForecastRequest
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import EstimateReliability
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS
from orcast.schemas.records import CaseRecord, EventRecord
from tests.site_builders import parse_local_time

START = parse_local_time("12:00")
LEVELS = np.array(QUANTILE_LEVELS)


@dataclass
class LogNormalForecast:
    """A forecast with a median of 30 remaining minutes in every row."""

    row_count: int

    def quantiles(self, levels):
        return np.tile(lognorm.ppf(levels, 0.5, scale=30), (self.row_count, 1))

    def survival(self, minutes):
        return lognorm.sf(minutes, 0.5, scale=30)


def make_records(events, case_id="a"):
    """Return a case's records. Each of `events` is a name, its minutes after the start, and its value."""
    records = [CaseRecord(case_id=case_id, documented_at=to_utc_datetime(START - MINUTE), procedure="Colonoscopy")]
    for name, minutes, value in [("anaesthesia_start", 0, None), *events]:
        time = to_utc_datetime(START + minutes * MINUTE)
        records.append(EventRecord(case_id=case_id, name=name, value=value, occurred_at=time, documented_at=time))
    return records


def make_request(events, *elapsed_minutes):
    records = make_records(events)
    return ForecastRequest(build_charts(records)["a"], records[0], START, START + np.array(elapsed_minutes) * MINUTE)


def pool_forecast(events, *elapsed_minutes):
    request = make_request(events, *elapsed_minutes)
    return pool_room_estimates(LogNormalForecast(len(elapsed_minutes)), [request], RoomModel())


def test_estimate_shifts_median_and_keeps_model_in_lower_tail():
    [quantiles] = pool_forecast([("room_estimate", 10, 180)], 10).quantiles(LEVELS)

    assert quantiles[1] < 30
    assert 140 < quantiles[MEDIAN_INDEX] < 180


def test_quantiles_invert_survival_function():
    distribution = pool_forecast([("room_estimate", 10, 60)], 5, 10, 40, 80, 300)

    assert distribution.survival(distribution.quantiles(LEVELS)) == pytest.approx(
        np.tile(1 - LEVELS, (5, 1)), abs=0.005
    )


@pytest.mark.parametrize(
    ("later_events", "elapsed_minutes"),
    [([], 9), ([("room_estimate", 15, None)], 15), ([("procedure_finish", 15, None)], 15), ([], 1000)],
    ids=["not yet given", "withdrawn", "superseded by a milestone", "long past"],
)
def test_inactive_estimate_leaves_forecast_unchanged(later_events, elapsed_minutes):
    distribution = pool_forecast([("room_estimate", 10, 60), *later_events], elapsed_minutes)

    assert distribution == LogNormalForecast(1)


def test_model_forecast_includes_estimate(model):
    requests = [make_request(events, 10) for events in ([], [("room_estimate", 10, 300)])]

    without_estimate, with_estimate = model.forecast(requests).quantiles(LEVELS)[:, MEDIAN_INDEX]

    assert with_estimate > 200 > without_estimate


def fit_reliability(estimate_minutes):
    """Fit 100 cases whose remaining time follows the forecast. `estimate_minutes` maps that time to the estimate."""
    rng = Random(0)
    records = []
    for index in range(100):
        remaining_minutes = 30 * rng.lognormvariate(0, 0.5)
        events = [
            ("room_estimate", 10, estimate_minutes(remaining_minutes, rng)),
            ("anaesthesia_stop", 10 + remaining_minutes, None),
        ]
        records += make_records(events, str(index))
    cases = History.from_charts(build_charts(records).values()).cases
    return fit_estimate_reliability(cases, lambda requests: LogNormalForecast(len(requests)))["main"]


def test_accurate_estimates_gain_weight():
    assert (
        fit_reliability(lambda minutes, rng: minutes * rng.uniform(0.95, 1.05)).weight
        > EstimateReliability().weight + 0.1
    )


def test_uninformative_estimates_lose_weight():
    assert fit_reliability(lambda _, rng: rng.uniform(5, 200)).weight < 0.25


def test_optimistic_estimates_are_corrected():
    assert fit_reliability(lambda minutes, _: minutes / 2).log_bias == pytest.approx(0.5, abs=0.1)
