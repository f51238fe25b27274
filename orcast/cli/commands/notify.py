from pathlib import Path

import click

from orcast.cli import options, service


@click.command("notify")
@click.option("--config", type=options.FILE, required=True, help="The settings file, with a [notify] section.")
@click.option("--test", is_flag=True, help="Send a test message to each destination, and exit.")
@click.option("--to", multiple=True, metavar="DESTINATION", help="With --test, only to this one.")
@click.option(
    "--state",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The delivery state file.  [default: under ~/.local/state/orcast]",
)
@service.port
@service.host
def run_command(config: Path, test: bool, to: tuple[str, ...], state: Path | None, port: int | None, host: str) -> None:
    """Send alerts to chat, mail, pagers and webhooks.

    Needs ORCAST_KAFKA, except with --test.
    """
    from orcast.services.notifier import run_notifier, send_test_notifications
    from orcast.streams.backends.kafka.log import KafkaLog

    if test:
        send_test_notifications(config, to, options.print_progress)
    elif to:
        raise click.UsageError("--to goes with --test; the routes in the settings say where alerts go")
    else:
        stop_event = service.initialize_service("notify", host, port)
        run_notifier(KafkaLog(), stop_event, config, state, service.log_progress)
