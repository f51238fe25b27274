from pathlib import Path

import click

from orcast.cli import options


@click.command("export")
@click.option("--out", type=options.OUTPUT, required=True, help="The records file to write.")
def run_command(out: Path) -> None:
    """Save all that the input topics hold as records, to train the next model on."""
    from orcast.schemas.record_files import write_records
    from orcast.streams.maintenance import export_records

    count = write_records(out, export_records(options.print_progress))
    options.print_progress(f"Wrote {count:,} records to {out}")
