"""Backlogs, catch-up filtering, and a worker's recovery from Kafka, Redis and Schema Registry failures."""

import asyncio
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest
import redis

from orcast.common.time import DAY, to_utc_datetime
from orcast.schemas.control import CatchingUp, LiveModel
from orcast.schemas.records import SPANS
from orcast.schemas.wire.avro import encode_message
from orcast.services.worker.kafka_backend import WorkerContext, connect_redis
from orcast.streams.backends.redis import worker_status
from orcast.streams.client import Producer
from orcast.streams.runtime import lag
from orcast.streams.runtime.catch_up import CatchUpFilter, find_ended_cases
from orcast.streams.runtime.lag import BACKLOG_THRESHOLD_MESSAGES
from orcast.streams.topics import ALL_TOPICS, TopicRouter
from tests.builders import SITES, make_booking, make_event, make_medication, make_vitals, to_timestamp
from tests.streams import fake_registry
from tests.streams.harness import Deployment, LocalServers, wait_until
from tests.streams.outputs import Outputs

START = make_event("anaesthesia_start", 0)
STOP = make_event("anaesthesia_stop", 60, id="stop")
STARTED_CASE = [make_booking(room="OR 1"), START]
BACKLOG = [
    make_vitals({"bis": 40 + second_worker % 9}, second_worker / 60)
    for second_worker in range(4 * BACKLOG_THRESHOLD_MESSAGES)
]


def count_direct_reads(worker):
    return worker.read_metric("orcast_messages_reread_total", stage="cases")


@pytest.mark.services
class TestBacklog:
    @pytest.fixture(scope="class")
    @classmethod
    def deployment(cls, tmp_path_factory, small_model):
        """A deployment whose worker started after `BACKLOG` was sent, and has caught up."""
        with closing(Deployment(tmp_path_factory.mktemp("backlog"), small_model)) as deployment:
            with Producer(deployment.connection) as producer:
                producer.send(*STARTED_CASE, *BACKLOG)
                producer.mark(BACKLOG[-1].documented_at)
            deployment.start_instrumented_worker()
            deployment.wait_for_clock(BACKLOG[-1].documented_at.timestamp())
            wait_until(lambda: deployment.count_uncommitted_offsets() == 0, "the group's offsets to pass the backlog")
            yield deployment

    def test_backlog_is_read_directly(self, deployment):
        assert count_direct_reads(deployment.workers[0]) >= len(BACKLOG)

    def test_outputs_match_replay(self, deployment):
        expected = Outputs.from_replay(STARTED_CASE + BACKLOG, deployment)

        assert Outputs.from_topics(deployment).compare_with(expected) == ([], [])

    def test_rooms_are_published_for_every_minute(self, deployment):
        timestamps = {room.as_of.timestamp() for room in deployment.read_messages("rooms")}

        assert timestamps >= {to_timestamp(minute) for minute in range(34)}

    def test_alerts_are_not_duplicated(self, deployment):
        alerts = deployment.read_messages("alerts")

        assert len({(alert.id, alert.state) for alert in alerts}) == len(alerts)

    def test_live_records_are_delivered_by_faust_after_backlog(self, deployment):
        [worker] = deployment.workers

        def is_delivered_by_faust():
            direct_read_count = count_direct_reads(worker)
            stored_count = deployment.count_stored_offsets("vitals")
            producer.send(make_vitals({"bis": 50}, 40))
            wait_until(lambda: deployment.count_stored_offsets("vitals") > stored_count, "the record to be stored")
            return count_direct_reads(worker) == direct_read_count

        with Producer(deployment.connection) as producer:
            wait_until(is_delivered_by_faust, "Faust to deliver again", timeout_seconds=60)


