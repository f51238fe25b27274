"""The board's HTTP API and event stream."""

import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from orcast.board import event_streams
from orcast.board.accuracy import CaseScore, compute_accuracy
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from tests.board.servers import add_engine_outputs, serve_board
from tests.notify.receivers import find_free_port
from tests.site_builders import make_afternoon_updates, make_finished_update, make_running_updates, parse_local_time

SHIFT_END = "2027-03-02T15:00:00-06:00"


def read_events(client, count, last_event_id=None):
    """Read at least `count` events from /api/events, as (id, type, data)."""
    headers = {"last-event-id": last_event_id} if last_event_id else {}
    with client.stream("GET", "/api/events", headers=headers) as response:
        text = ""
        for chunk in response.iter_text():
            text += chunk
            if len(matches := re.findall(r"id: (.*)\nevent: (.*)\ndata: (.*)\n\n", text)) >= count:
                return [(event_id, kind, json.loads(data)) for event_id, kind, data in matches]
    raise AssertionError(f"the stream ended before {count} events")


def make_alert(**changes):
    return add_engine_outputs(make_afternoon_updates())[-1].model_copy(update=changes)


def publish_alerts(client, indices, last_event_id):
    """Publish an alert with the id "new INDEX" for each of `indices`, and return their events."""
    for index in indices:
        client.board.enqueue_message(make_alert(id=f"new {index}"))
    return read_events(client, len(indices), last_event_id)


def fail_send(action):
    raise OrcastError("Kafka is unavailable")


@pytest.fixture(scope="module")
def shared_client():
    """A client for tests that change no state. Its board fails to publish any action."""
    with serve_board(send=fail_send) as client:
        yield client


@pytest.fixture
def client():
    with serve_board() as client:
        yield client


def test_rooms_route_returns_latest_rooms(shared_client):
    rooms = shared_client.get("/api/rooms").json()

    assert [(room["room"], len(room["cases"])) for room in rooms] == [("OR 4", 2), ("OR 5", 2)]


def test_alerts_route_returns_open_alerts(shared_client):
    assert [alert["room"] for alert in shared_client.get("/api/alerts").json()] == ["OR 4", "OR 5"]


def test_relief_route_sorts_rooms_by_overtime(shared_client):
    assert [room["room"] for room in shared_client.get("/api/relief").json()[0]["rooms"]] == ["OR 5", "OR 4"]


def test_running_route_counts_rooms_at_next_hour(shared_client):
    next_hour = shared_client.get("/api/running").json()[0]

    assert next_hour == {"at": "2027-03-02T20:00:00Z", "expected": 2, "low": 2, "high": 2, "chance": 1}


def test_add_on_route_ranks_earliest_room_first(shared_client):
    assert shared_client.get("/api/add-on?minutes=60").json()["rooms"][0]["room"] == "OR 4"


def test_case_route_returns_one_step_per_minute(shared_client):
    assert len(shared_client.get("/api/case?case_id=a0").json()["steps"]) == 91


def test_unknown_site_returns_404(shared_client):
    assert shared_client.get("/api/rooms?site=north").status_code == 404


def test_validation_error_names_parameter(shared_client):
    assert "minutes" in shared_client.get("/api/add-on?minutes=nan").json()["detail"]


def test_board_without_data_serves_empty_stale_state():
    with serve_board([]) as client:
        assert client.get("/api/status").json()[0]["stale"]
        assert [client.get(f"/api/{path}").json() for path in ("rooms", "alerts", "relief", "running")] == [[]] * 4


def test_state_is_invariant_to_shuffled_duplicate_messages():
    finished_update = make_finished_update("a0", parse_local_time("12:00"), parse_local_time("13:59"))
    messages = add_engine_outputs([*make_afternoon_updates(["OR 4", "OR 5"], "13:58"), finished_update], "13:59")
    indices = np.random.default_rng(0).permutation(2 * len(messages)) % len(messages)

    with serve_board(messages) as ordered, serve_board([messages[index] for index in indices]) as shuffled:
        for path in ("rooms", "relief", "case?case_id=a0", "accuracy"):
            assert ordered.get(f"/api/{path}").json() == shuffled.get(f"/api/{path}").json()
        alert_ids = [{alert["id"] for alert in client.get("/api/alerts").json()} for client in (ordered, shuffled)]
        assert alert_ids[0] == alert_ids[1]
        assert ordered.get("/api/accuracy").json()["error_minutes"] == pytest.approx(1, abs=0.1)


