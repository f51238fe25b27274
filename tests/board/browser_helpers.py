"""Helpers for the browser tests: a board backed by a real site engine, the axe checker, and Node.js packages."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from playwright.sync_api import expect

from orcast.common.time import MINUTE
from orcast.engine.site import SiteEngine
from orcast.models.rooms.room_model import RoomModel
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.schemas.rooms import RoomAction
from tests.board.servers import serve_board
from tests.site_builders import SITE, make_quantiles, make_update, parse_local_time

NODE_SOURCES = Path(__file__).with_name("node")


@cache
def install_node_packages():
    """Copy `node/` to the user's cache, install its packages once, and return that directory."""
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(NODE_SOURCES.iterdir()))).hexdigest()[:12]
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orcast" / f"node-{version}"
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "installed").exists():
            shutil.copytree(NODE_SOURCES, directory, dirs_exist_ok=True)
            subprocess.run(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=directory, check=True)
            (directory / "installed").touch()
    return directory


def assert_accessible(page):
    """Assert that axe finds no violation of WCAG 2.2 AA or of its best practices in the page's current state."""
    if not page.evaluate("'axe' in window"):
        page.evaluate((install_node_packages() / "node_modules" / "axe-core" / "axe.min.js").read_text())
    options = {"resultTypes": ["violations"], "preload": False, "rules": {"target-size": {"enabled": True}}}
    violations = page.evaluate("options => axe.run(options).then(results => results.violations)", options)
    assert [
        (violation["id"], node["html"], node["failureSummary"])
        for violation in violations
        for node in violation["nodes"]
    ] == []


class BoardScenario:
    """Rooms that each started a case at noon, with a site engine that processes actions as a worker does.

    `expected_ends` maps each room to its case's expected end. The case in room R has the id "in R".
    """

    def __init__(self, expected_ends, site_parameters=None):
        self.expected_ends = {
            room: parse_local_time(end) if isinstance(end, str) else end for room, end in expected_ends.items()
        }
        self.case_fields = {room: {"procedure": f"KNEE {room}"} for room in expected_ends}
        self.client = None
        self.sent = []
        self._engine = SiteEngine("main", SITE, site_parameters or RoomModel(), advisor_factory=ReassignmentAdvisor)
        self._lock = threading.Lock()

    def build_messages(self, clock, *extra_updates):
        """Advance the engine to the local time `clock`, and return that minute's updates, rooms and alerts."""
        now = parse_local_time(clock)
        updates = list(extra_updates)
        for room, end in self.expected_ends.items():
            forecast = {"started_at": parse_local_time("12:00"), "quantiles": make_quantiles((end - now) / MINUTE)}
            updates.append(make_update(f"in {room}", "running", now, room, **forecast, **self.case_fields[room]))
        with self._lock:
            self._engine.skip_to(now - 1)
            return updates + self._run_engine(updates, now)

    def advance_to(self, clock, *extra_updates):
        for message in self.build_messages(clock, *extra_updates):
            self.client.board.enqueue_message(message)

    def handle_action(self, message):
        self.sent.append(message)
        if isinstance(message, RoomAction):
            with self._lock:
                for output in self._run_engine([message], message.as_of.timestamp()):
                    self.client.board.enqueue_message(output)

    def _run_engine(self, messages, until):
        for message in messages:
            self._engine.accept_message(message)
        outputs = self._engine.advance_to(until)
        return [*outputs.rooms, *outputs.alerts]


@contextmanager
def open_board(page, scenario, clock="13:30", *extra_updates, query="", **options):
    """Serve `scenario` at the local time `clock`, and open it in `page`."""
    with serve_board(
        scenario.build_messages(clock, *extra_updates), **{"send": scenario.handle_action, **options}
    ) as scenario.client:
        page.goto(scenario.client.url + query)
        expect(page.locator("#clock time")).to_have_text(clock)
        yield scenario


def list_sent_actions(scenario):
    return [(message.action, message.room) for message in scenario.sent if isinstance(message, RoomAction)]


def make_waiting_update(case_id, room, scheduled_start, minutes=60, as_of="13:30", **fields):
    booking_fields = {
        "scheduled_start": parse_local_time(scheduled_start),
        "booked_at": parse_local_time(as_of),
        "quantiles": make_quantiles(minutes),
    }
    return make_update(
        case_id, "waiting", parse_local_time(as_of), room, procedure=f"HERNIA {case_id}", **booking_fields, **fields
    )
