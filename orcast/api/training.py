"""Entry points that train and load models."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Unpack

from orcast.charts.history import History
from orcast.common.arguments import (
    AnyPath,
    ProgressCallback,
    check_choice,
    check_range,
    print_to_stderr,
    to_optional_path,
)
from orcast.common.errors import OrcastError
from orcast.config.import_config import ImportConfig
from orcast.models.data_profile import TrainingDataProfile
from orcast.models.preop.sentence_encoder import SentenceEncoder
from orcast.schemas.records import Span
from orcast.sources.coded_tables import read_relative_values
from orcast.sources.loading import (
    import_torch,
    load_optional_note_settings,
    load_optional_sites,
    resolve_model,
    verify_model,
)
from orcast.sources.records import Records, RecordSource
from orcast.sources.tables import TableOptions

if TYPE_CHECKING:
    from orcast.models.model import Model

PresetName = Literal["default", "quick", "published"]


def train(
    records: Records,
    *,
    hold_out: float = 0.0,
    preset: PresetName = "default",
    base: Model | AnyPath | None = None,
    encoder: str | None = None,
    relative_values: AnyPath | None = None,
    config: AnyPath | None = None,
    seed: int = 0,
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> Model:
    """Train a model on the finished cases in `records`.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        hold_out: The fraction of the latest cases to reserve for `evaluate`, from 0 to 0.9.
        preset: `"quick"` trains a small model in seconds, and `"published"` trains the paper's network.
        base: A model, or its directory, to fine-tune. Use it when the site has few cases.
        encoder: The name or directory of a pretrained text encoder.
        relative_values: A table of procedure codes and their values, which selects each case's primary code.
        config: The settings file, for a spreadsheet's time zone and the `[notes]` section.
        seed: The same records and seed give the same model on the same machine.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        The model. Call `model.save(folder)` to store it.

    Raises:
        OrcastError: An argument or the input is invalid, or there are too few finished cases.

    Examples:
        >>> model = orcast.train("records.jsonl", hold_out=0.2, preset="quick")
        >>> model.save("new-model")
        >>> model.span.name
        'anaesthesia'
    """
    check_range("hold_out", hold_out, 0, 0.9)
    check_choice("preset", preset, PresetName)
    if base is not None and preset != "default":
        raise OrcastError(f"preset={preset!r} cannot be used with base: an adapted model keeps its base's design")
    verify_model(base)
    code_values = read_relative_values(to_optional_path(relative_values))
    text_encoder = SentenceEncoder(encoder) if encoder else None
    source = RecordSource(records, load_optional_sites(config), say, table, notes=load_optional_note_settings(config))
    history = read_history(source, say)
    if hold_out:
        total_case_count = len(history.cases)
        history = history.exclude_latest(hold_out)
        say(f"Holding out {total_case_count - len(history.cases):,}: the latest cases, and their patients' others")

    from orcast.models import training

    base_model = None if base is None else resolve_model(base)
    model = training.train_model(
        history,
        preset=preset,
        seed=seed,
        base=base_model,
        on_progress=say,
        encoder=text_encoder,
        relative_values=code_values,
    )
    attach_data_profile(model, history, source.get_import_config())
    return model


def attach_data_profile(model: Model, history: History, import_config: ImportConfig) -> None:
    """Store `import_config` and the fill rates of the fields in `history` on `model`."""
    model.data_profile = TrainingDataProfile.from_bookings(
        [case.booking for case in history.cases], import_config, model.preop.pipeline
    )


def load_model(folder: AnyPath) -> Model:
    """Load a model. Its checksums are verified, and no stored code is run.

    Args:
        folder: A directory written by `model.save` or `orcast train`.

    Returns:
        The model.

    Raises:
        OrcastError: The directory is not a model, is corrupt, or was written by a newer release.

    Examples:
        >>> orcast.load_model("model").span.stop
        'anaesthesia_stop'
    """
    verify_model(folder)
    return resolve_model(folder)


def read_history(source: RecordSource, on_progress: ProgressCallback, span: Span | None = None) -> History:
    """Read the finished cases from `source`, and report their count and the exclusions to `on_progress`."""
    on_progress(f"Reading {source.name}")
    history = History.from_charts(source.read_charts(import_torch).values(), span)
    on_progress(f"{len(history.cases):,} finished cases, from {history.span.start} to {history.span.stop}")
    if history.exclusion_counts:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in history.exclusion_counts.most_common())
        on_progress(f"Left out {history.exclusion_counts.total():,}: {reasons}")
    return history
