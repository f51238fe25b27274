"""The Today page in a real browser: escaping, privacy, keyboard use, connection state and authentication."""

import pytest
from playwright.sync_api import expect

from orcast.board.access.authentication import Authenticator
from orcast.common.time import to_utc_datetime
from orcast.schemas.forecasts import EntryEffect
from tests.board.servers import add_engine_outputs, serve_board
from tests.site_builders import make_afternoon_updates, make_running_updates, parse_local_time

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)>"


def test_markup_is_rendered_as_text_with_no_external_request(page):
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    with serve_board(add_engine_outputs(make_afternoon_updates([f"<b>{MARKUP}"], procedure=MARKUP))) as client:
        page.goto(client.url)
        expect(page.locator("#clock time")).to_have_text("13:30")

        page.locator("#add-on").get_by_label("Minutes").fill("90")
        page.get_by_role("button", name="Find a room").click()
        page.locator("button.name").click()

        for panel in ("#timeline .name b", "#timeline .track", "#alerts", "#placements", "#detail .cases"):
            expect(page.locator(panel).last).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0
        assert request_urls
        assert all(url.startswith(client.url) for url in request_urls)


def test_wall_page_contains_no_procedure_name_or_case_history(page):
    with serve_board() as client:
        page.goto(f"{client.url}?wall=1")

        page.locator("button.name").first.click()

        expect(page.locator("#detail .cases")).to_be_visible()
        expect(page.locator("#detail-case")).to_be_empty()
        assert "LAP CHOLE" not in page.content()


@pytest.mark.parametrize("is_wall", [True, False])
def test_page_stream_omits_procedure_names_only_for_wall(is_wall):
    with serve_board() as client, client.stream("GET", "/api/page", params={"wall": is_wall}) as stream:
        data = next(line for line in stream.iter_lines() if line.startswith("data"))

    assert ("LAP CHOLE" in data) != is_wall


@pytest.fixture
def converted_case_client(page):
    """A board on which OR 5's case was converted at 13:20. That room's dialog has been opened by keyboard.

    The client's `later_update` is the case's update for 14:01.
    """
    start, until = parse_local_time("12:00"), parse_local_time("14:05")
    original, revised = (
        make_running_updates("a1", start, until, parse_local_time(end), room="OR 5") for end in ("14:00", "14:45")
    )
    effects = [EntryEffect(name="converted_to_open", minutes=42), EntryEffect(name="fentanyl", minutes=0.4)]
    revised[80] = revised[80].model_copy(
        update={"entries": ["converted_to_open", "fentanyl"], "entry_effects": effects, "ignored": ["new_pump"]}
    )
    with serve_board(add_engine_outputs([*make_afternoon_updates(), *original[:80], *revised[80:91]])) as client:
        client.later_update = revised[121]
        page.goto(client.url)
        page.locator("button.name").first.focus()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        yield client


def test_case_history_lists_event_that_changed_forecast(page, converted_case_client):
    expect(page.locator("#detail-case tr")).to_have_text("13:20converted to open charted42 min laterto 14:45")
    expect(page.locator("#accuracy")).to_contain_text("new_pump")


def test_estimate_expires_without_moving_focus(page, converted_case_client):
    page.get_by_label("more minutes").fill("20")
    page.keyboard.press("Enter")
    expect(page.locator("#detail")).to_contain_text("the room says 13:50")
    page.keyboard.press("Escape")
    expect(page.locator(".name .room-estimate")).to_have_text("◆ Says 13:50")

    converted_case_client.board.enqueue_message(converted_case_client.later_update)

    expect(page.locator("#clock time")).to_have_text("14:01")
    expect(page.locator(".name .room-estimate")).to_have_count(0)
    expect(page.locator("button.name").last).to_be_focused()


def test_stale_data_shows_banner(page):
    with serve_board(clock="wall") as client:
        page.goto(client.url)

        expect(page.locator("#stale")).to_contain_text(
            "Forecasts have stopped or fallen behind. Nothing here is newer than 13:30"
        )


def test_disconnection_shows_banner_until_reconnected(page):
    with serve_board() as client:
        page.goto(client.url)
        expect(page.locator("#clock time")).to_have_text("13:30")

    expect(page.locator("#stale")).to_contain_text("cannot be reached")
    with serve_board(port=client.base_url.port):
        expect(page.locator("#stale")).to_be_hidden()


def test_cross_origin_page_cannot_access_api(page):
    script = """url => Promise.allSettled([
        fetch(url + "api/rooms"),
        fetch(url + "api/actions", {method: "POST", mode: "no-cors", body: '{"action":"closed","room":"OR 4"}'}),
    ]).then(results => results[0].status)"""
    with serve_board() as client, serve_board([]) as other_origin:
        page.route(f"{other_origin.url}plain", lambda route: route.fulfill(body="<p>", content_type="text/html"))
        page.goto(f"{other_origin.url}plain")

        read_status = page.evaluate(script, client.url)

        assert read_status == "rejected"
        assert client.sent == []


def test_browser_authenticates_with_token_as_password(browser):
    with serve_board(authenticator=Authenticator(read_token="r" * 16, write_token="w" * 16)) as client:
        page = browser.new_page(http_credentials={"username": "desk", "password": "w" * 16})
        page.goto(client.url)

        page.get_by_role("button", name="Relieve OR 4 at 15:00").first.click()

        expect(page.locator("#relieved")).to_contain_text("✓ Relieved")
        assert client.sent[0].shift_end == to_utc_datetime(parse_local_time("15:00"))
        page.close()
