"""A simulated day on the wall clock, with real workers and a real board whose clock the test sets.

By the first minute after catching up from each fault, the board and an alert subscriber must match a replay of the same
records and room actions.
"""

import re
import shutil
import signal
import time
from contextlib import closing
from datetime import datetime, timedelta
from datetime import time as time_of_day

import httpx

from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.config.settings_file import load_sites
from orcast.models.model import Model
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.simulator import hospital
from orcast.streams.client import Subscription
from tests.notify.receivers import WebhookServer
from tests.streams.fault_injection import write_atomically
from tests.streams.harness import SETTINGS, ForkedProcess, wait_until
from tests.streams.in_memory import ReplayOracle, find_site_differences, find_subscriber_open_alerts
from tests.streams.service_faults import SERVICE_FAULTS, add_contradictory_records
from tests.streams.stream_clock_faults import STREAM_CLOCK_FAULTS, StreamClockScenario

FIRST_HOUR = 11
LAST_HOUR = 23
# By this second of a minute, every partition's tick slot has started.
ALL_SLOTS_STARTED_SECONDS = 2
# Real time allowed for a tick to reach the board and the subscriber. It must end before the next tick.
PROPAGATION_TIMEOUT_SECONDS = 30


def simulate_recent_day(seed):
    """Return the records, settings and start time of a simulated day that ended within the last hour.

    Kafka stamps messages with the real time, which must be close to the records' times and not before them.
    """
    site = hospital.SITES["main"]
    real_hour = time.time() // HOUR * HOUR
    time_offset = timedelta(seconds=real_hour - site.to_timestamp(hospital.FIRST_DAY, time_of_day(LAST_HOUR)))
    records = []
    for record in hospital.simulate(24, seed, rooms=6):
        shifted_fields = {name: value + time_offset for name, value in record if isinstance(value, datetime)}
        records.append(record.model_copy(update=shifted_fields))
    hours_west = (to_utc_datetime(real_hour).hour - LAST_HOUR + 12) % 24 - 12
    settings = SETTINGS.replace("America/Chicago", f"Etc/GMT{hours_west:+d}")
    return records, settings, real_hour - (LAST_HOUR - FIRST_HOUR) * HOUR


def choose_room_action(rng, rooms):
    """Return the body of a request that relieves or closes one of `rooms`, or undoes that, or sometimes None."""
    rooms = [room for room in rooms if room["overruns"]]
    if not rooms or rng.random() < 0.4:
        return None
    room = rng.choice(rooms)
    if room["closed"] or rng.random() < 0.1:
        return {"room": room["room"], "action": "reopened" if room["closed"] else "closed"}
    overrun = rng.choice(room["overruns"][:2])
    action = "unrelieved" if overrun["relieved"] else "relieved"
    return {"room": room["room"], "action": action, "shift_end": overrun["shift_end"]}


class BoardProcess:
    def __init__(self, deployment, log_path):
        log_path.touch()
        command = [deployment.directory, "board", "--config", deployment.settings_path, "--port", 0]
        self.process = ForkedProcess(list(map(str, command)), deployment.environment, log_path)

        def find_address():
            assert self.process.poll() is None, f"the board has exited:\n{log_path.read_text()}"
            return re.search(r"is at (\S+)", log_path.read_text())

        self._client = httpx.Client(base_url=wait_until(find_address, "the board")[1], trust_env=False, timeout=30)

    def get_json(self, path):
        return self._client.get(f"api/{path}").raise_for_status().json()

    def post_entry(self, body, idempotency_key=None):
        headers = {"idempotency-key": idempotency_key} if idempotency_key else {}
        return self._client.post("api/actions", json=body, headers=headers)

    def kill(self):
        self._client.close()
        self.process.kill()
        self.process.wait()


