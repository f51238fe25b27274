"""Browser sign-in against a real OpenID Connect provider on loopback: npm's oidc-provider."""

import json
import socket
import subprocess
import time
import tomllib
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from orcast.board.access import authentication
from orcast.board.access.authentication import Authenticator
from orcast.board.access.settings import BoardSettings
from orcast.common.time import HOUR
from tests.board.browser_helpers import BoardScenario, assert_accessible, install_node_packages
from tests.board.servers import serve_board
from tests.notify.receivers import find_free_port
from tests.site_builders import SITE

pytestmark = pytest.mark.browser

CLIENT_SECRET = "the client's secret"
WALL_TOKEN = "the corridor's token"
USERS = {
    "ann": {"name": "Ann <b>Écrit</b>", "groups": ["coordinators", "choir"]},
    "ray": {"name": "Ray Reads", "groups": ["managers"]},
    "sam": {"name": "Sam Stranger", "groups": ["choir"]},
}
SETTINGS = """
[sign_in]
issuer = "{issuer}"
client_id = "orcast"
client_secret = {{ env = "CLIENT_SECRET" }}
board_address = "http://127.0.0.1:{port}"
scopes = ["profile", "groups"]
groups_claim = "{groups_claim}"

[groups]
coordinators = {{ write = ["main"] }}
managers = {{ read = ["*"] }}

[tokens]
corridor = {{ secret = {{ env = "WALL_TOKEN" }}, read = ["main"], wall = true }}
"""


@pytest.fixture(scope="module")
def provider():
    """The provider's `issuer`, and the `port` that its redirect URI requires the board to use."""
    port = find_free_port()
    client = {
        "client_id": "orcast",
        "client_secret": CLIENT_SECRET,
        "redirect_uris": [f"http://127.0.0.1:{port}/signed-in"],
    }
    command = ["node", install_node_packages() / "provider.mjs", json.dumps({"client": client, "users": USERS})]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            issuer = next(line.split()[-1] for line in process.stdout if line.startswith("Listening"))
            yield {"issuer": issuer, "port": port, "groups_claim": "groups"}
        finally:
            process.terminate()


@pytest.fixture
def serve_oidc_board(provider, monkeypatch, tmp_path):
    """A context manager that serves a `BoardScenario` behind the provider. Keywords override `provider`'s values."""
    monkeypatch.setenv("CLIENT_SECRET", CLIENT_SECRET)
    monkeypatch.setenv("WALL_TOKEN", WALL_TOKEN)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    @contextmanager
    def serve_scenario(**overrides):
        settings = BoardSettings.model_validate(tomllib.loads(SETTINGS.format(**provider | overrides)))
        scenario = BoardScenario({"OR 1": "16:30"})
        with serve_board(
            scenario.build_messages("13:30"),
            Authenticator(settings),
            port=provider["port"],
            sites={"main": SITE, "north": SITE},
            send=scenario.handle_action,
        ) as scenario.client:
            yield scenario

    return serve_scenario


@pytest.fixture
def scenario(serve_oidc_board):
    with serve_oidc_board() as scenario:
        yield scenario


def sign_in(page, url, login):
    page.goto(url)
    submit_login(page, login)


def submit_login(page, login):
    page.locator("[name=login]").fill(login)
    page.locator("[name=password]").fill("any")
    page.keyboard.press("Enter")


def post_closure(page, site="main"):
    """Post an action with the page's session, and return the HTTP status."""
    return page.evaluate(
        """site => fetch(`api/actions?site=${site}`, {
            method: "POST", headers: {"content-type": "application/json"}, body: '{"action": "closed", "room": "OR 1"}',
        }).then(response => response.status)""",
        site,
    )


def list_user_events(audit_records):
    return [(record["event"], record["subject"]) for record in audit_records if "subject" in record]


def test_sign_in_returns_to_requested_page(page, scenario):
    sign_in(page, f"{scenario.client.url}?sort=end", "ann")

    expect(page.locator("#user-name")).to_have_text("Ann <b>Écrit</b>")
    assert page.url == f"{scenario.client.url}?sort=end"


def test_user_can_write_only_to_permitted_site_under_own_name(page, scenario, read_audit_log):
    sign_in(page, scenario.client.url, "ann")

    page.locator("#alerts").get_by_role("button", name="Relieve").click()

    expect(page.locator("#entries")).to_contain_text("OR 1: relieved at 15:00 · Ann <b>Écrit</b>")
    assert [action.by for action in scenario.sent] == ["Ann <b>Écrit</b>"]
    assert post_closure(page, "north") == 403
    assert list_user_events(read_audit_log()) == [("signed in", "ann"), ("entered", "ann"), ("refused", "ann")]


def test_read_only_user_has_no_write_controls(page, scenario, read_audit_log):
    sign_in(page, scenario.client.url, "ray")

    page.locator("button.name").click()

    expect(page.locator(".account")).to_contain_text("Ray ReadsRead only")
    expect(page.locator("nav.sites a")).to_have_text(["main", "north"])
    expect(page.locator("#detail .cases")).to_be_visible()
    expect(page.locator(".control, #estimate:visible")).to_have_count(0)
    assert (post_closure(page), scenario.sent) == (403, [])
    assert list_user_events(read_audit_log()) == [("signed in", "ray"), ("refused", "ray")]


