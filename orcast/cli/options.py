"""Arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import click

from orcast.common.arguments import parse_date, parse_timestamp, parse_timezone
from orcast.common.errors import OrcastError

if TYPE_CHECKING:
    from orcast.sources.records import Records


def _convert_timezone(name: str) -> ZoneInfo:
    try:
        return parse_timezone(name)
    except OrcastError as error:
        raise click.BadParameter(str(error)) from None


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
FILE_OR_DIRECTORY = click.Path(exists=True, path_type=Path)
OUTPUT = click.Path(path_type=Path)

model = click.option("--model", type=DIRECTORY, required=True, help="A directory written by `orcast train`.")
config = click.option("--config", type=FILE, help="The settings file: sites, time zones and shift ends.")
seed = click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="The same seed gives the same result.")
relative_values = click.option(
    "--relative-values",
    type=FILE,
    help="A table with the columns code and value. Of a case's codes, the primary one has the highest value.",
)
timezone = click.option(
    "--timezone",
    type=_convert_timezone,
    metavar="ZONE",
    help="The hospital's time zone, such as America/Chicago, for times that have no offset. Or use --config.",
)

OUTPUT_FORMAT_HELP = "The suffix selects the format: .xlsx, .csv, .parquet or .jsonl."

_TABLE_OPTIONS = (
    timezone,
    click.option("--mapping", type=FILE, help="A TOML file that says what a table's columns are."),
    click.option("--site", help="A table's site.  [default: the only one in --config, or main]"),
    click.option("--sheet", help="Read only this sheet of a workbook."),
    click.option(
        "--dates", type=click.Choice(["day-first", "month-first", "year-first"]), help="How to read 01/03/22."
    ),
    click.option("--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark in 1.234 and 1,234."),
    click.option("--encoding", help="The encoding of a table that is text, such as cp1250."),
    click.option(
        "--repeated-hour",
        type=click.Choice(["first", "second", "skip"]),
        help="Which 01:30 a table means on the night that clocks go back, or to leave those rows out.",
    ),
    click.option(
        "--purpose",
        type=click.Choice(["bookings", "log"]),
        help="Whether a table's bare Start, End and Duration are booked or actual.",
    ),
)


class TimestampType(click.ParamType):
    """An ISO 8601 time with an offset."""

    name = "time"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        try:
            return datetime.fromtimestamp(parse_timestamp(value), UTC)
        except OrcastError as error:
            raise click.BadParameter(str(error), ctx, param) from None


class DateType(click.ParamType):
    """A date, as 2027-03-02."""

    name = "day"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> date:
        try:
            return parse_date(value)
        except OrcastError as error:
            raise click.BadParameter(str(error), ctx, param) from None


def add_records_argument(command: Callable[..., None], *, required: bool = True) -> Callable[..., None]:
    """Add RECORDS, --first-day and --last-day to `command`, which receives them as one `records` argument."""

    @click.argument("paths", metavar="RECORDS...", nargs=-1, required=required, type=FILE_OR_DIRECTORY)
    @click.option("--first-day", type=DateType(), help="Only the cases of this day or later, as 2027-03-02.")
    @click.option("--last-day", type=DateType(), help="Only the cases of this day or earlier.")
    @wraps(command)
    def call_with_records(
        paths: tuple[Path, ...], first_day: date | None, last_day: date | None, **arguments: object
    ) -> None:
        from orcast.sources.records import between

        command(records=between(paths, first_day, last_day) if paths else None, **arguments)

    return call_with_records


def check_outputs_are_not_inputs(inputs: Sequence[Records | None], outputs: Sequence[Path | None]) -> None:
    """Raise `click.UsageError` if a path in `outputs` is repeated, or would be read as part of `inputs`."""
    from orcast.sources.records import is_input_file, list_input_paths

    used_paths = [path for records in inputs if records for path in list_input_paths(records)]
    for path in outputs:
        if path is None or path.parent == Path("/dev"):
            continue
        if is_input_file(path, used_paths):
            raise click.UsageError(f"{path} is named twice; writing to it would lose what it holds")
        used_paths.append(path)


def print_progress(message: str) -> None:
    """Print `message` to standard error, which keeps standard output for results."""
    click.echo(message, err=True)


def add_table_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add every `TableOptions` key as an option of `command`, since an import error may request any of them."""
    for option in reversed(_TABLE_OPTIONS):
        command = option(command)
    return command
