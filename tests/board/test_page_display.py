"""The Today page's layout, labels and warnings on desktop, phone and wall displays."""

import re
import time

import pytest
from playwright.sync_api import expect

from orcast.board.accuracy import CaseScore
from orcast.board.board import PlaybackState
from orcast.common.time import DAY, to_utc_datetime
from orcast.presentation.text import TextFormatter
from orcast.schemas.control import CatchingUp, LiveModel, Workers
from orcast.schemas.rooms import Alert
from tests.board.browser_helpers import BoardScenario, assert_accessible, make_waiting_update, open_board
from tests.site_builders import SITE, parse_local_time

pytestmark = pytest.mark.browser

# Returns the text of each name, note, time and probability that overflows its container.
TRUNCATED_TEXT_SCRIPT = """[
    ...document.querySelectorAll("button.name > b, .notes > *, li .ends > *, li .overrun > *, .headline"),
].filter(element => {
    const range = document.createRange();
    range.selectNodeContents(element);
    const [inner, outer] = [range, element.parentElement].map(node => node.getBoundingClientRect());
    return inner.width && (inner.left < outer.left - 1 || inner.right > outer.right + 1);
}).map(element => element.textContent)"""
OVERLAPPING_LABEL_COUNT_SCRIPT = """[...document.querySelectorAll(".axis .row")].flatMap(row => {
    const boxes = [...row.querySelectorAll(".hour")].map(hour => hour.getBoundingClientRect()).filter(box => box.width);
    return boxes.slice(1).filter((box, index) => box.left < boxes[index].right + 2);
}).length"""
OVERFLOWING_PANELS_SCRIPT = """[...document.querySelectorAll("html, section")]
    .filter(element => element.scrollWidth > element.clientWidth).map(element => element.id)"""


def assert_no_overflow(page):
    assert page.evaluate(TRUNCATED_TEXT_SCRIPT) == []
    assert page.evaluate(OVERLAPPING_LABEL_COUNT_SCRIPT) == 0
    assert page.evaluate(OVERFLOWING_PANELS_SCRIPT) == []


def is_greyscale(page, selector):
    return page.locator(selector).evaluate("element => getComputedStyle(element).filter") == "grayscale(1)"


@pytest.fixture
def annotated_page(page):
    """A page with a long room name, an overnight case, a vitals outage, an estimate and a fallback forecast."""
    overnight_end = parse_local_time("01:10", "2027-03-03")
    scenario = BoardScenario({"Main OR 12": "16:30", "Cardiothoracic hybrid theatre 2": overnight_end, "7": "14:00"})
    scenario.case_fields["Main OR 12"]["last_vitals_at"] = parse_local_time("13:00")
    scenario.case_fields["7"] |= {"unfamiliar": True, "fallback": True}
    with open_board(page, scenario):
        scenario.client.post("/api/estimates", json={"case_id": "in Main OR 12", "minutes": 25})
        expect(page.locator(".name .room-estimate")).to_be_visible()
        yield page


def test_rows_display_every_annotation(annotated_page):
    rows = annotated_page.locator("li.row")
    alerts = annotated_page.locator("#alerts li")

    expect(rows.locator(".name")).to_have_text(
        [
            "Cardiothoracic hybrid theatre 2Running",
            "Main OR 12⚠ No vitals◆ Says 13:55",
            re.compile("Room 7Fallback.*Unfamiliar"),
        ]
    )
    expect(rows.first.locator(".ends")).to_have_text(re.compile(r"Wed 01:\d\d 2\d:\d\d–Wed 0\d:\d\d"))  # noqa: RUF001
    expect(alerts).to_have_count(2)
    expect(alerts.first).to_contain_text(re.compile("will need relief.*Check the monitor"))


def test_layout_does_not_overflow_at_any_width(annotated_page):
    for width in (1920, 1440, 1280, 1024, 768, 390, 320):
        annotated_page.set_viewport_size({"width": width, "height": 800})
        assert_no_overflow(annotated_page)
    assert_accessible(annotated_page)


def test_dialog_of_unreliable_room_shows_warning_on_phone(annotated_page):
    annotated_page.set_viewport_size({"width": 320, "height": 800})

    annotated_page.locator("li.row").nth(1).locator(".name").click()

    expect(annotated_page.locator("#detail-head")).to_contain_text("No vitals")
    assert is_greyscale(annotated_page, "#detail-body")
    assert annotated_page.locator("#detail").evaluate("dialog => dialog.scrollWidth <= dialog.clientWidth")


