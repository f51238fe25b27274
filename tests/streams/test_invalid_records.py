"""A worker rejects each invalid message with a reason, and processes the valid ones normally."""

import json
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from confluent_kafka import Producer as ConfluentProducer

from orcast.common import limits
from orcast.common.time import to_utc_datetime
from orcast.schemas.control import Rejection
from orcast.schemas.record_files import write_records
from orcast.schemas.wire.avro import encode_message
from orcast.streams.client import Producer
from orcast.streams.topics import ProducerRecord
from tests.builders import make_booking, make_event, make_medication, make_vitals, to_timestamp
from tests.streams.harness import Deployment, wait_until
from tests.streams.helpers import encode_unvalidated
from tests.streams.outputs import Outputs

pytestmark = pytest.mark.services

SECRET = "Zebediah"
MINUTES_PER_YEAR = 525_600
MEMORY_LIMIT_BYTES = 1_500_000_000
MEMORY_LIMIT_CODE = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_LIMIT_BYTES},) * 2)"
MEMORY_LIMITED_LAUNCHER = (sys.executable, "-c", f"{MEMORY_LIMIT_CODE}; import orcast.cli.__main__")

VALID_RECORDS = [
    record
    for case_id in (f"{SECRET} {number}" for number in range(8))
    for record in (
        make_booking(case_id=case_id, note=SECRET, diagnosis=SECRET, patient_key=SECRET, scheduled_minutes=60),
        make_event("anaesthesia_start", 0, case_id=case_id),
        *(make_vitals({"bis": 40 + minute}, minute, case_id=case_id) for minute in range(10)),
        make_medication("sugammadex", 7.5, case_id=case_id),
    )
]
VITALS_RECORD = VALID_RECORDS[2]
INVALID_MESSAGES = [
    (b"", ""),
    (b"\x07\xff" + SECRET.encode(), ""),
    (json.dumps({"kind": "case", "case_id": SECRET, "documented_at": "2027-03-02T12:00:00"}).encode(), ""),
    (b"\xc3\x01" + bytes(20), "unknown schema"),
    (encode_message(VITALS_RECORD)[:-3], "does not match"),
    (encode_unvalidated(VITALS_RECORD, values={"bis": float("nan")}), "values.bis"),
    (
        encode_unvalidated(VITALS_RECORD, values={str(index): 1.0 for index in range(limits.MAX_NAMES_PER_RECORD + 1)}),
        "at most 500",
    ),
    (encode_unvalidated(VALID_RECORDS[0], procedure=SECRET * 1000), "procedure"),
    (encode_message(VITALS_RECORD) + bytes(limits.MAX_RECORD_BYTES), "longer than"),
    (
        encode_message(make_event("anaesthesia_stop", 50 * MINUTES_PER_YEAR, case_id=VITALS_RECORD.case_id)),
        "far in the future",
    ),
    (
        encode_message(
            make_event(
                "anaesthesia_stop",
                50 * MINUTES_PER_YEAR,
                delay_minutes=-50 * MINUTES_PER_YEAR,
                case_id=VITALS_RECORD.case_id,
            )
        ),
        "far in the future",
    ),
    (encode_message(Rejection(topic="t", partition=0, offset=0, reason="r")), "not a record"),
]
EXTRA_EVENTS = [
    make_event("anaesthesia_start", 2, case_id="stop before start"),
    make_event("anaesthesia_stop", 1, delay_minutes=2, case_id="stop before start"),
    make_event("closing", 9, case_id=VITALS_RECORD.case_id),
]


