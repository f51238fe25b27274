"""The access checks on every request. Cross-site requests can neither read nor write, even on loopback."""

import base64
import time
from urllib.parse import urlencode, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orcast.board.access import audit
from orcast.board.access.authentication import LOCAL_USER, Authenticator, Principal
from orcast.common.hosts import is_loopback
from orcast.common.time import HOUR

MAX_BODY_BYTES = 16_384
MAX_FILE_BYTES = 10_000_000
BASIC_AUTH_CHALLENGE = {"www-authenticate": 'Basic realm="orcast"'}

# These take a file by POST but change no state, so read permission is sufficient.
_READ_ONLY_UPLOAD_PATHS = ("/api/plan", "/api/table", "/api/review", "/api/blocks", "/api/scenario")
_UPLOAD_PATHS = (*_READ_ONLY_UPLOAD_PATHS, "/api/history", "/api/staff/roster")
_RECORDS_PATH = "/api/records"
_RECORDS_MEDIA_TYPES = (
    "application/x-ndjson",
    "application/jsonl",
    "application/x-jsonlines",
    "application/json",
    "application/octet-stream",
    "",
)
_PUBLIC_PATHS = (
    "/live",
    "/ready",
    "/metrics",
    "/health",
    "/board.css",
    "/icon.svg",
    "/sign-in",
    "/signed-in",
    "/sign-out",
    "/signed-out",
    "/token",
)
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class RequestRejectedError(Exception):
    """A rejected request. `AccessMiddleware` catches it, logs it, and sends the error response."""

    def __init__(self, status: int, reason: str, headers: dict[str, str] | None = None) -> None:
        self.status = status
        self.reason = reason
        self.headers = headers


def is_write_request(request: HTTPConnection) -> bool:
    """Return whether `request` requires write permission."""
    return _has_body(request) and request.scope["path"] not in _READ_ONLY_UPLOAD_PATHS


