"""Trains the intraoperative ensemble. Each LSTM member holds out a different patient fold for early stopping."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn
from tqdm import tqdm

from orcast.charts.history import PastCase, assign_fold
from orcast.charts.state_intervals import build_blank_booking
from orcast.common.arrays import IndexArray
from orcast.common.errors import OrcastError
from orcast.models.intraop.batch import BookingContext, build_booking_contexts
from orcast.models.intraop.dataset import (
    SCORING_STRIDE_MINUTES,
    TrainingBatch,
    TrainingExample,
    build_examples,
    build_training_batches,
)
from orcast.models.intraop.ensemble import Ensemble, LinearPool
from orcast.models.intraop.feed_forward import fit_feed_forward
from orcast.models.intraop.lstm import Architecture, LstmNetwork, build_lstm_networks
from orcast.models.intraop.vocabulary import Vocabulary
from orcast.models.preop.estimates import PreopEstimates
from orcast.models.preop.pipeline import PreopModel
from orcast.models.threads import open_thread_pool
from orcast.schemas.records import Span

FOLD_COUNT = 10
_VALIDATION_ROUNDS = 12
_MAX_ROUNDS_WITHOUT_IMPROVEMENT = 4
_LOSS_TOLERANCE = 0.006  # smaller differences are validation noise, and later weights are more stable
_MAX_VALIDATION_EXAMPLES = 1_000
_WARM_UP_UPDATES = 30
_MAX_GRADIENT_NORM = 2.0

MIN_TRAINING_CASES = 20
_CASES_FOR_HALF_FEATURE_GAIN = 50_000


@dataclass(frozen=True)
class LstmTrainingConfig:
    """LSTM hyperparameters. The update count for `epochs` is clamped to [`min_updates`, `max_updates`]."""

    epochs: float = 10
    min_updates: int = 300
    max_updates: int = 8_000
    cases_per_update: int = 48
    learning_rate: float = 6e-3
    weight_decay: float = 0.1

    def compute_update_count(self, example_count: int) -> int:
        update_count = round(self.epochs * example_count / min(self.cases_per_update, example_count))
        return min(max(update_count, self.min_updates), self.max_updates)


class _MemberTrainer:
    """Trains one member, tracking an exponential moving average of its weights and the best validated average."""

    def __init__(self, network: LstmNetwork, fold: int, config: LstmTrainingConfig, update_count: int) -> None:
        self.network = network.train()
        self.fold = fold
        self.averaged_network = copy.deepcopy(network).eval()
        self.best_network = copy.deepcopy(network).eval()
        self.best_loss = math.inf
        self.rounds_since_best = 0
        self.optimizer = torch.optim.AdamW(
            network.parameters(), config.learning_rate, (0.9, 0.98), weight_decay=config.weight_decay, fused=True
        )
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda completed_updates: _compute_learning_rate_factor(completed_updates, update_count)
        )
        self._update_average = get_ema_multi_avg_fn(1 - _VALIDATION_ROUNDS / max(update_count, 2 * _VALIDATION_ROUNDS))

    def train_step(self, training_batches: list[TrainingBatch], error_scale: float, expected_row_count: float) -> None:
        for training_batch in training_batches:
            losses = _compute_losses(self.network, training_batch, error_scale)
            # The divisor is constant: dividing by this batch's row count would overweight short cases.
            (losses[training_batch.folds != self.fold].sum() / expected_row_count).backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self._update_average(list(self.averaged_network.parameters()), list(self.network.parameters()), None)

    @torch.no_grad()
    def validate_weights(self, validation_batches: list[TrainingBatch], error_scale: float) -> None:
        losses = [
            _compute_losses(self.averaged_network, training_batch, error_scale) for training_batch in validation_batches
        ]
        # With no validation data, the loss decreases with the update count, so the latest weights are kept.
        loss = float(torch.cat(losses).mean()) if sum(map(len, losses)) else -self.scheduler.last_epoch
        self.rounds_since_best += 1
        if loss < self.best_loss + _LOSS_TOLERANCE:
            self.best_loss = min(loss, self.best_loss)
            self.rounds_since_best = 0
            self.best_network.load_state_dict(self.averaged_network.state_dict())


def _compute_learning_rate_factor(completed_updates: int, update_count: int) -> float:
    """Return a factor that warms up, stays at 1 until half of `update_count`, then decays linearly to 0.1."""
    warm_up_factor = (completed_updates + 1) / _WARM_UP_UPDATES
    decay_factor = 0.1 + 1.8 * (1 - completed_updates / update_count)
    return min(warm_up_factor, 1, decay_factor)


def _compute_losses(network: LstmNetwork, training_batch: TrainingBatch, error_scale: float) -> Tensor:
    parameters, _ = network(training_batch.inputs)
    return network.compute_loss(parameters, training_batch.inputs, training_batch.remaining_minutes, error_scale)


def fit_members(
    members: Sequence[LstmNetwork],
    examples: Sequence[TrainingExample],
    vocabulary: Vocabulary,
    unbooked_context: BookingContext,
    config: LstmTrainingConfig,
    seed: int,
    on_progress: Callable[[str], None],
) -> list[LstmNetwork]:
    """Train `members` concurrently on the same batches, and return each with its best validated weights."""
    rng = np.random.default_rng(seed)
    batch_size = min(config.cases_per_update, len(examples))
    update_count = config.compute_update_count(len(examples))
    scored_step_counts = np.array([example.scored_step_count for example in examples])
    # A third of the mean remaining minutes.
    error_scale = float((scored_step_counts**2).sum() / scored_step_counts.sum() / 6)
    expected_row_count = float(scored_step_counts.mean() * batch_size / SCORING_STRIDE_MINUTES)
    trainers = [_MemberTrainer(member, fold, config, update_count) for fold, member in enumerate(members)]
    validation_batches = []
    for trainer in trainers:
        held_out_examples = [example for example in examples if example.fold == trainer.fold]
        validation_batches.append(
            list(build_training_batches(held_out_examples[-_MAX_VALIDATION_EXAMPLES:], vocabulary, rng))
        )
    active_trainers = trainers
    batch_indices = _sample_batch_indices(len(examples), batch_size, rng)

    def prepare_batches() -> list[TrainingBatch]:
        return list(
            build_training_batches(
                [examples[index] for index in next(batch_indices)], vocabulary, rng, unbooked_context
            )
        )

    updates_per_round = update_count // _VALIDATION_ROUNDS
    training_batches = prepare_batches()
    for round_number in range(1, _VALIDATION_ROUNDS + 1):
        completed_updates = (round_number - 1) * updates_per_round
        progress = tqdm(
            total=_VALIDATION_ROUNDS * updates_per_round,
            initial=completed_updates,
            unit=" updates",
            leave=False,
            disable=None,
        )
        with progress, open_thread_pool() as pool:
            for _ in range(updates_per_round):
                futures = [
                    pool.submit(trainer.train_step, training_batches, error_scale, expected_row_count)
                    for trainer in active_trainers
                ]
                training_batches = prepare_batches()  # overlaps with the members' training steps
                for future in futures:
                    future.result()
                progress.update()
        for trainer in active_trainers:
            trainer.validate_weights(validation_batches[trainer.fold], error_scale)
        loss = np.mean([trainer.best_loss for trainer in trainers if validation_batches[trainer.fold]] or [math.nan])
        on_progress(f"LSTM, round {round_number} of {_VALIDATION_ROUNDS}: validation loss {loss:.4f}")
        active_trainers = [
            trainer for trainer in active_trainers if trainer.rounds_since_best < _MAX_ROUNDS_WITHOUT_IMPROVEMENT
        ]
        if not active_trainers:
            on_progress("Stopping early: the validation loss has stopped improving.")
            break
    return [trainer.best_network for trainer in trainers]


def _sample_batch_indices(example_count: int, batch_size: int, rng: np.random.Generator) -> Iterator[IndexArray]:
    """Yield batches of `batch_size` indices indefinitely, reshuffling for each epoch."""
    while True:
        yield from rng.permutation(example_count)[: example_count - example_count % batch_size].reshape(-1, batch_size)


_FINE_TUNING_CONFIG = LstmTrainingConfig(
    epochs=10, min_updates=120, cases_per_update=32, learning_rate=1.5e-3, weight_decay=0.0
)


@dataclass(frozen=True)
class TrainingDataset:
    """The vocabulary and examples for training. `unbooked_context` is the context of a case with no booking."""

    vocabulary: Vocabulary
    examples: list[TrainingExample]
    unbooked_context: BookingContext
    max_case_minutes: float

    @classmethod
    def from_cases(
        cls,
        cases: Sequence[PastCase],
        span: Span,
        vocabulary: Vocabulary,
        preop: PreopModel,
        out_of_fold_estimates: PreopEstimates,
        seed: int,
    ) -> "TrainingDataset":
        case_contexts = build_booking_contexts([case.booking for case in cases], out_of_fold_estimates, vocabulary)
        examples = [
            example
            for case, context in zip(cases, case_contexts, strict=True)
            for example in build_examples(case, span, context, assign_fold(case.patient, FOLD_COUNT, seed))
        ]
        if len(examples) < MIN_TRAINING_CASES:
            raise OrcastError(
                f"{span.start} was documented before the case ended in only {len(examples)} cases; "
                f"expected at least {MIN_TRAINING_CASES}"
            )
        blank_bookings = [build_blank_booking("unbooked")]
        [unbooked_context] = build_booking_contexts(blank_bookings, preop.predict(blank_bookings), vocabulary)
        return cls(vocabulary, examples, unbooked_context, max_case_minutes=max(case.minutes for case in cases))


def train_ensemble(
    dataset: TrainingDataset,
    architecture: Architecture,
    config: LstmTrainingConfig,
    *,
    base: Ensemble | None,
    seed: int,
    on_progress: Callable[[str], None],
) -> Ensemble:
    """Train the LSTM members, then the feed-forward network, then the pool. `base` is fine-tuned if given."""
    vocabulary = dataset.vocabulary
    examples = dataset.examples
    max_case_minutes = (
        max(dataset.max_case_minutes, base.architecture.max_case_minutes) if base else dataset.max_case_minutes
    )

    base_members = base.members if base else []
    if base and base_members:
        architecture = base.architecture.model_copy(update={"max_case_minutes": max_case_minutes})
    else:
        feature_gain = len(examples) / (len(examples) + _CASES_FOR_HALF_FEATURE_GAIN)
        member_count = architecture.member_count if architecture.is_published or vocabulary.requires_lstm else 0
        architecture = architecture.model_copy(
            update={"feature_gain": feature_gain, "max_case_minutes": max_case_minutes, "member_count": member_count}
        )

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        members = build_lstm_networks(architecture, vocabulary)
        for member, base_member in zip(members, base_members, strict=False):
            _copy_base_weights(member, base_member)
    if members:
        member_config = _FINE_TUNING_CONFIG if base_members else config
        members = fit_members(members, examples, vocabulary, dataset.unbooked_context, member_config, seed, on_progress)
    if architecture.is_published:
        return Ensemble(architecture, vocabulary, members, pool=None)

    feed_forward = fit_feed_forward(
        examples,
        vocabulary,
        dataset.unbooked_context,
        max_case_minutes=max_case_minutes,
        base=base.pool.feed_forward if base and base.pool else None,
        max_updates=config.max_updates,
        seed=seed,
    )
    # A base model of release 0.1.0 has no feed-forward network, so only the members are pretrained.
    only_members_pretrained = base is not None and base.pool is None
    pool = LinearPool.fit(feed_forward, members, examples, vocabulary, only_members_pretrained=only_members_pretrained)
    on_progress(
        f"Feed-forward network: ensemble weight {pool.feed_forward_weight:.0%}, scale factor {pool.scale_factor:.2f}"
    )
    return Ensemble(architecture, vocabulary, members, pool)


@torch.no_grad()
def _copy_base_weights(member: LstmNetwork, base_member: LstmNetwork) -> None:
    """Copy the weights of `base_member` into `member`. The rows of new vocabulary names are set to zero."""
    for parameter, base_parameter in zip(member.parameters(), base_member.parameters(), strict=True):
        parameter.zero_()
        parameter[: len(base_parameter)] = base_parameter
