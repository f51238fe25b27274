"""Replay: forecasts past records as the worker would have."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Literal, Unpack

from orcast.common.arguments import AnyPath, ProgressCallback, check_choice, parse_timestamp, print_to_stderr
from orcast.common.errors import Option, OptionError, OrcastError
from orcast.common.file_formats import get_table_format
from orcast.common.files import open_atomic_binary
from orcast.schemas.forecasts import Forecast
from orcast.schemas.recovery import RecoveryForecast
from orcast.schemas.rooms import Alert, Room
from orcast.schemas.staff import Assignment
from orcast.sources.loading import (
    import_torch,
    load_model_expectations,
    load_optional_note_settings,
    load_required_sites,
    resolve_model,
)
from orcast.sources.records import Records, RecordSource
from orcast.sources.rosters import build_past_rosters, load_roster
from orcast.sources.tables import TableOptions

if TYPE_CHECKING:
    import pyarrow as pa

    from orcast.charts.chart import Chart
    from orcast.engine.cases.batch import CaseOutputs
    from orcast.models.model import Model
    from orcast.presentation.flat_tables import FlatTableBuilder

OutputName = Literal["forecasts", "rooms", "alerts", "assignments", "recovery"]
_OutputMessage = Forecast | Room | Alert | Assignment | RecoveryForecast
MessageSink = Callable[[Sequence[_OutputMessage]], None]

_MAX_INTERVAL_MINUTES = 24 * 60
_MESSAGE_TYPES: dict[OutputName, type[_OutputMessage]] = {
    "forecasts": Forecast,
    "rooms": Room,
    "alerts": Alert,
    "assignments": Assignment,
    "recovery": RecoveryForecast,
}


def replay(
    records: Records,
    model: Model | AnyPath,
    *,
    every: int = 5,
    config: AnyPath | None = None,
    until: str | datetime | None = None,
    output: OutputName = "forecasts",
    roster: AnyPath | None = None,
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> pa.Table:
    """Forecast past cases at regular times, each time from only the records documented by then.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        model: A model, or its directory.
        every: The minutes between forecasts, from 1 to 1440, aligned to the UTC clock.
        config: The settings file. With it, times are in the site's zone and rows have the probability of running past
            the next shift end.
        until: The time to stop at, with an offset. Defaults to the last record's.
        output: `"forecasts"`, or with `config`, `"rooms"`, `"alerts"` or `"recovery"`, or with
            `roster`, `"assignments"`.
        roster: A spreadsheet of shifts. The replay follows its own relief advice. It needs `config`.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        A table with one row for each message. In forecasts and rooms, `q05` to `q95` are quantiles of the remaining
        minutes, and `actual_remaining_minutes` is the outcome, or null if the records lack it.

    Raises:
        OrcastError: An argument, the input or the model is invalid.

    Examples:
        >>> forecasts = orcast.replay("records.jsonl", "model", every=30, config="sites.toml").to_pandas()
        >>> str(forecasts.as_of.dt.tz), sorted(set(forecasts.as_of.dt.minute))
        ('America/Chicago', [0, 30])
    """
    check_choice("output", output, OutputName)
    job = ReplayJob(
        records, model, every=every, config=config, until=until, on_progress=say, table=table, roster=roster
    )
    builder = job.create_table_builder(output)
    job.run({output: builder.add_messages})
    return job.build_table(output, builder)


class ReplayJob:
    """One replay with validated arguments, which are those of `replay`. Output is streamed to bound memory."""

    def __init__(
        self,
        records: Records,
        model: Model | AnyPath,
        *,
        every: int,
        config: AnyPath | None,
        until: str | datetime | None,
        on_progress: ProgressCallback,
        table: TableOptions,
        roster: AnyPath | None = None,
    ) -> None:
        if every not in range(1, _MAX_INTERVAL_MINUTES + 1):
            raise OrcastError(
                f"every must be a whole number of minutes from 1 to {_MAX_INTERVAL_MINUTES}, and is {every}"
            )
        self.sites = load_required_sites(config)
        self._roster = None if roster is None else load_roster(roster, self.sites, table)
        self._source = RecordSource(
            records,
            self.sites,
            on_progress,
            table,
            expectations=load_model_expectations(model),
            notes=load_optional_note_settings(config),
        )
        self._charts: dict[str, Chart] = {}
        self._model = model
        self._interval_minutes = every
        self._config = config
        self._until = None if until is None else parse_timestamp(until)
        self._on_progress = on_progress
        self._message_counts = Counter[OutputName]()
        self._site_by_case: dict[str, str] = {}

    def run(self, sinks: Mapping[OutputName, MessageSink]) -> None:
        """Run the replay, passing each output's messages to its entry in `sinks`, in batches and in time order."""
        if "assignments" in sinks and self._roster is None:
            raise OptionError("assignments need the staff's shifts: give ", Option("roster"))
        needs_rooms = bool(sinks.keys() - {"forecasts"})
        if needs_rooms and not self.sites:
            raise OptionError("alerts and rooms need the sites' time zones and shift ends: give ", Option("config"))
        self._charts = self._source.read_charts(import_torch)
        charts = self._charts.values()
        end_time = self._until
        if end_time is None:
            end_time = max((chart.last_documented_time for chart in charts), default=0.0)

        from orcast.simulator.alert_subprocess import compute_alerts_in_subprocess, should_use_subprocess
        from orcast.simulator.replay import replay_cases, replay_sites
        from orcast.simulator.site_replay import StaffReplay

        model = self._model = resolve_model(self._model)

        def emit_messages(output: OutputName, messages: Sequence[_OutputMessage]) -> None:
            self._message_counts[output] += len(messages)
            if output in sinks:
                sinks[output](messages)

        def iter_case_outputs() -> Iterator[CaseOutputs]:
            batches = replay_cases(
                charts,
                model,
                self.sites,
                every_minutes=self._interval_minutes,
                until=end_time,
                emit_updates=needs_rooms,
            )
            for batch in batches:
                emit_messages("forecasts", batch.forecasts)
                self._site_by_case.update((forecast.case_id, forecast.site) for forecast in batch.forecasts)
                yield batch

        emits_rooms = "rooms" in sinks
        staff = None
        if self._roster:
            rosters = build_past_rosters(self._roster, self.sites, (chart.last_documented_time for chart in charts))
            staff = StaffReplay(rosters, is_staff_only=sinks.keys() <= {"forecasts", "assignments"})
        # Transferring room messages from a child process would cost as much time as the process saves.
        if needs_rooms and not emits_rooms and should_use_subprocess(len(charts)):
            site_outputs = compute_alerts_in_subprocess(
                iter_case_outputs(),
                model.habits,
                self.sites,
                every_minutes=self._interval_minutes,
                until=end_time,
                emit_recovery="recovery" in sinks,
                staff=staff,
            )
        else:
            site_outputs = replay_sites(
                iter_case_outputs(),
                model.habits,
                self.sites,
                every_minutes=self._interval_minutes,
                until=end_time,
                emit_rooms=emits_rooms,
                emit_recovery="recovery" in sinks,
                staff=staff,
            )
        for outputs in site_outputs:
            emit_messages("rooms", outputs.rooms)
            emit_messages("alerts", outputs.alerts)
            emit_messages("assignments", outputs.assignments)
            emit_messages("recovery", outputs.recovery)
        if "assignments" in sinks and charts and not self._message_counts["assignments"]:
            self._on_progress("Nobody was assigned. Check that the roster's dates and sites match the cases'.")
        self._report_missing_outputs(model)

    def create_table_builder(self, output: OutputName) -> FlatTableBuilder:
        from orcast.presentation.flat_tables import FlatTableBuilder

        return FlatTableBuilder(_MESSAGE_TYPES[output], self._get_procedure)

    def build_table(self, output: OutputName, builder: FlatTableBuilder) -> pa.Table:
        """Return the rows that `run` passed to `builder`. Forecasts and rooms gain their outcomes."""
        from orcast.evaluation.outcomes import append_case_outcomes, append_room_outcomes

        table = builder.build_table(self.sites, self._source.reader.resolve_timezone())
        span = resolve_model(self._model).span
        if output == "forecasts":
            return append_case_outcomes(table, self._charts.values(), span)
        if output == "rooms":
            return append_room_outcomes(table, self._charts.values(), span, self.sites)
        return table

    def _get_procedure(self, forecast: Forecast) -> str | None:
        booking = self._charts[forecast.case_id].get_booking(forecast.as_of.timestamp())
        return booking.procedure if booking else None

    def write_files(self, paths: Mapping[OutputName, Path]) -> None:
        """Run the replay into `paths`, with formats by suffix. No file appears until all are complete."""
        formats = {output: get_table_format(path) for output, path in paths.items()}
        tables = {output: self.create_table_builder(output) for output in paths if formats[output] != "jsonl"}
        with ExitStack() as stack:
            files = {
                output: stack.enter_context(open_atomic_binary(path, private=True)) for output, path in paths.items()
            }
            sinks: dict[OutputName, MessageSink] = {
                output: partial(_write_json_lines, file) for output, file in files.items()
            }
            self.run(sinks | {output: builder.add_messages for output, builder in tables.items()})
            for output, builder in tables.items():
                from orcast.presentation.tables import write_table_to_stream

                write_table_to_stream(
                    files[output], formats[output], self.build_table(output, builder), sheet_name=output.capitalize()
                )
        for output, path in paths.items():
            case_count_text = f" for {len(self._site_by_case):,} cases" if output == "forecasts" else ""
            noun = "recovery forecasts" if output == "recovery" else output
            self._on_progress(f"Wrote {self._message_counts[output]:,} {noun}{case_count_text} to {path}.")

    def _report_missing_outputs(self, model: Model) -> None:
        if not self._site_by_case:
            self._on_progress(f"No case was running at a tick. This model needs a documented {model.span.start}.")
        unknown_sites = sorted(set(self._site_by_case.values()) - set(self.sites))
        if self.sites and unknown_sites:
            names = ", ".join(unknown_sites)
            self._on_progress(f"{self._config} lacks these sites, which get no overruns or alerts: {names}")


def _write_json_lines(file: BinaryIO, messages: Sequence[_OutputMessage]) -> None:
    file.writelines(message.__pydantic_serializer__.to_json(message) + b"\n" for message in messages)
