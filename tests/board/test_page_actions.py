"""Actions in a browser: each applies to the intended room, reports its result, and can be undone."""

import re
import threading

import pytest
from fastapi import HTTPException
from playwright.sync_api import expect

from tests.board.browser_helpers import (
    BoardScenario,
    assert_accessible,
    list_sent_actions,
    make_waiting_update,
    open_board,
)
from tests.site_builders import parse_local_time

pytestmark = pytest.mark.browser


def get_button(page, panel, name):
    return page.locator(panel).get_by_role("button", name=name, exact=True)


def get_headlines(page):
    return page.locator("#alerts .headline")


def get_centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def get_row_keys(page, panel):
    return page.locator(f"{panel} [data-key]").evaluate_all("rows => rows.map(row => row.dataset.key)")


def get_failed_control(page, panel):
    return page.locator(f"{panel} .control:has(.error)")


@pytest.mark.parametrize(
    ("panel", "name", "undo_name", "expected_action"),
    [
        ("#alerts", "Seen: OR 1", "Undo seen: OR 1", ("acknowledge", "OR 1")),
        ("#alerts", "Relieve OR 1 at 15:00", "Undo relief of OR 1 at 15:00", ("relieved", "OR 1")),
    ],
)
def test_double_click_sends_one_action_without_reordering_rows(page, panel, name, undo_name, expected_action):
    with open_board(page, BoardScenario({"OR 1": "16:30", "OR 2": "16:20", "OR 3": "16:10"})) as scenario:
        get_button(page, panel, name).hover()
        row_keys = get_row_keys(page, panel)

        get_button(page, panel, name).dblclick()
        # Simulate a slow second click, which arrives after the page has handled the first.
        expect(get_button(page, panel, undo_name)).to_be_enabled()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

        expect(get_button(page, panel, undo_name)).to_be_enabled()
        assert get_row_keys(page, panel) == row_keys
        assert list_sent_actions(scenario) == [expected_action]


def test_action_can_be_undone_from_history(page):
    with open_board(page, BoardScenario({"OR 2": "16:20"})) as scenario:
        get_button(page, "#alerts", "Relieve OR 2 at 15:00").click()

        get_button(page, "#entries", "Undo: OR 2: relieved at 15:00").click()

        expect(page.locator("#entries")).to_contain_text("OR 2: relief at 15:00 undone")
        assert list_sent_actions(scenario) == [("relieved", "OR 2"), ("unrelieved", "OR 2")]


def test_button_that_moves_under_pointer_ignores_click(page):
    page.clock.install()
    with open_board(page, BoardScenario({"OR 1": "16:30", "OR 2": "16:20"})) as scenario:
        page.mouse.move(*get_centre(get_button(page, "#alerts", "Relieve OR 1 at 15:00")))
        page.clock.pause_at(page.evaluate("Date.now() / 1000 + 7"))
        get_button(page, "#alerts", "Seen: OR 2").focus()
        scenario.expected_ends["OR 2"] = parse_local_time("16:50")
        scenario.advance_to("13:31")
        while not get_headlines(page).first.inner_text().startswith("OR 2"):
            page.clock.run_for(16)

        point = get_centre(page.locator(".main-button").first)
        page.evaluate("point => document.elementFromPoint(...point).click()", point)

        expect(get_button(page, "#alerts", "Relieve OR 2 at 15:00")).to_be_disabled()
        expect(get_button(page, "#alerts", "Seen: OR 2")).to_be_focused()
        page.clock.resume()
        expect(get_button(page, "#alerts", "Relieve OR 2 at 15:00")).to_be_enabled()
        assert scenario.sent == []


def test_focus_follows_room_when_timeline_is_reordered(page):
    with open_board(page, BoardScenario({"OR 1": "16:30", "OR 2": "16:50"}), query="?sort=end") as scenario:
        expect(page.locator("button.name b")).to_have_text(["OR 2", "OR 1"])
        page.locator("button.name", has_text="OR 1").focus()

        scenario.expected_ends["OR 1"] = parse_local_time("17:30")
        scenario.advance_to("13:32")

        expect(page.locator("button.name b")).to_have_text(["OR 1", "OR 2"])
        expect(page.locator("button.name").first).to_be_focused()


