"""The training step of `orcast serve`: a first model, or a candidate to replace the live one."""

from pathlib import Path

from orcast.api.retraining import refresh
from orcast.api.training import PresetName, attach_data_profile, read_history
from orcast.common.arguments import print_to_stderr
from orcast.evaluation.backtest import BacktestDataset
from orcast.evaluation.comparison import ModelComparison
from orcast.models.booked_lengths import BookedLengthModel
from orcast.models.intraop.training import MIN_TRAINING_CASES
from orcast.models.training import train_model
from orcast.services.serve.data_directory import DataDirectory
from orcast.sources.loading import load_optional_sites
from orcast.sources.records import RecordSource

_COMPARISON_FRACTION = 0.2
_MIN_COMPARISON_CASES = 30
_MAX_COMPARISON_CASES = 1_000


def train_candidate(data: DataDirectory, config: Path, preset: PresetName) -> str:
    """Train on the history and archive in `data`, and make the result live if it is no worse on the latest cases.

    Returns:
        The decision and its evidence, as a sentence.
    """
    paths = data.list_case_sources()
    if data.model.exists():
        return refresh(paths, data.model, replace=True, preset=preset, config=config).sentence

    source = RecordSource(paths, load_optional_sites(config), print_to_stderr, {})
    history = read_history(source, print_to_stderr)
    case_count = len(history.cases)
    comparison_count = min(max(round(_COMPARISON_FRACTION * case_count), _MIN_COMPARISON_CASES), _MAX_COMPARISON_CASES)
    comparison_cases = history.cases[-comparison_count:]
    training_history = history.exclude_cases(comparison_cases)
    if len(training_history.cases) < MIN_TRAINING_CASES:
        required_count = MIN_TRAINING_CASES + _MIN_COMPARISON_CASES
        return f"A first model needs about {required_count} finished cases, and there are {case_count}."
    dataset = BacktestDataset.from_cases(comparison_cases, history.span, {}, include_progress_rows=False)
    if not len(dataset.tick_rows):
        return f"No model can be checked yet: no recent case had its {history.span.start} documented while it ran."

    candidate = train_model(training_history, preset=preset)
    attach_data_profile(candidate, history, source.get_import_config())
    comparison = ModelComparison.from_predictions(
        dataset,
        dataset.score_forecaster(candidate),
        dataset.score_forecaster(BookedLengthModel.create(history.span.name)),
    )
    evidence = comparison.format_evidence("the new model", "the booked lengths")
    if not comparison.is_non_inferior:
        return f"Kept the booked lengths: {evidence}."
    candidate.save(data.model)
    return f"Made model {candidate.id} live: {evidence}."
