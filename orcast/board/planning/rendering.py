"""Renders a plan as a one-page HTML sheet, for both the board and `orcast plan`."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

from orcast.common.time import HOUR, to_utc_datetime
from orcast.optimization.plans import Plan, PlannedCase
from orcast.presentation.pages import get_template_environment
from orcast.presentation.text import format_room_label

_STYLESHEET_PATH = Path(__file__).parents[1] / "page" / "sheet.css"
_GENERATED_ID_PATTERN = re.compile(r"row-[0-9a-f]{16}-\d+")
_MAX_HOUR_LABELS = 7
# The printable height of the shorter of A4 and Letter, and the font sizes in sheet.css.
_PAGE_HEIGHT_POINTS = 735
_FONT_SIZES_POINTS = {f"size-{tenths}": tenths / 10 for tenths in range(100, 60, -5)} | {"small": 6.0, "tiny": 4.5}
# Ready times have one line per case, in this many columns. In smaller fonts they flow inline in two columns.
_READY_TIME_COLUMN_COUNTS = {
    size: 3 if points > 8.5 else 4 for size, points in _FONT_SIZES_POINTS.items() if points > 6
}
_SMALL_FONT_LINE_LENGTH = 66
_PAGE_WIDTH_POINTS = 544
_MEAN_CHARACTER_WIDTH_EM = 0.58
_SIDE_PATTERN = re.compile(r"\b(?:left|right|bilateral|lt|rt)\b|\([LR]\)", re.IGNORECASE)


class Bar(NamedTuple):
    case: PlannedCase
    start: datetime
    end: datetime


class _TimeAxis:
    """An axis of whole hours that spans the plan. Positions are percentages of the chart's width."""

    def __init__(self, plan: Plan) -> None:
        room_ends = [end for room in plan.rooms for end in (room.as_booked, room.planned)]
        times = [time for end in room_ends for time in (end.high, end.overtime_from)]
        times += [
            time for case in plan.cases for time in (case.expected_start, case.start_as_booked, case.expected_end)
        ]
        timestamps = [time.timestamp() for time in times if time]
        earliest = datetime.fromtimestamp(min(timestamps, default=0.0), ZoneInfo(plan.timezone))
        self._start_time = earliest.replace(minute=0, second=0, microsecond=0).timestamp()
        hour_count = math.floor((max(timestamps, default=0.0) - self._start_time) / HOUR) + 1
        self._duration_seconds = hour_count * HOUR
        step = math.ceil(hour_count / _MAX_HOUR_LABELS)
        self.ticks = [
            to_utc_datetime(self._start_time + hour * HOUR) for hour in range(0, hour_count - step // 2, step)
        ]

    def format_x(self, time: datetime) -> str:
        return f"{(time.timestamp() - self._start_time) / self._duration_seconds:.2%}"

    def format_width(self, start: datetime, end: datetime) -> str:
        return f"{max((end - start).total_seconds(), 0) / self._duration_seconds:.2%}"


def render_plan_page(plan: Plan) -> str:
    """Render `plan` as a self-contained HTML page."""
    return _render_template("plan.html", plan, style=_STYLESHEET_PATH.read_text(encoding="utf-8"), on_board=False)


def render_plan_fragment(plan: Plan) -> str:
    """Render `plan` as an HTML fragment with Pin buttons, for the board's Plan page."""
    return _render_template("sheet.html", plan, on_board=True)


def _render_template(template_name: str, plan: Plan, **context: object) -> str:
    zone = ZoneInfo(plan.timezone)

    def format_time(time: datetime | None) -> str:
        if time is None:
            return "–"  # noqa: RUF001
        local = time.astimezone(zone)
        return f"{local:%H:%M}" if local.date() == plan.date else f"{local:%a %H:%M}"

    as_booked, planned = _iter_bars_by_room(plan)
    case_labels = _build_case_labels(plan)
    return (
        get_template_environment(__package__)
        .get_template(template_name)
        .render(
            format_time=format_time,
            format_procedure=_format_procedure,
            made_at=plan.made_at and plan.made_at.astimezone(zone),
            format_probability=_format_probability,
            plan=plan,
            cases={case.case_id: case for case in plan.cases},
            case_labels=case_labels,
            waiting_cases_by_room=_group_waiting_cases(plan),
            as_booked=as_booked,
            planned=planned,
            axis=_TimeAxis(plan),
            font_size=_select_font_size(plan, case_labels),
            **context,
        )
    )


def _format_procedure(procedure: str | None) -> str:
    """Return `procedure` with its side first, so that truncating the end never removes the side."""
    sides = _SIDE_PATTERN.findall(procedure or "")
    if not procedure or not sides or (len(sides) == 1 and procedure.startswith(sides[0])):
        return procedure or ""
    return f"{', '.join(dict.fromkeys(side.strip('()').capitalize() for side in sides))}: {procedure}"


def _format_probability(probability: float) -> str:
    """Format a percentage, but never as 0% or 100%, because a forecast is never certain."""
    if probability > 0.99:
        return ">99%"
    return "<1%" if probability < 0.01 else f"{probability:.0%}"


def _iter_bars_by_room(plan: Plan) -> Iterator[dict[str | None, list[Bar]]]:
    """Yield the case bars by room twice: as booked, and then as planned."""
    as_booked = [
        (case.suggested_room or case.booked_room, case, case.start_as_booked, case.end_as_booked) for case in plan.cases
    ]
    planned = [(case.room or case.suggested_room, case, case.expected_start, case.expected_end) for case in plan.cases]
    for assignments in (as_booked, planned):
        bars = defaultdict(list)
        for room, case, start, end in assignments:
            if start and end:
                bars[room].append(Bar(case, start, end))
        yield bars


def _build_case_labels(plan: Plan) -> dict[str, str]:
    """Return a label for each case id. An importer-generated id is replaced by the case's room and position."""
    case_labels = {case.case_id: case.case_id for case in plan.cases}
    position_by_room: Counter[str | None] = Counter()
    for case in sorted(plan.cases, key=lambda case: case.start_as_booked or to_utc_datetime(0)):
        position_by_room[case.booked_room] += 1
        if case.booked_room and _GENERATED_ID_PATTERN.fullmatch(case.case_id):
            case_labels[case.case_id] = f"{format_room_label(case.booked_room)} #{position_by_room[case.booked_room]}"
    return case_labels


def _group_waiting_cases(plan: Plan) -> dict[str, list[PlannedCase]]:
    by_room = defaultdict(list)
    for case in plan.cases:
        if case.state in ("waiting", "needs_room") and (room := case.room or case.suggested_room):
            by_room[room].append(case)
    return {
        room: sorted(cases, key=lambda case: case.expected_start or to_utc_datetime(0))
        for room, cases in by_room.items()
    }


def _select_font_size(plan: Plan, case_labels: dict[str, str]) -> str:
    """Return the name of the largest font size at which the sheet is estimated to fit one page."""
    waiting_cases = _group_waiting_cases(plan).values()
    unplaced_count = sum(case.state in ("needs_room", "overdue") for case in plan.cases)
    procedures = {case.case_id: case.procedure or "" for case in plan.cases}
    paragraph_lengths = [len(note) for note in plan.notes] + [
        len(move.reason)
        + sum(60 + min(len(procedures[case_id]), 44) for case_id in (move.case_id, move.swap_with) if case_id)
        for move in plan.moves
    ]
    if unplaced_count:
        paragraph_lengths += [150, 30 * unplaced_count]
    for size, points in _FONT_SIZES_POINTS.items():
        line_length = _PAGE_WIDTH_POINTS / points / _MEAN_CHARACTER_WIDTH_EM
        # The coefficients are heights in em, measured from printed sheets.
        header_height_em = (
            17 + 1.35 * max(min(len(plan.wrong_bookings), 6), len(plan.staffing) + 2) + 1.38 * len(plan.rooms)
        )
        header_height_em += sum(1.25 * math.ceil(length / line_length) + 0.3 for length in paragraph_lengths)
        if size in _READY_TIME_COLUMN_COUNTS:
            # A room is not split between columns.
            rooms_per_column = math.ceil(len(waiting_cases) / _READY_TIME_COLUMN_COUNTS[size])
            line_counts = [len(cases) + 1.4 for cases in waiting_cases] or [0.0]
            mean_line_count = sum(line_counts) / len(line_counts)
            line_count = rooms_per_column * mean_line_count + (max(line_counts) - mean_line_count) + 0.5
        else:
            character_counts = (sum(len(case_labels[case.case_id]) + 8 for case in cases) for cases in waiting_cases)
            line_count = sum(math.ceil(count / _SMALL_FONT_LINE_LENGTH) for count in character_counts) / 2
        if (header_height_em + 1.25 * line_count) * points <= _PAGE_HEIGHT_POINTS:
            return size
    return "tiny"