def test_acknowledgement_applies_immediately(client):
    alert_id = client.get("/api/alerts").json()[0]["id"]

    client.post("/api/actions", json={"action": "acknowledge", "alert_id": alert_id}).raise_for_status()

    assert [action.action for action in client.sent] == ["acknowledge"]
    assert client.get("/api/alerts").json()[0]["acknowledged_at"]


def test_relief_applies_immediately(client):
    client.post("/api/actions", json={"action": "relieved", "room": "OR 5", "shift_end": SHIFT_END}).raise_for_status()

    assert [action.action for action in client.sent] == ["relieved"]
    assert [room["relieved"] for room in client.get("/api/relief").json()[0]["rooms"]] == [False, True]


def test_closure_applies_immediately(client):
    client.post("/api/actions", json={"action": "closed", "room": "OR 4"}).raise_for_status()

    assert [action.action for action in client.sent] == ["closed"]
    assert client.get("/api/add-on?minutes=60").json()["ruled_out"] == {"OR 4": "closed"}


def test_estimate_publishes_action_before_event(client):
    client.post("/api/estimates", json={"case_id": "a0", "minutes": 20}).raise_for_status()

    action, event = client.sent
    assert action.action == "estimate"
    assert (event.name, event.value) == ("room_estimate", 20)


@pytest.mark.parametrize(
    ("path", "body", "expected_status"),
    [
        ("actions", {"action": "relieved", "room": "OR 4"}, 422),
        ("actions", {"action": "relieved", "room": "OR 4", "shift_end": "2027-03-02T15:01:00-06:00"}, 422),
        ("actions", {"action": "closed", "room": "OR 99"}, 404),
        ("actions", {"action": "acknowledge", "alert_id": "x"}, 404),
        ("estimates", {"case_id": "b0", "minutes": 20}, 404),
        ("estimates", {"case_id": "a0", "minutes": -1}, 422),
        ("demo", {"paused": True}, 404),
    ],
)
def test_invalid_action_is_rejected(shared_client, path, body, expected_status):
    assert shared_client.post(f"/api/{path}", json=body).status_code == expected_status


def test_unpublished_action_is_not_applied(shared_client):
    response = shared_client.post("/api/actions", json={"action": "closed", "room": "OR 4"})

    assert response.status_code == 503
    assert not shared_client.get("/api/rooms").json()[0]["closed"]


@pytest.mark.parametrize("last_event_id", [None, "another-7", "nonsense"])
def test_stream_starts_with_open_alerts_without_valid_event_id(shared_client, last_event_id):
    [(_, kind, open_alerts)] = read_events(shared_client, 1, last_event_id)

    assert (kind, len(open_alerts)) == ("open_alerts", 2)


def test_stream_resumes_after_last_event_id(client):
    [(snapshot_id, *_)] = read_events(client, 1)

    events = publish_alerts(client, range(3), snapshot_id)
    resumed_events = read_events(client, 1, events[1][0])

    assert [data["id"] for *_, data in events] == ["new 0", "new 1", "new 2"]
    assert [data["id"] for *_, data in resumed_events] == ["new 2"]


def test_stream_restarts_with_open_alerts_after_eviction(monkeypatch):
    monkeypatch.setattr(event_streams, "_MAX_BUFFERED_EVENTS", 5)
    with serve_board() as client:
        [(snapshot_id, *_)] = read_events(client, 1)
        events = publish_alerts(client, range(3), snapshot_id)
        publish_alerts(client, range(3, 6), events[-1][0])

        [(_, kind, open_alerts)] = read_events(client, 1, snapshot_id)

    assert (kind, len(open_alerts)) == ("open_alerts", 8)


