"""Trains every model component for which there is enough data."""

import time
from collections.abc import Callable, Mapping
from typing import Literal

from orcast.charts.history import History
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.models.bayesian import BayesianForecaster
from orcast.models.intraop.lstm import Architecture
from orcast.models.intraop.training import MIN_TRAINING_CASES, LstmTrainingConfig, TrainingDataset, train_ensemble
from orcast.models.intraop.vocabulary import Vocabulary
from orcast.models.model import Model, hash_case_content, hash_case_identity
from orcast.models.preop.pipeline import PreopModel
from orcast.models.preop.sentence_encoder import SentenceEncoder
from orcast.models.rooms.room_model import RoomModel
from orcast.models.storage.manifest import TrainingDates
from orcast.models.threads import limit_torch_threads

Preset = Literal["default", "quick", "published"]

PRESETS: dict[Preset, tuple[Architecture, LstmTrainingConfig]] = {
    "default": (Architecture(), LstmTrainingConfig()),
    "quick": (
        Architecture(member_count=1),
        LstmTrainingConfig(epochs=5, min_updates=120, max_updates=240, cases_per_update=32),
    ),
    "published": (
        Architecture(is_published=True, member_count=1, width=64, head_width=128, component_count=1, dropout=0.1),
        LstmTrainingConfig(),
    ),
}


@limit_torch_threads()
def train_model(
    history: History,
    *,
    preset: Preset = "default",
    seed: int = 0,
    base: Model | None = None,
    on_progress: Callable[[str], None] = lambda message: None,
    encoder: SentenceEncoder | None = None,
    relative_values: Mapping[str, float] | None = None,
) -> Model:
    """Fit the preoperative model, then the networks on its out-of-fold estimates, then the room model.

    Args:
        history: The training cases.
        preset: The key in `PRESETS` of the architecture and training configuration.
        seed: The random seed. The same seed and data give the same model.
        base: A model to fine-tune. Cases that it was trained on are excluded.
        on_progress: Receives progress messages.
        encoder: An optional pretrained sentence encoder.
        relative_values: The relative value of each procedure code, for choosing the primary code.

    Raises:
        OrcastError: There are fewer than `MIN_TRAINING_CASES` usable cases.
    """
    cases = history.cases
    span = history.span
    if base and (overlap_count := sum(map(base.is_trained_on, cases))):
        # The base model's in-sample estimates would make the fine-tuned model overconfident.
        on_progress(f"Excluded {overlap_count:,} cases that the base model was trained on")
        cases = [case for case in cases if not base.is_trained_on(case)]
    if len(cases) < MIN_TRAINING_CASES:
        raise OrcastError(
            f"training requires at least {MIN_TRAINING_CASES} finished cases, with {span.start} and {span.stop}; "
            f"these records have {len(cases)}"
        )
    preop, out_of_fold = PreopModel.fit(
        cases,
        span,
        seed=seed,
        quick=preset == "quick",
        base=base.preop if base else None,
        on_progress=on_progress,
        encoder=encoder,
        relative_values=relative_values,
    )
    vocabulary = (base.vocabulary if base else Vocabulary()).extend_with_cases(cases, span)
    on_progress(
        f"Intraoperative inputs: {len(vocabulary.signals)} signals, {len(vocabulary.tokens)} event and drug tokens"
    )
    dataset = TrainingDataset.from_cases(cases, span, vocabulary, preop, out_of_fold, seed)
    architecture, training_config = PRESETS[preset]
    ensemble = train_ensemble(
        dataset, architecture, training_config, base=base.ensemble if base else None, seed=seed, on_progress=on_progress
    )
    dates = TrainingDates(
        trained_at=to_utc_datetime(round(time.time())), latest_case_at=to_utc_datetime(max(case.stop for case in cases))
    )
    case_identity_hashes = {hash_case_identity(case) for case in cases} | (base.case_identity_hashes if base else set())
    case_content_hashes = {hash_case_content(case) for case in cases} | (base.case_content_hashes if base else set())
    estimates = {case.chart.case_id: tuple(row) for case, row in zip(cases, out_of_fold.quantiles, strict=True)}
    room_model = RoomModel.fit(history, estimates)
    model = Model(
        span,
        ensemble,
        preop,
        room_model,
        BayesianForecaster.fit(history),
        case_identity_hashes,
        dates,
        case_content_hashes,
    )
    model.fit_estimate_weights(cases)
    return model
