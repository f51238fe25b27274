"""The review's output files: review.html, review.xlsx and review.json."""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import pyarrow as pa

from orcast.analytics.blocks.allocation import MIN_WEEK_COUNT
from orcast.analytics.blocks.output import build_block_worksheets
from orcast.analytics.daily_review.summary import build_room_plot
from orcast.analytics.review.findings import MIN_CASES_PER_PROCEDURE
from orcast.analytics.review.metrics import METRIC_COLUMNS, MetricColumn
from orcast.analytics.review.staffing import MIN_WEEKS_FOR_HOLDOUT
from orcast.common.files import create_atomic_directory
from orcast.presentation.pages import get_template_environment
from orcast.presentation.svg import Axis, LabelledAxis, Plot
from orcast.presentation.workbooks import write_workbook

JsonObject = Mapping[str, Any]
Row = dict[str, Any]

_FRACTION_HEADINGS = tuple(column.heading for column in METRIC_COLUMNS if column.is_fraction)

REVIEW_FILENAME = "review.json"

_MAX_AXIS_LABELS = 4


def build_worksheets(review: JsonObject) -> dict[str, pa.Table]:
    """Return the non-empty worksheets of review.xlsx, by title."""
    sites = review["sites"]
    rows: dict[str, list[Row]] = {}
    if "day" in review:
        rows |= _build_daily_worksheets(review["day"])
    rows["Sites"] = [{"Site": name} | _build_metric_cells(site["overall"]) for name, site in sites.items()]
    for name, site in sites.items():
        for grouping, groups in site["by"].items():
            sheet_rows = [
                {"Site": name, grouping.capitalize(): group["name"]} | _build_metric_cells(group) for group in groups
            ]
            rows.setdefault(f"By {grouping}", []).extend(sheet_rows)
    rows["Worth changing"] = [
        _build_finding_row(name, item) for name, site in sites.items() for item in site["findings"]
    ]
    rows["Staffing"] = [
        _build_staffing_row(name, item) for name, site in sites.items() for item in site["staffing"]["needs"]
    ]
    rows["Worst booked"] = [
        _build_booking_bias_row(name, item) for name, site in sites.items() for item in site["worst_booked"]
    ]
    rows |= build_block_worksheets(sites)
    rows["Definitions"] = [{"Measure": column.heading, "Definition": column.definition} for column in METRIC_COLUMNS]
    return {title: _build_table(sheet_rows) for title, sheet_rows in rows.items() if sheet_rows}


def _build_metric_cells(group: JsonObject) -> Row:
    """Return a row with the point estimates first and the 95% intervals last, so the main values fit on one screen."""
    row = {"Cases": group["cases"]}
    row |= {column.heading: (group[column.key] or {}).get("value") for column in METRIC_COLUMNS}
    row |= {"Overtime in all, hours": group["overtime_hours"], "Idle in all, hours": group["idle_hours"]}
    row |= {"Out of hours, hours": group["out_of_hours_hours"]}
    for column in METRIC_COLUMNS:
        for bound in ("low", "high"):
            row[f"{column.heading}: {bound}"] = (group[column.key] or {}).get(bound)
    return row


def _build_finding_row(site: str, finding: JsonObject) -> Row:
    return {
        "Site": site,
        "Change": finding["action"],
        "Hours a week": finding["hours_a_week"],
        "Why": finding["evidence"],
    }


def _build_staffing_row(site: str, level: JsonObject) -> Row:
    return {
        "Site": site,
        "Weekday": level["weekday"].capitalize(),
        "From": level["begins"][:5] if level["begins"] else "Opening",
        "Until": level["until"][:5],
        "Rooms to staff": level["rooms"],
        "Days chosen on": level["days"],
    }


def _build_booking_bias_row(site: str, row: JsonObject) -> Row:
    return {
        "Site": site,
        "Procedure": row["procedure"],
        "Cases": row["bias"]["sample"],
        "Booked, min": row["booked_minutes"],
        "Takes on average, min": row["mean_minutes"],
        "Median, min": row["median_minutes"],
        "Longer than booked in all, hours": row["hours"],
    }


