"""A simulated day on the stream clock, with faults injected while messages are in flight."""

import random
import signal
import time
from functools import partial

import psutil

from orcast.common.time import to_utc_datetime
from orcast.schemas.records import EventRecord
from orcast.simulator.hospital.scheduling import simulate
from orcast.streams.client import Producer
from orcast.streams.topics import ProducerRecord
from tests.streams.fault_injection import COMMIT_STEPS, write_atomically
from tests.streams.harness import wait_until
from tests.streams.outputs import Outputs


class StreamClockScenario:
    """Sends a day in batches. Each is shuffled, and has duplicate, early and wrongly partitioned records."""

    def __init__(self, deployment, servers, seed, faults, outage_seconds=60):
        self.deployment = deployment
        self.servers = servers
        self.outage_seconds = outage_seconds
        self.random = random.Random(seed)
        self.records = sorted(simulate(10 + len(faults), seed, rooms=6), key=lambda record: record.documented_at)
        self.faults = faults
        self.injected_faults = []
        self.watermark = 0.0
        self.recovery_seconds = []
        self.workers = []
        self.sent_count = 0
        self._batch_size = len(self.records) // (3 * len(faults) + 2)
        self._producer = Producer(deployment.connection)

    def run(self):
        """Inject each fault, and return the missing and mismatched outputs, as `Outputs.compare_with` does."""
        with self._producer:
            self.scale_workers(1)
            self.send_batch()
            for fault in self.faults:
                self.deployment.wait_for_clock(self.watermark)
                self.injected_faults.append(fault)
                STREAM_CLOCK_FAULTS[fault](self)
                self.deployment.wait_for_clock(self.watermark)
            self.send_batch(len(self.records))
            self.deployment.wait_for_clock(self.watermark)
        return Outputs.from_topics(self.deployment).compare_with(Outputs.from_replay(self.records, self.deployment))

    def send_batch(self, count=None, send_encoded=None):
        start_index = self.sent_count
        end_index = min(self.sent_count + (count or self._batch_size), len(self.records))
        while (
            end_index < len(self.records)
            and self.records[end_index].documented_at == self.records[end_index - 1].documented_at
        ):
            end_index += 1
        duplicates = self.random.sample(self.records[max(0, start_index - 50) : end_index], 5)
        early_records = [record for record in self.records[end_index : end_index + 200] if self.random.random() < 0.05]
        encoded_records = [
            self._randomize_partition(self._producer.topics.build_record(source_record))
            for source_record in self.records[start_index:end_index] + duplicates + early_records
        ]
        self.random.shuffle(encoded_records)
        (send_encoded or self._producer.send_encoded)(encoded_records)
        self.sent_count = end_index
        self.watermark = self.records[end_index - 1].documented_at.timestamp()
        self._producer.mark(to_utc_datetime(self.watermark))

    def _randomize_partition(self, encoded_record):
        draw = self.random.random()
        return (
            encoded_record._replace(partition=self.random.randrange(self._producer.topics.partition_count))
            if draw < 0.2
            else encoded_record
        )

    def send_batch_and_sleep(self):
        """Send a batch, and return at a random point in its processing."""
        self.send_batch()
        time.sleep(self.random.uniform(0, 0.4))

    def start_worker(self):
        self.workers.append(self.deployment.start_instrumented_worker())

    def scale_workers(self, count):
        while len(self.workers) < count:
            self.start_worker()
        while len(self.workers) > count:
            assert self.workers.pop(0).terminate() == 0
        partitions_per_worker = self.deployment.connection.partitions // count
        wait_until(
            lambda: all(
                candidate.is_ready() and len(candidate.assigned_partitions) == partitions_per_worker
                for candidate in self.workers
            ),
            "an even partition assignment",
        )

    def trigger_signal(self, processor_name, step, signal_number, has_triggered):
        """Send batches until a worker has sent itself `signal_number` after `step`, and return that worker."""
        owners = [
            candidate
            for candidate in self.workers
            if processor_name == "cases" or candidate.read_metric("orcast_open", stage="sites")
        ]
        worker = self.random.choice(owners or self.workers)
        write_atomically(
            self.deployment.directory / f"trap-{worker.process.pid}", f"{processor_name} {step} {signal_number:d}"
        )
        while not has_triggered(worker):
            assert self.sent_count < len(self.records), "the records ran out before the signal was triggered"
            self.send_batch()
            wait_until(lambda: has_triggered(worker) or self.deployment.get_clock() >= self.watermark, "the signal")
        return worker

    def replace_dead_worker(self, worker):
        """Record the recovery time: from the worker's exit until the clock reaches a later watermark."""
        died_at = time.monotonic()
        self.workers.remove(worker)
        if not self.workers:
            self.start_worker()
        self.send_batch()
        self.deployment.wait_for_clock(self.watermark)
        self.recovery_seconds.append(time.monotonic() - died_at)

    def list_commit_failures(self):
        return [event["cause"] for worker in self.workers for event in worker.find_events("A commit failed")]


def kill_after_step(processor_name, step, scenario):
    scenario.replace_dead_worker(
        scenario.trigger_signal(processor_name, step, signal.SIGKILL, lambda worker: worker.process.poll() is not None)
    )


def kill_random_worker(scenario):
    scenario.send_batch_and_sleep()
    worker = scenario.random.choice(scenario.workers)
    worker.kill()
    scenario.replace_dead_worker(worker)


def add_worker(scenario):
    scenario.scale_workers(1)
    scenario.start_worker()
    wait_until(lambda: scenario.workers[-1].find_events("Starting"), "the new worker to start")
    time.sleep(scenario.random.uniform(0.7, 1.2))  # it joins after about a second
    scenario.send_batch()
    scenario.scale_workers(2)
    scenario.send_batch()


