"""The behaviour that every backend must have, tested on SQLite and on Kafka with Redis."""

import asyncio
import time
from contextlib import asynccontextmanager, closing
from types import SimpleNamespace

import pytest
from redis.asyncio import Redis

from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.services.worker.kafka_backend import KafkaWorkerBackend
from orcast.streams.backends.kafka.log import KafkaLog
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.log import SqliteLog
from orcast.streams.backends.sqlite.worker_backend import SqliteWorkerBackend
from orcast.streams.checkpointed_consumer import CheckpointedConsumer
from orcast.streams.state import Checkpoint, FencedError, StateChanges
from tests.builders import make_booking, make_event, make_medication, make_vitals
from tests.streams.harness import Deployment, wait_until

INITIAL_CHECKPOINT = Checkpoint(clock="wall", partition_count=1)
CHECKPOINT = Checkpoint(clock="wall", partition_count=1, offsets={"cases": 7}, now=60.0)


@pytest.fixture(scope="module", params=["sqlite", pytest.param("kafka", marks=pytest.mark.services)])
def backend(request, tmp_path_factory):
    """A log with one partition, and the means to delete its messages and to open its state stores."""
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "sqlite":
        with closing(Database(directory / "log.sqlite")) as database:
            log = SqliteLog(database)

            @asynccontextmanager
            async def open_sqlite_backend():
                yield SqliteWorkerBackend(database, log)

            yield SimpleNamespace(
                log=log, producer=log.open_producer(), delete_before=log.delete_messages, open=open_sqlite_backend
            )
        return
    with closing(Deployment(directory, None, partitions=1)) as deployment:

        @asynccontextmanager
        async def open_kafka_backend():
            async with Redis.from_url(deployment.connection.redis) as redis:
                yield KafkaWorkerBackend(deployment.connection, None, redis)

        with closing(KafkaLog(deployment.connection)) as log, log.open_producer() as producer:
            yield SimpleNamespace(
                log=log,
                producer=producer,
                delete_before=lambda topic, offset: deployment.delete_records(topic, 0, offset),
                open=open_kafka_backend,
            )


def make_events(count):
    return [make_event(f"event {index}", index) for index in range(count)]


def read_messages(subscription, count):
    messages = []
    with closing(subscription):
        wait_until(lambda: messages.extend(subscription.poll(0.05)) or len(messages) >= count, "the messages", 30)
    return messages


def get_end_offsets(log, topic):
    with closing(log.open_subscription(topic)) as subscription:
        return subscription.offsets


def run_with_reader(log, topic, read):
    async def run_read():
        reader = log.create_partition_reader((topic,), 0)
        await reader.start()
        try:
            return await read(reader)
        finally:
            await reader.stop()

    return asyncio.run(run_read())


def run_with_stores(backend, name, use_stores):
    """Call `use_stores` with two stores of the same partition, the first of which has claimed it."""

    async def run_scenario():
        async with backend.open() as worker_backend:
            stores = [worker_backend.create_state_store(name, 0) for _ in range(2)]
            await stores[0].claim_ownership()
            return await use_stores(*stores)

    return asyncio.run(run_scenario())


async def load_entries(store):
    return [entry async for entry in store.iter_entries()]


def test_subscription_reads_only_new_messages_in_order(backend):
    backend.producer.send(make_event("earlier", 0))
    subscription = backend.log.open_subscription("events")
    events = make_events(450)

    backend.producer.send(*events)

    assert subscription.fetch_lag() == 450
    assert read_messages(subscription, 450) == events


def test_subscription_resumes_from_offsets(backend):
    [(topic_partition, start_offset)] = get_end_offsets(backend.log, "events").items()
    events = make_events(5)
    backend.producer.send(*events)

    subscription = backend.log.open_subscription("events", offsets={topic_partition: start_offset + 2})

    assert not subscription.is_caught_up
    assert read_messages(subscription, 3) == events[2:]


