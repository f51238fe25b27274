"""Authentication of requests: by session, by token, or as the local user if neither is configured."""

import math
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Self

from orcast.board.access.revocations import SessionRevocations
from orcast.board.access.settings import ALL_SITES, BoardSettings
from orcast.common.errors import OrcastError
from orcast.common.files import get_state_directory
from orcast.common.hosts import is_loopback
from orcast.config.environment import BoardEnvironment, reveal_secret
from orcast.config.settings_file import load_section

MIN_SECRET_LENGTH = 16
_ALL_SITES_SET = frozenset({ALL_SITES})


@dataclass(frozen=True, slots=True)
class Principal:
    """The authenticated sender of a request.

    Attributes:
        name: The name that is recorded as the author of its actions.
        kind: How it was authenticated.
        readable_sites: The sites that it can read. `ALL_SITES` matches every site.
        writable_sites: The sites that it can read and write.
        is_wall_display: Whether procedure names must be withheld from it.
        can_send_records: Whether it may use `POST /api/records`, which no other right implies.
        expires_at: When its session expires, in seconds since the epoch.
        subject: The provider's id for a person, which unlike `name` is unique.
        session_id: The id of a person's session, by which it is revoked.
    """

    name: str
    kind: Literal["person", "token", "local"]
    readable_sites: frozenset[str] = frozenset()
    writable_sites: frozenset[str] = frozenset()
    is_wall_display: bool = False
    expires_at: float = math.inf
    subject: str | None = None
    session_id: str | None = None
    can_send_records: bool = False

    def can_write(self, site: str) -> bool:
        return site in self.writable_sites or ALL_SITES in self.writable_sites

    def can_read(self, site: str) -> bool:
        return site in self.readable_sites or ALL_SITES in self.readable_sites or self.can_write(site)


LOCAL_USER = Principal("local user", "local", writable_sites=_ALL_SITES_SET, can_send_records=True)


