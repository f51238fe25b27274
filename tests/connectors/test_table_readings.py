"""Readings of a table that are checked against its data, and the account of its rows."""

import re
from datetime import date, datetime
from zoneinfo import ZoneInfo

import pytest
import xlsxwriter

import orcast as api
from orcast.common.errors import OrcastError
from orcast.common.names import build_name_key
from orcast.config.sites import Site
from orcast.connectors.pseudonyms import pseudonymize_staff
from orcast.connectors.table.importer import validate_tables
from orcast.connectors.table.options import ImportOptions
from orcast.connectors.table.reader import FileContent
from tests.connectors.typed_lists import DAY, generate_typed_list, save_typed_list, save_workbook

UTC = ZoneInfo("UTC")
LIST_HEADER = "Date,Room,Time,Procedure,Notes\n"


def read_table(source, **options):
    """Return the bookings, the HH:MM times of the events by name, and the summary of a path or CSV text."""
    source = FileContent("table.csv", source.encode()) if isinstance(source, str) else source
    tables = validate_tables([source], ImportOptions(UTC, **options), len)
    bookings, times = [], {}
    for record in tables.iter_records():
        if record.kind == "case":
            bookings.append(record)
        else:
            times.setdefault(record.name, []).append(f"{record.occurred_at:%H:%M}")
    return bookings, times, tables.summary


def number_groups(values):
    return [values.index(value) for value in values]


@pytest.mark.parametrize("seed", range(120))
def test_typed_list_gives_clean_bookings_or_names_cause(tmp_path, seed):
    typed_list = generate_typed_list(seed)
    path = save_typed_list(typed_list, tmp_path, as_workbook=seed % 3 == 0)
    if typed_list.error_cause:
        with pytest.raises(OrcastError, match=typed_list.error_cause):
            read_table(path, purpose="bookings")
        return

    bookings, times, summary = read_table(path, purpose="bookings")

    expected = typed_list.bookings
    assert [
        (
            int(re.search(r"\d+", booking.room)[0]),
            60 * booking.scheduled_start.hour + booking.scheduled_start.minute,
            booking.scheduled_minutes,
            booking.procedure,
            booking.cancelled,
        )
        for booking in bookings
    ] == [(case.room, case.start_minute, case.minutes, case.procedure, case.is_cancelled) for case in expected]
    for name in ("room", "surgeon"):
        assert number_groups([getattr(booking, name) for booking in bookings]) == number_groups(
            [getattr(case, name) for case in expected]
        )
    assert ({booking.scheduled_start.date() for booking in bookings}, times, summary.unusable_rows) == ({DAY}, {}, [])


@pytest.mark.parametrize(
    "headings",
    [
        "Saal Beginn,OP Beginn,OP Ende,Saal Ende",
        "Case start,Surgery start,Surgery end,Case end",
        "Wheels in,Incision,Operation finished,Into recovery",
        "Brought through,Surgery start,Surgery end,Taken away",
    ],
)
def test_outermost_times_are_the_rooms(headings):
    rows = "2026-05-04,1,08:02,08:31,09:40,09:52\n2026-05-04,1,10:11,10:35,12:03,12:17\n"

    _, times, _ = read_table(f"Date,Room,{headings}\n{rows}")

    first_times = [times[name][0] for name in ("room_in", "procedure_start", "procedure_finish", "room_out")]
    assert first_times == ["08:02", "08:31", "09:40", "09:52"]


def test_time_that_overlaps_next_patient_is_not_room_out():
    rows = "2026-05-04,1,08:02,09:40,10:29\n2026-05-04,1,10:11,12:03,12:51\n"

    _, times, summary = read_table("Date,Room,Wheels in,Surgery end,Back on ward\n" + rows)

    assert "room_out" not in times
    assert "'Back on ward'" in summary.warnings[0]


