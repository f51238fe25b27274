import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from orcast.models.distributions.lognormals import (
    ConditionalLogNormal,
    LogNormalMixture,
    compute_crps,
    compute_log_density,
)
from orcast.schemas.forecasts import QUANTILE_LEVELS

LEVELS = np.array(QUANTILE_LEVELS)
mixture_components = st.lists(
    st.tuples(st.floats(0.01, 1), st.floats(-1, 7), st.floats(0.08, 1.5)), min_size=1, max_size=12
)


def build_mixture(components):
    weights, mu, sigma = np.array(components).T[:, None].copy()
    return LogNormalMixture(weights / weights.sum(), mu, sigma)


def compute_reference_cdf(mixture, minutes):
    return stats.lognorm.cdf(np.reshape(minutes, (-1, 1)), mixture.sigma, scale=np.exp(mixture.mu)) @ mixture.weights[0]


def to_tensors(mixture, minutes):
    return map(torch.from_numpy, (mixture.weights, mixture.mu, mixture.sigma, np.array([minutes], float)))


@given(mixture_components)
@example([(1.0, 0.0, 0.085), (0.5, 4.0, 1.0)])
def test_mixture_quantiles_invert_cdf(components):
    mixture = build_mixture(components)

    quantiles = mixture.quantiles(LEVELS)

    assert (np.diff(quantiles) >= 0).all()
    np.testing.assert_allclose(compute_reference_cdf(mixture, quantiles), LEVELS, atol=1e-4)
    np.testing.assert_allclose(mixture.survival(quantiles)[0], 1 - compute_reference_cdf(mixture, quantiles), atol=2e-6)


@given(mixture_components, st.sampled_from([0.01, 1, 45, 3000, 1e6]))
def test_crps_matches_numerical_integral(components, outcome):
    mixture = build_mixture(components)
    lower_grid, upper_grid = (
        np.linspace(*bounds, 20_001) for bounds in ((-12, np.log(outcome)), (np.log(outcome), 20))
    )
    integral = np.trapezoid(compute_reference_cdf(mixture, np.exp(lower_grid)) ** 2 * np.exp(lower_grid), lower_grid)
    integral += np.trapezoid(
        (1 - compute_reference_cdf(mixture, np.exp(upper_grid))) ** 2 * np.exp(upper_grid), upper_grid
    )

    assert compute_crps(*to_tensors(mixture, outcome)).item() == pytest.approx(integral, rel=1e-4)


@pytest.mark.parametrize("sigma", [0.3, 5, 12, 30, 45])
@pytest.mark.parametrize("outcome", [-20.0, 0.0, 60.0])
def test_crps_is_accurate_for_extreme_parameters(sigma, outcome):
    log_minutes, step = np.linspace(-30, 1400, 400_001, retstep=True)
    z = (log_minutes - 4) / sigma
    log_cdf_error = np.where(log_minutes < np.log(max(outcome, 1e-300)), stats.norm.logcdf(z), stats.norm.logsf(z))
    integral = np.exp(2 * log_cdf_error + log_minutes).sum() * step + max(-outcome, 0)

    assert compute_crps(*to_tensors(build_mixture([(1.0, 4.0, sigma)]), outcome)).item() == pytest.approx(
        integral, rel=5e-3
    )


def test_log_density_matches_normal_mixture_of_log_minutes():
    mixture = build_mixture([(1, 3, 0.5), (3, 4, 0.2)])
    expected = np.log(stats.norm.pdf(np.log(40), [3, 4], [0.5, 0.2]) @ [0.25, 0.75] * np.sqrt(2 * np.pi))

    assert compute_log_density(*to_tensors(mixture, 40)).item() == pytest.approx(expected)


@given(st.floats(2, 6), st.floats(0.05, 1.5), st.floats(0, 2880))
def test_conditional_log_normal_quantiles_are_valid_for_any_elapsed_time(mu, sigma, elapsed):
    total = ConditionalLogNormal(*np.reshape([mu, sigma, elapsed], (3, 1, 1)))

    quantiles = total.quantiles(LEVELS)

    assert quantiles[0, 0] > 0
    assert (np.diff(quantiles) > 0).all()
    np.testing.assert_allclose(total.survival(quantiles)[0], 1 - LEVELS, atol=1e-3)
