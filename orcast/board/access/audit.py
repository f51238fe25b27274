"""The audit log of sign-ins, rejected requests and actions. It is JSON Lines, with no secrets or procedure names."""

import json
import logging
from datetime import UTC, datetime

from starlette.requests import HTTPConnection

from orcast.board.access.authentication import Principal

log = logging.getLogger("orcast.board.audit")

_MAX_PATH_LENGTH = 200


def enable_stderr_logging() -> None:
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)


def log_event(event: str, request: HTTPConnection, principal: Principal | None, **fields: object) -> None:
    """Write one audit record, with the principal, the client's address, and those of `fields` that are not None."""
    record = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "event": event,
        "who": principal and principal.name,
        "subject": principal and principal.subject,
        "address": request.client and request.client.host,
        **fields,
    }
    log.info(json.dumps({name: value for name, value in record.items() if value is not None}))


def log_rejection(request: HTTPConnection, principal: Principal | None, status: int, reason: str) -> None:
    # The query string is omitted, because it can contain a case id or an authorization code.
    request_line = f"{request.scope['method']} {request.scope['path'][:_MAX_PATH_LENGTH]}"
    log_event("refused", request, principal, status=status, asked=request_line, reason=reason)
