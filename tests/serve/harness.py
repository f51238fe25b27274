"""Runs `orcast serve` as a process with fault-injection hooks, for the tests, `make chaos` and the benchmarks."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import closing

import httpx

from orcast.schemas.records import serialize_record
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.log import SqliteLog
from tests.streams.harness import ORCAST_COMMAND, SETTINGS, ForkedProcess, wait_until


class ServeProcess:
    """`orcast serve` on `directory`/data. It obeys the control files of `fault_injection` in `directory`.

    With `is_instrumented=False` it is the plain command, in a new interpreter.
    """

    def __init__(self, directory, *options, settings=SETTINGS, environment=None, is_instrumented=True):
        self.directory = directory
        self.data = directory / "data"
        self.settings_path = directory / "settings.toml"
        self.settings_path.write_text(settings)
        self._options = options
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("ORCAST_")}
        self._environment |= environment or {}
        self._is_instrumented = is_instrumented
        self._start_count = 0
        self.process = None
        self.client = httpx.Client(trust_env=False, timeout=30)

    def launch(self):
        """Start the process without waiting for it."""
        self._start_count += 1
        self._log_path = self.directory / f"serve-{self._start_count}.log"
        self._log_path.write_text("")
        arguments = ["serve", "--config", self.settings_path, "--data", self.data, "--port", 0, *self._options]
        if self._is_instrumented:
            self.process = ForkedProcess(
                list(map(str, [self.directory, *arguments])), self._environment, self._log_path
            )
            return
        with self._log_path.open("a") as log:
            command = [*ORCAST_COMMAND, *map(str, arguments)]
            self.process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)

    def listen(self):
        """Start the process, and wait until it answers requests."""
        self.launch()

        def find_url():
            assert self.process.poll() is None, f"serve has exited:\n{self.log}"
            return re.search(r"is at (\S+)\n", self.log)

        self.client.base_url = wait_until(find_url, "serve to listen")[1]

    def start(self):
        self.listen()
        wait_until(lambda: self.client.get("ready").status_code == 200, "serve to be ready")
        return self

    @property
    def log(self):
        return self._log_path.read_text()

    def find_events(self, prefix):
        events = (json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{"))
        return [event for event in events if event["event"].startswith(prefix)]

    def get_json(self, path, **parameters):
        return self.client.get(f"api/{path}", params=parameters).raise_for_status().json()

    def post_records(self, records):
        body = "".join(serialize_record(record) + "\n" for record in records)
        return self.client.post("api/records", content=body, headers={"content-type": "application/x-ndjson"})

    def send_hl7(self, message):
        """Send `message` over MLLP, and return its acknowledgement."""
        [event] = wait_until(lambda: self.find_events("Listening for HL7"), "the HL7 listener")
        with socket.create_connection(("127.0.0.1", event["port"]), timeout=30) as connection:
            connection.sendall(b"\x0b" + message.encode() + b"\x1c\r")
            return connection.recv(65_536).decode()

    def read_messages(self, topic):
        with closing(Database(self.data / "log.sqlite")) as database:
            return SqliteLog(database).read_recent_messages(topic)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def close(self):
        self.kill()
        self.client.close()
