"""Measures the coverage of the pre-operative 80% interval for procedure names that are not in training.

python -m benchmarks.new_procedures VITALDB_RECORDS
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.models.preop.pipeline import PreopModel
from orcast.schemas.forecasts import P10_INDEX, P90_INDEX
from orcast.schemas.record_files import read_records
from tests.splits import split_by_patient


def score_split(history, size, seed):
    """Return a row for each test case with a new name: whether it is covered with and without the narrowing."""
    training_cases, test_cases = split_by_patient(history.cases, 4, seed)
    order = np.random.default_rng(seed).permutation(len(training_cases))
    training_cases = [training_cases[index] for index in sorted(order[: size or None])]
    preop, _ = PreopModel.fit(training_cases, history.span, seed=seed, quick=True, base=None, on_progress=len)
    adjuster = preop.pipeline.adjuster.model_copy(update={"new_procedure_narrowing": 0.0})
    unnarrowed = replace(preop, pipeline=preop.pipeline.model_copy(update={"adjuster": adjuster}))
    known_names = {case.booking.procedure for case in training_cases}
    cases = [case for case in test_cases if case.booking.procedure not in known_names]
    minutes = np.array([case.minutes for case in cases])
    quantiles = np.array([model.predict([case.booking for case in cases]).quantiles for model in (preop, unnarrowed)])
    return ((quantiles[..., P10_INDEX] <= minutes) & (minutes <= quantiles[..., P90_INDEX])).T


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path, help="from `orcast import vitaldb`")
    parser.add_argument("--sizes", type=int, nargs="+", default=[300, 1200, 0], help="0 is all cases")
    parser.add_argument("--splits", type=int, nargs="+", default=[11, 12, 13], metavar="SEED")
    arguments = parser.parse_args()

    history = History.from_charts(build_charts(read_records(arguments.records, skip_measurements=True)).values())
    for size in arguments.sizes:
        is_covered = np.concatenate([score_split(history, size, seed) for seed in arguments.splits])
        coverage, unnarrowed_coverage = is_covered.mean(axis=0)
        print(f"{size or 'all'}: {len(is_covered)} cases, {coverage:.1%} covered, {unnarrowed_coverage:.1%} unnarrowed")


if __name__ == "__main__":
    main()
