"""The watched directory: exports that change, repeat, stall or cannot be read."""

import os
import time
from contextlib import closing

import pytest

from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.schemas.record_files import read_records, write_records
from orcast.services.serve import file_import, watcher
from orcast.services.serve.file_import import FileImporter
from orcast.services.serve.import_state import ImportState
from orcast.services.serve.watcher import FileIntake
from tests.serve.builders import UTC_SITES, format_schedule, get_time_ago, make_running_case


class WatchedDirectory:
    def __init__(self, directory, data, message_log, state):
        self.directory = directory
        self.state = state
        self._data = data
        self._log = message_log
        self.restart()

    def restart(self):
        importer = FileImporter(self._log, self.state, self._data.history, UTC_SITES, {})
        self.intake = FileIntake(importer, self.state, self._data.root / ".imports")

    def write_file(self, name, text, modified_at=None):
        (self.directory / name).write_text(text)
        modified_at = modified_at or time.time()
        os.utime(self.directory / name, (modified_at, modified_at))
        self.scan()

    def scan(self):
        self.intake.scan_directory(self.directory)

    def read_charts(self):
        return build_charts([*self._log.read_recent_messages("cases"), *self._log.read_recent_messages("events")])

    def get_rooms_by_case(self):
        """Return the room of each case that is on the list."""
        bookings = (chart.get_booking(END_OF_TIME) for chart in self.read_charts().values())
        return {booking.case_id: booking.room for booking in bookings if not booking.cancelled}

    def list_missing_cases(self):
        return [(case.case_id, case.is_removed) for case in self.state.list_missing_cases(0)]


@pytest.fixture
def watched(tmp_path, data, message_log, monkeypatch):
    monkeypatch.setattr(watcher, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(file_import, "REMOVAL_DELAY_SECONDS", 0)
    (tmp_path / "in").mkdir()
    with closing(ImportState(data.state / "imports.sqlite")) as state:
        yield WatchedDirectory(tmp_path / "in", data, message_log, state)


def test_repeated_export_sends_nothing_even_after_restart(watched, message_log):
    watched.write_file("list.csv", format_schedule({"a": "OR 1", "b": "OR 2"}))
    watched.restart()

    watched.write_file("list.csv", format_schedule({"a": "OR 1", "b": "OR 2"}))
    watched.write_file("copy.csv", format_schedule({"a": "OR 1", "b": "OR 2"}))

    assert message_log.end_offsets["cases"] == 2


def test_change_and_its_reversal_both_take_effect(watched):
    rooms = []
    for room in ("OR 1", "OR 3", "OR 1"):
        watched.write_file("list.csv", format_schedule({"a": room}))
        rooms.append(watched.get_rooms_by_case()["a"])

    assert rooms == ["OR 1", "OR 3", "OR 1"]


def test_older_export_does_not_undo_newer_one(watched):
    watched.write_file("new.csv", format_schedule({"a": "OR 3", "b": "OR 2"}))

    watched.write_file("old.csv", format_schedule({"a": "OR 1"}), modified_at=time.time() - 600)

    assert watched.get_rooms_by_case() == {"a": "OR 3", "b": "OR 2"}


def test_case_missing_from_newer_export_is_reported_and_cancelled(watched):
    watched.write_file("first.csv", format_schedule({"a": "OR 1", "b": "OR 2"}))

    watched.write_file("second.csv", format_schedule({"a": "OR 1"}))
    watched.scan()

    assert watched.get_rooms_by_case() == {"a": "OR 1"}
    assert watched.list_missing_cases() == [("b", True)]


def test_cancelled_missing_case_returns_when_listed_again(watched):
    for rooms_by_case in ({"a": "OR 1", "b": "OR 2"}, {"a": "OR 1"}, {"a": "OR 1", "b": "OR 2"}):
        watched.write_file("list.csv", format_schedule(rooms_by_case))
        watched.scan()

    assert watched.get_rooms_by_case() == {"a": "OR 1", "b": "OR 2"}
    assert watched.list_missing_cases() == []


def test_started_case_is_reported_but_not_cancelled(watched, message_log):
    watched.write_file("list.csv", format_schedule({"a": "OR 1", "b": "OR 2"}))
    message_log.open_producer().send(make_running_case("b")[1])

    watched.write_file("list.csv", format_schedule({"a": "OR 1"}))
    watched.scan()

    assert "b" in watched.get_rooms_by_case()
    assert watched.list_missing_cases() == [("b", False)]


@pytest.mark.parametrize(
    ("name", "days_ahead"), [("urology.csv", 1), ("ortho.csv", 2)], ids=["another department", "another day"]
)
def test_unrelated_export_cancels_nothing(watched, name, days_ahead):
    watched.write_file("ortho.csv", format_schedule({"a": "OR 1"}))

    watched.write_file(name, format_schedule({"b": "OR 2"}, days_ahead))
    watched.scan()

    assert watched.get_rooms_by_case() == {"a": "OR 1", "b": "OR 2"}


def test_table_cut_within_a_row_is_not_read(watched):
    text = format_schedule({"a": "OR 1", "b": "OR 2"})

    watched.write_file("list.csv", text[:-2])

    assert watched.read_charts() == {}


def test_stalled_writer_cancels_nothing_within_removal_delay(watched, monkeypatch):
    monkeypatch.setattr(file_import, "REMOVAL_DELAY_SECONDS", 600)
    for rooms_by_case in ({"a": "OR 1", "b": "OR 2"}, {"a": "OR 1"}, {"a": "OR 1", "b": "OR 2"}):
        watched.write_file("list.csv", format_schedule(rooms_by_case))
        watched.scan()

        assert "b" in watched.get_rooms_by_case()


@pytest.mark.parametrize(
    ("name", "text", "expected_error"),
    [
        ("list.xlsx", "PK truncated", "list.xlsx"),
        ("list.pdf", "%PDF", "expected a name that ends in .csv"),
        ("list.csv", "\n", "list.csv"),
        (
            "day.jsonl",
            '{"kind":"case","case_id":"a","documented_at":"2100-01-01T00:00:00Z"}\n{"ki',
            "day.jsonl, line 2",
        ),
    ],
)
def test_unreadable_file_is_refused_whole_with_its_cause(watched, name, text, expected_error):
    watched.write_file(name, text)

    assert expected_error in watched.state.get_latest_file().result.error
    assert watched.read_charts() == {}


def test_corrected_time_replaces_earlier_one(watched):
    starts = [get_time_ago(minutes).replace(second=0) for minutes in (50, 40)]
    for start in starts:
        header = "Case ID,Room,Procedure,Scheduled Start,Anaesthesia Start,Anaesthesia Stop\n"
        watched.write_file("log.csv", f"{header}a,OR 1,Knee,{starts[0]:%F %H:%M},{start:%F %H:%M},\n")

    milestones = watched.read_charts()["a"].get_milestones(END_OF_TIME)

    assert milestones["anaesthesia_start"].occurred_time == starts[1].timestamp()


def test_past_cases_go_to_history_and_bypass_log(watched, data):
    past_case = make_running_case("past", elapsed_minutes=10_000)
    write_records(watched.directory / "records.jsonl", past_case + make_running_case("current"))

    watched.scan()

    [history_path] = data.history.iterdir()
    assert list(read_records(history_path)) == past_case
    assert list(watched.read_charts()) == ["current"]
