"""The capacity routes: blocks, scenarios, lists with space for a new case, and the recovery room.

None changes any state. The analytics are imported on first use, as SciPy is slow to import.
"""

import json
from datetime import timedelta
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse

from orcast.analytics.review.cases import SiteCases, select_reviewed_cases
from orcast.board.board import Board
from orcast.board.capacity.open_lists import OpenLists, find_open_lists
from orcast.board.capacity.recovery import forecast_problem_recovery
from orcast.board.routes.advice import (
    AddOnQuery,
    apply_site_parameters,
    build_add_on,
    build_today_problem,
    limit_concurrent_plans,
    require_planner,
    run_in_thread,
)
from orcast.board.routes.dependencies import DENY_WALL_DISPLAYS, BoardDependency, SiteDependency
from orcast.board.routes.downloads import build_download_response
from orcast.board.routes.imports import read_past_export, run_import
from orcast.board.state import SiteState
from orcast.charts.chart import build_charts
from orcast.common.errors import OrcastError
from orcast.connectors.table.reader import FileContent
from orcast.schemas.records import Name
from orcast.schemas.recovery import RecoveryForecast

STORED_HISTORY_DAYS = 26 * 7
_MAX_SCENARIO_LENGTH = 10_000

router = APIRouter(prefix="/api", tags=["capacity"])

_FileName = Annotated[Name | None, Query(description="Names the export in the body. Omit it to use the stored cases")]
_Format = Literal["json", "html", "xlsx"]


class _PastCasesSource(NamedTuple):
    """An uploaded export if there is one, or else the board's stored cases before the working day of `now`."""

    board: Board
    state: SiteState
    now: float
    upload: FileContent | None

    def read_cases(self) -> SiteCases:
        if self.upload:
            charts = list(build_charts(read_past_export(self.upload, self.state).iter_records()).values())
        elif self.board.history_loader:
            today = self.state.site.get_working_day(self.now)
            charts = self.board.history_loader(today - timedelta(days=STORED_HISTORY_DAYS), today - timedelta(days=1))
        else:
            charts = []
        if not (charts or self.upload):
            raise HTTPException(409, "this board has no past cases; choose an export of them")
        name = self.upload.name if self.upload else "The stored history"
        cases, _ = select_reviewed_cases(charts, {self.state.name: self.state.site}, name)
        return cases[self.state.name]


async def _read_source(request: Request, board: Board, state: SiteState, file_name: str | None) -> _PastCasesSource:
    upload = FileContent(file_name, await request.body()) if file_name else None
    return _PastCasesSource(board, state, build_today_problem(state).timestamp, upload)


@router.get("/recovery")
async def get_recovery(board: BoardDependency, site: SiteDependency) -> RecoveryForecast:
    """Arrivals in the recovery room for four hours, and its occupancy if the board's model has learned stays."""
    problem = build_today_problem(site.state)
    return await run_in_thread(lambda: forecast_problem_recovery(apply_site_parameters(problem, board)))


@router.get("/lists", dependencies=[DENY_WALL_DISPLAYS])
async def find_lists(board: BoardDependency, site: SiteDependency, case: Annotated[AddOnQuery, Query()]) -> OpenLists:
    """The lists of the next two weeks in which a new case fits. Give its minutes, its procedure, or both."""
    problem = build_today_problem(site.state)
    planner = require_planner(board)

    def compute_response() -> OpenLists:
        add_on, _ = build_add_on(case, problem, planner)
        return find_open_lists(add_on, planner, problem)

    with limit_concurrent_plans():
        return await run_in_thread(compute_response)


@router.post("/blocks", dependencies=[DENY_WALL_DISPLAYS])
async def analyze_blocks(
    request: Request,
    board: BoardDependency,
    site: SiteDependency,
    file_name: _FileName = None,
    format: _Format = "json",
) -> Response:
    """How blocks were used, what to reallocate, and the coming blocks that will probably go unused."""
    source = await _read_source(request, board, site.state, file_name)
    name = site.state.name
    sites = {site_name: channel.state.site for site_name, channel in board.channels.items()}

    def compute_response() -> Response:
        from orcast.board.capacity.blocks import build_capacity_report, build_capacity_workbook, render_capacity_report

        report = build_capacity_report(name, sites, source.read_cases(), board.planner, source.now)
        if format == "xlsx":
            return build_download_response("blocks.xlsx", build_capacity_workbook(name, report))
        return JSONResponse(report | ({"page": render_capacity_report(report)} if format == "html" else {}))

    return await run_import(compute_response)


@router.post("/scenario", dependencies=[DENY_WALL_DISPLAYS])
async def run_scenario(
    request: Request,
    board: BoardDependency,
    site: SiteDependency,
    changes: Annotated[str, Query(max_length=_MAX_SCENARIO_LENGTH, description="A scenario file's keys, as JSON")],
    file_name: _FileName = None,
    format: _Format = "json",
) -> Response:
    """The past period simulated with `changes`, as in scenario.json. `html` adds it as a `page`."""
    source = await _read_source(request, board, site.state, file_name)
    name, sites = site.state.name, {site.state.name: site.state.site}

    def compute_response() -> Response:
        from orcast.analytics.scenarios.definition import parse_scenario
        from orcast.analytics.scenarios.output import build_scenario_workbook, render_scenario
        from orcast.analytics.scenarios.summary import build_scenario_report

        scenario = parse_scenario(_parse_json(changes), "changes")
        report = build_scenario_report({name: source.read_cases()}, sites, scenario)
        if format == "xlsx":
            return build_download_response("scenario.xlsx", build_scenario_workbook(report))
        return JSONResponse(report | ({"page": render_scenario(report, has_heading=False)} if format == "html" else {}))

    return await run_import(compute_response)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise OrcastError("changes: expected a JSON object") from None
