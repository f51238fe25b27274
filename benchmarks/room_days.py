"""Accuracy of room forecasts on real room-days, compared with LightGBM, with and without a schedule.

    python -m benchmarks.room_days DIRECTORY [--kinds listed unlisted] [--preset quick] [--sites SITE ...] [--validate]

DIRECTORY contains KIND_train.jsonl and KIND_test.jsonl. With --validate, the test file is not read and the last 30% of
each site's training days are scored instead. --train-sites selects training sites that differ from the scored ones.
"""

import argparse
import json
from pathlib import Path

from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.charts.history import History
from orcast.config.sites import Site
from orcast.evaluation.report.rooms import submit_rooms_section
from orcast.evaluation.settings import EvaluationSettings
from orcast.models.training import train_model
from orcast.schemas.record_files import read_records

ALL_DAYS_SETTINGS = EvaluationSettings(room_days=100_000, room_every_minutes=60)
VALIDATION_FRACTION = 0.3


def read_charts(path):
    return list(build_charts(read_records(path)).values())


def get_site_name(chart):
    return chart.get_booking(END_OF_TIME).site


def split_by_day(charts, site):
    """Split `charts` at a working day boundary, with about `VALIDATION_FRACTION` of each site's cases after it."""
    cases = History.from_charts(charts).cases
    training_charts = []
    validation_charts = []
    for name in sorted({case.booking.site for case in cases}):
        site_cases = [case for case in cases if case.booking.site == name]
        first_validation_day = site.get_working_day(
            site_cases[round(len(site_cases) * (1 - VALIDATION_FRACTION))].start
        )
        for case in site_cases:
            (training_charts if site.get_working_day(case.start) < first_validation_day else validation_charts).append(
                case.chart
            )
    return training_charts, validation_charts


def build_history(charts, site_names):
    return History.from_charts(chart for chart in charts if not site_names or get_site_name(chart) in site_names)


def compute_metrics(kind, options):
    site = Site(timezone=options.timezone, shift_ends=["16:00"])
    training_charts = read_charts(options.directory / f"{kind}_train.jsonl")
    if options.validate:
        training_charts, test_charts = split_by_day(training_charts, site)
    else:
        test_charts = read_charts(options.directory / f"{kind}_test.jsonl")
    sites = dict.fromkeys(map(get_site_name, training_charts + test_charts), site)
    training = build_history(training_charts, options.train_sites or options.sites)
    model = train_model(training, preset=options.preset)
    test_history = build_history(test_charts, options.sites)
    return submit_rooms_section(test_history, lambda case: True, model, sites, ALL_DAYS_SETTINGS, training)()["hourly"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kinds", nargs="+", default=["listed", "unlisted"])
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--timezone", default="Europe/Berlin")
    parser.add_argument("--sites", nargs="+")
    parser.add_argument("--train-sites", nargs="+")
    parser.add_argument("--validate", action="store_true")
    options = parser.parse_args()
    for kind in options.kinds:
        metrics = compute_metrics(kind, options)
        del metrics["days"]
        print(kind, json.dumps(metrics), flush=True)


if __name__ == "__main__":
    main()
