"""Compares the model with a random forest on a small training set that has surgical phase events.

    python -m benchmarks.small_sample RECORDS [--without-steps]

Each split trains on 60 cases and scores the others at every minute. The forest's features are the elapsed minutes, the
current phase and its elapsed minutes, and each event's first time and minutes since its last occurrence.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestRegressor

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import MINUTE
from orcast.models.forecaster import build_scoring_requests, build_tick_times
from orcast.models.training import train_model
from orcast.schemas.record_files import read_records

UNOBSERVED = -1.0


def build_minute_requests(case, span):
    """Return the forecast requests of `case` at every minute, their timestamps, and the true remaining minutes."""
    requests = build_scoring_requests(case, span, build_tick_times(case.start, case.stop))
    timestamps = np.concatenate([request.timestamps for request in requests])
    return requests, timestamps, (case.stop - timestamps) / MINUTE


def build_forest_features(case, timestamps, names):
    phase = np.full((len(timestamps), 2), UNOBSERVED)
    first_minutes = np.full((len(timestamps), len(names)), UNOBSERVED)
    minutes_since = np.full((len(timestamps), len(names)), UNOBSERVED)
    for entry in case.chart.get_valid_entries(-math.inf, case.stop):
        if entry.name not in names:
            continue
        column = names.index(entry.name)
        is_documented = timestamps >= entry.documented_time
        minutes_since[is_documented, column] = (timestamps[is_documented] - entry.occurred_time) / MINUTE
        first_minutes[is_documented & (first_minutes[:, column] == UNOBSERVED), column] = (
            entry.occurred_time - case.start
        ) / MINUTE
        if entry.name.startswith("phase"):
            phase[is_documented] = np.column_stack(
                [np.full(is_documented.sum(), column), minutes_since[is_documented, column]]
            )
    return np.column_stack([(timestamps - case.start) / MINUTE, phase, first_minutes, minutes_since])


def build_forest_dataset(cases, span, names):
    rows = []
    remaining_minutes = []
    for case in cases:
        _, timestamps, case_remaining = build_minute_requests(case, span)
        rows.append(build_forest_features(case, timestamps, names))
        remaining_minutes.append(case_remaining)
    return np.concatenate(rows), np.concatenate(remaining_minutes)


def run_split(history, training_count, seed):
    """Return the model's mean absolute error, the forest's, and the coverage of the model's 80% interval."""
    training_indices = set(np.random.default_rng(seed).permutation(len(history.cases))[:training_count].tolist())
    training = [case for index, case in enumerate(history.cases) if index in training_indices]
    test = [case for index, case in enumerate(history.cases) if index not in training_indices]

    model = train_model(replace(history, cases=training), seed=seed)
    requests = [request for case in test for request in build_minute_requests(case, history.span)[0]]
    low, median, high = model.forecast(requests).quantiles(np.array([0.1, 0.5, 0.9])).T

    names = [token.removeprefix("event:") for token in model.vocabulary.tokens]
    forest = RandomForestRegressor(100, min_samples_leaf=5, max_features=1 / 3, random_state=seed)
    forest.fit(*build_forest_dataset(training, history.span, names))
    rows, remaining_minutes = build_forest_dataset(test, history.span, names)
    is_covered = (low <= remaining_minutes) & (remaining_minutes <= high)
    return (
        np.abs(median - remaining_minutes).mean(),
        np.abs(forest.predict(rows) - remaining_minutes).mean(),
        is_covered.mean(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path, help="with events named phase_... and step_...")
    parser.add_argument("--cases", type=int, default=60, help="the number of training cases")
    parser.add_argument("--splits", type=int, nargs="+", default=[11, 12, 13, 14], metavar="SEED")
    parser.add_argument("--without-steps", action="store_true", help="keep only the phases")
    arguments = parser.parse_args()

    records = read_records(arguments.records)
    if arguments.without_steps:
        records = (record for record in records if not (record.kind == "event" and record.name.startswith("step")))
    history = History.from_charts(build_charts(records).values())

    def print_result(label, model_error, forest_error, coverage):
        print(
            f"{label:8} orcast {model_error:.2f}, forest {forest_error:.2f}, "
            f"ratio {model_error / forest_error:.3f}, coverage {coverage:.1%}"
        )

    splits = []
    for seed in arguments.splits:
        splits.append(run_split(history, arguments.cases, seed))
        print_result(f"split {seed}", *splits[-1])
    print_result("mean", *np.mean(splits, axis=0))


if __name__ == "__main__":
    main()
