"""Property-based tests of the table importer."""

import csv
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from orcast.common.errors import OrcastError
from orcast.connectors.table.importer import validate_tables
from orcast.connectors.table.options import ImportOptions
from orcast.schemas.record_files import read_records

HEADINGS = [
    "case,date,room,procedure,cpt,surgeon,booked time,scheduled start,wheels in,start,end,wheels out,age,asa,status",
    "procedure,room,duration,last case,anesthesia minutes",
    "case,date,time,event,value,documented at,room",
    "case,time,signal,value,unit,hr",
    "case,time,drug,dose,unit,action",
]
PLAUSIBLE_CELLS = [
    *("", "1", "90", "1,5", "1e400", "²", "٣", "120/80", "yes"),
    *("0730", "07:30", "23:59", "24:00", "1:15 PM"),
    *("2022-11-06 01:30", "2022-03-14", "2022-03-14T08:00:00.25+05:30", "3/14/22", "44974.5", "2398-12-31 23:00"),
]
CELLS = st.sampled_from(PLAUSIBLE_CELLS) | st.text("0123456789:/-.,eh TZ+", max_size=12) | st.text(max_size=5)
VALID_CELLS = {"case": "x", "date": "2022-03-14", "time": "2022-03-14 09:00", "wheels in": "07:00", "duration": "60"}
VALID_CELLS |= {"event": "cut", "signal": "hr", "value": "1", "drug": "propofol"}


def import_rows(directory, rows, options):
    with (directory / "table.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    validate_tables([directory / "table.csv"], options, len).write_records(directory / "records.jsonl")
    return directory / "records.jsonl"


@settings(max_examples=300)
@given(st.sampled_from(HEADINGS), st.data())
def test_arbitrary_table_gives_valid_records_or_orcast_error(tmp_path, headings, data):
    headings = headings.split(",")
    changes = data.draw(st.lists(st.dictionaries(st.sampled_from(headings), CELLS, max_size=4), min_size=1, max_size=4))
    rows = [[(VALID_CELLS | overrides).get(heading, "") for heading in headings] for overrides in changes]
    path = None

    with suppress(OrcastError):
        path = import_rows(tmp_path, [headings, *rows], ImportOptions(ZoneInfo("America/Chicago")))
    assume(path)

    assert all(record.case_id for record in read_records(path))


@given(
    st.integers(0, 60 * 24 * 365 * 30),
    st.integers(1, 900),
    st.sampled_from(["America/Chicago", "Europe/Berlin", "Australia/Lord_Howe", "Asia/Kolkata"]),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%d.%m.%y", "%d %b %Y", "%Y%m%d"]),
    st.sampled_from(["%H:%M", "%I:%M %p", "%H%M", "%H:%M:%S"]),
)
def test_formatted_local_times_round_trip(tmp_path, minute, duration_minutes, zone, date_format, clock_format):
    start = datetime(2005, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)
    expected_times = [start, start + timedelta(minutes=duration_minutes)]
    first, last = (timestamp.astimezone(ZoneInfo(zone)) for timestamp in expected_times)
    assume(all(time.replace(fold=0).utcoffset() == time.replace(fold=1).utcoffset() for time in (first, last)))
    rows = [
        ["case", "date", "wheels in", "wheels out"],
        ["x", f"{first:{date_format}}", f"{first:{clock_format}}", f"{last:{clock_format}}"],
    ]
    rows.append(["y", f"{first:{date_format}}", "14:00", "15:00"])

    records = list(read_records(import_rows(tmp_path, rows, ImportOptions(ZoneInfo(zone), dates="day-first"))))

    assert [record.occurred_at for record in records[1:3]] == expected_times
    assert records[0].documented_at < start
