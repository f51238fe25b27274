"""Measures calibration on test cases whose records are dropped or delayed."""

import random
from datetime import timedelta

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.backtest import BacktestDataset
from orcast.evaluation.scores import compute_calibration_error

MEAN_MINUTES_TO_OUTAGE = 90
MEAN_DELAY_MINUTES = 15


def drop_vitals_feed(record, case):
    """Return None for vitals after a random outage time, which is independent of the case's duration."""
    outage_time = case.start + 60 * random.Random(record.case_id).expovariate(1 / MEAN_MINUTES_TO_OUTAGE)
    return None if record.kind == "vitals" and record.documented_at.timestamp() > outage_time else record


def delay_documentation(record, case):
    if record.kind not in ("event", "medication"):
        return record
    delay = timedelta(minutes=random.Random(f"{record.case_id} {record.name}").expovariate(1 / MEAN_DELAY_MINUTES))
    return record.model_copy(update={"documented_at": record.documented_at + delay})


def compute_calibration_metrics(dataset, predictions, rows):
    return {
        "crps": float(predictions.crps[rows].mean()),
        "coverage": float(predictions.is_covered(dataset.remaining_minutes)[rows].mean()),
        "one_hour_error": float(
            compute_calibration_error(predictions.survival[rows, 0], dataset.remaining_minutes[rows] > 60)
        ),
    }


def score_degraded_inputs(model, test, records):
    """`records` are those of the `test` cases. Only cases with vitals are scored for a dropped feed."""
    cases, metrics = {case.chart.case_id: case for case in test}, {}
    for degrade in (drop_vitals_feed, delay_documentation):
        degraded_records = filter(None, (degrade(record, cases[record.case_id]) for record in records))
        dataset = BacktestDataset.from_cases(
            History.from_charts(build_charts(degraded_records).values(), model.span).cases,
            model.span,
            {},
            include_progress_rows=False,
        )
        rows = dataset.find_rows_with_vitals() if degrade is drop_vitals_feed else dataset.tick_rows
        metrics[degrade.__name__] = compute_calibration_metrics(dataset, dataset.score_forecaster(model), rows)
    return metrics
