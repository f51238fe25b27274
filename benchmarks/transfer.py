"""Compares base, fine-tuned and local-only models, with VitalDB's thoracic surgery as the small hospital.

python -m benchmarks.transfer VITALDB_RECORDS
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.backtest import BacktestDataset
from orcast.models.model import Model
from orcast.models.training import train_model
from orcast.schemas.record_files import read_records
from tests.splits import split_by_patient

SMALL_SITE_SERVICE = "Thoracic surgery"


def print_result(label, crps, coverage):
    print(f"{label:20} CRPS {crps:.1f}, 80% interval coverage {coverage:.1%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path, help="from `orcast import vitaldb`")
    parser.add_argument("--splits", type=int, nargs="+", default=[11, 12, 13, 14], metavar="SEED")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 300], help="the small hospital's training cases")
    parser.add_argument("--base", type=Path, help="cache directory for the base model")
    parser.add_argument("--base-preset", choices=["default", "quick"], default="default")
    parser.add_argument("--without-alone", action="store_true", help="skip the local-only model")
    arguments = parser.parse_args()

    history = History.from_charts(build_charts(read_records(arguments.records)).values())
    small_site_cases = [case for case in history.cases if case.booking.service == SMALL_SITE_SERVICE]
    if arguments.base and arguments.base.exists():
        base = Model.load(arguments.base)
    else:
        small_patients = {case.patient for case in small_site_cases}
        base_cases = [case for case in history.cases if case.patient not in small_patients]
        base = train_model(replace(history, cases=base_cases), preset=arguments.base_preset)
        if arguments.base:
            base.save(arguments.base)

    results = defaultdict(list)

    def score_model(label, model, dataset):
        predictions = dataset.score_forecaster(model)
        results[label].append((predictions.crps.mean(), predictions.is_covered(dataset.remaining_minutes).mean()))
        print_result(f"  {label}", *results[label][-1])

    for seed in arguments.splits:
        training_cases, test = split_by_patient(small_site_cases, 3, seed)
        training_cases = [
            training_cases[index] for index in np.random.default_rng(seed).permutation(len(training_cases))
        ]
        dataset = BacktestDataset.from_cases(test, history.span, {}, include_progress_rows=False)
        print(f"Split {seed}, with {len(test)} test cases")
        score_model("base", base, dataset)
        for size in arguments.sizes:
            site = replace(history, cases=sorted(training_cases[:size], key=lambda case: case.start))
            score_model(f"adapted to {size}", train_model(site, base=base), dataset)
            if not arguments.without_alone:
                score_model(f"{size} alone", train_model(site), dataset)
    for label, splits in results.items():
        print_result(label, *np.mean(splits, axis=0))


if __name__ == "__main__":
    main()
