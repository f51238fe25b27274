"""Idempotency keys and unknown outcomes of entries, the site of a write, and the current figures of open alerts."""

import threading

import pytest

from orcast.board import action_publisher
from orcast.common.errors import OrcastError
from tests.board.servers import add_engine_outputs, serve_board
from tests.site_builders import SITE, make_running_updates, parse_local_time

CLOSE_REQUEST = {"action": "closed", "room": "OR 4"}


def post_action(client, body=CLOSE_REQUEST):
    return client.post("/api/actions", json=body, headers={"idempotency-key": "key-1"})


def test_repeated_key_makes_one_entry(read_audit_log):
    with serve_board() as client:
        first_response, second_response = post_action(client), post_action(client)

        assert first_response.json() == second_response.json()
        assert len(client.get("/api/entries").json()) == 1
    assert [record["event"] for record in read_audit_log()] == ["entered"]


def test_key_is_recognized_after_restart():
    with serve_board() as client:
        first_response = post_action(client)

    with serve_board(client.sent) as restarted_client:
        assert post_action(restarted_client).json() == first_response.json()


def test_key_reused_for_different_entry_is_rejected():
    with serve_board() as client:
        post_action(client)

        assert post_action(client, CLOSE_REQUEST | {"room": "OR 5"}).status_code == 422


def test_unacknowledged_entry_is_unknown_until_saved(read_audit_log, monkeypatch):
    monkeypatch.setattr(action_publisher, "_RETRY_INTERVAL_SECONDS", 0.01)
    is_available = threading.Event()
    sent_actions = set()

    def send_action(action):
        sent_actions.add(action)
        if not is_available.is_set():
            raise OrcastError("KafkaTimeoutError")

    with serve_board(send=send_action) as client:
        responses = [post_action(client), post_action(client)]
        is_available.set()
        while post_action(client).status_code != 200:
            pass

    assert [(response.status_code, response.headers["orcast-outcome"]) for response in responses] == [
        (503, "unknown")
    ] * 2
    assert len(sent_actions) == 1
    assert [(record["event"], record["room"]) for record in read_audit_log()] == [
        ("outcome unknown", "OR 4"),
        ("entered", "OR 4"),
    ]


@pytest.mark.parametrize(("parameters", "expected_status"), [({}, 422), ({"site": "main"}, 200)])
def test_write_to_board_with_several_sites_requires_site(parameters, expected_status):
    with serve_board(sites={"main": SITE, "east": SITE}) as client:
        assert client.post("/api/actions", json=CLOSE_REQUEST, params=parameters).status_code == expected_status


def test_open_alert_has_current_forecast_of_room():
    start = parse_local_time("12:00")
    updates = make_running_updates("a", start, parse_local_time("13:10"), parse_local_time("16:00"))
    updates += make_running_updates("a", start, parse_local_time("13:30"), parse_local_time("16:53"))[71:]

    with serve_board(add_engine_outputs(updates)) as client:
        [alert], [room] = client.get("/api/alerts").json(), client.get("/api/rooms").json()

    assert alert["current_expected_end"] == room["expected_end"] != alert["expected_end"]
    assert alert["current_probability"] == room["overruns"][0]["probability"]
    assert alert["current_message"].endswith("at about 16:53.")
