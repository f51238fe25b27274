"""The routes for dropped tables: the preview, the site's mapping, and the review of a past export.

A file is never kept. The review is imported on first use, as SciPy is slow to import.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from orcast.board.access import audit
from orcast.board.imports.mappings import MappingChanges, load_site_mapping, update_site_mapping
from orcast.board.imports.preview import TablePreview, build_table_preview, format_page_error
from orcast.board.routes.dependencies import DENY_WALL_DISPLAYS, BoardDependency, PrincipalDependency, SiteDependency
from orcast.board.routes.downloads import build_download_response
from orcast.board.state import SiteState
from orcast.charts.chart import build_charts
from orcast.common.errors import OrcastError
from orcast.connectors.site_blocks import load_block_schedules
from orcast.connectors.table.importer import ValidatedTables, validate_tables
from orcast.connectors.table.options import ImportOptions, Purpose
from orcast.connectors.table.reader import FileContent
from orcast.schemas.records import Name

MAX_CONCURRENT_IMPORTS = 2

router = APIRouter(prefix="/api", tags=["tables"], dependencies=[DENY_WALL_DISPLAYS])
_import_semaphore = asyncio.Semaphore(MAX_CONCURRENT_IMPORTS)

_PurposeQuery = Annotated[Purpose, Query(description="`bookings` for a list to plan, `log` for past cases")]
_ReviewFormat = Literal["json", "html", "xlsx"]
ResultT = TypeVar("ResultT")


@router.post("/table")
async def preview_table(
    request: Request,
    board: BoardDependency,
    site: SiteDependency,
    file_name: Name,
    purpose: _PurposeQuery,
    day: date | None = None,
) -> TablePreview:
    """How a spreadsheet, sent as `application/octet-stream`, is read with the site's mapping."""
    file = FileContent(file_name, await request.body())

    def compute_preview() -> TablePreview:
        options = _build_import_options(site.state, purpose)
        if purpose == "bookings":
            options = replace(options, purpose=purpose, day=day)
            if board.planner:
                options = replace(options, training_config=board.planner.get_import_config())
        return build_table_preview(file, options)

    return await run_import(compute_preview)


@router.post("/review")
async def review_table(
    request: Request, site: SiteDependency, file_name: Name, surgeons: bool = False, format: _ReviewFormat = "json"
) -> Response:
    """The review of a past export, sent as `application/octet-stream`: review.json, review.html or review.xlsx."""
    file = FileContent(file_name, await request.body())
    return await run_import(lambda: _build_review_response(file, site.state, format, include_surgeons=surgeons))


@router.get("/mapping")
async def get_mapping(site: SiteDependency, purpose: _PurposeQuery) -> Response:
    """The site's mapping, as a file for the commands' `--mapping` option."""
    mapping = await run_import(lambda: load_site_mapping(site.state.name, purpose))
    return build_download_response(f"{purpose}.mapping.toml", mapping.format_toml(), "application/toml")


@router.post("/mapping")
async def update_mapping(
    request: Request,
    site: SiteDependency,
    principal: PrincipalDependency,
    purpose: _PurposeQuery,
    changes: MappingChanges,
) -> dict[str, bool]:
    """Change how the site's spreadsheets are read."""
    try:
        # This runs on the event loop, so that two updates cannot interleave.
        update_site_mapping(site.state.name, purpose, changes)
    except OrcastError as error:
        raise HTTPException(422, str(error)) from None
    audit.log_event("mapping changed", request, principal, site=site.state.name, purpose=purpose)
    return {"saved": True}


def _build_import_options(state: SiteState, purpose: Purpose) -> ImportOptions:
    mapping = load_site_mapping(state.name, purpose)
    return ImportOptions(state.site.timezone, mapping, site=state.name, sites={state.name: state.site})


def read_past_export(file: FileContent, state: SiteState) -> ValidatedTables:
    """Validate `file` with the site's mapping. Staff names are kept, so the caller must store no record."""
    options = _build_import_options(state, "log")
    options = replace(options, mapping=options.mapping.model_copy(update={"keep_staff_names": True}))
    return validate_tables([file], options, on_progress=lambda message: None)


def _build_review_response(
    file: FileContent, state: SiteState, file_format: _ReviewFormat, *, include_surgeons: bool
) -> Response:
    from orcast.analytics.review.cases import select_reviewed_cases
    from orcast.analytics.review.output import build_worksheets, render_review_page
    from orcast.analytics.review.summary import build_review
    from orcast.presentation.workbooks import build_workbook

    sites = {state.name: state.site}
    tables = read_past_export(file, state)
    cases, notes = select_reviewed_cases(build_charts(tables.iter_records()).values(), sites, file.name)
    review = build_review(cases, sites, include_surgeons=include_surgeons, block_schedules=load_block_schedules(sites))
    review["notes"] = [*notes, *tables.summary.format_notes("review")]
    if file_format == "json":
        return JSONResponse(review)
    content = render_review_page(review) if file_format == "html" else build_workbook(build_worksheets(review))
    return build_download_response(f"review.{file_format}", content)


async def run_import(function: Callable[[], ResultT]) -> ResultT:
    if _import_semaphore.locked():
        raise HTTPException(429, f"{MAX_CONCURRENT_IMPORTS} files are being read; try again in a few seconds")
    async with _import_semaphore:
        try:
            return await run_in_threadpool(function)
        except OrcastError as error:
            raise HTTPException(422, format_page_error(error)) from None
