"""Delivery of notifications to loopback servers, and the `orcast notify` command."""

import json
import signal
import stat
import subprocess
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import requests

from orcast.common.errors import OrcastError
from orcast.config.secrets import Secret
from orcast.notify.delivery import Destination, format_alert_message
from orcast.schemas.rooms import Alert, RoomAction
from orcast.streams.client import Producer
from tests.notify.receivers import find_free_port, write_notify_settings
from tests.streams.harness import ORCAST_COMMAND, SETTINGS, wait_until

NOW = datetime.now(UTC)
ROUTE_SECTION = '[notify.destinations]\ndesk.env = "X"\n[[notify.routes]]\nto = "desk"'
MARKUP = "<at>boss</at> [x](y) @everyone\r\nBcc: z"


def make_alert(alert_id, **fields):
    defaults = {"type": "shift_overrun", "state": "raised", "site": "main", "as_of": NOW, "message": alert_id}
    return Alert(id=alert_id, **defaults | fields)


def make_cleared_alert(alert_id):
    return make_alert(alert_id, state="cleared", as_of=NOW + timedelta(minutes=1))


def make_acknowledgement(alert_id):
    return RoomAction(site="main", as_of=NOW, action="acknowledge", alert_id=alert_id)


def send_alert(alert, url, monkeypatch, kind="raised", board_url=None):
    monkeypatch.setenv("DESTINATION", url)
    content = format_alert_message(alert, kind, include_site=False, board_url=board_url)
    Destination("desk", Secret(env="DESTINATION")).send_message(content)


@pytest.fixture
def settings_path(tmp_path, webhooks, smtp_server):
    urls = {"chat": webhooks.get_url("chat"), "mail": smtp_server.url, "pager": webhooks.get_url("pager")}
    return write_notify_settings(tmp_path, urls, '[[notify.routes]]\nto = "chat"')


@pytest.fixture
def service_requests(webhooks, monkeypatch):
    """The URL and timeout of each request. Services have fixed host names, so all are redirected to `webhooks`."""
    original_send = requests.Session.send
    original_requests = []

    def send_to_loopback(session, request, **options):
        original_requests.append((request.url, options["timeout"]))
        request.url = f"http://{webhooks.address}/chat"
        return original_send(session, request, **options | {"proxies": {}})

    monkeypatch.setattr(requests.Session, "send", send_to_loopback)
    return original_requests


def test_test_message_reports_failed_destination_after_trying_all(orcast, settings_path, webhooks, smtp_server):
    webhooks.unavailable.add("pager")

    output = orcast("notify", "--config", settings_path, "--test", fails=True).output

    assert "did not reach pager" in output
    assert "503" in output
    assert "s3cret" not in output
    assert "This is a test" in webhooks.get_messages("chat")[0]
    assert smtp_server.mails[0]["Subject"] == "orcast test"


def test_test_message_is_sent_only_to_selected_destination(orcast, settings_path, webhooks, smtp_server):
    orcast("notify", "--config", settings_path, "--test", "--to", "chat")

    assert (len(webhooks.get_messages("chat")), len(smtp_server.mails)) == (1, 0)


@pytest.mark.parametrize(
    ("section", "expected_message"),
    [
        ("", "expected at least one route"),
        ('[[notify.routes]]\nto = "desk"', "'desk', which is not under"),
        ('[notify.destinations]\ndesk = "json://127.0.0.1/s3cret"', "destinations.desk"),
        ('[notify.destinations]\ndesk.env = "NOT_A_URL"\n[[notify.routes]]\nto = "desk"', "not an Apprise URL"),
        ('[notify.destinations]\ndesk.env = "NOT_SET"\n[[notify.routes]]\nto = "desk"', "NOT_SET"),
        ('[notify.destinations]\ndesk.env = "X"\n[[notify.routes]]\nto = "desk"\nsites = "west"', "'west'"),
        (f"[sites.main.rooms.'OR 1']\n{ROUTE_SECTION}\nrooms = 'OR1'", "room 'OR1'"),
        ('[notify.destinations]\ndesk.env = "X"\n[[notify.routes]]\nto = "desk"\ntypes = "late"', "types"),
    ],
)
def test_invalid_settings_report_cause_without_secret(orcast, tmp_path, monkeypatch, section, expected_message):
    monkeypatch.setenv("NOT_A_URL", "s3cret")
    (tmp_path / "sites.toml").write_text(SETTINGS + section)

    output = orcast("notify", "--config", tmp_path / "sites.toml", "--test", fails=True).output

    assert expected_message in output
    assert "s3cret" not in output


def test_case_id_is_redacted(webhooks, monkeypatch):
    alert = make_alert("a", case_id="MRN-77", message="Case MRN-77 should leave OR 1; case MRN-77 is next.")

    send_alert(alert, webhooks.get_url("chat"), monkeypatch)

    assert webhooks.get_messages("chat") == ["A case should leave OR 1; a case is next."]


def test_room_name_is_sent_as_inert_text(webhooks, monkeypatch):
    send_alert(make_alert("a", message=MARKUP), webhooks.get_url("chat"), monkeypatch)

    [message] = webhooks.get_messages("chat")
    assert message.replace("\u200b", "").startswith("<at>boss</at> [x](y) @everyone")
    assert "](" not in message
    assert "@everyone" not in message
    assert "\n" not in message


def test_room_name_does_not_become_email_header(smtp_server, monkeypatch):
    send_alert(make_alert("a", message=MARKUP), smtp_server.url, monkeypatch)

    [mail] = smtp_server.mails
    assert "Bcc" not in mail
    assert mail.get_content_type() == "text/plain"


