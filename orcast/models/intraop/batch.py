"""Network input batches: step features, the encoded booking, and progress relative to the preoperative estimate."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.distributions.lognormals import compute_log_remaining_quantile
from orcast.models.intraop.features import StepFeatures
from orcast.models.intraop.vocabulary import Vocabulary, extract_categories, extract_subwords
from orcast.models.preop.estimates import PreopEstimates
from orcast.models.preop.phases import PHASE_SIGMA_FACTOR
from orcast.schemas.records import CaseRecord

# The columns of an estimate: log minutes of the total and of each phase, the total's sigma, log booked minutes or NaN,
# the shrinkage weight, and the procedure statistics.
TOTAL_COLUMN, INDUCTION_COLUMN, SURGERY_COLUMN, EMERGENCE_COLUMN, SIGMA_COLUMN, BOOKED_COLUMN, SHRINKAGE_COLUMN = range(
    7
)
PROCEDURE_COLUMNS = slice(SHRINKAGE_COLUMN + 1, None)
LOG_MINUTES_COLUMNS = slice(TOTAL_COLUMN, EMERGENCE_COLUMN + 1)

PROGRESS_FEATURE_COUNT = 14
ANCHOR_COLUMN = slice(0, 1)  # of the progress features
TYPICAL_LOG_MINUTES = 4.5
_SHORT_PHASE_SIGMA = 0.5
_MAX_Z_SCORE = 2.5  # the log-normal tail is too thin beyond this, so remaining time then grows with elapsed time


@dataclass(frozen=True, slots=True)
class BookingContext:
    """An encoded booking. `categories` and `subwords` are vocabulary indices."""

    categories: list[int]
    subwords: list[int]
    estimate: FloatArray
    is_out_of_distribution: bool = False


def build_booking_contexts(
    bookings: Sequence[CaseRecord], estimates: PreopEstimates, vocabulary: Vocabulary
) -> list[BookingContext]:
    categories = vocabulary.indices["categories"]
    subwords = vocabulary.indices["subwords"]
    log_booked = np.log([booking.scheduled_minutes or np.nan for booking in bookings])
    sigma = np.clip(estimates.log_sigma, 0.05, 1.5)
    rows = np.column_stack(
        [estimates.log_minutes, sigma, log_booked, estimates.shrinkage_weight, estimates.procedure_features]
    )
    return [
        BookingContext(
            categories=[categories[name] for name in extract_categories(booking) if name in categories],
            subwords=[subwords[name] for name in extract_subwords(booking) if name in subwords],
            estimate=rows[row],
            is_out_of_distribution=bool(estimates.is_out_of_distribution[row]),
        )
        for row, booking in enumerate(bookings)
    ]


def compute_progress_features(
    estimate: FloatArray, elapsed: FloatArray, timer_minutes: FloatArray, vocabulary: Vocabulary
) -> FloatArray:
    """Return a row per forecast. Column 0 is the anchor: a baseline log remaining time, which a head corrects."""
    total, induction, surgery, emergence, sigma = estimate[:, : SIGMA_COLUMN + 1].T
    surgery_elapsed = get_minutes_since_event("procedure_start", timer_minutes, vocabulary)
    emergence_elapsed = get_minutes_since_event("procedure_finish", timer_minutes, vocabulary)
    has_surgery_started = surgery_elapsed >= 0

    total_z, total_remaining = _compute_phase_progress(total, sigma, elapsed)
    surgery_z, surgery_remaining = _compute_phase_progress(surgery, PHASE_SIGMA_FACTOR * sigma, surgery_elapsed)
    _, emergence_remaining = _compute_phase_progress(
        emergence, np.full_like(sigma, _SHORT_PHASE_SIGMA), emergence_elapsed
    )
    phase_remaining = np.where(has_surgery_started, np.logaddexp(surgery_remaining, emergence), total_remaining)
    anchor = np.where(emergence_elapsed >= 0, emergence_remaining, phase_remaining)

    # The offsets and factors scale the columns to similar magnitudes.
    log_durations = np.column_stack([total_remaining, total, surgery, np.log1p(elapsed), induction + 1, emergence + 2])
    induction_elapsed = np.maximum(elapsed - np.maximum(surgery_elapsed, 0), 0)
    return np.column_stack(
        [
            anchor - TYPICAL_LOG_MINUTES,
            np.clip(log_durations - TYPICAL_LOG_MINUTES, -4, 2.5),
            4 * (sigma - 0.35),
            total_z / 2,
            np.minimum(elapsed / np.exp(total), 3),
            np.where(has_surgery_started, surgery_z / 2, 0),
            np.where(has_surgery_started, np.minimum(surgery_elapsed / np.exp(surgery), 3), 0),
            np.clip(np.log1p(induction_elapsed) - induction, -1.5, 1.5),
            np.minimum(elapsed / 240, 3),
        ]
    )


def get_minutes_since_event(event: str, timer_minutes: FloatArray, vocabulary: Vocabulary) -> FloatArray:
    """Return the minutes since `event`; -1 before it occurs, or if `vocabulary` has no timer for it."""
    timer_index = vocabulary.indices["timers"].get(f"event:{event}")
    return np.full(len(timer_minutes), -1.0) if timer_index is None else timer_minutes[:, timer_index]


def _compute_phase_progress(
    mu: FloatArray, sigma: FloatArray, elapsed_minutes: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the z-score of `elapsed_minutes` under a log-normal phase, and its log median remaining minutes."""
    log_elapsed = np.log(np.maximum(elapsed_minutes, 0.5))
    return np.clip((log_elapsed - mu) / sigma, -5, _MAX_Z_SCORE), compute_log_remaining_minutes(
        mu, sigma, elapsed_minutes
    )


