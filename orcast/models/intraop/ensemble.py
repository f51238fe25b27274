"""Pools the LSTM members, the feed-forward network and, for out-of-distribution cases, the preoperative estimate.

A mixture is a tensor of shape (rows, 3, components) that holds the weights, mus and sigmas.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from scipy.special import ndtr
from torch import Tensor

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.distributions.lognormals import ConditionalLogNormal, LogNormalMixture, compute_cdf, compute_crps
from orcast.models.forecaster import RemainingTimeDistribution
from orcast.models.intraop.batch import (
    SHRINKAGE_COLUMN,
    SIGMA_COLUMN,
    TOTAL_COLUMN,
    InputBatch,
    compute_log_remaining_minutes,
)
from orcast.models.intraop.dataset import TrainingBatch, TrainingExample, build_training_batches
from orcast.models.intraop.feed_forward import MAIN_COMPONENT_COUNT, FeedForwardForecaster
from orcast.models.intraop.lstm import Architecture, LstmNetwork
from orcast.models.intraop.vocabulary import Vocabulary
from orcast.models.storage.serialization import StoredComponent

_MAX_POOL_EXAMPLES = 4_000
_WEIGHT_GRID = np.linspace(0, 1, 11)
_MIN_PRIOR_WEIGHT = 0.35
_CASES_FOR_HALF_LSTM_WEIGHT = 500  # at this size, the LSTM members' prior weight is half of its limit
_WEIGHT_PRIOR_CASES = 150  # the pseudo-count of the prior weight
_SCALE_FACTOR_GRID = np.geomspace(0.8, 3, 67)
_NOMINAL_COVERAGE = 0.8
# The prior scale factor is 1 + this / sqrt(case count).
_PRIOR_SCALE_COEFFICIENT = 1.7
_SCALE_PRIOR_CASES = 100  # the pseudo-count of the prior scale factor
_TARGET_COVERAGE = 0.79  # for a single replica; pooling widens the interval slightly

# A three-point Gauss-Hermite mixture approximates a smooth distribution. Nodes and width are normal scores.
_NODE_WIDTH = 0.6
_NODES = math.sqrt(3 * (1 - _NODE_WIDTH**2)) * np.array([-1.0, 0.0, 1.0])
_NODE_WEIGHTS = np.array([1, 4, 1]) / 6

POOL_COMPONENT_COUNT = MAIN_COMPONENT_COUNT + 1 + len(_NODES)  # in addition to the members' components


class LinearPool(StoredComponent):
    """The feed-forward network, its weight in the forecast, and the factor that scales its spread in log minutes."""

    feed_forward: Annotated[FeedForwardForecaster, Field(alias="snapshot")]
    feed_forward_weight: Annotated[float, Field(alias="share")]
    scale_factor: Annotated[float, Field(alias="stretch")]

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        feed_forward: FeedForwardForecaster,
        members: Sequence[LstmNetwork],
        examples: Sequence[TrainingExample],
        vocabulary: Vocabulary,
        *,
        only_members_pretrained: bool,
    ) -> "LinearPool":
        """Estimate the weight and the scale factor from out-of-fold forecasts.

        The LSTM members are not rescaled, because early stopping on held-out patients already calibrates them.
        """
        validation_batches = list(
            build_training_batches(examples[-_MAX_POOL_EXAMPLES:], vocabulary, np.random.default_rng(0))
        )
        feed_forward_mixtures = [
            feed_forward.forecast_out_of_fold(training_batch.inputs, training_batch.folds, vocabulary)
            for training_batch in validation_batches
        ]
        remaining_minutes = torch.cat(
            [training_batch.remaining_minutes for training_batch in validation_batches]
        ).double()
        scale_factor = _shrink_scale_factor(
            _find_scale_factor(torch.cat(feed_forward_mixtures), remaining_minutes), len(examples)
        )
        if not members:
            return cls(feed_forward=feed_forward, feed_forward_weight=1, scale_factor=scale_factor)

        small_sample_weight = (
            0
            if only_members_pretrained
            else _CASES_FOR_HALF_LSTM_WEIGHT / (_CASES_FOR_HALF_LSTM_WEIGHT + len(examples))
        )
        prior = _MIN_PRIOR_WEIGHT + (1 - _MIN_PRIOR_WEIGHT) * small_sample_weight
        case_count = sum(example.fold < len(members) for example in examples[-_MAX_POOL_EXAMPLES:])
        best_weight = _find_best_weight(
            members, validation_batches, [_scale_spread(mixture, scale_factor) for mixture in feed_forward_mixtures]
        )
        weight = (case_count * best_weight + _WEIGHT_PRIOR_CASES * prior) / (case_count + _WEIGHT_PRIOR_CASES)
        return cls(feed_forward=feed_forward, feed_forward_weight=weight, scale_factor=scale_factor)

    def forecast(self, member_mixtures: Sequence[Tensor], batch: InputBatch, vocabulary: Vocabulary) -> Tensor:
        feed_forward_mixture = self.feed_forward.forecast(batch, vocabulary)
        network_mixture = _scale_spread(feed_forward_mixture, self.scale_factor)
        if member_mixtures:
            network_mixture = _mix_pair(mix_equally(member_mixtures), network_mixture, self.feed_forward_weight)
        # For an out-of-distribution case, the preoperative estimate replaces the networks until the case is ending.
        shrinkage_weight = batch.estimate[:, SHRINKAGE_COLUMN] * (
            1 - _compute_ending_confidence(feed_forward_mixture, batch, self.feed_forward.max_case_minutes)
        )
        return _mix_pair(network_mixture, _build_preop_mixture(batch), shrinkage_weight[:, None])


def mix_equally(forecasts: Sequence[Tensor]) -> Tensor:
    """Return the equally weighted mixture of `forecasts`."""
    return _scale_weights(torch.cat(list(forecasts), dim=2), 1 / len(forecasts))


def _mix_pair(first: Tensor, second: Tensor, second_weight: float | Tensor) -> Tensor:
    return torch.cat([_scale_weights(first, 1 - second_weight), _scale_weights(second, second_weight)], dim=2)


def _scale_weights(mixture: Tensor, weight: float | Tensor) -> Tensor:
    weights, mu, sigma = mixture.unbind(1)
    return torch.stack([weight * weights, mu, sigma], dim=1)


def _scale_spread(mixture: Tensor, scale_factor: float) -> Tensor:
    """Multiply the deviation of log minutes from their mean by `scale_factor`."""
    weights, mu, sigma = mixture.unbind(1)
    mean = (weights * mu).sum(dim=1, keepdim=True)
    return torch.stack([weights, mean + scale_factor * (mu - mean), scale_factor * sigma], dim=1)


def _build_preop_mixture(batch: InputBatch) -> Tensor:
    """Approximate the preoperative estimate, conditional on the elapsed time, by a mixture."""
    log_total = batch.estimate[:, [TOTAL_COLUMN]].numpy()
    sigma = batch.estimate[:, [SIGMA_COLUMN]].numpy()
    elapsed = batch.elapsed_minutes[:, None].numpy()

    def compute_log_quantiles(normal_scores: FloatArray) -> FloatArray:
        return compute_log_remaining_minutes(log_total, sigma, elapsed, ndtr(normal_scores))

    low = compute_log_quantiles(_NODES - _NODE_WIDTH)
    high = compute_log_quantiles(_NODES + _NODE_WIDTH)
    weights = np.broadcast_to(_NODE_WEIGHTS, low.shape)
    return torch.from_numpy(np.stack([weights, (low + high) / 2, (high - low) / 2], axis=1))


def _compute_ending_confidence(feed_forward_mixture: Tensor, batch: InputBatch, max_case_minutes: float) -> Tensor:
    """Return the confidence that each case is ending. Beyond the training range, only the procedure finish counts."""
    weights, _, _ = feed_forward_mixture.unbind(1)
    probability = weights[:, MAIN_COMPONENT_COUNT:].sum(dim=1)
    is_in_training_range = batch.estimate[:, TOTAL_COLUMN] + batch.estimate[:, SIGMA_COLUMN] < math.log(
        max_case_minutes
    )
    return torch.where(batch.is_emerging, 1.0, torch.where(is_in_training_range, probability**2, 0.0))


def _find_scale_factor(forecasts: Tensor, remaining_minutes: Tensor) -> float:
    """Return the smallest scale factor at which the central interval reaches `_TARGET_COVERAGE`."""
    for scale_factor in _SCALE_FACTOR_GRID.tolist():
        weights, mu, sigma = _scale_spread(forecasts, scale_factor).unbind(1)
        level = compute_cdf(weights, mu, sigma, remaining_minutes)
        is_inside = (level - 0.5).abs() <= _NOMINAL_COVERAGE / 2
        if is_inside.double().mean() >= _TARGET_COVERAGE:
            return float(scale_factor)
    return float(_SCALE_FACTOR_GRID[-1])


def _shrink_scale_factor(measured_factor: float, case_count: int) -> float:
    """Shrink `measured_factor` towards a prior for `case_count`, since one outlier can dominate a small sample."""
    prior = 1 + _PRIOR_SCALE_COEFFICIENT / math.sqrt(case_count)
    return float(prior * (measured_factor / prior) ** (case_count / (case_count + _SCALE_PRIOR_CASES)))


def _find_best_weight(
    members: Sequence[LstmNetwork], validation_batches: list[TrainingBatch], feed_forward_mixtures: list[Tensor]
) -> float:
    """Return the feed-forward weight that minimizes CRPS on each member's held-out patients."""
    errors = np.zeros(len(_WEIGHT_GRID))
    for training_batch, feed_forward_mixture in zip(validation_batches, feed_forward_mixtures, strict=True):
        for fold, member in enumerate(members):
            is_held_out = training_batch.folds == fold
            member_mixture, _ = member(training_batch.inputs)
            for index, weight in enumerate(_WEIGHT_GRID.tolist()):
                weights, mu, sigma = _mix_pair(
                    member_mixture[is_held_out], feed_forward_mixture[is_held_out], weight
                ).unbind(1)
                errors[index] += float(
                    compute_crps(weights, mu, sigma, training_batch.remaining_minutes[is_held_out]).sum()
                )
    return float(_WEIGHT_GRID[errors.argmin()])


