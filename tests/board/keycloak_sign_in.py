"""The sign-in tests against a real Keycloak, for `make test-keycloak`. It takes too long to start for the suite."""

import json
import subprocess
from contextlib import suppress

import httpx
import pytest
from playwright.sync_api import expect

from tests.board import test_oidc
from tests.board.test_oidc import (  # noqa: F401
    CLIENT_SECRET,
    USERS,
    scenario,
    serve_oidc_board,
    test_authorization_response_cannot_be_replayed,
    test_concurrent_sign_ins_return_to_own_pages,
    test_read_only_user_has_no_write_controls,
    test_session_cookie_ends_with_browser,
    test_session_survives_board_restart,
    test_sign_in_returns_to_requested_page,
    test_sign_out_forces_provider_login,
    test_sign_out_revokes_cookie_and_ends_its_stream,
    test_user_can_write_only_to_permitted_site_under_own_name,
    test_user_without_configured_group_is_rejected,
)
from tests.notify.receivers import find_free_port
from tests.streams.harness import wait_until

KEYCLOAK_VERSION = "26.7.3"


def build_mapper(mapper_type, claim_name, options):
    config = {"claim.name": claim_name, "id.token.claim": "true", "jsonType.label": "String", **options}
    return {"name": claim_name, "protocol": "openid-connect", "protocolMapper": mapper_type, "config": config}


def build_realm(redirect_uri):
    """Return a realm with `USERS`, whose groups are realm roles."""
    mappers = {
        "profile": build_mapper("oidc-usermodel-attribute-mapper", "name", {"user.attribute": "firstName"}),
        "groups": build_mapper("oidc-usermodel-realm-role-mapper", "realm_access.roles", {"multivalued": "true"}),
    }
    return {
        "realm": "staff",
        "enabled": True,
        "requiredActions": [
            {"alias": "VERIFY_PROFILE", "name": "Verify Profile", "providerId": "VERIFY_PROFILE", "enabled": False}
        ],
        "clientScopes": [
            {"name": name, "protocol": "openid-connect", "protocolMappers": [mapper]}
            for name, mapper in mappers.items()
        ],
        "clients": [
            {
                "clientId": "orcast",
                "secret": CLIENT_SECRET,
                "redirectUris": [redirect_uri],
                "defaultClientScopes": list(mappers),
            }
        ],
        "users": [
            {
                "id": login,
                "username": login,
                "enabled": True,
                "firstName": user["name"],
                "realmRoles": user["groups"],
                "credentials": [{"type": "password", "value": "any"}],
            }
            for login, user in USERS.items()
        ],
    }


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keycloak")
    artifact = f"org.keycloak:keycloak-quarkus-dist:{KEYCLOAK_VERSION}:tar.gz"
    subprocess.run(
        ["mvn", "-B", "-q", "dependency:copy", f"-Dartifact={artifact}", f"-DoutputDirectory={directory}"], check=True
    )
    subprocess.run(["tar", "-xzf", next(directory.glob("*.tar.gz")), "-C", directory], check=True)
    home = directory / f"keycloak-{KEYCLOAK_VERSION}"
    board_port, port = find_free_port(), find_free_port()
    (home / "data" / "import").mkdir(parents=True)
    realm = build_realm(f"http://127.0.0.1:{board_port}/signed-in")
    (home / "data" / "import" / "staff-realm.json").write_text(json.dumps(realm))
    issuer = f"http://localhost:{port}/realms/staff"
    command = [home / "bin" / "kc.sh", "start-dev", "--import-realm", "--http-host=127.0.0.1", f"--http-port={port}"]

    def is_ready():
        assert process.poll() is None, "Keycloak has exited"
        with suppress(httpx.TransportError):
            return httpx.get(issuer, trust_env=False).is_success

    with subprocess.Popen(command) as process:
        try:
            wait_until(is_ready, "Keycloak", timeout_seconds=600)
            yield {"issuer": issuer, "port": board_port, "groups_claim": "realm_access.roles"}
        finally:
            process.terminate()


def submit_keycloak_login(page, login):
    expect(page.locator("#password")).to_be_visible()
    # While Keycloak has a session, its form asks only for that user's password until it is reset.
    if page.locator("#reset-login").count():
        page.locator("#reset-login").click()
    page.locator("input#username:not([readonly])").fill(login)
    page.locator("#password").fill("any")
    page.keyboard.press("Enter")


@pytest.fixture(autouse=True)
def use_keycloak_form(monkeypatch):
    monkeypatch.setattr(test_oidc, "submit_login", submit_keycloak_login)
