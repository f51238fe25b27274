"""Runs real workers as processes against Kafka and Redis, for the tests, `make chaos` and the benchmarks."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import redis
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from prometheus_client.parser import text_string_to_metric_families

from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.admin import ensure_topics
from orcast.streams.client import subscribe
from orcast.streams.topics import ALL_TOPICS, INPUT_TOPICS, INTERNAL_TOPICS
from tests.streams import fault_injection

REPOSITORY_ROOT = Path(__file__).parents[2]
SETTINGS = '[sites.main]\ntimezone = "America/Chicago"\nshift_ends = ["15:00", "17:00"]\n'
ORCAST_COMMAND = (sys.executable, "-m", "orcast.cli")
_HTTP = httpx.Client(trust_env=False, timeout=30)


def wait_until(condition, description, timeout_seconds=240):
    """Poll `condition` and return its first truthy result. `description` completes "timed out waiting for"."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.1)
    return result


class LocalServers:
    """A private Kafka and Redis in `directory`, which a test may stop and start."""

    def __init__(self, directory):
        self.directory = directory

    def run_command(self, *arguments):
        command = [sys.executable, REPOSITORY_ROOT / "scripts" / "services", *arguments, "--folder", self.directory]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        return {name.removeprefix("ORCAST_").lower(): value for name, value in (line.split("=") for line in lines)}

    def send_signal(self, server, signal_number):
        os.kill(int((self.directory / server / "pid").read_text()), signal_number)