class WallClockScenario(StreamClockScenario):
    """Each batch advances the clock by some minutes and then sends those minutes' records, so they arrive late."""

    def __init__(self, deployment, servers, seed, faults, outage_seconds=60):
        super().__init__(deployment, servers, seed, faults, outage_seconds)
        records, settings, start = simulate_recent_day(seed)
        self.records = add_contradictory_records(records, start)
        deployment.settings_path.write_text(settings)
        self.model_link = deployment.directory / "live-model"
        self.model_link.symlink_to(deployment.model_directory)
        self.delayed_records = []
        self.delayed_fraction = 0.0
        self._last_minute = start + (LAST_HOUR - FIRST_HOUR) * HOUR
        self._oracle = ReplayOracle(
            self.records,
            Model.load(deployment.model_directory),
            load_sites(deployment.settings_path),
            self._last_minute,
        )
        self._actions = []
        self._alerts = []  # as read by the subscriber
        self._board_start_count = 0
        self.board = None
        self._set_clock(start)

    def run(self):
        """Inject each fault, stopping at the first difference. A missing output is reported as a mismatch."""
        self._subscriber = Subscription("alerts", from_start=True, connection=self.deployment.connection)
        self.webhooks = WebhookServer()
        with self._producer, closing(self._subscriber), closing(self.webhooks):
            try:
                self.restart_board()
                self.scale_workers(1)
                self.send_batch()
                differences = self._catch_up_and_compare()
                for fault in self.faults:
                    if differences:
                        break
                    self._submit_room_action()
                    self.injected_faults.append(fault)
                    WALL_CLOCK_FAULTS[fault](self)
                    differences = self._catch_up_and_compare()
            finally:
                if self.board:
                    self.board.kill()
        return [], [
            (self.injected_faults[-1:], to_utc_datetime(self.watermark), difference) for difference in differences
        ]

    def start_worker(self):
        self.workers.append(self.deployment.start_instrumented_worker("wall", self.model_link))

    def restart_board(self):
        if self.board:
            self.board.kill()
        self._board_start_count += 1
        self.board = BoardProcess(self.deployment, self.deployment.directory / f"board-{self._board_start_count}.log")

    def send_batch(self, count=None, send_encoded=None, minutes=None):
        self.advance_clock(minutes or self.random.choice([1, 1, 2, 5, 15]))
        self.send_records_until(self.watermark, send_encoded)

    def send_messages(self, *messages):
        self._producer.send(*messages)

    def read_alerts(self):
        """Return every message of the alerts topic that the subscriber has received."""
        self._alerts += self._subscriber.poll(0.02)
        return self._alerts

    def advance_clock(self, minutes):
        self._set_clock(self._get_next_minute() + (minutes - 1) * MINUTE)

    def _get_next_minute(self):
        return (time.time() + self._clock_offset) // MINUTE * MINUTE + MINUTE

    def _set_clock(self, minute):
        assert minute <= self._last_minute, "the simulated day ended before every fault was injected"
        self.watermark = minute
        self._clock_offset = minute + ALL_SLOTS_STARTED_SECONDS - time.time()
        write_atomically(self.deployment.directory / "shift", str(self._clock_offset))

    def send_records_until(self, timestamp, send_encoded=None, randomize_partitions=True):
        due_records = [
            record for record in self.records[self.sent_count :] if record.documented_at.timestamp() <= timestamp
        ]
        self.sent_count += len(due_records)
        records = []
        for record in due_records:
            (self.delayed_records if self.random.random() < self.delayed_fraction else records).append(record)
        if not self.delayed_fraction:
            duplicates = self.random.sample(self.records[: self.sent_count][-50:], 3)
            records += self.delayed_records + duplicates
            self.delayed_records = []
        encoded_records = [self._producer.topics.build_record(record) for record in records]
        self.random.shuffle(encoded_records)
        (send_encoded or self._producer.send_encoded)(
            [self._randomize_partition(encoded_record) for encoded_record in encoded_records]
            if randomize_partitions
            else encoded_records
        )

    def _catch_up_and_compare(self):
        self.send_records_until(self.watermark)
        self.deployment.wait_for_clock(self.watermark)
        wait_until(self.deployment.has_stored_every_record, "the workers to catch up")

        # The next minute's records are sent on time, and to the correct partitions.
        minute = self._get_next_minute()
        self.send_records_until(minute, randomize_partitions=False)
        self._set_clock(minute)
        self._oracle.advance_to(minute)
        self.deployment.wait_for_clock(minute)
        deadline = time.monotonic() + PROPAGATION_TIMEOUT_SECONDS
        while (differences := self._find_differences()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return differences

    def _find_differences(self):
        alerts = [Alert(**alert) for alert in self.board.get_json("alerts")]
        rooms = [Room(**room) for room in self.board.get_json("rooms")]
        mismatches = find_site_differences(
            "main", self._oracle, alerts, find_subscriber_open_alerts(self.read_alerts()), rooms
        )
        displayed_times = sorted(
            datetime.fromisoformat(room_action["as_of"]) for room_action in self.board.get_json("entries")
        )
        if displayed_times != [room_action.as_of for room_action in self._actions]:
            mismatches.append(("entries", displayed_times))
        return mismatches

    def _submit_room_action(self):
        if request_body := choose_room_action(self.random, self.board.get_json("rooms")):
            self.expect_entry(self.board.post_entry(request_body))

    def expect_entry(self, response):
        """Add the action in the board's `response` to the expected entries and to the replay."""
        room_action = RoomAction(**response.raise_for_status().json())
        self._actions.append(room_action)
        self._oracle.engines.accept_messages([room_action])


def delay_records(delayed_fraction, scenario):
    scenario.delayed_fraction = delayed_fraction
    for minutes in (1, 1, scenario.random.choice([1, 6, 20])):
        scenario.send_batch(minutes=minutes)
        scenario.deployment.wait_for_clock(scenario.watermark)
    scenario.delayed_fraction = 0.0


def simulate_long_outage(scenario):
    while scenario.workers:
        scenario.workers.pop().kill()
    scenario.send_batch(minutes=scenario.random.choice([10, 45]))
    scenario.start_worker()


def restart_board(scenario):
    scenario.send_batch()
    scenario.restart_board()


def suspend_kafka(scenario):
    scenario.send_batch_and_sleep()
    scenario.servers.send_signal("kafka", signal.SIGSTOP)
    try:
        scenario.advance_clock(3)
        time.sleep(scenario.outage_seconds)
    finally:
        scenario.servers.send_signal("kafka", signal.SIGCONT)


def replace_model(scenario):
    """Switch to a copy with a different manifest and the same weights, so that the replay remains valid."""
    scenario.scale_workers(1)
    worker = scenario.workers[0]
    reload_count = len(worker.find_events("Loaded a new model"))
    copy = shutil.copytree(scenario.model_link, scenario.deployment.directory / f"model-{scenario.watermark:.0f}")
    with (copy / "model.json").open("a") as manifest:
        manifest.write("\n")
    copy.with_suffix(".link").symlink_to(copy)
    copy.with_suffix(".link").replace(scenario.model_link)
    wait_until(lambda: len(worker.find_events("Loaded a new model")) > reload_count, "the new model")
    scenario.send_batch(minutes=1)


WALL_CLOCK_FAULTS = {
    **STREAM_CLOCK_FAULTS,
    **SERVICE_FAULTS,
    "some records are late": lambda scenario: delay_records(0.3, scenario),
    "the feed is late": lambda scenario: delay_records(1.0, scenario),
    "long outage": simulate_long_outage,
    "board restarts": restart_board,
    "kafka paused": suspend_kafka,
    "model replaced": replace_model,
}
