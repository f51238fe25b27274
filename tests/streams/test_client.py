import json
import random
import re
import socket
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from kafka import KafkaAdminClient

from orcast.common.errors import OrcastError
from orcast.schemas.control import Watermark
from orcast.schemas.record_files import write_records
from orcast.schemas.records import parse_record
from orcast.streams import publish
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.admin import ensure_topics
from orcast.streams.client import Producer, Subscription, subscribe
from orcast.streams.topics import INPUT_TOPICS
from tests.builders import make_booking, make_event, make_vitals, to_timestamp
from tests.streams.harness import REPOSITORY_ROOT, wait_until

pytestmark = pytest.mark.services

RECORDS = [
    record
    for case_id in "abcdef"
    for record in (
        make_booking(-3000, case_id=case_id),
        make_event("anaesthesia_start", 0, case_id=case_id),
        *(make_vitals({"bis": minute}, minute, case_id=case_id) for minute in range(20)),
    )
]
VITALS_RECORDS = [make_vitals({"bis": minute}, minute) for minute in range(9)]


def read_input_partitions(deployment):
    """Return each input partition's messages, including watermarks."""
    messages_by_partition = {}
    with closing(Subscription(*INPUT_TOPICS, from_start=True)) as subscription:
        while not subscription.is_caught_up:
            for raw in subscription.poll_raw(1):
                messages_by_partition.setdefault((raw.topic, raw.partition), []).append(
                    deployment.connection.decode(raw.value)
                )
    return messages_by_partition


def create_topic(deployment, name, **options):
    with closing(KafkaAdminClient(**deployment.connection.build_kafka_options())) as admin:
        admin.create_topics({deployment.connection.get_topic_name(name): options}, wait_for_metadata=True)


@pytest.mark.parametrize("options", [[], ["--speed", 1200, "--skip-quiet"]], ids=["unthrottled", "paced"])
def test_publish_sends_sorted_records_with_valid_watermarks(orcast, empty_deployment, tmp_path, monkeypatch, options):
    monkeypatch.setattr(publish, "RECORDS_PER_WATERMARK", 25)
    write_records(tmp_path / "records.jsonl", random.Random(0).sample(RECORDS, len(RECORDS)))

    started_at = time.monotonic()
    orcast("publish", tmp_path / "records.jsonl", *options)

    assert not options or time.monotonic() - started_at > 19 * 60 / 1200
    partitions = read_input_partitions(empty_deployment).values()
    assert len(partitions) == len(INPUT_TOPICS) * empty_deployment.connection.partitions
    for messages in partitions:
        sort_keys = [
            (message.as_of, 1) if isinstance(message, Watermark) else (message.documented_at, 0) for message in messages
        ]
        assert sort_keys == sorted(sort_keys)
        assert sum(is_watermark for _, is_watermark in sort_keys) > 4
        assert messages[-1].as_of.timestamp() == to_timestamp(19)
    records = [message for messages in partitions for message in messages if not isinstance(message, Watermark)]
    assert sorted(records, key=repr) == sorted(RECORDS, key=repr)


def test_publish_sends_nothing_when_file_has_invalid_line(orcast, empty_deployment, tmp_path):
    path = tmp_path / "records.jsonl"
    write_records(path, RECORDS)
    with path.open("a") as file:
        file.write(json.dumps({"kind": "case", "case_id": "x", "documented_at": "2027-03-02T12:00:00"}))
    output = orcast("publish", path, fails=True).output
    assert f"line {len(RECORDS) + 1}" in output and "timezone" in output
    assert not read_input_partitions(empty_deployment)


def test_subscribe_command_prints_valid_records_only(orcast, empty_deployment):
    with Producer() as producer:
        producer.send(*RECORDS)
        producer.send_encoded([producer.topics.build_record(RECORDS[0])._replace(value=b"\x07junk")])
    topic = empty_deployment.connection.get_topic_name("cases")

    lines = orcast("subscribe", topic, "--from-start", "--until-idle", 0).stdout.splitlines()

    assert sorted(map(parse_record, lines), key=repr) == [record for record in RECORDS if record.kind == "case"]


def test_subscribe_command_lists_topics_for_unknown_name(orcast):
    assert "forecasts, rooms" in orcast("subscribe", "forcasts", fails=True).output


def test_subscribe_starts_at_time_of_call(empty_deployment):
    with Producer() as producer:
        producer.send(make_booking(case_id="old"))
        messages = subscribe("cases", until_idle=60)
        producer.send(make_booking(case_id="new"))

    with closing(messages):
        assert next(messages).case_id == "new"


def test_subscribe_since_skips_earlier_messages(empty_deployment):
    with Producer() as producer:
        producer.send(make_booking(case_id="old"))
        time.sleep(0.01)
        cutoff = datetime.now(UTC)
        producer.send(make_booking(case_id="new"))

    assert [record.case_id for record in subscribe("cases", since=cutoff, until_end=True)] == ["new"]


def test_send_raises_when_broker_rejects_message(empty_deployment):
    create_topic(empty_deployment, "cases", configs={"max.message.bytes": "500"})

    with Producer() as producer, pytest.raises(OrcastError, match="TooLarge"):
        producer.send(make_booking(note="x" * 1000))


def test_new_topics_take_partition_count_of_existing_topic(empty_deployment):
    create_topic(empty_deployment, "vitals", num_partitions=3)

    assert ensure_topics(empty_deployment.connection).partition_count == 3