class Authenticator:
    """Maps tokens and sessions to principals. It reads and validates all secrets on construction.

    Args:
        settings: The `[board]` section of the settings.
        read_token: A shared token with read access to every site.
        write_token: A shared token with write access to every site.
        records_token: A shared token that can only send records.
        behind_tls_proxy: Whether a proxy adds TLS, even if `settings` does not say so.

    Raises:
        OrcastError: If a secret is missing or too short, or two tokens are equal.
    """

    def __init__(
        self,
        settings: BoardSettings | None = None,
        *,
        read_token: str | None = None,
        write_token: str | None = None,
        records_token: str | None = None,
        behind_tls_proxy: bool = False,
    ) -> None:
        self._settings = settings or BoardSettings()
        self._principals_by_token: dict[bytes, Principal] = {}
        if read_token:
            self._add_token(
                read_token, Principal("shared read token", "token", readable_sites=_ALL_SITES_SET), "ORCAST_READ_TOKEN"
            )
        if write_token:
            self._add_token(
                write_token,
                Principal("shared write token", "token", writable_sites=_ALL_SITES_SET),
                "ORCAST_WRITE_TOKEN",
            )
        if records_token:
            principal = Principal("shared records token", "token", can_send_records=True)
            self._add_token(records_token, principal, "ORCAST_RECORDS_TOKEN")
        for name, token in self._settings.tokens.items():
            principal = Principal(name, "token", token.read, token.write, token.wall, can_send_records=token.records)
            self._add_token(token.secret.read_value(), principal, f"the secret of token {name!r}")
        self.provider = self._settings.sign_in
        self.revocations = SessionRevocations(get_state_directory() / "revoked-sessions")
        self.trusted_proxies = ["127.0.0.1", "::1", *map(str, self._settings.trusted_proxies)]
        has_https_address = self.provider is not None and self.provider.board_address.startswith("https:")
        self._is_behind_tls_proxy = behind_tls_proxy or self._settings.behind_tls_proxy or has_https_address
        self.client_secret = self.provider.client_secret.read_value() if self.provider else ""
        if self.provider:
            _validate_secret_length(self.client_secret, "the client_secret of [board.sign_in]")

    @classmethod
    def load(cls, settings_path: Path | None) -> Self:
        """Create an authenticator from the environment and, if given, the settings file at `settings_path`."""
        environment = BoardEnvironment.load()
        return cls(
            load_section(settings_path, "board", BoardSettings) if settings_path else None,
            read_token=reveal_secret(environment.read_token),
            write_token=reveal_secret(environment.write_token),
            records_token=reveal_secret(environment.records_token),
            behind_tls_proxy=environment.behind_tls_proxy,
        )

    def _add_token(self, token: str, principal: Principal, setting_name: str) -> None:
        _validate_secret_length(token, setting_name)
        if duplicate := self._principals_by_token.get(token.encode()):
            raise OrcastError(f"{setting_name} must be unique, but equals the token of {duplicate.name!r}")
        self._principals_by_token[token.encode()] = principal

    @property
    def has_tokens(self) -> bool:
        return bool(self._principals_by_token)

    @property
    def is_anonymous(self) -> bool:
        """Whether no credentials are configured. The board then serves only loopback clients."""
        return not (self.has_tokens or self.provider)

    def validate_host(self, host: str, *, uses_tls: bool = False) -> None:
        """Raise `OrcastError` if `host` is not a loopback address, and either credentials or TLS are missing."""
        if self.is_anonymous and not is_loopback(host):
            raise OrcastError(
                f"listening on {host} needs credentials: set up [board.sign_in] or [board.tokens] in the settings, "
                "or set ORCAST_READ_TOKEN and ORCAST_WRITE_TOKEN"
            )
        if not (is_loopback(host) or uses_tls or self._is_behind_tls_proxy):
            raise OrcastError(
                f"listening on {host} needs TLS: pass --tls CERTIFICATE KEY, or, if a proxy adds TLS, set "
                "behind_tls_proxy = true under [board] or ORCAST_BEHIND_TLS_PROXY=true"
            )

    def is_active(self, principal: Principal) -> bool:
        """Return whether the session of `principal`, if it has one, has neither expired nor been revoked."""
        is_revoked = principal.session_id is not None and principal.session_id in self.revocations
        return time.time() < principal.expires_at and not is_revoked

    def validate_sites(self, sites: Collection[str]) -> None:
        """Raise `OrcastError` if a permission names a site not in `sites`. A typo would silently deny access."""
        for name, permissions in (*self._settings.groups.items(), *self._settings.tokens.items()):
            if unknown_sites := sorted((permissions.read | permissions.write) - {ALL_SITES, *sites}):
                site_names = ", ".join(sites)
                raise OrcastError(
                    f"[board] grants {name!r} access to site {unknown_sites[0]!r}; expected one of: {site_names}"
                )

    def authenticate_token(self, token: bytes) -> Principal | None:
        """Return the principal of `token`, or None if it is unknown. The comparison takes constant time."""
        for configured_token, principal in self._principals_by_token.items():
            if secrets.compare_digest(token, configured_token):
                return principal
        return None

    def filter_configured_groups(self, groups: Collection[str]) -> list[str]:
        return [group for group in self._settings.groups if group in groups]

    def authenticate_session(self, session: Mapping[str, Any]) -> Principal | None:
        """Return the principal of `session`, or None if it is anonymous, inactive, or in no configured group.

        A session stores groups rather than permissions, so a change to the settings applies to existing sessions.
        """
        user = session.get("person")
        if user is None:
            return None
        permissions = [self._settings.groups[group] for group in self.filter_configured_groups(user["groups"])]
        if not permissions:
            return None
        principal = Principal(
            user["name"],
            "person",
            readable_sites=frozenset(site for group_permissions in permissions for site in group_permissions.read),
            writable_sites=frozenset(site for group_permissions in permissions for site in group_permissions.write),
            expires_at=user["until"],
            subject=user["subject"],
            session_id=sha256(f"{user['subject']} {user['until']!r}".encode()).hexdigest(),
        )
        return principal if self.is_active(principal) else None


def _validate_secret_length(secret: str, setting_name: str) -> None:
    if len(secret) < MIN_SECRET_LENGTH:
        raise OrcastError(f"{setting_name} must have {MIN_SECRET_LENGTH} characters or more")
