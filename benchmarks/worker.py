"""Measures the worker's speed and memory, on the Kafka and Redis in the environment.

    python -m benchmarks.worker [--model DIRECTORY] [PART ...]

`quick`, which runs the main parts at a small size, and `month` run only when they are named.
"""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from benchmarks.load import BacklogGenerator, LoadGenerator, create_deployment, get_cpu_seconds, get_resident_mib
from benchmarks.reference_agents import REPORT_INTERVAL_MESSAGES, serialize_case
from benchmarks.timing import ensure_model, run_parts
from orcast.charts.chart import build_charts
from orcast.common.time import DAY, MINUTE, to_utc_datetime
from orcast.models.model import Model
from orcast.schemas.record_files import write_records
from orcast.schemas.wire.avro import decode_message
from orcast.simulator.hospital.scheduling import simulate
from orcast.streams.client import Producer, subscribe
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.publish import publish_records
from orcast.streams.state import Checkpoint
from tests.builders import NOON
from tests.streams.harness import ORCAST_COMMAND, REPOSITORY_ROOT, wait_until

OPEN_CASES = 500
ELAPSED_MINUTES = 120
DURATION_SECONDS = 120
RERUN_MESSAGES = 2_000
EVENTS_PER_SECOND = 10
WEEK = 7 * DAY


def measure_rate(count, processes, run_workload):
    wall_before = time.monotonic()
    cpu_before = sum(map(get_cpu_seconds, processes))
    run_workload()
    wall = time.monotonic() - wall_before
    cpu = sum(map(get_cpu_seconds, processes)) - cpu_before
    return {"per_second": round(count / wall, 1), "per_cpu_second": round(count / cpu, 1)}


def set_initial_clock(deployment, timestamp):
    connection = deployment.connection
    offsets = dict.fromkeys(CaseProcessor.input_topics, 0)
    checkpoint = Checkpoint(clock="stream", partition_count=connection.partitions, offsets=offsets, now=timestamp)
    for index in range(connection.partitions):
        key = f"{connection.prefix}:cases:{index}:checkpoint"
        deployment.redis.hset(key, "checkpoint", checkpoint.model_dump_json())


def start_workers(deployment, count):
    workers = [deployment.start_worker() for _ in range(count)]
    partitions_per_worker = deployment.connection.partitions // count
    wait_until(
        lambda: all(
            worker.is_ready() and len(worker.assigned_partitions) == partitions_per_worker for worker in workers
        ),
        "the workers",
    )
    return workers


def read_worker_metrics(workers, name, **labels):
    return np.array([worker.read_metric(name, **labels) for worker in workers])


def measure_worker_rate(
    model, case_count=OPEN_CASES, elapsed_minutes=ELAPSED_MINUTES, seconds=DURATION_SECONDS, workers=1
):
    """Return frames a second on the stream clock, including each minute's forecasts, rooms and alerts."""
    with create_deployment(model) as deployment:
        load = LoadGenerator(deployment, case_count, NOON, elapsed_minutes)
        # Start just before NOON, so that the history's own forecasts are skipped.
        set_initial_clock(deployment, NOON - 1)
        running_workers = start_workers(deployment, workers)
        load.send_records(load.encode_records(load.generate_history()) + load.encode_watermarks(NOON))
        deployment.wait_for_clock(NOON)

        producer_records = []
        for second in range(1, seconds + 1):
            producer_records += load.encode_frames(NOON + second)
            if second % MINUTE == 0:
                producer_records += load.encode_watermarks(NOON + second)

        def run_workload():
            load.send_records(producer_records)
            deployment.wait_for_clock(NOON + seconds)

        read_before = read_worker_metrics(running_workers, "orcast_messages_read_total", stage="cases")
        reread_before = read_worker_metrics(running_workers, "orcast_messages_reread_total")
        rate = measure_rate(case_count * seconds, [worker.process for worker in running_workers], run_workload)
        read = read_worker_metrics(running_workers, "orcast_messages_read_total", stage="cases") - read_before
        reread = read_worker_metrics(running_workers, "orcast_messages_reread_total") - reread_before
        return rate | {"shares": (read / read.sum()).round(3).tolist(), "not_through_faust": round(reread.sum())}


