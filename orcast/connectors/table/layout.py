"""Inference of a table's kind and of each column's role, from the headings, the cells and the mapping."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

from orcast.common.errors import Option, OptionError, OrcastError
from orcast.common.time import HOUR
from orcast.config.import_config import normalize_heading
from orcast.connectors.table.column_checks import ColumnChecker
from orcast.connectors.table.datetime_parsing import extract_clock_seconds
from orcast.connectors.table.headings import MINUTES_PER_UNIT, RoleCandidate, infer_heading_role
from orcast.connectors.table.options import (
    BOOKING_ROLES,
    DURATION_ROLES,
    ENTRY_ROLES,
    FALSE_TOKENS,
    SCHEDULED_DURATION_ROLES,
    TIME_ROLES,
    TRUE_TOKENS,
    ImportOptions,
)
from orcast.connectors.table.raw_table import RawTable
from orcast.connectors.vocabulary import TO_FOLLOW, classify_status, resolve_milestone_name, tokenize_heading
from orcast.schemas.records import MILESTONES, SPANS

_CLOCK_ROLES = {*TIME_ROLES, "start", "end", "recorded_at"}
_NAME_ROLES = {"case_id", "room", "service", "procedure", "surgeon", "anaesthetist"}

_FLAG = re.compile("(?:" + "|".join(TRUE_TOKENS | FALSE_TOKENS) + r")(?:\.0)?", re.IGNORECASE)
_YES_OR_NO = re.compile("yes|no|y|n|true|false", re.IGNORECASE)
_NO_DIGITS = re.compile(r"\D+")
_NUMBER_UNDER_100 = re.compile(r"-\d+|\d{1,2}")
_NUMBER_UNDER_10_000 = re.compile(r"\d{1,4}(\.0)?")
_CLOCK = re.compile(r"\d{1,2}:\d\d(:\d\d)?( ?[ap]m)?", re.IGNORECASE)
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{1,2}[-/.]\d{1,2}[-/.]\d{4}|\d{1,2}/\d{1,2}/\d\d")

TableKind = Literal["cases", "events", "vitals", "medications"]

# The user's mapping has priority over the model's training configuration, and both over inferred roles.
_MAPPED_RANK = -2
_TRAINING_CONFIG_RANK = -1
_ATTRIBUTE_NAME_RANK = 100  # an unknown heading that equals the name of a model attribute
_SPAN_STARTS = {span.start for span in SPANS.values()}
_SPAN_STOPS = {span.stop for span in SPANS.values()}

# The roles that each kind of entry table supports. `attributes` and `signals` cover every role with that prefix.
_COMMON_ENTRY_TABLE_ROLES = {
    "case_id",
    "date",
    "occurred_at",
    "occurred_at_date",
    "documented_at",
    "documented_at_date",
}
_ROLES_BY_KIND: dict[TableKind, set[str]] = {
    "events": {
        *_COMMON_ENTRY_TABLE_ROLES,
        *BOOKING_ROLES,
        "attributes",
        "event",
        "value",
        "scheduled_start",
        *SCHEDULED_DURATION_ROLES,
    },
    "vitals": {*_COMMON_ENTRY_TABLE_ROLES, "signals", "signal", "value", "unit"},
    "medications": {*_COMMON_ENTRY_TABLE_ROLES, "drug", "dose", "unit", "action"},
}
_NON_CASE_ROLES = {*ENTRY_ROLES, "signals", "name", "recorded_at", "recorded_at_date"}

_SAMPLED_CELLS = 200
_CLOCK_TIME_MARKER = re.compile(r"[/-]|[ap]\.?m|\..*\.|^0\d{3}$", re.IGNORECASE)  # a date, AM or PM, or 0730
_MIN_MEDIAN_CLOCK_SECONDS = 6 * HOUR  # the median case starts after 06:00, and lasts less than 6:00 or 600 minutes
_REPEATABLE_ROLES = ("procedure_codes", "cancelled", "start", "end")
_MIN_ENTRY_NAMES_PER_CASE = 1.2


@dataclass(slots=True)
class TableLayout:
    """The kind of a table and the roles of its columns.

    Attributes:
        kind: What each row represents.
        roles: The role of each column, or "" if the column is skipped.
        explicit_unit_roles: The roles whose unit is stated, not assumed.
        role_conflicts: By column index, why the cells contradict the heading.
        has_certain_times: Whether a start time proves that a case began, which a bare `Start` does not.
        notes: The roles that were inferred from the cells.
        warnings: The unused columns that may matter.
    """

    kind: TableKind
    roles: list[str]
    explicit_unit_roles: set[str] = field(default_factory=set)
    role_conflicts: dict[int, str] = field(default_factory=dict)
    has_certain_times: bool = True
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_booking_list(self) -> bool:
        """Whether the table has cases, and no column with an actual time or duration."""
        return self.kind == "cases" and not any(
            role.removesuffix("_date") in MILESTONES or DURATION_ROLES.get(role, "scheduled") != "scheduled"
            for role in self.roles
        )


def infer_layout(table: RawTable, options: ImportOptions) -> TableLayout:
    """Infer each column's role independently, then resolve the roles that depend on other columns.

    Raises:
        OrcastError: The roles are ambiguous, or the mapping has a role that this kind of table does not support.
    """
    table = _hide_section_labels(table)
    candidates = []
    role_conflicts = {}
    for index, (heading, cells) in enumerate(zip(table.headings, table.columns, strict=True)):
        candidate = _find_configured_role(heading, options)
        if candidate is None or (not any(cells) and table.headings.count(heading) > 1):
            candidate = _infer_column_role(heading, cells, options)
            if conflict := _find_role_conflict(candidate.role, cells):
                role_conflicts[index] = conflict
                candidate = RoleCandidate("")
        candidates.append(candidate)
    roles = _assign_roles(table, candidates)
    _resolve_name_role(table, roles, options)
    kind = _infer_table_kind(set(roles))
    layout = TableLayout(kind, roles, role_conflicts=role_conflicts)
    if kind == "cases":
        roles[:] = [
            "" if role in ENTRY_ROLES and candidate.rank != _MAPPED_RANK else role
            for role, candidate in zip(roles, candidates, strict=True)
        ]
        checker = ColumnChecker(table, roles, options, layout.notes, layout.warnings)
        id_ranks = {index: candidate.rank for index, candidate in enumerate(candidates) if candidate.role == "case_id"}
        if min(id_ranks.values(), default=0) >= 0:
            checker.select_case_id(sorted(id_ranks, key=id_ranks.__getitem__))
        checker.assign_unknown_columns()
        layout.has_certain_times = options.purpose != "bookings" and _has_any_role(roles, *MILESTONES)
        _resolve_case_roles(checker)
    else:
        _resolve_entry_roles(table, roles)

    for index, role in enumerate(roles):
        if role and not _is_role_supported(role, kind):
            if candidates[index].rank == _MAPPED_RANK:
                raise OrcastError(
                    f"{table.name}: column {table.headings[index]!r} has the role {role}, "
                    f"which a table of {kind} does not support"
                )
            roles[index] = ""
    layout.explicit_unit_roles = {
        role for role, candidate in zip(roles, candidates, strict=True) if candidate.has_explicit_unit
    }
    return layout


def _hide_section_labels(table: RawTable) -> RawTable:
    """Return `table` without the labels, such as `OR 1`, that are alone in a row and so are not values of a column."""
    if len(table.columns) < 3:
        return table
    first_cells, *other_columns = table.columns
    cells = [
        cell if other_columns[0][index] or any(column[index] for column in other_columns) else ""
        for index, cell in enumerate(first_cells)
    ]
    is_room_column = "room" in tokenize_heading(table.headings[0]) and not any(cells)
    return table if is_room_column else replace(table, columns=[cells, *other_columns])


def is_known_heading(cell: str, options: ImportOptions) -> bool:
    """Return whether `cell` is a configured or recognized heading."""
    return _find_configured_role(cell, options) is not None or infer_heading_role(cell) is not None


def _is_role_supported(role: str, kind: TableKind) -> bool:
    family, _, _ = role.partition(".")
    if kind == "cases":
        return family not in _NON_CASE_ROLES
    return family in _ROLES_BY_KIND[kind]


def _find_configured_role(heading: str, options: ImportOptions) -> RoleCandidate | None:
    """Return the role of `heading` in the user's mapping, or else in the model's training configuration."""
    if (role := options.mapping.columns.get(heading.casefold())) is not None:
        return RoleCandidate(role, _MAPPED_RANK, has_explicit_unit=True)
    if (role := options.training_config.columns.get(normalize_heading(heading))) is not None:
        return RoleCandidate(role, _TRAINING_CONFIG_RANK, has_explicit_unit=True)
    return None


def _infer_column_role(heading: str, cells: list[str], options: ImportOptions) -> RoleCandidate:
    candidate = infer_heading_role(heading)
    if candidate is None and (attribute := options.training_config.attributes.get(normalize_heading(heading))):
        candidate = RoleCandidate(attribute, _ATTRIBUTE_NAME_RANK)
    if candidate is None or not any(cells):
        return RoleCandidate("")
    if candidate.alternative_role:
        candidate = RoleCandidate(_resolve_clock_or_duration(candidate, cells), candidate.rank)
    if _is_date_only_time_column(candidate.role, cells):
        if tokenize_heading(heading) == {"booked"}:  # the day on which the booking was made
            return RoleCandidate("")
        return RoleCandidate(f"{candidate.role}_date", candidate.rank)
    is_duration = candidate.role in DURATION_ROLES or candidate.role == "case_minutes"
    if is_duration and (unit := _parse_unit_cell(cells[0])):
        return RoleCandidate(candidate.role.replace("minutes", unit), candidate.rank, has_explicit_unit=True)
    return candidate


def _parse_unit_cell(first_cell: str) -> str | None:
    """Return the duration unit that `first_cell` names, if the table has a row of units below its header."""
    if re.search(r"\d", first_cell):
        return None
    return next((unit for unit in MINUTES_PER_UNIT if unit in tokenize_heading(first_cell)), None)


def _resolve_clock_or_duration(candidate: RoleCandidate, cells: list[str]) -> str:
    """Choose between the time-of-day role and the duration role of `candidate`, from a sample of `cells`."""
    if candidate.role.endswith("_minutes"):
        duration_role, clock_role = candidate.role, candidate.alternative_role
    else:
        clock_role, duration_role = candidate.role, candidate.alternative_role
    numeric_cells = (cell for cell in cells if re.search(r"\d", cell))
    sample = list(islice(numeric_cells, _SAMPLED_CELLS))
    if not sample:
        return duration_role
    daytime_count = sum(extract_clock_seconds(cell) >= _MIN_MEDIAN_CLOCK_SECONDS for cell in sample)
    if daytime_count >= len(sample) / 2 or any(_CLOCK_TIME_MARKER.search(cell) for cell in sample):
        return clock_role
    if any(":" in cell for cell in sample):
        return candidate.role
    return duration_role


def _assign_roles(table: RawTable, candidates: list[RoleCandidate]) -> list[str]:
    """Assign each role to the column with the best-ranked candidate for it."""
    roles = [""] * len(candidates)
    columns_by_role: dict[str, int] = {}
    ranked_indices = sorted(range(len(candidates)), key=lambda index: candidates[index].rank)
    for index in ranked_indices:
        role = candidates[index].role
        unit_independent_role = re.sub(r"_(hours|seconds)$", "_minutes", role)
        assigned_index = columns_by_role.setdefault(unit_independent_role, index)
        if assigned_index == index or role in _REPEATABLE_ROLES:
            roles[index] = role
        elif (
            role == "procedure_finish"
            and "closing" not in columns_by_role
            and "close" in tokenize_heading(table.headings[index])
        ):
            # If the table also has `Procedure End`, `Close` is the start of closing.
            roles[index] = "closing"
        elif roles[assigned_index] == role and candidates[assigned_index].rank == candidates[index].rank:
            _validate_tied_columns(table, role, assigned_index, index)
    return roles


def _validate_tied_columns(table: RawTable, role: str, first_index: int, second_index: int) -> None:
    if role not in ("", "name", *ENTRY_ROLES) and table.columns[first_index] != table.columns[second_index]:
        raise OptionError(
            f"{table.name}: {table.headings[first_index]!r} and {table.headings[second_index]!r} could both be {role}; "
            'rename one, or assign it the role "" with ',
            Option("mapping"),
        )


def _replace_role(roles: list[str], old_role: str, new_role: str) -> None:
    """Replace `old_role` and its `_date` role in `roles`. The column is skipped if `new_role` is empty or in use."""
    for suffix in ("", "_date"):
        if old_role + suffix in roles:
            is_available = new_role != "" and new_role + suffix not in roles
            roles[roles.index(old_role + suffix)] = new_role + suffix if is_available else ""


def _has_any_role(roles: list[str], *required_roles: str) -> bool:
    return any(role in roles for role in required_roles)


def _resolve_name_role(table: RawTable, roles: list[str], options: ImportOptions) -> None:
    """Treat a `Name` column as entry names only if it contains milestones or varies within a case.

    Otherwise it could be the patient's name, and is skipped.
    """
    if "name" not in roles or "case_id" not in roles or _has_any_role(roles, "event", "signal", "drug"):
        return
    case_ids = table.columns[roles.index("case_id")]
    names = table.columns[roles.index("name")]
    has_milestone_names = any(resolve_milestone_name(options.map_entry_name(name)) for name in set(names))
    distinct_pair_count = len(set(zip(case_ids, names, strict=True)))
    if not has_milestone_names and distinct_pair_count <= _MIN_ENTRY_NAMES_PER_CASE * len(set(case_ids)):
        return
    if _has_any_role(roles, "dose", "action"):
        _replace_role(roles, "name", "drug")
    elif "value" in roles and not has_milestone_names:
        _replace_role(roles, "name", "signal")
    else:
        _replace_role(roles, "name", "event")


def _infer_table_kind(roles: set[str]) -> TableKind:
    has_span = bool(roles & (_SPAN_STARTS | _SPAN_STOPS))
    has_entry_time = bool(roles & {"occurred_at", "recorded_at"})
    has_some_time = has_entry_time or bool(roles & {"occurred_at_date", "date", "start"})
    if has_span or not has_some_time:
        return "cases"
    if "drug" in roles and (has_entry_time or "dose" in roles):
        return "medications"
    has_signal_columns = any(role.startswith("signals.") for role in roles)
    if {"signal", "value"} <= roles or (has_entry_time and has_signal_columns):
        return "vitals"
    if "event" in roles and "end" not in roles:
        return "events"
    return "cases"


def _resolve_entry_roles(table: RawTable, roles: list[str]) -> None:
    _replace_role(roles, "recorded_at", "documented_at" if "occurred_at" in roles else "occurred_at")
    _replace_role(roles, "start", "occurred_at")
    if "drug" in roles:
        _replace_role(roles, "value", "dose")
    if "case_id" not in roles:
        raise OptionError(
            f"{table.name}: no column identifies the case of each row; assign the role case_id with ", Option("mapping")
        )


def _is_schedule(table: RawTable, roles: list[str], options: ImportOptions) -> bool:
    """Return whether a bare `Start`, `End` or `Duration` is scheduled, by the import's purpose or else by the cells."""
    if _has_any_role(roles, *MILESTONES) or ("scheduled_start" in roles and "start" in roles):
        return False
    if options.purpose:
        return options.purpose == "bookings"
    cells_by_role = dict(zip(roles, table.columns, strict=True))
    statuses = set(map(classify_status, set(cells_by_role.get("cancelled", [])[:_SAMPLED_CELLS])))
    start_cells = cells_by_role.get("start", cells_by_role.get("occurred_at", []))[:_SAMPLED_CELLS]
    has_actual_length = any(
        role == "end" or role.startswith(("case_m", "case_h", "case_s")) or DURATION_ROLES.get(role) in SPANS
        for role in roles
    )
    is_printed_list = "procedure" in roles and "start" not in roles
    has_only_booked_length = not has_actual_length and (
        is_printed_list or _has_any_role(roles, *SCHEDULED_DURATION_ROLES)
    )
    is_still_booked = "completed" not in statuses and any(
        re.match("sched|confirm|book|plan", cell, re.IGNORECASE)
        for cell in cells_by_role.get("cancelled", [])[:_SAMPLED_CELLS]
    )
    return has_only_booked_length or is_still_booked or any(map(TO_FOLLOW.fullmatch, start_cells))


