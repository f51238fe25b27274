import json
import logging
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from orcast.board.access import audit

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """A page whose time zone differs from the site's. An uncaught script error fails the test."""
    page = browser.new_page(viewport={"width": 1600, "height": 900}, timezone_id="Asia/Tokyo")
    page.set_default_timeout(60_000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def read_audit_log(caplog):
    """A function that returns the audit records written so far."""
    caplog.set_level(logging.INFO, audit.log.name)
    return lambda: [json.loads(record.message) for record in caplog.records if record.name == audit.log.name]
