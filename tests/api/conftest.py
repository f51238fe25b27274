import shutil
from pathlib import Path

import pandas as pd
import pytest

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.schemas.record_files import write_records
from orcast.simulator.hospital.scheduling import SITES, simulate

SETTINGS = '[sites.main]\ntimezone = "America/Chicago"\nshift_ends = ["15:00", "17:00"]\n'


@pytest.fixture(scope="session")
def records():
    return list(simulate(40, 2, rooms=4))


@pytest.fixture(scope="session")
def export(records):
    """The same cases as a hospital would export them, in local time."""

    def to_local_time(timestamp):
        return SITES["main"].to_local_datetime(timestamp).replace(tzinfo=None, microsecond=0)

    return pd.DataFrame(
        {
            "Case": case.chart.case_id,
            "Room": case.booking.room,
            "Procedure": case.booking.procedure,
            "Scheduled minutes": case.booking.scheduled_minutes,
            "Scheduled start": to_local_time(case.start // 900 * 900),
            "Anesthesia start": to_local_time(case.start),
            "Anesthesia stop": to_local_time(case.stop),
        }
        for case in History.from_charts(build_charts(records).values()).cases
    )


@pytest.fixture
def working_directory(tmp_path, small_model, records, export, monkeypatch):
    """The working directory, with the files that the examples assume."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(small_model, "model")
    Path("sites.toml").write_text(SETTINGS)
    write_records(Path("records.jsonl"), records)
    export.to_excel("last-year.xlsx", index=False)
    last_day = export["Scheduled start"].dt.date == export["Scheduled start"].max().date()
    export[last_day].drop(columns=["Anesthesia start", "Anesthesia stop"]).to_csv("tomorrow.csv", index=False)
    return tmp_path
