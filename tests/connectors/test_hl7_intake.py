"""Batch processing, future timestamps and pending entries in `MessageIntake`."""

import json
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from prometheus_client import REGISTRY

from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.common.errors import OrcastError
from orcast.connectors.hl7 import intake as intake_module
from orcast.connectors.hl7.migrations import _SCHEMA_V1
from orcast.connectors.hl7.state import Hl7StateStore
from orcast.connectors.pseudonyms import compute_pseudonym
from tests.connectors.hl7_intake import make_intake, parse_ack_codes, process_messages
from tests.connectors.hl7_messages import make_booking_message, make_milestone_message, make_oru, make_siu


@pytest.fixture
def state():
    with closing(Hl7StateStore()) as state:
        yield state


@pytest.fixture
def clock(monkeypatch):
    """A fake wall clock. `now` starts at noon UTC on the day before the test messages' date."""
    clock = SimpleNamespace(now=datetime(2027, 3, 1, 12, tzinfo=UTC))
    monkeypatch.setattr(
        intake_module, "time", SimpleNamespace(time=lambda: clock.now.timestamp(), monotonic=time.monotonic)
    )
    return clock


def get_dropped_count(cause):
    return REGISTRY.get_sample_value("orcast_hl7_dropped_entries_total", {"cause": cause})


def test_rejected_message_is_rolled_back_without_affecting_batch(state):
    sent_records = []
    partly_invalid = make_booking_message("c2") + "OBX|1|DTM|In Room||soon\r"

    acks = process_messages(
        make_intake(state, sent_records.extend),
        make_booking_message(),
        partly_invalid,
        make_milestone_message("In Room", "0800"),
    )

    assert parse_ack_codes(acks) == ["AA", "AE", "AA"]
    assert [record.case_id for record in sent_records] == ["c1", "c1"]
    assert state.get_case("c2") is None


def raise_kafka_error(records):
    raise OrcastError("Kafka is unavailable")


def test_kafka_outage_rejects_whole_batch(state):
    intake = make_intake(state, raise_kafka_error)
    message = make_booking_message()

    acks = process_messages(intake, message, message, make_booking_message("c2"))

    assert parse_ack_codes(acks) == ["AR"] * 3
    assert intake.is_failing


def test_batch_resent_after_kafka_outage_is_stored(state):
    send_records = Mock(side_effect=raise_kafka_error)
    intake = make_intake(state, send_records)
    message = make_booking_message()
    batch = [message, message, make_booking_message("c2")]
    process_messages(intake, *batch)
    sent_records = []
    send_records.side_effect = sent_records.extend

    acks = process_messages(intake, *batch)

    assert parse_ack_codes(acks) == ["AA"] * 3
    assert [record.case_id for record in sent_records] == ["c1", "c2"]
    assert not intake.is_failing


def test_record_rejected_by_kafka_does_not_block_rest_of_batch(state):
    def send_records(records):
        if any(record.case_id == "c2" for record in records):
            raise OrcastError("too large")

    batch = [make_booking_message(f"c{number}") for number in range(5)]

    acks = process_messages(make_intake(state, send_records), *batch)

    assert parse_ack_codes(acks) == ["AA", "AA", "AR", "AA", "AA"]


@pytest.mark.parametrize("lead_time", [timedelta(minutes=4), timedelta(hours=5), timedelta(days=365)], ids=str)
@pytest.mark.parametrize("should_restart", [False, True])
def test_future_dated_message_does_not_override_later_message(state, clock, lead_time, should_restart):
    def format_header_time(shift):
        return f"{clock.now + shift:%Y%m%d%H%M%S%z}"

    sent_records = []
    intake = make_intake(state, sent_records.extend)
    process_messages(intake, make_booking_message(time=format_header_time(timedelta(minutes=-10))))
    if should_restart:
        intake = make_intake(state, sent_records.extend)
    process_messages(
        intake,
        make_siu("S14", format_header_time(lead_time), "AIL|1||^OR 5", "OBX|1|DTM|In Room||202703010530", f25="Booked"),
    )
    process_messages(
        intake, make_siu("S15", format_header_time(timedelta(minutes=-1)), "OBX|1|DTM|In Room||202703010530||||||D")
    )
    chart = build_charts(sent_records)["c1"]

    for timestamp in (clock.now.timestamp() + 1, END_OF_TIME):
        assert (chart.get_booking(timestamp).room, chart.get_booking(timestamp).cancelled) == ("OR 5", True)
        assert chart.get_milestones(timestamp) == {}


def test_entirely_future_dated_feed_keeps_its_timestamps(state, clock):
    sent_records = []

    process_messages(
        make_intake(state, sent_records.extend), make_siu("S15", "0700"), make_booking_message(time="0600")
    )

    assert [(record.cancelled, f"{record.documented_at:%d %H}") for record in sent_records] == [(True, "02 07")] * 2


def test_undated_message_uses_arrival_time(state, clock):
    sent_records = []

    process_messages(make_intake(state, sent_records.extend), make_booking_message().replace("202703020600", ""))

    assert sent_records[0].documented_at == clock.now


def test_pending_entries_over_limit_are_dropped(state, clock, caplog, monkeypatch):
    monkeypatch.setattr("orcast.connectors.hl7.state.MAX_PENDING_ENTRIES", 3)
    initial_count = get_dropped_count("limit")
    intake = make_intake(state, list)

    acks = process_messages(intake, *(make_oru(f"080{minute}") for minute in range(5)))
    intake.delete_expired()

    assert parse_ack_codes(acks) == ["AA"] * 5
    assert get_dropped_count("limit") - initial_count == 2
    assert "Dropped 2 acknowledged entries at the limit" in caplog.text


def test_pending_entries_expire_after_twelve_hours(state, clock, caplog):
    initial_count = get_dropped_count("expired")
    intake = make_intake(state, list)
    process_messages(intake, *(make_oru(f"080{minute}") for minute in range(3)))
    clock.now += timedelta(hours=13)

    intake.delete_expired()

    assert get_dropped_count("expired") - initial_count == 3
    assert "Dropped 3 acknowledged entries that matched no case in 12 hours" in caplog.text


def test_pending_entry_from_schema_v1_matches_case_after_migration(tmp_path):
    draft = {"kind": "vitals", "values": {"heart_rate": 61.0}, "occurred_at": "2027-03-02T08:05:00-06:00"}
    occurred = datetime.fromisoformat(draft["occurred_at"]).timestamp()
    draft["documented_at"] = draft["occurred_at"]
    with closing(sqlite3.connect(tmp_path / "state")) as connection, connection:
        connection.executescript(f"{_SCHEMA_V1}; INSERT INTO salt VALUES ('s'); PRAGMA user_version = 1")
        row = ("main/or4", compute_pseudonym("998877", "s"), occurred, 4e9, json.dumps(draft))
        connection.execute("INSERT INTO held VALUES (NULL, ?, ?, ?, ?, ?)", row)
    sent_records = []

    with closing(Hl7StateStore(tmp_path / "state")) as state:
        process_messages(
            make_intake(state, sent_records.extend),
            make_booking_message(),
            make_milestone_message("In Room", "0800", "0810"),
        )

    assert (sent_records[-1].case_id, sent_records[-1].values) == ("c1", {"heart_rate": 61})
