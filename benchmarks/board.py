"""Measures the delay from Kafka to the screen for one minute's forecasts, with and without stalled viewers.

    python -m benchmarks.board [--rooms 200] [--viewers 50] [--minutes 20]

It needs `make services` and Chromium. One viewer is a browser; the others read the same stream from sockets.
"""

import argparse
import shutil
import socket
import statistics
import threading
import time
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

from benchmarks.load import create_deployment
from benchmarks.timing import save_results
from orcast.common.time import HOUR, MINUTE
from orcast.engine.site import SiteEngine
from orcast.models.rooms.room_model import RoomModel
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.streams.client import Producer
from tests.board.servers import run_server_command
from tests.site_builders import SITE, make_running_updates, make_waiting_update, parse_local_time

STALLED_VIEWER_COUNT = 5
# Resolves after the frame in which the last room's new end was painted.
WAIT_FOR_PAINT_SCRIPT = """end => { window.painted = new Promise(resolve => {
    const poll = () => document.querySelector("li.row:last-child .ends b")?.textContent === end
        ? setTimeout(() => resolve(Date.now() / 1000)) : requestAnimationFrame(poll);
    poll();
}) }"""


def generate_minute_messages(room_count, minute_count):
    """Yield each minute's messages, in which every room's forecast changes, with the last room's expected end."""
    engine = SiteEngine("main", SITE, RoomModel(), advisor_factory=ReassignmentAdvisor)
    for minute in range(minute_count):
        now, updates = parse_local_time("13:00") + minute * MINUTE, []
        for index in range(room_count):
            booking_fields = {"room": f"OR {index + 1}", "procedure": "LAPAROSCOPIC CHOLECYSTECTOMY"}
            updates += make_running_updates(
                f"a{index}", now - HOUR, now, now + HOUR + (index + 2 * minute) * MINUTE / 2, **booking_fields
            )[-1:]
            updates += [
                make_waiting_update(f"{prefix}{index}", parse_local_time("13:00"), 60, now, **booking_fields)
                for prefix in "bc"
                if not minute
            ]
        for update in updates:
            engine.accept_message(update)
        outputs = engine.advance_to(now)
        last_room = next(room for room in outputs.rooms if room.room == f"OR {room_count}")
        yield (
            [*updates, *outputs.rooms, *outputs.alerts],
            f"{SITE.to_local_datetime(last_room.expected_end.timestamp()):%H:%M}",
        )


def connect_viewer(url, *, is_reading):
    def drain_socket():
        with suppress(OSError):
            while connection.recv(1 << 20):
                pass

    connection = socket.socket()
    if not is_reading:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", urlsplit(url).port))
    connection.sendall(b"GET /api/page HTTP/1.1\r\nHost: localhost\r\n\r\n")
    if is_reading:
        threading.Thread(target=drain_socket, daemon=True).start()
    return connection


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rooms", 200), ("viewers", 50), ("minutes", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    minute_messages = iter(list(generate_minute_messages(options.rooms, 1 + 2 * options.minutes)))
    with ExitStack() as stack:
        deployment = stack.enter_context(create_deployment())
        producer = stack.enter_context(Producer(deployment.connection))
        producer.send(*next(minute_messages)[0])
        board_arguments = ("board", "--config", deployment.settings_path, "--clock", "stream")
        url = stack.enter_context(run_server_command(*board_arguments, environment=deployment.environment))
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        page.goto(url)
        page.wait_for_selector("li.row")

        def measure_delay():
            messages, end = next(minute_messages)
            producer_records = [producer.topics.build_record(message) for message in messages]
            time.sleep(0.5)
            page.evaluate(WAIT_FOR_PAINT_SCRIPT, end)
            send_time = time.time()
            producer.send_encoded(producer_records)
            return page.evaluate("window.painted") - send_time

        measurements = {"rooms": options.rooms, "viewers": options.viewers}
        for name, viewer_count, is_reading in (
            ("all_reading", options.viewers - 1, True),
            ("with_stalled", STALLED_VIEWER_COUNT, False),
        ):
            for _ in range(viewer_count):
                stack.enter_context(connect_viewer(url, is_reading=is_reading))
            delays = [measure_delay() for _ in range(options.minutes)]
            measurements[name] = {
                "median_seconds": round(statistics.median(delays), 2),
                "slowest": round(max(delays), 2),
            }
    save_results({"on_screen": measurements})


if __name__ == "__main__":
    main()
