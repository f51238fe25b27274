from pathlib import Path

import click

from orcast.cli import options, service


@click.command("archive")
@click.option("--out", type=options.OUTPUT, required=True, help="The archive's directory: a new one, or one to add to.")
@click.option(
    "--keep-days", type=click.IntRange(1, 100_000), help="Delete the files of older days.  [default: keep all]"
)
@click.option("--once", is_flag=True, help="Save what the topics hold now, and exit.")
@service.port
@service.host
def run_command(out: Path, keep_days: int | None, once: bool, port: int | None, host: str) -> None:
    """Keep records, rooms' forecasts, alerts and coordinators' entries in daily files.

    Needs ORCAST_KAFKA. It resumes from its last commit, and runs until it is stopped.
    """
    from orcast.services.archiver import run_archiver
    from orcast.streams.backends.kafka.log import KafkaLog

    stop_event = service.initialize_service("archive", host, port)
    run_archiver(KafkaLog(), stop_event, out, keep_days, once=once, on_progress=service.log_progress)
