"""The daily review, from the archive and on the board. Its forecasts are synthetic, so recomputing them would fail."""

import json
import re
from datetime import date, time

import pytest
from playwright.sync_api import expect

from orcast.analytics.daily_review.day_log import DayLog
from orcast.analytics.daily_review.summary import build_daily_review
from orcast.archive.writer import open_archive
from orcast.common.time import to_utc_datetime
from orcast.config.sites import Site
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.records import CaseRecord, EventRecord
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.services.board.archived_days import add_archived_messages
from orcast.services.board.day_history import InMemoryDayHistory, read_day_logs
from orcast.streams.backends.kafka.log import KafkaLog
from orcast.streams.client import Producer
from tests.board.browser_helpers import assert_accessible
from tests.board.servers import serve_board

SITES = {"main": Site(timezone="America/Chicago", shift_ends=["15:00"])}
FRIDAY = date(2027, 3, 5)
ROOM = "<b>OR 1</b>"
# Room-in and room-out times. The last case is an emergency, long after the scheduled ones.
CASES = {"c1": ("08:00", "12:00"), "c2": ("12:30", "15:40"), "c3": ("21:00", "22:00")}


def parse_time(clock, day=FRIDAY):
    return to_utc_datetime(SITES["main"].to_timestamp(day, time.fromisoformat(clock)))


def make_room_forecast(clock, remaining_minutes):
    quantiles = [remaining_minutes + 5 * step for step in range(-9, 10)]
    return Room(
        site="main",
        room=ROOM,
        as_of=parse_time(clock),
        state="running",
        remaining_quantiles=quantiles,
        turnover_minutes=30,
    )


def make_alert(name, kind, clock, message, **fields):
    return Alert(id=name, type=kind, state="raised", site="main", as_of=parse_time(clock), message=message, **fields)


PUBLISHED_MESSAGES = [
    make_room_forecast("09:01", 111),
    make_room_forecast("09:00", 300),
    make_room_forecast("13:00", 150),
    make_alert("a", "shift_overrun", "13:10", "It will need relief.", room=ROOM, shift_end=parse_time("15:00")),
    make_alert("b", "move_case", "11:00", "Move its next case.", room=ROOM, to_room="OR 2", saves_minutes=25),
    make_alert("c", "stale_feed", "10:00", "No records since 09:30."),
    RoomAction(site="main", as_of=parse_time("11:05"), action="decline", alert_id="b", by="the desk"),
    RoomAction(
        site="main", as_of=parse_time("14:50"), action="relieved", room=ROOM, shift_end=parse_time("15:00"), by="a bot"
    ),
]
UPDATES = [
    CaseUpdate(
        case_id=name,
        site="main",
        room=ROOM,
        state="finished",
        as_of=parse_time(room_out),
        started_at=parse_time(room_in),
        ended_at=parse_time(room_out),
    )
    for name, (room_in, room_out) in CASES.items()
]


def assert_expected_review(site):
    [room] = site["rooms"]
    forecasts = [
        (item["at"]["clock"], item["expected"]["clock"], item["minutes_late"], item["inside"])
        for item in room["forecasts"]
    ]
    assert forecasts == [("09:00", "14:00", 100, False), ("13:00", "15:30", 10, True)]
    assert [(item["kind"], item["text"], item["by"], item["outcome"]) for item in room["happenings"]] == [
        ("advice", "Move its next case.", None, None),
        ("entry", "Move declined", "the desk", None),
        ("alert", "It will need relief.", None, "It ran 40 min past"),
        ("entry", "Relieved at 15:00", "a bot", None),
    ]
    assert [item["text"] for item in site["happenings"]] == ["No records since 09:30."]
    assert site["mean_error_minutes"] == 55


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """An archive with the day's records, and with each published message twice."""
    records = []
    for case_id, clocks in CASES.items():
        records.append(CaseRecord(case_id=case_id, documented_at=parse_time("12:00", date(2027, 1, 4)), room=ROOM))
        for name, event_time in zip(("room_in", "room_out"), map(parse_time, clocks), strict=True):
            records.append(EventRecord(case_id=case_id, name=name, occurred_at=event_time, documented_at=event_time))
    directory = tmp_path_factory.mktemp("archive")
    with open_archive(directory, "orcast") as writer:
        for message in (*records, *PUBLISHED_MESSAGES, *PUBLISHED_MESSAGES):
            writer.add_message(message)
        writer.commit([])
    return directory


@pytest.fixture
def review_options(tmp_path):
    (tmp_path / "sites.toml").write_text('[sites.main]\ntimezone = "America/Chicago"\nshift_ends = ["15:00"]\n')
    return ("--config", tmp_path / "sites.toml", "--out", tmp_path / "review")


