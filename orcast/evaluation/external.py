"""Obtains the quantiles of a caller's forecaster, which is a table or an object, at a dataset's tick rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from orcast.common.arrays import FloatArray
from orcast.common.errors import OrcastError
from orcast.common.progress import track_progress
from orcast.common.time import to_utc_datetime
from orcast.evaluation.backtest import TICK_INTERVAL_MINUTES, BacktestDataset
from orcast.evaluation.scores import LEVELS
from orcast.models.forecaster import ForecastRequest, RemainingTimeDistribution
from orcast.presentation.flat_tables import QUANTILE_COLUMNS

_RowKey = tuple[str, float]  # the case id, and the forecast time in epoch seconds
_CROSSING_TOLERANCE_MINUTES = 1e-6


@runtime_checkable
class ExternalForecaster(Protocol):
    """The part of `Forecaster` that evaluation calls."""

    def forecast(self, requests: Sequence[ForecastRequest]) -> RemainingTimeDistribution: ...


class QuantileTable:
    """A validated table of forecasts.

    Args:
        name: The forecaster's name, for error messages.
        table: The columns `case_id`, `as_of`, and `q05` to `q95` in remaining minutes. Other columns are ignored.

    Raises:
        OrcastError: A column is missing, or a row is malformed or duplicated.
    """

    def __init__(self, name: str, table: pa.Table) -> None:
        self._location = _format_location(name)
        for column in ("case_id", "as_of", *QUANTILE_COLUMNS):
            if (count := table.column_names.count(column)) != 1:
                raise OrcastError(f"{self._location} has {count or 'no'} column{'s' * bool(count)} named {column}")
        self._row_by_key: dict[_RowKey, int] = {}
        for row, (case_id, as_of) in enumerate(
            zip(table["case_id"].to_pylist(), table["as_of"].to_pylist(), strict=True)
        ):
            key = self._parse_key(row, case_id, as_of)
            if (first_row := self._row_by_key.setdefault(key, row)) != row:
                raise OrcastError(f"{self._describe_row(row, key)} duplicates row {first_row + 1}")
        keys = list(self._row_by_key)
        self._quantiles = np.column_stack([self._read_minutes(table, column, keys) for column in QUANTILE_COLUMNS])
        _validate_quantiles(self._quantiles, lambda row: self._describe_row(row, keys[row]))

    def _describe_row(self, row: int, key: _RowKey) -> str:
        return f"{self._location}, row {row + 1} ({_format_key(key)})"

    def _parse_key(self, row: int, case_id: object, as_of: object) -> _RowKey:
        location = f"{self._location}, row {row + 1}"
        if case_id is None:
            raise OrcastError(f"{location}: case_id is missing")
        try:
            time = datetime.fromisoformat(as_of) if isinstance(as_of, str) else as_of
        except ValueError:
            time = None
        if not isinstance(time, datetime) or time.utcoffset() is None:
            raise OrcastError(f"{location} (case {case_id}): as_of must be a timestamp with a time zone or an offset")
        return str(case_id), time.timestamp()

    def _read_minutes(self, table: pa.Table, column: str, keys: Sequence[_RowKey]) -> FloatArray:
        try:
            return np.asarray(table[column].cast(pa.float64()).to_numpy())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            row = next((row for row, cell in enumerate(table[column].to_pylist()) if not _is_number(cell)), 0)
            location = self._describe_row(row, keys[row]) if keys else self._location
            raise OrcastError(f"{location}: {column} must be a number of minutes") from None

    def select_tick_rows(self, dataset: BacktestDataset) -> FloatArray:
        """Return the quantiles at `dataset.tick_rows`.

        Raises:
            OrcastError: The table lacks one of those rows.
        """
        keys = _list_tick_keys(dataset)
        if missing_keys := [key for key in keys if key not in self._row_by_key]:
            raise OrcastError(
                f"{self._location} has no row for {_format_key(missing_keys[0])}. It is missing {len(missing_keys):,}"
                f" of {len(keys):,} scored rows; replay(every={TICK_INTERVAL_MINUTES}) lists them all"
            )
        return self._quantiles[[self._row_by_key[key] for key in keys]]


def forecast_tick_rows(name: str, forecaster: ExternalForecaster, dataset: BacktestDataset) -> FloatArray:
    """Call `forecaster` once for each tick, in time order, with copies of the charts as they stood at that tick.

    Returns:
        The quantiles at `dataset.tick_rows`.

    Raises:
        OrcastError: The result has the wrong shape, or quantiles that are not finite or that decrease.
    """
    keys = _list_tick_keys(dataset)
    request_by_row = [request for request in dataset.requests for _ in request.timestamps]
    indices_by_tick = defaultdict(list)
    for index, (_, timestamp) in enumerate(keys):
        indices_by_tick[timestamp].append(index)
    quantiles = np.empty((len(keys), len(LEVELS)))
    for timestamp in track_progress(sorted(indices_by_tick), f"Scoring {name}"):
        indices = indices_by_tick[timestamp]
        requests = [
            ForecastRequest(request.chart.copy_until(timestamp), request.booking, request.start, np.array([timestamp]))
            for request in (request_by_row[row] for row in dataset.tick_rows[indices])
        ]
        tick_quantiles = np.asarray(forecaster.forecast(requests).quantiles(LEVELS.copy()), float)
        if tick_quantiles.shape != (expected_shape := (len(requests), len(LEVELS))):
            raise OrcastError(
                f"{_format_location(name)}, {_format_key(keys[indices[0]])}: quantiles returned shape"
                f" {tick_quantiles.shape}; expected {expected_shape}"
            )
        quantiles[indices] = tick_quantiles
    _validate_quantiles(quantiles, lambda index: f"{_format_location(name)}, {_format_key(keys[index])}")
    return quantiles


def _validate_quantiles(quantiles: FloatArray, describe_row: Callable[[int], str]) -> None:
    for row, column in np.argwhere(~np.isfinite(quantiles))[:1].tolist():
        raise OrcastError(f"{describe_row(row)}: {QUANTILE_COLUMNS[column]} is missing or not finite")
    for row, column in np.argwhere(np.diff(quantiles) < -_CROSSING_TOLERANCE_MINUTES)[:1].tolist():
        raise OrcastError(f"{describe_row(row)}: {QUANTILE_COLUMNS[column + 1]} is below {QUANTILE_COLUMNS[column]}")


def _list_tick_keys(dataset: BacktestDataset) -> list[_RowKey]:
    case_ids = [dataset.cases[index].chart.case_id for index in dataset.case_indices[dataset.tick_rows]]
    return list(zip(case_ids, dataset.timestamps[dataset.tick_rows].tolist(), strict=True))


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def _format_location(name: str) -> str:
    return f"compare[{name!r}]"


def _format_key(key: _RowKey) -> str:
    case_id, timestamp = key
    return f"case {case_id} at {to_utc_datetime(timestamp).isoformat()}"