def make_wall_scenario(room_count):
    return BoardScenario({f"Main OR {index + 1}": "15:50" for index in range(room_count)})


@pytest.mark.parametrize("room_count", [12, 96])
def test_wall_displays_every_room_with_its_shift_end(page, room_count):
    page.set_viewport_size({"width": 1920, "height": 1080})
    with open_board(page, make_wall_scenario(room_count), "14:59", query="?wall=1") as scenario:
        expect(page.locator("li .overrun").last).to_have_text("▲ >99% past 15:00")

        scenario.client.post("/api/estimates", json={"case_id": "in Main OR 12", "minutes": 25})
        scenario.advance_to("15:10")

        expect(page.locator("li .overrun")).to_have_text(["▲ Over since 15:00"] * room_count)
        expect(page.locator("li .overrun small").last).to_be_in_viewport(ratio=0.99)
        expect(page.locator("li.row", has_text="Says").locator(".room-estimate")).to_be_visible()
        assert page.locator("#columns").evaluate("columns => columns.scrollHeight <= columns.clientHeight")
        assert_no_overflow(page)
        expect(page.locator(".control")).to_have_count(0)
        if room_count == 12:  # axe is too slow for the larger page
            assert_accessible(page)


def test_only_unlikely_rows_are_collapsed(page):
    expected_ends = {f"OR {number}": "16:00" if number < 27 else "15:00" for number in range(32)}
    with open_board(page, BoardScenario(expected_ends)):
        expect(page.locator("#alerts .headline")).to_have_count(27)

        page.get_by_role("button", name="5 more").click()

        expect(page.locator("#alerts .headline")).to_have_count(32)


def test_finishing_cases_share_one_line(page):
    with open_board(page, BoardScenario({"OR 1": "13:40", "OR 2": "13:35", "OR 3": "15:02"})):
        expect(page.locator("#finishing")).to_have_text("Finishing soon OR 2 13:35 OR 1 13:40")
        expect(page.locator("#alerts")).to_contain_text("OR 3 may need relief at 15:00")


def test_wall_counts_alerts_that_do_not_fit(page):
    page.set_viewport_size({"width": 1920, "height": 1080})
    with open_board(page, make_wall_scenario(60), "14:59", query="?wall=1"):
        note = page.locator("#alert-overflow")
        expect(note).to_be_in_viewport()

        assert int(note.inner_text().split()[0]) + page.locator("#alerts li:visible").count() == 60
        expect(page.locator("#alerts li:visible").last).to_be_in_viewport(ratio=0.9)


def test_room_is_about_to_finish_only_near_its_end(page):
    with open_board(page, BoardScenario({"OR 3": "15:02"})) as scenario:
        expect(page.locator("#alerts .badge")).to_have_text("Ends near 15:00")

        scenario.advance_to("14:45")

        expect(page.locator("#alerts .badge")).to_have_text("About to finish")


@pytest.mark.parametrize(("probability", "count_text"), [(0.61, "0 to act on, 1 possible"), (0.7, "1 to act on")])
def test_relief_is_called_likely_from_70_percent(page, probability, count_text):
    with open_board(page, BoardScenario({"OR 1": "16:00"})) as scenario:
        [room] = scenario.client.board.channels["main"].state.list_rooms()
        overrun = room.overruns[0].model_copy(update={"probability": probability})

        scenario.client.board.enqueue_message(room.model_copy(update={"overruns": [overrun]}))

        expect(page.locator("#alerts")).to_contain_text(f"{probability:.0%}")
        expect(page.locator("#alert-count")).to_have_text(f"{count_text}, 1 not seen")


def test_day_end_before_last_case_end_is_explained(page):
    scenario = BoardScenario({"OR 1": "14:00"})
    with open_board(page, scenario, "13:30", make_waiting_update("b", "OR 1", "14:00", minutes=240)):
        [room] = scenario.client.board.channels["main"].state.list_rooms()
        earlier_quantiles = [minutes - 25 for minutes in room.remaining_quantiles]

        scenario.client.board.enqueue_message(room.model_copy(update={"remaining_quantiles": earlier_quantiles}))
        page.locator("button.name").click()

        expect(page.locator("#detail")).to_contain_text(
            re.compile(r"goes ahead here, that should end at 18:.*moved or cancelled")
        )


