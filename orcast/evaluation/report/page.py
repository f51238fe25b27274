"""Writes report.json and report.html."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orcast.common.files import create_atomic_directory
from orcast.evaluation.report import plots
from orcast.evaluation.report.accuracy import MIN_CASES_PER_GROUP
from orcast.presentation.pages import get_template_environment

REPORT_FILE_NAME = "report.json"


def write_report(directory: Path, report: Mapping[str, Any]) -> None:
    """Write report.json and report.html to `directory` atomically. `report` is the result of `build_report`."""
    page = render_report(report)
    with create_atomic_directory(directory, REPORT_FILE_NAME) as staging_directory:
        (staging_directory / REPORT_FILE_NAME).write_text(
            json.dumps(report, indent=1, allow_nan=False) + "\n", encoding="utf-8"
        )
        (staging_directory / "report.html").write_text(page, encoding="utf-8")


def render_report(report: Mapping[str, Any]) -> str:
    """Render `report` as a standalone HTML page."""
    environment = get_template_environment("orcast.evaluation.report")
    return environment.get_template("report.html").render(
        **report, plots=plots, min_cases_per_group=MIN_CASES_PER_GROUP
    )
