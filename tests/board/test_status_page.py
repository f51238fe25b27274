"""The Status page in a browser, on a running `orcast serve`."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.board.browser_helpers import assert_accessible
from tests.serve.builders import UTC_SETTINGS, make_frame
from tests.serve.harness import ServeProcess

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with closing(ServeProcess(tmp_path_factory.mktemp("serve"), settings=UTC_SETTINGS)) as service:
        yield service.start()


def test_resend_button_sends_rejected_message_again(page, service):
    service.post_records([make_frame(minutes_ago=-10_000)])
    page.goto(f"{service.client.base_url}status.html")

    page.get_by_role("row", name="far in the future").get_by_role("button", name="Send again").click()

    expect(page.get_by_role("status")).to_have_text("Sent 1 message again.")
    assert_accessible(page)


def test_refused_upload_shows_its_name_as_text(page, service):
    page.goto(f"{service.client.base_url}status.html")

    page.get_by_label("Add an export").set_input_files({"name": "<b>a.pdf", "mimeType": "text/plain", "buffer": b"x"})

    expect(page.get_by_role("row", name="<b>a.pdf")).to_contain_text("Refused: expected a name that ends in")