def test_stalled_subscriber_does_not_block_others(client):
    large_alert = make_alert(message="x" * 500_000, state="cleared")
    with socket.socket() as stalled_socket:
        stalled_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled_socket.connect(("127.0.0.1", client.base_url.port))
        stalled_socket.sendall(b"GET /api/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
        [(last_event_id, *_)] = read_events(client, 1)

        for index in range(24):  # 12 MB, far more than the socket buffers hold
            client.board.enqueue_message(large_alert.model_copy(update={"id": str(index)}))
            [(last_event_id, _, alert)] = read_events(client, 1, last_event_id)
            assert alert["id"] == str(index)


@pytest.mark.parametrize(("lag_seconds", "is_stale"), [(0, False), (600, True)])
def test_room_lag_makes_data_stale_on_wall_clock(lag_seconds, is_stale):
    now = time.time() // 60 * 60
    room = add_engine_outputs(make_afternoon_updates())[-2]
    lagging_room = room.model_copy(update={"as_of": to_utc_datetime(now - lag_seconds)})

    with serve_board([lagging_room, now], clock="wall") as client:
        assert client.get("/health").json() == {"stale": is_stale}


@pytest.mark.parametrize(("watermark", "is_stale"), [("13:40", False), ("16:00", True)])
def test_large_room_lag_makes_data_stale_on_stream_clock(watermark, is_stale):
    with serve_board([*add_engine_outputs(make_afternoon_updates()), parse_local_time(watermark)]) as client:
        assert client.get("/health").json() == {"stale": is_stale}


def post_relief_after_restart(action_name, history):
    """Start a board from `history` with no live worker, post a relief action, and return it with the status."""
    with serve_board([]) as client:
        for message in history:
            client.board.apply_message(message, is_historical=True)
        body = {"action": action_name, "room": "OR 4", "shift_end": SHIFT_END}
        client.post("/api/actions", json=body).raise_for_status()
        return client.sent[0], client.get("/api/status").json()[0]


def test_action_does_not_make_historical_data_fresh():
    _, status = post_relief_after_restart("relieved", add_engine_outputs(make_afternoon_updates()))

    assert status["stale"]


def test_undo_after_restart_is_later_than_original_action():
    history = add_engine_outputs(make_afternoon_updates())
    relief, _ = post_relief_after_restart("relieved", history)

    undo, status = post_relief_after_restart("unrelieved", [*history, relief])

    assert relief.as_of < undo.as_of
    assert status["stale"]


def test_relief_list_includes_case_without_room():
    start, now, expected_end = map(parse_local_time, ("12:00", "13:30", "16:00"))

    with serve_board(make_running_updates("c1", start, now, expected_end, room=None)) as client:
        assert [room["room"] for room in client.get("/api/relief").json()[0]["rooms"]] == ["Case c1"]


def sample_case_scores(rng, count, coverage, late_fraction, error_minutes):
    return [
        CaseScore(60, 60 * rng.exponential(error_minutes), *(60 * (rng.random(2) < (coverage, late_fraction))))
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("coverage", "late_fraction", "error_minutes", "expected_text"),
    [(0.8, 0.5, 20, None), (0.5, 0.5, 20, "too narrow"), (0.8, 0.85, 20, "later"), (0.8, 0.5, 45, "grown")],
)
def test_drift_is_reported_only_when_significant(coverage, late_fraction, error_minutes, expected_text):
    rng = np.random.default_rng(1)
    earlier_scores = sample_case_scores(rng, 300, 0.8, 0.5, 20)
    recent_scores = sample_case_scores(rng, 100, coverage, late_fraction, error_minutes)

    messages = compute_accuracy(earlier_scores + recent_scores).drift

    assert [expected_text in message for message in messages] == ([True] if expected_text else [])


def test_example_bot_reports_each_alert_once_across_board_restart():
    script = Path(__file__).parents[2] / "examples" / "staffing_bot.py"
    port = find_free_port()
    command = [sys.executable, script, f"http://127.0.0.1:{port}/"]

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bot:
        try:
            with serve_board(port=port):
                assert [bot.stdout.readline()[:19] for _ in range(2)] == ["Relief wanted: OR 4", "Relief wanted: OR 5"]
            with serve_board(add_engine_outputs(make_afternoon_updates()), port=port) as client:
                assert bot.stdout.readline() == "The relief alert for OR 5 is closed.\n"
                client.board.enqueue_message(make_alert(state="cleared", reason="relieved"))
                assert bot.stdout.readline() == "Relief is arranged for OR 4.\n"
        finally:
            bot.terminate()