def _resolve_case_roles(checker: ColumnChecker) -> None:
    """Resolve `Start`, `End` and `Duration`. In a log they refer to the room, unless other columns do."""
    table, roles = checker.table, checker.roles
    if _is_schedule(table, roles, checker.options):
        for role in ("occurred_at", "start"):
            _replace_role(roles, role, "scheduled_start")
        _replace_role(roles, "end", "scheduled_end")
        for unit in MINUTES_PER_UNIT:
            has_booked_length = _has_any_role(roles, *SCHEDULED_DURATION_ROLES)
            if f"case_{unit}" in roles and "actual" not in tokenize_heading(
                table.headings[roles.index(f"case_{unit}")]
            ):
                _replace_role(roles, f"case_{unit}", "" if has_booked_length else f"scheduled_{unit}")
        roles[:] = ["" if role in ("start", "end") else role for role in roles]
        if checker.options.purpose == "bookings":
            checker.assign_unknown_booking_columns()

    times = {role.removesuffix("_date") for role in roles}
    has_start = bool(times & _SPAN_STARTS)
    has_stop = bool(times & _SPAN_STOPS)
    has_span_duration = any(DURATION_ROLES.get(role) in SPANS for role in roles)
    bare_duration_units = [unit for unit in MINUTES_PER_UNIT if f"case_{unit}" in roles]
    has_length = has_stop or has_span_duration or "end" in roles or bool(bare_duration_units)
    _replace_role(roles, "occurred_at", "start" if has_length and not has_start else "")
    checker.resolve_boundaries()
    _replace_role(roles, "start", "procedure_start" if has_start else "room_in")
    _replace_role(roles, "end", "procedure_finish" if has_stop else "room_out")

    for unit in bare_duration_units:
        if not has_start and not has_span_duration:
            _validate_bare_duration(table, roles, unit)
        has_room_duration = has_stop or has_span_duration or "room_out" in roles
        # With procedure times, the duration could be the procedure's, which would make the room-out time too early.
        if has_room_duration or _has_any_role(roles, "procedure_start", "procedure_finish"):
            _replace_role(roles, f"case_{unit}", "")
        elif "anaesthesia_start" in roles and "room_in" not in roles:
            _replace_role(roles, f"case_{unit}", f"anaesthesia_{unit}")
        else:
            _replace_role(roles, f"case_{unit}", f"room_{unit}")


