"""Logging, probes and shutdown handling for the commands that consume topics."""

from threading import Event

import click

port = click.option(
    "--port", type=click.IntRange(0, 65535), help="Serve /live, /ready and /metrics here; 0 picks a port."
)
host = click.option("--host", default="127.0.0.1", help="The address for --port.")


def log_progress(message: str) -> None:
    """Write `message` to the service's JSON log."""
    from orcast.streams.logs import log_event

    log_event(message)


def initialize_service(command: str, host: str, port: int | None) -> Event:
    """Configure logging, serve the probes of `command` if `port` is set, and return the event that a signal sets."""
    from orcast.services.lifecycle import initialize_process
    from orcast.services.probes import build_consumer_probes, serve_probes_in_thread

    stop_event = initialize_process()
    if port is not None:
        serve_probes_in_thread(host, port, build_consumer_probes(command))
    return stop_event