@dataclass(frozen=True)
class Ensemble:
    """A model's intraoperative networks.

    Attributes:
        architecture: The type and size of the members.
        vocabulary: The input names.
        members: The LSTM networks. There are none if the records have only a few event types.
        pool: Adds the feed-forward network. It is None for the published preset and for models of release 0.1.0.
    """

    architecture: Architecture
    vocabulary: Vocabulary
    members: Sequence[LstmNetwork]
    pool: LinearPool | None

    def __post_init__(self) -> None:
        # Whatever is not computed in tiles is in double precision, so that no forecast depends on its batch.
        for member in self.members:
            member.double().eval()

    @property
    def component_count(self) -> int:
        """The number of log-normal components in a forecast."""
        head_count = 1 if self.architecture.is_published else 2
        member_component_count = len(self.members) * head_count * self.architecture.component_count
        return member_component_count + (POOL_COMPONENT_COUNT if self.pool else 0)

    def run_batch(self, batch: InputBatch, initial_states: Tensor, step_counts: IndexArray) -> tuple[Tensor, Tensor]:
        """Return each forecast's mixture, and the members' final states with shape (members, 2, cases, width)."""
        forecasts = []
        final_states = torch.empty_like(initial_states)
        for index, member in enumerate(self.members):
            forecast, final_states[index] = member(batch, initial_states[index], step_counts)
            forecasts.append(forecast)
        if self.pool is None:
            return mix_equally(forecasts), final_states
        return self.pool.forecast(forecasts, batch, self.vocabulary), final_states

    def build_distribution(self, parameters: FloatArray, elapsed_minutes: FloatArray) -> RemainingTimeDistribution:
        weights, mu, sigma = parameters.swapaxes(0, 1).copy()
        if self.architecture.is_published:
            return ConditionalLogNormal(mu, sigma, elapsed_minutes[:, None])
        return LogNormalMixture(weights, mu, sigma)
