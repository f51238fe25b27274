from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("replay")
@options.add_records_argument
@options.model
@options.config
@click.option("--every", type=click.IntRange(1, 1440), default=5, metavar="MINUTES", help="Minutes between forecasts.")
@click.option("--until", type=options.TimestampType(), help="Stop at this time, not at the last record.")
@click.option("--out", type=options.OUTPUT, required=True, help=f"The forecasts. {options.OUTPUT_FORMAT_HELP}")
@click.option("--alerts", type=options.OUTPUT, help="Also write the alerts. Needs --config.")
@click.option("--rooms", type=options.OUTPUT, help="Also write the rooms' forecasts. Needs --config.")
@click.option("--roster", type=options.FILE, help="A spreadsheet of shifts, to follow the relief advice with.")
@click.option("--assignments", type=options.OUTPUT, help="Also write who covered each room. Needs --roster.")
@click.option("--recovery", type=options.OUTPUT, help="Also write the recovery room's forecasts. Needs --config.")
@options.add_table_options
def run_command(
    records: "Records",
    model: Path,
    config: Path | None,
    every: int,
    until: datetime | None,
    out: Path,
    alerts: Path | None,
    rooms: Path | None,
    roster: Path | None,
    assignments: Path | None,
    recovery: Path | None,
    **table: Unpack["TableOptions"],
) -> None:
    """Forecast past cases as the worker would have, seeing only what had been documented."""
    from orcast.api.replay import OutputName, ReplayJob

    options.check_outputs_are_not_inputs(
        [records, config, roster, table.get("mapping")], [out, alerts, rooms, assignments, recovery]
    )
    paths: dict[OutputName, Path] = {"forecasts": out}
    if alerts:
        paths["alerts"] = alerts
    if rooms:
        paths["rooms"] = rooms
    if assignments:
        paths["assignments"] = assignments
    if recovery:
        paths["recovery"] = recovery
    ReplayJob(
        records,
        model,
        every=every,
        config=config,
        until=until,
        on_progress=options.print_progress,
        table=table,
        roster=roster,
    ).write_files(paths)
