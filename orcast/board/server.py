"""The FastAPI application, and a server that runs it alongside a message feed."""

import asyncio
import mimetypes
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from orcast.board.access.authentication import Authenticator
from orcast.board.access.middleware import AccessMiddleware
from orcast.board.access.oidc import OidcRoutes
from orcast.board.action_publisher import ActionPublisher
from orcast.board.api_docs import build_asyncapi_document, pin_openapi_schemas
from orcast.board.board import Board
from orcast.board.routes import advice, capacity, daily_review, imports, ranges, read, service, staff, write
from orcast.common.errors import OrcastError
from orcast.common.hosts import create_server_socket

DEFAULT_PORT = 8150
_MAX_REPORTED_ERRORS = 3
_MAX_FIELD_NAME_LENGTH = 40


class _BoardApp(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return pin_openapi_schemas(super().openapi())


def create_app(board: Board, authenticator: Authenticator, prefix: str = "orcast") -> FastAPI:
    """Create the application that serves the API and the pages.

    Args:
        board: The board to serve.
        authenticator: Authenticates every request.
        prefix: The topic prefix, for the AsyncAPI document.
    """
    # FastAPI's documentation pages are disabled, because they load scripts from other hosts.
    app = _BoardApp(title="orcast", version=version("orcast"), docs_url=None, redoc_url=None)
    app.state.board = board
    app.state.authenticator = authenticator
    app.state.action_publisher = ActionPublisher(board)
    app.state.action_times = deque(maxlen=write.MAX_ACTIONS_PER_MINUTE)
    app.state.record_request_limiter = service.create_request_limiter()
    app.add_middleware(AccessMiddleware, authenticator=authenticator)
    if authenticator.provider:
        OidcRoutes(authenticator, authenticator.provider).register_routes(app)
    # `AccessMiddleware` checks tokens. This dependency only declares them in the OpenAPI document.
    bearer = Security(HTTPBearer(auto_error=False, description="Not needed on loopback, unless tokens are set"))
    for router in (
        read.router,
        write.router,
        daily_review.router,
        advice.router,
        imports.router,
        staff.router,
        ranges.router,
        capacity.router,
    ):
        app.include_router(router, dependencies=[bearer])

    app.include_router(service.router, dependencies=[bearer])
    app.include_router(service.probe_router)

    @app.get("/asyncapi.json", include_in_schema=False)
    async def get_asyncapi_document() -> dict[str, Any]:
        return build_asyncapi_document(prefix)

    @app.get("/health", operation_id="health_health_get", summary="Health", tags=["reading"])
    async def get_health() -> dict[str, bool]:
        """Answers without a token while the board is serving."""
        return {"stale": any(board.get_status(channel).stale for channel in board.channels.values())}

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        messages = []
        for field_error in error.errors()[:_MAX_REPORTED_ERRORS]:
            field = str(field_error["loc"][-1])[:_MAX_FIELD_NAME_LENGTH]
            messages.append(f"{field!a}: {field_error['msg']}")
        return JSONResponse({"detail": "; ".join(messages)}, 422)

    # The Windows registry can map these extensions to text/plain, which browsers refuse for modules and styles.
    for extension, media_type in ((".js", "text/javascript"), (".css", "text/css"), (".svg", "image/svg+xml")):
        mimetypes.add_type(media_type, extension)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


class BoardServer:
    """Serves a board over HTTP or HTTPS.

    It binds its port on construction, so that a port conflict is reported before any slow start-up work.

    Args:
        host: The address to listen on.
        port: The port, or 0 for any free one.
        authenticator: Defaults to one with no credentials, which allows only loopback.
        tls: The paths of a PEM certificate and its key, to serve HTTPS.

    Raises:
        OrcastError: If `host` requires credentials or TLS, `tls` is invalid, or the port cannot be bound.
    """

    def __init__(
        self, host: str, port: int, authenticator: Authenticator | None = None, tls: tuple[Path, Path] | None = None
    ) -> None:
        self.authenticator = authenticator or Authenticator()
        self.authenticator.validate_host(host, uses_tls=tls is not None)
        if tls:
            _validate_certificate(*tls)
        self._tls = tls
        self._socket = create_server_socket(host, port)
        # Accepted connections inherit this. Without it, each response body waits 40 ms for a delayed ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._is_stopping = False
        scheme = "https" if tls else "http"
        url_host = f"[{host}]" if self._socket.family == socket.AF_INET6 else host
        _, bound_port, *_ = self._socket.getsockname()
        self.url = f"{scheme}://{url_host}:{bound_port}/"

    def stop(self) -> None:
        """Make `run` return. It can be called from any thread."""
        self._is_stopping = True

    def run(self, board: Board, feed: Callable[[], None], prefix: str = "orcast") -> None:
        """Serve until `stop` is called or the process is interrupted.

        Args:
            board: The board to serve.
            feed: Passes messages to the board, in a separate thread. If it raises, the server stops and this method
                re-raises the error, so that a board with no feed does not appear healthy.
            prefix: The topic prefix, for the AsyncAPI document.
        """
        self.authenticator.validate_sites(board.channels)
        certificate, key = self._tls or (None, None)
        config = uvicorn.Config(
            create_app(board, self.authenticator, prefix),
            log_config=None,
            log_level="warning",
            lifespan="off",
            ws="none",
            server_header=False,
            forwarded_allow_ips=self.authenticator.trusted_proxies,
            timeout_graceful_shutdown=1,
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        feed_errors: list[Exception] = []

        def run_feed() -> None:
            try:
                feed()
            except Exception as error:
                feed_errors.append(error)
                self.stop()

        feed_thread = threading.Thread(target=run_feed, daemon=True)
        feed_thread.start()
        with self._socket, suppress(KeyboardInterrupt):
            asyncio.run(self._serve_board(uvicorn.Server(config), board))
        feed_thread.join(timeout=2)
        if feed_errors:
            raise feed_errors[0]

    async def _serve_board(self, server: uvicorn.Server, board: Board) -> None:
        async def process_messages() -> None:
            try:
                while not (self._is_stopping or server.should_exit):
                    await board.process_queue()
            finally:
                board.close()
                server.should_exit = True

        await asyncio.gather(server.serve([self._socket]), process_messages())


def _validate_certificate(certificate: Path, key: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
    except ssl.SSLError:
        raise OrcastError(
            f"--tls expects a PEM certificate and then its PEM key; got {certificate} and {key}"
        ) from None
