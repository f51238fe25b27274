"""Parsing and serialization of records, and records files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcast.common.errors import OrcastError
from orcast.schemas.record_files import read_records
from orcast.schemas.records import parse_record, serialize_record
from tests.builders import make_booking, make_event, unordered_records

NOON_TEXT = "2027-03-02T12:00:00-06:00"
EVENT = {"kind": "event", "case_id": "c1", "name": "closing", "occurred_at": NOON_TEXT, "documented_at": NOON_TEXT}
CASE = {"kind": "case", "case_id": "c1", "documented_at": NOON_TEXT}

json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@given(unordered_records)
def test_records_round_trip_through_json(records):
    assert [parse_record(serialize_record(record)) for record in records] == records


@given(
    st.sampled_from([EVENT, CASE]),
    st.dictionaries(st.sampled_from([*EVENT, "id", "retracted", "values", "attributes"]), json_values, max_size=2),
    st.integers(0, 400),
)
def test_corrupted_line_gives_record_or_orcast_error(fields, overrides, length):
    try:
        record = parse_record(json.dumps(fields | overrides)[:length])
    except OrcastError as error:
        assert str(error)
    else:
        assert parse_record(serialize_record(record)) == record


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (EVENT | {"occurred_at": "2027-03-02T12:00:00"}, "occurred_at: .*timezone"),
        (EVENT | {"kind": "note"}, "kind: must be case, event"),
        (EVENT | {"value": float("nan")}, "value: .*finite"),
        (EVENT | {"name": "x" * 201}, "name: .*at most 200"),
        (EVENT | {"version": 2}, "version"),
        (CASE | {"sheduled_minutes": 90}, "sheduled_minutes"),
        (CASE | {"scheduled_minutes": 2881}, "scheduled_minutes.*2880"),
        (CASE | {"note": "x" * 2_000_000}, "longer than 1,000,000"),
    ],
)
def test_validation_error_names_field(fields, message):
    with pytest.raises(OrcastError, match=message):
        parse_record(json.dumps(fields))


def test_validation_error_excludes_value():
    with pytest.raises(OrcastError) as error_info:
        parse_record(json.dumps(CASE | {"note": ["Mrs Example"]}))

    assert "Example" not in str(error_info.value)


def test_export_variations_are_normalized():
    fields = {"Kind": "Case", "CASE_ID": "c1", "documented_at": NOON_TEXT, "site": None, "attributes": {"age": None}}

    assert parse_record(json.dumps(fields)) == make_booking(0)


def test_retraction_needs_only_record_id():
    assert parse_record(json.dumps(CASE | {"kind": "event", "id": 7, "retracted": True})).retracted


def test_windows_encoded_file_is_read(tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_text(f"\n{json.dumps(EVENT)}\n  \n{json.dumps(CASE)}", encoding="utf-8-sig", newline="\r\n")

    assert list(read_records(path)) == [make_event("closing", 0), make_booking(0)]


def test_file_error_names_line_number(tmp_path):
    path = tmp_path / "records.jsonl"
    path.write_text(f"{json.dumps(EVENT)}\n\n{{oops\n")

    with pytest.raises(OrcastError, match=r"records\.jsonl, line 3: not one JSON object"):
        list(read_records(path))


def test_records_file_with_other_suffix_is_rejected(orcast, tmp_path):
    result = orcast("simulate", "--cases", 1, "--out", tmp_path / "r.csv", fails=True)

    assert ".jsonl" in result.output
    assert not list(tmp_path.iterdir())


def test_records_file_has_owner_only_permissions(orcast, tmp_path):
    orcast("simulate", "--cases", 1, "--out", tmp_path / "r.jsonl")

    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("r.jsonl", 0o600)]
