"""Advice on the board: its API, the Today page's panels, and the Plan page."""

import io
import re
import threading
import uuid

import openpyxl
import pytest
from playwright.sync_api import expect

from orcast.board.planning.rendering import render_plan_page
from orcast.common.time import DAY, to_utc_datetime
from orcast.schemas.records import CaseRecord
from orcast.services.board.planner import ModelPlanner
from orcast.streams.backends.kafka.log import KafkaLog
from orcast.streams.client import Producer
from orcast.streams.upcoming_bookings import UpcomingBookingsView
from tests.board.browser_helpers import (
    BoardScenario,
    assert_accessible,
    list_sent_actions,
    make_waiting_update,
    open_board,
)
from tests.board.servers import serve_board
from tests.optimization.builders import BOOKINGS_CSV, make_plan, make_room_bookings
from tests.site_builders import SITE, parse_local_time

UPLOAD_HEADERS = {"content-type": "application/octet-stream"}


def make_booking(case_id, day):
    return CaseRecord(
        case_id=case_id,
        room="OR 1",
        procedure="Colonoscopy",
        documented_at=to_utc_datetime(parse_local_time("09:00")),
        scheduled_start=to_utc_datetime(parse_local_time("08:00", day)),
    )


def count_pdf_pages(pdf):
    return len(re.findall(rb"/Type /Page\b", pdf))


@pytest.fixture(scope="module")
def client():
    """A client of a board that has no model."""
    with serve_board() as client:
        yield client


@pytest.fixture(scope="module")
def model_client(model):
    """A client of a board that has a model and two future bookings."""
    bookings = [make_booking("soon", "2027-03-03"), make_booking("later", "2027-03-23")]
    with serve_board() as client:
        client.board.planner = ModelPlanner({"main": SITE}, lambda: model, lambda: bookings)
        yield client


def test_move_to_busy_room_adds_overtime(client):
    advice = client.get("/api/move?case_id=b0&to_room=OR 5").json()

    assert advice["saves_minutes"] < 0
    assert [end["room"] for end in advice["after"]] == ["OR 4", "OR 5"]
    assert advice["after"][1]["expected_end"] > advice["before"][1]["expected_end"]


def test_swap_of_equal_cases_saves_nothing(client):
    assert abs(client.get("/api/move?case_id=b0&to_room=OR 5&swap_with=b1").json()["saves_minutes"]) < 1


@pytest.mark.parametrize(
    "query", ["case_id=a0&to_room=OR 5", "case_id=b0&to_room=OR 9", "case_id=b0&to_room=OR 5&swap_with=a1"]
)
def test_move_of_running_case_or_to_unknown_room_returns_404(client, query):
    assert client.get(f"/api/move?{query}").status_code == 404


def test_move_to_closed_room_has_objection():
    with serve_board() as client:
        client.post("/api/actions", json={"action": "closed", "room": "OR 5"})

        assert client.get("/api/move?case_id=b0&to_room=OR 5").json()["objection"] == "OR 5 is closed"


def test_today_is_planned_without_model(client):
    assert len(client.get("/api/plan?day=2027-03-02").json()["cases"]) == 4


def test_future_plan_requires_model(client):
    assert "has no model" in client.get("/api/plan").json()["detail"]


def test_add_on_reports_booked_and_estimated_minutes(model_client):
    placements = model_client.get("/api/add-on?procedure=Colonoscopy&minutes=60").json()

    assert (placements["booked_minutes"], placements["unfamiliar"]) == (60, False)
    assert 15 < placements["estimated_minutes"] < 120


def test_add_on_with_unknown_procedure_uses_booked_minutes(model_client):
    placements = model_client.get("/api/add-on?procedure=Hemicorporectomy&minutes=300").json()

    assert (placements["estimated_minutes"], placements["unfamiliar"]) == (300, True)


def test_add_on_requires_minutes_without_model(client):
    assert "minutes" in client.get("/api/add-on?procedure=Colonoscopy").json()["detail"]


@pytest.mark.parametrize(("query", "case_id"), [("", "soon"), ("day=2027-03-23", "later")])
def test_future_day_is_planned_from_bookings(model_client, query, case_id):
    assert [case["case_id"] for case in model_client.get(f"/api/plan?{query}").json()["cases"]] == [case_id]


def test_past_day_is_rejected(model_client):
    assert "is over" in model_client.get("/api/plan?day=2027-03-01").json()["detail"]


def test_uploaded_schedule_is_planned_as_workbook(model_client):
    response = model_client.post(
        "/api/plan?file_name=list.csv&format=xlsx", content=BOOKINGS_CSV, headers=UPLOAD_HEADERS
    )

    assert openpyxl.load_workbook(io.BytesIO(response.content))["Cases"].max_row == 6


