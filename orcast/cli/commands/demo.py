import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("demo")
@partial(options.add_records_argument, required=False)
@click.option("--model", type=options.DIRECTORY, help="Use this model, and train none.")
@options.config
@click.option("--start", type=options.TimestampType(), help="With an offset.  [default: 13:00 on a busy day]")
@click.option("--rooms", type=click.IntRange(1, 200), default=12, help="The size of the simulated hospital.")
@click.option("--speed", type=click.FloatRange(0, 3600, min_open=True), default=30.0, help="Times real time.")
@click.option("--paused", is_flag=True, help="Wait for Play to be pressed on the board.")
@click.option("--port", type=click.IntRange(0, 65535), help="On loopback.  [default: 8150, or any free port]")
@click.option(
    "--board/--text",
    default=None,
    help="Serve the board until Ctrl-C, or print the day at once and exit.  [default: the board, at a terminal]",
)
@click.option("--roster", type=options.FILE, help="A spreadsheet of shifts. The simulated hospital has its own.")
@options.seed
@options.add_table_options
def run_command(
    records: "Records | None",
    model: Path | None,
    config: Path | None,
    start: datetime | None,
    rooms: int,
    speed: float,
    paused: bool,
    port: int | None,
    board: bool | None,
    roster: Path | None,
    seed: int,
    **table: Unpack["TableOptions"],
) -> None:
    """Play a simulated day, or a day of your RECORDS, on the board. It needs no servers."""
    from orcast.services.demo import create_demo_server, prepare_demo_day, print_demo_day, serve_demo_board

    if board is None:
        board = sys.stdout.isatty() or port is not None
    server = create_demo_server(port, config) if board else None
    day = prepare_demo_day(
        records,
        model,
        config,
        start=start,
        room_count=rooms,
        seed=seed,
        roster=roster,
        on_progress=options.print_progress,
        **table,
    )
    if server:
        serve_demo_board(
            day, server, speed=speed, paused=paused, on_progress=options.print_progress, on_output=click.echo
        )
    else:
        print_demo_day(day.playback, day.sites, day.start_time, click.echo)
