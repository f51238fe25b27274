"""Compares the intraoperative forecast with its baselines on held-out patients.

    python -m benchmarks.accuracy VITALDB_RECORDS --splits 1 2 3 --out accuracy.json
    python -m benchmarks.accuracy --synthetic 8000

VitalDB is split by patient, with a quarter for testing. The synthetic hospital is split by time, as in the paper.
"""

import argparse
import json
import sys
import time
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.degraded_inputs import score_degraded_inputs
from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.backtest import BacktestDataset, Predictions
from orcast.evaluation.baselines.lightgbm_cases import LightGbmForecaster
from orcast.evaluation.report.accuracy import MODEL_KEY, build_accuracy_section
from orcast.evaluation.report.baselines import build_simple_baselines
from orcast.models.bayesian import BayesianForecaster
from orcast.models.model import Model
from orcast.models.training import train_model
from orcast.presentation.pages import to_json_value
from orcast.schemas.record_files import read_records
from orcast.simulator.hospital.scheduling import simulate
from tests.splits import split_by_patient

SYNTHETIC_TEST_FRACTION = 0.2

print_progress = partial(print, file=sys.stderr, flush=True)


def load_or_predict(directory, name, training, dataset, fit):
    """Return a slow baseline's cached predictions. The key covers only the data, so clear `directory` if it changes."""
    cases = repr([(case.chart.case_id, case.minutes) for case in training.cases]).encode()
    key = blake2b(cases + dataset.timestamps.tobytes() + dataset.remaining_minutes.tobytes(), digest_size=8).hexdigest()
    if directory and (directory / f"{name}-{key}.npz").exists():
        return Predictions(**np.load(directory / f"{name}-{key}.npz"))
    predictions = dataset.score_forecaster(fit())
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
        np.savez(directory / f"{name}-{key}.npz", **vars(predictions))
    return predictions


def build_lstm_only_model(model):
    ensemble = replace(model.ensemble, pool=None)
    return Model(
        model.span, ensemble, model.preop, model.habits, model.fallback, model.case_identity_hashes, model.dates
    )


def run_split(training, test, seed, arguments):
    dataset = BacktestDataset.from_cases(test, training.span, {})
    predictions = {
        name: dataset.score_forecaster(baseline)
        for name, baseline in build_simple_baselines(BayesianForecaster.fit(training)).items()
    }
    slow_baselines = {
        "lightgbm": partial(LightGbmForecaster.fit, training, seed=seed, on_progress=print_progress),
        "published": partial(train_model, training, preset="published", seed=seed, on_progress=print_progress),
    }
    for name, fit in slow_baselines.items():
        if name not in arguments.without:
            predictions[name] = load_or_predict(arguments.cache, name, training, dataset, fit)
    seconds = None
    degraded_metrics = []
    if MODEL_KEY not in arguments.without:
        start_time = time.process_time()
        model = train_model(training, preset=arguments.preset, seed=seed, on_progress=print_progress)
        seconds = time.process_time() - start_time
        predictions[MODEL_KEY] = dataset.score_forecaster(model)
        if model.members:
            predictions["LSTMs alone"] = dataset.score_forecaster(build_lstm_only_model(model))
        if arguments.records:
            test_case_ids = {case.chart.case_id for case in test}
            records = [record for record in read_records(arguments.records) if record.case_id in test_case_ids]
            degraded_metrics = list(score_degraded_inputs(model, test, records).items())
            print(*degraded_metrics, sep="\n")
    # If the model is skipped, ratios are relative to the Bayesian forecaster.
    metrics = to_json_value(build_accuracy_section(dataset, {MODEL_KEY: predictions["bayesian"]} | predictions))
    forecasters = {name: metrics[name] for name in predictions}
    return {
        "split": seed,
        "training_cases": len(training.cases),
        "training_cpu_seconds": seconds,
        "degraded_inputs": degraded_metrics,
        **forecasters,
    }


def average_metric(splits, name, subset, metric):
    values = [split[name][subset][metric] for split in splits if split[name][subset]]
    return fmean(value["value"] if isinstance(value, dict) else value for value in values) if values else np.nan


def print_table(splits):
    columns = {
        "CRPS": ("clock", "crps"),
        "tracked": ("tracked", "crps"),
        "paper": ("paper", "crps"),
        "integral": ("clock", "integrated_crps"),
        "in 80%": ("clock", "coverage"),
        "1 h error": ("clock", "one_hour_error"),
    }
    print(
        f"\n{'split ' + ','.join(str(split['split']) for split in splits):14}", *(f"{column:>9}" for column in columns)
    )
    for name in (name for name, value in splits[0].items() if isinstance(value, dict)):
        print(
            f"{name:14}", *(f"{average_metric(splits, name, *column):9.3f}" for column in columns.values()), flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("records", nargs="?", type=Path, help="from `orcast import vitaldb`")
    source.add_argument("--synthetic", nargs="?", type=int, const=8000, metavar="CASES")
    parser.add_argument("--splits", type=int, nargs="+", default=[1], metavar="SEED")
    parser.add_argument("--preset", choices=["default", "quick"], default="default")
    parser.add_argument("--without", nargs="+", choices=[MODEL_KEY, "lightgbm", "published"], default=[])
    parser.add_argument("--cache", type=Path, help="cache directory for the slow baselines' predictions")
    parser.add_argument("--out", type=Path, help="write all metrics to this JSON file")
    arguments = parser.parse_args()

    splits = []
    history = arguments.records and History.from_charts(build_charts(read_records(arguments.records)).values())
    for seed in arguments.splits:
        if arguments.synthetic:
            history = History.from_charts(build_charts(simulate(arguments.synthetic, seed)).values())
            training = history.exclude_latest(SYNTHETIC_TEST_FRACTION)
            test = history.cases[len(training.cases) :]
        else:
            training_cases, test = split_by_patient(history.cases, 4, seed)
            training = replace(history, cases=training_cases)
        splits.append(run_split(training, test, seed, arguments))
        print_table(splits[-1:])
    if len(splits) > 1:
        print_table(splits)

    if arguments.synthetic:
        print("These metrics are from synthetic records, and do not indicate accuracy at a real hospital.")
    if arguments.out:
        result = {"version": 3, "synthetic": bool(arguments.synthetic), "splits": splits}
        arguments.out.write_text(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