def test_invalid_upload_error_names_file(model_client):
    response = model_client.post("/api/plan?file_name=my list.xlsx", content=b"not a workbook", headers=UPLOAD_HEADERS)

    assert response.status_code == 422
    assert response.json()["detail"].startswith("my list.xlsx")


def test_add_on_duration_is_predicted_from_procedure(model_client):
    short_placement, long_placement = (
        model_client.get(f"/api/add-on?procedure={procedure}").json()["rooms"][0]
        for procedure in ("Colonoscopy", "Coronary artery bypass grafting")
    )

    assert short_placement["added_overtime_minutes"] + 60 < long_placement["added_overtime_minutes"]


@pytest.mark.services
def test_upcoming_bookings_view_excludes_past_bookings(monkeypatch):
    monkeypatch.setenv("ORCAST_PREFIX", f"test-{uuid.uuid4().hex[:12]}")
    with Producer() as producer:
        producer.send(make_booking("past", "2027-02-01"), make_booking("future", "2027-04-01"))
    bookings = UpcomingBookingsView(KafkaLog(), get_current_time=lambda: parse_local_time("09:00") + DAY)
    stop_event = threading.Event()
    consumer_thread = threading.Thread(target=bookings.consume_until, args=(stop_event.is_set,))

    consumer_thread.start()
    try:
        assert [record.case_id for record in bookings.get_records(timeout_seconds=60)] == ["future"]
    finally:
        stop_event.set()
        consumer_thread.join()


@pytest.fixture
def move_scenario(page):
    """An open board that recommends moving the case "next" from OR 1 to OR 2."""
    scenario = BoardScenario({"OR 1": "15:00", "OR 2": "13:40", "OR 3": "16:00"})
    with open_board(page, scenario, "13:30", make_waiting_update("next", "OR 1", "14:00")):
        yield scenario


@pytest.mark.browser
def test_recommended_move_shows_its_effect(page, move_scenario):
    move = page.locator("#moves li")

    expect(move).to_contain_text("Move case next from OR 1 to OR 2")
    expect(move).to_contain_text(re.compile(r"saves 1 h \d\d of overtime"))
    expect(move.locator("tbody tr").first).to_contain_text(re.compile(r"16:3\d → 15:00"))
    assert_accessible(page)


@pytest.mark.browser
def test_room_dialog_previews_another_move(page, move_scenario):
    page.locator('.track [data-case="next"]').click()

    page.get_by_label("Try moving this case to").select_option("OR 3")

    expect(page.locator("#move-preview")).to_contain_text(re.compile(r"adds \d+ min of overtime|saves no overtime"))
    assert_accessible(page)
    page.get_by_role("button", name="Back").click()
    expect(page.locator("#detail")).to_be_hidden()


@pytest.mark.browser
def test_declined_move_can_be_restored(page, move_scenario):
    page.get_by_role("button", name="Decline").click()
    expect(page.locator("#moves")).to_contain_text("Declined at 13:30")

    page.get_by_role("button", name="Undo decline").click()

    expect(page.get_by_role("button", name="Accept")).to_be_visible()
    assert list_sent_actions(move_scenario) == [("decline", "OR 1"), ("undecline", "OR 1")]


@pytest.mark.browser
def test_accepted_move_is_displayed_until_booking_changes(page, move_scenario):
    page.get_by_role("button", name="Accept").click()
    expect(page.locator("#moves")).to_contain_text("✓ Accepted at 13:30")

    move_scenario.expected_ends["OR 2"] = parse_local_time("13:50")
    move_scenario.advance_to("13:42")
    expect(page.locator("#moves")).to_contain_text("the booking still says OR 1")

    move_scenario.advance_to("13:43", make_waiting_update("next", "OR 2", "14:00", as_of="13:43"))
    expect(page.locator("#advice-panel")).to_be_hidden()


@pytest.mark.browser
def test_closed_room_case_can_be_tried_in_another_room(page, move_scenario):
    move_scenario.client.post("/api/actions", json={"action": "closed", "room": "OR 1"})
    expect(page.locator("#advice-panel")).to_be_hidden()
    page.locator('.track .stranded[data-case="next"]').click()

    page.get_by_label("Try moving this case to").select_option("OR 2")

    expect(page.locator("#move-preview")).to_contain_text("would start at about 14:")


@pytest.fixture
def add_on_scenario(page):
    """An open board that displays the best rooms for a 60-minute add-on."""
    with open_board(page, BoardScenario({"OR 1": "14:00", "OR 2": "14:30"})) as scenario:
        page.locator("#add-on").get_by_label("Minutes").fill("60")
        page.get_by_role("button", name="Find a room").click()
        expect(page.locator("#placements tbody tr").first).to_contain_text("OR 1")
        yield scenario


