"""A simulated day against `orcast serve`, with a fault before each comparison with replay.

A request is repeated only until it is acknowledged, so a lost record shows as a difference.
"""

import random
import resource
import shutil
import signal
import threading
import time
from contextlib import closing, suppress
from datetime import datetime
from functools import partial

import httpx

from orcast.archive.reader import list_daily_files, read_archived_records
from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.config.settings_file import load_sites
from orcast.models.model import Model
from orcast.schemas.records import serialize_record
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.schemas.wire.avro import decode_message, encode_message
from orcast.services.serve.backup import create_backup, restore_backup
from orcast.services.serve.data_directory import DataDirectory
from orcast.streams.topics import INPUT_TOPICS
from tests.serve.harness import ServeProcess
from tests.streams.fault_injection import COMMIT_STEPS, write_atomically
from tests.streams.harness import wait_until
from tests.streams.in_memory import ReplayOracle, find_site_differences, find_subscriber_open_alerts
from tests.streams.wall_clock_faults import FIRST_HOUR, LAST_HOUR, choose_room_action, simulate_recent_day

# The tick is due early in a minute, and must reach the board before the next one.
_TICK_DUE_SECONDS = 2
_PROPAGATION_TIMEOUT_SECONDS = 40
_RECORDS_PER_REQUEST = 100


class ServeScenario:
    """Runs `faults`, which are keys of `SERVE_FAULTS`, against one process in `directory`."""

    def __init__(self, directory, model_directory, seed, faults):
        self.faults = faults
        self.injected_faults = []
        self.random = random.Random(seed)
        self.records, settings, start = simulate_recent_day(seed)
        self.model_link = directory / "live-model"
        self.model_link.symlink_to(model_directory)
        self.service = ServeProcess(directory, "--model", self.model_link, settings=settings)
        self._last_minute = start + (LAST_HOUR - FIRST_HOUR) * HOUR
        sites = load_sites(self.service.settings_path)
        self._oracle = ReplayOracle(self.records, Model.load(model_directory), sites, self._last_minute)
        self._due_count = 0
        self._unacknowledged_records = []
        self._actions = []
        self._set_clock(start)

    def run(self):
        """Inject each fault, and return the differences after the first that causes any."""
        with closing(self.service):
            self.service.start()
            differences = self.compare_next_minute()
            for fault in self.faults:
                if differences:
                    break
                self.submit_room_action()
                self.injected_faults.append(fault)
                SERVE_FAULTS[fault](self)
                differences = self.compare_next_minute()
            differences = differences or self._poll_differences(self._find_archive_differences)
        return [(self.injected_faults[-1:], to_utc_datetime(self.minute), difference) for difference in differences]

    def advance_clock(self, minutes=None):
        self._set_clock(self._get_next_minute() + ((minutes or self.random.choice([1, 1, 2, 5, 15])) - 1) * MINUTE)

    def send_due_records(self, until=None, delayed_fraction=0.0):
        """Post the records documented by `until`, in random order, and keep any that are not acknowledged."""
        due_records = [
            record
            for record in self.records[self._due_count :]
            if record.documented_at.timestamp() <= (until or self.minute)
        ]
        self._due_count += len(due_records)
        records = self._unacknowledged_records + due_records
        self.random.shuffle(records)
        delayed_count = round(delayed_fraction * len(records))
        self._unacknowledged_records = records[:delayed_count]
        for index in range(delayed_count, len(records), _RECORDS_PER_REQUEST):
            batch = records[index : index + _RECORDS_PER_REQUEST]
            with suppress(httpx.TransportError):
                if self.service.post_records(batch).status_code == 200:
                    continue
            self._unacknowledged_records += batch

    def compare_next_minute(self):
        minute = self._get_next_minute()
        wait_until(lambda: self.send_due_records(minute) or not self._unacknowledged_records, "the records", 30)
        self._set_clock(minute)
        self._oracle.advance_to(minute)
        return self._poll_differences(self._find_board_differences)

    def submit_room_action(self):
        if request_body := choose_room_action(self.random, self.service.get_json("rooms")):
            response = self.service.client.post("api/actions", json=request_body)
            self._actions.append(RoomAction(**response.raise_for_status().json()))
            self._oracle.engines.accept_messages(self._actions[-1:])

    def _get_next_minute(self):
        return (time.time() + self._clock_offset) // MINUTE * MINUTE + MINUTE

    def _set_clock(self, minute):
        assert minute <= self._last_minute, "the simulated day ended before every fault was injected"
        self.minute = minute
        self._clock_offset = minute + _TICK_DUE_SECONDS - time.time()
        write_atomically(self.service.directory / "shift", str(self._clock_offset))

    def _poll_differences(self, find_differences):
        deadline = time.monotonic() + _PROPAGATION_TIMEOUT_SECONDS
        while (differences := find_differences()) and time.monotonic() < deadline:
            time.sleep(0.15)
        return differences

    def _find_board_differences(self):
        [status] = self.service.get_json("status")
        if status["as_of"] is None or datetime.fromisoformat(status["as_of"]).timestamp() < self.minute:
            return [("as_of", status["as_of"])]
        differences = find_site_differences(
            "main",
            self._oracle,
            [Alert(**alert) for alert in self.service.get_json("alerts")],
            find_subscriber_open_alerts(self.service.read_messages("alerts")),
            [Room(**room) for room in self.service.get_json("rooms")],
        )
        entry_times = sorted(datetime.fromisoformat(entry["as_of"]) for entry in self.service.get_json("entries"))
        if entry_times != [action.as_of for action in self._actions]:
            differences.append(("entries", entry_times))
        return differences

    def _find_archive_differences(self):
        archived_lines = {
            serialize_record(record)
            for dataset in INPUT_TOPICS
            for path in list_daily_files(self.service.data / "archive", dataset).values()
            for record in read_archived_records(path)
        }
        expected_lines = {
            serialize_record(decode_message(encode_message(record))) for record in self.records[: self._due_count]
        }
        return [("archive", len(lines)) for lines in [expected_lines ^ archived_lines] if lines]