@pytest.fixture
def overtime_scenario(page):
    """An open board at 15:06, with one room that will run past both shift ends."""
    with open_board(page, BoardScenario({"1": "18:30"})) as scenario:
        expect(get_headlines(page)).to_have_text(["Room 1 will need relief at 15:00"])
        scenario.advance_to("15:06")
        expect(get_headlines(page)).to_have_text(["Room 1 has needed relief since 15:00"])
        yield scenario


def test_acknowledgement_can_be_undone_after_shift_end(page, overtime_scenario):
    get_button(page, "#alerts", "Seen: Room 1").click()

    get_button(page, "#alerts", "Undo seen: Room 1").click()

    expect(get_button(page, "#alerts", "Seen: Room 1")).to_be_visible()


def test_relief_can_be_undone_after_shift_end(page, overtime_scenario):
    get_button(page, "#alerts", "Relieve Room 1 at 15:00").click()
    expect(get_headlines(page)).to_have_text(["Room 1 will need relief at 17:00"])
    expect(page.locator("#relieved")).to_have_text("✓ Relieved Room 1 15:00")
    assert_accessible(page)

    get_button(page, "#alerts", "Undo relief of Room 1 at 15:00").click()

    expect(get_button(page, "#alerts", "Relieve Room 1 at 15:00")).to_be_visible()
    overtime_scenario.advance_to("15:07")
    expect(get_headlines(page)).to_have_text(["Room 1 has needed relief since 15:00"])


def test_relief_at_later_shift_end_clears_earlier_alert(page, overtime_scenario):
    overtime_scenario.advance_to("17:06")

    get_button(page, "#alerts", "Relieve Room 1 at 17:00").click()

    expect(get_headlines(page)).to_have_text(["Room 1 has its relief for 17:00"])
    overtime_scenario.advance_to("17:15")
    expect(page.locator("#alerts")).to_have_text("Nothing needs you now.")
    assert overtime_scenario.client.get("/api/alerts").json() == []


@pytest.fixture
def closed_room_scenario(page):
    """An open board on which OR 1, with two waiting cases, has been closed from its dialog."""
    waiting_updates = [make_waiting_update("b", "OR 1", "14:00"), make_waiting_update("c", "OR 1", "15:00")]
    with open_board(page, BoardScenario({"OR 1": "14:00"}), "13:30", *waiting_updates) as scenario:
        page.locator("button.name").click()
        get_button(page, "#detail", "Mark room closed: OR 1").click()
        expect(page.locator("#detail-entries li")).to_have_text(["13:30OR 1: closed · local userUndo"])
        yield scenario


def test_closure_strands_waiting_cases(page, closed_room_scenario):
    expect(page.locator("#detail .cases li", has_text="needs another room")).to_have_count(2)

    page.keyboard.press("Escape")
    closed_room_scenario.advance_to("13:31")

    for panel in ("#alerts", "button.name"):
        expect(page.locator(panel)).to_contain_text("2 cases need another room")


def test_later_booking_is_stranded_until_room_reopens(page, closed_room_scenario):
    page.keyboard.press("Escape")

    closed_room_scenario.advance_to("13:40", make_waiting_update("d", "OR 1", "16:00", as_of="13:40"))
    expect(get_headlines(page)).to_have_text(["3 cases need another room"])
    expect(page.locator(".track .stranded")).to_have_count(3)

    get_button(page, "#alerts", "Reopen OR 1").click()
    expect(page.locator(".track .waiting")).to_have_count(3)


@pytest.fixture
def estimate_scenario(page):
    """An open board with a running case in each of two rooms, and a waiting case in OR 2."""
    scenario = BoardScenario({"OR 1": "14:00", "OR 2": "14:10"})
    with open_board(page, scenario, "13:30", make_waiting_update("b", "OR 2", "14:00")):
        yield scenario


def test_estimate_form_resets_when_another_room_is_opened(page, estimate_scenario):
    page.locator("button.name").first.click()
    page.get_by_label("more minutes").fill("45")
    page.keyboard.press("Escape")

    page.locator("button.name").last.click()

    expect(page.locator("#estimate h3")).to_have_text("Estimate for KNEE OR 2")
    expect(page.get_by_label("more minutes")).to_have_value("")


