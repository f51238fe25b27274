"""Simulated overtime when the recommended moves are made and cases take their actual durations.

    python -m benchmarks.plans VITALDB_RECORDS [--split 1] [--days 200] [--preset quick]
    python -m benchmarks.plans --synthetic

VitalDB has no schedules, so days are sampled from the cases of a held-out quarter of its patients, and each case has a
distinct surgeon. Its rooms have no history, so each takes the services on its list. With --single-service each list is
drawn from one service, as a block schedule would be. The "any room" rows turn `match_services` off, which is the best
case. The synthetic hospital has one surgeon per room and day, and its rooms' services are learned.
"""

import argparse
import time
from collections import defaultdict
from dataclasses import replace
from datetime import date
from datetime import time as time_of_day
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory

import orcast
from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.progress import track_progress
from orcast.common.time import HOUR, MINUTE, to_utc_datetime
from orcast.config.sites import Site
from orcast.evaluation.advice.savings import build_policy_simulations, compute_advice_metrics
from orcast.evaluation.advice.simulation import PolicySimulation, build_observed_cases
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.models.training import train_model
from orcast.schemas.record_files import read_records
from orcast.simulator.hospital.scheduling import SITES, simulate
from tests.splits import split_by_patient

SITE = Site(timezone="UTC", shift_ends=["16:00"])
FIRST_START = SITE.to_timestamp(date(2027, 3, 2), time_of_day(8))
STAFFED_SECONDS = 8 * HOUR
TURNOVER_SECONDS = 30 * MINUTE
# The ground truth of the simulation. The optimizer uses the model's fitted parameters instead.
TRUE_PARAMETERS = SiteParameters(turnover=(TURNOVER_SECONDS / MINUTE,) * 19, first_delay=(0.0,) * 19)
MAX_BOOKING_ATTEMPTS = 20


def build_booking_estimator(training):
    """Return a function that books the mean of the last ten `training` cases of the same procedure, or else service."""
    durations_by_key = defaultdict(list)
    for case in training:
        durations_by_key[case.booking.procedure].append(case.minutes)
        durations_by_key[case.booking.service].append(case.minutes)
    return lambda booking: fmean((durations_by_key[booking.procedure] or durations_by_key[booking.service])[-10:])


def sample_day(pool, room_count, rng, *, is_single_service=False):
    """Sample cases from `pool` until each room's bookings fill a random 70% to 115% of its staffed hours."""
    unused = rng.sample(pool, len(pool) if is_single_service else min(len(pool), room_count * 5 * MAX_BOOKING_ATTEMPTS))
    cases = []
    for number in range(1, room_count + 1):
        scheduled_start = FIRST_START
        target_end = FIRST_START + rng.uniform(0.7, 1.15) * STAFFED_SECONDS
        service = unused[-1].booking.service
        candidates = [case for case in reversed(unused) if not is_single_service or case.booking.service == service]
        drawn_ids = {case.booking.case_id for case in candidates[:MAX_BOOKING_ATTEMPTS]}
        unused = [case for case in unused if case.booking.case_id not in drawn_ids]
        for case in candidates[:MAX_BOOKING_ATTEMPTS]:
            duration_seconds = case.booking.scheduled_minutes * MINUTE
            if scheduled_start + duration_seconds <= target_end:
                schedule_fields = {
                    "room": f"OR {number}",
                    "scheduled_start": to_utc_datetime(scheduled_start),
                    "surgeon": case.booking.case_id,
                }
                cases.append(replace(case, booking=case.booking.model_copy(update=schedule_fields)))
                scheduled_start += duration_seconds + TURNOVER_SECONDS
    return cases


def build_vitaldb_days(arguments):
    history = History.from_charts(build_charts(read_records(arguments.records)).values())
    training, held_out = split_by_patient(history.cases, 4, arguments.split)
    model = train_model(replace(history, cases=training), preset=arguments.preset)
    estimate_minutes = build_booking_estimator(training)
    pool = [
        replace(case, booking=case.booking.model_copy(update={"scheduled_minutes": estimate_minutes(case.booking)}))
        for case in build_observed_cases(held_out, [case.booking for case in held_out], model)
    ]
    rng = Random(arguments.split)
    measure_planning_time(sample_day(pool, 40, rng), model)
    return [
        PolicySimulation(
            "main",
            SITE,
            model.habits,
            sample_day(pool, 8, rng, is_single_service=arguments.single_service),
            TRUE_PARAMETERS,
        )
        for _ in range(arguments.days)
    ]


def measure_planning_time(cases, model):
    bookings = [case.booking.model_copy(update={"site": "main"}) for case in cases]
    with TemporaryDirectory() as directory:
        config = Path(directory, "sites.toml")
        config.write_text('[sites.main]\ntimezone = "UTC"\nshift_ends = ["16:00"]\n')
        start_time = time.process_time()
        orcast.plan(bookings, model, config=config).save(Path(directory, "plan"))
    cpu_seconds = time.process_time() - start_time
    print(f"A day of 40 rooms and {len(cases)} cases is planned and saved in {cpu_seconds:.1f} CPU s.")


def build_synthetic_days(arguments):
    def simulate_history(case_count, seed):
        return History.from_charts(build_charts(simulate(case_count, seed)).values())

    model = train_model(simulate_history(1500, 0), preset=arguments.preset)
    print("These figures are from synthetic records, and say nothing about hospitals.")
    return build_policy_simulations(simulate_history(1500, 200 + arguments.split).cases, model, SITES, arguments.days)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("records", nargs="?", type=Path, help="from `orcast import vitaldb`")
    source.add_argument("--synthetic", action="store_true")
    parser.add_argument("--single-service", action="store_true")
    parser.add_argument("--split", type=int, default=1)
    parser.add_argument("--days", type=int, default=200)
    parser.add_argument("--preset", choices=["default", "quick"], default="default")
    arguments = parser.parse_args()

    days = build_synthetic_days(arguments) if arguments.synthetic else build_vitaldb_days(arguments)
    metrics = compute_advice_metrics(track_progress(days, "Simulating policies"))
    print(
        f"{metrics.day_count} days, {metrics.case_count} cases, "
        f"{metrics.baseline_overtime_minutes:.0f} minutes of overtime a day with no moves"
    )
    for name, saving in {**metrics.policies, "any room": metrics.any_room}.items():
        for stage_label, result in (("the day before", saving.planned), ("and during the day", saving.live)):
            if result:
                fraction_text = f"{result.share.value:.2f} ({result.share.low:.2f} to {result.share.high:.2f})"
                print(
                    f"{name:10} {stage_label:19} {result.minutes:4.0f} min, {fraction_text}, "
                    f"{result.moves:.1f} moves a day"
                )
    print(
        f"Rooms waited for {metrics.room_wait_fraction:.1%} of patients, "
        f"and {metrics.later_room_wait_fraction:.1%} of later ones."
    )


if __name__ == "__main__":
    main()