class ForkedProcess:
    """An instrumented command that starts quickly from a fork server. It has the interface of `subprocess.Popen`."""

    def __init__(self, arguments, environment, log_path):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["orcast.services.worker.process", "orcast.services.board.service", "orcast.services.serve.process"]
        )
        self._process = context.Process(
            target=fault_injection.run_forked, args=(arguments, environment, log_path), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, f"the process did not exit within timeout={timeout}"
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def kill(self):
        self._process.kill()


class WorkerProcess:
    """A running worker, with access to its log events, probes and metrics."""

    def __init__(self, command, environment, log_path, serves_http=True, directory=REPOSITORY_ROOT):
        self._log_path = log_path
        command = [*map(str, command), *(["--port", "0"] if serves_http else [])]
        with log_path.open("w") as file:
            if tuple(command[: len(fault_injection.LAUNCHER)]) == fault_injection.LAUNCHER:
                self.process = ForkedProcess(command[len(fault_injection.LAUNCHER) :], environment, log_path)
            else:
                self.process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, cwd=directory)

    @property
    def log(self):
        return self._log_path.read_text()

    def find_events(self, name):
        lines = (json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == name]

    def http_get(self, path):
        assert self.process.poll() is None, f"the worker has exited:\n{self.log}"
        for event in self.find_events("Serving health and metrics")[-1:]:
            with suppress(httpx.TransportError):
                return _HTTP.get(f"http://127.0.0.1:{event['port']}/{path}")
        return httpx.Response(599)

    def is_ready(self):
        return self.http_get("ready").status_code == 200

    def wait_until_ready(self):
        wait_until(self.is_ready, "the worker to be ready")
        return self

    def read_metric(self, name, **labels):
        samples = (
            sample
            for family in text_string_to_metric_families(self.http_get("metrics").text)
            for sample in family.samples
        )
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    @property
    def assigned_partitions(self):
        return [[], *(event["cases"] for event in self.find_events("Assigned"))][-1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(120)


class TransactionalProducer:
    """A producer that sends in transactions."""

    def __init__(self, connection):
        self.router = ensure_topics(connection)
        self._producer = KafkaProducer(**connection.build_kafka_options(), transactional_id=connection.prefix)
        self._producer.init_transactions()

    def send(self, records, outcome):
        self.send_encoded(map(self.router.build_record, records), outcome)

    def send_encoded(self, encoded_records, outcome):
        """Send in one transaction. `outcome` is "commit", "abort", or None to leave the transaction open."""
        self._producer.begin_transaction()
        for topic, partition, key, value in encoded_records:
            self._producer.send(self.router.codec.get_topic_name(topic), value, key, partition=partition)
        self._producer.flush()
        if outcome == "commit":
            self._producer.commit_transaction()
        elif outcome == "abort":
            self._producer.abort_transaction()

    def close(self):
        self._producer.close(timeout=1)


class Deployment:
    """A unique prefix on the environment's servers, or on those given as `kafka=` and `redis=`."""

    def __init__(self, directory, model_directory, **connection):
        servers = Connection(**connection) if "kafka" in connection else Connection.from_environment()
        self.connection = replace(servers, prefix=f"test-{uuid.uuid4().hex[:12]}", **connection)
        self.directory = directory
        self.model_directory = model_directory
        self.workers = []
        self.settings_path = directory / "settings.toml"
        self.settings_path.write_text(SETTINGS)
        self.redis = redis.Redis.from_url(self.connection.redis)

    @property
    def environment(self):
        names = ("kafka", "redis", "prefix", "partitions")
        return os.environ | {f"ORCAST_{name.upper()}": str(getattr(self.connection, name)) for name in names}

    def run_command(self, *arguments):
        return subprocess.run(
            [*ORCAST_COMMAND, *map(str, arguments)], env=self.environment, capture_output=True, text=True
        )

    def start_worker(self, clock="stream", model=None, launcher=ORCAST_COMMAND, serves_http=True):
        command = [
            *launcher,
            "worker",
            "--model",
            model or self.model_directory,
            "--config",
            self.settings_path,
            "--clock",
            clock,
        ]
        log_path = self.directory / f"worker-{len(self.workers)}.log"
        self.workers.append(WorkerProcess(command, self.environment, log_path, serves_http))
        return self.workers[-1]

    def start_instrumented_worker(self, clock="stream", model=None):
        """Start a worker that starts quickly, and obeys the control files of `fault_injection`."""
        return self.start_worker(clock, model, launcher=(*fault_injection.LAUNCHER, self.directory))

    def read_messages(self, *topics):
        return list(subscribe(*topics, from_start=True, until_end=True, connection=self.connection))

    def open_transactional_producer(self):
        return closing(TransactionalProducer(self.connection))

    def delete_records(self, topic, partition, before):
        """Delete the offsets below `before`, as retention does."""
        with closing(KafkaAdminClient(**self.connection.build_kafka_options())) as admin:
            admin.delete_records({TopicPartition(self.connection.get_topic_name(topic), partition): before})

    def list_redis_keys(self):
        return list(self.redis.scan_iter(f"{self.connection.prefix}:*", count=10_000))

    def load_checkpoints(self, processor_name):
        keys = (
            f"{self.connection.prefix}:{processor_name}:{partition}:checkpoint"
            for partition in range(self.connection.partitions)
        )
        return [json.loads(self.redis.hget(key, "checkpoint") or "{}") for key in keys]

    def count_stored_offsets(self, topic):
        """Return the sum of the case processors' checkpointed offsets in `topic`."""
        return sum(checkpoint.get("offsets", {}).get(topic, 0) for checkpoint in self.load_checkpoints("cases"))

    def has_stored_every_record(self):
        topics = (*INPUT_TOPICS, "forwarded")
        partitions = range(self.connection.partitions)
        topic_partitions = [
            TopicPartition(self.connection.get_topic_name(topic), partition)
            for topic in topics
            for partition in partitions
        ]
        stored_count = sum(map(self.count_stored_offsets, topics))
        with closing(KafkaAdminClient(**self.connection.build_kafka_options())) as admin:
            return stored_count == sum(
                end.offset for end in admin.list_partition_offsets(dict.fromkeys(topic_partitions, -1)).values()
            )

    def get_clock(self, include_rooms=True):
        """Return the time up to which all forecasts and alerts, and optionally rooms, are sent and stored."""
        site_checkpoints = self.load_checkpoints("sites")
        checkpoints = self.load_checkpoints("cases")
        if checkpoints[0].get("clock") == "wall":
            # A partition that owns no site gets no watermarks, and stores no checkpoint.
            site_checkpoints = [checkpoint for checkpoint in site_checkpoints if checkpoint.get("marks")] or [{}]
        checkpoints += site_checkpoints
        if include_rooms and checkpoints[0].get("clock") == "stream":
            checkpoints += self.load_checkpoints("rooms")
        return min(checkpoint.get("now") or 0 for checkpoint in checkpoints)

    def wait_for_clock(self, timestamp):
        def has_reached():
            assert any(worker.process.poll() is None for worker in self.workers), self.workers[-1].log
            return self.get_clock() >= timestamp

        wait_until(has_reached, "the workers' clock")

    def count_uncommitted_offsets(self):
        """Return the consumer group's total lag."""
        topic_partitions = [
            TopicPartition(self.connection.get_topic_name(topic), partition)
            for topic in INPUT_TOPICS + INTERNAL_TOPICS
            for partition in range(self.connection.partitions)
        ]
        with closing(KafkaAdminClient(**self.connection.build_kafka_options())) as admin:
            end_offsets = admin.list_partition_offsets(dict.fromkeys(topic_partitions, -1))
            committed = admin.list_group_offsets(self.connection.prefix)[self.connection.prefix]
        return sum(
            end_offsets[topic_partition].offset
            - (committed[topic_partition].offset if topic_partition in committed else 0)
            for topic_partition in topic_partitions
        )

    def close(self):
        for worker in self.workers:
            worker.kill()
        with suppress(redis.ConnectionError):
            for key in self.list_redis_keys():
                self.redis.delete(key)
        with closing(KafkaAdminClient(**self.connection.build_kafka_options())) as admin:
            admin.delete_topics([self.connection.get_topic_name(name) for name in ALL_TOPICS], raise_errors=False)
