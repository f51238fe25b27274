from pathlib import Path
from zoneinfo import ZoneInfo

import click

from orcast.cli import options


@click.command("hl7")
@click.argument("files", type=options.FILE, nargs=-1, required=True)
@options.timezone
@options.config
@click.option("--out", type=options.OUTPUT, required=True, help="The records file to write.")
def run_command(files: tuple[Path, ...], timezone: ZoneInfo | None, config: Path | None, out: Path) -> None:
    """Read files of HL7 v2 messages: SIU bookings, ORU readings and RAS medications."""
    from orcast.connectors.hl7.importer import read_hl7_records
    from orcast.schemas.record_files import write_records

    options.check_outputs_are_not_inputs([*files, config], [out])
    count = write_records(out, read_hl7_records(files, config, timezone, options.print_progress))
    options.print_progress(f"Wrote {count:,} records to {out}")
