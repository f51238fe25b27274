"""Redis under Sentinel or as a cluster, brokers with restrictions, and the Faust internals that orcast overrides."""

import asyncio
import inspect
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import faust
import pytest
import redis
from aiokafka import AIOKafkaConsumer
from faust.transport.drivers import aiokafka as driver
from kafka.errors import IncompatibleBrokerVersion, PolicyViolationError

from orcast.common.errors import OrcastError
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka import admin, faust_app
from orcast.streams.backends.redis.clients import create_async_client, create_client, reject_cluster
from tests.notify.receivers import find_free_port
from tests.streams.harness import wait_until

CONNECTION = Connection("127.0.0.1:9092")


@contextmanager
def run_redis(directory, config, *arguments):
    """Run a Redis server with the additional `config`, and yield its port."""
    port = find_free_port()
    config_path = directory / f"{port}.conf"
    config_path.write_text(f'bind 127.0.0.1\nport {port}\ndir "{directory}"\n{config}\n')

    def is_ready():
        with suppress(redis.ConnectionError), redis.Redis("127.0.0.1", port, retry=None) as client:
            return client.ping()

    with subprocess.Popen(["redis-server", config_path, *arguments], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_ready, "Redis")
            yield port
        finally:
            process.kill()


@pytest.mark.services
def test_clients_follow_primary_that_sentinel_names(tmp_path):
    async def write_before_and_after_switch():
        client = create_async_client(connection)
        await client.set("key", "old")
        sentinel.execute_command("SENTINEL REMOVE Main")
        sentinel.execute_command(f"SENTINEL MONITOR Main 127.0.0.1 {new_port} 1")
        await client.connection_pool.disconnect()  # as a worker does after any Redis error
        await client.set("key", "new")
        await client.aclose()

    with (
        run_redis(tmp_path, "") as old_port,
        run_redis(tmp_path, "") as new_port,
        run_redis(tmp_path, f"sentinel monitor Main 127.0.0.1 {old_port} 1", "--sentinel") as sentinel_port,
    ):
        sentinel = redis.Redis("127.0.0.1", sentinel_port)
        connection = Connection(CONNECTION.kafka, "redis://Main/2", redis_sentinels=f"127.0.0.1:{sentinel_port}")

        asyncio.run(write_before_and_after_switch())

        assert redis.Redis("127.0.0.1", old_port, db=2).get("key") == b"old"
        assert create_client(connection).get("key") == b"new"


@pytest.mark.services
def test_redis_cluster_is_rejected(tmp_path):
    with run_redis(tmp_path, f"cluster-enabled yes\ncluster-port {find_free_port()}") as port:
        redis.Redis("127.0.0.1", port).execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
        client = create_async_client(Connection(CONNECTION.kafka, f"redis://127.0.0.1:{port}"))

        with pytest.raises(OrcastError, match="is a Redis Cluster"):
            asyncio.run(reject_cluster(client, "orcast"))


def test_topic_is_created_with_default_retention_if_broker_rejects_it():
    created_topics = []

    def create_topics(specs, raise_errors):
        codes = {name: PolicyViolationError.errno if spec.get("configs") else 0 for name, spec in specs.items()}
        created_topics.extend(name for name, code in codes.items() if code == 0)
        return {"topics": [{"name": name, "error_code": code} for name, code in codes.items()]}

    errors = admin._create_topics(SimpleNamespace(create_topics=create_topics), CONNECTION, ["cases"], 1)

    assert (errors, created_topics) == ({}, ["orcast.cases"])


def test_broker_without_describe_configs_is_usable():
    def describe_configs(resources, config_filter):
        raise IncompatibleBrokerVersion

    client = SimpleNamespace(describe_configs=describe_configs)

    assert admin._find_compaction_errors(client, CONNECTION, ["cases"]) == {}


def test_idle_time_is_within_limit_of_event_hubs():
    settings = faust_app.build_faust_settings(CONNECTION)
    idle_times = [settings[f"{client}_connections_max_idle_ms"] for client in ("consumer", "producer")]
    idle_times += [CONNECTION.build_kafka_options()["connections_max_idle_ms"]]

    assert max(idle_times) < 240_000


@pytest.mark.parametrize(
    ("owner", "name", "expected_parameters"),
    [
        (driver.AIOKafkaConsumerThread, "_create_worker_consumer", ["transport"]),
        (driver.AIOKafkaConsumerThread, "_fetch_records", ["consumer", "active_partitions", "timeout", "max_records"]),
        (driver.Consumer, "_new_consumer_thread", []),
        (driver.Consumer, "_filter_committable_offsets", ["tps"]),
        (driver.Consumer, "_should_commit", ["tp", "offset"]),
        (driver.Producer, "_ensure_producer", []),
        (faust.App, "_new_transport", []),
    ],
)
def test_private_faust_method_is_unchanged(owner, name, expected_parameters):
    assert list(inspect.signature(getattr(owner, name)).parameters) == ["self", *expected_parameters]


def test_aiokafka_reads_isolation_level_when_it_starts():
    assert "self._isolation_level" in inspect.getsource(AIOKafkaConsumer.start)
