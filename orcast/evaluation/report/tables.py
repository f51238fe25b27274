"""Flat Arrow tables of the contents of report.json."""

from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

JsonObject = Mapping[str, Any]


def build_scores_table(report: JsonObject) -> pa.Table:
    """Return a row for each forecaster, with its scores at every fifth minute."""
    return _build_table(
        {"forecaster": scores["name"], "label": scores["label"], **scores["clock"]}
        for scores in report["forecasters"].values()
    )


def build_report_tables(report: JsonObject) -> dict[str, pa.Table]:
    """Return the non-empty tables of `report`, by name."""
    before_surgery = report["before_surgery"]
    rooms = report["rooms"] or {}
    rows_by_name = {
        "before_surgery": [
            {"by": "all", "group": "All", **{key: before_surgery[key] for key in ("cases", "model", "booking")}},
            *({"by": by, **row} for by in ("service", "surgeon") for row in before_surgery[f"by_{by}"]),
        ],
        "calibration": [
            {"by": "all", **report["calibration"]["overall"]},
            *({"by": by, **row} for by, rows in report["calibration"]["groups"].items() for row in rows),
        ],
        "overruns": [
            {"site": shift["site"], "shift_end": shift["shift_end"], "hours_before": decision["hours_before"]}
            | {"forecaster": report["forecasters"][key]["name"], **scores}
            for shift in report["overruns"]
            for decision in shift["decisions"]
            for key, scores in decision["forecasters"].items()
        ],
        "inputs": [{"input": kind, **scores} for kind, scores in (report["inputs"] or {}).get("kinds", {}).items()],
        "room_days": (rooms.get("hourly") or {}).get("days", []),
        "room_shifts": rooms.get("shifts", []),
    }
    tables = {name: _build_table(rows) for name, rows in rows_by_name.items() if rows}
    return {"scores": build_scores_table(report), **tables}


def _build_table(rows: Iterable[JsonObject]) -> pa.Table:
    flat_rows = [_flatten_row(row) for row in rows]
    names = dict.fromkeys(name for row in flat_rows for name in row)
    return pa.table({name: [row.get(name) for row in flat_rows] for name in names})


def _flatten_row(row: JsonObject, prefix: str = "") -> dict[str, Any]:
    """Join nested keys with underscores. An interval's `value` takes the interval's own name."""
    cells: dict[str, Any] = {}
    for key, value in row.items():
        name = prefix if key == "value" else f"{prefix}_{key}".removeprefix("_")
        cells |= _flatten_row(value, name) if isinstance(value, Mapping) else {name: value}
    return cells
