from pathlib import Path
from zoneinfo import ZoneInfo

import click

from orcast.cli import options


@click.group("listen")
def run_command() -> None:
    """Take a hospital's live feed, and send it to Kafka."""


@run_command.command("hl7")
@options.config
@options.timezone
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=2575)
@click.option("--tls-cert", type=options.FILE, help="The listener's certificate, in PEM. It turns on TLS.")
@click.option("--tls-key", type=options.FILE, help="Its private key, unless the certificate's file holds that too.")
@click.option("--tls-client-ca", type=options.FILE, help="Accept only senders with a certificate that this CA signed.")
@click.option(
    "--state",
    type=options.OUTPUT,
    show_default="~/.local/state/orcast/PREFIX.hl7.sqlite",
    help="The state file, which stores bookings, rooms and message ids.",
)
@click.option(
    "--http-port", type=click.IntRange(0, 65535), help="Serve /live, /ready and /metrics here; 0 picks a port."
)
@click.option("--http-host", default="127.0.0.1", help="The address for --http-port.")
def run_hl7(
    config: Path | None,
    timezone: ZoneInfo | None,
    host: str,
    port: int,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_client_ca: Path | None,
    state: Path | None,
    http_port: int | None,
    http_host: str,
) -> None:
    """Take HL7 v2 over MLLP. A message is acknowledged once Kafka has its records."""
    from orcast.connectors.hl7.listener import create_server_tls_context
    from orcast.services.hl7_listener import run_hl7_listener

    if (tls_key or tls_client_ca) and not tls_cert:
        raise click.UsageError("TLS needs the listener's certificate too: add --tls-cert")
    tls = create_server_tls_context(tls_cert, tls_key, tls_client_ca) if tls_cert else None
    http_address = None if http_port is None else (http_host, http_port)
    run_hl7_listener(
        host,
        port,
        config=config,
        timezone=timezone,
        tls=tls,
        state_path=state,
        http_address=http_address,
    )