@pytest.mark.services
def test_records_deleted_before_read_are_reported(deployment):
    vitals_records = [make_vitals({"bis": minute}, minute) for minute in range(1, 10)]
    with Producer(deployment.connection) as producer:
        producer.send(*STARTED_CASE, *vitals_records[:2])
        first_worker = deployment.start_instrumented_worker()
        wait_until(lambda: deployment.count_stored_offsets("vitals") == 2, "the first records")
        assert first_worker.terminate() == 0
        producer.send(*vitals_records[2:])
        deployment.delete_records("vitals", producer.topics.build_record(vitals_records[0]).partition, before=6)
        producer.mark(to_utc_datetime(to_timestamp(9)))
    second_worker = deployment.start_instrumented_worker()
    deployment.wait_for_clock(to_timestamp(9))
    [rejection] = deployment.read_messages("rejected")
    assert rejection.offset == 2 and "deleted 4 messages" in rejection.reason
    assert second_worker.read_metric("orcast_messages_lost_total") == 4
    assert second_worker.find_events("Kafka deleted messages before they were read")[0]["level"] == "error"


@pytest.mark.services
def test_registry_outage_blocks_only_affected_partition(deployment, monkeypatch):
    with fake_registry.serve_registry() as server, Producer(deployment.connection) as producer:
        url = server.url.replace("//", f"//{fake_registry.USER}:{fake_registry.PASSWORD}@")
        registry_encoded = replace(deployment.connection, registry_url=url).encode("events", START)
        blocked_record = producer.topics.build_record(START)._replace(value=registry_encoded)
        other_bookings = [make_booking(case_id=f"other {number}") for number in range(12)]
        other_bookings = [
            record
            for record in other_bookings
            if producer.topics.build_record(record).partition != blocked_record.partition
        ]

        server.is_unavailable = True
        monkeypatch.setenv("ORCAST_SCHEMA_REGISTRY", url)
        worker = deployment.start_instrumented_worker()
        producer.send_encoded([blocked_record])
        assert "Schema Registry" in wait_until(lambda: worker.find_events("A commit failed"), "a failure")[0]["cause"]
        producer.send(*other_bookings)
        wait_until(lambda: deployment.count_stored_offsets("cases") == len(other_bookings), "the other partitions")
        assert deployment.count_stored_offsets("events") == 0

        server.is_unavailable = False
        wait_until(lambda: deployment.count_stored_offsets("events") == 1, "the blocked record")
        assert deployment.read_messages("rejected") == []


@pytest.mark.services
def test_worker_reconnects_after_redis_failover(tmp_path_factory, small_model):
    directory = tmp_path_factory.mktemp("ha")  # a Unix socket's path has a length limit
    address = directory / "primary"
    servers = {name: LocalServers(directory / name) for name in ("old", "new")}
    try:
        ports = {}
        for name, server in servers.items():
            (server.directory / "redis").mkdir(parents=True)
            (server.directory / "redis" / "extra").write_text(f"unixsocket {directory / name}.sock")
            ports[name] = redis.connection.parse_url(server.run_command("start", "--only", "redis")["redis"])["port"]
        address.symlink_to(directory / "old.sock")
        with (
            closing(Deployment(directory, small_model, redis=f"unix://{address}")) as deployment,
            Producer(deployment.connection) as producer,
        ):
            worker = deployment.start_instrumented_worker()
            producer.send(*STARTED_CASE)
            producer.mark(to_utc_datetime(to_timestamp(2)))
            deployment.wait_for_clock(to_timestamp(2))

            address.unlink()
            address.symlink_to(directory / "new.sock")
            redis.Redis("127.0.0.1", ports["old"]).replicaof("127.0.0.1", ports["new"])
            deployment.redis.connection_pool.disconnect()
            producer.mark(to_utc_datetime(to_timestamp(4)))
            deployment.wait_for_clock(to_timestamp(4))
            assert "redis ReadOnlyError" in {failure["cause"] for failure in worker.find_events("A commit failed")}
    finally:
        for server in servers.values():
            server.run_command("stop")


@pytest.mark.services
def test_redis_pool_serves_every_task_at_max_partition_count(empty_deployment):
    router = TopicRouter(empty_deployment.connection, dict.fromkeys(ALL_TOPICS, 128))
    context = WorkerContext(None, SITES, "wall", router, connection=empty_deployment.connection)

    async def ping_concurrently():
        async with await connect_redis(context) as client:
            return await asyncio.gather(*(client.ping() for _ in range(2 * 128)))

    assert all(asyncio.run(ping_concurrently()))


