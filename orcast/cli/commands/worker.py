from pathlib import Path
from typing import Literal

import click

from orcast.cli import options


@click.command("worker")
@options.model
@click.option("--config", type=options.FILE, required=True, help="The settings file: sites, time zones and shift ends.")
@click.option(
    "--clock",
    type=click.Choice(["wall", "stream"]),
    default="wall",
    help="Follow the system clock, or the watermarks that `orcast publish` sends.",
)
@click.option("--port", type=click.IntRange(0, 65535), help="Serve /live, /ready and /metrics here; 0 picks a port.")
@click.option("--host", default="127.0.0.1", help="The address for --port.")
def run_command(model: Path, config: Path, clock: Literal["wall", "stream"], port: int | None, host: str) -> None:
    """Forecast live cases: records from Kafka in; forecasts, rooms and alerts out.

    Needs ORCAST_KAFKA and ORCAST_REDIS. Workers with the same ORCAST_PREFIX share the load.
    When the model's directory is replaced, the worker loads the new model automatically.
    """
    from orcast.config.settings_file import load_sites
    from orcast.streams.backends.connection import Connection

    # Validate the settings before importing PyTorch, which takes seconds.
    sites = load_sites(config)
    connection = Connection.from_environment()
    connection.build_redis_options()

    from orcast.cli.process import tune_for_latency
    from orcast.services.worker.process import initialize_worker, run_and_exit

    context, model_reloader = initialize_worker(model, sites, clock, connection)
    if clock == "wall":
        tune_for_latency()
    run_and_exit(context, model_reloader, http_address=None if port is None else (host, port), show_error=_print_error)


def _print_error(message: str) -> None:
    click.ClickException(message).show()
