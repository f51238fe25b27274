"""The MLLP server. Each connection has one message in flight, which is acknowledged once its records are durable."""

import asyncio
import logging
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from orcast.common.errors import OrcastError
from orcast.connectors.hl7 import metrics
from orcast.connectors.hl7.intake import MessageIntake, reject_message
from orcast.connectors.hl7.message import MAX_MESSAGE_BYTES, ErrorCode, Hl7Error

log = logging.getLogger("orcast.hl7")

MAX_CONNECTIONS = 500
FRAME_TIMEOUT_SECONDS = 60.0
_CLEANUP_INTERVAL_SECONDS = 300.0
_SHUTDOWN_GRACE_SECONDS = 0.05  # lets connections flush their buffers
_FRAME_START = b"\x0b"
_FRAME_END = b"\x1c"  # a carriage return follows it
_INTERFRAME_BYTES = b"\r\n\0 "


def create_server_tls_context(certificate: Path, key: Path | None, client_ca: Path | None) -> ssl.SSLContext:
    """Create the TLS context of the listener.

    Args:
        certificate: The PEM certificate chain.
        key: The unencrypted PEM private key, or None if it is in `certificate`.
        client_ca: If given, senders must present a certificate that this authority signed.

    Raises:
        OrcastError: A file is not valid PEM, or the key does not match.
    """
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_ca)
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise OrcastError(
            f"{certificate}: expected PEM certificates and the matching key, unencrypted ({error})"
        ) from None
    context.verify_mode = ssl.CERT_REQUIRED if client_ca else ssl.CERT_NONE
    return context


class MllpListener:
    """Receives messages over MLLP, and acknowledges each one after `intake` has stored it.

    Messages that arrive while a batch is being stored form the next batch, and share one Kafka flush and one disk
    commit.
    """

    def __init__(self, intake: MessageIntake) -> None:
        self._intake = intake
        # A single thread, as each message depends on the state left by the previous one.
        self._executor = ThreadPoolExecutor(1)
        self._connections: set[asyncio.StreamWriter] = set()
        self._queue: asyncio.Queue[tuple[bytes, asyncio.Future[bytes | None]]] = asyncio.Queue()
        self._is_stopping = False

    async def serve(
        self, server_socket: socket.socket, tls_context: ssl.SSLContext | None, stop_event: asyncio.Event
    ) -> None:
        """Accept connections until `stop_event` is set, then store the queued messages and close the connections.

        Args:
            server_socket: A bound, listening socket.
            tls_context: The TLS context, or None for plain TCP.
            stop_event: Set it to shut down.
        """
        server = await asyncio.start_server(
            self._handle_connection, sock=server_socket, ssl=tls_context, limit=MAX_MESSAGE_BYTES
        )
        async with asyncio.TaskGroup() as task_group:
            background_tasks = [
                task_group.create_task(self._store_batches()),
                task_group.create_task(self._run_periodic_cleanup()),
            ]
            await stop_event.wait()
            server.close()
            self._is_stopping = True
            await self._queue.join()
            for task in background_tasks:
                task.cancel()
        await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
        for writer in self._connections:
            writer.close()
        await asyncio.sleep(_SHUTDOWN_GRACE_SECONDS)
        self._executor.shutdown(cancel_futures=True)

    async def _store_batches(self) -> None:
        while True:
            batch = [await self._queue.get()]
            while not self._queue.empty():
                batch.append(self._queue.get_nowait())
            messages = [data for data, _ in batch]
            acks = await asyncio.wrap_future(self._executor.submit(self._intake.process_batch, messages))
            for (_, ack_future), ack in zip(batch, acks, strict=True):
                ack_future.set_result(ack)
                self._queue.task_done()

    async def _run_periodic_cleanup(self) -> None:
        while True:
            await asyncio.wrap_future(self._executor.submit(self._intake.delete_expired))
            await asyncio.sleep(_CLEANUP_INTERVAL_SECONDS)

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(writer)
        metrics.CONNECTIONS.inc()
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                if len(self._connections) > MAX_CONNECTIONS:
                    self._intake.log_warning(
                        f"Refused a connection; the limit of {MAX_CONNECTIONS} open connections is reached"
                    )
                else:
                    await self._process_frames(reader, writer)
        finally:
            self._connections.discard(writer)
            metrics.CONNECTIONS.dec()
            writer.close()

    async def _process_frames(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Acknowledge each frame until the sender disconnects or violates the protocol."""
        while await self._wait_for_frame_start(reader):
            try:
                data = await _read_frame_body(reader)
            except TimeoutError:
                log.warning("Closed a connection whose frame was incomplete after %.0f s", FRAME_TIMEOUT_SECONDS)
                return
            except asyncio.LimitOverrunError:
                error = Hl7Error(ErrorCode.DATA_TYPE_ERROR, f"message is longer than {MAX_MESSAGE_BYTES:,} bytes")
                await _send_ack(writer, reject_message(None, error))
                return
            if self._is_stopping:
                return  # the sender resends an unacknowledged message
            ack_future: asyncio.Future[bytes | None] = asyncio.Future()
            self._queue.put_nowait((data, ack_future))
            await _send_ack(writer, await ack_future)

    async def _wait_for_frame_start(self, reader: asyncio.StreamReader) -> bool:
        while byte := await reader.read(1):
            if byte == _FRAME_START:
                return True
            if byte not in _INTERFRAME_BYTES:
                # Skipping the byte would let a web page send a frame to this port inside an HTTP request.
                self._intake.log_warning(
                    "Closed a connection that sent non-MLLP data; check that both sides agree on TLS"
                )
                break
        return False


async def _read_frame_body(reader: asyncio.StreamReader) -> bytes:
    async with asyncio.timeout(FRAME_TIMEOUT_SECONDS):
        frame = await reader.readuntil(_FRAME_END)
    # A sender that aborts a frame starts the next one without an end marker.
    _, _, last_frame = frame.removesuffix(_FRAME_END).rpartition(_FRAME_START)
    return last_frame


async def _send_ack(writer: asyncio.StreamWriter, ack: bytes | None) -> None:
    if ack:
        writer.write(_FRAME_START + ack + _FRAME_END + b"\r")
        async with asyncio.timeout(FRAME_TIMEOUT_SECONDS):
            await writer.drain()