def test_recovery_times_follow_room_out():
    _, times, _ = read_table("Date,Wheels in,Wheels out,PACU In,PACU Out\n2026-05-04,08:00,09:00,09:04,10:10\n")

    assert (times["room_out"], times["recovery_in"], times["recovery_out"]) == (["09:00"], ["09:04"], ["10:10"])


def test_two_possible_room_exits_are_refused():
    rows = "2026-05-04,1,08:02,09:40,09:47,09:52\n2026-05-04,1,10:11,12:03,12:08,12:17\n"

    with pytest.raises(OrcastError, match="'Awake' and 'Gone' could both be room_out"):
        read_table("Date,Room,Wheels in,Surgery end,Awake,Gone\n" + rows)


def test_log_on_12_hour_clock_is_refused():
    with pytest.raises(OrcastError, match="AM and PM"):
        read_table("Date,Room,Wheels in,Wheels out\n2026-05-04,1,8:02,11:40\n2026-05-04,1,1:10,3:20\n")


def test_time_range_gives_start_and_booked_minutes():
    [booking], _, _ = read_table(LIST_HEADER + "2027-03-03,1,08:00-10:15,Hip,\n")

    assert (booking.scheduled_start.isoformat(), booking.scheduled_minutes) == ("2027-03-03T08:00:00+00:00", 135)


def test_following_case_stays_ahead_of_next_timed_case():
    rows = "2027-03-03,1,08:00,Hip,300\n2027-03-03,1,TF,Knee,60\n2027-03-03,1,11:00,Hand,60\n"

    bookings, _, _ = read_table("Date,Room,Time,Procedure,Booked\n" + rows)

    assert [f"{booking.scheduled_start:%H:%M}" for booking in bookings] == ["08:00", "10:59", "11:00"]


@pytest.mark.parametrize(
    ("remark", "is_cancelled"),
    [("pt cancelled", True), ("Unwell - CXL", True), ("do not cancel", False), ("cancelled last week", False)],
)
def test_remark_about_cancellation_is_reported_without_quoting_it(remark, is_cancelled):
    [booking], _, summary = read_table(LIST_HEADER + f"2027-03-03,1,08:00,Hip,{remark}\n")

    assert booking.cancelled == is_cancelled
    assert "'Notes'" in summary.warnings[0]
    assert remark not in summary.warnings[0]


@pytest.mark.parametrize(
    ("heading", "cell"), [("Case outcome", "Parked"), ("Cancelled by patient?", "Y"), ("Performed", "N")]
)
def test_column_that_may_mark_cancellations_is_named(heading, cell):
    _, _, summary = read_table(f"Date,Room,Time,Procedure,{heading}\n2027-03-03,1,08:00,Hip,{cell}\n")

    assert heading in summary.warnings[0]


@pytest.mark.parametrize("cell", ["8h", "08h00", "8.00 Uhr", "0800", "8 am"])
def test_scheduled_time_of_day_is_not_a_duration(cell):
    [booking], _, _ = read_table(f"Date,Scheduled time,Procedure\n2027-03-03,{cell},Hip\n")

    assert (booking.scheduled_start.hour, booking.scheduled_minutes) == (8, None)


def test_blank_room_is_not_filled_in_list_sorted_by_time():
    rows = [("OR 1", "08:00"), ("OR 2", "08:00"), ("", "09:00"), ("OR 1", "10:00"), ("", "11:00"), ("OR 2", "12:00")]

    bookings, _, _ = read_table(LIST_HEADER + "".join(f"2027-03-03,{room},{start},Hip,\n" for room, start in rows))

    assert [booking.room or "" for booking in bookings] == [room for room, _ in rows]


def test_booked_and_actual_columns_are_durations():
    [booking], times, _ = read_table("Service,booked,actual\nEyes,60,70\n")

    assert (booking.scheduled_minutes, list(times)) == (60, ["room_in", "room_out"])


