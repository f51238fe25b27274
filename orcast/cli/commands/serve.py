import sys
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.tables import TableOptions


@click.command("serve")
@click.option("--config", type=options.FILE, required=True, help="The settings file: sites, time zones and shift ends.")
@click.option(
    "--data", type=click.Path(file_okay=False, path_type=Path), required=True, help="The directory for all its state."
)
@click.option("--model", type=options.DIRECTORY, help="Use this model.  [default: train one automatically]")
@click.option("--roster", type=options.FILE, help="A spreadsheet of shifts. It is read again whenever it changes.")
@click.option("--watch", type=options.DIRECTORY, help="Import the exports and records files that appear here.")
@click.option("--host", default="127.0.0.1", help="The board's address. Any but loopback needs sign-in or tokens.")
@click.option("--port", type=click.IntRange(0, 65535), default=8150, help="The port of the board and the HTTP API.")
@click.option(
    "--tls", type=(options.FILE, options.FILE), metavar="CERTIFICATE KEY", help="Serve HTTPS, from PEM files."
)
@click.option("--hl7-port", type=click.IntRange(0, 65535), help="Take HL7 v2 over MLLP on this port.")
@click.option("--hl7-host", default="127.0.0.1", help="The address for --hl7-port.")
@click.option(
    "--hl7-tls", type=(options.FILE, options.FILE), metavar="CERTIFICATE KEY", help="Take HL7 over TLS, from PEM files."
)
@click.option("--hl7-client-ca", type=options.FILE, help="Accept only HL7 senders with a certificate from this CA.")
@click.option(
    "--preset", type=click.Choice(["default", "quick"]), default="default", help="For automatic training; see `train`."
)
@options.add_table_options
def run_command(
    config: Path,
    data: Path,
    model: Path | None,
    watch: Path | None,
    roster: Path | None,
    host: str,
    port: int,
    tls: tuple[Path, Path] | None,
    hl7_port: int | None,
    hl7_host: str,
    hl7_tls: tuple[Path, Path] | None,
    hl7_client_ca: Path | None,
    preset: str,
    **table: Unpack["TableOptions"],
) -> None:
    """Run the whole live service in one process, with no Kafka or Redis.

    Records come by HL7, by POST /api/records, or as files in --watch. Without --model it starts with wide forecasts
    from booked lengths, and trains a model as soon as it has enough finished cases.
    """
    from orcast.board.access.authentication import Authenticator
    from orcast.board.server import BoardServer
    from orcast.cli.process import tune_for_latency
    from orcast.common.hosts import create_server_socket
    from orcast.config.settings_file import load_sites
    from orcast.connectors.hl7.listener import create_server_tls_context
    from orcast.services.serve.data_directory import DataDirectory
    from orcast.services.serve.process import ServeOptions, run_service

    if hl7_client_ca and not hl7_tls:
        raise click.UsageError("--hl7-client-ca needs the listener's certificate too: add --hl7-tls")
    if watch and watch.resolve() == data.resolve():
        raise click.UsageError("--watch and --data must be different directories")
    load_sites(config)  # before anything is created
    data_directory = DataDirectory(data)
    with data_directory.open_for_serving():
        serve_options = ServeOptions(
            config,
            data_directory,
            training_command=[
                sys.executable,
                "-P",
                "-m",
                "orcast.cli.training_process",
                str(data),
                str(config),
                preset,
            ],
            model=model,
            watch=watch,
            roster=roster,
            table=table,
            hl7_socket=None if hl7_port is None else create_server_socket(hl7_host, hl7_port),
            hl7_tls=create_server_tls_context(*hl7_tls, hl7_client_ca) if hl7_tls else None,
        )
        server = BoardServer(host, port, Authenticator.load(config), tls)
        run_service(serve_options, server, on_loaded=tune_for_latency, on_output=click.echo)
