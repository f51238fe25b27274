"""The staff routes and page, against a site engine."""

import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from orcast.board.access.authentication import Authenticator
from tests.board.browser_helpers import assert_accessible
from tests.board.servers import serve_board
from tests.optimization.staff_builders import make_roster, make_shift, make_staff_engine
from tests.site_builders import (
    make_finished_update,
    make_running_updates,
    make_waiting_update,
    parse_local_datetime,
    parse_local_time,
)

NOW = parse_local_time("14:45")
READ_TOKEN, WRITE_TOKEN = "r" * 32, "w" * 32
ROSTER = make_roster(
    make_shift("Early", "15:00"),
    make_shift("Late", "21:00", start="14:45"),
    make_shift("Other", "19:00", start="14:45"),
).model_copy(update={"as_of": parse_local_datetime("14:40")})
UPDATES = [
    *make_running_updates("long", NOW - 300, NOW, parse_local_time("17:30"), room="OR 1"),
    make_waiting_update("next", parse_local_time("17:45"), 45, NOW - 300, room="OR 1"),
]
ACCEPT = {"action": "accept", "room": "OR 1", "staff_id": "Late"}


@contextmanager
def serve_staff_board(*, updates=UPDATES, is_worker_running=True, **options):
    engine = make_staff_engine([ROSTER, *updates], emit_rooms=True)
    lock = threading.Lock()

    def run_engine(until):
        outputs = engine.advance_to(until)
        return [*outputs.rooms, *outputs.alerts, *outputs.staff_advice]

    def handle_entry(entry):
        with lock:
            engine.accept_message(entry)
            for message in run_engine(entry.as_of.timestamp()) if is_worker_running else ():
                client.board.enqueue_message(message)

    with serve_board([*updates, *run_engine(NOW)], send=handle_entry, **options) as client:
        yield client


@pytest.fixture
def client():
    with serve_staff_board(is_worker_running=False) as client:
        yield client


@pytest.mark.parametrize("second_claim", [ACCEPT, ACCEPT | {"staff_id": "Other"}])
def test_second_claim_on_a_relief_is_a_conflict(client, second_claim):
    statuses = [client.post("/api/staff/actions", json=body).status_code for body in (ACCEPT, second_claim)]

    assert statuses == [200, 409]


def test_relief_can_be_claimed_again_after_an_undo(client):
    entry = client.post("/api/staff/actions", json=ACCEPT).json()
    client.post("/api/staff/actions", json={"action": "undo", "entry_time": entry["as_of"]})

    assert client.post("/api/staff/actions", json=ACCEPT | {"staff_id": "Other"}).status_code == 200


def test_acceptance_is_shown_before_the_worker_has_applied_it(client):
    entry = client.post("/api/staff/actions", json=ACCEPT | {"staff_id": "Other"}).json()

    (relief,) = client.get("/api/staff").json()["reliefs"]

    assert (relief["incoming_id"], relief["accepted_at"]) == ("Other", entry["as_of"])


def test_repeated_request_with_its_key_is_not_a_second_claim(client):
    responses = [client.post("/api/staff/actions", json=ACCEPT, headers={"idempotency-key": "k"}) for _ in range(2)]

    assert responses[1].json() == responses[0].json()


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        (ACCEPT | {"staff_id": "Nobody"}, 404),
        (ACCEPT | {"room": "OR 9"}, 404),
        ({"action": "move", "staff_id": "Late"}, 422),
        ({"action": "stay_late", "staff_id": "Late", "until": "2027-03-01T00:00:00Z"}, 422),
        ({"action": "call_in", "staff_id": "Late"}, 409),
    ],
)
def test_invalid_entry_is_refused(client, body, expected_status):
    assert client.post("/api/staff/actions", json=body).status_code == expected_status


def test_audit_log_has_no_staff_name(client, read_audit_log):
    client.post("/api/staff/actions", json=ACCEPT)

    (record,) = read_audit_log()

    assert record["action"] == "accept"
    assert "Late" not in json.dumps(record)


@pytest.mark.parametrize(("token", "has_names"), [(READ_TOKEN, False), (WRITE_TOKEN, True)])
def test_only_writers_see_names(token, has_names):
    with serve_staff_board(authenticator=Authenticator(read_token=READ_TOKEN, write_token=WRITE_TOKEN)) as client:
        response = client.get("/api/staff", headers={"authorization": f"Bearer {token}"})

    assert [name in response.text for name in ("Early", "Late", "Other")] == [has_names] * 3
    assert len(response.json()["reliefs"]) == 1


def test_uploaded_roster_replaces_its_dates(client):
    content = b"name,date,start,end\nAnn,2027-03-03,7:00,15:00\nAnn,2026-01-01,7:00,15:00\n"

    response = client.post("/api/staff/roster", content=content, headers={"content-type": "application/octet-stream"})

    assert response.json() == {"days": ["2027-03-03"], "shift_count": 1}


def test_overrun_probability_falls_with_time(client):
    times = [parse_local_datetime(time).isoformat() for time in ("16:07", "18:40", "23:00")]

    probabilities = [client.get("/api/overruns", params={"at": at}).json()[0]["probability"] for at in times]

    assert probabilities[0] > 0.95 > probabilities[1] > 0.05 > probabilities[2]


def test_waiting_case_has_ranges(client):
    (case,) = client.get("/api/waiting-cases").json()

    assert case["start"]["low"] < case["start"]["expected"] < case["start"]["high"] < case["end"]["high"]


def test_every_openapi_field_has_a_description(client):
    schemas = client.get("/openapi.json").json()["components"]["schemas"]

    undescribed_fields = [
        f"{name}.{field}"
        for name, schema in schemas.items()
        for field, definition in schema.get("properties", {}).items()
        if not definition.get("description")
    ]

    assert undescribed_fields == []


def test_example_bot_claims_a_relief_that_is_nearly_due():
    script = Path(__file__).parents[2] / "examples" / "staffing_bot.py"

    with (
        serve_staff_board() as client,
        subprocess.Popen([sys.executable, script, client.url, "--accept"], stdout=subprocess.PIPE, text=True) as bot,
    ):
        try:
            lines = [bot.stdout.readline() for _ in range(2)]
        finally:
            bot.terminate()

    assert lines[0].startswith("Late: please relieve Early in OR 1")
    assert lines[1] == "Accepted the relief in OR 1.\n"


def test_page_says_that_the_provider_of_an_empty_room_is_already_relieved(page):
    updates = [
        *make_running_updates("first", NOW - 300, NOW - 120, NOW - 60, room="OR 1"),
        make_finished_update("first", NOW - 300, NOW - 60, room="OR 1"),
        make_waiting_update("next", parse_local_time("15:10"), 180, NOW - 300, room="OR 1"),
    ]

    with serve_staff_board(updates=updates) as client:
        page.goto(client.url + "staff.html")

        expect(page.locator("#reliefs")).to_contain_text(re.compile(r"Late takes the next case.*Early is relieved"))


def test_page_overrides_and_undoes_a_relief(page):
    with serve_staff_board() as client:
        page.goto(client.url + "staff.html")
        reliefs = page.locator("#reliefs")
        expect(reliefs).to_contain_text("Late relieves Early during the case, at 15:00")
        assert_accessible(page)

        reliefs.get_by_role("button", name="Change").click()
        page.get_by_label("Relieved by").select_option("Other")
        page.get_by_role("button", name="Save").click()
        expect(reliefs).to_contain_text("Other relieves Early")
        reliefs.get_by_role("button", name="Undo").click()

        expect(reliefs.get_by_role("button", name="Accept")).to_be_visible()
