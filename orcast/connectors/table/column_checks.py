"""Column roles that only the cells can decide: each candidate role is checked against the data.

A check that exactly one column passes assigns the role and adds a note. If several pass, the import stops.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.common.errors import Option, OptionError
from orcast.common.names import build_name_key
from orcast.common.numbers import is_number
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.connectors.table.datetime_parsing import extract_clock_seconds, split_date_and_time
from orcast.connectors.table.options import ImportOptions
from orcast.connectors.table.raw_table import RawTable
from orcast.connectors.vocabulary import DITTO_MARKS, ROOM_NAME, TO_FOLLOW, classify_status, tokenize_heading

_SAMPLED_ROWS = 500
_MIN_AGREEMENT = 0.8
_DAYTIME_NUMBER = re.compile(r"(0[6-9]|1[0-8])[0-5]\d|([6-9]|0[6-9]|1[0-8])\.[0-5]\d")
_DOCTOR_NAME = re.compile(r"(dr|prof|dott)\b", re.IGNORECASE)
# Columns that a schedule would repeat on every row of one case.
_CASE_KEY_ROLES = ("date", "room", "scheduled_start", "room_in", "anaesthesia_start", "start")


class _Boundary(NamedTuple):
    """The roles at one end of a case. `direction` is the sign of a step away from the middle of the case."""

    generic_role: str
    room_role: str
    anaesthesia_role: str
    procedure_role: str
    direction: int


_START = _Boundary("start", "room_in", "anaesthesia_start", "procedure_start", -1)
_END = _Boundary("end", "room_out", "anaesthesia_stop", "procedure_finish", 1)


@dataclass(slots=True)
class ColumnChecker:
    """Updates `roles`, and appends to `notes` and `warnings`, for a table with a row per case."""

    table: RawTable
    roles: list[str]
    options: ImportOptions
    notes: list[str]
    warnings: list[str]

    def select_case_id(self, candidates: Sequence[int]) -> None:
        """Among the columns `candidates`, best heading first, select the one whose ids repeat least across cases."""
        if len(candidates) < 2 or "case_id" not in self.roles:
            return
        key_columns = [
            cells for role, cells in zip(self.roles, self.table.columns, strict=True) if role in _CASE_KEY_ROLES
        ]

        def count_errors(index: int) -> int:
            ids = self.table.columns[index]
            return len(set(zip(ids, *key_columns, strict=True))) - len(set(ids) - {""})

        current_index, best_index = self.roles.index("case_id"), min(candidates, key=count_errors)
        if best_index != current_index:
            self.roles[current_index] = ""
            self._assign_role(
                "case_id", [best_index], f"{self.table.headings[current_index]!r} does not identify cases"
            )

    def assign_unknown_columns(self) -> None:
        """Find the site, room and status among the columns whose headings are unknown."""
        site_keys = set(map(build_name_key, self.options.sites))
        room_keys = {build_name_key(room) for site in self.options.sites.values() for room in site.rooms}

        def is_room(cell: str) -> bool:
            return bool(ROOM_NAME.fullmatch(cell)) or (build_name_key(cell) in room_keys and not cell.isdigit())

        if "site" not in self.roles and len(site_keys) > 1:
            columns = self._find_unused_columns(lambda cell: build_name_key(cell) in site_keys and not cell.isdigit())
            self._assign_role("site", columns, "it has the settings' site names")
        if "room" not in self.roles:
            self._assign_role("room", self._find_unused_columns(is_room), "it has room names")
            self._warn_if_unused("room", self._find_unused_columns(_is_label, {"room", "location"}))
        for index in self._find_unused_columns(_is_label):
            words = tokenize_heading(self.table.headings[index])
            meanings = [classify_status(cell) for cell in set(self.table.columns[index][:_SAMPLED_ROWS]) if cell]
            has_statuses = words & {"status", "value"} or (
                meanings.count(None) < len(meanings) / 2 and set(meanings) != {"cancelled"}
            )
            if "outcome" in words or (has_statuses and "cancelled" in meanings):
                self._assign_role("cancelled", [index], "it has statuses")
            elif "cancelled" in words or words - {"case", "yn"} == {"performed"}:
                self.warnings.append(f"{self.table.headings[index]!r} may mark cancellations, and is not used.")
        self._warn_if_unused(
            "surgeon", self._find_unused_columns(_DOCTOR_NAME.match) or self._find_unused_columns(bool, {"surgeon"})
        )

    def assign_unknown_booking_columns(self) -> None:
        """Find the scheduled start and the booked duration of a list of bookings under unknown headings."""
        if "scheduled_start" not in self.roles:
            self._assign_role("scheduled_start", self._find_unused_columns(_is_clock), "it is the list's only time")
            self._warn_if_unused("scheduled_start", self._find_unused_columns(bool, {"time", "start"}))
        if not any(role.startswith("scheduled_") and not role.startswith("scheduled_start") for role in self.roles):
            self._warn_if_unused(
                "scheduled_minutes", self._find_unused_columns(is_number, {"minutes", "duration", "estimated"})
            )

    def resolve_boundaries(self) -> None:
        """Resolve `start` and `end` columns: milestones are in order, and the outermost pair is the room's."""
        has_own_opposite = {_START: _END.room_role in self.roles, _END: _START.room_role in self.roles}
        for boundary in (_START, _END):
            columns = self._sort_outwards(
                [i for i, role in enumerate(self.roles) if role == boundary.generic_role], boundary
            )
            has_room_time = bool({boundary.room_role, f"{boundary.room_role}_date"} & set(self.roles))
            if columns and not has_room_time:
                words = tokenize_heading(self.table.headings[columns[-1]])
                is_inner = boundary.anaesthesia_role in self.roles or (
                    "surgery" in words and has_own_opposite[boundary]
                )
                if len(columns) > 1 or "room" in words or not is_inner:
                    self.roles[columns.pop()] = boundary.room_role
            for index in columns:
                self.roles[index] = "" if boundary.procedure_role in self.roles else boundary.procedure_role
            if not has_room_time and boundary.anaesthesia_role not in self.roles:
                self._find_outer_column(boundary)

    def _find_outer_column(self, boundary: _Boundary) -> None:
        """Give the room role to an unknown column of times just outside the known ones, if no cases then overlap."""
        inner_role = next((role for role in (boundary.room_role, boundary.procedure_role) if role in self.roles), None)
        opposite = _END if boundary is _START else _START
        opposite_roles = (opposite.room_role, opposite.generic_role, opposite.procedure_role)
        opposite_role = next((role for role in opposite_roles if role in self.roles), None)
        if inner_role is None or opposite_role is None:
            return
        inner_index = self.roles.index(inner_role)
        inner_words = tokenize_heading(self.table.headings[inner_index])
        if "room" in inner_words or self.table.headings[inner_index].casefold() in self.options.mapping.columns:
            return
        time_columns = self._find_unused_columns(_is_clock)
        if inner_role == "procedure_finish" and "events.recovery_in" in self.roles:
            time_columns.append(self.roles.index("events.recovery_in"))
        passing_columns = []
        for index in time_columns:
            steps = boundary.direction * self._compute_steps(inner_index, index)
            is_adjacent = _is_usual((steps >= 0) & (steps <= HOUR))
            interval = (index, self.roles.index(opposite_role))[:: -boundary.direction]
            if is_adjacent and not self._is_rounded(index) and self._is_exclusive(*interval):
                passing_columns.append(index)
        if passing_columns and inner_role == boundary.room_role:
            self.roles[inner_index] = "" if boundary.procedure_role in self.roles else boundary.procedure_role
        self._assign_role(boundary.room_role, passing_columns, "it is the outermost time at which no cases overlap")
        self._warn_if_unused(boundary.room_role, time_columns)

    def _sort_outwards(self, columns: list[int], boundary: _Boundary) -> list[int]:
        """Sort `columns` from the innermost time to the outermost. Raise `OptionError` if they have no usual order."""
        if len(columns) < 2:
            return columns
        steps = {index: boundary.direction * self._compute_steps(columns[0], index) for index in columns}
        columns = sorted(columns, key=lambda index: steps[index].mean() if steps[index].size else 0)
        for inner_index, outer_index in pairwise(columns):
            if not _is_usual(boundary.direction * self._compute_steps(inner_index, outer_index) >= 0):
                raise self._build_ambiguity_error(boundary.room_role, [inner_index, outer_index])
        return columns

    def _sample_clocks(self, index: int) -> FloatArray:
        return np.array([extract_clock_seconds(cell) for cell in self.table.columns[index][:_SAMPLED_ROWS]])

    def _compute_steps(self, from_index: int, to_index: int) -> FloatArray:
        """Return the signed seconds between two columns, within 12 hours, for the sampled rows that have both."""
        steps = (self._sample_clocks(to_index) - self._sample_clocks(from_index) + DAY / 2) % DAY - DAY / 2
        return steps[~np.isnan(steps)]

    def _is_rounded(self, index: int) -> bool:
        """Return whether all times are on a quarter hour, as scheduled times are and measured times are not."""
        return not np.any(self._sample_clocks(index) % (15 * MINUTE) > 0)

    def _is_exclusive(self, start_index: int, stop_index: int) -> bool:
        """Return whether a room usually has one patient at a time, if these columns bound the cases."""
        key_columns = [
            cells for role, cells in zip(self.roles, self.table.columns, strict=True) if role in ("date", "room")
        ]
        intervals = defaultdict(list)
        for row, (start, stop) in enumerate(
            zip(self._sample_clocks(start_index), self._sample_clocks(stop_index), strict=True)
        ):
            if start < stop:
                date_text, _ = split_date_and_time(self.table.columns[start_index][row])
                intervals[date_text, *(cells[row] for cells in key_columns)].append((start, stop))
        is_free = [first[1] <= second[0] for day in intervals.values() for first, second in pairwise(sorted(day))]
        return not is_free or _is_usual(is_free)

    def _find_unused_columns(self, is_match: Callable[[str], object], words: set[str] | None = None) -> list[int]:
        """Return the unused columns in which most cells satisfy `is_match`, and whose heading has one of `words`."""
        return [
            index
            for index, (heading, cells) in enumerate(zip(self.table.headings, self.table.columns, strict=True))
            if not self.roles[index]
            and heading.casefold() not in self.options.mapping.columns
            and (words is None or words & tokenize_heading(heading))
            and (sample := list(filter(_has_own_value, cells[:_SAMPLED_ROWS])))
            and sum(bool(is_match(cell)) for cell in sample) > len(sample) / 2
        ]

    def _assign_role(self, role: str, columns: list[int], reason: str) -> None:
        if any(self.table.columns[index] != self.table.columns[columns[0]] for index in columns[1:]):
            raise self._build_ambiguity_error(role, columns)
        if columns:
            self.roles[columns[0]] = role
            self.notes.append(f"{self.table.headings[columns[0]]!r} is read as {role}, as {reason}.")

    def _warn_if_unused(self, role: str, columns: list[int]) -> None:
        if columns and role not in self.roles:
            headings = " or ".join(repr(self.table.headings[index]) for index in columns)
            self.warnings.append(f"no column is read as {role}; if {headings} gives it, assign it that role.")

    def _build_ambiguity_error(self, role: str, columns: list[int]) -> OptionError:
        headings = " and ".join(repr(self.table.headings[index]) for index in columns)
        return OptionError(
            f"{self.table.name}: {headings} could both be {role}; assign their roles with ", Option("mapping")
        )


def _is_usual(outcomes: Sequence[bool] | np.ndarray) -> bool:
    return len(outcomes) > 0 and bool(np.mean(outcomes) >= _MIN_AGREEMENT)


def _is_clock(cell: str) -> bool:
    """Return whether `cell` can only be a time of day. `730` may be a quantity, and `0730` may not."""
    return (not is_number(cell) or bool(_DAYTIME_NUMBER.fullmatch(cell))) and not math.isnan(
        extract_clock_seconds(cell)
    )


def _has_own_value(cell: str) -> bool:
    return bool(cell) and cell not in DITTO_MARKS and not TO_FOLLOW.fullmatch(cell)


def _is_label(cell: str) -> bool:
    return not _is_clock(cell)