def _build_daily_worksheets(day: JsonObject) -> dict[str, list[Row]]:
    forecasts = []
    events = []
    for name, site in day["sites"].items():
        events += [_build_event_row(name, None, item) for item in site["happenings"]]
        for room in site["rooms"]:
            events += [_build_event_row(name, room["room"], item) for item in room["happenings"]]
            forecasts += [_build_forecast_row(name, room["room"], item) for item in room["forecasts"]]
    return {"Forecasts": forecasts, "Alerts and entries": events}


def _build_forecast_row(site: str, room: str, forecast: JsonObject) -> Row:
    return {
        "Site": site,
        "Room": room,
        "At": forecast["at"]["clock"],
        "Expected end": forecast["expected"]["clock"],
        "80% range from": forecast["low"]["clock"],
        "To": forecast["high"]["clock"],
        "Real end": forecast["ended"] and forecast["ended"]["clock"],
        "Later than expected by, min": forecast["minutes_late"],
    }


def _build_event_row(site: str, room: str | None, event: JsonObject) -> Row:
    return {
        "Site": site,
        "Room": room,
        "At": event["at"]["clock"],
        "Kind": event["kind"],
        "What": event["text"],
        "Who": event["by"],
        "Outcome": event["outcome"],
    }


def _build_table(rows: list[Row]) -> pa.Table:
    table = pa.Table.from_pylist(rows)
    return table.cast(pa.schema(_add_number_format(field) for field in table.schema))


def _add_number_format(field: pa.Field) -> pa.Field:
    if not pa.types.is_floating(field.type):
        return field
    return field.with_metadata({"format": "0%" if field.name.startswith(_FRACTION_HEADINGS) else "0.0"})


def write_review(directory: Path, review: Mapping[str, Any]) -> None:
    """Write review.html, review.xlsx and review.json to `directory`, atomically."""
    page = render_review_page(review)
    with create_atomic_directory(directory, REVIEW_FILENAME) as staging_directory:
        (staging_directory / REVIEW_FILENAME).write_text(
            json.dumps(review, indent=1, allow_nan=False) + "\n", encoding="utf-8"
        )
        (staging_directory / "review.html").write_text(page, encoding="utf-8")
        write_workbook(staging_directory / "review.xlsx", build_worksheets(review))


def render_review_page(review: Mapping[str, Any]) -> str:
    """Render `review` as a self-contained HTML page. A review with a `day` uses the single-day layout."""
    environment = get_template_environment(
        "orcast.analytics.review", "orcast.analytics.daily_review", "orcast.analytics.blocks"
    )
    return environment.get_template("one_day.html" if "day" in review else "review.html").render(
        **review,
        columns=METRIC_COLUMNS,
        build_trend_plot=_build_trend_plot,
        build_room_plot=build_room_plot,
        min_cases=MIN_CASES_PER_PROCEDURE,
        min_block_weeks=MIN_WEEK_COUNT,
        min_weeks=MIN_WEEKS_FOR_HOLDOUT,
    )


def _build_trend_plot(periods: Sequence[Mapping[str, Any]], column: MetricColumn, period: str) -> Plot | None:
    """Plot one metric and its confidence band over `periods`, omitting the periods that have no interval."""
    plotted_rows = [row for row in periods if row[column.key] and row[column.key]["low"] is not None]
    if len(plotted_rows) < 2:
        return None
    days = [date.fromisoformat(row["name"]) for row in plotted_rows]
    day_offsets = [float((day - days[0]).days) for day in days]
    step = math.ceil(len(days) / _MAX_AXIS_LABELS)
    labels = [f"{day.day} {day:%b}" if period == "week" else f"{day:%b %Y}" for day in days]
    x_axis = LabelledAxis("", dict(zip(day_offsets[::step], labels[::step], strict=True)), end=day_offsets[-1])

    values, lows, highs = ([row[column.key][field] for row in plotted_rows] for field in ("value", "low", "high"))
    y_axis = Axis("", 1, percent=True) if column.is_fraction else Axis("Minutes", 1.3 * max(values))
    plot = Plot(f"{column.title}, by {period}", x_axis, y_axis, width=340, height=210)
    plot.add_band(day_offsets, lows, highs, "range")
    plot.add_line(day_offsets, values, "model")
    return plot
