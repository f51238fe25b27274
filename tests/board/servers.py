"""Starts a board on a free port, in this process or as a command. The benchmarks use it too."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx

from orcast.board.board import Board
from orcast.board.server import BoardServer
from tests.site_builders import SITE, make_afternoon_updates, parse_local_time, run_site_engine


def add_engine_outputs(updates, until="13:30"):
    updates = sorted(updates, key=lambda update: update.as_of)
    outputs = run_site_engine(updates, parse_local_time(until))
    return [*updates, *outputs.rooms, *outputs.alerts]


@contextmanager
def serve_board(messages=None, authenticator=None, port=0, send=None, sites=None, **options):
    """Serve a board, and yield an HTTP client with the extra attributes `board`, `url` and `sent`.

    `sent` lists the published actions and events, unless `send` is given. `messages` defaults to two busy rooms at
    13:30.
    """
    sent = []
    board = Board(sites or {"main": SITE}, send or sent.append, **{"clock": "stream", **options})
    for message in add_engine_outputs(make_afternoon_updates(["OR 4", "OR 5"])) if messages is None else messages:
        board.apply_message(message)
    server = BoardServer("127.0.0.1", port, authenticator)
    thread = threading.Thread(target=server.run, args=(board, lambda: None))
    thread.start()
    try:
        with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
            client.board, client.sent, client.url = board, sent, server.url
            yield client
    finally:
        server.stop()
        thread.join()


@contextmanager
def run_server_command(*arguments, environment=None):
    """Run an `orcast` server command on a free port, and yield the URL that it prints."""
    command_line = [sys.executable, "-m", "orcast.cli", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield next(match[0] for output_line in process.stdout if (match := re.search(r"https?://\S+", output_line)))
        finally:
            process.terminate()
