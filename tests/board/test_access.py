"""The board's access control: cross-site requests, shared and named tokens, and the audit log."""

import pytest

from orcast.board.access.authentication import Authenticator
from orcast.common.errors import OrcastError
from tests.board.servers import serve_board
from tests.site_builders import SITE

READ_TOKEN = "a token for reading"
WRITE_TOKEN = "a token for writing"
BOT_TOKEN = "the staffing bot's token"
CLOSE_ACTION = {"action": "closed", "room": "OR 4"}


def load_authenticator(settings_text, directory):
    (directory / "settings.toml").write_text(settings_text)
    return Authenticator.load(directory / "settings.toml")


@pytest.fixture(scope="module")
def anonymous_client():
    with serve_board() as client:
        yield client


@pytest.fixture(scope="module")
def token_client():
    with serve_board(authenticator=Authenticator(read_token=READ_TOKEN, write_token=WRITE_TOKEN)) as client:
        yield client


@pytest.fixture
def bot_client(tmp_path, monkeypatch):
    """A client whose named token can write to main and read east, but has no access to north."""
    monkeypatch.setenv("ORCAST_WRITE_TOKEN", WRITE_TOKEN)
    monkeypatch.setenv("BOT_TOKEN", BOT_TOKEN)
    settings_text = '[board.tokens.bot]\nsecret = { env = "BOT_TOKEN" }\nwrite = ["main"]\nread = ["east"]'
    sites = dict.fromkeys(("north", "main", "east"), SITE)
    with serve_board(authenticator=load_authenticator(settings_text, tmp_path), sites=sites) as client:
        client.headers["authorization"] = f"Bearer {BOT_TOKEN}"
        yield client


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"host": "rebound.example", "sec-fetch-site": "same-origin"},
        {"host": "localhost.rebound.example"},
    ],
)
def test_cross_site_request_is_rejected(anonymous_client, headers):
    paths = ("/api/rooms", "/api/events", "/api/page", "/health")

    responses = [anonymous_client.get(path, headers=headers) for path in paths]
    responses.append(anonymous_client.post("/api/actions", json=CLOSE_ACTION, headers=headers))

    assert {response.status_code for response in responses} == {403}


@pytest.mark.parametrize(("destination", "expected_status"), [("document", 200), ("iframe", 403)])
def test_cross_site_page_request_is_allowed_only_as_navigation(anonymous_client, destination, expected_status):
    response = anonymous_client.get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": destination})

    assert response.status_code == expected_status


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [({"data": CLOSE_ACTION}, 415), ({"json": {**CLOSE_ACTION, "room": "x" * 20_000}}, 413)],
    ids=["form", "oversized"],
)
def test_invalid_body_is_rejected(anonymous_client, body, expected_status):
    response = anonymous_client.post("/api/actions", **body)

    assert response.status_code == expected_status
    assert anonymous_client.sent == []


@pytest.mark.parametrize(
    ("credentials", "read_status", "write_status"),
    [
        ({}, 401, 401),
        ({"headers": {"authorization": "Bearer wrong"}}, 401, 401),
        ({"auth": ("", "")}, 401, 401),
        ({"headers": {"authorization": f"Bearer {READ_TOKEN}"}}, 200, 403),
        ({"auth": ("anyone", READ_TOKEN)}, 200, 403),
        ({"headers": {"authorization": f"Bearer {WRITE_TOKEN}"}}, 200, 200),
        ({"auth": ("", WRITE_TOKEN)}, 200, 200),
    ],
)
def test_shared_token_determines_permissions(token_client, credentials, read_status, write_status):
    token_client.sent.clear()

    read_response = token_client.get("/api/rooms", **credentials)
    write_response = token_client.post("/api/actions", json=CLOSE_ACTION, **credentials)

    assert (read_response.status_code, write_response.status_code) == (read_status, write_status)
    assert bool(token_client.sent) == (write_status == 200)


@pytest.mark.parametrize(("path", "expected_status"), [("/", 401), ("/openapi.json", 401), ("/health", 200)])
def test_only_health_check_is_served_without_token(token_client, path, expected_status):
    assert token_client.get(path).status_code == expected_status


def test_forbidden_write_sends_no_challenge(token_client):
    response = token_client.post("/api/actions", json=CLOSE_ACTION, auth=("", READ_TOKEN))

    assert "www-authenticate" not in response.headers


def test_token_route_challenges_read_token(token_client):
    response = token_client.get("/token?write=true", auth=("", READ_TOKEN))

    assert "Basic" in response.headers["www-authenticate"]


