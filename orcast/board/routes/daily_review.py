"""The routes of the daily review, which compares a day's published forecasts with the outcomes."""

import threading
from datetime import date, time, timedelta
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.concurrency import run_in_threadpool

from orcast.analytics.daily_review.summary import build_daily_review, build_room_plot, format_day_title
from orcast.board.board import DayLogLoader
from orcast.board.page_messages import DailyReviewSheet
from orcast.board.routes.dependencies import BoardDependency, SiteDependency
from orcast.common.errors import OrcastError
from orcast.presentation.pages import get_template_environment

MAX_CONCURRENT_REVIEWS = 3
# After a weekend or a holiday, "yesterday" is the most recent day that had cases.
_MAX_LOOKBACK_DAYS = 4
_TEMPLATE_PACKAGE = "orcast.analytics.daily_review"

router = APIRouter(prefix="/api", tags=["reading"])
_review_semaphore = threading.BoundedSemaphore(MAX_CONCURRENT_REVIEWS)


@router.get("/day", operation_id="past_day_api_day_get", summary="Past Day")
async def get_daily_review(
    board: BoardDependency,
    site: SiteDependency,
    day: Annotated[date | None, Query(description="By default, the last day before today that had cases")] = None,
    at: Annotated[time | None, Query(description="A local time, for each room's `chosen_forecast`")] = None,
    format: Annotated[Literal["json", "sheet"], Query(description="`sheet` is for the board's own page")] = "json",
) -> dict[str, Any]:
    """Each room's forecasts as they were sent, its alerts, advice and entries, and when its day really ended."""
    state = site.state
    if at and at.tzinfo:
        raise HTTPException(422, "at: expected a local time with no UTC offset, such as 13:05")
    if not state.now or board.day_log_loader is None:
        raise HTTPException(409, "the board has had no messages yet")
    today = state.site.get_working_day(state.now)
    if day and not date(2000, 1, 1) <= day <= today:
        raise HTTPException(422, f"choose a day from 2000 up to today, which is {today}")
    previous_days = [today - timedelta(days=days_ago) for days_ago in range(1, _MAX_LOOKBACK_DAYS + 1)]
    days = [day] if day else [*previous_days, today]

    if not _review_semaphore.acquire(blocking=False):
        raise HTTPException(429, f"{MAX_CONCURRENT_REVIEWS} days are being read; try again in a few seconds")
    try:
        review = await run_in_threadpool(_review_first_day_with_cases, board.day_log_loader, state.name, days, at)
    except OrcastError:
        raise HTTPException(503, "the day's messages could not be read") from None
    finally:
        _review_semaphore.release()
    if format == "sheet":
        template = get_template_environment(_TEMPLATE_PACKAGE).get_template("daily_review.html")
        sheet = template.render(site=review, build_room_plot=build_room_plot)
        return DailyReviewSheet(date=review["date"], title=review["title"], today=today, sheet=sheet).model_dump()
    return review


@router.get("/day.css", include_in_schema=False)
async def get_daily_review_stylesheet() -> Response:
    return Response(
        get_template_environment(_TEMPLATE_PACKAGE).get_template("daily_review.css").render(), media_type="text/css"
    )


def _review_first_day_with_cases(
    load_day_logs: DayLogLoader, site: str, days: list[date], chosen_time: time | None
) -> dict[str, Any]:
    logs = load_day_logs(site, days)
    log = next((log for log in logs if log.list_case_times()), logs[0])
    return {
        "date": log.day,
        "title": format_day_title(log.day),
        **build_daily_review(log, log.list_case_times(), chosen_time),
    }
