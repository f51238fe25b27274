"""Log-normal mixtures and conditional log-normals of remaining minutes.

The tensor functions take mixture components on the last axis, and serve both training and inference.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor

from orcast.common.arrays import BoolArray, FloatArray
from orcast.models.threads import limit_torch_threads, map_in_parallel

_SQRT_HALF = math.sqrt(0.5)
_MIN_ELAPSED_MINUTES = 1e-3
_GRID_POINTS = 24
_MAX_NEWTON_STEPS = 30
_NEWTON_TOLERANCE = 1e-3  # one more step reduces the error to about its square
_CDF_PRECISION = 5e-7  # of its sum in single precision
_MAX_EXPONENT = 60  # a larger one would give subnormal numbers, which are slow to process
_MAX_TERMS_PER_CHUNK = 400_000  # sized to fit in the CPU cache


def compute_log_density(weights: Tensor, mu: Tensor, sigma: Tensor, minutes: Tensor) -> Tensor:
    """Return the log density of log(`minutes`), omitting the constant -log(2 pi) / 2."""
    z = (minutes.log().unsqueeze(-1) - mu) / sigma
    return torch.logsumexp(weights.clamp_min(1e-20).log() - sigma.log() - 0.5 * z * z, dim=-1)


def compute_cdf(weights: Tensor, mu: Tensor, sigma: Tensor, minutes: Tensor) -> Tensor:
    """Return P(remaining <= `minutes`)."""
    probabilities: Tensor = torch.special.ndtr((minutes.log().unsqueeze(-1) - mu) / sigma)
    return (weights * probabilities).sum(-1)


def compute_crps(weights: Tensor, mu: Tensor, sigma: Tensor, minutes: Tensor) -> Tensor:
    """Return the exact CRPS: E[min(X, X')] - 2 E[min(X, y)] + y, for independent X and X' and y = `minutes`.

    For independent log-normals, E[X; X < Y] = E[X] Phi((mu_y - mu_x - sigma_x^2) / sqrt(sigma_x^2 + sigma_y^2)). The
    outcome is the case sigma_y = 0. The product is taken in log space, since a large sigma would overflow E[X].
    """
    variance = sigma * sigma
    log_mean = mu + variance / 2
    # A non-positive outcome is below every sample, as is the smallest positive float.
    log_outcome = minutes.clamp_min(torch.finfo(minutes.dtype).tiny).log().unsqueeze(-1)
    z = (log_outcome - mu) / sigma
    mean_below_outcome = torch.exp(log_mean + torch.special.log_ndtr(z - sigma))
    expected_min_with_outcome = mean_below_outcome + minutes.unsqueeze(-1) * torch.special.ndtr(-z)

    gap = mu.unsqueeze(-2) - (mu + variance).unsqueeze(-1)
    pair_sigma = torch.sqrt(variance.unsqueeze(-1) + variance.unsqueeze(-2))
    mean_below_other = torch.exp(log_mean.unsqueeze(-1) + torch.special.log_ndtr(gap / pair_sigma))
    expected_min_of_pair = 2 * (mean_below_other * weights.unsqueeze(-2)).sum(-1)
    score: Tensor = minutes + (weights * (expected_min_of_pair - 2 * expected_min_with_outcome)).sum(-1)
    return score


def compute_log_remaining_quantile(
    mu: FloatArray, sigma: FloatArray, elapsed_minutes: FloatArray, level: float | FloatArray = 0.5
) -> FloatArray:
    """Return the log of the `level` quantile of remaining minutes, for a log-normal total and `elapsed_minutes`."""
    log_elapsed = np.log(np.maximum(elapsed_minutes, _MIN_ELAPSED_MINUTES))
    log_survival = special.log_ndtr((mu - log_elapsed) / sigma)
    log_total = mu - sigma * special.ndtri_exp(log_survival + np.log1p(-level))
    return np.asarray(log_elapsed + np.log(np.expm1(np.maximum(log_total - log_elapsed, 1e-9))))


@dataclass(frozen=True)
class LogNormalMixture:
    """A mixture of log-normals over remaining minutes. Each array is (rows, components)."""

    weights: FloatArray
    mu: FloatArray
    sigma: FloatArray

    @limit_torch_threads()
    def survival(self, minutes: FloatArray) -> FloatArray:
        cdf_values, _ = self._compute_cdf(torch.from_numpy(np.log(np.maximum(minutes, 1e-300))))
        return np.asarray(1 - cdf_values.clamp(0, 1).numpy())

    def quantiles(self, levels: FloatArray) -> FloatArray:
        chunk_rows = max(1, _MAX_TERMS_PER_CHUNK // (self.mu.shape[1] * len(levels)))
        chunks = [self._select_rows(slice(start, start + chunk_rows)) for start in range(0, len(self.mu), chunk_rows)]
        return np.concatenate(
            [np.empty((0, len(levels))), *map_in_parallel(lambda chunk: chunk._solve_quantiles(levels), chunks)]
        )

    def _solve_quantiles(self, levels: FloatArray) -> FloatArray:
        """Bracket each of `levels` on a grid, then refine with Newton's method."""
        target = torch.tensor(levels, dtype=torch.float64)
        lowest = (self.mu + self.sigma * special.ndtri(levels.min())).min(axis=1, keepdims=True) - 1e-6
        highest = (self.mu + self.sigma * special.ndtri(levels.max())).max(axis=1, keepdims=True) + 1e-6
        grid = torch.from_numpy(lowest + (highest - lowest) * np.linspace(0, 1, _GRID_POINTS))
        # The CDF is nearly linear on the probit scale.
        cdf_values, _ = self._compute_cdf(grid)
        grid_scores = torch.special.ndtri(cdf_values.clamp(1e-12, 1 - 1e-12))
        target_scores = torch.special.ndtri(target).repeat(len(grid), 1)
        upper_index = torch.searchsorted(grid_scores, target_scores).clamp(1, _GRID_POINTS - 1)
        low = grid.gather(1, upper_index - 1)
        high = grid.gather(1, upper_index)
        low_scores = grid_scores.gather(1, upper_index - 1)
        high_scores = grid_scores.gather(1, upper_index)
        log_quantiles = torch.lerp(
            low, high, ((target_scores - low_scores) / (high_scores - low_scores + 1e-300)).clamp(0, 1)
        )
        quantiles: FloatArray = (
            self._refine_quantiles(log_quantiles, low, high, target, _MAX_NEWTON_STEPS).exp().numpy()
        )
        order = np.argsort(levels)
        quantiles[:, order] = np.maximum.accumulate(quantiles[:, order], axis=1)
        return quantiles

    def _refine_quantiles(
        self, log_quantiles: Tensor, low: Tensor, high: Tensor, target: Tensor, max_steps: int
    ) -> Tensor:
        """Take a Newton step within [`low`, `high`], and recurse on unconverged rows up to `max_steps` times."""
        cdf_values, z = self._compute_cdf(log_quantiles)
        peak_densities = _to_float32(self.weights / self.sigma / math.sqrt(2 * math.pi)).unsqueeze(1)
        density = peak_densities.bmm(z.square_().clamp_(max=_MAX_EXPONENT).neg_().exp_()).squeeze(1).double()
        is_too_low = cdf_values < target
        low = torch.where(is_too_low, log_quantiles, low)
        high = torch.where(is_too_low, high, log_quantiles)
        step = log_quantiles + (target - cdf_values) / (density + 1e-300)
        log_quantiles = torch.where((low <= step) & (step <= high), step, (low + high) / 2)
        tolerance = (_NEWTON_TOLERANCE * target * (1 - target)).clamp(min=_CDF_PRECISION)
        is_unconverged = ((target - cdf_values).abs() > tolerance).any(dim=1)
        if max_steps > 1 and is_unconverged.any():
            log_quantiles[is_unconverged] = self._select_rows(is_unconverged.numpy())._refine_quantiles(
                log_quantiles[is_unconverged], low[is_unconverged], high[is_unconverged], target, max_steps - 1
            )
        return log_quantiles

    def _select_rows(self, rows: slice | BoolArray) -> "LogNormalMixture":
        return LogNormalMixture(self.weights[rows], self.mu[rows], self.sigma[rows])

    def _compute_cdf(self, log_minutes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the CDF, and each component's z / sqrt(2) with shape (rows, components, points)."""
        scale = _to_float32(_SQRT_HALF / self.sigma).unsqueeze(2)
        z = (log_minutes.float().unsqueeze(1) - _to_float32(self.mu).unsqueeze(2)).mul_(scale)
        return 0.5 + 0.5 * _to_float32(self.weights).unsqueeze(1).bmm(z.erf()).squeeze(1).double(), z


def _to_float32(array: FloatArray) -> Tensor:
    return torch.from_numpy(array.astype(np.float32))


@dataclass(frozen=True)
class ConditionalLogNormal:
    """The remaining minutes of a log-normal total, conditional on `elapsed_minutes`. Each array is (rows, 1)."""

    mu: FloatArray
    sigma: FloatArray
    elapsed_minutes: FloatArray

    def survival(self, minutes: FloatArray) -> FloatArray:
        elapsed_minutes = np.maximum(self.elapsed_minutes, _MIN_ELAPSED_MINUTES)
        return np.asarray(
            np.exp(
                self._compute_log_survival(elapsed_minutes + np.maximum(minutes, 0))
                - self._compute_log_survival(elapsed_minutes)
            )
        )

    def quantiles(self, levels: FloatArray) -> FloatArray:
        return np.exp(compute_log_remaining_quantile(self.mu, self.sigma, self.elapsed_minutes, levels))

    def _compute_log_survival(self, total: FloatArray) -> FloatArray:
        return np.asarray(special.log_ndtr((self.mu - np.log(total)) / self.sigma))
