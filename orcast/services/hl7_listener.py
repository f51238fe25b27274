"""The `orcast listen hl7` process, which sends the HL7 listener's records to Kafka."""

import asyncio
import logging
import socket
import ssl
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from zoneinfo import ZoneInfo

from orcast.common.errors import OrcastError
from orcast.common.files import get_state_directory
from orcast.common.hosts import create_server_socket, is_loopback
from orcast.connectors.hl7 import metrics
from orcast.connectors.hl7.intake import MessageIntake
from orcast.connectors.hl7.listener import MllpListener
from orcast.connectors.hl7.state import Hl7StateStore
from orcast.connectors.hl7.translator import Translator
from orcast.services.lifecycle import initialize_process, wait_for_event
from orcast.services.probes import serve_probes_in_thread
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.admin import ensure_topics
from orcast.streams.client import Producer
from orcast.streams.logs import log_event
from orcast.streams.protocols import LogProducer
from orcast.streams.topics import INPUT_TOPICS

_KAFKA_TIMEOUT_SECONDS = 20  # Senders time out after about 30 seconds.
_KAFKA_PROBE_INTERVAL_SECONDS = 5
_KAFKA_UNAVAILABLE_AFTER_SECONDS = 15


def run_hl7_listener(
    host: str,
    port: int,
    *,
    config: Path | None,
    timezone: ZoneInfo | None,
    tls: ssl.SSLContext | None,
    state_path: Path | None,
    http_address: tuple[str, int] | None,
) -> None:
    """Accept HL7 over MLLP until SIGINT or SIGTERM, and send its records to the Kafka in `ORCAST_KAFKA`.

    Args:
        host: The address to listen on.
        port: The MLLP port. 0 selects a free one.
        config: The settings file.
        timezone: The zone of times with no offset, if `config` does not give it.
        tls: The server's TLS context, or None for plain TCP.
        state_path: The SQLite state file. Defaults to one in the user's state directory.
        http_address: The host and port for /live, /ready and /metrics, or None.
    """
    stop_event = initialize_process()
    connection = Connection.from_environment()
    with closing(Hl7StateStore(state_path or get_state_directory() / f"{connection.prefix}.hl7.sqlite")) as state:
        translator = Translator.from_config(config, timezone, state)
        with Producer(connection, timeout=_KAFKA_TIMEOUT_SECONDS, required_topics=INPUT_TOPICS) as producer:
            server_socket = create_server_socket(host, port)
            intake = create_intake(translator, producer)
            if http_address:
                _HealthMonitor(intake, connection).start_server(*http_address)
            serve_hl7(intake, server_socket, tls, stop_event)


def create_intake(translator: Translator, producer: LogProducer) -> MessageIntake:
    return MessageIntake(translator, lambda records: producer.send(*records))


def serve_hl7(
    intake: MessageIntake, server_socket: socket.socket, tls: ssl.SSLContext | None, stop_event: threading.Event
) -> None:
    """Pass the messages that arrive on `server_socket` to `intake` until `stop_event` is set."""

    async def serve_connections() -> None:
        loop_stop_event = asyncio.Event()
        waiter = asyncio.create_task(wait_for_event(stop_event))
        waiter.add_done_callback(lambda _: loop_stop_event.set())
        await MllpListener(intake).serve(server_socket, tls, loop_stop_event)

    address, port = server_socket.getsockname()[:2]
    log_event(f"Listening for HL7 on {address}:{port}{', with TLS' if tls else ''}", port=port)
    verifies_clients = tls is not None and tls.verify_mode == ssl.CERT_REQUIRED
    if not verifies_clients and not is_loopback(address):
        log_event("Anyone who can reach this port can send records; require client certificates", logging.WARNING)
    asyncio.run(serve_connections())


class _HealthMonitor:
    """Reports readiness: whether a message could be stored. It polls Kafka, because a feed can be idle for hours."""

    def __init__(self, intake: MessageIntake, connection: Connection) -> None:
        self._intake = intake
        self._connection = connection
        self._last_kafka_response_time = time.monotonic()

    def start_server(self, host: str, port: int) -> None:
        threading.Thread(target=self._poll_kafka, daemon=True).start()
        probes = {"live": lambda: True, "ready": self._is_ready}
        serve_probes_in_thread(host, port, probes, lambda: metrics.READY.set(self._is_ready()))

    def _is_ready(self) -> bool:
        is_kafka_available = time.monotonic() - self._last_kafka_response_time < _KAFKA_UNAVAILABLE_AFTER_SECONDS
        return is_kafka_available and not self._intake.is_failing

    def _poll_kafka(self) -> None:
        while True:
            time.sleep(_KAFKA_PROBE_INTERVAL_SECONDS)
            with suppress(OrcastError, OSError):
                ensure_topics(self._connection, INPUT_TOPICS, for_writing=False)
                self._last_kafka_response_time = time.monotonic()
