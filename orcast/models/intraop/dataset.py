"""Builds training batches from finished cases, with the same windows and features as inference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray
from orcast.common.time import MINUTE
from orcast.models.forecaster import build_scoring_requests, build_tick_times
from orcast.models.intraop.augmentation import augment_batch
from orcast.models.intraop.batch import LOG_MINUTES_COLUMNS, SIGMA_COLUMN, BookingContext, InputBatch
from orcast.models.intraop.features import build_initial_feature_state, compute_features
from orcast.models.intraop.vocabulary import Vocabulary
from orcast.models.intraop.windows import ChartWindow, collect_windows, compute_window_origin
from orcast.schemas.records import Span

SCORING_STRIDE_MINUTES = 4  # adjacent minutes are nearly redundant
_BOOKING_DROPOUT_PROBABILITY = 0.03
_ESTIMATE_NOISE_SIGMA = 0.03
_MAX_STEPS_PER_GROUP = 20_000
_GROUP_OVERHEAD_STEPS = 1_500  # the fixed cost of one more forward pass, in padded steps


@dataclass(frozen=True, slots=True)
class TrainingExample:
    """One state interval of a case. An entry that is corrected later keeps its original value in this interval."""

    window: ChartWindow
    first_scored_step: int
    stop: float
    context: BookingContext
    fold: int

    @property
    def scored_step_count(self) -> int:
        return self.window.step_count - self.first_scored_step

    @property
    def minutes(self) -> float:
        return (self.stop - self.window.start) / MINUTE


@dataclass(frozen=True, slots=True)
class TrainingBatch:
    """Network inputs, with each forecast's target and patient fold."""

    inputs: InputBatch
    remaining_minutes: Tensor
    folds: Tensor


def build_examples(case: PastCase, span: Span, context: BookingContext, fold: int) -> Iterator[TrainingExample]:
    for request in build_scoring_requests(case, span, build_tick_times(case.start, case.stop)):
        after = compute_window_origin(case.chart, span, float(request.timestamps[0]))
        last_time = float(request.timestamps[-1])
        window = ChartWindow(case.chart, request.start, after, until=last_time, as_of=last_time, is_initial=True)
        yield TrainingExample(window, window.step_count - len(request.timestamps), case.stop, context, fold)


def build_training_batches(
    examples: Sequence[TrainingExample],
    vocabulary: Vocabulary,
    rng: np.random.Generator,
    unbooked_context: BookingContext | None = None,
    stride_minutes: int = SCORING_STRIDE_MINUTES,
) -> Iterator[TrainingBatch]:
    """Yield `examples` in groups of similar length, with a forecast every `stride_minutes`.

    If `unbooked_context` is given, the data is augmented, and that context replaces some bookings.
    """
    for group in _group_by_length(sorted(examples, key=lambda example: -example.window.step_count)):
        window_batch = collect_windows([example.window for example in group], vocabulary)
        contexts = [example.context for example in group]
        if unbooked_context:
            window_batch = augment_batch(window_batch, len(vocabulary.signals), rng)
            contexts = [
                unbooked_context if rng.random() < _BOOKING_DROPOUT_PROBABILITY else context for context in contexts
            ]
        features, _ = compute_features(
            window_batch, np.tile(build_initial_feature_state(vocabulary), (len(group), 1)), vocabulary
        )
        steps_by_case = [
            np.arange(example.first_scored_step + rng.integers(stride_minutes), step_count, stride_minutes)
            for example, step_count in zip(group, window_batch.step_counts, strict=True)
        ]
        case_indices = np.repeat(np.arange(len(group)), list(map(len, steps_by_case)))
        step_indices = np.concatenate(steps_by_case)
        estimate = np.array([context.estimate for context in contexts])[case_indices]
        if unbooked_context:
            _add_estimate_noise(estimate, rng)
        remaining_minutes = (
            np.array([example.minutes for example in group])[case_indices]
            - window_batch.step_minutes[case_indices, step_indices]
        )
        yield TrainingBatch(
            inputs=InputBatch.from_features(
                features, contexts, case_indices, step_indices, estimate, vocabulary, torch.float32
            ),
            remaining_minutes=torch.from_numpy(np.maximum(remaining_minutes, 0.01)).float(),
            folds=torch.tensor([example.fold for example in group])[case_indices],
        )


def _add_estimate_noise(estimate: FloatArray, rng: np.random.Generator) -> None:
    """Add noise to `estimate` in place, since exact values would identify the case."""
    estimate[:, LOG_MINUTES_COLUMNS] += rng.normal(0, _ESTIMATE_NOISE_SIGMA, estimate[:, LOG_MINUTES_COLUMNS].shape)
    estimate[:, SIGMA_COLUMN] *= rng.lognormal(0, 2 * _ESTIMATE_NOISE_SIGMA, len(estimate))


def _group_by_length(longest_first: list[TrainingExample]) -> Iterator[list[TrainingExample]]:
    """Yield groups, starting a new one when padding the remainder would cost more than another forward pass."""
    group: list[TrainingExample] = []
    for index, example in enumerate(longest_first):
        if group:
            max_step_count = group[0].window.step_count
            remaining_slots = min(len(longest_first) - index, _MAX_STEPS_PER_GROUP // max_step_count)
            padding_saved = (max_step_count - example.window.step_count) * remaining_slots
            is_full = max_step_count * (len(group) + 1) > _MAX_STEPS_PER_GROUP
            if is_full or padding_saved > 2 * _GROUP_OVERHEAD_STEPS:
                yield group
                group = []
        group.append(example)
    if group:
        yield group
