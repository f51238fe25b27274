"""Planning of one day from its bookings."""

from __future__ import annotations

import json
from collections.abc import Collection
from datetime import date as Date
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from orcast.common.arguments import AnyPath, ProgressCallback, check_range, parse_date, print_to_stderr
from orcast.common.files import OWNER_ONLY_MODE, create_atomic_directory
from orcast.common.limits import MAX_MOVES
from orcast.sources.loading import (
    load_optional_note_settings,
    load_required_sites,
)
from orcast.sources.records import Records
from orcast.sources.scheduling import read_scheduling_problem
from orcast.sources.tables import TableOptions

if TYPE_CHECKING:
    import pyarrow as pa

    from orcast.models.model import Model
    from orcast.optimization.plans import Plan
    from orcast.optimization.problem import SchedulingProblem


PLAN_FILE_NAME = "plan.json"


class DayPlan(dict[str, Any]):
    """The contents of plan.json. `str` gives the advice, and a notebook renders the printable sheet."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.model_dump(mode="json"))
        self._plan = plan

    @property
    def cases(self) -> pa.Table:
        """The planned cases as a flat table, ordered by room and position."""
        import pyarrow as pa

        return pa.Table.from_pylist([case.model_dump() for case in self._plan.cases])

    def save(self, folder: AnyPath) -> None:
        """Write plan.html, plan.xlsx and plan.json to the directory `folder`, atomically and owner-only."""
        from orcast.board.planning.rendering import render_plan_page
        from orcast.board.planning.workbook import build_plan_workbook

        with create_atomic_directory(Path(folder), PLAN_FILE_NAME) as staging_directory:
            (staging_directory / PLAN_FILE_NAME).write_text(json.dumps(self, indent=1) + "\n", encoding="utf-8")
            (staging_directory / "plan.html").write_text(render_plan_page(self._plan), encoding="utf-8")
            (staging_directory / "plan.xlsx").write_bytes(build_plan_workbook(self._plan))
            for path in staging_directory.iterdir():
                path.chmod(OWNER_ONLY_MODE)

    def __str__(self) -> str:
        plan = self._plan
        moves = [f"{move.headline}, to save {move.saves_minutes:.0f} min." for move in plan.moves]
        unplaced = [f"Case {case.case_id} needs a room." for case in plan.cases if case.state == "needs_room"]
        return "\n".join([f"{plan.date:%A} {plan.date}: {plan.summary}", *moves, *unplaced, *plan.notes])

    def _repr_html_(self) -> str:
        from orcast.board.planning.rendering import render_plan_page
        from orcast.presentation.pages import wrap_in_iframe

        return wrap_in_iframe("Plan", render_plan_page(self._plan))


def plan(
    bookings: Records,
    model: Model | AnyPath,
    *,
    config: AnyPath,
    date: str | Date | None = None,
    at: str | datetime | None = None,
    max_moves: int | None = None,
    pinned: Collection[str] = (),
    closed: Collection[str] = (),
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> DayPlan:
    """Plan a day: the moves that save most overtime, when patients should be ready, and how many rooms to staff late.

    Args:
        bookings: Records, or a table with one row for each booking.
        model: A model, or its directory.
        config: The settings file, with the site's time zone and shift ends.
        date: The day to plan. Defaults to the next day with pending cases.
        at: Use only records documented by this time. Cases that have begun keep their room. A time with no offset is in
            the site's time zone.
        max_moves: The maximum number of moves. Defaults to the site's `max_moves` setting.
        pinned: Ids of cases that must keep their room.
        closed: Names of rooms that cannot be used.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `bookings`.

    Returns:
        The plan, as a dictionary with a `save` method and a `cases` table.

    Raises:
        OrcastError: The input, the settings or the model is invalid, or the day has no cases.

    Examples:
        >>> plan = orcast.plan("records.jsonl", "model", config="sites.toml", max_moves=2)
        >>> len(plan["moves"]) <= 2
        True
        >>> plan.save("plan")
    """
    day = None if date is None else parse_date(date)
    problem = read_scheduling_problem(
        bookings, model, load_required_sites(config), day, at, say, table, load_optional_note_settings(config)
    )
    return build_day_plan(problem.apply_constraints(_to_name_list(pinned), _to_name_list(closed)), max_moves)


def build_day_plan(problem: SchedulingProblem, max_moves: int | None) -> DayPlan:
    """Solve `problem` with at most `max_moves` moves, or with the site's limit if that is None."""
    from orcast.optimization.plans import build_plan

    if max_moves is not None:
        check_range("max_moves", max_moves, 0, MAX_MOVES)
    return DayPlan(build_plan(problem, max_moves))


def _to_name_list(value: Collection[str]) -> list[str]:
    return [value] if isinstance(value, str) else [str(name) for name in value]
