from datetime import datetime
from pathlib import Path

import click

from orcast.cli import options


@click.command("simulate")
@click.option("--cases", type=click.IntRange(1, 10_000_000), default=1000, help="Cases booked; a few are cancelled.")
@options.seed
@click.option("--rooms", type=click.IntRange(1, 1000), default=16, help="Each does about four cases on a weekday.")
@click.option("--start", type=click.DateTime(["%Y-%m-%d"]), default="2027-03-01", help="The first day of surgery.")
@click.option("--out", type=options.OUTPUT, required=True, help="The records file to write.")
def run_command(cases: int, seed: int, rooms: int, start: datetime, out: Path) -> None:
    """Write a synthetic hospital's records.

    Its site is `main`, in America/Chicago, with shifts that end at 15:00 and 17:00.
    """
    from orcast.schemas.record_files import write_records
    from orcast.simulator.hospital.scheduling import simulate

    if not 1970 <= start.year <= 2200:
        raise click.BadParameter("the year must be from 1970 to 2200", param_hint="--start")
    count = write_records(out, simulate(cases, seed, rooms=rooms, start=start.date()))
    options.print_progress(f"Wrote {count:,} records of {cases:,} synthetic cases to {out}")
