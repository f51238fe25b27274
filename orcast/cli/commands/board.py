from pathlib import Path
from typing import Literal

import click

from orcast.cli import options, service


@click.command("board")
@click.option(
    "--config", type=options.FILE, help="The settings: sites, and who may sign in.  [default: the worker's sites]"
)
@click.option("--model", type=options.DIRECTORY, help="The workers' model, to plan days to come and estimate add-ons.")
@click.option("--archive", type=options.DIRECTORY, help="The archive, to show days that Kafka no longer holds.")
@click.option("--host", default="127.0.0.1", help="Any but loopback needs sign-in or tokens.")
@click.option("--port", type=click.IntRange(0, 65535), default=8150)
@click.option("--clock", type=click.Choice(["wall", "stream"]), help="[default: the worker's; with --config, wall]")
@click.option(
    "--tls", type=(options.FILE, options.FILE), metavar="CERTIFICATE KEY", help="Serve HTTPS, from PEM files."
)
def run_command(
    config: Path | None,
    model: Path | None,
    archive: Path | None,
    host: str,
    port: int,
    clock: Literal["wall", "stream"] | None,
    tls: tuple[Path, Path] | None,
) -> None:
    """Serve the board and the HTTP API over a live deployment."""
    from orcast.board.access.authentication import Authenticator
    from orcast.board.server import BoardServer
    from orcast.config.settings_file import load_board_sites
    from orcast.services.board.service import run_board

    sites = load_board_sites(config)
    run_board(
        sites,
        BoardServer(host, port, Authenticator.load(config), tls),
        clock,
        model,
        on_progress=service.log_progress,
        archive_directory=archive,
        on_output=click.echo,
    )
