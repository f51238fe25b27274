"""The Capacity page's report: the coming blocks that will probably go unused, and the analysis of past blocks."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from orcast.analytics.blocks.allocation import MIN_WEEK_COUNT, recommend_allocation
from orcast.analytics.blocks.output import build_block_worksheets
from orcast.analytics.blocks.upcoming import forecast_upcoming_blocks
from orcast.analytics.blocks.usage import RoomHistory, infer_blocks, match_blocks, summarize_blocks
from orcast.analytics.review.cases import BookedCase, SiteCases
from orcast.board.capacity.open_lists import iter_upcoming_problems
from orcast.board.planning.planner import Planner
from orcast.config.sites import Site
from orcast.connectors.site_blocks import load_block_schedules
from orcast.presentation.pages import get_template_environment, to_json_value
from orcast.presentation.text import build_natural_sort_key
from orcast.presentation.workbooks import build_workbook
from orcast.schemas.forecasts import MEDIAN_INDEX

_MIN_UNUSED_PROBABILITY = 0.5


def build_capacity_report(
    site_name: str, sites: Mapping[str, Site], cases: SiteCases, planner: Planner | None, now: float
) -> dict[str, Any]:
    """Analyse the blocks of `site_name`.

    Args:
        site_name: The site to analyse.
        sites: Every site's settings, since one block schedule can cover several.
        cases: The site's past cases.
        planner: Provides the future bookings. Without bookings, or with too little history, `unused_blocks` is None.
        now: The current time, in seconds since the epoch.
    """
    site = sites[site_name]
    history = RoomHistory.from_cases(cases.performed, site)
    schedule = load_block_schedules(sites).get(site_name)
    blocks = match_blocks(schedule, history) if schedule else infer_blocks(history)
    bookings = list(_iter_bookings(planner, site_name, site, now)) if planner else []
    upcoming_blocks = forecast_upcoming_blocks(blocks, history, bookings, now) if bookings else []
    # A probability of zero needs no history, so it does not show that the other blocks were assessed.
    has_enough_history = any(upcoming.unused_probability for upcoming in upcoming_blocks)
    unused_blocks = [
        {
            "day": site.get_working_day(upcoming.period.start),
            "start": site.to_local_datetime(upcoming.period.start).time(),
            "end": site.to_local_datetime(upcoming.period.end).time(),
            "room": upcoming.block.room,
            "service": upcoming.block.service,
            "booked_hours": upcoming.booked_hours,
            "unused_probability": upcoming.unused_probability,
        }
        for upcoming in upcoming_blocks
        if (upcoming.unused_probability or 0.0) > _MIN_UNUSED_PROBABILITY
    ]
    days = [case.day for case in cases.performed]
    report: dict[str, Any] = to_json_value(
        {
            "first_day": min(days),
            "last_day": max(days),
            "rooms": sorted({room_day.room for room_day in history.room_days}, key=build_natural_sort_key),
            "services": sorted({case.service for case in history.cases} - {""}),
            "unused_blocks": unused_blocks if has_enough_history else None,
            "blocks_inferred": not schedule,
            "blocks": summarize_blocks(blocks, history, include_surgeons=False),
            "block_allocation": recommend_allocation(blocks, history),
        }
    )
    return report


def _iter_bookings(planner: Planner, site_name: str, site: Site, now: float) -> Iterator[BookedCase]:
    for day, problem in iter_upcoming_problems(planner, site_name, site.get_working_day(now)):
        for update in problem.updates:
            if update.state == "waiting":
                yield BookedCase(
                    day=day,
                    room=update.room or "",
                    service=update.service or "",
                    surgeon=update.surgeon or "",
                    procedure="",
                    scheduled_start=None,
                    booked_minutes=update.quantiles[MEDIAN_INDEX] if update.quantiles else update.scheduled_minutes,
                )


def render_capacity_report(report: Mapping[str, Any]) -> str:
    """Render the result of `build_capacity_report` as a self-contained page."""
    environment = get_template_environment("orcast.board.capacity", "orcast.analytics.blocks")
    return environment.get_template("capacity.html").render(site=report, min_week_count=MIN_WEEK_COUNT)


def build_capacity_workbook(site_name: str, report: Mapping[str, Any]) -> bytes:
    unused_rows = [
        {"Day": block["day"], "From": block["start"][:5], "To": block["end"][:5], "Room": block["room"]}
        | {"Service": block["service"], "Booked, hours": round(block["booked_hours"], 1)}
        | {"Chance that under half is used": round(block["unused_probability"], 2)}
        for block in report["unused_blocks"] or []
    ]
    sheets = {"Likely to go unused": unused_rows, **build_block_worksheets({site_name: report})}
    tables = {title: pa.Table.from_pylist(rows) for title, rows in sheets.items() if rows}
    return build_workbook(tables or {"Blocks": pa.table({"Note": ["These records show no blocks."]})})