def measure_reference_rate(model, kind, count):
    with create_deployment(model) as deployment:
        load = LoadGenerator(deployment, OPEN_CASES, NOON, ELAPSED_MINUTES)
        if kind == "rerun":
            loaded_model = Model.load(model)
            prefix = deployment.connection.prefix
            for case_id, chart in build_charts(load.generate_history()).items():
                deployment.redis.set(f"{prefix}:{case_id}", serialize_case(chart, loaded_model, NOON))
        producer_records = [
            producer_record
            for second in range(count // OPEN_CASES)
            for producer_record in load.encode_frames(NOON + 1 + second)
        ]
        command = [sys.executable, "-m", "benchmarks.reference_agents", kind, model]
        with subprocess.Popen(
            command, env=deployment.environment, cwd=REPOSITORY_ROOT, stdout=subprocess.PIPE
        ) as agent:

            def run_workload(producer_records):
                load.send_records(producer_records)
                for _ in range(len(producer_records) // REPORT_INTERVAL_MESSAGES):
                    assert agent.stdout.readline()

            try:
                run_workload(load.encode_frames(NOON)[:REPORT_INTERVAL_MESSAGES])
                return measure_rate(count, [agent], lambda: run_workload(producer_records))
            finally:
                agent.kill()


def measure_throughput(model):
    rates = {
        "worker": measure_worker_rate(model),
        "rerun_agent": measure_reference_rate(model, "rerun", RERUN_MESSAGES),
        "empty_agent": measure_reference_rate(model, "empty", OPEN_CASES * DURATION_SECONDS),
    }

    def compute_ratios(unit):
        references = {"worker_vs_rerun": rates["rerun_agent"], "worker_vs_empty_agent": rates["empty_agent"]}
        return {name: round(rates["worker"][unit] / reference[unit], 2) for name, reference in references.items()}

    return {**compute_ratios("per_second"), "by_cpu_time": compute_ratios("per_cpu_second"), "messages": rates}


def measure_catch_up(model, case_count=OPEN_CASES, seconds=300):
    """Return frames a second on the wall clock, for a backlog that accumulated while the worker was suspended."""
    with create_deployment(model) as deployment:
        now = time.time()
        load = LoadGenerator(deployment, case_count, now - seconds, ELAPSED_MINUTES)
        load.send_records(load.encode_records(load.generate_history()))
        producer_records = [
            producer_record
            for second in range(seconds)
            for producer_record in load.encode_frames(now - seconds + second)
        ]
        worker = deployment.start_worker("wall").wait_until_ready()
        deployment.wait_for_clock((time.time() // MINUTE + 1) * MINUTE)  # The first tick processes all history.
        target_offset = deployment.count_stored_offsets("vitals") + len(producer_records)

        worker.process.send_signal(signal.SIGSTOP)
        load.send_records(producer_records)

        def run_workload():
            worker.process.send_signal(signal.SIGCONT)
            wait_until(lambda: deployment.count_stored_offsets("vitals") >= target_offset, "the frames to be stored")

        worker_result = measure_rate(len(producer_records), [worker.process], run_workload)
    empty_agent_result = measure_reference_rate(
        model, "empty", min(len(producer_records), OPEN_CASES * DURATION_SECONDS)
    )
    ratios = {unit: round(worker_result[unit] / empty_agent_result[unit], 2) for unit in worker_result}
    return {
        "catching_up": {"worker": worker_result, "empty_agent": empty_agent_result, "worker_vs_empty_agent": ratios}
    }


def time_worker_backlog(deployment, records_path, end, launcher=ORCAST_COMMAND):
    """Publish `records_path`, and time a new worker until its last alert and its last room. `end` is the last time."""
    assert deployment.run_command("publish", records_path).returncode == 0
    start_time = time.time()
    worker = deployment.start_worker(launcher=launcher)

    def measure_until(include_rooms):
        wait_until(lambda: deployment.get_clock(include_rooms) >= end, "the worker's clock", timeout_seconds=1_000)
        return {"seconds": time.time() - start_time, "cpu_seconds": get_cpu_seconds(worker.process)}

    return measure_until(include_rooms=False), measure_until(include_rooms=True)


def write_backlog(path, case_count):
    """Write `case_count` simulated cases to `path`, and return the time of the last record."""
    records = list(simulate(case_count, 2))
    write_records(path, records)
    return max(record.documented_at for record in records).timestamp()


def measure_backlog(model, case_count=400):
    """Time a backlog of simulated days until its last alert, against replay. Both times include start-up."""
    with create_deployment(model) as deployment:
        records = deployment.directory / "records.jsonl"
        alerts = deployment.directory / "alerts.jsonl"
        end = write_backlog(records, case_count)

        start_time = time.time()
        cpu_before = sum(psutil.Process().cpu_times()[2:4])
        options = ["--model", model, "--config", deployment.settings_path, "--every", 1, "--alerts", alerts]
        forecasts = deployment.directory / "forecasts.jsonl"
        assert deployment.run_command("replay", records, "--out", forecasts, *options).returncode == 0
        replay = {
            "seconds": time.time() - start_time,
            "cpu_seconds": sum(psutil.Process().cpu_times()[2:4]) - cpu_before,
        }

        worker_result, with_rooms = time_worker_backlog(deployment, records, end)
        assert len(deployment.read_messages("alerts")) == len(alerts.read_text().splitlines())
    measurements = {
        "worker": _round_values(worker_result),
        "replay": _round_values(replay),
        "until_the_last_room": _round_values(with_rooms),
    }
    ratios = _round_values({unit: worker_result[unit] / replay[unit] for unit in worker_result})
    return {"backlog": {"cases": case_count, **measurements, "worker_vs_replay": ratios}}


def _round_values(measurements):
    return {name: round(value, 2) for name, value in measurements.items()}


def measure_rebuild(model, room_count=100, day_count=3):
    """Time a rebuild from days of records with an empty Redis, until every room shows its running case."""
    with create_deployment(model) as deployment:
        history = BacklogGenerator(deployment, room_count, day_count, time.time())
        messages = history.send_backlog()
        room_messages = subscribe("rooms", until_idle=300, connection=deployment.connection)
        worker = deployment.start_worker("wall")
        wait_until(lambda: worker.find_events("Starting"), "the worker to start")
        start_time = time.time()
        cpu_before = get_cpu_seconds(worker.process)

        pending_rooms = dict(history.running_case_by_room)
        while pending_rooms:
            room = next(room_messages)
            if [case.case_id for case in room.cases if case.state == "running"] == [pending_rooms.get(room.room)]:
                del pending_rooms[room.room]
        measurements = {
            "seconds": time.time() - start_time,
            "cpu_seconds": get_cpu_seconds(worker.process) - cpu_before,
        }
        measurements["peak_mib"] = get_resident_mib(worker.process)
        measurements["progress_lines"] = len(worker.find_events("Catching up"))
    return {"rebuild": {"rooms": room_count, "messages": messages, **_round_values(measurements)}}


def measure_long_cases(model):
    first = measure_worker_rate(model, case_count=100, elapsed_minutes=30, seconds=300)["per_cpu_second"]
    tenth = measure_worker_rate(model, case_count=100, elapsed_minutes=570, seconds=300)["per_cpu_second"]
    return {"worker_cost_hour_ten_vs_hour_one": round(first / tenth, 2)}


def measure_two_workers(model):
    return {"two_workers": measure_worker_rate(model, workers=2)}


def measure_latency(model, room_count=1_000, seconds=120):
    """Measure the delay from each event to its forecast, on the wall clock at ten events a second."""
    with create_deployment(model) as deployment:
        load = LoadGenerator(deployment, room_count, time.time(), ELAPSED_MINUTES)
        load.send_records(load.encode_records(load.generate_history()))
        worker = deployment.start_worker("wall").wait_until_ready()
        deployment.wait_for_clock((time.time() // MINUTE + 1) * MINUTE)  # The first tick processes all history.

        send_times = {}  # Each case's event time, until its forecast is received.
        delays = []
        stop_event = threading.Event()
        listener = threading.Thread(
            target=_collect_latencies, args=(deployment.connection, send_times, delays, stop_event), daemon=True
        )
        listener.start()

        case_count = list(load.start_times)
        start_time = time.time() + 3  # Allow the consumer to connect.
        cpu_before = get_cpu_seconds(worker.process)
        peak_mib = 0
        for step in range(seconds * EVENTS_PER_SECOND):
            time.sleep(max(0, start_time + step / EVENTS_PER_SECOND - time.time()))
            frame_case_ids = case_count[step % EVENTS_PER_SECOND :: EVENTS_PER_SECOND]
            load.send_records(
                load.encode_records(load.make_frame(case, time.time()) for case in frame_case_ids), wait=False
            )
            event = load.make_event(case_count[step * 7 % room_count], "position_change", time.time())
            send_times[event.case_id.encode()] = event.documented_at
            load.send_records(load.encode_records([event]), wait=False)
            peak_mib = max(peak_mib, get_resident_mib(worker.process))
        cores = (get_cpu_seconds(worker.process) - cpu_before) / (time.time() - start_time)
        load.send_records([])
        time.sleep(5)
        stop_event.set()
        listener.join()
        # An event that arrives after its minute was issued shows in the next minute's forecast.
        delays += [MINUTE] * len(send_times)
        stored = sum(deployment.redis.memory_usage(key) or 0 for key in deployment.list_redis_keys())
    median, p99, worst = np.percentile(np.multiply(delays, 1000), [50, 99, 100]).round().tolist()
    sizes = {"peak_mib": round(peak_mib), "redis_mib": round(stored / 2**20), "cores": round(cores, 2)}
    return {"live_rooms": {"rooms": room_count, "median_ms": median, "p99_ms": p99, "worst_ms": worst, **sizes}}


def _collect_latencies(connection, send_times, delays, stop_event):
    consumer = Consumer({"bootstrap.servers": connection.kafka, "group.id": connection.get_topic_name("listener")})
    topic = connection.get_topic_name("forecasts")
    consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in range(connection.partitions)])
    while not stop_event.is_set():
        message = consumer.poll(0.1)
        if not message or message.key() not in send_times:
            continue
        if decode_message(message.value()).as_of == send_times[message.key()]:
            delays.append(time.time() - send_times.pop(message.key()).timestamp())
    consumer.close()


def measure_month(model):
    """Return the worker's and Redis's memory after each week of a small synthetic hospital."""
    records = list(simulate(420, 1, rooms=4))
    weeks = []
    first = records[0].documented_at.timestamp()
    with create_deployment(model) as deployment, Producer(deployment.connection) as producer:
        worker = deployment.start_worker()
        published_until = 0
        for week in range(1, 5):
            end = first + week * WEEK + 4 * DAY
            publish_records(
                (record for record in records if published_until < record.documented_at.timestamp() <= end), producer
            )
            published_until = end
            producer.mark(to_utc_datetime(end))
            deployment.wait_for_clock(end)
            stored = sum(deployment.redis.memory_usage(key, samples=0) for key in deployment.list_redis_keys())
            case_count = round(worker.read_metric("orcast_open", stage="cases"))
            weeks.append(
                {"cases": case_count, "mib": round(get_resident_mib(worker.process)), "redis_kib": stored // 1024}
            )
    return {"worker_by_week": weeks}


def measure_quick(model):
    return {
        **measure_backlog(model, case_count=100),
        **measure_catch_up(model, case_count=200, seconds=150),
        **measure_rebuild(model, room_count=10),
        **measure_latency(model, room_count=200, seconds=20),
    }


def resolve_model_directory(text):
    return Path(text).resolve() if text else ensure_model()


if __name__ == "__main__":
    run_parts(
        __doc__,
        (
            measure_throughput,
            measure_catch_up,
            measure_backlog,
            measure_rebuild,
            measure_long_cases,
            measure_two_workers,
            measure_latency,
        ),
        [measure_quick, measure_month],
        model={"type": resolve_model_directory, "default": "", "help": "by default, one trained on synthetic cases"},
    )