def test_subscription_starts_at_send_time(backend):
    backend.producer.send(make_booking(case_id="before"))
    time.sleep(0.01)
    since = to_utc_datetime(time.time())
    backend.producer.send(make_booking(case_id="after"))

    [booking] = read_messages(backend.log.open_subscription("cases", since=since), 1)

    assert booking.case_id == "after"


def test_deleted_messages_are_reported_by_every_reader(backend):
    for index in range(3):
        backend.producer.send(make_medication(f"drug {index}", index))
    full_name = backend.log.codec.get_topic_name("medications")

    backend.delete_before("medications", 2)

    subscription = backend.log.open_subscription("medications", offsets={(full_name, 0): 0})
    assert [message.name for message in read_messages(subscription, 1)] == ["drug 2"]
    assert subscription.lost_count == 2
    result = run_with_reader(
        backend.log, "medications", lambda reader: reader.read_messages({"medications": 0}, {"medications": 3})
    )
    assert result.lost_offsets == {"medications": range(2)}
    with closing(backend.log.open_subscription("medications")) as subscription:
        deleted, retained = subscription.fetch_records([(full_name, 0, 0), (full_name, 0, 2)])
    assert (deleted, retained.offset, retained.key) == (None, 2, b"c1")


def test_partition_reader_reads_range_of_offsets(backend):
    backend.producer.send(*(make_vitals({"heart_rate": 60}, minute) for minute in range(4)))

    async def read_tail(reader):
        return await reader.read_messages({"vitals": 1}, await reader.fetch_end_offsets())

    result = run_with_reader(backend.log, "vitals", read_tail)

    assert [message.offset for message in result.messages["vitals"]] == [1, 2, 3]
    assert result.next_offsets == {"vitals": 4}


def test_consumer_ignores_offsets_of_topic_with_another_id(backend):
    backend.producer.send(*make_events(3))
    [((topic, partition), end_offset)] = get_end_offsets(backend.log, "events").items()
    offsets = [(topic, partition, end_offset)]

    def get_start_offset(topic_ids):
        with closing(CheckpointedConsumer("test", backend.log, ["events"], offsets, topic_ids=topic_ids)) as consumer:
            return consumer.offsets[0][2]

    assert get_start_offset(backend.log.fetch_topic_ids(["events"])) == end_offset
    assert get_start_offset({topic: "the id of a deleted topic"}) == 0


def test_store_returns_latest_fields_after_overwrite_and_delete(backend):
    async def write_twice(store, next_owner):
        first_fields = {"b": {"x": b"1", "y": b"\0"}, "a": {"old": b"2"}, "deleted": {"x": b"3"}}
        await store.write_state(INITIAL_CHECKPOINT, StateChanges(first_fields))
        await store.write_state(CHECKPOINT, StateChanges({"b": {"x": b""}, "a": {"new": b"4"}}, {"a", "deleted"}))
        return await next_owner.load_checkpoint(INITIAL_CHECKPOINT), await load_entries(next_owner)

    checkpoint, entries = run_with_stores(backend, "overwrite", write_twice)

    assert checkpoint == CHECKPOINT
    assert entries == [("a", {"new": b"4"}), ("b", {"x": b"", "y": b"\0"})]


def test_fenced_store_writes_nothing(backend):
    async def write_after_takeover(store, next_owner):
        await next_owner.claim_ownership()
        with pytest.raises(FencedError):
            await store.verify_ownership()
        with pytest.raises(FencedError):
            await store.write_state(CHECKPOINT, StateChanges({"a": {"x": b"1"}}))
        return await next_owner.load_checkpoint(INITIAL_CHECKPOINT), await load_entries(next_owner)

    assert run_with_stores(backend, "fenced", write_after_takeover) == (INITIAL_CHECKPOINT, [])


def test_store_refuses_checkpoint_of_another_clock(backend):
    async def load_as_stream_clock(store, _):
        await store.write_state(CHECKPOINT, StateChanges())
        await store.load_checkpoint(Checkpoint(clock="stream", partition_count=1))

    with pytest.raises(OrcastError, match="is for the wall clock"):
        run_with_stores(backend, "clock", load_as_stream_clock)
