import numpy as np
import pytest
import scoringrules
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

from orcast.evaluation import scores
from orcast.models.distributions.lognormals import LogNormalMixture


def integrate_crps(cdf, outcome):
    lower_integral = integrate.quad(lambda x: cdf(x) ** 2, 0, outcome, limit=200)[0]
    return lower_integral + integrate.quad(lambda x: (1 - cdf(x)) ** 2, outcome, np.inf, limit=200)[0]


log_normal_parameters = given(st.floats(2, 6), st.floats(0.1, 1), st.floats(-3, 3))


@settings(max_examples=25)
@log_normal_parameters
def test_integrated_crps_matches_references_for_log_normal(mu, sigma, z):
    forecast, outcome = stats.lognorm(sigma, scale=np.exp(mu)), np.exp([mu + sigma * z])

    [crps] = scores.compute_integrated_crps(forecast.ppf(scores.DENSE_LEVELS)[None], outcome)

    assert crps == pytest.approx(scoringrules.crps_lognormal(outcome[0], mu, sigma), rel=2e-3)
    assert crps == pytest.approx(integrate_crps(forecast.cdf, outcome[0]), rel=2e-3)


@settings(max_examples=25)
@log_normal_parameters
def test_quantile_crps_matches_scoringrules(mu, sigma, z):
    forecast, outcome = stats.lognorm(sigma, scale=np.exp(mu)), np.exp([mu + sigma * z])
    quantiles = forecast.ppf(scores.DENSE_LEVELS)[None, scores.STANDARD_LEVEL_SLICE]

    crps = scores.compute_crps(quantiles, outcome)

    assert crps == pytest.approx(scoringrules.crps_quantile(outcome, quantiles, scores.LEVELS))


@pytest.mark.parametrize("outcome", [5, 30, 70, 400])
def test_integrated_crps_matches_quadrature_for_bimodal_mixture(outcome):
    weights, mu, sigma = np.array([0.3, 0.7]), np.array([2.5, 4.5]), np.array([0.3, 0.4])
    dense_quantiles = LogNormalMixture(weights[None], mu[None], sigma[None]).quantiles(scores.DENSE_LEVELS)
    expected = integrate_crps(lambda x: weights @ stats.norm.cdf((np.log(x) - mu) / sigma), outcome)
    assert scores.compute_integrated_crps(dense_quantiles, np.array([outcome]))[0] == pytest.approx(expected, rel=0.01)


def test_point_forecast_crps_equals_absolute_error():
    dense_quantiles, outcomes = np.full((2, len(scores.DENSE_LEVELS)), 30.0), np.array([42.0, 25.0])
    assert scores.compute_crps(dense_quantiles[:, scores.STANDARD_LEVEL_SLICE], outcomes) == pytest.approx([12, 5])
    assert scores.compute_integrated_crps(dense_quantiles, outcomes) == pytest.approx([12, 5])


CASE_VALUES = np.random.default_rng(0).normal(size=400)
CASE_IDS = np.arange(400)


def test_repeated_rows_within_case_do_not_narrow_interval():
    interval = scores.bootstrap_mean(CASE_VALUES.repeat(30), CASE_IDS.repeat(30))

    assert interval == pytest.approx(scores.bootstrap_mean(CASE_VALUES, CASE_IDS))


def test_bootstrap_interval_matches_normal_approximation():
    interval = scores.bootstrap_mean(CASE_VALUES, CASE_IDS)

    assert interval.high - interval.low == pytest.approx(2 * 1.96 * stats.sem(CASE_VALUES), rel=0.1)


def test_interval_field_is_serialized_as_object():
    class Section(scores.ReportModel):
        coverage: scores.SerializedInterval

    section = Section(coverage=scores.ConfidenceInterval(0.8, 0.7501, 0.8499).round(2))

    assert section.model_dump(mode="json") == {"coverage": {"value": 0.8, "low": 0.75, "high": 0.85}}


@pytest.mark.parametrize(("success_count", "trial_count"), [(853, 960), (0, 5), (5, 5)])
def test_proportion_uses_wilson_interval(success_count, trial_count):
    assert scores.estimate_proportion(success_count, trial_count)[1:] == pytest.approx(
        stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    )


# Two bins whose calibration errors are equal and opposite.
PROBABILITIES = np.repeat([0.0, 1.0], 10)
OUTCOMES = np.arange(20) % 10 < np.repeat([2, 8], 10)


def test_calibration_errors_of_opposite_sign_do_not_cancel():
    assert scores.compute_calibration_error(PROBABILITIES, OUTCOMES) == pytest.approx(0.2)


def test_brier_score_is_mean_squared_error():
    assert scores.compute_brier_score(PROBABILITIES, OUTCOMES) == pytest.approx(0.2)
