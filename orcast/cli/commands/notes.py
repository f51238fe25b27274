from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions

_config_option = click.option(
    "--config", type=options.FILE, required=True, help="The settings file, with a [notes] section."
)


@click.group("notes")
def run_command() -> None:
    """Extract fields from bookings' notes with a local language model."""


@run_command.command("extract")
@options.add_records_argument
@_config_option
@click.option("--out", type=options.OUTPUT, required=True, help="The records file to write.")
@options.add_table_options
def run_extract(records: "Records", config: Path, out: Path, **table: Unpack["TableOptions"]) -> None:
    """Copy a records file, adding each note's fields to its booking as attributes."""
    from orcast.api.records import read_records
    from orcast.connectors.notes.extractor import enrich_records
    from orcast.connectors.notes.settings import require_note_settings
    from orcast.schemas.record_files import write_records

    options.check_outputs_are_not_inputs([records, config, table.get("mapping")], [out])
    originals = read_records(records, config=config, say=options.print_progress, **table)
    count = write_records(out, enrich_records(originals, require_note_settings(config), options.print_progress))
    options.print_progress(f"Wrote {count:,} records to {out}")


@run_command.command("follow")
@_config_option
@click.option("--from-start", is_flag=True, help="Also read the bookings of cases that are long past.")
@click.option("--until-idle", type=click.FloatRange(0), metavar="SECONDS", help="Exit after this long with no booking.")
def run_follow(config: Path, from_start: bool, until_idle: float | None) -> None:
    """Beside a worker: publish each booking again with its note's fields. Needs ORCAST_KAFKA."""
    from orcast.services.notes import run_note_extractor

    run_note_extractor(config, from_start=from_start, until_idle=until_idle, on_progress=options.print_progress)
