"""Import of formatted reports: flags, totals, merged cells, two-row headers and numeric times."""

import tomllib
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest

from orcast.common.time import is_undated
from orcast.connectors.pseudonyms import KEY_VARIABLE, pseudonymize_staff

CLOCK_HEADER = "case,date,wheels in,wheels out\n"
DAY = date(2027, 3, 2)


def format_event_times(result):
    return [timestamp[8:19].replace("T", " ") for timestamp in result.event_times.values()]


def compute_case_minutes(result):
    times = list(map(datetime.fromisoformat, result.event_times.values()))
    return [(stop - start).seconds // 60 for start, stop in zip(times[::2], times[1::2], strict=True)]


@pytest.fixture
def save_sheet(tmp_path):
    def save_workbook(rows, *merged_ranges):
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        for cells in merged_ranges:
            workbook.active.merge_cells(cells)
        workbook.save(tmp_path / "report.xlsx")
        return tmp_path / "report.xlsx"

    return save_workbook


@pytest.mark.parametrize(
    ("heading", "cells"),
    [("Started", "0,1"), ("Finished", "Y,N"), ("Start", "-5,12"), ("Day", "Mon,Tue"), ("Day", "2,3")],
)
def test_column_whose_cells_contradict_heading_is_skipped(import_table, heading, cells):
    first, second = cells.split(",")

    result = import_table(f"case,date,duration,{heading}\na,2027-03-01,25,{first}\nb,2027-03-02,48,{second}\n")

    assert compute_case_minutes(result) == [25, 48]
    assert "(left out: it" in result.output


@pytest.mark.parametrize(
    "total",
    ["OR 1 Total,,265", "Total for OR 1,,265", "Subtotal,2,265", "OR 1,Total,265", ",,265", "All rooms total,2,265"],
)
def test_total_row_is_rejected(import_table, total):
    cases = "OR 1,Total knee,75\nOR 1,Thyroidectomy,190\n{}\nTotal Joints,Thyroidectomy total,25\nOR 2,,70\n"

    result = import_table("Room,Procedure,Duration (min)\n" + cases.format(total) + "Grand Total,,360\n")

    assert compute_case_minutes(result) == [75, 190, 25, 70]
    assert "row 4: the row is a total of other rows" in result.output


@pytest.mark.parametrize(
    "rows",
    [
        ("2310,45", "5,730", "2305,0"),
        ("2310.0,45.0", "5.0,730.0", "2305.0,2400.0"),
        ("231000,4500", "500,73000", "230500,0"),
        ("23.10,0.45", "0.05,7.30", "23.05,0.00"),
        ("23:10,00:45", "00:05,07:30", "23:05,1/1/1900 12:00 AM"),
        ("23:10,00:45", "00:05,07:30", "23:05,2027-03-03"),
        ("0.965277778,0.03125", "0.003472222,0.3125", "0.961805556,1"),
    ],
)
def test_numeric_time_formats_are_parsed_across_midnight(import_table, rows):
    result = import_table(CLOCK_HEADER + "".join(f"{case},2027-03-02,{row}\n" for case, row in enumerate(rows)))

    assert format_event_times(result) == [
        "02 23:10:00",
        "03 00:45:00",
        "02 00:05:00",
        "02 07:30:00",
        "02 23:05:00",
        "03 00:00:00",
    ]


@pytest.mark.parametrize("midnight", [time(0), datetime.fromisoformat("1900-01-01"), timedelta(days=1), 0, 1])
def test_workbook_midnight_representations_are_parsed(import_table, save_sheet, midnight):
    rows = [CLOCK_HEADER.strip().split(","), ["a", DAY, time(8), time(9)], ["b", DAY, time(22, 30), midnight]]

    assert format_event_times(import_table(save_sheet(rows)))[-1] == "03 00:00:00"


def test_zero_after_morning_time_is_rejected_as_ambiguous(import_table):
    result = import_table(CLOCK_HEADER + "a,2027-03-02,730,915\nb,2027-03-02,930,0\n")

    assert "row 3: 'wheels out' could be midnight" in result.output


def test_dropped_cells_are_reported(import_table):
    result = import_table(
        "case,room,age,scheduled start,wheels in,wheels out\n"
        "a,1,50,2027-03-02 08:00,2027-03-02 08:00,2027-03-02 09:00\n"
        "b,#REF!,old,2027-03-02,2027-03-02 10:00,1900-01-01 00:00:00\n"
    )

    assert list(result.bookings) == ["a", "b"]
    for heading in ("room", "age", "scheduled start", "wheels out"):
        assert f"row 3: '{heading}'" in result.output


def test_merged_cell_value_fills_its_range(import_table, save_sheet):
    rows = [
        ["Theatre report"],
        ["Date", "Room", "Start", None, "End"],
        [DAY, "OR 1", None, time(8), time(9)],
        [None, None, None, time(10), time(13)],
    ]

    result = import_table(save_sheet(rows, "A1:E1", "C2:D2", "A3:A4", "B3:B4"))

    assert [booking.room for booking in result.bookings.values()] == ["OR 1", "OR 1"]
    assert format_event_times(result) == ["02 08:00:00", "02 09:00:00", "02 10:00:00", "02 13:00:00"]


def test_merged_heading_spans_date_column_with_time_column(import_table, save_sheet):
    rows = [["Wheels in", None, "Wheels out", None], [DAY, time(22), DAY + timedelta(days=1), time(2)]]

    assert format_event_times(import_table(save_sheet(rows, "A1:B1", "C1:D1"))) == ["02 22:00:00", "03 02:00:00"]


@pytest.mark.parametrize(
    "headings",
    [
        "Case,Date,Scheduled,,Actual,\n,,Start,End,Start,End",
        ",,Scheduled,,Actual,\nCase,Date,Start,End,Start,End",
        "Details,,Scheduled,Scheduled,Wheels,Wheels\nCase,Date,Start,End,In,Out",
        "OR Schedule,,,,,\nCase,Date,Scheduled start,Scheduled end,Start,End",
    ],
)
def test_two_row_header_is_merged(import_table, headings):
    row = "\na,2027-03-02,08:00,09:00,08:10,13:25"
    expected = import_table("case,date,scheduled start,scheduled end,wheels in,wheels out" + row)

    actual = import_table(headings + row)

    assert actual.text == expected.text


@pytest.mark.parametrize(
    ("name", "encoding"), [("Wycięcie wyrostka", "cp1250"), ("Резекция", "cp1251"), ("Ménière shunt", "cp1252")]
)
def test_encoding_is_detected_from_late_non_ascii_row(import_table, name, encoding):
    rows = "".join(f"{case},Hip replacement\n" for case in range(2_000))

    result = import_table(f"case,procedure\n{rows}x,{name}\n".encode(encoding))

    assert result.bookings["x"].procedure == name


def test_out_of_range_readings_are_reported(import_table):
    result = import_table("case,time,HR,SpO2\n1,2027-03-02 08:30,66,-999\n1,2027-03-02 08:31,-1,8388607\n")

    assert [frame.values for frame in result.records] == [{"heart_rate": 66}]
    assert "row 2: its spo2 is outside" in result.output
    assert "1 unusable row left out:\n  row 3" in result.output


def test_overlapping_cases_are_kept_with_warning(import_table):
    intervals = ["08:00,10:30,OR 1", "09:00,11:00,OR 2", "09:45,11:00,OR 1", "11:00,13:00,OR 1"]
    rows = "".join(f"{case},2027-03-02,{interval}\n" for case, interval in enumerate(intervals))

    result = import_table(CLOCK_HEADER.replace("\n", ",room\n") + rows)

    assert len(result.bookings) == 4
    assert "times: rows 2 and 4." in result.output


EXTRA_COLUMNS_CSV = "case,duration,Weight (kg),Pt. Position,Patient Name,MRN\n" + "".join(
    f"{case},60,{case + 40},Prone,Zelda Quux,99887{case}\n" for case in range(6)
)


@pytest.fixture
def template_path(import_table):
    """The mapping template from an import of `EXTRA_COLUMNS_CSV`."""
    return import_table(EXTRA_COLUMNS_CSV).path.with_suffix(".mapping.toml")


def test_mapping_template_summarizes_skipped_columns_without_identifiers(template_path):
    suggestions = template_path.read_text().partition("left out.")[2]

    assert "numbers from 40 to 45" in suggestions and '"Prone"' in suggestions
    assert "Quux" not in suggestions and "99887" not in suggestions


def test_uncommented_suggestions_import_attributes_without_identifiers(import_table, template_path):
    template_path.write_text(template_path.read_text().replace('# "', '"'))

    result = import_table(EXTRA_COLUMNS_CSV, "--mapping", template_path)

    assert len(tomllib.loads(template_path.read_text())["columns"]) == 6
    assert result.bookings["1"].attributes == {"weight_kg": 41, "pt_position": "Prone"}
    assert "Quux" not in result.text and "99887" not in result.text


STAFF_NAMES = ["jsmith2", "Ida Blarg"]
STAFF_IDS = ["S204", "10442", "Surgeon 7"]


@pytest.fixture
def import_surgeons(import_table, tmp_path, monkeypatch):
    """A function that imports `surgeons` with the key file of `user`, and returns their values in the records."""
    monkeypatch.delenv(KEY_VARIABLE, raising=False)

    def import_as_user(surgeons, user):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / user))
        rows = "".join(f"{case},Hip,{surgeon}\n" for case, surgeon in enumerate(surgeons))
        return [booking.surgeon for booking in import_table("case,procedure,surgeon\n" + rows).bookings.values()]

    return import_as_user


