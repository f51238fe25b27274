"""Recreated topics, idle traffic, and start-up reads that must neither grow with history nor miss a booking."""

import threading
import time
from contextlib import closing, contextmanager

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from orcast.archive.reader import list_daily_files, read_archived_records
from orcast.common.time import DAY, HOUR, to_utc_datetime
from orcast.schemas.records import CaseRecord
from orcast.services.archiver import run_archiver
from orcast.streams.backends.kafka.admin import ensure_topics
from orcast.streams.backends.kafka.log import KafkaLog
from orcast.streams.backends.kafka.retention import compute_required_days
from orcast.streams.backends.redis.snapshot_store import RedisSnapshotStore
from orcast.streams.checkpointed_consumer import CheckpointedConsumer
from orcast.streams.processors.base import ProcessorContext
from orcast.streams.processors.cases import CaseProcessor
from orcast.streams.upcoming_bookings import UpcomingBookingsView
from tests.builders import NOON, SITES, make_booking
from tests.streams.harness import Deployment, wait_until
from tests.streams.helpers import make_router


@pytest.fixture
def single_partition_deployment(tmp_path, small_model):
    with closing(Deployment(tmp_path, small_model, partitions=1)) as deployment:
        yield deployment


@pytest.fixture
def message_log(single_partition_deployment):
    with closing(KafkaLog(single_partition_deployment.connection)) as message_log:
        yield message_log


def send_bookings(message_log, case_ids, **fields):
    with message_log.open_producer() as producer:
        producer.send(*(make_booking(case_id=case_id, **fields) for case_id in case_ids))


def recreate_cases_topic(message_log):
    with closing(KafkaAdminClient(**message_log.codec.build_kafka_options())) as admin:
        admin.delete_topics([message_log.codec.get_topic_name("cases")])
    wait_until(lambda: not message_log.fetch_topic_ids(["cases"]), "the topic to be deleted")
    ensure_topics(message_log.codec)


@pytest.mark.services
def test_archiver_saves_every_message_of_recreated_topic(message_log, tmp_path):
    archive = tmp_path / "archive"
    send_bookings(message_log, "ab")
    run_archiver(message_log, threading.Event(), archive, None, once=True, on_progress=print)
    recreate_cases_topic(message_log)
    send_bookings(message_log, "cdefg")

    run_archiver(message_log, threading.Event(), archive, None, once=True, on_progress=print)

    [path] = list_daily_files(archive, "cases").values()
    assert [record.case_id for record in read_archived_records(path)] == list("abcdefg")


@pytest.mark.services
def test_running_consumer_reads_recreated_topic_exactly_once(message_log):
    case_ids = []

    def poll_until(count):
        def poll_consumer():
            case_ids.extend(record.message.case_id for record in consumer.poll())
            return len(case_ids) >= count

        wait_until(poll_consumer, "the bookings", 60)

    send_bookings(message_log, "ab")
    with closing(CheckpointedConsumer("test", message_log, ["cases"], [])) as consumer:
        poll_until(2)
        recreate_cases_topic(message_log)
        send_bookings(message_log, "cdefg")
        poll_until(7)

    assert case_ids == list("abcdefg")


@contextmanager
def run_bookings_view(message_log):
    view = UpcomingBookingsView(message_log, lambda: NOON, RedisSnapshotStore(message_log.codec))
    stop_event = threading.Event()
    thread = threading.Thread(target=view.consume_until, args=(stop_event.is_set,))
    thread.start()
    try:
        yield view
    finally:
        stop_event.set()
        thread.join()


@pytest.mark.services
def test_restarted_bookings_view_reads_only_new_messages(message_log, single_partition_deployment):
    send_bookings(message_log, ["old"], scheduled_start=to_utc_datetime(NOON + 200 * DAY))
    with run_bookings_view(message_log) as view:
        view.get_records(60)
    single_partition_deployment.delete_records("cases", 0, 1)
    send_bookings(message_log, ["new"], scheduled_start=to_utc_datetime(NOON + DAY))

    with run_bookings_view(message_log) as view:
        assert [record.case_id for record in view.get_records(60)] == ["old", "new"]


@pytest.mark.services
def test_booking_made_long_ago_survives_empty_redis(single_partition_deployment):
    deployment = single_partition_deployment
    booked_at = time.time() - 200 * DAY
    booking = CaseRecord(
        case_id="early",
        room="OR 1",
        documented_at=to_utc_datetime(booked_at),
        scheduled_start=to_utc_datetime(time.time() + HOUR),
    )
    topic, _, key, value = ensure_topics(deployment.connection).build_record(booking)
    with closing(KafkaProducer(**deployment.connection.build_kafka_options())) as producer:
        producer.send(deployment.connection.get_topic_name(topic), value, key, timestamp_ms=int(booked_at * 1000)).get()

    deployment.start_instrumented_worker("wall")

    [update, *_] = wait_until(lambda: deployment.read_messages("updates"), "the case's update", 90)
    assert (update.case_id, update.state) == ("early", "waiting")


@pytest.mark.parametrize("partition_count", [4, 20])
def test_idle_partition_sends_one_watermark_a_minute(model, partition_count):
    context = ProcessorContext(model, SITES, "wall", make_router(partition_count), get_wall_time=lambda: NOON)
    processor = CaseProcessor(context, 0, CaseProcessor.build_initial_checkpoint(context))

    for second in range(1, 600):
        processor.advance_clock(NOON + second)

    assert len(processor.take_pending().watermarks) == 10


@pytest.mark.parametrize(("topic", "expected_days"), [("updates", 30), ("rooms", 30), ("forwarded", 120)])
def test_derived_topics_have_finite_default_retention(topic, expected_days):
    assert compute_required_days(topic, None) == expected_days
