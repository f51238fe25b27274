from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.tables import TableOptions


@click.command("table")
@click.argument("files", type=options.FILE, nargs=-1, required=True)
@options.config
@click.option("--out", type=options.OUTPUT, required=True, help="The records file to write.")
@options.add_table_options
def run_command(files: tuple[Path, ...], out: Path, config: Path | None, **table: Unpack["TableOptions"]) -> None:
    """Read CSV, Excel or Parquet exports of cases, events, vitals or medications.

    A first run drafts a file for --mapping, beside the records.
    """
    from orcast.sources.loading import load_optional_sites
    from orcast.sources.tables import ExportReader

    options.check_outputs_are_not_inputs([*files, config, table.get("mapping")], [out])
    count = ExportReader(load_optional_sites(config), options.print_progress, table).write_records(files, out)
    options.print_progress(f"Wrote {count:,} records to {out}")
