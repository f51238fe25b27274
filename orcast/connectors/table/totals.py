"""Detection of the total and subtotal rows of a report."""

import math
import re

from orcast.common.numbers import parse_number
from orcast.connectors.table.mapped_table import MappedTable
from orcast.connectors.table.options import DURATION_ROLES, TEXT_ROLES
from orcast.schemas.records import MILESTONES

_TOTAL_WORD = (
    r"(?:grand |overall |daily |sub[ -]?)?totals?(?: général| general)?|sous-total|(?:sub|eind)?totaal"
    r"|(?:zwischen|gesamt)?summe|(?:gesamt|teil)?ergebnis|gesamt|totale|sum|average|mean|end of report"
)
# The capture group is the subject of the total, as in `Total for OR 1` and `OR 1 Total`.
_TOTAL_PREFIX_LABEL = re.compile(rf"\W*(?:{_TOTAL_WORD})\b(?: for| of)?\W*(.*?)\W*", re.IGNORECASE)
_TOTAL_SUFFIX_LABEL = re.compile(rf"(.*?)[ :(-]{{1,3}}(?:{_TOTAL_WORD})\W*", re.IGNORECASE)
_TOTAL_STEMS = ("total", "totaal", "sum", "ergebnis", "gesamt", "average", "mean", "end of")
_MAX_TOTAL_LABEL_LENGTH = 100
_ROW_COUNT_LABEL = re.compile(r"[\d\W]*(?:(?:cases?|procedures?|records?|rows?)[\d\W]*)?", re.IGNORECASE)
_BLANK_OR_COUNT = re.compile(r"(\d{1,2}|\d+ cases?)?", re.IGNORECASE)
_SUBTOTAL_ROLES = ("case_id", "date", "site", "room", "service", "surgeon", "anaesthetist", "urgency")
_SUMMARY_ROW_REASON = "the row is a total of other rows"


def reject_summary_rows(table: MappedTable) -> None:
    """Reject the total and subtotal rows that reports contain. `Total knee replacement` is not one."""
    if table.layout.kind != "cases":
        _reject_labelled_totals(table, table.get_cells("case_id"))  # only this column, as a signal may be named `Mean`
        return
    for index, (role, cells) in enumerate(zip(table.layout.roles, table.raw.columns, strict=True)):
        if role in _SUBTOTAL_ROLES or (index == 0 and role not in TEXT_ROLES):
            _reject_labelled_totals(table, cells)
    if "procedure" in table.roles:
        _reject_procedure_totals(table)


def _find_total_labels(cells: list[str]) -> dict[str, str]:
    """Map each cell that contains a word such as "total" to its remaining text."""
    distinct_cells = set(cells)
    joined_text = "\n".join(distinct_cells).lower()
    if not any(stem in joined_text for stem in _TOTAL_STEMS):
        return {}
    short_cells = (cell for cell in distinct_cells if len(cell) <= _MAX_TOTAL_LABEL_LENGTH)
    return {
        cell: match[1]
        for cell in short_cells
        if (match := _TOTAL_PREFIX_LABEL.fullmatch(cell) or _TOTAL_SUFFIX_LABEL.fullmatch(cell))
    }


def _reject_labelled_totals(table: MappedTable, cells: list[str]) -> None:
    """Reject the rows whose label in `cells` marks a total.

    A service named `Total Joints` is kept, because no service is named `Joints` and its rows describe cases.
    """
    subjects = _find_total_labels(cells)
    if not subjects:
        return
    groups = set(cells)
    case_columns = [table.get_cells(role) for role in ("procedure", *MILESTONES) if role in table.roles]
    for index, cell in enumerate(cells):
        if cell not in subjects:
            continue
        subject = subjects[cell]
        is_blank_case = bool(case_columns) and all(_BLANK_OR_COUNT.fullmatch(column[index]) for column in case_columns)
        if _ROW_COUNT_LABEL.fullmatch(subject) or subject in groups or is_blank_case:
            table.reject_row(index, _SUMMARY_ROW_REASON)


def _reject_procedure_totals(table: MappedTable) -> None:
    """Reject the totals that are labelled in the procedure column.

    `Thyroidectomy, total` is a case, so a row with an empty label or more than `Total` must also match a sum.
    """
    procedures = table.get_cells("procedure")
    subjects = _find_total_labels(procedures)
    for index, procedure in enumerate(procedures):
        if procedure in subjects and _ROW_COUNT_LABEL.fullmatch(subjects[procedure]):
            table.reject_row(index, _SUMMARY_ROW_REASON)

    # If the table has ids or times, a total row is already rejected for lacking them.
    if not set(table.roles) & {"case_id", *MILESTONES}:
        groups = {*procedures, *table.get_cells("room"), *table.get_cells("service")}
        candidate_labels = {procedure for procedure, subject in subjects.items() if subject in groups}
        _reject_matching_sums(table, [procedure in candidate_labels or not procedure for procedure in procedures])


def _reject_matching_sums(table: MappedTable, is_candidate: list[bool]) -> None:
    """Reject each candidate row whose duration is the sum of the cases since the last total, or of all so far."""
    role = next((role for role in table.roles if role in DURATION_ROLES), None)
    if role is None or not any(is_candidate):
        return
    group_case_count = 0
    group_sum = 0.0
    table_sum = 0.0
    for index, amount in enumerate(map(_parse_number_or_zero, table.get_cells(role))):
        is_group_total = group_case_count > 1 and math.isclose(amount, group_sum)
        is_table_total = index > 1 and math.isclose(amount, table_sum)
        if is_candidate[index] and amount and (is_group_total or is_table_total):
            table.reject_row(index, _SUMMARY_ROW_REASON)
        if index in table.rejection_reasons:
            group_case_count = 0
            group_sum = 0.0
        else:
            group_case_count += 1
            group_sum += amount
            table_sum += amount


def _parse_number_or_zero(cell: str) -> float:
    try:
        return parse_number(cell)
    except ValueError:
        return 0.0
