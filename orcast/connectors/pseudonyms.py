"""Keyed pseudonyms for patient and staff identifiers, which must not leave a connector."""

import hmac
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from orcast.common.errors import OrcastError
from orcast.common.files import get_state_directory
from orcast.config.environment import ConnectorEnvironment, reveal_secret

KEY_VARIABLE = "ORCAST_PSEUDONYM_KEY"

_PSEUDONYM_DIGITS = 20
_STAFF_CODE_DIGITS = 10
_SECRET_BYTES = 32
_TITLE_PATTERN = (
    "surgeon|surg|sur|sg|anaesthetist|anesthetist|anesthesiologist|anaes|anes|an|crna|dr|doc|doctor|md"
    "|provider|prov|physician|phys|consultant|cons|staff|emp|id|no|nr|npi|gmc|chirurg|anesthesioloog"
)
# Id formats that cannot contain a name. Logins such as `jsmith2` and `jli2` do not match.
_STAFF_ID = re.compile(
    rf"(?i:[a-z]|{_TITLE_PATTERN})?[\W_]?\d[\d\W_]*[A-Za-z]?"  # 1042, S204, Surgeon 12
    r"|[A-Z]{2,3}[\W_]?\d{3,}"  # ORT0042
    r"|(?i:(staff-)?[\da-f][\da-f-]{9,})"  # a hash, a UUID or a staff pseudonym
)


def load_configured_key() -> str:
    """Return the value of ORCAST_PSEUDONYM_KEY, or "" if it is unset."""
    return reveal_secret(ConnectorEnvironment.load().pseudonym_key) or ""


def load_secret_key() -> str:
    """Return ORCAST_PSEUDONYM_KEY if it is set, and otherwise this user's key file, which is created on first use.

    Raises:
        OrcastError: The key file is empty, or can't be read or created.
    """
    if configured_key := load_configured_key():
        return configured_key
    path = get_state_directory() / "pseudonym.key"
    try:
        if not path.exists():
            _create_secret_file(path)
        secret = path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError as error:
        raise OrcastError(
            f"{path}: {error.strerror}. Make this pseudonym key file accessible, or set {KEY_VARIABLE} to a long secret"
        ) from None
    if not secret:
        raise OrcastError(f"{path} is empty. Restore it, or delete it to generate a new secret")
    return secret


def _create_secret_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A temporary file has owner-only permissions. A link never overwrites, so concurrent first runs share one secret.
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
        temporary_file.write(secrets.token_hex(_SECRET_BYTES) + "\n")
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
        os.link(temporary_file.name, path)


def compute_pseudonym(identifier: str, key: str) -> str:
    """Return a truncated HMAC of `identifier`, ignoring case. Without a secret `key`, enumeration reverses it."""
    digest = hmac.digest(key.encode(), identifier.casefold().encode(), "sha256")
    return digest.hex()[:_PSEUDONYM_DIGITS]


def is_staff_id(text: str) -> bool:
    """Return whether `text` is an opaque id such as `S204`, and not a name or a login."""
    return _STAFF_ID.fullmatch(text) is not None


def pseudonymize_staff(text: str, key: str | None = None) -> str:
    """Return `text` if it is a staff id, and otherwise its pseudonym. `key` defaults to `load_secret_key()`."""
    if is_staff_id(text):
        return text
    code = compute_pseudonym(text, load_secret_key() if key is None else key)
    return f"staff-{code[:_STAFF_CODE_DIGITS]}"
