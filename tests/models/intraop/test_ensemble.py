"""Pooling and per-member state in the default preset's ensemble."""

from dataclasses import replace
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest

from orcast.models.forecaster import build_scoring_requests, build_tick_times
from orcast.models.intraop.inference import EnsembleRunner
from orcast.models.model import Model
from orcast.models.training import PRESETS, train_model
from orcast.simulator.hospital.scheduling import simulate
from tests.models.builders import build_history

LEVELS = np.array([0.1, 0.5, 0.9])


@pytest.fixture(scope="module")
def history():
    return build_history(simulate(30, seed=3))


@pytest.fixture(scope="module")
def default_model(history):
    architecture, config = PRESETS["default"]
    short_config = replace(config, epochs=1, min_updates=24, max_updates=24, cases_per_update=4)
    with patch.dict(PRESETS, default=(architecture, short_config)):
        return train_model(history)


@pytest.fixture(scope="module")
def forecast_request(history, default_model):
    shrinkage_weights = default_model.preop.predict([case.booking for case in history.cases]).shrinkage_weight
    case = history.cases[shrinkage_weights.tolist().index(0)]
    requests = build_scoring_requests(case, history.span, build_tick_times(case.start, case.stop, 5))
    return max(requests, key=lambda request: len(request.timestamps))


def forecast_with_member(member, model, forecast_request):
    """Return the distribution and the cache from running only `member` on `forecast_request`."""
    runner = EnsembleRunner(replace(model.ensemble, members=[member], pool=None), model.span)
    distribution, [cache] = runner.forecast([forecast_request], [None], model.build_contexts)
    return distribution, cache


def compute_survival(distribution, forecast_request):
    return distribution.survival(np.tile([10.0, 60.0, 180.0], (len(forecast_request.timestamps), 1)))


def compute_pooled_survival(model, forecast_request, **pool_fields):
    ensemble = replace(model.ensemble, pool=model.ensemble.pool.model_copy(update=pool_fields))
    distribution, _ = EnsembleRunner(ensemble, model.span).forecast([forecast_request], [None], model.build_contexts)
    return compute_survival(distribution, forecast_request)


@pytest.fixture(scope="module")
def member_survivals(default_model, forecast_request):
    distributions = [
        forecast_with_member(member, default_model, forecast_request)[0] for member in default_model.members
    ]
    return [compute_survival(distribution, forecast_request) for distribution in distributions]


def test_default_preset_trains_three_distinct_members(member_survivals):
    assert len(member_survivals) == 3
    for first, second in combinations(member_survivals, 2):
        assert np.abs(first - second).max() > 1e-3


def test_scale_factor_changes_feed_forward_forecast(default_model, forecast_request):
    unscaled = compute_pooled_survival(default_model, forecast_request, feed_forward_weight=1, scale_factor=1)

    scaled = compute_pooled_survival(default_model, forecast_request, feed_forward_weight=1, scale_factor=1.5)

    assert np.abs(scaled - unscaled).max() > 0.01


def test_pool_mixes_unscaled_member_mean_with_scaled_feed_forward(default_model, forecast_request, member_survivals):
    feed_forward = compute_pooled_survival(default_model, forecast_request, feed_forward_weight=1, scale_factor=1.5)

    pooled = compute_pooled_survival(default_model, forecast_request, feed_forward_weight=0.3, scale_factor=1.5)

    np.testing.assert_allclose(pooled, 0.7 * np.mean(member_survivals, axis=0) + 0.3 * feed_forward, atol=1e-6)


def test_feed_forward_weight_dominates_for_small_training_set(default_model):
    assert default_model.ensemble.pool.feed_forward_weight > 0.8


def test_cache_holds_separate_lstm_state_per_member(default_model, forecast_request):
    first_half = replace(
        forecast_request, timestamps=forecast_request.timestamps[: len(forecast_request.timestamps) // 2]
    )

    _, [cache] = default_model.forecast_incrementally([first_half], [None])

    for member, lstm_state in zip(default_model.members, cache.lstm_state, strict=True):
        _, member_cache = forecast_with_member(member, default_model, first_half)
        np.testing.assert_allclose(member_cache.lstm_state, [lstm_state])


def test_incremental_forecast_equals_full_forecast(default_model, forecast_request):
    split_index = len(forecast_request.timestamps) // 2
    first_half = replace(forecast_request, timestamps=forecast_request.timestamps[:split_index])
    second_half = replace(forecast_request, timestamps=forecast_request.timestamps[split_index:])
    _, caches = default_model.forecast_incrementally([first_half], [None])

    distribution, _ = default_model.forecast_incrementally([second_half], caches)

    expected = default_model.forecast([forecast_request]).quantiles(LEVELS)[split_index:]
    np.testing.assert_allclose(distribution.quantiles(LEVELS), expected)


def test_loaded_ensemble_gives_same_forecast(default_model, forecast_request, tmp_path):
    default_model.save(tmp_path / "model")

    loaded = Model.load(tmp_path / "model")

    expected = default_model.forecast([forecast_request]).quantiles(LEVELS)
    np.testing.assert_allclose(loaded.forecast([forecast_request]).quantiles(LEVELS), expected)