def test_sort_order_survives_reload(page):
    with open_board(page, BoardScenario({"OR 1": "14:00", "OR 2": "16:00"})):
        page.get_by_label("Sort").select_option("latest first")

        page.reload()

        expect(page.locator("button.name b")).to_have_text(["OR 2", "OR 1"])
        expect(page.get_by_label("Sort")).to_have_value("end")


def test_unknown_site_page_links_to_known_sites(page):
    with open_board(page, BoardScenario({"OR 1": "14:00", "OR 2": "16:00"})) as scenario:
        page.goto(f"{scenario.client.url}?site=mian")

        expect(page.get_by_role("heading", name="no site called “mian”")).to_be_visible()
        assert_accessible(page)
        page.get_by_role("link", name="main").click()
        expect(page.locator("li.row")).to_have_count(2)


def make_stale_feed_alert():
    now, last_record_time = parse_local_time("13:30"), parse_local_time("10:00")
    return Alert(
        id="feed",
        type="stale_feed",
        state="raised",
        site="main",
        as_of=to_utc_datetime(now),
        cause="no_records",
        since=to_utc_datetime(last_record_time),
        message=TextFormatter(SITE, now).format_feed_stopped("no_records", last_record_time).message,
    )


def test_stale_feed_greys_board_until_cleared(page):
    alert = make_stale_feed_alert()
    cleared_alert = alert.model_copy(update={"state": "cleared", "as_of": to_utc_datetime(parse_local_time("13:31"))})
    with open_board(page, BoardScenario({"OR 1": "16:00"})) as scenario:
        scenario.client.board.enqueue_message(alert)
        expect(page.locator("#stale")).to_contain_text("No records since 10:00.")
        expect(page.locator("#alerts .headline").first).to_have_text("No records since 10:00")
        assert is_greyscale(page, "main")

        scenario.client.board.enqueue_message(cleared_alert)
        expect(page.locator("#stale")).to_be_hidden()
        assert not is_greyscale(page, "main")


def test_stale_feed_alert_can_be_acknowledged(page):
    with open_board(page, BoardScenario({"OR 1": "16:00"})) as scenario:
        scenario.client.board.enqueue_message(make_stale_feed_alert())

        page.get_by_role("button", name="Seen: the feed").click()

        expect(page.locator("#entries")).to_contain_text("Alert seen")


def test_wide_intervals_are_not_reported_as_drift(page):
    with open_board(page, BoardScenario({"OR 1": "16:00"})) as scenario:
        scores = {str(index): CaseScore(60, 600, 60, 30) for index in range(50)}

        scenario.client.board.channels["main"].state.scores |= scores
        scenario.advance_to("13:31")

        expect(page.locator("#accuracy")).to_contain_text("wider than they need be")
        expect(page.locator("#accuracy .danger")).to_have_count(0)


def test_worker_status_is_displayed(page):
    model = LiveModel(id="ab12cd34", trained_at=to_utc_datetime(time.time() - 12.5 * DAY))
    progress = CatchingUp(read=620, unread=380, seconds_left=20)
    with open_board(page, BoardScenario({"OR 1": "16:00"})) as scenario:
        scenario.client.board.workers = Workers(models=[model], catching_up=progress)

        expect(page.locator("#accuracy")).to_contain_text("ab12cd34, trained 12 days ago")
        expect(page.locator("#notice")).to_contain_text("Catching up: 62% read, about 20 s left.")


def test_ended_demo_replaces_controls_with_notice(page):
    with open_board(page, BoardScenario({"OR 1": "16:00"}), playback=PlaybackState()) as scenario:
        scenario.client.board.playback = PlaybackState(ended=True)

        expect(page.locator("#notice")).to_contain_text("The demo's day is over.")
        expect(page.get_by_role("button", name="Pause")).to_have_count(0)
        assert not is_greyscale(page, "#detail-body")


def test_disconnection_is_shown_in_room_dialog(page):
    with open_board(page, BoardScenario({"OR 1": "16:00"})):
        page.locator("button.name").click()
        assert not is_greyscale(page, "#detail-body")

    expect(page.locator("#detail-stale")).to_contain_text("cannot be reached")
    assert is_greyscale(page, "#detail-body")
    page.keyboard.press("Escape")
    assert_accessible(page)