def send_with_librdkafka(connection, records):
    """Send vitals with Confluent's client, which uses a different partitioner and compresses."""
    producer = ConfluentProducer({"bootstrap.servers": connection.kafka, "compression.type": "zstd"})
    for record in records:
        producer.produce(connection.get_topic_name("vitals"), encode_message(record), record.case_id.encode())
    assert producer.flush(60) == 0


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, small_model):
    """A deployment whose worker has processed both the invalid and the valid messages."""
    with closing(Deployment(tmp_path_factory.mktemp("invalid"), small_model)) as deployment:
        deployment.start_worker(launcher=MEMORY_LIMITED_LAUNCHER)
        excess_versions = [
            make_medication("tea", version / 1000, case_id="busy", id="x", dose=version)
            for version in range(limits.MAX_VERSIONS_PER_RECORD + 1)
        ]
        with Producer(deployment.connection) as producer:
            producer.send_encoded([ProducerRecord("events", 0, b"\xff", data) for data, _ in INVALID_MESSAGES])
            producer.send(*excess_versions)
        send_with_librdkafka(deployment.connection, [record for record in VALID_RECORDS if record.kind == "vitals"])
        other_records = [record for record in VALID_RECORDS if record.kind != "vitals"]
        future_booking = make_booking(50 * MINUTES_PER_YEAR, case_id="mistyped")
        path = deployment.directory / "records.jsonl"
        write_records(path, [*other_records, *EXTRA_EVENTS, future_booking])
        assert deployment.run_command("publish", path).returncode == 0

        deployment.wait_for_clock(to_timestamp(9))
        wait_until(lambda: deployment.count_uncommitted_offsets() == 0, "offsets to pass the rejected records")
        yield deployment


@pytest.fixture(scope="module")
def result(deployment):
    """The deployment's observable state, captured before any test sends more records."""
    [worker] = deployment.workers
    return SimpleNamespace(
        clock=deployment.get_clock(),
        forwarded_records=deployment.read_messages("forwarded"),
        outputs=Outputs.from_topics(deployment),
        rejections=deployment.read_messages("rejected"),
        rejection_metric=worker.read_metric("orcast_rejections_total"),
        metrics_text=worker.http_get("metrics").text,
    )


def test_far_future_watermark_does_not_advance_clock(result):
    assert result.clock == to_timestamp(9)


def test_records_on_wrong_partition_are_forwarded(result):
    assert result.forwarded_records


def test_valid_records_match_replay(deployment, result):
    expected = Outputs.from_replay(VALID_RECORDS + EXTRA_EVENTS, deployment)

    assert result.outputs.compare_with(expected) == ([], [])


def test_stop_before_start_raises_stale_case_alert(result):
    alerts = {(alert_type, case_id) for _, alert_type, *_, case_id in result.outputs.alerts}

    assert ("stale_case", "stop before start") in alerts


def test_each_invalid_message_is_rejected_with_cause(deployment, result):
    topic_partition = (deployment.connection.get_topic_name("events"), 0)
    reasons = {
        rejection.offset: rejection.reason
        for rejection in result.rejections
        if (rejection.topic, rejection.partition) == topic_partition
    }

    for offset, (_, cause) in enumerate(INVALID_MESSAGES):
        assert reasons[offset]
        assert cause in reasons[offset]


def test_version_over_limit_is_rejected(result):
    assert sum("1,000 versions" in rejection.reason for rejection in result.rejections) == 1


def test_rejection_metric_counts_rejections(result):
    assert result.rejection_metric == len(result.rejections)


def test_worker_stays_live(deployment):
    assert deployment.workers[0].http_get("live").status_code == 200


def test_diagnostics_contain_no_record_values(deployment, result):
    assert SECRET not in deployment.workers[0].log + repr(result.rejections) + result.metrics_text


def test_every_log_line_is_json(deployment):
    assert all(json.loads(line)["level"] for line in deployment.workers[0].log.splitlines())


@pytest.fixture(scope="module")
def resend_output(deployment, result):
    """Resend the far-future rejections once the stream clock is close enough for one to be accepted."""
    with Producer(deployment.connection) as producer:
        producer.send(make_booking(1.5 * MINUTES_PER_YEAR, case_id="early"))
        producer.mark(to_utc_datetime(to_timestamp(0.9 * MINUTES_PER_YEAR)))
    deployment.wait_for_clock(to_timestamp(0.9 * MINUTES_PER_YEAR))
    output = deployment.run_command("resend", "--reason", "future").stderr
    wait_until(lambda: any(key.endswith(b":early") for key in deployment.list_redis_keys()), "the resent record")
    return output


def test_resend_sends_rejections_that_match_reason(resend_output):
    assert "Sent 4 messages" in resend_output


@pytest.mark.usefixtures("resend_output")
def test_abandoned_cases_are_deleted_from_state_store(deployment):
    state_keys = {key.decode().split(":member:")[1] for key in deployment.list_redis_keys() if b":member:" in key}

    assert state_keys == {"early", "main"}