def test_session_survives_board_restart(page, serve_oidc_board, read_audit_log):
    with serve_oidc_board() as scenario:
        sign_in(page, scenario.client.url, "ray")
        expect(page.locator("#user-name")).to_have_text("Ray Reads")

    with serve_oidc_board():
        page.reload()
        expect(page.locator("#user-name")).to_have_text("Ray Reads")

    assert list_user_events(read_audit_log()) == [("signed in", "ray")]


def test_sign_out_forces_provider_login(page, scenario, read_audit_log):
    sign_in(page, scenario.client.url, "ann")

    page.get_by_role("button", name="Sign out").click()

    expect(page.get_by_role("heading", name="You have signed out")).to_be_visible()
    assert_accessible(page)
    # The provider still has Ann's session, but must show its login form.
    sign_in(page, scenario.client.url, "ray")
    expect(page.locator("#user-name")).to_have_text("Ray Reads")
    assert list_user_events(read_audit_log()) == [("signed in", "ann"), ("signed out", "ann"), ("signed in", "ray")]


def test_session_cookie_ends_with_browser(page, scenario):
    sign_in(page, scenario.client.url, "ann")
    expect(page.locator("#user-name")).to_be_visible()

    assert [cookie["expires"] for cookie in page.context.cookies(scenario.client.url)] == [-1]


def test_sign_out_revokes_cookie_and_ends_its_stream(page, serve_oidc_board):
    with serve_oidc_board() as scenario:
        sign_in(page, scenario.client.url, "ann")
        expect(page.locator("li.row")).to_have_count(1)
        [cookie] = page.context.cookies(scenario.client.url)
        headers = {"cookie": f"{cookie['name']}={cookie['value']}"}

        scenario.client.post("/sign-out", json={}, headers=headers)
        scenario.advance_to("13:31")

        expect(page.locator("#stale")).to_contain_text("Your sign-in has ended.")
        expect(page.locator("#clock time")).to_have_text("13:30")
    with serve_oidc_board() as restarted:
        assert restarted.client.get("/api/me", headers=headers).status_code == 401


def test_concurrent_sign_ins_return_to_own_pages(browser, scenario):
    with browser.new_context() as context:
        pages = {f"{scenario.client.url}{path}": context.new_page() for path in ("?sort=end", "?sort=name")}
        for url, page in pages.items():
            page.goto(url)

        for page in pages.values():
            submit_login(page, "ann")
            expect(page.locator("#user-name")).to_be_visible()

        assert [page.url for page in pages.values()] == list(pages)


def test_user_without_configured_group_is_rejected(page, scenario, read_audit_log):
    sign_in(page, scenario.client.url, "sam")

    expect(page.get_by_role("heading", name="You may not use this board")).to_be_visible()
    assert page.evaluate("fetch('api/rooms').then(response => response.status)") == 401
    assert [(record["status"], record.get("who")) for record in read_audit_log()] == [
        (403, "Sam Stranger"),
        (401, None),
    ]


def test_authorization_response_cannot_be_replayed(page, scenario, read_audit_log):
    sign_in(page, scenario.client.url, "sam")
    expect(page.get_by_role("heading", name="You may not use this board")).to_be_visible()

    response = page.reload()

    assert response.status == 401
    expect(page.get_by_role("heading")).to_have_text("Sign-in did not work")
    assert [(record["status"], record.get("who")) for record in read_audit_log()][1:] == [(401, None)]


def test_return_path_cannot_redirect_to_another_host(page, scenario, provider):
    other_host = provider["issuer"].removeprefix("http://")

    sign_in(page, f"{scenario.client.url}sign-in?next=//{other_host}/", "ann")

    page.wait_for_url(f"{scenario.client.url}{other_host}/")


def test_session_expiry_ends_open_stream(page, scenario, monkeypatch):
    sign_in(page, scenario.client.url, "ann")
    expect(page.locator("li.row")).to_have_count(1)

    monkeypatch.setattr(authentication, "time", SimpleNamespace(time=lambda: time.time() + 12 * HOUR))
    scenario.advance_to("13:31")

    expect(page.locator("#stale")).to_contain_text("Your sign-in has ended.")
    expect(page.locator("#clock time")).to_have_text("13:30")


@pytest.fixture
def outage_client(serve_oidc_board):
    """A client of a board whose provider refuses connections."""
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with serve_oidc_board(issuer=f"http://127.0.0.1:{closed_socket.getsockname()[1]}") as scenario:
            yield scenario.client


def test_provider_outage_returns_502_notice(outage_client):
    response = outage_client.get("/", follow_redirects=True)

    assert response.status_code == 502
    assert "Sign-in is not available" in response.text


def test_wall_token_works_during_provider_outage(browser, outage_client):
    page = browser.new_page(http_credentials={"username": "", "password": WALL_TOKEN})

    for query in ("?wall=1", ""):
        page.goto(outage_client.url + query)
        expect(page.locator(".track .case.running")).to_be_visible()
        assert "KNEE" not in page.content()
    page.close()
