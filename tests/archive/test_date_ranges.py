"""Record sources (files, directories and archives) and date ranges, as the entry points accept them."""

import gzip
import json
import tracemalloc
from collections import Counter
from datetime import date, timedelta
from zoneinfo import ZoneInfo

import pytest

import orcast as api
from orcast.archive.reader import list_daily_files
from orcast.archive.writer import open_archive
from orcast.charts import reader
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.config.sites import Site
from orcast.schemas.records import serialize_record
from orcast.simulator.hospital.scheduling import simulate
from orcast.sources.records import RecordSource
from tests.builders import NOON, make_booking, make_event


@pytest.fixture(scope="module")
def records():
    return list(simulate(70, 3, rooms=2))


@pytest.fixture
def archive(tmp_path, records):
    with open_archive(tmp_path / "archive", "orcast") as writer:
        for record in records:
            writer.add_message(record)
        writer.commit([])
    return tmp_path / "archive"


@pytest.fixture
def split_files(tmp_path, records):
    """Two files in one directory, one plain and one gzipped, that together hold `records`."""
    (tmp_path / "parts").mkdir()
    plain_path, gzip_path = tmp_path / "parts" / "first.jsonl", tmp_path / "parts" / "second.jsonl.gz"
    api.write_records(plain_path, records[::2])
    gzip_path.write_bytes(gzip.compress("\n".join(map(serialize_record, records[1::2])).encode()))
    return plain_path, gzip_path


@pytest.fixture
def predict_case_ids(orcast, small_model, tmp_path):
    """A function that runs `orcast predict` with the given arguments, and returns the predicted case ids."""

    def run_predict(*arguments):
        orcast("predict", *arguments, "--model", small_model, "--out", tmp_path / "out.jsonl")
        return {json.loads(line)["case_id"] for line in (tmp_path / "out.jsonl").read_text().splitlines()}

    return run_predict


@pytest.fixture
def selected_day(archive):
    """The archive's second day. Its last vitals file is corrupted, so that reading that file fails the test."""
    vitals_paths = list_daily_files(archive, "vitals")
    vitals_paths[max(vitals_paths)].write_bytes(b"corrupt")
    return list(vitals_paths)[1]


def count_records(records):
    return Counter(map(serialize_record, records))


def test_date_filter_reads_complete_cases_from_nearby_files(archive, records, selected_day):
    room_in_events = [record for record in records if record.kind == "event" and record.name == "room_in"]
    started_ids = {event.case_id for event in room_in_events}
    expected_ids = {event.case_id for event in room_in_events if event.occurred_at.date() == selected_day}

    selected = list(api.read_records(api.between(archive, selected_day, selected_day.isoformat())))

    selected_ids = {record.case_id for record in selected}
    assert expected_ids
    assert selected_ids & started_ids == expected_ids
    assert count_records(selected) == count_records(record for record in records if record.case_id in selected_ids)
    assert count_records(selected) == count_records(api.read_records(api.between(records, selected_day, selected_day)))


def test_parallel_chart_reader_applies_date_filter(archive, selected_day, monkeypatch):
    selection = api.between(archive, selected_day, selected_day)
    expected_ids = {record.case_id for record in api.read_records(selection)}
    monkeypatch.setattr(reader, "BYTES_PER_PROCESS", 1_000)

    assert set(RecordSource(selection, {}, print, {}).read_charts()) == expected_ids


@pytest.fixture
def overnight_selection():
    """A one-day selection of a case that starts on that working day in Chicago, but on the next date in UTC."""
    day = to_utc_datetime(NOON).date()
    return api.between([make_booking(), make_event("room_in", 14 * 60)], day, day)


def test_date_filter_uses_working_day_of_configured_site(overnight_selection):
    sites = {"main": Site(timezone=ZoneInfo("America/Chicago"))}

    assert RecordSource(overnight_selection, sites, print, {}).read_charts()


def test_date_filter_uses_utc_without_settings(overnight_selection):
    with pytest.raises(OrcastError, match=f"no case in the input from {to_utc_datetime(NOON).date()} up to"):
        RecordSource(overnight_selection, {}, print, {}).read_charts()


@pytest.mark.parametrize(
    ("first_day", "last_day", "expected_message"),
    [("03/02/2027", None, "year, month and day"), (date(2027, 3, 2), "2027-03-01", "is after the last")],
)
def test_invalid_date_range_is_rejected(first_day, last_day, expected_message):
    with pytest.raises(OrcastError, match=expected_message):
        api.between([], first_day, last_day)


def test_command_accepts_several_files_or_their_directory(predict_case_ids, split_files, records):
    expected_ids = {record.case_id for record in records}

    assert predict_case_ids(*split_files) == predict_case_ids(split_files[0].parent) == expected_ids


def test_day_options_partition_cases(predict_case_ids, split_files, archive):
    day = min(list_daily_files(archive, "vitals")) + timedelta(days=1)

    later_ids = predict_case_ids(archive, "--first-day", day)
    earlier_ids = predict_case_ids(*split_files, "--last-day", day - timedelta(days=1))

    assert later_ids
    assert earlier_ids
    assert later_ids ^ earlier_ids == predict_case_ids(archive)


@pytest.mark.parametrize("use_directory", [False, True])
def test_output_cannot_overwrite_input(orcast, small_model, split_files, use_directory):
    inputs = [split_files[0].parent] if use_directory else split_files

    result = orcast("predict", *inputs, "--model", small_model, "--out", split_files[0], fails=True)

    assert "named twice" in result.output


def test_skipped_spreadsheet_in_directory_is_reported(tmp_path):
    api.write_records(tmp_path / "march.ndjson", [make_booking()])
    (tmp_path / "april.csv").write_text("Procedure\nKnee\n")
    messages = []

    records = list(api.read_records(tmp_path, say=messages.append))

    assert records == [make_booking()]
    assert "april.csv" in messages[0]


def measure_peak_bytes(read_records):
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_records())
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_date_filter_streams_file_in_bounded_memory(tmp_path, records):
    path = tmp_path / "all.jsonl"
    api.write_records(path, records)
    selection = api.between(path, "2027-03-02")

    full_load_bytes = measure_peak_bytes(lambda: list(api.read_records(path)))
    filtered_bytes = measure_peak_bytes(lambda: api.read_records(selection))

    assert filtered_bytes < full_load_bytes / 3