@pytest.mark.parametrize(
    ("url", "markup"),
    [
        ("slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", "<!channel>"),
        ("workflows://teams.example.org/abc123/signature", "[x](y)"),
        (f"discord://1234567890/{'t' * 64}", "](http://x.example)"),
        (f"discord://1234567890/{'t' * 64}", "www.example.org"),
        ("workflows://teams.example.org/abc123/signature", "<at>boss</at>"),
    ],
)
def test_markup_is_escaped_for_chat_services(webhooks, service_requests, monkeypatch, url, markup):
    send_alert(make_alert("a", message=f"{markup} is late"), url, monkeypatch)

    payloads = json.dumps(webhooks.get_payloads("chat"))
    assert "is late" in payloads
    assert markup not in payloads


def test_teams_link_names_site_and_room(webhooks, service_requests, monkeypatch):
    url = "workflows://teams.example.org/abc123/signature"

    send_alert(make_alert("a", room="OR (4)"), url, monkeypatch, board_url="https://board.example/")

    assert "(https://board.example/?site=main&room=OR+%284%29)" in json.dumps(webhooks.get_payloads("chat"))


@pytest.mark.parametrize(
    "url",
    [
        "workflows://x.api.powerplatform.com/abc123/signature",
        "https://x.api.powerplatform.com/powerautomate/automations/direct/workflows/abc123"
        "/triggers/manual/paths/invoke?api-version=1&sig=signature",
    ],
)
def test_power_platform_host_uses_power_automate_path(service_requests, monkeypatch, url):
    send_alert(make_alert("a"), url, monkeypatch)

    [(request_url, _)] = service_requests
    assert "/powerautomate/automations/direct/workflows/abc123/" in request_url


@pytest.mark.parametrize(("query", "expected_seconds"), [("", 45), ("?rto=7", 7)])
def test_read_timeout_allows_for_slow_service(webhooks, service_requests, monkeypatch, query, expected_seconds):
    send_alert(make_alert("a"), webhooks.get_url("chat") + query, monkeypatch)

    [(_, (_, read_timeout))] = service_requests
    assert read_timeout == expected_seconds


def test_all_clear_resolves_pagerduty_incident(webhooks, service_requests, monkeypatch):
    for kind in ("raised", "escalated", "cleared"):
        send_alert(make_alert("id-1", message=kind), "pagerduty://integration@s3cret", monkeypatch, kind)

    events = [(payload["event_action"], payload["dedup_key"]) for payload in webhooks.get_payloads("chat")]
    assert events == [("trigger", "id-1"), ("trigger", "id-1"), ("resolve", "id-1")]


def test_connection_error_does_not_quote_pagerduty_key(monkeypatch):
    def refuse_connection(*arguments, **options):
        raise requests.ConnectionError

    monkeypatch.setattr(requests.Session, "send", refuse_connection)

    with pytest.raises(OrcastError, match=r"^the connection failed or timed out$"):
        send_alert(make_alert("a"), "pagerduty://integration@s3cret", monkeypatch)


@pytest.mark.services
def test_alerts_are_delivered_once_across_outage_with_restart(empty_deployment, tmp_path, webhooks):
    urls = {name: webhooks.get_url(name) for name in ("desk", "pager", "manager")}
    route = '[[notify.routes]]\nto = ["desk", "pager"]\nescalate_to = "manager"\nescalate_after_minutes = 0.03'
    state_path, port = tmp_path / "state.json", str(find_free_port())
    settings_path = write_notify_settings(tmp_path, urls, route)
    command = [*ORCAST_COMMAND, "notify", "--config", settings_path, "--state", state_path]
    processes = []

    def start_notifier():
        with (tmp_path / "log").open("a") as log:
            processes.append(subprocess.Popen([*command, "--port", port], env=empty_deployment.environment, stderr=log))
        return processes[-1]

    def publish_messages(*messages):
        with Producer(empty_deployment.connection) as producer:
            producer.send(*messages)

    def count_messages(destination):
        return len(webhooks.get_messages(destination))

    try:
        webhooks.unavailable.add("pager")
        publish_messages(make_alert("already cleared"), make_cleared_alert("already cleared"))
        publish_messages(make_alert("acknowledged"), make_acknowledgement("acknowledged"))
        publish_messages(make_alert("short-lived"), make_alert("acknowledged"))
        notifier = start_notifier()
        wait_until(lambda: count_messages("manager") and count_messages("desk") == 2, "the escalation")
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        assert 'orcast_notify_waiting{destination="pager"} 2.0' in metrics
        second_instance = subprocess.run(command, env=empty_deployment.environment, capture_output=True, text=True)
        assert "would page people twice" in second_instance.stderr
        notifier.send_signal(signal.SIGTERM)
        assert notifier.wait(60) == 0

        publish_messages(make_cleared_alert("short-lived"), make_alert("later"), make_acknowledgement("later"))
        webhooks.unavailable.clear()
        notifier = start_notifier()
        wait_until(lambda: count_messages("pager") == 2 and count_messages("desk") == 3, "the pending notifications")
        notifier.send_signal(signal.SIGTERM)
        assert notifier.wait(60) == 0
    finally:
        for process in processes:
            process.kill()

    assert webhooks.get_messages("desk") == ["acknowledged", "short-lived", "later"]
    assert webhooks.get_messages("pager") == ["acknowledged", "later"]
    escalations = [(payload["title"], payload["message"]) for payload in webhooks.get_payloads("manager")]
    assert escalations == [("orcast alert, not yet seen", "short-lived")]
    assert stat.S_IMODE(state_path.stat().st_mode) == 0o600
    log_text = (tmp_path / "log").read_text()
    assert "Delivery to pager failed" in log_text
    assert "s3cret" not in log_text
