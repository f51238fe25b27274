"""Builds the optimiser's input for one day from a caller's bookings."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import date as Date
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from orcast.charts.chart import END_OF_TIME
from orcast.common.arguments import AnyPath, ProgressCallback
from orcast.common.errors import OrcastError
from orcast.common.names import find_canonical_names
from orcast.config.sites import Site
from orcast.presentation.text import format_count, format_room_label
from orcast.sources.loading import load_model_expectations
from orcast.sources.records import Records, RecordSource
from orcast.sources.tables import TableOptions

if TYPE_CHECKING:
    from orcast.connectors.notes.settings import NoteSettings
    from orcast.models.model import Model
    from orcast.optimization.problem import SchedulingProblem
    from orcast.schemas.forecasts import CaseUpdate

_GENERATED_ID = re.compile(r"row-[0-9a-f]{16}-\d+")


def read_scheduling_problem(
    bookings: Records,
    model: Model | AnyPath,
    sites: Mapping[str, Site],
    day: Date | None,
    at: str | datetime | None,
    on_progress: ProgressCallback,
    table: TableOptions,
    notes: NoteSettings | None = None,
) -> SchedulingProblem:
    """Read `bookings` and return the scheduling problem for `day`.

    The import's row counts and warnings are in the problem's notes, as a plan's reader does not see `on_progress`.

    Args:
        bookings: Records or a table of bookings.
        model: The model, or its directory.
        sites: The sites by name.
        day: The day to plan, or None for the next day with pending cases.
        at: Use only records documented by this time. A time with no offset is in the site's time zone.
        on_progress: Receives progress messages and warnings.
        table: Options for reading a table.
        notes: Settings for extracting fields from notes, if enabled.

    Raises:
        OrcastError: `sites` is empty, or the input is invalid.
    """
    if not sites:
        raise OrcastError("a plan needs the settings file, with the site's time zone and shift ends")
    source = RecordSource(
        bookings,
        sites,
        on_progress,
        table if at or table.get("purpose") else {**table, "purpose": "bookings"},
        day=day,
        expectations=load_model_expectations(model),
        bookings_only=True,
        notes=notes,
    )
    charts = source.read_charts().values()

    from orcast.models.deferred_model import DeferredModel
    from orcast.optimization.problem_builder import build_problem, select_site

    site_name = select_site(charts, sites, table.get("site"))
    forecaster = DeferredModel(Path(model)) if isinstance(model, str | PathLike) else model
    problem = build_problem(
        charts, forecaster, site_name, sites[site_name], day, _parse_planning_time(at, day, sites[site_name])
    )
    import_notes = source.import_summary.format_notes("plan") if source.import_summary else []
    booked_count = sum(bool((booking := chart.get_booking(END_OF_TIME)) and not booking.cancelled) for chart in charts)
    if import_notes and at is None and (other_count := booked_count - len(problem.updates)) > 0:
        import_notes.insert(1, f"This plan leaves out {format_count(other_count, 'case')} for another day or site.")
    return replace(problem, updates=_name_cases(_unify_spellings(problem)), notes=[*import_notes, *problem.notes])


def _unify_spellings(problem: SchedulingProblem) -> list[CaseUpdate]:
    """Return the problem's updates with one spelling of each name: the settings', the model's, or the commonest."""
    parameters = problem.room_model.sites.get(problem.site_name)
    known_names = {
        "room": [*(parameters.room_turnover_offsets if parameters else ()), *problem.site.rooms],
        "service": [service for room in problem.site.rooms.values() for service in room.services],
        "surgeon": [],
    }
    spellings = {
        field: find_canonical_names(filter(None, (getattr(update, field) for update in problem.updates)), names)
        for field, names in known_names.items()
    }
    return [
        update.model_copy(update={field: names.get(getattr(update, field)) for field, names in spellings.items()})
        for update in problem.updates
    ]


def _name_cases(updates: list[CaseUpdate]) -> list[CaseUpdate]:
    """Replace each generated case id with the case's room and position in that room's list, as in `OR 6 #3`."""
    case_counts = Counter[str | None]()
    names = {}
    for update in sorted(updates, key=lambda update: (update.scheduled_start is None, update.scheduled_start)):
        case_counts[update.room] += 1
        if _GENERATED_ID.fullmatch(update.case_id):
            room_label = format_room_label(update.room) if update.room else "Unassigned"
            names[update.case_id] = f"{room_label} #{case_counts[update.room]}"
    return [update.model_copy(update={"case_id": names.get(update.case_id, update.case_id)}) for update in updates]


def _parse_planning_time(at: str | datetime | None, day: Date | None, site: Site) -> float | None:
    if at is None:
        return None
    text = str(at)
    if day and ":" in text[:3]:
        text = f"{day}T{text.zfill(5)}"
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise OrcastError(f"{at!r} is not a time such as 2027-03-02T13:00, or 13:00 along with a date") from None
    return (parsed if parsed.tzinfo else parsed.replace(tzinfo=site.timezone)).timestamp()
