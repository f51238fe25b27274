"""The archive's crash safety, validation and retention, and the `orcast archive` command."""

import base64
import os
import signal
import stat
import subprocess
from collections import Counter
from datetime import UTC, date, datetime, timedelta

import duckdb
import httpx
import pandas
import pytest

import orcast as api
from orcast.archive import writer
from orcast.archive.reader import list_daily_files, read_messages
from orcast.archive.writer import delete_files_before, open_archive
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.schemas.records import CaseRecord, serialize_record
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.simulator.hospital.scheduling import simulate
from orcast.streams.client import Producer
from orcast.streams.topics import ProducerRecord
from tests.builders import NOON, make_booking, make_event
from tests.notify.receivers import find_free_port
from tests.streams.harness import ORCAST_COMMAND, wait_until


class SimulatedCrashError(Exception):
    pass


def count_records(records):
    return Counter(map(serialize_record, records))


def count_archived_records(directory):
    return count_records(api.read_records(directory))


def resume_archiving(directory, messages):
    """Archive `messages` from the committed offset, three per commit."""
    with open_archive(directory, "orcast") as archive:
        committed_offset = archive.offsets[0][2] if archive.offsets else 0
        for start in range(committed_offset, len(messages), 3):
            batch = messages[start : start + 3]
            for message in batch:
                archive.add_message(message)
            archive.commit([("topic", 0, start + len(batch))])


@pytest.mark.parametrize("syncs_before_crash", range(22))
def test_crash_at_any_sync_preserves_each_record_once(tmp_path, monkeypatch, syncs_before_crash):
    records = [make_booking(), *(make_event(f"step {minutes}", minutes) for minutes in range(0, 3000, 400))]
    remaining_syncs = iter(range(syncs_before_crash))

    def sync_or_crash(descriptor):
        if next(remaining_syncs, None) is None:
            file_status = os.fstat(descriptor)
            if stat.S_ISREG(file_status.st_mode):
                os.ftruncate(descriptor, file_status.st_size - 5)
            raise SimulatedCrashError

    with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
        patch.setattr(writer.os, "fsync", sync_or_crash)
        resume_archiving(tmp_path, records)
    if (tmp_path / "archive.json").exists():
        assert count_archived_records(tmp_path) <= count_records(records), "a reader must see only complete commits"
    resume_archiving(tmp_path, records)

    assert count_archived_records(tmp_path) == count_records(records)


def test_second_writer_is_rejected(tmp_path):
    with open_archive(tmp_path, "north"), pytest.raises(OrcastError, match="another `orcast archive`"):
        open_archive(tmp_path, "north").__enter__()


def test_different_prefix_is_rejected(tmp_path):
    with open_archive(tmp_path, "north"):
        pass

    with pytest.raises(OrcastError, match="prefix north"), open_archive(tmp_path, "south"):
        pass


def test_directory_with_other_contents_is_rejected(tmp_path):
    (tmp_path / "other").mkdir()

    with pytest.raises(OrcastError, match="is not empty"), open_archive(tmp_path, "north"):
        pass


def test_unknown_manifest_version_is_rejected(tmp_path):
    (tmp_path / "archive.json").write_text('{"version": 2, "prefix": "north"}')

    with pytest.raises(OrcastError, match="newer release"):
        count_archived_records(tmp_path)


def test_corrupt_file_is_named_in_error(tmp_path):
    resume_archiving(tmp_path, [make_booking()])
    [path] = list_daily_files(tmp_path, "cases").values()
    path.write_bytes(path.read_bytes()[:-9])

    with pytest.raises(OrcastError, match=f"{path.name} is damaged"):
        count_archived_records(tmp_path)


@pytest.fixture(scope="module")
def simulated_records():
    return list(simulate(6, 1))