def test_estimate_form_is_disabled_for_waiting_case(page, estimate_scenario):
    page.locator("button.name").last.click()
    page.get_by_label("more minutes").fill("50")

    page.locator("#detail").get_by_role("button", name="To come").click()

    expect(page.locator("#estimate h3")).to_have_text("Estimate for HERNIA b")
    expect(page.get_by_label("more minutes")).to_have_value("")
    expect(page.get_by_label("more minutes")).to_be_disabled()


def test_estimate_for_selected_case_can_be_withdrawn(page, estimate_scenario):
    page.locator("button.name").last.click()
    for case_state in ("To come", "Running"):
        page.locator("#detail").get_by_role("button", name=case_state).click()
    page.get_by_label("more minutes").fill("20")
    page.keyboard.press("Enter")
    expect(page.locator("#estimate")).to_contain_text("The room says 13:50")
    assert_accessible(page)
    estimate_scenario.advance_to("13:31")

    get_button(page, "#estimate", "Withdraw the estimate for OR 2").click()

    expect(page.locator("#detail-entries li").first).to_contain_text("OR 2: estimate withdrawn")
    expect(page.locator(".room-estimate")).to_have_count(0)
    events = estimate_scenario.sent[1::2]
    assert [(event.case_id, event.value) for event in events] == [("in OR 2", 20), ("in OR 2", None)]


@pytest.fixture
def failure_trigger(page):
    """An open board on which publishing an action blocks until this event is set, and then fails."""
    trigger = threading.Event()

    def fail_send(action):
        trigger.wait(60)
        raise HTTPException(409, "the entry was rejected")

    with open_board(page, BoardScenario({"OR 1": "16:30", "OR 2": "16:20"}), send=fail_send):
        yield trigger


def test_failed_save_shows_error_only_beside_its_button(page, failure_trigger):
    page.locator("button.name").first.click()
    get_button(page, "#detail", "Relieve OR 1 at 15:00").click()
    expect(get_button(page, "#detail", "Relieve OR 1 at 15:00")).to_have_text("Saving…")

    failure_trigger.set()

    control = get_failed_control(page, "#detail")
    expect(control).to_have_text("RelieveNot saved. The entry was rejected.")
    expect(control).to_be_in_viewport(ratio=1)
    page.keyboard.press("Escape")
    page.locator("button.name").last.click()
    expect(page.locator("#detail-title")).to_contain_text("OR 2")
    expect(page.locator(".error")).to_have_count(0)


def test_failed_save_shows_banner_when_its_button_is_hidden(page, failure_trigger):
    page.locator("button.name").last.click()
    get_button(page, "#detail", "Mark room closed: OR 2").click()
    page.keyboard.press("Escape")

    failure_trigger.set()

    expect(page.locator("#unsaved")).to_contain_text("Mark room closed: OR 2. Not saved.")
    expect(page.locator("#entries")).to_have_text("Nothing has been entered.")
    get_button(page, "#unsaved", "Dismiss").click()
    expect(page.locator("#unsaved")).to_be_hidden()


def test_lost_response_is_unconfirmed_until_repeat_succeeds_and_makes_one_entry(page):
    def drop_response(route):
        route.fetch()
        route.abort()

    with open_board(page, BoardScenario({"OR 1": "16:30"})):
        page.locator("button.name").first.click()
        page.route(re.compile("/api/estimates"), drop_response)
        page.locator("#estimate input").fill("30")
        page.keyboard.press("Enter")
        expect(page.locator("#detail .error")).to_have_text("Not confirmed yet. The board is still trying.")

        page.unroute_all(behavior="wait")

        expect(page.locator("#detail .error")).to_have_count(0)
        expect(page.locator("#entries li")).to_have_count(1)


def test_link_with_room_opens_room_dialog(page):
    with open_board(page, BoardScenario({"OR 1": "16:30", "OR 2": "16:20"})):
        page.goto(page.url.partition("?")[0] + "?site=main&room=OR+2")

        expect(page.locator("#detail-title")).to_contain_text("OR 2")
