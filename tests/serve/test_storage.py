"""The trimming of the log, the skipping of superseded frames, and backups."""

import shutil
import threading
import time
import zipfile
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.charts.chart import Chart
from orcast.common.errors import OrcastError
from orcast.common.time import DAY, to_utc_datetime
from orcast.schemas.control import Rejection
from orcast.schemas.forecasts import CaseUpdate
from orcast.schemas.records import CaseRecord
from orcast.schemas.wire.avro import encode_message
from orcast.services.archiver import run_archiver
from orcast.services.board.history_filter import HistoryFilter
from orcast.services.serve.backup import create_backup, restore_backup
from orcast.services.serve.data_directory import DataDirectory
from orcast.services.serve.trimming import LogTrimmer
from orcast.streams.backends.sqlite.database import Database
from orcast.streams.backends.sqlite.frame_tags import build_frame_tag, find_current_frames
from orcast.streams.backends.sqlite.worker_backend import SqliteWorkerBackend
from tests.builders import NOON, make_vitals
from tests.serve.builders import make_frame, make_running_case


def send_separately(message_log, messages):
    for message in messages:
        message_log.append_records([message_log.router.build_record(message)])


def trim_log(data, database, message_log, *, is_processed=True, is_archived=True, days_later=1):
    backend = SqliteWorkerBackend(database, message_log)
    if is_processed:
        backend.acknowledge_offsets(0, message_log.end_offsets)
    if is_archived:
        run_archiver(message_log, threading.Event(), data.archive, None, once=True, on_progress=print)
    LogTrimmer(data, database, backend).trim_log(time.time() + days_later * DAY)


def list_offsets(message_log, topic):
    messages, _ = message_log.read_messages(topic, 0)
    return [message.offset for message in messages]


@pytest.mark.parametrize(
    ("progress", "expected_offsets"),
    [({}, [2]), ({"is_processed": False}, [0, 1, 2]), ({"is_archived": False}, [0, 1, 2])],
)
def test_vitals_are_trimmed_only_once_processed_and_archived(data, database, message_log, progress, expected_offsets):
    send_separately(message_log, map(make_frame, range(3)))

    trim_log(data, database, message_log, **progress)

    assert list_offsets(message_log, "vitals") == expected_offsets


def test_trimming_shrinks_file(data, database, message_log):
    message_log.open_producer().send(*[make_frame(0)] * 5_000)
    database.release_free_pages()
    size_before = data.database.stat().st_size

    trim_log(data, database, message_log)

    assert data.database.stat().st_size < size_before / 4


def test_trimming_keeps_rejected_message(data, database, message_log):
    rejection = Rejection(topic="orcast.vitals", partition=0, offset=1, reason="invalid")
    send_separately(message_log, [*map(make_frame, range(4)), rejection])

    trim_log(data, database, message_log)

    assert list_offsets(message_log, "vitals") == [1, 3]


def test_trimming_keeps_booking_until_its_case_is_past(data, database, message_log):
    now = time.time()
    bookings = [
        CaseRecord(case_id=str(index), documented_at=to_utc_datetime(now), scheduled_start=to_utc_datetime(now + delay))
        for index, delay in enumerate([300 * DAY, DAY, DAY])
    ]
    send_separately(message_log, bookings)

    trim_log(data, database, message_log, days_later=200)

    assert list_offsets(message_log, "cases") == [0, 2]


def test_log_is_not_trimmed_during_backup(data, database, message_log):
    send_separately(message_log, map(make_frame, range(3)))

    with data.lock_trimming():
        trim_log(data, database, message_log)

    assert list_offsets(message_log, "vitals") == [0, 1, 2]


frames = st.builds(
    make_vitals,
    st.dictionaries(st.sampled_from(["heart_rate", "spo2"]), st.sampled_from([60.0, 90.0]), min_size=1),
    st.sampled_from([0, 0.25, 0.5, 1, 1.5]),
    st.sampled_from([0, 0.5, 2]),
    case_id=st.sampled_from("ab"),
)


def list_charted_frames(records):
    charts = {case_id: Chart(case_id) for case_id in "ab"}
    for record in records:
        charts[record.case_id].add_record(record)
    return {
        (case_id, names): (minutes.tolist(), rows.tolist())
        for case_id, chart in charts.items()
        for names, minutes, rows in chart.vitals_frames.iter_frames(0, 2 * NOON)
    }


@given(st.lists(frames, max_size=20))
@settings(max_examples=60)
def test_skipping_superseded_frames_does_not_change_charts(records):
    tags = [build_frame_tag(record, now=NOON + 150) for record in records]

    indices = find_current_frames([record.case_id.encode() for record in records], tags)

    assert list_charted_frames(records[index] for index in indices) == list_charted_frames(records)


def test_history_filter_defers_only_earlier_running_updates():
    def encode_update(case_id, state, minute):
        return encode_message(CaseUpdate(case_id=case_id, site="main", state=state, as_of=to_utc_datetime(minute * 60)))

    ended = [encode_update("a", state, index) for index, state in enumerate(["running", "running", "finished"])]
    running = [encode_update("b", "running", minute) for minute in range(2)]
    history_filter = HistoryFilter()

    applied = list(history_filter.filter_messages(ended + running))

    assert applied == [*ended[1:], running[1]]
    assert list(history_filter.deferred_updates) == [ended[0], running[0]]


def test_database_of_newer_release_is_refused(data, database):
    with database.open_transaction(is_durable=False) as connection:
        connection.execute("PRAGMA user_version = 99")

    with pytest.raises(OrcastError, match="schema version 99"):
        Database(data.database)


@pytest.fixture
def backup_path(tmp_path, data, message_log):
    message_log.open_producer().send(*make_running_case())
    run_archiver(message_log, threading.Event(), data.archive, None, once=True, on_progress=print)
    (data.state / "pseudonym.key").write_text("secret")
    create_backup(data, tmp_path / "backup.zip")
    return tmp_path / "backup.zip"


def test_backup_is_private(backup_path):
    assert backup_path.stat().st_mode & 0o777 == 0o600


def test_backup_includes_model(tmp_path, data, database, small_model):
    shutil.copytree(small_model, data.model)
    create_backup(data, tmp_path / "backup.zip")

    restore_backup(tmp_path / "backup.zip", DataDirectory(tmp_path / "new"))

    assert (tmp_path / "new/model/model.json").read_bytes() == (small_model / "model.json").read_bytes()


def test_restore_refuses_directory_with_contents(backup_path, data):
    with pytest.raises(OrcastError, match="is not empty"):
        restore_backup(backup_path, data)


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_damaged_backup_restores_nothing(backup_path, tmp_path, damage):
    content = bytearray(backup_path.read_bytes())
    with closing(zipfile.ZipFile(backup_path)) as backup:
        content[backup.getinfo("log.sqlite").header_offset + 200] ^= 0xFF
    backup_path.write_bytes(content[:-100] if damage == "truncated" else content)

    with pytest.raises(OrcastError, match="is damaged"):
        restore_backup(backup_path, DataDirectory(tmp_path / "new"))

    assert list(tmp_path.glob("new/[!.]*")) == []
