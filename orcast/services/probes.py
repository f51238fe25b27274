"""The HTTP server for a service's health probes and Prometheus metrics."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from http import HTTPStatus

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from orcast.common.errors import OrcastError
from orcast.streams.checkpointed_consumer import get_seconds_since_contact
from orcast.streams.logs import log_event

Probe = Callable[[], bool]

LIVENESS_TIMEOUT_SECONDS = 120
_CONSUMER_READINESS_TIMEOUT_SECONDS = 25


def build_consumer_probes(command: str) -> dict[str, Probe]:
    """Return the probes of the `CheckpointedConsumer` of `command`. Both measure its last contact with the log."""
    started_at = time.monotonic()

    def is_live() -> bool:
        return min(get_seconds_since_contact(command), time.monotonic() - started_at) < LIVENESS_TIMEOUT_SECONDS

    def is_ready() -> bool:
        return get_seconds_since_contact(command) < _CONSUMER_READINESS_TIMEOUT_SECONDS

    return {"live": is_live, "ready": is_ready}


def serve_probes_in_thread(
    host: str, port: int, probes: Mapping[str, Probe], refresh_metrics: Callable[[], None] = lambda: None
) -> None:
    """Run `serve_probes` on its own event loop, in a daemon thread."""
    loop = asyncio.new_event_loop()
    loop.run_until_complete(serve_probes(host, port, probes, refresh_metrics))
    threading.Thread(target=loop.run_forever, daemon=True).start()


async def serve_probes(host: str, port: int, probes: Mapping[str, Probe], refresh_metrics: Callable[[], None]) -> int:
    """Start serving /metrics and the health probes on the running event loop.

    Args:
        host: The address to bind.
        port: The port to bind; 0 selects a free one.
        probes: Predicates by path name. For example, "ready" is served at /ready with status 200 or 503.
        refresh_metrics: Called before each scrape.

    Returns:
        The bound port.

    Raises:
        OrcastError: The address cannot be bound.
    """

    async def handle_metrics(request: web.Request) -> web.Response:
        refresh_metrics()
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.router.add_get("/metrics", handle_metrics)
    for probe_name, probe in probes.items():
        app.router.add_get(f"/{probe_name}", partial(_handle_probe, probe_name, probe))
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise OrcastError(f"can't listen on {host} port {port}: {error.strerror}") from None
    _, bound_port, *_ = runner.addresses[0]
    log_event("Serving health and metrics", host=host, port=bound_port)
    return int(bound_port)


async def _handle_probe(probe_name: str, probe: Probe, request: web.Request) -> web.Response:
    if probe():
        return web.Response(text=f"{probe_name}\n")
    return web.Response(status=HTTPStatus.SERVICE_UNAVAILABLE, text=f"not {probe_name}\n")
