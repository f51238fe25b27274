import json
from dataclasses import replace

import pytest

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.models.training import train_model
from orcast.schemas.record_files import read_records
from tests.splits import split_by_patient


@pytest.mark.reference
def test_quick_model_outperforms_log_normal_baseline_on_vitaldb(orcast, reference_data, tmp_path):
    records, model = tmp_path / "records.jsonl", tmp_path / "model"
    orcast("import", "vitaldb", reference_data / "vitaldb", "--cases", 1600, "--out", records)
    history = History.from_charts(build_charts(read_records(records)).values())
    training_cases, test_cases = split_by_patient(history.cases, 3, seed=0)
    train_model(replace(history, cases=training_cases), preset="quick").save(model)

    orcast("evaluate", records, "--model", model, "--no-lightgbm", "--out", tmp_path / "report")

    forecasters = json.loads((tmp_path / "report" / "report.json").read_text())["forecasters"]
    assert forecasters["model"]["clock"]["cases"] == len(test_cases)
    assert forecasters["lognormal"]["clock"]["model_gain"]["low"] > 0
    assert 0.72 < forecasters["model"]["clock"]["coverage"]["value"] < 0.88
