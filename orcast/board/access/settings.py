"""The `[board]` section of the settings: the sign-in provider, group permissions, and named tokens."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, IPvAnyNetwork, model_validator

from orcast.common.hosts import is_loopback
from orcast.config.secrets import Secret
from orcast.config.sites import Settings
from orcast.schemas.records import Name

ALL_SITES = "*"
MAX_SESSION_HOURS = 7 * 24


def _validate_secure_url(url: str) -> str:
    """Validate `url`, and return it with exactly one trailing slash."""
    parts = urlsplit(url)
    is_local = parts.scheme == "http" and is_loopback(parts.hostname or "")
    if not (is_local or (parts.scheme == "https" and parts.hostname)) or parts.query or parts.fragment:
        raise ValueError("expected an https:// URL with no query or fragment; http:// is allowed only for loopback")
    return url.rstrip("/") + "/"


SecureUrl = Annotated[str, AfterValidator(_validate_secure_url)]


class Permissions(Settings):
    """The sites that a group or a token can access. At least one of the two lists must be non-empty.

    Attributes:
        read: The names of the sites that it can view. `"*"` means every site.
        write: The names of the sites at which it can also make entries. `"*"` means every site.
    """

    read: frozenset[str] = frozenset()
    write: frozenset[str] = frozenset()

    @model_validator(mode="after")
    def _validate_has_sites(self) -> Self:
        if not self._has_any_permission():
            raise ValueError('read and write are both empty; expected at least one site, as in read = ["main"]')
        return self

    def _has_any_permission(self) -> bool:
        return bool(self.read or self.write)


class TokenSettings(Permissions):
    """A named token for a bot or a wall display. Its name is recorded as the author of its entries.

    Attributes:
        read: The names of the sites that it can view. `"*"` means every site.
        write: The names of the sites at which it can also make entries. `"*"` means every site.
        secret: The source of the token, as `{ env = "NAME" }` or `{ file = "PATH" }`. It needs 16 characters or more,
            and must differ from every other token.
        wall: If true, no response to this token contains a procedure name, and it can have no `write` sites.
        records: If true, it can send records of every site to `POST /api/records`, and needs no `read` or `write`.
    """

    secret: Secret
    wall: bool = False
    records: bool = False

    def _has_any_permission(self) -> bool:
        return self.records or super()._has_any_permission()

    @model_validator(mode="after")
    def _validate_wall_is_read_only(self) -> Self:
        if self.wall and (self.write or self.records):
            raise ValueError("a token with wall = true cannot write; list its sites under read")
        return self


class OidcProviderSettings(Settings):
    """An OpenID Connect provider. Both URLs must use https, except on loopback.

    Attributes:
        issuer: The provider's issuer URL, under which `.well-known/openid-configuration` is found.
        client_id: The board's client id at the provider.
        client_secret: The source of the client secret, as `{ env = "NAME" }` or `{ file = "PATH" }`. It needs 16
            characters or more. Changing it ends every session.
        board_address: The board's URL as browsers reach it. The redirect URI is this URL followed by `signed-in`.
        scopes: The scopes to request. `openid` is always included.
        name_claim: The claim that holds the user's display name.
        groups_claim: The claim that holds the user's groups. Dots select a nested one, as in `realm_access.roles`.
        session_hours: How long a sign-in lasts, in hours: more than 0, and at most 168.
    """

    issuer: SecureUrl
    client_id: Name
    client_secret: Secret
    board_address: SecureUrl
    scopes: tuple[str, ...] = ("openid", "profile")
    name_claim: str = "name"
    groups_claim: str = "groups"
    session_hours: float = Field(default=12, gt=0, le=MAX_SESSION_HOURS)


class BoardSettings(Settings):
    """The `[board]` section. With no provider and no token, the board serves only loopback clients.

    Attributes:
        sign_in: The OpenID Connect provider. It requires `groups`.
        groups: The permissions of each of the provider's groups, by group name. Only their members can sign in.
        tokens: The named tokens, by name.
        behind_tls_proxy: Whether a proxy adds TLS, which allows plain HTTP beyond loopback. An https `board_address`
            implies it.
        trusted_proxies: The addresses or networks of proxies whose `X-Forwarded-For` header gives the client's address
            for the audit log. The default is loopback.
    """

    sign_in: OidcProviderSettings | None = None
    groups: dict[str, Permissions] = Field(default_factory=dict)
    tokens: dict[Name, TokenSettings] = Field(default_factory=dict)
    behind_tls_proxy: bool = False
    trusted_proxies: tuple[IPvAnyNetwork, ...] = ()

    @model_validator(mode="after")
    def _validate_sign_in_groups(self) -> Self:
        if bool(self.sign_in) != bool(self.groups):
            raise ValueError("[board.sign_in] and [board.groups] must be set together: only a listed group can sign in")
        return self
