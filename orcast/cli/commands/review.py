from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("review")
@options.add_records_argument
@click.option("--config", type=options.FILE, required=True, help="The settings file: sites, time zones and shift ends.")
@click.option("--day", type=options.DateType(), help="Review this one day, with the forecasts that were sent.")
@click.option("--surgeons", is_flag=True, help="List each surgeon's figures too.")
@click.option("--blocks", type=options.FILE, help="A sheet with the block schedule.  [default: inferred]")
@click.option("--out", type=options.OUTPUT, required=True, help="The directory for review.html, .xlsx and .json.")
@options.add_table_options
def run_command(
    records: "Records",
    config: Path,
    day: date | None,
    surgeons: bool,
    blocks: Path | None,
    out: Path,
    **table: Unpack["TableOptions"],
) -> None:
    """How the rooms ran, what is most worth changing, and how many to staff late. It needs no model.

    RECORDS is a spreadsheet export, records files or an archive.
    """
    from orcast.api.review import review
    from orcast.common.files import validate_replaceable_directory

    validate_replaceable_directory(out, "review.json")
    result = review(
        records, config=config, day=day, surgeons=surgeons, blocks=blocks, say=options.print_progress, **table
    )
    result.save(out)
    click.echo(result)
    options.print_progress(f"Wrote {out / 'review.html'}, with review.xlsx and review.json beside it")
