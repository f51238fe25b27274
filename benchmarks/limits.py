"""Reaches and exceeds each documented limit in a real worker on the wall clock, with its memory capped.

    python -m benchmarks.limits [--model DIRECTORY] [NAME ...]

Each scenario prints the rejections and the worker's peak memory and CPU time, and asserts that another site was still
served. It needs `make services` and Linux.
"""

import argparse
import os
import resource
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks.timing import ensure_model
from orcast.common import limits
from orcast.common.time import DAY, HOUR, MINUTE, to_utc_datetime
from orcast.schemas.records import CaseRecord, EventRecord, MedicationRecord, VitalsRecord
from orcast.streams.client import Producer
from orcast.streams.topics import INPUT_TOPICS
from tests.streams.harness import SETTINGS, Deployment, wait_until

MEMORY_LIMIT_BYTES = 1536 * 2**20  # The documented memory allowance of a worker.
TIMEOUT_SECONDS = 1_200


def make_time_fields(timestamp):
    return {"occurred_at": to_utc_datetime(timestamp), "documented_at": to_utc_datetime(timestamp)}


def make_running_case(timestamp, case_id="c", **booking):
    yield CaseRecord(case_id=case_id, room="OR 1", documented_at=to_utc_datetime(timestamp - HOUR), **booking)
    yield EventRecord(case_id=case_id, name="anaesthesia_start", **make_time_fields(timestamp))


def spread_timestamps(now, count):
    """Yield `count` distinct timestamps in the hour before `now`."""
    return (now - HOUR + HOUR * index / count for index in range(count))


def exceed_entries(now):
    yield from make_running_case(now - HOUR)
    for timestamp in spread_timestamps(now, limits.MAX_ENTRIES_PER_CASE):
        yield MedicationRecord(case_id="c", name="propofol", dose=10, **make_time_fields(timestamp))


def exceed_milestones(now):
    yield from make_running_case(now - HOUR)
    for timestamp in spread_timestamps(now, limits.MAX_MILESTONES_AND_BOOKINGS_PER_CASE):
        yield EventRecord(case_id="c", name="closing", **make_time_fields(timestamp))


def exceed_versions(now):
    yield from make_running_case(now - HOUR)
    for dose, timestamp in enumerate(spread_timestamps(now, limits.MAX_VERSIONS_PER_RECORD + 1)):
        yield MedicationRecord(case_id="c", id="m", name="propofol", dose=dose, **make_time_fields(timestamp))


def exceed_signal_sets(now):
    """Yield more signal sets than the limit, each with the maximum number of signals."""
    yield from make_running_case(now - HOUR)
    common_values = {f"signal {index}": 1 for index in range(limits.MAX_NAMES_PER_RECORD - 1)}
    for index, timestamp in enumerate(spread_timestamps(now, limits.MAX_SIGNAL_SETS_PER_CASE + 1)):
        yield VitalsRecord(case_id="c", values={**common_values, f"own {index}": 1}, **make_time_fields(timestamp))