def _validate_bare_duration(table: RawTable, roles: list[str], unit: str) -> None:
    """Raise an error if a bare `Duration` is ambiguous: with only a scheduled start, it could be booked or actual."""
    heading = table.headings[roles.index(f"case_{unit}")]
    has_only_scheduled_start = "scheduled_start" in roles and not _has_any_role(
        roles, "room_in", "scheduled_end", *SCHEDULED_DURATION_ROLES
    )
    if has_only_scheduled_start and "actual" not in tokenize_heading(heading):
        raise OptionError(
            f"{table.name}: {heading!r} could be the booked or the actual duration; "
            f"assign it the role scheduled_{unit} or room_{unit} with ",
            Option("mapping"),
        )


def _find_role_conflict(role: str, cells: list[str]) -> str | None:
    """Return why `cells` contradict the `role` that their heading suggests, or None if they do not.

    Only a clear contradiction counts. A column of times in an unsupported format keeps its role, so that its rows are
    reported.
    """
    is_date = role == "date" or role.endswith("_date")
    is_duration = role.endswith(("_minutes", "_hours", "_seconds"))
    if is_date or is_duration or role in _CLOCK_ROLES:
        if not role.endswith("_hours") and _has_only_flags(cells):
            return "its cells are all flags"
        if _matches_all_cells(_NO_DIGITS, cells):
            return "its cells have no digits"
    if is_date and _matches_all_cells(_NUMBER_UNDER_10_000, cells):
        return "its numbers are not dates"
    if role in _CLOCK_ROLES and _matches_all_cells(_NUMBER_UNDER_100, cells):
        return "its numbers are not times"
    if role in _NAME_ROLES and _matches_all_cells(_YES_OR_NO, cells):
        return "its cells are all flags"
    if role in _NAME_ROLES and _matches_all_cells(_CLOCK, cells):
        return "its cells are times"
    if role == "attributes.pinned" and not _has_only_flags(cells):
        return "its cells are not all yes or no"
    return None


def _has_only_flags(cells: Iterable[str]) -> bool:
    return _matches_all_cells(_FLAG, cells)


def _is_date_only_time_column(role: str, cells: list[str]) -> bool:
    """Return whether a column with a time `role` has only dates, as when a merged heading spans a date and a time."""
    return role in _CLOCK_ROLES and _matches_all_cells(_DATE, cells)


def _matches_all_cells(pattern: re.Pattern[str], cells: Iterable[str]) -> bool:
    """Return whether every non-empty cell matches `pattern`."""
    return all(map(pattern.fullmatch, filter(None, cells)))
