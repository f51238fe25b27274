"""Measures the learning curve of orcast, LightGBM and the Bayesian method on held-out patients.

    python -m benchmarks.learning_curve VITALDB_RECORDS --sizes 100 300 600 1200 0

A quarter of the patients are the test set. The training sets are nested random samples of the other cases.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.backtest import BacktestDataset
from orcast.evaluation.baselines.lightgbm_cases import LightGbmForecaster
from orcast.evaluation.scores import bootstrap_ratio
from orcast.models.training import train_model
from orcast.schemas.record_files import read_records
from tests.splits import split_by_patient


def format_scores(training, dataset, preset, seed):
    """Train each forecaster on `training`, and return a Markdown table row of its scores on `dataset`."""
    model = train_model(training, preset=preset, seed=seed)
    lightgbm = LightGbmForecaster.fit(training, seed=seed, quick=preset == "quick", on_progress=lambda message: None)
    rows = dataset.tick_rows
    predictions = dataset.score_forecaster(model)
    cells = [f"{len(training.cases):,}", f"{predictions.crps[rows].mean():.1f}"]
    for baseline in (lightgbm, model.fallback):
        baseline_crps = dataset.score_forecaster(baseline).crps[rows]
        ratio = bootstrap_ratio(predictions.crps[rows], baseline_crps, dataset.case_indices[rows])
        cells += [f"{baseline_crps.mean():.1f}", f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"]
    cells.append(f"{dataset.estimate_coverage(predictions, rows).value:.1%}")
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path, help="from `orcast import vitaldb`")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 300, 600, 1200, 0], help="0 is all cases")
    parser.add_argument("--split", type=int, default=3, metavar="SEED")
    parser.add_argument("--preset", choices=["default", "quick"], default="default")
    arguments = parser.parse_args()

    history = History.from_charts(build_charts(read_records(arguments.records)).values())
    training_cases, test_cases = split_by_patient(history.cases, 4, arguments.split)
    dataset = BacktestDataset.from_cases(test_cases, history.span, {}, include_progress_rows=False)
    order = np.random.default_rng(arguments.split).permutation(len(training_cases))
    print(f"{len(test_cases):,} test cases")
    print("| Training cases | orcast | LightGBM | Ratio | Bayesian | Ratio | Inside the 80% interval |", flush=True)
    for size in arguments.sizes:
        training = replace(history, cases=[training_cases[index] for index in sorted(order[: size or None])])
        print(format_scores(training, dataset, arguments.preset, arguments.split), flush=True)


if __name__ == "__main__":
    main()
