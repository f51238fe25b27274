"""Server sockets, and the loopback test. Listening on or sending to any other host requires the operator's opt-in."""

import socket
from ipaddress import ip_address

from orcast.common.errors import OrcastError


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`. Names are not resolved, as DNS can change."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def create_server_socket(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`, or raise `OrcastError` if it cannot be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise OrcastError(f"cannot listen on {host}, port {port}: {error.strerror}; try another --port") from None
