"""Pre-operative estimates of case duration."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Unpack
from zoneinfo import ZoneInfo

from orcast.common.arguments import AnyPath, ProgressCallback, check_range, print_to_stderr
from orcast.common.errors import OrcastError
from orcast.common.time import is_undated
from orcast.config.sites import Site
from orcast.models.data_profile import InputRequirements, TrainingDataProfile
from orcast.models.preop.pipeline import PreopModel
from orcast.models.preop.predictions import Prediction, build_predictions, flatten_prediction
from orcast.models.storage.manifest import verify_model
from orcast.schemas.records import SPANS, CaseRecord, Span
from orcast.sources.loading import load_optional_note_settings, load_optional_sites
from orcast.sources.records import Records, RecordSource
from orcast.sources.tables import TableOptions

if TYPE_CHECKING:
    import pyarrow as pa

    from orcast.models.model import Model


def predict(
    records: Records,
    model: Model | AnyPath,
    *,
    quantile: float = 0.6,
    config: AnyPath | None = None,
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> pa.Table:
    """Estimate each case's duration before surgery.

    For a case that has begun, the booking that was current at its start is used.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        model: A model, or its directory.
        quantile: The fraction of cases that should fit in `suggested_minutes`, from 0.05 to 0.95.
        config: The settings file, for a spreadsheet's time zone and the `[notes]` section.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        A table with one row for each case. `q05` to `q95` are quantiles of its duration in minutes, and
        `actual_minutes` is the outcome, or null if the records lack it.

    Raises:
        OrcastError: The input or the model is invalid, or there are no cases.

    Examples:
        >>> estimates = orcast.predict("tomorrow.csv", "model", timezone="America/Chicago").to_pandas()
        >>> bool((estimates.q10 < estimates.q90).all())
        True
    """
    return estimate_bookings(records, model, quantile, config, say, table).to_table()


@dataclass(frozen=True)
class BookingEstimates:
    """Bookings and their estimates. `lines` is a single-use iterator of nested rows, in the order of `bookings`."""

    bookings: list[CaseRecord]
    lines: Iterator[Prediction]
    sites: Mapping[str, Site]
    default_timezone: ZoneInfo | None  # For a site that is not in `sites`.
    actual_minutes: Mapping[str, float | None]  # By case id.

    def to_table(self) -> pa.Table:
        """Return a flat table whose first columns identify the case."""
        import pyarrow as pa

        from orcast.presentation.flat_tables import build_local_time_columns

        estimates = pa.Table.from_pylist([flatten_prediction(line) for line in self.lines])
        columns = {
            name: pa.array([getattr(booking, name) for booking in self.bookings], pa.string())
            for name in ("case_id", "site", "room", "procedure")
        }
        zones = [
            self.sites[booking.site].timezone if booking.site in self.sites else self.default_timezone
            for booking in self.bookings
        ]
        columns |= build_local_time_columns(
            "scheduled_start", [_get_dated_start(booking) for booking in self.bookings], zones
        )
        columns |= {name: estimates[name] for name in estimates.column_names if name not in columns}
        actual_minutes = [self.actual_minutes[booking.case_id] for booking in self.bookings]
        return pa.table(columns | {"actual_minutes": pa.array(actual_minutes, pa.float64())})


def estimate_bookings(
    records: Records,
    model: Model | AnyPath,
    quantile: float,
    config: AnyPath | None,
    on_progress: ProgressCallback,
    table: TableOptions,
) -> BookingEstimates:
    """Read the bookings in `records` and estimate them lazily. The parameters are those of `predict`."""
    check_range("quantile", quantile, 0.05, 0.95)
    preop, data_profile, span, model_id = _load_preop_components(model)
    sites = load_optional_sites(config)
    expectations = InputRequirements(preop.pipeline, data_profile)
    source = RecordSource(
        records,
        sites,
        on_progress,
        table,
        expectations=expectations,
        bookings_only=True,
        skip_measurements=True,
        notes=load_optional_note_settings(config),
    )
    bookings = source.read_bookings(span)
    if not bookings:
        raise OrcastError(f"{source.name} has no cases")
    lines = (line | {"span": span.name, "model": model_id} for line in build_predictions(preop, bookings, quantile))
    return BookingEstimates(bookings, lines, sites, source.reader.resolve_timezone(), source.actual_minutes)


def _get_dated_start(booking: CaseRecord) -> datetime | None:
    start = booking.scheduled_start
    return None if start is None or is_undated(start.timestamp()) else start


def _load_preop_components(model: Model | AnyPath) -> tuple[PreopModel, TrainingDataProfile, Span, str]:
    if not isinstance(model, str | PathLike):
        return model.preop, model.data_profile, model.span, model.id
    # The other components need PyTorch, which is slow to import.
    manifest = verify_model(Path(model))
    return (
        PreopModel.load(Path(model, "preop")),
        TrainingDataProfile.load(Path(model)),
        SPANS[manifest.span],
        manifest.id,
    )
