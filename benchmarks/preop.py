"""Compares preoperative estimates with the published baselines, by four-fold cross-validation over patients.

python -m benchmarks.preop RECORDS [--encoder NAME] [--without-baselines]
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.preop_baselines import predict_baselines
from orcast.charts.chart import build_charts
from orcast.charts.history import History, assign_fold
from orcast.models.preop.cross_fitting import OPTIONAL_FIELDS, drop_fields
from orcast.models.preop.features import ATTRIBUTE_PREFIX, BOOKED_FEATURE
from orcast.models.preop.phases import PHASES, compute_phase_minutes
from orcast.models.preop.pipeline import PreopModel
from orcast.models.preop.sentence_encoder import SentenceEncoder
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS
from orcast.schemas.record_files import read_records

FOLD_COUNT = 4
LOW, HIGH = QUANTILE_LEVELS.index(0.1), QUANTILE_LEVELS.index(0.9)


def compute_error_metrics(predicted, minutes):
    mean_squared_error = np.mean((predicted - minutes) ** 2)
    return np.abs(predicted - minutes).mean(), np.sqrt(mean_squared_error), 1 - mean_squared_error / minutes.var()


def score_missing_fields(model, bookings, minutes):
    attributes = {ATTRIBUTE_PREFIX + name for booking in bookings for name in booking.attributes}
    everything = {*OPTIONAL_FIELDS, *attributes}
    for name, dropped_fields in (
        ("nothing", ()),
        ("booked minutes", {BOOKED_FEATURE}),
        ("attributes", attributes),
        ("procedure", {"procedure"}),
        ("all but the procedure", everything - {"procedure"}),
        ("everything", everything),
    ):
        quantiles = model.predict([drop_fields(booking, dropped_fields) for booking in bookings]).quantiles
        low, median, high = quantiles[:, [LOW, MEDIAN_INDEX, HIGH]].T
        yield (
            name,
            (np.abs(median - minutes).mean(), np.mean(high - low), np.mean((low <= minutes) & (minutes <= high))),
        )


def score_phases(model, training, test, span):
    batches = list(model.iter_outputs([case.booking for case in test]))
    predictions = np.exp(np.concatenate([batch.estimates.log_minutes[:, 1:] for batch in batches]))
    columns = zip(
        PHASES, predictions.T, compute_phase_minutes(training, span).T, compute_phase_minutes(test, span).T, strict=True
    )
    for (name, edges, _, _), predicted, training_minutes, actual in columns:
        if name in batches[0].class_probabilities:
            is_known = ~np.isnan(actual)
            probabilities = np.concatenate([batch.class_probabilities[name] for batch in batches])[is_known]
            classes = np.searchsorted(edges, actual[is_known])
            majority = np.bincount(np.searchsorted(edges, training_minutes[~np.isnan(training_minutes)])).argmax()
            errors = (
                np.abs(predicted - actual)[is_known].mean(),
                np.abs(np.nanmedian(training_minutes) - actual[is_known]).mean(),
            )
            class_metrics = (
                np.mean(probabilities.argmax(axis=1) == classes),
                probabilities.max(axis=1).mean(),
                np.mean(classes == majority),
            )
            yield name, (*errors, *class_metrics)


def compute_permutation_importance(model, bookings, minutes, rng):
    def compute_error(shuffled):
        return np.abs(model.predict(shuffled).quantiles[:, MEDIAN_INDEX] - minutes).mean()

    baseline_error, donors = compute_error(bookings), [bookings[row] for row in rng.permutation(len(bookings))]
    for name in (
        name
        for name in model.pipeline.feature_encoder.fields
        if name in OPTIONAL_FIELDS or name.startswith(ATTRIBUTE_PREFIX)
    ):
        shuffled = []
        for booking, donor in zip(bookings, donors, strict=True):
            donor_attributes = {key: value for key, value in donor.attributes.items() if ATTRIBUTE_PREFIX + key == name}
            update = {name: getattr(donor, name)} if name in OPTIONAL_FIELDS else {}
            shuffled.append(
                booking.model_copy(
                    update=update | {"attributes": drop_fields(booking, [name]).attributes | donor_attributes}
                )
            )
        yield name, (compute_error(shuffled) - baseline_error,)


def print_table(title, columns, rows):
    print(f"\n{title:26}", *(f"{column:>14}" for column in columns))
    for name, folds in rows:
        print(f"{name:26}", *(f"{value:14.3f}" for value in np.mean(folds, axis=0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path)
    parser.add_argument("--seed", type=int, default=3, help="of the split; 1 and 2 were used for model selection")
    parser.add_argument("--encoder", help="a pretrained sentence encoder")
    parser.add_argument("--without-baselines", action="store_true")
    arguments = parser.parse_args()
    history = History.from_charts(
        build_charts(record for record in read_records(arguments.records) if record.kind != "vitals").values()
    )
    encoder, rng = arguments.encoder and SentenceEncoder(arguments.encoder), np.random.default_rng(arguments.seed)
    tables, seconds = defaultdict(lambda: defaultdict(list)), []
    for fold in range(FOLD_COUNT):
        training, test = (
            [
                case
                for case in history.cases
                if (assign_fold(case.patient, FOLD_COUNT, arguments.seed) == fold) == is_test
            ]
            for is_test in (False, True)
        )
        bookings, minutes = [case.booking for case in test], np.array([case.minutes for case in test])
        start_time = time.process_time()
        model, _ = PreopModel.fit(
            training, history.span, seed=fold, quick=False, base=None, on_progress=print, encoder=encoder
        )
        seconds.append(time.process_time() - start_time)
        predictions = {} if arguments.without_baselines else predict_baselines(training, test, fold, encoder)
        predictions["orcast"] = model.predict(bookings).quantiles[:, MEDIAN_INDEX]
        results = {
            "duration": ((name, compute_error_metrics(predicted, minutes)) for name, predicted in predictions.items()),
            "phases": score_phases(model, training, test, history.span),
            "missing_fields": score_missing_fields(model, bookings, minutes) if not encoder else (),
            "importance": compute_permutation_importance(model, bookings, minutes, rng)
            if not (encoder or fold)
            else (),
        }
        for table, rows in results.items():
            for name, metrics in rows:
                tables[table][name].append(metrics)
    print_table("Duration", ["MAE", "RMSE", "R2"], tables["duration"].items())
    print_table("Phase", ["MAE", "median's MAE", "class accuracy", "confidence", "majority"], tables["phases"].items())
    print_table("Dropped fields", ["MAE", "80% width", "coverage"], tables["missing_fields"].items())
    print_table(
        "Permuted, first fold", ["MAE added"], sorted(tables["importance"].items(), key=lambda row: row[1])[:-9:-1]
    )
    print(f"\nFitting took {np.mean(seconds):.0f} CPU seconds a fold.")
    if not arguments.without_baselines:
        model_error, forest_error = (
            np.mean(tables["duration"][name], axis=0)[0] for name in ("orcast", "random forest")
        )
        print(f"MAE is {model_error / forest_error:.3f} times the forest's.")


if __name__ == "__main__":
    main()