def test_token_route_redirects_write_token(token_client):
    assert token_client.get("/token?write=true", auth=("", WRITE_TOKEN)).is_redirect


@pytest.mark.parametrize(
    ("read_token", "write_token"), [(None, None), ("", ""), ("short", WRITE_TOKEN), (READ_TOKEN, READ_TOKEN)]
)
def test_non_loopback_host_requires_valid_tokens(read_token, write_token):
    with pytest.raises(OrcastError, match=r"ORCAST_\w+_TOKEN"):
        Authenticator(read_token=read_token, write_token=write_token).validate_host("0.0.0.0")


def test_named_token_lists_only_readable_sites(bot_client):
    assert bot_client.get("/api/me").json()["sites"] == {"main": "write", "east": "read"}
    assert [status["site"] for status in bot_client.get("/api/status").json()] == ["main", "east"]


def test_every_site_route_rejects_unreadable_site(bot_client):
    documented_paths = bot_client.get("/openapi.json").json()["paths"].keys()

    failures = {}
    for path in {*documented_paths, "/api/page"} - {"/api/me", "/api/status", "/health"}:
        responses = [bot_client.get(f"{path}?site=north")] + [
            bot_client.post(f"{path}?site=north", content="{}", headers={"content-type": f"application/{subtype}"})
            for subtype in ("json", "octet-stream", "x-ndjson")
        ]
        status_codes = {response.status_code for response in responses} - {404, 405, 415}
        if status_codes != {403}:
            failures[path] = status_codes
    assert failures == {}
    assert bot_client.get("/api/page?site=north").status_code == 403


def test_write_to_read_only_site_is_rejected_with_audit_record(bot_client, read_audit_log):
    response = bot_client.post("/api/actions?site=east", json=CLOSE_ACTION)

    assert response.status_code == 403
    assert "bot may only read east" in [record.get("reason") for record in read_audit_log()]


def test_action_author_cannot_be_overridden(bot_client):
    assert bot_client.post("/api/actions", json={**CLOSE_ACTION, "by": "someone else"}).status_code == 422


def test_action_history_records_token_names(bot_client):
    response = bot_client.post("/api/actions", json=CLOSE_ACTION)
    bot_client.post("/api/actions?site=main", json={**CLOSE_ACTION, "action": "reopened"}, auth=("bot", WRITE_TOKEN))

    entries = bot_client.get("/api/entries?room=OR 4").json()

    assert response.json()["by"] == "bot"
    assert [(entry["text"], entry["by"], entry["undo"]) for entry in entries] == [
        ("OR 4: reopened", "shared write token", None),
        ("OR 4: closed", "bot", None),
    ]
    assert bot_client.get("/api/entries?room=OR 5").json() == []


def test_audit_log_names_each_token_once_without_its_secret(bot_client, read_audit_log, caplog):
    bot_client.get("/api/rooms")
    bot_client.post("/api/actions?site=east", json=CLOSE_ACTION)
    bot_client.post("/api/actions?site=main", json=CLOSE_ACTION, auth=("bot", WRITE_TOKEN))

    names = [record["who"] for record in read_audit_log() if record["event"] == "signed in"]

    assert names == ["bot", "shared write token"]
    assert "staffing bot's" not in caplog.text
    assert WRITE_TOKEN not in caplog.text


@pytest.mark.parametrize(
    ("settings_text", "expected_message"),
    [
        ('[board.tokens.bot]\nsecret = "written out in the file"\nread = ["*"]', "keep the secret out"),
        ('[board.tokens.bot]\nsecret = { env = "BOT_TOKEN" }', "expected at least one site"),
        ('[board.tokens.bot]\nsecret = { env = "UNSET_TOKEN" }\nread = ["*"]', "UNSET_TOKEN is not set"),
        ('[board.tokens.bot]\nsecret = { env = "BOT_TOKEN" }\nread = ["mian"]', "'mian'; expected one of: main"),
        ('[board.groups]\nnurses = { read = ["*"] }', "must be set together"),
        ('[board.sign_in]\nissuer = "http://login.example"', "issuer: expected an https:// URL"),
    ],
)
def test_invalid_settings_report_cause(settings_text, expected_message, tmp_path, monkeypatch):
    monkeypatch.setenv("BOT_TOKEN", READ_TOKEN)

    with pytest.raises(OrcastError, match=expected_message):
        load_authenticator(settings_text, tmp_path).validate_sites(["main"])
