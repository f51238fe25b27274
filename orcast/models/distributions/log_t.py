"""The log-t distribution of durations, and the conjugate prior whose posterior predictive it is."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from orcast.common.arrays import FloatArray
from orcast.common.limits import MAX_CASE_MINUTES

_MIN_MINUTES = 1e-3


@dataclass(frozen=True)
class LogT:
    """The remaining minutes of a log-t duration, conditional on `elapsed_minutes`. Each array is (rows, 1).

    The distribution has no finite mean, so it is truncated at `MAX_CASE_MINUTES`.
    """

    degrees_of_freedom: FloatArray
    centre: FloatArray
    scale: FloatArray
    elapsed_minutes: FloatArray

    def survival(self, minutes: FloatArray) -> FloatArray:
        probability = self._compute_total_survival(
            self.elapsed_minutes + np.maximum(minutes, 0)
        ) / self._compute_total_survival(self.elapsed_minutes)
        return np.where(minutes < MAX_CASE_MINUTES, probability, 0.0)

    def quantiles(self, levels: FloatArray) -> FloatArray:
        t = -special.stdtrit(self.degrees_of_freedom, self._compute_total_survival(self.elapsed_minutes) * (1 - levels))
        total = np.exp(np.minimum(self.centre + self.scale * t, 20))
        return np.asarray(np.clip(total - self.elapsed_minutes, _MIN_MINUTES, MAX_CASE_MINUTES))

    def _compute_total_survival(self, minutes: FloatArray) -> FloatArray:
        t = (self.centre - np.log(np.maximum(minutes, _MIN_MINUTES))) / self.scale
        return np.asarray(np.maximum(special.stdtr(self.degrees_of_freedom, t), 1e-250))


class NormalInverseGammaPrior(NamedTuple):
    """A prior on log minutes. Its mean is an external estimate plus `offset`, with a pseudo-count of `weight`."""

    offset: float = 0.0
    weight: float = 1.0
    alpha: float = 3.0
    beta: float = 0.5

    def predict(self, log_estimate: FloatArray, statistics: FloatArray) -> FloatArray:
        """Return the predictive (degrees of freedom, centre, scale), from rows of (count, sum, sum of squares)."""
        count, total, sum_of_squares = statistics.T
        mean = log_estimate + self.offset
        weight = self.weight + count
        centre = (self.weight * mean + total) / weight
        alpha = self.alpha + count / 2
        beta = self.beta + np.maximum(sum_of_squares + self.weight * mean**2 - weight * centre**2, 0) / 2
        return np.column_stack([2 * alpha, centre, np.sqrt(beta * (weight + 1) / (alpha * weight))])

    @classmethod
    def fit(
        cls, log_estimate: FloatArray, group_statistics: FloatArray, log_minutes: FloatArray
    ) -> "NormalInverseGammaPrior":
        """Maximize the predictive likelihood of `log_minutes`, given leave-one-out `group_statistics`."""
        from scipy import optimize

        def build_prior(point: FloatArray) -> NormalInverseGammaPrior:
            """Decode `point`: the offset, then the logarithms of the three positive parameters."""
            return cls(float(point[0]), *np.exp(point[1:]).tolist())

        def compute_loss(point: FloatArray) -> float:
            degrees_of_freedom, centre, scale = build_prior(point).predict(log_estimate, group_statistics).T
            log_kernel = (
                (degrees_of_freedom + 1) / 2 * np.log1p(((log_minutes - centre) / scale) ** 2 / degrees_of_freedom)
            )
            negative_log_likelihood = (
                log_kernel + np.log(scale * np.sqrt(degrees_of_freedom)) + special.betaln(degrees_of_freedom / 2, 0.5)
            )
            # A weak penalty towards the default prevents an overconfident prior on a small sample.
            return float(negative_log_likelihood.sum() + 0.5 * np.square(point - default_point).sum()) / (
                len(log_minutes) + 1
            )

        offset, *positive = cls()
        default_point = np.array([offset, *np.log(positive)])
        return build_prior(
            optimize.minimize(compute_loss, default_point, bounds=[(-3, 3), (-4, 6), (0.4, 4), (-5, 5)]).x
        )