def compute_log_remaining_minutes(
    mu: FloatArray, sigma: FloatArray, elapsed_minutes: FloatArray, level: float | FloatArray = 0.5
) -> FloatArray:
    """Return the log `level` quantile of a log-normal phase's remaining minutes, capping z at `_MAX_Z_SCORE`."""
    log_elapsed = np.log(np.maximum(elapsed_minutes, 0.5))
    return compute_log_remaining_quantile(
        np.maximum(mu, log_elapsed - _MAX_Z_SCORE * sigma), sigma, np.exp(log_elapsed), level
    )


class EmbeddingBagInput(NamedTuple):
    """The concatenated vocabulary indices of all cases, and the offset of each case."""

    indices: Tensor
    offsets: Tensor

    @classmethod
    def from_bags(cls, bags: list[list[int]]) -> "EmbeddingBagInput":
        indices = list(chain.from_iterable(bags))
        offsets = list(accumulate(map(len, bags[:-1]), initial=0))
        return cls(torch.tensor(indices, dtype=torch.long), torch.tensor(offsets))


@dataclass(slots=True)
class InputBatch:
    """The steps of several cases, and the steps at which to forecast. All ensemble members share one batch."""

    step_inputs: Tensor  # (cases, steps, inputs), always float32
    token_indices: Tensor
    token_values: Tensor
    categories: EmbeddingBagInput
    subwords: EmbeddingBagInput
    forecast_inputs: Tensor  # (forecasts, inputs): the inputs at each forecast's step
    # The remaining fields have one row per forecast.
    case_indices: Tensor
    step_indices: Tensor
    presence: Tensor
    elapsed_minutes: Tensor
    estimate: Tensor
    progress: Tensor
    is_emerging: Tensor  # the procedure has finished

    @property
    def anchor(self) -> Tensor:
        """A column of baseline log remaining minutes, which a network corrects."""
        return self.progress[:, ANCHOR_COLUMN] + TYPICAL_LOG_MINUTES

    @classmethod
    def from_features(
        cls,
        features: StepFeatures,
        contexts: Sequence[BookingContext],
        case_indices: IndexArray,
        step_indices: IndexArray,
        estimate: FloatArray,
        vocabulary: Vocabulary,
        dtype: torch.dtype,
    ) -> "InputBatch":
        """Build a batch. `case_indices`, `step_indices` and `estimate` have one row per forecast."""
        flat_indices = np.ravel_multi_index((case_indices, step_indices), features.elapsed_minutes.shape)
        elapsed = features.elapsed_minutes[case_indices, step_indices]

        def to_tensor(array: FloatArray) -> Tensor:
            return torch.from_numpy(array).to(dtype)

        def select_forecast_steps(series: FloatArray) -> FloatArray:
            return series.reshape(len(series), features.elapsed_minutes.size).take(flat_indices, axis=1)

        timer_minutes = select_forecast_steps(features.timer_minutes).T
        step_inputs = torch.from_numpy(features.inputs).float().flatten(1).T.contiguous()
        return cls(
            step_inputs=step_inputs.unflatten(0, features.elapsed_minutes.shape),
            token_indices=torch.from_numpy(features.token_indices),
            token_values=to_tensor(features.token_values),
            categories=EmbeddingBagInput.from_bags([context.categories for context in contexts]),
            subwords=EmbeddingBagInput.from_bags([context.subwords for context in contexts]),
            forecast_inputs=step_inputs.index_select(0, torch.from_numpy(flat_indices)),
            case_indices=torch.from_numpy(case_indices),
            step_indices=torch.from_numpy(step_indices),
            presence=to_tensor(select_forecast_steps(features.presence).T),
            elapsed_minutes=to_tensor(elapsed),
            estimate=to_tensor(estimate),
            progress=to_tensor(compute_progress_features(estimate, elapsed, timer_minutes, vocabulary)),
            is_emerging=torch.from_numpy(get_minutes_since_event("procedure_finish", timer_minutes, vocabulary) >= 0),
        )
