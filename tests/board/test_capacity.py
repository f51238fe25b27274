"""The capacity routes, the Capacity page and the recovery strip."""

import io
import json
from datetime import date, timedelta

import openpyxl
import pytest
from playwright.sync_api import expect

from orcast.schemas.records import CaseRecord
from orcast.services.board.planner import ModelPlanner
from tests.board.browser_helpers import assert_accessible
from tests.board.servers import serve_board
from tests.site_builders import SITE, parse_local_datetime

WEEK_COUNT = 8
WEDNESDAYS = [date(2027, 2, 24) - timedelta(weeks=index) for index in range(WEEK_COUNT)]
# OR 1 always ends an hour after the 15:00 shift end, and OR 2 at 10:00.
EXPORT = "Date,Room,Service,Wheels In,Wheels Out\n" + "".join(
    f"{day},OR 1,Ortho,08:00,12:00\n{day},OR 1,Ortho,12:30,16:00\n{day},OR 2,ENT,08:00,10:00\n" for day in WEDNESDAYS
)


def make_booking(case_id, room, service, start_time, minutes):
    return CaseRecord(
        case_id=case_id,
        documented_at=parse_local_datetime("06:00"),
        room=room,
        service=service,
        scheduled_start=parse_local_datetime(start_time, "2027-03-03"),
        scheduled_minutes=minutes,
    )


@pytest.fixture(scope="module")
def client(model):
    """A client of a board on which tomorrow's OR 1 is full, and OR 2 has one short case."""
    bookings = [make_booking(f"o{hour}", "OR 1", "Ortho", f"{hour:02}:00", 150) for hour in (8, 10, 12, 14)]
    bookings.append(make_booking("e", "OR 2", "ENT", "08:00", 45))
    site = SITE.model_copy(update={"advice": SITE.advice.model_copy(update={"match_services": False})})
    with serve_board(sites={"main": site}) as client:
        client.board.planner = ModelPlanner({"main": site}, lambda: model, lambda: bookings)
        yield client


def post_export(client, endpoint, **parameters):
    parameters = {"file_name": "log.csv", **parameters}
    headers = {"content-type": "application/octet-stream"}
    return client.post(f"/api/{endpoint}", params=parameters, content=EXPORT, headers=headers)


def test_recovery_forecast_counts_the_running_cases(client):
    intervals = client.get("/api/recovery").json()["intervals"]

    # Both running cases end at about 14:00, and the next ones take two hours.
    assert sum(interval["expected_arrivals"] for interval in intervals[:2]) == pytest.approx(2, abs=0.01)


def test_plan_sheet_has_the_days_arrivals(client):
    intervals = client.get("/api/plan", params={"format": "sheet"}).json()["recovery"]["intervals"]

    assert intervals[0]["start"] == "2027-03-03T14:00:00Z"
    assert 4 < sum(interval["expected_arrivals"] for interval in intervals) < 7


def test_new_case_fits_only_in_the_short_list(client):
    result = client.get("/api/lists", params={"minutes": 45}).json()

    assert (result["fits"], [(found["day"], found["room"]) for found in result["lists"]]) == (
        True,
        [("2027-03-03", "OR 2")],
    )


def test_case_that_fits_nowhere_gets_the_nearest_lists(client):
    result = client.get("/api/lists", params={"minutes": 700}).json()

    assert not result["fits"]
    assert min(found["overrun_probability"] for found in result["lists"]) > 0.5


def test_only_the_habitually_short_block_is_likely_to_go_unused(client):
    blocks = post_export(client, "blocks").json()["unused_blocks"]

    assert [(block["day"], block["room"]) for block in blocks] == [("2027-03-03", "OR 2"), ("2027-03-10", "OR 2")]


def test_blocks_workbook_leads_with_the_unused_blocks(client):
    workbook = openpyxl.load_workbook(io.BytesIO(post_export(client, "blocks", format="xlsx").content))

    assert workbook.sheetnames[0] == "Likely to go unused"


def test_scenario_runs_on_an_export(client):
    site = post_export(client, "scenario", changes=json.dumps({"turnover_reduction_minutes": 15})).json()["sites"][
        "main"
    ]

    assert (site["baseline"]["overtime_hours"], site["scenario"]["overtime_hours"]) == (WEEK_COUNT, 0.75 * WEEK_COUNT)


@pytest.mark.parametrize(
    ("changes", "reason"), [("{", "expected a JSON object"), ('{"closed_rooms": ["OR 9"]}', "OR 9"), ('{"x": 1}', "x")]
)
def test_invalid_changes_are_rejected(client, changes, reason):
    response = post_export(client, "scenario", changes=changes)

    assert response.status_code == 422
    assert reason in response.json()["detail"]


def test_today_page_shows_the_recovery_strip(client, page):
    page.goto(client.url)

    expect(page.locator("#recovery")).to_contain_text("13:30")


def test_capacity_page_compares_a_scenario(client, page):
    page.goto(f"{client.url}capacity.html")
    expect(page.locator("#blocks-status")).to_contain_text("choose an export")

    page.set_input_files("#file", {"name": "log.csv", "mimeType": "text/csv", "buffer": EXPORT.encode()})
    page.fill("[name=turnover_minutes]", "15")
    page.click("text=Compare")

    expect(page.frame_locator("#scenario").locator("body")).to_contain_text("With the changes")
    expect(page.frame_locator("#blocks").locator("body")).to_contain_text("Blocks to offer to others")


def test_capacity_page_finds_a_list(client, page):
    page.goto(f"{client.url}capacity.html")

    page.fill("#lists-form [name=minutes]", "45")
    page.click("text=Find a list")

    expect(page.locator("#lists tbody")).to_contain_text("OR 2")
    assert_accessible(page)