def test_unknown_status_is_named():
    _, _, summary = read_table("Date,Room,Time,Procedure,Status\n2027-03-03,1,08:00,Hip,Parked\n")

    assert "row 2: 'Status' has an unknown status ('Parked')" in summary.warnings[0]


def test_partly_struck_cell_keeps_its_case_with_warning(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "list.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row("A1", ["Date", "Time", "Procedure"])
        sheet.write_row("A2", ["2027-03-03", "08:00"])
        sheet.write_rich_string("C2", workbook.add_format({"font_strikeout": True}), "Left", " Right hip")

    [booking], _, summary = read_table(tmp_path / "list.xlsx")

    assert not booking.cancelled
    assert "struck through" in summary.warnings[0]


@pytest.mark.parametrize("heading", ["Booked minutes", "Scheduled start", "Incision", "Surgeon", "Wheels out"])
def test_invalid_optional_cell_keeps_its_case(heading):
    cells = {
        "Booked minutes": "60",
        "Scheduled start": "08:00",
        "Incision": "08:20",
        "Surgeon": "S1",
        "Wheels out": "09:00",
    }
    rows = [",".join(["2026-05-04,08:01", *row.values()]) for row in (cells, cells | {heading: "#VALUE!"})]

    bookings, _, summary = read_table("\n".join([",".join(["Date,Wheels in", *cells]), *rows]))

    assert len(bookings) == 2
    assert summary.unusable_cells[0].startswith(f"row 3: {heading!r}")


def test_merged_case_spans_all_its_procedures():
    rows = "x,2026-05-04,Hip,08:00,08:20,09:00,11:00\nx,2026-05-04,Graft,08:00,09:10,10:45,11:00\n"

    _, times, summary = read_table("Case,Date,Procedure,Wheels in,Incision,Procedure end,Wheels out\n" + rows)

    assert (times["procedure_start"], times["procedure_finish"]) == (["08:20"], ["10:45"])
    assert "1 merged" in summary.row_counts


def test_rebooked_case_keeps_its_cancellation():
    rows = "x,2026-05-04,15:00,,Cancelled\nx,2026-05-05,08:00,08:05,Done\n"

    bookings, _, _ = read_table("Case,Date,Scheduled start,Wheels in,Status\n" + rows)

    assert [(booking.case_id, booking.cancelled) for booking in bookings] == [("x (2)", True), ("x", False)]


def test_id_column_that_identifies_cases_is_selected():
    bookings, _, _ = read_table("Case ID,Log ID,Date,Wheels in\nv,a,2026-05-04,08:00\nv,b,2026-05-05,09:00\n")

    assert [booking.case_id for booking in bookings] == ["a", "b"]


TWO_HOSPITALS_CSV = "{},Date,Room,Wheels in,Wheels out\n" + "".join(
    f"{hospital},2026-05-04,OR 1,{times}\n" for hospital in ("East", "West") for times in ("08:00,10:00", "10:30,13:00")
)


@pytest.mark.parametrize("heading", ["Campus", "Trust unit"])
def test_column_that_resolves_overlaps_separates_rooms(heading):
    bookings, _, summary = read_table(TWO_HOSPITALS_CSV.format(heading))

    assert {booking.room for booking in bookings} == {"East OR 1", "West OR 1"}
    assert heading in summary.warnings[0]


def test_column_with_configured_site_names_is_the_site():
    sites = dict.fromkeys(("east", "west"), Site(timezone=UTC))

    bookings, _, _ = read_table(TWO_HOSPITALS_CSV.format("Campus"), sites=sites)

    assert {(booking.site, booking.room) for booking in bookings} == {("east", "OR 1"), ("west", "OR 1")}


def test_swapped_date_cells_are_repaired(tmp_path):
    rows = [["Date", "Wheels in"], [datetime.fromisoformat("2026-12-05"), "08:00"], ["5/13/2026", "08:00"]]

    bookings, _, _ = read_table(save_workbook(tmp_path / "log.xlsx", Log=rows))

    assert [booking.documented_at.date() for booking in bookings] == [date(2026, 5, 12), date(2026, 5, 13)]


def test_date_order_that_keeps_days_near_is_selected():
    bookings, _, _ = read_table("Date,Wheels in\n" + "".join(f"05/0{day}/2026,08:00\n" for day in (4, 5, 6)))

    assert {booking.documented_at.month for booking in bookings} == {5}


def test_sheets_named_by_weekday_are_separate_days(tmp_path):
    rows = [["Case", "Room", "Time", "Procedure"], [1, "OR 1", "08:00", "Hip"]]

    bookings, _, _ = read_table(save_workbook(tmp_path / "week.xlsx", Wed=rows, Thursday=rows), day=DAY)

    assert [booking.scheduled_start.day for booking in bookings] == [3, 4]


def test_undated_sheets_for_one_room_are_refused(tmp_path):
    rows = [["Room", "Time", "Procedure"], ["OR 1", "08:00", "Hip"]]

    with pytest.raises(OrcastError, match="sheet Final has no date"):
        read_table(save_workbook(tmp_path / "list.xlsx", Draft=rows, Final=rows), purpose="bookings")


def test_web_page_named_as_workbook_is_refused():
    with pytest.raises(OrcastError, match=r"HTML.*save it as \.xlsx"):
        read_table("<html><table><tr><td>Room</td></tr></table></html>")


def test_surgeon_keeps_code_that_model_knows():
    known_code = pseudonymize_staff("Dr Lee")

    [booking], _, _ = read_table(
        "Procedure,Surgeon\nHip,Dr. Lee\n", is_known_staff=lambda role, code: code == known_code
    )

    assert booking.surgeon == known_code


@pytest.mark.parametrize(
    ("first", "second", "is_same"), [("OR 01", "or-1", True), ("1.2", "12", False), ("OR 1", "OR 10", False)]
)
def test_name_key_ignores_only_formatting(first, second, is_same):
    assert (build_name_key(first) == build_name_key(second)) == is_same


def test_plan_names_cases_without_ids_by_room_and_position(model, tmp_path):
    (tmp_path / "list.csv").write_text(LIST_HEADER + "2027-03-03,OR 6,10:00,Hip,\n2027-03-03,OR 6,08:00,Knee,\n")
    (tmp_path / "sites.toml").write_text('[sites.main]\ntimezone = "UTC"\n')

    plan = api.plan(tmp_path / "list.csv", model, config=tmp_path / "sites.toml", say=len)

    assert {case["case_id"]: case["procedure"] for case in plan["cases"]} == {"OR 6 #1": "Knee", "OR 6 #2": "Hip"}


@pytest.mark.reference
def test_sample_lists_equal_the_clean_list(reference_data):
    def describe_day(path):
        bookings, _, _ = read_table(path, purpose="bookings")
        active = [booking for booking in bookings if not booking.cancelled and booking.scheduled_start.date() == DAY]
        return [(booking.room, booking.procedure, booking.surgeon, booking.scheduled_minutes) for booking in active]

    directory = reference_data.parent / "inputs"

    lists = [describe_day(path) for path in directory.glob("list-*.xlsx")]

    assert lists == [describe_day(directory / "list-clean.xlsx")] * 11
    assert len(lists[0]) == 10


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "turnover_minutes", "overtime_hours"),
    [("cut-as-room", 21.5, 4.37), ("two-hospitals", 30.5, 4.42), ("room-once", 22, 3.85), ("room-heading", 27.5, 3.58)],
)
def test_sample_log_gives_expected_review(reference_data, name, turnover_minutes, overtime_hours):
    directory = reference_data.parent / "inputs"

    site = api.review(directory / f"{name}.csv", config=directory / "sites.toml", say=len)["sites"]["main"]

    assert (site["turnover_median_minutes"], round(site["overtime_hours"], 2)) == (turnover_minutes, overtime_hours)