@pytest.mark.browser
def test_add_on_result_refreshes_when_board_state_changes(page, add_on_scenario):
    best_placement = page.locator("#placements tbody tr").first

    add_on_scenario.client.post("/api/actions", json={"action": "closed", "room": "OR 1"})
    expect(best_placement).to_contain_text(re.compile("OR 2.*1 h 3"))
    expect(page.locator("#placements")).to_contain_text("OR 1: closed")

    add_on_scenario.advance_to("14:00")
    expect(best_placement).to_contain_text(re.compile("OR 2.*1 h 0"))


@pytest.mark.browser
def test_add_on_result_is_cleared_when_form_changes(page, add_on_scenario):
    page.locator("#add-on").get_by_label("Urgent").check()

    expect(page.locator("#placements")).to_be_empty()


@pytest.fixture
def plan_page(page, model_client):
    """The Plan page, after it has planned tomorrow's live bookings."""
    page.goto(model_client.url + "plan.html")
    expect(page.locator(".sheet")).to_contain_text("Nothing to change")
    return page


def drop_schedule(page):
    """Drop `BOOKINGS_CSV` on the Plan page, and return the first move's Pin button and its case id."""
    data_transfer = page.evaluate_handle(
        """text => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([text], "list.csv"));
            return dataTransfer;
        }""",
        BOOKINGS_CSV,
    )
    page.dispatch_event("main", "drop", {"dataTransfer": data_transfer})
    pin_button = page.locator(".moves li").first.get_by_role("button").first
    return pin_button, pin_button.get_attribute("data-pin")


@pytest.mark.browser
def test_dropped_schedule_renders_as_escaped_accessible_sheet(plan_page):
    drop_schedule(plan_page)

    expect(plan_page.locator(".sheet img")).to_have_count(0)
    assert_accessible(plan_page)


@pytest.mark.browser
def test_pinned_case_appears_in_every_output(plan_page):
    pin_button, case_id = drop_schedule(plan_page)

    pin_button.click()

    expect(plan_page.locator(".ready")).to_contain_text(f"{case_id} (pinned)")
    assert count_pdf_pages(plan_page.pdf()) == 1
    with plan_page.expect_download() as download:
        plan_page.get_by_role("button", name="Download").click()
    rows = openpyxl.load_workbook(io.BytesIO(download.value.path().read_bytes()))["Cases"].values
    assert [row[0] for row in rows if "yes" in row] == [case_id]


@pytest.mark.browser
def test_typed_date_is_not_overwritten(plan_page):
    day_input = plan_page.get_by_label("Day", exact=True)
    day_input.focus()

    with plan_page.expect_request(re.compile("api/plan")) as request:
        plan_page.keyboard.type("03042027")

    assert "day=2027-0" in request.value.url
    expect(day_input).to_have_value(re.compile("2027-(03-04|04-03)"))


@pytest.mark.browser
def test_workbook_is_downloaded_without_replanning(plan_page):
    plan_page.route("**/api/plan*", lambda route: route.abort())

    with plan_page.expect_download() as download:
        plan_page.get_by_role("button", name="Download").click()

    notes = openpyxl.load_workbook(io.BytesIO(download.value.path().read_bytes()))["Notes"]
    made_at = re.search(r"made at \S+ (\d\d:\d\d)", notes["A2"].value)[1]
    expect(plan_page.locator(".sheet h2")).to_contain_text(made_at)


@pytest.mark.browser
def test_invalid_upload_disables_printing(plan_page):
    plan_page.locator("#file").set_input_files({"name": "empty.csv", "mimeType": "text/csv", "buffer": b"a,b\n"})

    expect(plan_page.locator("#error")).to_contain_text("csv")
    expect(plan_page.get_by_role("button", name="Print")).to_be_disabled()


@pytest.mark.browser
@pytest.mark.parametrize(("room_count", "cases_per_room"), [(10, 4), (20, 3), (26, 4), (40, 3), (40, 6)])
def test_plan_prints_on_one_page(page, room_count, cases_per_room):
    bookings = []
    for index in range(room_count):
        case_minutes = (300 + index % 5 * 70) / cases_per_room
        bookings += make_room_bookings(f"Main OR {index}", *[case_minutes] * cases_per_room)

    page.set_content(render_plan_page(make_plan(bookings, advice={"max_moves": 2})))

    assert [count_pdf_pages(page.pdf(format=paper)) for paper in ("A4", "Letter")] == [1, 1]