def fetch_metrics(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    except httpx.TransportError:
        return ""


@pytest.mark.services
def test_archive_command_saves_every_message_across_kill(empty_deployment, simulated_records, tmp_path):
    directory, port = tmp_path / "archive", str(find_free_port())
    noon = to_utc_datetime(NOON)
    messages_by_dataset = {
        "rooms": Room(site="main", room="OR 1", as_of=noon, state="done", turnover_minutes=30),
        "alerts": Alert(id="a", type="stale_feed", state="raised", site="main", as_of=noon, message="Text"),
        "entries": RoomAction(site="main", as_of=noon, action="closed", room="OR 1", by="the desk"),
    }
    command = [*ORCAST_COMMAND, "archive", "--out", directory, "--port", port]

    with Producer(empty_deployment.connection) as producer:
        producer.send(*simulated_records[:200])
        with subprocess.Popen(command, env=empty_deployment.environment) as process:
            try:
                wait_until(lambda: "orcast_archive_saved_total 200.0" in fetch_metrics(port), "the first commit")
                assert "orcast_archive_lag_seconds" in fetch_metrics(port)
                producer.send(*simulated_records[200:400])
            finally:
                process.send_signal(signal.SIGKILL)
        producer.send(*simulated_records[400:], *messages_by_dataset.values())
        producer.mark(noon)
        producer.send_encoded([ProducerRecord("events", 0, None, b"garbage")])
    assert empty_deployment.run_command("archive", "--out", directory, "--once").returncode == 0

    assert count_archived_records(directory) == count_records(simulated_records)
    for dataset, message in messages_by_dataset.items():
        assert list(read_messages(list_daily_files(directory, dataset)[noon.date()], type(message))) == [message]
    [unreadable_path] = list_daily_files(directory, "unreadable").values()
    assert base64.b64decode(pandas.read_json(unreadable_path, lines=True)["base64"][0]) == b"garbage"
    assert all(path.stat().st_mode & 0o077 == 0 for path in (directory, *directory.rglob("*")))


def test_files_with_several_commits_are_readable_by_analysis_tools(simulated_records, tmp_path):
    vitals = [record for record in simulated_records if record.kind == "vitals"][:10]

    resume_archiving(tmp_path, vitals)

    assert duckdb.sql(f"SELECT count(*) FROM '{tmp_path}/vitals/*.jsonl.gz'").fetchall() == [(10,)]
    assert sum(len(pandas.read_json(path, lines=True)) for path in (tmp_path / "vitals").iterdir()) == 10


def make_2020_booking(case_id, month, **fields):
    return CaseRecord(case_id=case_id, id="b", documented_at=datetime(2020, month, 1, tzinfo=UTC), **fields)


def test_early_booking_is_retained_until_its_scheduled_date_expires(tmp_path):
    june = datetime(2020, 6, 1, tzinfo=UTC)
    retained_records = [
        make_2020_booking("future", 1, scheduled_start=june),
        make_2020_booking("retracted", 1, scheduled_start=june),
        make_2020_booking("retracted", 2, retracted=True),
    ]
    expired_records = [
        make_2020_booking("past", 1, scheduled_start=june - timedelta(days=1)),
        make_2020_booking("unscheduled", 3),
    ]
    resume_archiving(tmp_path, [*retained_records, *expired_records])

    deleted_count = delete_files_before(tmp_path, june.date())

    assert deleted_count == 1
    assert count_archived_records(tmp_path) == count_records(retained_records)
    assert {stat.S_IMODE(path.stat().st_mode) for path in list_daily_files(tmp_path, "cases").values()} == {0o600}
    assert delete_files_before(tmp_path, date(2020, 6, 2)) == 2


@pytest.mark.services
def test_old_days_are_deleted_only_with_keep_days_option(empty_deployment, tmp_path):
    directory = tmp_path / "archive"
    old_booking = make_booking().model_copy(update={"documented_at": datetime(2020, 1, 1, tzinfo=UTC)})
    recent_booking = make_booking().model_copy(update={"documented_at": datetime.now(UTC) - timedelta(days=2)})
    with Producer(empty_deployment.connection) as producer:
        producer.send(old_booking, recent_booking)

    empty_deployment.run_command("archive", "--out", directory, "--once")
    assert list(list_daily_files(directory, "cases")) == [date(2020, 1, 1), recent_booking.documented_at.date()]

    empty_deployment.run_command("archive", "--out", directory, "--once", "--keep-days", 30)
    assert count_archived_records(directory) == count_records([recent_booking])