def test_staff_ids_are_not_pseudonymized(import_surgeons):
    assert import_surgeons(STAFF_IDS, "first") == STAFF_IDS


def test_staff_pseudonyms_are_stable_for_one_key(import_surgeons):
    assert import_surgeons(STAFF_NAMES, "first") == import_surgeons(STAFF_NAMES, "first")


def test_staff_pseudonyms_depend_on_secret_key(import_surgeons):
    unkeyed_pseudonyms = [pseudonymize_staff(name, key="") for name in STAFF_NAMES]

    pseudonyms = import_surgeons(STAFF_NAMES, "first")
    other_pseudonyms = import_surgeons(STAFF_NAMES, "second")

    assert set(pseudonyms).isdisjoint([*other_pseudonyms, *STAFF_NAMES, *unkeyed_pseudonyms])


def test_key_file_is_private(import_surgeons, tmp_path):
    import_surgeons(STAFF_NAMES, "first")

    assert [path.stat().st_mode & 0o777 for path in (tmp_path / "first" / "orcast").iterdir()] == [0o600]


UNDATED_ROWS = "".join(f"{'Hip' if case < 20 else 'Knee'},{60 + case % 7},P{case % 30}\n" for case in range(40))


@pytest.fixture
def import_undated_rows(import_table, write_toml):
    mapping_path = write_toml('[columns]\nMRN = "patient"')
    return lambda rows: import_table("Procedure,Duration,MRN\n" + rows, "--mapping", mapping_path)