def test_unequal_partition_counts_raise_error(empty_deployment):
    create_topic(empty_deployment, "vitals", num_partitions=3)
    create_topic(empty_deployment, "events", num_partitions=5)

    with pytest.raises(OrcastError, match=r"equal partition counts.*events has 5"):
        ensure_topics(empty_deployment.connection)


def test_topics_command_warns_of_existing_topic_with_short_retention(orcast, empty_deployment):
    create_topic(empty_deployment, "vitals", num_partitions=4)

    result = orcast("topics")

    assert f"{empty_deployment.connection.get_topic_name('vitals')} keeps: 7 days" in result.stdout
    assert "events keeps: for ever" in result.stdout
    assert "shorter retention than new topics: vitals." in result.stderr


def test_topics_apply_sets_unlimited_retention_by_default(orcast, empty_deployment):
    create_topic(empty_deployment, "vitals", num_partitions=4)

    result = orcast("topics", "--apply")

    assert f"{empty_deployment.connection.get_topic_name('vitals')} keeps: for ever" in result.stdout
    assert not result.stderr


def test_topics_apply_uses_retention_days_except_for_bookings(orcast, empty_deployment, monkeypatch):
    ensure_topics(empty_deployment.connection)
    monkeypatch.setenv("ORCAST_RETENTION_DAYS", "30")

    output = orcast("topics", "--apply").stdout

    assert "vitals keeps: 30 days" in output
    assert "cases keeps: 730 days" in output
    assert "events keeps: 120 days" in output


def test_topics_command_rejects_non_integer_retention_days(orcast, monkeypatch):
    monkeypatch.setenv("ORCAST_RETENTION_DAYS", "a week")

    assert "ORCAST_RETENTION_DAYS must be" in orcast("topics", fails=True).output


@pytest.fixture
def compacted_deployment(empty_deployment):
    create_topic(empty_deployment, "events", configs={"cleanup.policy": "compact,delete"})
    return empty_deployment


def test_compacted_input_topic_is_not_writable(compacted_deployment):
    with pytest.raises(OrcastError, match="events is compacted"):
        ensure_topics(compacted_deployment.connection)
    with Producer() as producer, pytest.raises(OrcastError, match="events is compacted"):
        producer.send(make_event("room_in", 0))


def test_compacted_input_topic_is_readable(compacted_deployment):
    assert compacted_deployment.read_messages("events") == []


def test_topics_apply_disables_compaction(orcast, compacted_deployment):
    orcast("topics", "--apply")

    assert ensure_topics(compacted_deployment.connection).list_partitions("events")


def test_subscription_lag_counts_messages_sent_after_start(empty_deployment):
    with Producer() as producer:
        producer.send(*VITALS_RECORDS[:2])
        with closing(Subscription("vitals")) as subscription:
            producer.send(*VITALS_RECORDS[2:])

            assert subscription.fetch_lag() == 7


def test_subscription_resumed_at_deleted_offset_reports_lost_messages(empty_deployment, caplog):
    with Producer() as producer:
        producer.send(*VITALS_RECORDS[:2])
        with closing(Subscription("vitals")) as first_subscription:
            producer.send(*VITALS_RECORDS[2:])
            saved_offsets = first_subscription.offsets
    empty_deployment.delete_records("vitals", producer.topics.build_record(VITALS_RECORDS[0]).partition, before=5)

    with closing(Subscription("vitals", offsets=saved_offsets)) as subscription:
        messages = wait_until(lambda: subscription.poll(1), "the records")

        assert messages == VITALS_RECORDS[5:]
        assert (subscription.lost_count, subscription.fetch_lag()) == (3, 0)
    assert "deleted 3 messages" in caplog.text


def test_only_committed_transactions_are_read(orcast, empty_deployment, tmp_path):
    with empty_deployment.open_transactional_producer() as transactions:
        transactions.send([make_booking(case_id="aborted")], outcome="abort")
        transactions.send([make_booking(case_id="committed")], outcome="commit")
        transactions.send([make_booking(case_id="aborted last")], outcome="abort")
        transactions.send([make_booking(case_id="unfinished")], outcome=None)
        wait_until(lambda: empty_deployment.read_messages("cases"), "the committed record")
        assert [record.case_id for record in empty_deployment.read_messages("cases")] == ["committed"]
        assert "Wrote 1 records" in orcast("export", "--out", tmp_path / "saved.jsonl").output


def test_unreachable_broker_error_names_address(empty_deployment, monkeypatch):
    build_options = Connection.build_kafka_options
    with socket.socket() as reserved_socket, monkeypatch.context() as patch:
        patch.setattr(
            Connection, "build_kafka_options", lambda self: build_options(self) | {"bootstrap_timeout_ms": 200}
        )
        reserved_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved_socket.getsockname()[1]}"
        with pytest.raises(OrcastError, match=f"{address} .ORCAST_KAFKA"):
            Producer(replace(empty_deployment.connection, kafka=address))


def test_documented_client_example_sends_record(empty_deployment):
    [example] = re.findall(
        r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs" / "reference" / "streams.md").read_text(), re.DOTALL
    )
    exec(example, {})
    assert [record.name for record in empty_deployment.read_messages("events")] == ["anaesthesia_start"]
