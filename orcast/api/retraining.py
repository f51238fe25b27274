"""Retraining: train a candidate model, compare it with the live model, and optionally promote it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from orcast.api.training import PresetName, attach_data_profile, read_history
from orcast.charts.history import History, PastCase
from orcast.common.arguments import AnyPath, ProgressCallback, check_choice, print_to_stderr, to_optional_path
from orcast.common.errors import OrcastError
from orcast.common.files import validate_replaceable_directory
from orcast.common.locks import acquire_file_lock
from orcast.models.storage.manifest import MANIFEST_FILE_NAME, copy_model, verify_model
from orcast.sources.coded_tables import read_relative_values
from orcast.sources.loading import (
    load_model_expectations,
    load_optional_note_settings,
    load_optional_sites,
    resolve_model,
)
from orcast.sources.records import Records, RecordSource
from orcast.sources.tables import TableOptions

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from orcast.models.model import Model

# The comparison set is this fraction of all cases, clamped to the bounds below. It is withheld from the candidate's
# training, so it is also limited to half of the new cases.
_COMPARISON_FRACTION = 0.2
_MIN_COMPARISON_CASES = 50
_MAX_COMPARISON_CASES = 1_000


@dataclass(frozen=True)
class RetrainResult:
    """The outcome of `refresh`.

    Attributes:
        sentence: The decision and its evidence. `str` returns it.
        is_no_worse: Whether the candidate is non-inferior to the live model.
        replaced: Whether the candidate was promoted.
    """

    sentence: str
    is_no_worse: bool = False
    replaced: bool = False

    def __str__(self) -> str:
        return self.sentence


def refresh(
    records: Records,
    model: AnyPath,
    *,
    replace: bool = False,
    preset: PresetName = "default",
    relative_values: AnyPath | None = None,
    config: AnyPath | None = None,
    seed: int = 0,
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> RetrainResult:
    """Train a candidate model, and compare it with the live model on the latest cases.

    The candidate is saved beside the live model, as `MODEL.candidate`.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        model: The live model's directory.
        replace: Promote the candidate if it is no worse, keeping the live model as `MODEL.previous`.
        preset: As for `train`.
        relative_values: As for `train`.
        config: The settings file, for a spreadsheet's time zone and the `[notes]` section.
        seed: The training seed.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        The decision, with `sentence`, `is_no_worse` and `replaced`.

    Raises:
        OrcastError: The input or the model is invalid, or another refresh of `model` is running.

    Examples:
        >>> print(orcast.refresh("records.jsonl", "model"))  # doctest: +ELLIPSIS
        Keep the live model...
    """
    check_choice("preset", preset, PresetName)
    directory = Path(model).resolve()
    verify_model(directory)
    for suffix in ("candidate", "previous"):
        validate_replaceable_directory(_get_sibling_path(directory, suffix), MANIFEST_FILE_NAME)
    code_values = read_relative_values(to_optional_path(relative_values))
    with _lock_model_directory(directory):
        live_model = resolve_model(directory)
        source = RecordSource(
            records,
            load_optional_sites(config),
            say,
            table,
            expectations=load_model_expectations(live_model),
            notes=load_optional_note_settings(config),
        )
        history = read_history(source, say, span=live_model.span)
        comparison_cases = _select_comparison_cases(history, live_model)
        if len(comparison_cases) < _MIN_COMPARISON_CASES:
            return RetrainResult(
                f"Keep the live model for now: a comparison needs {_MIN_COMPARISON_CASES} cases that it has not seen,"
                f" and there are {len(comparison_cases)}."
            )
        training_history = history.exclude_cases(comparison_cases)
        if reason := _describe_data_shortage(training_history, live_model):
            return RetrainResult(f"Keep the live model for now: {reason}.")
        candidate = _train_candidate(training_history, live_model, preset, code_values, seed, say)
        attach_data_profile(
            candidate, history, live_model.data_profile.import_config.merge_overrides(source.get_import_config())
        )
        candidate.save(_get_sibling_path(directory, "candidate"))
        return _compare_and_promote(directory, live_model, candidate, comparison_cases, replace=replace)


def restore_previous_model(model: AnyPath) -> str:
    """Restore `MODEL.previous` as the live model, saving the current one as the candidate. Return a summary."""
    directory = Path(model).resolve()
    previous_directory = _get_sibling_path(directory, "previous")
    if not previous_directory.exists():
        raise OrcastError(f"there is no model to go back to: {previous_directory} does not exist")
    with _lock_model_directory(directory):
        previous_manifest = verify_model(previous_directory)
        try:
            current_manifest = verify_model(directory)
        except OrcastError:
            # A corrupt live model is replaced without being kept as the candidate.
            current_manifest = None
        if current_manifest == previous_manifest:
            return f"The live model is already the previous one, {previous_manifest.id}."
        if current_manifest:
            copy_model(directory, _get_sibling_path(directory, "candidate"))
        copy_model(previous_directory, directory)
    return f"Went back to model {previous_manifest.id}."


def _select_comparison_cases(history: History, live_model: Model) -> list[PastCase]:
    unseen_cases = [case for case in history.cases if not live_model.is_trained_on(case)]
    case_limit = min(round(_COMPARISON_FRACTION * len(history.cases)), len(unseen_cases) // 2, _MAX_COMPARISON_CASES)
    return unseen_cases[-max(case_limit, _MIN_COMPARISON_CASES) :]


def _describe_data_shortage(history: History, live_model: Model) -> str | None:
    """Return why `history` has too few new cases to train on, or None if it has enough.

    Without new cases, promotion would be decided by noise and would overwrite the previous model.
    """
    from orcast.models.intraop.training import MIN_TRAINING_CASES

    new_case_count = sum(not live_model.is_trained_on(case) for case in history.cases)
    if new_case_count >= MIN_TRAINING_CASES:
        return None
    return (
        f"besides those to compare on, a new one needs {MIN_TRAINING_CASES} new cases to learn from,"
        f" and there are {new_case_count}"
    )


def _train_candidate(
    history: History,
    live_model: Model,
    preset: PresetName,
    code_values: Mapping[str, float],
    seed: int,
    on_progress: ProgressCallback,
) -> Model:
    """Train from scratch, or fine-tune `live_model` if most of its training cases are missing from `history`."""
    from orcast.models import training

    train = partial(
        training.train_model,
        history,
        seed=seed,
        on_progress=on_progress,
        encoder=live_model.preop.encoder,
        relative_values=code_values,
    )
    missing_case_count = len(live_model.case_identity_hashes) - sum(map(live_model.is_trained_on, history.cases))
    if missing_case_count <= len(history.cases):
        return train(preset=preset)
    on_progress(f"Adapting the live model: {missing_case_count:,} of its training cases are not in these records")
    return train(base=live_model)


def _compare_and_promote(
    directory: Path, live_model: Model, candidate: Model, cases: list[PastCase], *, replace: bool
) -> RetrainResult:
    from orcast.evaluation.backtest import BacktestDataset
    from orcast.evaluation.comparison import ModelComparison

    dataset = BacktestDataset.from_cases(cases, live_model.span, {}, include_progress_rows=False)
    if not len(dataset.tick_rows):
        raise OrcastError(
            f"the models can't be compared: no case had its {live_model.span.start} documented while it ran"
        )
    comparison = ModelComparison.from_predictions(
        dataset, dataset.score_forecaster(candidate), dataset.score_forecaster(live_model)
    )
    reason = comparison.format_evidence("the new model", "the live one")
    if not comparison.is_non_inferior:
        return RetrainResult(f"Keep the live model: {reason}.")
    if not replace:
        return RetrainResult(f"Replace the live model, with --replace: {reason}.", is_no_worse=True)
    copy_model(directory, _get_sibling_path(directory, "previous"))
    candidate.save(directory)
    return RetrainResult(
        f"Replaced model {live_model.id} with {candidate.id}: {reason}.", is_no_worse=True, replaced=True
    )


def _get_sibling_path(directory: Path, suffix: str) -> Path:
    return directory.with_name(f"{directory.name}.{suffix}")


def _lock_model_directory(directory: Path) -> AbstractContextManager[None]:
    return acquire_file_lock(
        directory.with_name(f".{directory.name}.lock"), f"another refresh of {directory} is running"
    )
