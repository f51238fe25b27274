"""Scores preoperative and intraoperative forecasts on out-of-distribution cases.

    python -m benchmarks.out_of_distribution VITALDB_RECORDS [--unbooked]

VitalDB has no booked minutes, so they are simulated as the mean of the procedure's last ten cases, with noise.
`--unbooked` omits them. Vitals are omitted. Cases booked for over 4 hours are scored after training on cases booked for
under 2.5 hours, and after training on cases that lasted under 2.5 hours. Then each service is scored after training on
the others.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.backtest import BacktestDataset
from orcast.models.training import train_model
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX
from orcast.schemas.record_files import read_records
from tests.splits import split_by_patient

MAX_SHORT_MINUTES = 150
MIN_LONG_MINUTES = 240
RECENT_CASE_COUNT = 10
BOOKING_NOISE_SIGMA = 0.15
MIN_SERVICE_CASES = 50


def simulate_booked_minutes(records, rng):
    """Return booked minutes by case id. A procedure's first case uses its own duration with extra noise."""
    minutes_by_procedure = defaultdict(list)
    booked_by_case_id = {}
    for case in History.from_charts(build_charts(records).values()).cases:
        previous_minutes = minutes_by_procedure[case.booking.procedure]
        expected_minutes = (
            np.mean(previous_minutes[-RECENT_CASE_COUNT:])
            if previous_minutes
            else case.minutes * rng.lognormal(0, 2 * BOOKING_NOISE_SIGMA)
        )
        booked_by_case_id[case.chart.case_id] = 5 * max(
            round(expected_minutes * rng.lognormal(0, BOOKING_NOISE_SIGMA) / 5), 1
        )
        previous_minutes.append(case.minutes)
    return booked_by_case_id


def set_scheduled_minutes(record, booked_by_case_id):
    return (
        record.model_copy(update={"scheduled_minutes": booked_by_case_id.get(record.case_id)})
        if record.kind == "case"
        else record
    )


def print_result(label, model, cases, booked_by_case_id):
    minutes = np.array([case.minutes for case in cases])
    booked_minutes = np.array([booked_by_case_id[case.chart.case_id] for case in cases])
    estimates = model.preop.predict([case.booking for case in cases])
    low, median, high = estimates.quantiles[:, [P10_INDEX, MEDIAN_INDEX, P90_INDEX]].T
    error = np.abs(median - minutes).mean()
    coverage = np.mean((low <= minutes) & (minutes <= high))

    dataset = BacktestDataset.from_cases(cases, model.span, {}, include_progress_rows=False)
    predictions = dataset.score_forecaster(model)
    countdown = np.maximum(dataset.remaining_minutes + (booked_minutes - minutes)[dataset.case_indices], 0)
    intraop_error_ratio = (
        np.abs(predictions.median - dataset.remaining_minutes).mean()
        / np.abs(countdown - dataset.remaining_minutes).mean()
    )
    print(
        f"{label:32}{len(cases):6}{error:8.1f}{error / np.abs(booked_minutes - minutes).mean():10.2f}{coverage:8.0%}"
        f"{estimates.is_out_of_distribution.mean():8.1%}{intraop_error_ratio:10.2f}{predictions.is_covered(dataset.remaining_minutes).mean():8.0%}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", type=Path, help="from `orcast import vitaldb`")
    parser.add_argument(
        "--seed", type=int, default=3, help="of the bookings and the split; 1 was used for model selection"
    )
    parser.add_argument("--preset", choices=["default", "quick"], default="default")
    parser.add_argument("--unbooked", action="store_true")
    arguments = parser.parse_args()

    records = [record for record in read_records(arguments.records) if record.kind != "vitals"]
    booked_by_case_id = simulate_booked_minutes(records, np.random.default_rng(arguments.seed))
    if not arguments.unbooked:
        records = [set_scheduled_minutes(record, booked_by_case_id) for record in records]
    history = History.from_charts(build_charts(records).values())

    def run_experiment(label, in_distribution, out_of_distribution):
        training, held_out = split_by_patient(in_distribution, 3, arguments.seed)
        patients = {case.patient for case in training}
        model = train_model(replace(history, cases=training), preset=arguments.preset, seed=arguments.seed)
        print_result(
            label, model, [case for case in out_of_distribution if case.patient not in patients], booked_by_case_id
        )
        print_result("  in distribution", model, held_out, booked_by_case_id)
        names = {case.booking.procedure for case in training}
        new_names = [case for case in held_out if case.booking.procedure not in names]
        print_result("  unseen procedure", model, new_names, booked_by_case_id)

    print(f"{'':32} cases     MAE  /booking covered flagged intraop /booking, covered")
    short_cases = [case for case in history.cases if booked_by_case_id[case.chart.case_id] < MAX_SHORT_MINUTES]
    long_cases = [case for case in history.cases if booked_by_case_id[case.chart.case_id] > MIN_LONG_MINUTES]
    run_experiment("Long cases", short_cases, long_cases)
    # An export filtered by actual duration has a few long bookings, all of which ended early.
    run_experiment(
        "Long cases, by actual minutes",
        [case for case in history.cases if case.minutes < MAX_SHORT_MINUTES],
        long_cases,
    )
    for service in sorted({case.booking.service for case in history.cases}):
        service_cases = [case for case in history.cases if case.booking.service == service]
        if len(service_cases) >= MIN_SERVICE_CASES:
            run_experiment(service, [case for case in history.cases if case.booking.service != service], service_cases)


if __name__ == "__main__":
    main()
