"""The error of recovery-room arrival forecasts, compared with the schedule shifted by each room's delay.

    python -m benchmarks.recovery --vitaldb RECORDS [--days 60]
    python -m benchmarks.recovery --room-days DIRECTORY [--validate]
    python -m benchmarks.recovery --synthetic

--vitaldb builds 16-room days from the cases of a held-out quarter of the patients. --room-days replays real days, as
`benchmarks.room_days` does. --synthetic adds log-normal stays to the simulated hospital, and also scores occupancy.
"""

import argparse
from datetime import date, timedelta
from pathlib import Path
from random import Random

from benchmarks import relief_days
from benchmarks.plans import build_booking_estimator
from benchmarks.room_days import get_site_name, read_charts, split_by_day
from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.config.sites import Site
from orcast.evaluation.rooms.scorer import RoomScorer
from orcast.models.training import train_model
from orcast.simulator.hospital.scheduling import SITES, simulate
from orcast.simulator.replay import replay_cases
from tests.recovery_builders import add_recovery_stays
from tests.splits import split_by_patient

TICK_MINUTES = 30
TRAINING_DAY_COUNT = 40


def print_scores(label, charts, model, sites):
    scorer = RoomScorer(sites, model.habits, every_minutes=TICK_MINUTES)
    until = max(chart.last_documented_time for chart in charts)
    for outputs in replay_cases(charts, model, sites, every_minutes=TICK_MINUTES, until=until):
        scorer.add_updates(outputs.updates)
    scores = scorer.compute_scores().recovery
    print(f"{label}: ratio {scores.error / scores.shifted_schedule_error:.2f}, {scores.model_dump_json()}", flush=True)


def run_vitaldb(options):
    history = History.from_charts(read_charts(options.vitaldb))
    training, held_out = split_by_patient(history.cases, 4, options.split)
    estimate_minutes = build_booking_estimator(training)

    def build_days(cases, day_count, first_day):
        pool = relief_days.add_booked_minutes(cases, estimate_minutes)
        return list(build_charts(relief_days.generate_records(pool, day_count, options.split, first_day)).values())

    first_day = date(2027, 3, 1)
    training_days = build_days(training, TRAINING_DAY_COUNT, first_day - timedelta(days=TRAINING_DAY_COUNT))
    model = train_model(History.from_charts(training_days), preset=options.preset)
    print_scores("VitalDB days", build_days(held_out, options.days, first_day), model, {"main": relief_days.SITE})


def run_room_days(options):
    site = Site(timezone="Europe/Berlin", shift_ends=["16:00"])
    for kind in ("listed", "unlisted"):
        training_charts = read_charts(options.room_days / f"{kind}_train.jsonl")
        if options.validate:
            training_charts, test_charts = split_by_day(training_charts, site)
        else:
            test_charts = read_charts(options.room_days / f"{kind}_test.jsonl")
        model = train_model(History.from_charts(training_charts), preset=options.preset)
        print_scores(kind, test_charts, model, dict.fromkeys(map(get_site_name, test_charts), site))


def run_synthetic(options):
    def build_hospital(seed):
        return list(build_charts(add_recovery_stays(simulate(1200, seed), Random(seed))).values())

    model = train_model(History.from_charts(build_hospital(0)), preset=options.preset)
    print_scores("Synthetic", build_hospital(200 + options.split), model, SITES)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--vitaldb", type=Path, help="from `orcast import vitaldb`")
    source.add_argument("--room-days", type=Path)
    source.add_argument("--synthetic", action="store_true")
    parser.add_argument("--split", type=int, default=1)
    parser.add_argument("--days", type=int, default=60)
    parser.add_argument("--preset", choices=["default", "quick"], default="quick")
    parser.add_argument("--validate", action="store_true")
    options = parser.parse_args()
    (run_vitaldb if options.vitaldb else run_room_days if options.room_days else run_synthetic)(options)


if __name__ == "__main__":
    main()
