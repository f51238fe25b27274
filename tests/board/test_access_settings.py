"""Access settings that are refused or trusted, and the claims of providers that deviate from the usual form."""

from types import SimpleNamespace

import httpx2
import pytest
from fastapi.testclient import TestClient
from pydantic import ValidationError

from orcast.board.access import oidc
from orcast.board.access.authentication import Authenticator
from orcast.board.access.settings import BoardSettings
from orcast.board.board import Board
from orcast.board.server import create_app
from orcast.common.errors import OrcastError
from tests.board.servers import serve_board
from tests.site_builders import SITE

TOKEN = "a token of sufficient length"


def test_wall_token_with_write_sites_is_rejected():
    with pytest.raises(ValidationError, match="wall = true cannot write"):
        BoardSettings(tokens={"corridor": {"secret": {"env": "TOKEN"}, "wall": True, "write": ["main"]}})


def test_plain_http_beyond_loopback_needs_tls_proxy_setting():
    Authenticator(BoardSettings(behind_tls_proxy=True), read_token=TOKEN).validate_host("0.0.0.0")
    Authenticator(read_token=TOKEN).validate_host("0.0.0.0", uses_tls=True)

    with pytest.raises(OrcastError, match="needs TLS"):
        Authenticator(read_token=TOKEN).validate_host("0.0.0.0")


@pytest.mark.parametrize(("trusted_proxies", "expected_address"), [([], "10.0.0.5"), (["10.0.0.0/24"], "10.1.4.20")])
def test_audit_log_has_client_address_from_trusted_proxy(read_audit_log, trusted_proxies, expected_address):
    authenticator = Authenticator(BoardSettings(trusted_proxies=trusted_proxies), read_token=TOKEN)

    with serve_board([], authenticator) as client:
        client.get("/api/me", headers={"x-forwarded-for": "10.1.4.20, 10.0.0.5"})

    assert [record["address"] for record in read_audit_log()] == [expected_address]


@pytest.fixture
def sign_in_with_claims(monkeypatch):
    """A function that completes a sign-in with an ID token's `claims`. The provider's userinfo responds with 401."""
    monkeypatch.setenv("CLIENT_SECRET", TOKEN)

    def complete_sign_in(claims, **options):
        async def fetch_token(request, claims_options):
            return {"userinfo": {"sub": "1", **claims}}

        async def fetch_user_info(token):
            httpx2.Response(401, request=httpx2.Request("GET", "http://127.0.0.1/userinfo")).raise_for_status()

        provider_client = SimpleNamespace(
            authorize_access_token=fetch_token, userinfo=fetch_user_info, server_metadata={"userinfo_endpoint": ""}
        )
        monkeypatch.setattr(oidc.OAuth, "register", lambda *arguments, **keywords: provider_client)
        provider = {"issuer": "http://127.0.0.1", "board_address": "http://127.0.0.1", "client_id": "orcast", **options}
        settings = BoardSettings(
            sign_in=provider | {"client_secret": {"env": "CLIENT_SECRET"}}, groups={"desk": {"read": ["*"]}}
        )
        client = TestClient(create_app(Board({"main": SITE}, print), Authenticator(settings)), follow_redirects=False)
        return client.get("/signed-in"), client.get("/api/me")

    return complete_sign_in


def test_token_without_name_is_accepted_when_userinfo_is_unauthorized(sign_in_with_claims):
    _, identity = sign_in_with_claims({"upn": "ann@hospital.example", "groups": "desk"})

    assert identity.json()["name"] == "ann@hospital.example"


def test_dotted_groups_claim_selects_nested_roles(sign_in_with_claims):
    _, identity = sign_in_with_claims({"realm_access": {"roles": ["desk"]}}, groups_claim="realm_access.roles")

    assert identity.json()["sites"] == {"main": "read"}


def test_omitted_groups_claim_is_reported_as_too_many_groups(sign_in_with_claims):
    response, _ = sign_in_with_claims({"name": "Ann", "_claim_names": {"groups": "src1"}})

    assert response.status_code == 403
    assert "too many groups" in response.text