def remove_worker(scenario):
    scenario.scale_workers(2)
    scenario.send_batch_and_sleep()
    scenario.scale_workers(1)
    scenario.send_batch()


def pause_past_timeout(scenario):
    def is_stopped(worker):
        return psutil.Process(worker.process.pid).status() == psutil.STATUS_STOPPED

    scenario.scale_workers(2)
    paused_worker = scenario.trigger_signal("cases", "watermarks", signal.SIGSTOP, is_stopped)
    scenario.send_batch()
    scenario.deployment.wait_for_clock(scenario.watermark)
    fenced_count = scenario.list_commit_failures().count("another owner")
    paused_worker.process.send_signal(signal.SIGCONT)
    wait_until(
        lambda: scenario.list_commit_failures().count("another owner") > fenced_count, "the paused worker to be fenced"
    )
    scenario.send_batch()


def crash_faust(scenario):
    scenario.scale_workers(1)
    worker = scenario.workers[0]
    start_count = len(worker.find_events("Starting"))
    write_atomically(scenario.deployment.directory / f"fail-{worker.process.pid}", "")
    scenario.send_batch()
    wait_until(lambda: len(worker.find_events("Starting")) > start_count, "the worker to restart")
    scenario.send_batch()


def restart_server(server, scenario):
    scenario.send_batch_and_sleep()
    scenario.servers.run_command("stop", "--only", server)
    scenario.servers.run_command("start", "--only", server)
    scenario.send_batch()


def kill_kafka(scenario):
    scenario.send_batch_and_sleep()
    scenario.servers.send_signal("kafka", signal.SIGKILL)
    scenario.servers.run_command("stop", "--only", "kafka")
    time.sleep(scenario.outage_seconds)
    scenario.servers.run_command("start", "--only", "kafka")
    scenario.send_batch()


def suspend_redis(scenario):
    scenario.send_batch_and_sleep()
    failure_count = len(scenario.list_commit_failures())
    scenario.servers.send_signal("redis", signal.SIGSTOP)
    try:
        scenario.send_batch()
        time.sleep(scenario.outage_seconds)
        wait_until(lambda: len(scenario.list_commit_failures()) > failure_count, "a commit to fail")
        wait_until(lambda: not any(worker.is_ready() for worker in scenario.workers), "the workers to be unready")
    finally:
        scenario.servers.send_signal("redis", signal.SIGCONT)


def exhaust_redis_memory(scenario):
    failure_count = scenario.list_commit_failures().count("redis OutOfMemoryError")
    scenario.deployment.redis.config_set("maxmemory", 1)
    scenario.send_batch()
    wait_until(
        lambda: scenario.list_commit_failures().count("redis OutOfMemoryError") > failure_count, "a commit to fail"
    )
    assert scenario.deployment.count_uncommitted_offsets() > 0, (
        "offsets were committed past records that are not stored"
    )
    scenario.deployment.redis.config_set("maxmemory", 0)


def flush_redis(scenario):
    scenario.send_batch_and_sleep()
    scenario.deployment.redis.flushall()


def flush_redis_without_workers(scenario):
    while scenario.workers:
        assert scenario.workers.pop().terminate() == 0
    scenario.deployment.redis.flushall()
    scenario.start_worker()


def restore_old_redis_snapshot(scenario):
    scenario.deployment.redis.save()
    scenario.send_batch()
    scenario.deployment.wait_for_clock(scenario.watermark)
    scenario.send_batch_and_sleep()
    scenario.servers.send_signal("redis", signal.SIGKILL)
    scenario.servers.run_command("stop", "--only", "redis")
    scenario.servers.run_command("start", "--only", "redis")


def make_event_at(record, name):
    timestamp = record.documented_at
    return EventRecord(case_id=record.case_id, name=name, occurred_at=timestamp, documented_at=timestamp)


def send_gaps_and_tombstones(scenario):
    partition_count = scenario.deployment.connection.partitions

    def send_in_transactions(encoded_records):
        """Interleave aborted transactions, whose stop events would end some cases if they were read."""
        recent_records = scenario.records[: scenario.sent_count][-200:]
        stop_events = [make_event_at(record, "anaesthesia_stop") for record in recent_records[::20]]
        with scenario.deployment.open_transactional_producer() as transactions:
            for index in range(4):
                tombstone = ProducerRecord("vitals", index % partition_count, b"gone", None)
                transactions.send_encoded([*encoded_records[index::4], tombstone], outcome="commit")
                transactions.send(stop_events, outcome="abort")

    scenario.send_batch(send_encoded=send_in_transactions)
    scenario.send_batch()
    wait_until(lambda: scenario.deployment.count_uncommitted_offsets() == 0, "commits to pass the gaps")


STREAM_CLOCK_FAULTS = {
    **{f"kill after {step}": partial(kill_after_step, "cases", step) for step in COMMIT_STEPS},
    **{f"kill after site {step}": partial(kill_after_step, "sites", step) for step in ("outputs", "store")},
    "kill at random": kill_random_worker,
    "join": add_worker,
    "pause past timeout": pause_past_timeout,
    "leave": remove_worker,
    "faust crashes": crash_faust,
    "gaps and tombstones": send_gaps_and_tombstones,
    "kafka restarts": partial(restart_server, "kafka"),
    "kafka killed": kill_kafka,
    "redis restarts": partial(restart_server, "redis"),
    "redis unreachable": suspend_redis,
    "redis full": exhaust_redis_memory,
    "redis flushed": flush_redis,
    "redis flushed with no worker": flush_redis_without_workers,
    "redis old snapshot": restore_old_redis_snapshot,
}