def kill_after_commit_step(processor_name, step, scenario):
    service = scenario.service
    trap = f"{processor_name} {step} {signal.SIGKILL.value}"
    write_atomically(service.directory / f"trap-{service.process.pid}", trap)
    # A step is trapped only in a commit with outputs, which a minute with no running case lacks.
    for _ in range(3):
        scenario.advance_clock(1)
        scenario.send_due_records()
        with suppress(AssertionError):
            service.process.wait(2)
            break
    service.kill()
    service.start()


def kill_during_requests(scenario):
    scenario.advance_clock(scenario.random.choice([5, 15]))
    timer = threading.Timer(scenario.random.uniform(0, 0.05), scenario.service.process.kill)
    timer.start()
    scenario.send_due_records()
    timer.join()
    scenario.service.kill()
    scenario.service.start()


def kill_after_acknowledgement(scenario):
    scenario.advance_clock()
    scenario.send_due_records()
    time.sleep(scenario.random.choice([0, scenario.random.uniform(0, 0.6)]))
    scenario.service.kill()
    scenario.service.start()


def kill_during_start(scenario):
    scenario.service.kill()
    scenario.advance_clock()
    scenario.service.launch()
    time.sleep(scenario.random.uniform(0, 1.5))
    scenario.service.kill()
    scenario.service.start()


def terminate_process(scenario):
    scenario.advance_clock()
    scenario.send_due_records()
    assert scenario.service.terminate() == 0, scenario.service.log
    scenario.service.start()


def suspend_process(scenario):
    scenario.service.process.send_signal(signal.SIGSTOP)
    scenario.advance_clock(3)
    time.sleep(0.3)
    scenario.service.process.send_signal(signal.SIGCONT)


def simulate_long_outage(scenario):
    scenario.service.kill()
    scenario.advance_clock(scenario.random.choice([10, 45]))
    scenario.service.start()


def fill_disk(should_kill, scenario):
    """Fail every write past a random file size, which leaves some files writable and cuts other writes short."""
    scenario.advance_clock()
    scenario.send_due_records(delayed_fraction=0.5)
    pid = scenario.service.process.pid
    size_limit = scenario.random.choice([1, scenario.random.randrange(1, 300_000)])
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size_limit, resource.RLIM_INFINITY))
    for _ in range(2):
        scenario.advance_clock(1)
        scenario.send_due_records()
        time.sleep(0.5)
    if should_kill:
        scenario.service.kill()
        scenario.service.start()
    else:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def delay_records(delayed_fraction, scenario):
    for minutes in (1, 1, scenario.random.choice([1, 6, 20])):
        scenario.advance_clock(minutes)
        scenario.send_due_records(delayed_fraction=delayed_fraction)
        time.sleep(0.3)


def restore_from_backup(scenario):
    """Back up while records are being processed, lose the directory, and restore it."""
    service = scenario.service
    scenario.advance_clock()
    scenario.send_due_records()
    create_backup(DataDirectory(service.data), service.directory / "backup.zip")
    service.kill()
    shutil.rmtree(service.data)
    restore_backup(service.directory / "backup.zip", DataDirectory(service.data))
    service.start()


def replace_model(scenario):
    """Switch to a copy with a different manifest and the same weights, so that the replay remains valid."""
    reload_count = scenario.service.log.count("Loaded a new model")
    copy = shutil.copytree(scenario.model_link, scenario.service.directory / f"model-{scenario.minute:.0f}")
    with (copy / "model.json").open("a") as manifest:
        manifest.write("\n")
    copy.with_suffix(".link").symlink_to(copy)
    copy.with_suffix(".link").replace(scenario.model_link)
    wait_until(lambda: scenario.service.log.count("Loaded a new model") > reload_count, "the new model")


SERVE_FAULTS = {
    **{
        f"killed after {processor_name} {step}": partial(kill_after_commit_step, processor_name, step)
        for processor_name in ("cases", "sites")
        for step in COMMIT_STEPS
    },
    "killed during requests": kill_during_requests,
    "killed after an acknowledgement": kill_after_acknowledgement,
    "killed during start-up": kill_during_start,
    "terminated": terminate_process,
    "suspended": suspend_process,
    "long outage": simulate_long_outage,
    "disk full": partial(fill_disk, False),
    "disk full, then killed": partial(fill_disk, True),
    "some records are late": partial(delay_records, 0.3),
    "the feed is late": partial(delay_records, 1.0),
    "restored from a backup": restore_from_backup,
    "model replaced": replace_model,
}