class AccessMiddleware:
    """Sets `request.state.principal`, rejects unauthorized requests, and adds security headers to every response.

    Permissions for a specific site are checked by `routes.dependencies.SiteDependency`.
    """

    def __init__(self, app: ASGIApp, authenticator: Authenticator) -> None:
        self._app = app
        self._authenticator = authenticator
        self._current_hour = 0.0
        self._logged_token_uses: set[tuple[str, str | None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        request = HTTPConnection(scope)
        request.state.principal = None
        try:
            handler = self._authorize_request(request) or self._app
            await handler(scope, receive, send_with_security_headers)
        except RequestRejectedError as error:
            audit.log_rejection(request, request.state.principal, error.status, error.reason)
            error_response = JSONResponse({"detail": error.reason}, error.status, error.headers)
            await error_response(scope, receive, send_with_security_headers)

    def _authorize_request(self, request: HTTPConnection) -> Response | None:
        """Validate the origin, the credentials and the body headers of `request`, in that order.

        Returns:
            A redirect to the sign-in page, or None if the request can proceed.

        Raises:
            RequestRejectedError: If any check fails.
        """
        try:
            if _is_cross_site_request(request):
                raise RequestRejectedError(403, "cross-site requests are not allowed")
            principal = request.state.principal = self._authenticate_request(request)
            if request.scope["path"] not in _PUBLIC_PATHS:
                if principal is None:
                    return self._request_credentials(request)
                _validate_rights(request, principal)
            if _has_body(request):
                _validate_body(request)
        except ValueError:
            raise RequestRejectedError(400, "a header is malformed") from None
        return None

    def _authenticate_request(self, request: HTTPConnection) -> Principal | None:
        if self._authenticator.is_anonymous:
            if not _is_addressed_to_localhost(request.headers):
                raise RequestRejectedError(403, "without tokens or sign-in, the Host header must be localhost")
            return LOCAL_USER
        # A session takes precedence over a token that the browser has cached, because it identifies a person.
        if session_principal := self._authenticator.authenticate_session(request.scope.get("session", {})):
            return session_principal
        token_principal = self._authenticator.authenticate_token(_parse_token(request.headers))
        if token_principal:
            self._log_token_use(request, token_principal)
        return token_principal

    def _log_token_use(self, request: HTTPConnection, token_principal: Principal) -> None:
        """Log a token's sign-in once per hour and client address, since a token accompanies every request."""
        if (hour := time.time() // HOUR) != self._current_hour:
            self._current_hour = hour
            self._logged_token_uses.clear()
        token_use = (token_principal.name, request.client.host if request.client else None)
        if token_use not in self._logged_token_uses:
            self._logged_token_uses.add(token_use)
            audit.log_event("signed in", request, token_principal, method="token")

    def _request_credentials(self, request: HTTPConnection) -> Response:
        provider = self._authenticator.provider
        has_token = "authorization" in request.headers
        reason = "that token is not known" if has_token else "give a token, as the password or as a bearer token"
        # A wall display has no user to sign in, and its browser sends a stored token only after a challenge.
        is_wall_display = (
            _is_page_request(request) and "wall" in request.query_params and self._authenticator.has_tokens
        )
        if provider is None or is_wall_display:
            raise RequestRejectedError(401, reason, BASIC_AUTH_CHALLENGE)
        if not _is_page_request(request):
            raise RequestRejectedError(
                401, reason if has_token else "sign in, or give a token", {"www-authenticate": "Bearer"}
            )
        return_path = f"{request.url.path}?{request.url.query}".removesuffix("?")
        return RedirectResponse(f"{provider.board_address}sign-in?{urlencode({'next': return_path})}", 303)


def _validate_rights(request: HTTPConnection, principal: Principal) -> None:
    if request.scope["path"] == _RECORDS_PATH:
        if not principal.can_send_records:
            raise RequestRejectedError(403, f"{principal.name} may not send records; use a token with records = true")
    elif not (principal.readable_sites or principal.writable_sites):
        raise RequestRejectedError(403, f"{principal.name} may only send records")
    elif is_write_request(request) and not principal.writable_sites:
        raise RequestRejectedError(403, f"{principal.name} may only read")


def _has_body(request: HTTPConnection) -> bool:
    return request.scope["method"] not in ("GET", "HEAD")


def _is_page_request(request: HTTPConnection) -> bool:
    path: str = request.scope["path"]
    return not _has_body(request) and (path == "/" or path.endswith(".html"))


def _parse_token(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        _user, _, password = base64.b64decode(credentials).partition(b":")
        return password
    return credentials.strip().encode()


def _is_addressed_to_localhost(headers: Headers) -> bool:
    """Return whether the Host header is loopback. This prevents DNS rebinding, which cannot change that header."""
    host_url = urlsplit("//" + headers.get("host", ""))
    return is_loopback(host_url.hostname or "")


def _is_cross_site_request(request: HTTPConnection) -> bool:
    """Return whether `request` comes from another site, other than a navigation to a page or a sign-in route."""
    headers = request.headers
    if fetch_site := headers.get("sec-fetch-site"):
        is_link_target = _is_page_request(request) or request.scope["path"] in ("/sign-in", "/signed-in")
        is_navigation = is_link_target and headers.get("sec-fetch-dest") == "document"
        return fetch_site not in ("same-origin", "none") and not is_navigation
    origin = headers.get("origin")
    return origin is not None and urlsplit(origin).netloc != headers.get("host")


def _validate_body(request: HTTPConnection) -> None:
    """Check the size and media type of the body. A cross-site HTML form can send none of the accepted types."""
    headers = request.headers
    is_upload = request.scope["path"] in _UPLOAD_PATHS
    has_records = request.scope["path"] == _RECORDS_PATH
    single_type = "application/octet-stream" if is_upload else "application/json"
    expected_types = _RECORDS_MEDIA_TYPES if has_records else (single_type,)
    max_bytes = MAX_FILE_BYTES if is_upload or has_records else MAX_BODY_BYTES
    media_type, _, _charset = headers.get("content-type", "").partition(";")
    if media_type.strip().lower() not in expected_types:
        raise RequestRejectedError(415, f"Content-Type must be {expected_types[0]}")
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > max_bytes:
        raise RequestRejectedError(413, f"the body needs a Content-Length of at most {max_bytes:,} bytes")