def test_generated_values_do_not_depend_on_other_rows(import_undated_rows):
    original = import_undated_rows(UNDATED_ROWS)

    extended = import_undated_rows("Ankle,50,P99\n" + UNDATED_ROWS)

    assert len(original.bookings) == 40
    assert extended.text.endswith(original.text)


def test_synthetic_dates_are_randomized_by_patient(import_undated_rows):
    result = import_undated_rows(UNDATED_ROWS)

    sorted_bookings = sorted(result.bookings.values(), key=lambda booking: booking.documented_at)
    assert {booking.procedure for booking in sorted_bookings[-10:]} == {"Hip", "Knee"}
    assert len({(booking.patient_key, booking.documented_at) for booking in sorted_bookings}) == 30
    assert all(is_undated(record.documented_at.timestamp()) for record in result.records)


def test_untimed_schedule_keeps_its_rows_unchanged(import_table):
    result = import_table("Room,Procedure,Pinned\n2,Knee,yes\n1,Hip,\n")

    assert [(booking.room, booking.attributes) for booking in result.bookings.values()] == [
        ("2", {"pinned": True}),
        ("1", {}),
    ]


def test_time_column_of_printed_schedule_is_scheduled_start(import_table):
    [booking] = import_table("Date,Time,Procedure\n2027-03-02,07:30,Hip\n").records

    assert booking.scheduled_start.isoformat() == "2027-03-02T07:30:00-06:00"


def test_placeholder_surgeon_is_omitted(import_table):
    [booking] = import_table("Date,Time,Procedure,Surgeon\n2027-03-02,07:30,Hip,TBD\n").records

    assert booking.surgeon is None
