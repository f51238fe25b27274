from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("scenario")
@options.add_records_argument
@click.option("--config", type=options.FILE, required=True, help="The settings file: sites, time zones and shift ends.")
@click.option("--scenario", "scenario_path", type=options.FILE, required=True, help="A TOML file with the changes.")
@click.option("--out", type=options.OUTPUT, required=True, help="The directory for scenario.html, .xlsx and .json.")
@options.add_table_options
def run_command(
    records: "Records", config: Path, scenario_path: Path, out: Path, **table: Unpack["TableOptions"]
) -> None:
    """What if: replay a past period with rooms, blocks, shifts, turnovers or volumes changed. It needs no model.

    RECORDS is a spreadsheet export, records files or an archive.
    """
    from orcast.api.scenarios import scenario
    from orcast.common.files import validate_replaceable_directory

    validate_replaceable_directory(out, "scenario.json")
    result = scenario(records, config=config, scenario=scenario_path, say=options.print_progress, **table)
    result.save(out)
    click.echo(result)
    options.print_progress(f"Wrote {out / 'scenario.html'}, with scenario.xlsx and scenario.json beside it")
