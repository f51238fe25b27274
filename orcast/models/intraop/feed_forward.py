"""The feed-forward network, which forecasts from the current minute's features only.

It is cheap to train, so it has one replica per patient fold. The replicas' out-of-fold errors calibrate the forecast's
width. It dominates the ensemble for small training sets, and is the only network if the records have only milestones.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from orcast.common.progress import track_progress
from orcast.models.intraop.batch import PROCEDURE_COLUMNS, PROGRESS_FEATURE_COUNT, BookingContext, InputBatch
from orcast.models.intraop.dataset import TrainingExample, build_training_batches
from orcast.models.intraop.features import (
    FEATURES_PER_SIGNAL,
    FEATURES_PER_TIMER,
    LEVEL_FEATURES,
    PRESENCE_FEATURE_COUNT,
    RECENCY_FEATURE,
)
from orcast.models.intraop.heads import (
    INITIAL_ENDING_LOGIT,
    compute_mixture_loss,
    compute_mixture_parameters,
    widen_beyond_training_range,
)
from orcast.models.intraop.tiles import apply_linear
from orcast.models.intraop.vocabulary import Vocabulary
from orcast.models.optimizer import minimize_loss
from orcast.models.preop.derived_features import PROCEDURE_FEATURE_COUNT
from orcast.models.storage.serialization import StoredArray, StoredComponent

REPLICA_COUNT = 5
MAIN_COMPONENT_COUNT = 2
OUTPUT_SIZE = 3 * (MAIN_COMPONENT_COUNT + 1)

# Stored layer names. "precedents" holds the procedure statistics, and "clocks" the timer features.
_INPUT_BLOCKS = ("precedents", "progress", "signals", "clocks", "latest")

Layers = Mapping[str, Tensor]

_HIDDEN_SIZE = 64
_MAX_TABLE_CELLS = 25_000_000
_MIN_TABLE_ROWS = 20_000  # a small data set is repeated, with different augmentation, to approach this size
_MAX_REPEATS = 4
_MAX_LEARNING_RATE = 6e-3
_FINE_TUNING_LEARNING_RATE = 2e-3
# The learning rate is at most this divided by the input count, since many inputs would otherwise overfit quickly.
_TOTAL_LEARNING_RATE = 0.55
_WEIGHT_DECAY = 0.1

# Input noise prevents memorization of patients. Signal levels are the most identifying, and get the most noise.
_MIN_NOISE = 0.06
_SMALL_SAMPLE_NOISE = 0.2
_CASES_FOR_HALF_NOISE = 100
_PROCEDURE_NOISE = 0.25
_SIGNAL_NOISE = 0.2
_LEVEL_NOISE = 0.8
_NOISE_BUFFER_SIZE = 2**20


def get_input_sizes(vocabulary: Vocabulary) -> dict[str, int]:
    """Return the size of each block of `build_inputs`, in order. Each has its own weights, which can grow."""
    return {
        "precedents": PROCEDURE_FEATURE_COUNT,
        "progress": PROGRESS_FEATURE_COUNT + PRESENCE_FEATURE_COUNT + 1,
        "signals": FEATURES_PER_SIGNAL * len(vocabulary.signals),
        "clocks": FEATURES_PER_TIMER * len(vocabulary.timers),
        "latest": len(vocabulary.timers),
    }


def build_inputs(batch: InputBatch, vocabulary: Vocabulary) -> Tensor:
    """Return a row per forecast. The last block flags the most recently started timer, such as the current phase."""
    step_inputs = batch.forecast_inputs
    first_timer_column = step_inputs.shape[1] - FEATURES_PER_TIMER * len(vocabulary.timers)
    recency = step_inputs[:, first_timer_column + RECENCY_FEATURE :: FEATURES_PER_TIMER]
    max_recency = functional.pad(recency, (1, 0), value=1e-6).amax(dim=1, keepdim=True)
    blocks = [
        batch.estimate[:, PROCEDURE_COLUMNS],
        batch.progress.clamp(max=3),
        batch.presence,
        step_inputs,
        recency == max_recency,
    ]
    return torch.cat([block.float() for block in blocks], dim=1)


def compute_outputs(layers: Layers, inputs: Tensor) -> Tensor:
    """Return shape (rows, `OUTPUT_SIZE`), with a leading replica axis if `layers` and `inputs` have one."""
    input_weights = torch.cat([layers[block] for block in _INPUT_BLOCKS], dim=-2)
    hidden = functional.gelu(apply_linear(inputs, input_weights, layers["first bias"]))
    hidden = functional.gelu(apply_linear(hidden, layers["hidden"], layers["hidden bias"]))
    return apply_linear(hidden, layers["output"], layers["output bias"])


def convert_to_mixture(outputs: Tensor, anchor: Tensor) -> Tensor:
    logits, shift, spread = outputs[..., :-3].chunk(3, dim=-1)
    component_offsets = torch.linspace(-0.3, 0.3, MAIN_COMPONENT_COUNT)
    ending_logit, ending_shift, ending_spread = outputs[..., -3:].chunk(3, dim=-1)
    main_outputs = (logits, shift + component_offsets, spread)
    return compute_mixture_parameters(
        main_outputs, (ending_logit + INITIAL_ENDING_LOGIT, ending_shift, ending_spread), anchor
    )


class FeedForwardForecaster(StoredComponent):
    """The trained weights by layer name. The first axis of each is the replica."""

    weights: dict[str, StoredArray]
    max_case_minutes: Annotated[float, Field(alias="longest")]  # the duration of the longest training case

    @cached_property
    def _layers_by_replica(self) -> list[Layers]:
        return [
            {name: torch.tensor(weight[replica]) for name, weight in self.weights.items()}
            for replica in range(REPLICA_COUNT)
        ]

    def _compute_replica_outputs(self, batch: InputBatch, vocabulary: Vocabulary) -> Tensor:
        inputs = build_inputs(batch, vocabulary)
        return torch.stack([compute_outputs(layers, inputs) for layers in self._layers_by_replica]).double()

    def forecast(self, batch: InputBatch, vocabulary: Vocabulary) -> Tensor:
        """Return each forecast's mixture parameters, from the mean of the replicas' outputs."""
        outputs = self._compute_replica_outputs(batch, vocabulary).mean(dim=0)
        parameters = convert_to_mixture(outputs, batch.anchor).to(batch.anchor.dtype)
        return widen_beyond_training_range(
            parameters, MAIN_COMPONENT_COUNT, batch.anchor, batch.elapsed_minutes / self.max_case_minutes
        )

    def forecast_out_of_fold(self, batch: InputBatch, folds: Tensor, vocabulary: Vocabulary) -> Tensor:
        """Return mixture parameters for training cases, each from the replica that excluded its fold."""
        outputs = self._compute_replica_outputs(batch, vocabulary)
        return convert_to_mixture(outputs[folds % REPLICA_COUNT, torch.arange(len(folds))], batch.anchor)


class _TrainingTable(NamedTuple):
    inputs: Tensor
    anchor: Tensor
    remaining_minutes: Tensor
    folds: Tensor


def fit_feed_forward(
    examples: Sequence[TrainingExample],
    vocabulary: Vocabulary,
    unbooked_context: BookingContext,
    *,
    max_case_minutes: float,
    base: FeedForwardForecaster | None,
    max_updates: int,
    seed: int,
) -> FeedForwardForecaster:
    """Train all replicas together on a table of per-minute rows, starting from the weights of `base` if given."""
    rng = np.random.default_rng(seed)
    generator = torch.Generator().manual_seed(seed)
    table = _build_table(examples, vocabulary, unbooked_context, rng)
    layers = _initialize_layers(vocabulary, base, generator)
    update_count = min(int(np.clip(16 * math.sqrt(len(examples)), 200, 2_500)), max_updates)
    batch_size = int(np.clip(len(examples), 96, 384))
    learning_rate = min(
        _TOTAL_LEARNING_RATE / table.inputs.shape[1], _FINE_TUNING_LEARNING_RATE if base else _MAX_LEARNING_RATE
    )
    optimizer = torch.optim.AdamW(layers.values(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    error_scale = float(table.remaining_minutes.mean()) / 3

    noise_scales = _build_noise_scales(vocabulary, len(examples))
    # Slicing a precomputed buffer is much faster than sampling noise at each update.
    noise_size = REPLICA_COUNT * batch_size * len(noise_scales)
    noise_buffer = torch.randn(_NOISE_BUFFER_SIZE + noise_size, generator=generator)

    def compute_loss(rows: Tensor) -> Tensor:
        offset = rng.integers(_NOISE_BUFFER_SIZE)
        noise = noise_buffer[offset : offset + noise_size].view(REPLICA_COUNT, batch_size, -1)
        outputs = compute_outputs(layers, torch.addcmul(table.inputs[rows], noise, noise_scales))
        mixture = convert_to_mixture(outputs, table.anchor[rows])
        return compute_mixture_loss(mixture, table.remaining_minutes[rows], error_scale).mean(dim=1).sum()

    batches = _sample_batches(table.folds, update_count, batch_size, rng).unbind()
    minimize_loss(optimizer, track_progress(batches, "Feed-forward network"), compute_loss, step_count=update_count)
    return FeedForwardForecaster(
        weights={name: layer.detach().numpy() for name, layer in layers.items()}, max_case_minutes=max_case_minutes
    )


def _build_table(
    examples: Sequence[TrainingExample],
    vocabulary: Vocabulary,
    unbooked_context: BookingContext,
    rng: np.random.Generator,
) -> _TrainingTable:
    row_count = sum(example.scored_step_count for example in examples)
    stride_minutes = math.ceil(row_count * sum(get_input_sizes(vocabulary).values()) / _MAX_TABLE_CELLS)
    repeat_count = min(math.ceil(_MIN_TABLE_ROWS / row_count), _MAX_REPEATS)
    parts = [
        _TrainingTable(
            build_inputs(training_batch.inputs, vocabulary),
            training_batch.inputs.anchor,
            training_batch.remaining_minutes,
            training_batch.folds,
        )
        for training_batch in build_training_batches(
            [*examples] * repeat_count, vocabulary, rng, unbooked_context, stride_minutes=stride_minutes
        )
    ]
    return _TrainingTable(*map(torch.cat, zip(*parts, strict=True)))


def _sample_batches(folds: Tensor, update_count: int, batch_size: int, rng: np.random.Generator) -> Tensor:
    """Sample row indices, shaped (updates, replicas, batch). A replica excludes its fold unless no other exists."""
    draws = []
    for replica in range(REPLICA_COUNT):
        training_rows = np.flatnonzero(folds % REPLICA_COUNT != replica)
        draws.append(rng.choice(training_rows if len(training_rows) else len(folds), (update_count, batch_size)))
    return torch.from_numpy(np.stack(draws, axis=1))


def _build_noise_scales(vocabulary: Vocabulary, case_count: int) -> Tensor:
    base_noise = _MIN_NOISE + _SMALL_SAMPLE_NOISE * _CASES_FOR_HALF_NOISE / (_CASES_FOR_HALF_NOISE + case_count)
    blocks = {name: torch.full((size,), base_noise) for name, size in get_input_sizes(vocabulary).items()}
    blocks["precedents"][:] = _PROCEDURE_NOISE
    by_signal = blocks["signals"].view(-1, FEATURES_PER_SIGNAL)
    by_signal[:] = max(base_noise, _SIGNAL_NOISE)
    by_signal[:, LEVEL_FEATURES] = _LEVEL_NOISE
    return torch.cat(list(blocks.values()))


def _initialize_layers(
    vocabulary: Vocabulary, base: FeedForwardForecaster | None, generator: torch.Generator
) -> dict[str, Tensor]:
    def sample_weights(rows: int, columns: int, size: float) -> Tensor:
        # Identical initial weights keep components aligned across replicas, so that outputs can be averaged.
        return size * torch.randn(1, rows, columns, generator=generator).repeat(REPLICA_COUNT, 1, 1)

    sizes = get_input_sizes(vocabulary)
    layers = {
        name: sample_weights(size, _HIDDEN_SIZE, 0.5 / math.sqrt(sum(sizes.values()))) for name, size in sizes.items()
    }
    layers |= {
        "first bias": torch.zeros(REPLICA_COUNT, 1, _HIDDEN_SIZE),
        "hidden": sample_weights(_HIDDEN_SIZE, _HIDDEN_SIZE, 1 / math.sqrt(_HIDDEN_SIZE)),
        "hidden bias": torch.zeros(REPLICA_COUNT, 1, _HIDDEN_SIZE),
        "output": sample_weights(_HIDDEN_SIZE, OUTPUT_SIZE, 0.01),
        "output bias": torch.zeros(REPLICA_COUNT, 1, OUTPUT_SIZE),
    }
    if base:
        # The rows of new vocabulary names start at zero.
        for name, base_weights in base.weights.items():
            layers[name].zero_()
            layers[name][:, : base_weights.shape[1]] = torch.tensor(base_weights)
    return {name: layer.requires_grad_() for name, layer in layers.items()}
