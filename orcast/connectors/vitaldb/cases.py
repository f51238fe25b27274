"""Conversion of VitalDB's clinical table: each row gives a booking and four milestones."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.time import DAY, HOUR
from orcast.connectors.table.reader import read_tables
from orcast.schemas.records import CaseRecord, EventRecord

FIRST_MONDAY = datetime(2024, 1, 1, tzinfo=ZoneInfo("Asia/Seoul"))
CASES_PER_DAY = 40
WORKDAYS_PER_WEEK = 5
WORKDAY_START_SECONDS = 8 * HOUR
WORKDAY_DURATION_SECONDS = 8 * HOUR
WORKING_HOURS_FRACTION = 0.9
MAX_CASE_ID = 1_000_000
BOOKING_LEAD_TIME = timedelta(hours=2)

MILESTONE_COLUMNS = {
    "anestart": "anaesthesia_start",
    "opstart": "procedure_start",
    "opend": "procedure_finish",
    "aneend": "anaesthesia_stop",
}
# Only these columns are read. Outcomes, totals, airways and lines are not known before the case.
FIELD_COLUMNS = {
    "subjectid": "patient_key",
    "opname": "procedure",
    "dx": "diagnosis",
    "department": "service",
    "ane_type": "anaesthesia_type",
}
CATEGORICAL_COLUMNS = ("sex", "optype", "approach", "position", "preop_ecg", "preop_pft")
LABS = ("hb", "plt", "pt", "aptt", "na", "k", "gluc", "alb", "ast", "alt", "bun", "cr")
BLOOD_GASES = ("ph", "hco3", "be", "pao2", "paco2", "sao2")
PREOPERATIVE_COLUMNS = tuple(f"preop_{name}" for name in ("htn", "dm", *LABS, *BLOOD_GASES))
NUMERIC_COLUMNS = ("age", "height", "weight", "bmi", "asa", *PREOPERATIVE_COLUMNS)
REQUIRED_COLUMNS = ("caseid", "subjectid", "opname", *MILESTONE_COLUMNS)


@dataclass(frozen=True, slots=True)
class VitalDbCase:
    """The records of one row. VitalDB's times are seconds from `recording_start`."""

    number: int
    recording_start: datetime
    booking: CaseRecord
    events: list[EventRecord]
    has_negative_duration: bool


def generate_start_time(case_number: int) -> datetime:
    """Generate a synthetic start time from `case_number` alone, so that it is independent of the case's duration."""
    sample_uniform = random.Random(f"vitaldb {case_number}").random
    weeks, weekday = divmod(case_number // CASES_PER_DAY, WORKDAYS_PER_WEEK)
    is_in_working_hours = sample_uniform() < WORKING_HOURS_FRACTION
    second = (
        WORKDAY_START_SECONDS + sample_uniform() * WORKDAY_DURATION_SECONDS
        if is_in_working_hours
        else sample_uniform() * DAY
    )
    return FIRST_MONDAY + timedelta(weeks=weeks, days=weekday, seconds=int(second))


def read_cases(path: Path) -> list[VitalDbCase]:
    """Read the clinical table at `path`, sorted by start time. Raise `OrcastError` for an invalid table or row."""
    cases: dict[int, VitalDbCase] = {}
    for row_number, row in _read_rows(path):
        try:
            case = _parse_case(row)
        except ValidationError as error:
            raise OrcastError(f"{path}, row {row_number}: {format_validation_error(error)}") from None
        except (OrcastError, OverflowError) as error:
            raise OrcastError(f"{path}, row {row_number}: {error}") from None
        if cases.setdefault(case.number, case) != case:
            raise OrcastError(f"{path}, row {row_number}: caseid {case.number} occurs twice, with different values")
    return sorted(cases.values(), key=lambda case: (case.booking.documented_at, case.number))


def _read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    table = read_tables(path, lambda heading: heading.lower() in REQUIRED_COLUMNS)[0]
    names = [heading.lower().replace(" ", "_") for heading in table.headings]
    if missing_columns := [name for name in REQUIRED_COLUMNS if name not in names]:
        raise OrcastError(f"{path} has no column {missing_columns[0]!r}; it must be VitalDB's clinical table")
    if table.misaligned_rows:
        raise OrcastError(f"{path}, row {table.misaligned_rows[0]}: the row has more cells than there are headings")
    for row_number, cells in table.iter_rows():
        yield row_number, {name: cell.removesuffix(".0") for name, cell in zip(names, cells, strict=True) if cell}


def _parse_case(row: dict[str, str]) -> VitalDbCase:
    number = _parse_case_number(row)
    start = generate_start_time(number)
    recording_start = start - timedelta(seconds=_parse_number(row, "anestart"))
    times = {}
    for column, milestone in MILESTONE_COLUMNS.items():
        if column in row:
            times[milestone] = recording_start + timedelta(seconds=_parse_number(row, column))
    return VitalDbCase(
        number=number,
        recording_start=recording_start,
        events=_build_events(str(number), times, start),
        booking=_build_booking(str(number), row, start),
        has_negative_duration=times.get("anaesthesia_stop", start) < start,
    )


def _parse_case_number(row: dict[str, str]) -> int:
    number = _parse_number(row, "caseid")
    if not number.is_integer() or not 0 <= number <= MAX_CASE_ID:
        raise OrcastError(f"caseid must be an integer from 0 to {MAX_CASE_ID:,}")
    return int(number)


def _build_events(case_id: str, times: dict[str, datetime], start: datetime) -> list[EventRecord]:
    # A time before the start is corrupt. It is kept for training to reject, but is documented with the last event so
    # that it does not extend the dataset's time range.
    latest_time = max(times.values())
    return [
        EventRecord(case_id=case_id, name=name, occurred_at=time, documented_at=time if time >= start else latest_time)
        for name, time in times.items()
    ]


def _build_booking(case_id: str, row: dict[str, str], start: datetime) -> CaseRecord:
    if row.get("age") == ">89":
        row = row | {"age": "90"}
    urgency = None
    if "emop" in row:
        urgency = "emergency" if _parse_number(row, "emop") else "elective"
    categories = {name: row[name] for name in CATEGORICAL_COLUMNS if name in row}
    numbers = {name: _parse_number(row, name) for name in NUMERIC_COLUMNS if name in row}
    return CaseRecord.model_validate(
        {
            "case_id": case_id,
            "documented_at": start - BOOKING_LEAD_TIME,
            "urgency": urgency,
            "attributes": categories | numbers,
            **{field: row.get(column) for column, field in FIELD_COLUMNS.items()},
        }
    )


def _parse_number(row: dict[str, str], column: str) -> float:
    try:
        number = float(row[column])
    except (KeyError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise OrcastError(f"{column} must be a plain number, as in 1234.5")
    return number