def test_daily_review_reads_published_messages_from_archive(orcast, archive, review_options, tmp_path):
    output = orcast("review", archive, *review_options, "--day", FRIDAY).output

    assert "off by 55 minutes" in output
    assert_expected_review(json.loads((tmp_path / "review" / "review.json").read_text())["day"]["sites"]["main"])
    assert ROOM not in (tmp_path / "review" / "review.html").read_text()


def test_board_reads_day_from_archive(archive):
    log = DayLog("main", SITES["main"], FRIDAY)

    add_archived_messages(archive, log)

    assert_expected_review(build_daily_review(log, log.list_case_times()))


def review_messages(messages, chosen_time=None):
    log = DayLog("main", SITES["main"], FRIDAY)
    for message in messages:
        log.add_message(message)
    return build_daily_review(log, log.list_case_times(), chosen_time)


def test_room_in_turnover_is_not_scored():
    review = review_messages([UPDATES[0], make_room_forecast("09:00", 300), make_room_forecast("12:10", 200)])

    assert (review["rooms"][0]["ended"], review["mean_error_minutes"]) == (None, None)


@pytest.mark.parametrize(("chosen_time", "expected_end"), [(time(9, 1), "10:52"), (time(11), None)])
def test_chosen_time_selects_forecast_of_that_minute(chosen_time, expected_end):
    [room] = review_messages([*UPDATES, *PUBLISHED_MESSAGES], chosen_time)["rooms"]

    assert (room["chosen_forecast"] and room["chosen_forecast"]["expected"]["clock"]) == expected_end


def test_day_without_cases_is_rejected(orcast, archive, review_options):
    assert "no case in" in orcast("review", archive, *review_options, "--day", "2027-03-04", fails=True).output


def test_records_without_published_messages_are_reported(orcast, archive, review_options):
    output = orcast("review", archive / "cases", archive / "events", *review_options, "--day", FRIDAY).output

    assert "do not have what orcast said" in output


@pytest.mark.services
def test_day_log_is_read_from_kafka(empty_deployment):
    other_site_message = PUBLISHED_MESSAGES[1].model_copy(update={"site": "east", "room": "OR 9"})
    with Producer(empty_deployment.connection) as producer:
        producer.send(*UPDATES, *PUBLISHED_MESSAGES, other_site_message)

    [log] = read_day_logs(KafkaLog(empty_deployment.connection), SITES, "stream", "main", [FRIDAY])

    assert_expected_review(build_daily_review(log, log.list_case_times()))


@pytest.fixture(scope="module")
def monday_client():
    """A client of a board whose clock is on the Monday after `FRIDAY`."""
    history = InMemoryDayHistory(SITES)
    history.add_messages([*UPDATES, *PUBLISHED_MESSAGES])
    with serve_board([parse_time("08:00", date(2027, 3, 8)).timestamp()], sites=SITES) as client:
        client.board.day_log_loader = history.get_day_logs
        yield client


def test_default_day_is_latest_day_with_cases(monday_client):
    assert_expected_review(monday_client.get("/api/day").json())


def test_future_day_is_rejected(monday_client):
    assert monday_client.get("/api/day", params={"day": "2027-03-09"}).status_code == 422


@pytest.mark.browser
def test_yesterday_page_displays_latest_day_with_cases(page, monday_client):
    page.goto(monday_client.url)

    page.get_by_role("link", name="Yesterday").click()

    expect(page.get_by_role("heading", level=1)).to_have_text("Looking back on Friday 5 March 2027")
    expect(page.get_by_role("heading", name=ROOM)).to_contain_text("3 cases, from 08:00 to 22:00")
    expect(page.locator(".events li").last).to_contain_text("Relieved at 15:00, by a bot")
    assert_accessible(page)


@pytest.mark.browser
def test_yesterday_page_loads_selected_day(page, monday_client):
    page.goto(monday_client.url + "yesterday.html")
    expect(page.get_by_label("Day", exact=True)).to_have_value(FRIDAY.isoformat())

    page.get_by_label("Day", exact=True).fill("2027-03-06")

    expect(page.locator("#sheet")).to_contain_text("There is no record of a case on this day.")


@pytest.mark.browser
def test_yesterday_page_shows_forecast_at_chosen_time(page, monday_client):
    page.goto(f"{monday_client.url}yesterday.html")
    expect(page.locator("tbody tr")).to_have_count(2)

    page.get_by_label("Forecasts at").fill("09:01")

    expect(page.locator("tbody tr")).to_have_text([re.compile("09:01.*10:52")])