def generate_large_records(now):
    """Yield a day's bookings for a large hospital, each near the maximum record size."""
    attributes = {f"attribute {index}": "x" * 1_500 for index in range(limits.MAX_NAMES_PER_RECORD)}
    text = {"procedure": "knee " * (limits.MAX_TEXT_LENGTH // 5), "note": "word " * (limits.MAX_NOTE_LENGTH // 5)}
    for index in range(100):
        yield CaseRecord(case_id=f"c{index}", documented_at=to_utc_datetime(now), attributes=attributes, **text)


def generate_longest_case(now):
    start_time = now - limits.MAX_CASE_MINUTES * MINUTE + HOUR
    yield from make_running_case(start_time, scheduled_minutes=limits.MAX_CASE_MINUTES)
    for timestamp in range(int(start_time), int(now), 60):
        yield VitalsRecord(case_id="c", values={"heart_rate": 60}, **make_time_fields(timestamp))


def exceed_open_cases(now):
    for index in range(limits.MAX_OPEN_CASES + 1):
        scheduled_start = to_utc_datetime(now + 30 * DAY)
        yield CaseRecord(
            case_id=f"c{index}",
            documented_at=to_utc_datetime(now),
            procedure="TOTAL KNEE",
            scheduled_start=scheduled_start,
        )


def generate_old_bookings(now):
    """Yield more expired bookings than the open case limit, as a rebuild reads them."""
    count = limits.MAX_OPEN_CASES + 1_000
    for index in range(count):
        scheduled_start = now - 120 * DAY + 110 * DAY * index / count
        yield CaseRecord(
            case_id=f"c{index}",
            documented_at=to_utc_datetime(scheduled_start - DAY),
            scheduled_start=to_utc_datetime(scheduled_start),
        )


def exceed_room_cases(now):
    for index, timestamp in enumerate(spread_timestamps(now, 5_000)):
        yield CaseRecord(
            case_id=f"c{index}",
            room="OR 1",
            documented_at=to_utc_datetime(timestamp),
            scheduled_start=to_utc_datetime(now),
        )


SCENARIOS = [
    exceed_room_cases,
    generate_longest_case,
    exceed_versions,
    exceed_milestones,
    exceed_signal_sets,
    generate_large_records,
    exceed_entries,
    exceed_open_cases,
    generate_old_bookings,
]


def read_memory_bytes(pid, name):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[name].split()[0]) * 1024


def read_cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def limit_memory(pid):
    """Cap the memory of `pid`. RLIMIT_DATA counts address space, so mapped but untouched pages are added to the cap."""
    limit_bytes = MEMORY_LIMIT_BYTES + max(read_memory_bytes(pid, "VmData") - read_memory_bytes(pid, "VmRSS"), 0)
    resource.prlimit(pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))


def run_scenario(scenario, model, directory):
    with closing(Deployment(directory, model, partitions=1)) as deployment, Producer(deployment.connection) as producer:
        deployment.settings_path.write_text(SETTINGS + SETTINGS.replace("main", "north"))
        worker = deployment.start_instrumented_worker("wall").wait_until_ready()
        pid = worker.process.pid
        limit_memory(pid)
        cpu_before = read_cpu_seconds(pid)
        records = [*make_running_case(time.time(), "bystander", site="north"), *scenario(time.time())]
        producer.send(*records)

        def wait_for(description, condition):
            def check_condition():
                assert worker.process.poll() is None, worker.log
                return condition()

            wait_until(check_condition, description, TIMEOUT_SECONDS)

        wait_for(
            "the records to be stored", lambda: sum(map(deployment.count_stored_offsets, INPUT_TOPICS)) >= len(records)
        )
        next_minute = (time.time() // MINUTE + 1) * MINUTE
        wait_for("a minute to be issued", lambda: deployment.get_clock() >= next_minute)
        north_rooms = [room for room in deployment.read_messages("rooms") if room.site == "north"]
        assert north_rooms[-1].as_of >= to_utc_datetime(next_minute), "the other site was not served"
        peak_mib = read_memory_bytes(pid, "VmHWM") / 2**20
        cpu = read_cpu_seconds(pid)
        rejection_counts = dict(Counter(rejection.reason for rejection in deployment.read_messages("rejected")))
        print(
            f"{scenario.__name__}: {peak_mib:,.0f} MiB, {cpu - cpu_before:.0f} CPU s, refused {rejection_counts}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="by default, one trained on synthetic cases")
    parser.add_argument("names", nargs="*", help=", ".join(scenario.__name__ for scenario in SCENARIOS))
    arguments = parser.parse_args()
    model = (arguments.model or ensure_model()).resolve()
    for scenario in SCENARIOS:
        if not arguments.names or scenario.__name__ in arguments.names:
            with tempfile.TemporaryDirectory() as directory:
                run_scenario(scenario, model, Path(directory))


if __name__ == "__main__":
    main()