@pytest.mark.parametrize(
    ("events", "has_ended"),
    [
        ([START, STOP], True),
        ([START, STOP, make_event("room_out", 70)], True),
        ([START], False),
        ([START, make_event("anaesthesia_stop", 400)], False),
        ([START, STOP, make_event("anaesthesia_stop", 60, delay_minutes=5, id="stop", retracted=True)], False),
        ([START, STOP, make_event("closing", 60, delay_minutes=5, id="stop")], False),
        ([START, STOP, make_event("anaesthesia_start", 100)], False),
        ([START, STOP, make_event("anaesthesia_start", 10, delay_minutes=90)], False),
    ],
    ids=["ended", "room out", "running", "ended recently", "retracted", "renamed", "id reused", "start charted later"],
)
def test_find_ended_cases_returns_only_cases_whose_last_boundary_is_old_stop(events, has_ended):
    ended_case_ids = find_ended_cases(events, SPANS["anaesthesia"], before=to_timestamp(200))

    assert ended_case_ids == ({START.case_id} if has_ended else set())


def make_raw_message(record, key, days_ago=0):
    return SimpleNamespace(value=encode_message(record), key=key, timestamp=(NOW - days_ago * DAY) * 1000)


NOW = time.time()
VITALS = make_vitals({"bis": 40}, 1)
ACTIVE_MEASUREMENTS = [make_raw_message(VITALS, b"running"), make_raw_message(VITALS, None)]
ENDED_MEASUREMENTS = [make_raw_message(VITALS, b"ended"), make_raw_message(make_medication("propofol", 1), b"ended")]
OLD_MEASUREMENTS = [make_raw_message(VITALS, b"old", days_ago=5)]
BOOKINGS_AND_EVENTS = [make_raw_message(make_booking(), b"ended", days_ago=100), make_raw_message(STOP, b"ended")]


@pytest.mark.parametrize(
    ("topic", "required", "expired"),
    [
        ("vitals", ACTIVE_MEASUREMENTS, ENDED_MEASUREMENTS),
        ("events", BOOKINGS_AND_EVENTS, []),
        ("forwarded", ACTIVE_MEASUREMENTS + BOOKINGS_AND_EVENTS, ENDED_MEASUREMENTS + OLD_MEASUREMENTS),
    ],
    ids=["vitals", "events", "forwarded"],
)
def test_catch_up_filter_drops_only_expired_measurements(topic, required, expired):
    catch_up_filter = CatchUpFilter(frozenset([b"ended"]), NOW)

    assert catch_up_filter.filter_records(topic, required + expired) == required


def test_catch_up_monitor_extrapolates_remaining_time_from_read_rate(monkeypatch, caplog):
    caplog.set_level("INFO", "orcast.service")
    monitor = lag.CatchUpMonitor()

    def update_progress(elapsed_seconds, unread_count):
        monkeypatch.setattr(lag, "time", SimpleNamespace(monotonic=lambda: 100 + elapsed_seconds))
        return monitor.update_progress([SimpleNamespace(lag=unread_count, is_caught_up=False)])

    assert update_progress(0, 9_000) == CatchingUp(read=0, unread=9_000, seconds_left=None)
    assert update_progress(10, 6_000) == CatchingUp(read=3_000, unread=6_000, seconds_left=20)
    assert update_progress(30, 0) is None
    assert caplog.messages == ["Catching up", "Catching up", "Caught up"]


@pytest.mark.services
def test_worker_status_is_none_without_heartbeats(empty_deployment):
    assert worker_status.load_worker_status(empty_deployment.connection) is None


@pytest.mark.services
def test_worker_status_aggregates_heartbeats(empty_deployment):
    connection = empty_deployment.connection
    old_model = LiveModel(id="old", trained_at=to_utc_datetime(to_timestamp(0)))
    new_model = LiveModel(id="new", trained_at=to_utc_datetime(to_timestamp(1)))
    worker_status.save_heartbeat(connection, "a", old_model, CatchingUp(read=1, unread=10, seconds_left=5))
    worker_status.save_heartbeat(connection, "b", new_model, CatchingUp(read=2, unread=20, seconds_left=9))
    worker_status.save_heartbeat(connection, "c", new_model, None)

    status = worker_status.load_worker_status(connection)

    assert status.models == [new_model, old_model]
    assert status.catching_up == CatchingUp(read=3, unread=30, seconds_left=9)
