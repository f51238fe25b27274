"""Measures `orcast serve`: latency and size under load, start-up time, and catch-up against the Kafka worker.

python -m benchmarks.serve [--model DIRECTORY] [PART ...]
"""

import json
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import numpy as np

from benchmarks.load import LoadGenerator, create_deployment, get_cpu_seconds, get_resident_mib
from benchmarks.timing import run_parts
from benchmarks.worker import resolve_model_directory
from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.config.settings_file import load_sites
from orcast.simulator.hospital.scheduling import simulate
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.log import SqliteLog
from tests.serve.harness import ServeProcess
from tests.streams.fault_injection import write_atomically
from tests.streams.harness import wait_until

ROOM_COUNT = 100
ELAPSED_MINUTES = 120
EVENTS_PER_SECOND = 10
BACKLOG_SECONDS = 700


@contextmanager
def open_load(model, room_count, now, is_instrumented=False):
    """Yield a Kafka deployment, a generator of running cases, and a stopped `serve` with the same settings."""
    with create_deployment(model) as deployment:
        load = LoadGenerator(deployment, room_count, now, ELAPSED_MINUTES)
        settings = deployment.settings_path.read_text()
        service = ServeProcess(
            deployment.directory, "--model", model, settings=settings, is_instrumented=is_instrumented
        )
        with closing(service):
            yield deployment, load, service


def append_to_log(service, records):
    service.data.mkdir(exist_ok=True)
    with closing(Database(service.data / "log.sqlite")) as database:
        SqliteLog(database).open_producer().send(*records)


def collect_latencies(url, send_times, delays):
    with suppress(httpx.TransportError), httpx.stream("GET", url, timeout=None, trust_env=False) as response:
        for line in response.iter_lines():
            if line.startswith('data: {"case_id'):
                forecast = json.loads(line.removeprefix("data: "))
                sent_at = send_times.pop((forecast["case_id"], datetime.fromisoformat(forecast["as_of"])), None)
                if sent_at:
                    delays.append(time.time() - sent_at)


def measure_latency(model, room_count=ROOM_COUNT, seconds=60):
    """Measure the delay from posting an event to its forecast on an HTTP stream, with a frame a second per room."""
    with open_load(model, room_count, time.time()) as (_, load, service):
        append_to_log(service, load.generate_history())
        service.start()
        send_times = {}
        delays = []
        for site in load_sites(service.settings_path):
            url = f"{service.client.base_url}api/forecasts?site={site}"
            threading.Thread(target=collect_latencies, args=(url, send_times, delays), daemon=True).start()
        case_ids = list(load.start_times)
        wait_until(lambda: any(room["cases"] for room in service.get_json("rooms")), "the first tick")
        time.sleep(3)  # for the archive and the board to read the history
        start_time = time.time()
        cpu_before = get_cpu_seconds(service.process)
        peak_mib = 0
        for step in range(seconds * EVENTS_PER_SECOND):
            time.sleep(max(0, start_time + step / EVENTS_PER_SECOND - time.time()))
            frame_case_ids = case_ids[step % EVENTS_PER_SECOND :: EVENTS_PER_SECOND]
            service.post_records([load.make_frame(case_id, time.time()) for case_id in frame_case_ids])
            event = load.make_event(case_ids[step * 7 % room_count], "position_change", time.time())
            send_times[event.case_id, event.documented_at] = time.time()
            service.post_records([event])
            peak_mib = max(peak_mib, get_resident_mib(service.process))
        cores = (get_cpu_seconds(service.process) - cpu_before) / (time.time() - start_time)
        time.sleep(1)
    # An event that arrives after its minute was issued shows in the next minute's forecast.
    delays += [MINUTE] * len(send_times)
    median, p99, worst = np.percentile(np.multiply(delays, 1000), [50, 99, 100]).round().tolist()
    sizes = {"peak_mib": round(peak_mib), "cores": round(cores, 2)}
    return {f"serve_{room_count}_rooms": {"median_ms": median, "p99_ms": p99, "worst_ms": worst, **sizes}}


def measure_latency_small(model):
    return measure_latency(model, room_count=10, seconds=20)


def time_until_ready(service):
    """Start `service`, and return the wall and CPU seconds until it is ready."""
    started_at = time.monotonic()
    service.start()
    return {
        "seconds": round(time.monotonic() - started_at, 1),
        "cpu_seconds": round(get_cpu_seconds(service.process), 1),
    }


