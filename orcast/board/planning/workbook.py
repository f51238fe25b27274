"""Exports a plan as an Excel workbook."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from orcast.optimization.advice import Advice
from orcast.optimization.plans import Plan, PlannedCase, PlannedRoom
from orcast.presentation.workbooks import Sheet, build_workbook, get_time_format

Row = dict[str, Any]

_STATE_LABELS = {
    "waiting": "To do",
    "running": "Running",
    "finished": "Finished",
    "overdue": "Long overdue",
    "needs_room": "Needs a room",
}


def build_plan_workbook(plan: Plan) -> bytes:
    """Return the .xlsx bytes of `plan`, with worksheets for its cases, moves, rooms, bookings, staffing and notes."""
    cases = {case.case_id: case for case in plan.cases}
    booking_rows = [
        {
            "Case": booking.case_id,
            "Procedure": cases[booking.case_id].procedure,
            "Booked minutes": booking.scheduled_minutes,
            "Better minutes": booking.suggested_minutes,
            "8 in 10 take from": booking.low_minutes,
            "8 in 10 take up to": booking.high_minutes,
        }
        for booking in plan.wrong_bookings
    ]
    staffing_rows = [
        {
            "From": interval.shift_end,
            "Until": interval.until,
            "Rooms to staff": interval.rooms,
            "Rooms expected at first": interval.expected_rooms,
        }
        for interval in plan.staffing
    ]
    made_at = f", made at {plan.made_at.astimezone(ZoneInfo(plan.timezone)):%Y-%m-%d %H:%M}" if plan.made_at else ""
    notes = (f"Plan for {plan.site} on {plan.date}{made_at}. Nothing has been booked.", plan.summary, *plan.notes)
    sheets = {
        "Cases": [_build_case_row(case) for case in plan.cases],
        "Moves": [_build_move_row(move, cases[move.case_id]) for move in plan.moves]
        or [{"Moves": "Nothing to change"}],
        "Rooms": [_build_room_row(room) for room in plan.rooms],
        "Wrong bookings": booking_rows,
        "Staffing": staffing_rows,
        "Notes": [{"Notes": note} for note in notes],
    }
    return build_workbook({name: _build_sheet(rows, plan.timezone) for name, rows in sheets.items() if rows})


def _build_case_row(case: PlannedCase) -> Row:
    return {
        "Case": case.case_id,
        "Procedure": case.procedure,
        "State": _STATE_LABELS[case.state],
        "Booked room": case.booked_room,
        "Room": case.room,
        "Scheduled start": case.scheduled_start,
        "Patient ready by": case.ready_by if case.state in ("waiting", "needs_room") else None,
        "Expected start": case.expected_start,
        "Expected end": case.expected_end,
        "Booked minutes": case.scheduled_minutes,
        "Pinned": "yes" if case.pinned else None,
        "Best room, if it needs one": case.suggested_room,
        "Surgeon": case.surgeon,
        "New start to book": case.new_start,
    }


def _build_move_row(move: Advice, case: PlannedCase) -> Row:
    return {
        "Case": move.case_id,
        "From": move.room,
        "To": move.to_room,
        "In exchange for": move.swap_with,
        "Ahead of": move.ahead_of,
        "Minutes saved": round(move.saves_minutes),
        "Reason": move.reason,
        "Surgeon": case.surgeon,
    }


def _build_room_row(room: PlannedRoom) -> Row:
    row: Row = {"Room": room.room, "Shift end": room.as_booked.overtime_from}
    for scenario, end in (("as booked", room.as_booked), ("with the changes", room.planned)):
        row[f"Ends {scenario}"] = end.expected_end
        row[f"Chance of overrun {scenario}"] = end.overrun_probability
        row[f"Overtime minutes {scenario}"] = round(end.overtime_minutes)
    return row


def _build_sheet(rows: Sequence[Row], timezone: str) -> Sheet:
    """Convert `rows` without Arrow, which would import pandas and take a tenth of a large plan's time."""
    zone = ZoneInfo(timezone)
    columns = []
    for heading in rows[0]:
        number_format = "0%" if heading.startswith("Chance") else "General"
        if any(isinstance(row[heading], datetime) for row in rows):
            number_format = get_time_format(timezone)
        columns.append((heading, number_format))
    cells = ([row[heading] for heading in rows[0]] for row in rows)
    local_cells = ([cell.astimezone(zone) if isinstance(cell, datetime) else cell for cell in row] for row in cells)
    return Sheet(columns, local_cells, len(rows))
