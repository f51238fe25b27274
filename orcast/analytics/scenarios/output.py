"""A scenario's output files: scenario.html, scenario.xlsx and scenario.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from orcast.analytics.review.estimators import SampleEstimate, is_significant
from orcast.common.files import create_atomic_directory
from orcast.presentation.pages import get_template_environment
from orcast.presentation.text import format_count
from orcast.presentation.workbooks import build_workbook

SCENARIO_FILENAME = "scenario.json"

JsonObject = Mapping[str, Any]

_METRIC_HEADINGS = {
    "case_count": "Cases done",
    "unplaced_case_count": "Cases with no room",
    "overtime_hours": "Overtime, hours",
    "idle_hours": "Idle time, hours",
    "cost_hours": "Cost, in idle hours",
}
_STAFFING_HEADINGS = {
    "rostered_hours": "Rostered hours",
    "uncovered_hours": "Case hours beyond the teams on shift",
    "cost_hours": "Staff cost, in rostered hours",
}
_VERSION_HEADINGS = {"baseline": "as it was", "scenario": "with the changes"}


def format_verdict(site: JsonObject) -> str:
    """Return the conclusion for one site of scenario.json, in one or two sentences."""
    # A roster determines what is paid, in place of the rooms' shift ends.
    staffing = site["staffing"]
    difference = SampleEstimate(
        **(staffing["cost_hours"]["difference"] if staffing else site["difference"]["cost_hours"])
    )
    amount = f"{abs(difference.value):,.0f} hours"
    if site["hour_cost"]:
        amount += f", or {site['currency']}{abs(difference.value) * site['hour_cost']:,.0f},"
    period = f"over {format_count(site['day_count'], 'day')}"
    if is_significant(difference):
        verdict = f"This would have {'saved' if difference.value < 0 else 'cost'} {amount} {period}."
    else:
        verdict = f"This would have made no clear difference to the cost {period}."
    if unplaced_count := site["scenario"]["unplaced_case_count"]:
        return f"{format_count(unplaced_count, 'case')} would have had no room, and the cost omits them. {verdict}"
    return verdict


def render_scenario(report: JsonObject, *, has_heading: bool = True) -> str:
    """Render `report` as a self-contained page."""
    template = get_template_environment("orcast.analytics.scenarios").get_template("scenario.html")
    return template.render(
        **report,
        has_heading=has_heading,
        metric_headings=_METRIC_HEADINGS,
        staffing_headings=_STAFFING_HEADINGS,
        format_verdict=format_verdict,
    )


def build_scenario_workbook(report: JsonObject) -> bytes:
    """Return scenario.xlsx, with the totals and the figures of each room and each day."""
    sheets: dict[str, list[dict[str, Any]]] = {"Totals": [], "By room": [], "By day": []}
    for name, site in report["sites"].items():
        for metric, heading in _METRIC_HEADINGS.items():
            totals = {version: site[version][metric] for version in _VERSION_HEADINGS}
            sheets["Totals"].append(
                {"Site": name, "Measure": heading, "Real": site["actual"][metric]}
                | _build_comparison_cells(totals, site["difference"][metric])
            )
        for metric, row in (site["staffing"] or {}).items():
            sheets["Totals"].append(
                {"Site": name, "Measure": _STAFFING_HEADINGS[metric]} | _build_comparison_cells(row, row["difference"])
            )
        for title, key in (("By room", "room"), ("By day", "day")):
            sheets[title] += (
                {"Site": name, key.capitalize(): row[key]}
                | {
                    f"{heading}, {label}": round(row[version][metric], 1)
                    for metric, heading in _METRIC_HEADINGS.items()
                    for version, label in _VERSION_HEADINGS.items()
                }
                for row in site[f"{key}s"]
            )
    sheets["Changes"] = [{"Change": change} for change in report["changes"]]
    return build_workbook({title: pa.Table.from_pylist(rows) for title, rows in sheets.items() if rows})


def _build_comparison_cells(totals: JsonObject, difference: JsonObject) -> dict[str, Any]:
    cells = {f"Simulated {label}": totals[version] for version, label in _VERSION_HEADINGS.items()}
    return cells | {"Change": difference["value"], "Change: low": difference["low"], "Change: high": difference["high"]}


def write_scenario(directory: Path, report: JsonObject) -> None:
    """Write scenario.html, scenario.xlsx and scenario.json to `directory`, atomically."""
    with create_atomic_directory(directory, SCENARIO_FILENAME) as staging_directory:
        text = json.dumps(report, indent=1, allow_nan=False) + "\n"
        (staging_directory / SCENARIO_FILENAME).write_text(text, encoding="utf-8")
        (staging_directory / "scenario.html").write_text(render_scenario(report), encoding="utf-8")
        (staging_directory / "scenario.xlsx").write_bytes(build_scenario_workbook(report))