def play_recent_days(directory, model, room_count, day_count):
    """Run `serve` through simulated weekdays that end now, on a shifted clock, so that its state is a real one."""
    records = list(simulate(3 * room_count * day_count, 1, rooms=room_count))
    first_time = min(record.occurred_at for record in records if record.kind == "event").timestamp() // HOUR * HOUR
    last_time = first_time + (24 * (day_count - 1) + 8) * HOUR
    time_offset = timedelta(seconds=time.time() // HOUR * HOUR - last_time)
    records = [
        record.model_copy(update={name: value + time_offset for name, value in record if isinstance(value, datetime)})
        for record in records
        if record.documented_at.timestamp() <= last_time
    ]
    timestamp = first_time + time_offset.total_seconds()
    write_atomically(directory / "shift", str(timestamp - time.time()))
    with closing(ServeProcess(directory, "--model", model)) as service:
        service.start()
        while records:
            timestamp += 2 * HOUR  # within the reprocessing window, so that every minute's updates are issued
            due_count = sum(record.documented_at.timestamp() <= timestamp for record in records)
            for index in range(0, due_count, 5_000):
                service.post_records(records[index : min(index + 5_000, due_count)]).raise_for_status()
            records = records[due_count:]
            write_atomically(directory / "shift", str(timestamp + 2 - time.time()))
            as_of = to_utc_datetime(timestamp).isoformat().replace("+00:00", "Z")
            wait_until(lambda as_of=as_of: (service.get_json("status")[0]["as_of"] or "") >= as_of, "the minute")
        service.terminate()


def measure_start(model, room_count=ROOM_COUNT):
    """Time a restart after a day, and after four days, which is all that the log keeps, with a year's archive."""
    results = {}
    for name, day_count in (("day", 1), ("year", 4)):
        with tempfile.TemporaryDirectory() as temp_name:
            directory = Path(temp_name)
            play_recent_days(directory, model, room_count, day_count)
            for path in list((directory / "data" / "archive").glob("*/*.gz")) * (name == "year"):
                for days_ago in range(5, 365):
                    day = datetime.now(UTC).date() - timedelta(days=days_ago)
                    with suppress(FileExistsError):
                        path.with_name(f"{day}.jsonl.gz").hardlink_to(path)
            with closing(ServeProcess(directory, "--model", model, is_instrumented=False)) as service:
                results[name] = time_until_ready(service) | {"mib": round(get_resident_mib(service.process))}
            results[name]["log_mib"] = round((directory / "data" / "log.sqlite").stat().st_size / 2**20)
    return {"serve_start": results}


def time_backlog(process, count_stored_frames, frame_count):
    """Time from the first stored frame until `frame_count` are stored, which excludes the process's start."""
    while not (first_count := count_stored_frames()):
        time.sleep(0.01)
    started_at = time.monotonic()
    cpu_before = get_cpu_seconds(process)
    # The last commit also issues the minute's forecasts, which cost the same on both backends.
    while (last_count := count_stored_frames()) < 0.8 * frame_count:
        time.sleep(0.02)
    return {
        "per_second": round((last_count - first_count) / (time.monotonic() - started_at)),
        "per_cpu_second": round((last_count - first_count) / (get_cpu_seconds(process) - cpu_before)),
    }


def count_stored_frames(database):
    rows = database.fetch_rows("SELECT checkpoint FROM checkpoints WHERE store = 'cases:0' AND checkpoint NOT NULL")
    return json.loads(rows[0][0])["offsets"]["vitals"] if rows else 0


def measure_catch_up(model, room_count=ROOM_COUNT, seconds=BACKLOG_SECONDS):
    """Give both backends the same backlog of frames, and compare their rates."""
    start_time = time.time() - seconds
    with open_load(model, room_count, start_time) as (deployment, load, service):
        records = list(load.generate_history())
        records += [
            load.make_frame(case, start_time + second) for second in range(seconds) for case in load.start_times
        ]
        append_to_log(service, records)
        load.send_records(load.encode_records(records))
        service.launch()
        with closing(Database(service.data / "log.sqlite")) as database:
            serve_rate = time_backlog(service.process, lambda: count_stored_frames(database), len(records))
        service.kill()
        worker = deployment.start_worker("wall")
        kafka_rate = time_backlog(worker.process, lambda: deployment.count_stored_offsets("vitals"), len(records))
    ratios = {unit: round(serve_rate[unit] / kafka_rate[unit], 2) for unit in serve_rate}
    return {"serve_catch_up": {"serve": serve_rate, "kafka": kafka_rate, "serve_vs_kafka": ratios}}


if __name__ == "__main__":
    run_parts(
        __doc__,
        (measure_latency, measure_latency_small, measure_start, measure_catch_up),
        [],
        model={"type": resolve_model_directory, "default": "", "help": "by default, one trained on synthetic cases"},
    )
