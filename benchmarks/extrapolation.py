"""Trains on cases up to a maximum duration, and scores held-out cases after they exceed it.

python -m benchmarks.extrapolation VITALDB_RECORDS
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.degraded_inputs import compute_calibration_metrics
from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.backtest import BacktestDataset
from orcast.models.training import train_model
from orcast.schemas.record_files import read_records
from tests.splits import split_by_patient


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path, help="from `orcast import vitaldb`")
    parser.add_argument("--longest", type=float, default=360, metavar="MINUTES")
    parser.add_argument("--split", type=int, default=3)
    arguments = parser.parse_args()

    history = History.from_charts(build_charts(read_records(arguments.records)).values())
    training_cases, test = split_by_patient(history.cases, 2, arguments.split)
    model = train_model(
        replace(history, cases=[case for case in training_cases if case.minutes <= arguments.longest]), preset="quick"
    )
    dataset = BacktestDataset.from_cases(
        [case for case in test if case.minutes > arguments.longest], history.span, {}, include_progress_rows=False
    )
    extrapolated_rows = np.flatnonzero(
        np.concatenate([request.elapsed_minutes for request in dataset.requests]) > arguments.longest
    )
    for name, forecaster in ("model", model), ("bayesian", model.fallback):
        print(
            f"{name}, on {len(dataset.cases)} cases:",
            compute_calibration_metrics(dataset, dataset.score_forecaster(forecaster), extrapolated_rows),
        )


if __name__ == "__main__":
    main()
