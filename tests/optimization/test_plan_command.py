"""`orcast plan` and `orcast.plan`, on records and on schedulers' spreadsheets."""

import json
from datetime import datetime

import openpyxl
import pytest

from orcast import OrcastError
from orcast import plan as plan_day
from orcast.simulator.hospital import simulate
from tests.optimization.builders import BOOKINGS_CSV
from tests.site_builders import (
    parse_local_datetime,
)

SETTINGS_TOML = '[sites.main]\ntimezone = "America/Chicago"\nshift_ends = ["15:00"]\n'
UNDATED_CSV = BOOKINGS_CSV.replace("Date,", "").replace("2027-03-03,", "")
NOON = parse_local_datetime("12:00", "2027-03-01")


def get_assignments(plan):
    return [(case["case_id"], case["room"], case["expected_start"], case["ready_by"]) for case in plan["cases"]]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plan_inputs")
    (directory / "sites.toml").write_text(SETTINGS_TOML)
    (directory / "bookings.csv").write_text(BOOKINGS_CSV)
    return directory


@pytest.fixture(scope="module")
def call_plan(model, input_directory):
    """A function that calls `orcast.plan` on records or on CSV text."""

    def call_plan(bookings, **options):
        if isinstance(bookings, str):
            (input_directory / "list.csv").write_text(bookings)
            bookings = input_directory / "list.csv"
        return plan_day(bookings, model, config=input_directory / "sites.toml", say=lambda message: None, **options)

    return call_plan


@pytest.fixture(scope="module")
def arguments(small_model, input_directory):
    return [
        "plan",
        input_directory / "bookings.csv",
        "--model",
        small_model,
        "--config",
        input_directory / "sites.toml",
    ]


@pytest.fixture(scope="module")
def command_output(orcast, arguments, tmp_path_factory):
    """The output directory and the standard output of one run of the command."""
    directory = tmp_path_factory.mktemp("plan_output") / "plan"
    return directory, orcast(*arguments, "--out", directory).stdout


@pytest.fixture(scope="module")
def records():
    """Two days in three rooms."""
    return list(simulate(22, 3, rooms=3))


@pytest.fixture(scope="module")
def morning_records(records):
    return [record for record in records if record.documented_at <= NOON]


@pytest.fixture(scope="module")
def noon_plan(call_plan, records):
    return call_plan(records, date="2027-03-01", at="12:00")


def test_command_json_equals_api_result(command_output, call_plan):
    directory, _ = command_output

    plan = json.loads((directory / "plan.json").read_text())

    assert plan == call_plan(BOOKINGS_CSV)
    assert (plan["version"], plan["date"], len(plan["cases"])) == (1, "2027-03-03", 5)
    assert plan["moves"][0]["to_room"] == "OR 2"


def test_plan_files_are_readable_only_by_owner(command_output):
    directory, _ = command_output

    assert {path.stat().st_mode & 0o077 for path in directory.glob("plan.*")} == {0}


def test_command_prints_summary(command_output):
    directory, stdout = command_output

    assert json.loads((directory / "plan.json").read_text())["summary"] in stdout


def test_workbook_has_local_times(command_output):
    directory, _ = command_output

    headings, first_row, *_ = openpyxl.load_workbook(directory / "plan.xlsx")["Cases"].values

    assert dict(zip(headings, first_row, strict=True))["Patient ready by"].hour == 7


def test_workbook_has_no_formulas(command_output):
    directory, _ = command_output

    sheet = openpyxl.load_workbook(directory / "plan.xlsx")["Cases"]

    assert "f" not in {cell.data_type for row in sheet for cell in row}


def test_html_escapes_procedure_names(command_output):
    directory, _ = command_output

    html = (directory / "plan.html").read_text()

    assert "&lt;img" in html
    assert "<img" not in html


def test_unknown_pin_fails_without_output(orcast, arguments, tmp_path):
    result = orcast(*arguments, "--pin", "c9", "--out", tmp_path / "plan", fails=True)

    assert "cannot pin 'c9'" in result.output
    assert not (tmp_path / "plan").exists()


def test_start_column_is_used_as_scheduled_start(call_plan):
    plan = call_plan(BOOKINGS_CSV.replace("Scheduled start", "Start"))

    assert get_assignments(plan) == get_assignments(call_plan(BOOKINGS_CSV))


def test_undated_list_uses_date_option(call_plan):
    plan = call_plan(UNDATED_CSV, date="2027-03-03")

    assert get_assignments(plan) == get_assignments(call_plan(BOOKINGS_CSV))


def test_undated_list_without_date_option_raises_error(call_plan):
    with pytest.raises(OrcastError, match="has no dates"):
        call_plan(UNDATED_CSV)


def test_pinned_column_prevents_moves(call_plan):
    header, *rows = BOOKINGS_CSV.splitlines()

    plan = call_plan("\n".join([f"{header},Pinned", *(f"{row},x" for row in rows)]))

    assert plan["moves"] == []


def test_invalid_row_is_reported_in_notes(call_plan):
    notes = call_plan(BOOKINGS_CSV.replace("13:00", "soon"))["notes"]

    assert any("missing from this plan: row 4" in note for note in notes)


def test_at_option_ignores_later_records(call_plan, noon_plan, morning_records):
    assert noon_plan == call_plan(morning_records, at=NOON)


def test_started_cases_keep_their_rooms(noon_plan):
    started_cases = [case for case in noon_plan["cases"] if case["state"] in ("running", "finished")]

    assert {case["state"] for case in started_cases} == {"running", "finished"}
    assert all(case["room"] == case["booked_room"] for case in started_cases)


def test_ready_times_of_unstarted_cases_are_not_in_past(noon_plan):
    unstarted_cases = [case for case in noon_plan["cases"] if case["state"] not in ("running", "finished")]

    assert all(datetime.fromisoformat(case["ready_by"]) >= NOON for case in unstarted_cases)


def test_day_in_progress_defaults_to_time_of_latest_record(call_plan, noon_plan, morning_records):
    assert call_plan(morning_records)["as_of"] == noon_plan["as_of"]


def test_past_day_is_planned_as_of_before_first_case(call_plan, records):
    first_start = min(
        record.documented_at for record in records if record.kind == "event" and record.name == "anaesthesia_start"
    )
    expected = call_plan([record for record in records if record.documented_at < first_start])

    plan = call_plan(records, date="2027-03-01")

    assert get_assignments(plan) == get_assignments(expected)
    assert "This day is over" in plan["notes"][0]
    assert plan.cases.column("state").unique().to_pylist() == ["waiting"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"date": "2027-04-01"}, "no bookings for 2027-04-01"),
        ({"date": "tomorrow"}, "not a day"),
        ({"at": "noon"}, "not a time"),
        ({"date": "2027-03-03", "at": "2027-03-05T10:00"}, "is after the end of the working day 2027-03-03"),
        ({"max_moves": 99}, "max_moves must be from 0 to 20"),
        ({"closed": ["OR 9"]}, "cannot close 'OR 9'"),
    ],
)
def test_invalid_option_raises_error(call_plan, options, message):
    with pytest.raises(OrcastError, match=message):
        call_plan(BOOKINGS_CSV, **options)
