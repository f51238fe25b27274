"""Converts forecasts, rooms and alerts to flat Arrow tables, in their site's time zone."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from zoneinfo import ZoneInfo

import pyarrow as pa
from pydantic import AwareDatetime, BaseModel

from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.schemas.forecasts import QUANTILE_LEVELS, Forecast, LogNormal, Overrun
from orcast.schemas.recovery import RecoveryForecast, RecoveryInterval
from orcast.schemas.rooms import Alert, Room, RoomOverrun
from orcast.schemas.staff import Assignment

OutputMessage = Forecast | Room | Alert | Assignment | RecoveryForecast
Columns = dict[str, pa.Array]

QUANTILE_COLUMNS = [f"q{100 * level:02.0f}" for level in QUANTILE_LEVELS]
_UTC_TIME = pa.timestamp("us", "UTC")
_ARROW_TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_(), AwareDatetime: _UTC_TIME}
_BATCH_ROW_COUNT = 20_000


class FlatTableBuilder:
    """Accumulates messages of one type as rows. The columns depend only on `message_type`, even with no rows."""

    def __init__(self, message_type: type[OutputMessage], get_procedure: Callable[[Forecast], str | None]) -> None:
        self._message_type = message_type
        self._get_procedure = get_procedure
        self._pending_messages: list[Any] = []
        self._batches: list[pa.Table] = []

    def add_messages(self, messages: Sequence[OutputMessage]) -> None:
        self._pending_messages += messages
        if len(self._pending_messages) >= _BATCH_ROW_COUNT:
            self._flush_pending()

    def build_table(self, sites: Mapping[str, Site], timezone: ZoneInfo | None) -> pa.Table:
        """Return the table, with times in the zones of `sites`, or in `timezone` if `sites` is empty."""
        self._flush_pending()
        table = pa.concat_tables(self._batches)
        return _cast_to_timezone(table, timezone.key) if timezone and not sites else convert_to_site_time(table, sites)

    def _flush_pending(self) -> None:
        """Convert the pending messages to rows, which use far less memory."""
        table = _build_table(self._message_type, self._pending_messages)
        if self._message_type is Forecast:
            # These columns let a reader identify the case.
            index = table.column_names.index("room") + 1
            table = table.add_column(
                index, "started_at", pa.array(map(_compute_start_time, self._pending_messages), _UTC_TIME)
            )
            table = table.add_column(
                index, "procedure", pa.array(map(self._get_procedure, self._pending_messages), pa.string())
            )
        self._batches.append(table)
        self._pending_messages = []


def _compute_start_time(forecast: Forecast) -> datetime:
    return forecast.as_of - timedelta(seconds=round(forecast.elapsed_minutes * MINUTE))


def convert_to_site_time(table: pa.Table, sites: Mapping[str, Site]) -> pa.Table:
    """Convert the time columns of `table` to the time zone of `sites`.

    An Arrow column has one zone. If the sites' zones differ, each column stays in UTC and gains a naive `_local`
    column.
    """
    names = {site.timezone.key for site in sites.values()}
    if len(names) <= 1:
        return _cast_to_timezone(table, next(iter(names), "UTC"))
    timezones = [sites[site].timezone if site in sites else None for site in table["site"].to_pylist()]
    for field in table.schema:
        if field.type == _UTC_TIME:
            table = table.append_column(
                f"{field.name}_local", _build_naive_local_times(table[field.name].to_pylist(), timezones)
            )
    return table


def build_local_time_columns(
    name: str, times: Sequence[datetime | None], timezones: Sequence[ZoneInfo | None]
) -> Columns:
    """Build the column `name` by the rule of `convert_to_site_time`. A row with no zone uses its own offset."""
    distinct_timezones = set(timezones)
    if len(distinct_timezones) == 1 and (timezone := distinct_timezones.pop()):
        return {name: pa.array(times, pa.timestamp("us", timezone.key))}
    columns = {name: pa.array(times, _UTC_TIME)}
    local_times = _build_naive_local_times(times, timezones)
    if local_times.null_count < len(local_times):
        columns[f"{name}_local"] = local_times
    return columns


def _cast_to_timezone(table: pa.Table, timezone: str) -> pa.Table:
    local_type = pa.timestamp("us", timezone)
    return table.cast(
        pa.schema(field.with_type(local_type) if field.type == _UTC_TIME else field for field in table.schema)
    )


def _build_naive_local_times(times: Sequence[datetime | None], timezones: Sequence[ZoneInfo | None]) -> pa.Array:
    local_times = []
    for value, timezone in zip(times, timezones, strict=True):
        if value and timezone:
            value = value.astimezone(timezone)
        # Kafka normalises times to UTC, so a zero offset does not identify the local time.
        local_times.append(value.replace(tzinfo=None) if value and (timezone or value.utcoffset()) else None)
    return pa.array(local_times, pa.timestamp("us"))


def _build_table(message_type: type[OutputMessage], messages: Sequence[Any]) -> pa.Table:
    if message_type is RecoveryForecast:  # one row for each half hour
        intervals = [interval for forecast in messages for interval in forecast.intervals]
        forecasts = [forecast for forecast in messages for _ in forecast.intervals]
        return pa.table(
            _build_scalar_columns(message_type, forecasts) | _build_scalar_columns(RecoveryInterval, intervals)
        )
    columns = _build_scalar_columns(message_type, messages)
    if message_type is Forecast:
        columns |= _build_scalar_columns(LogNormal, [forecast.lognormal for forecast in messages])
        columns |= _build_overrun_columns(Overrun, messages)
    if message_type is Room:
        columns["cases_left"] = pa.array([len(room.cases) for room in messages], pa.int64())
        columns |= _build_overrun_columns(RoomOverrun, messages)
    if message_type in (Forecast, Room):
        columns |= _build_quantile_columns(messages)
    return pa.table(columns)


def _build_overrun_columns(message_type: type[Overrun], messages: Sequence[Forecast | Room]) -> Columns:
    """Build the columns for each message's next shift end."""
    next_overruns = [
        next((overrun for overrun in message.overruns if overrun.shift_end > message.as_of), None)
        for message in messages
    ]
    column_names = {"probability": "overrun_probability", "flag": "overrun_flag"}
    return {
        column_names.get(name, name): column
        for name, column in _build_scalar_columns(message_type, next_overruns).items()
    }


def _build_quantile_columns(messages: Sequence[Forecast | Room]) -> Columns:
    rows = [message.remaining_quantiles for message in messages]
    return {
        name: pa.array([row[index] if row else None for row in rows], pa.float64())
        for index, name in enumerate(QUANTILE_COLUMNS)
    }


def _build_scalar_columns(message_type: type[BaseModel], messages: Sequence[Any]) -> Columns:
    """Build a column for each scalar field of `message_type`. A None message gives a row of nulls."""
    types = {
        name: _ARROW_TYPES.get(_unwrap_annotation(field.annotation))
        for name, field in message_type.model_fields.items()
    }
    return {
        name: pa.array([None if message is None else getattr(message, name) for message in messages], arrow_type)
        for name, arrow_type in types.items()
        if arrow_type is not None
    }


def _unwrap_annotation(annotation: Any) -> Any:
    origin = get_origin(annotation)
    arguments = [argument for argument in get_args(annotation) if argument is not NoneType]
    if origin is Literal:
        return type(arguments[0])
    if origin in (Annotated, Union, UnionType):
        return _unwrap_annotation(arguments[0])
    return annotation
