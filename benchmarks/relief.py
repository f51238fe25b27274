"""The cost and speed of the relief advice.

    python -m benchmarks.relief vitaldb VITALDB_RECORDS [--split 2] [--days 60] [--max-booked-minutes 150]
    python -m benchmarks.relief room-days DIRECTORY [--kind listed]
    python -m benchmarks.relief solver

`vitaldb` makes days from the cases of a held-out quarter of the patients, and trains on days made from the others.
`room-days` uses real days, with a made-up roster that is sized on each site's training days.
"""

import argparse
import time
from collections import Counter
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.plans import build_booking_estimator
from benchmarks.relief_days import SITE, add_booked_minutes, generate_records, write_roster
from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.config.sites import Site
from orcast.connectors.roster import read_roster
from orcast.evaluation.relief import HANDOFF_COSTS_MINUTES, build_relief_section
from orcast.models.training import train_model
from orcast.schemas.record_files import read_records
from orcast.sources.rosters import build_past_rosters
from tests.optimization.staff_builders import make_large_site_engine
from tests.site_builders import parse_local_time
from tests.splits import split_by_patient

TRAINING_DAY_COUNT = 70


def build_history(records):
    return History.from_charts(build_charts(records).values())


def print_comparison(charts, model, sites, roster_path, arguments):
    timestamps = [chart.last_documented_time for chart in charts]
    rosters = build_past_rosters(read_roster(roster_path, sites), sites, timestamps)
    section = build_relief_section(charts, model, sites, rosters, arguments.days, arguments.handoff_costs)
    print(f"{section['day_count']} days, {section['case_count']} cases")
    for comparison in section["comparisons"]:
        baseline_cost = comparison["policies"]["shift_end"]["cost_minutes"]
        for policy, result in comparison["policies"].items():
            ratio = result["cost_minutes"] / baseline_cost
            print(f"handoff {comparison['handoff_cost_minutes']:.0f}: {policy:10} {result} ratio {ratio:.3f}")


def measure_vitaldb(arguments, roster_path):
    history = build_history(read_records(arguments.path, skip_measurements=True))
    training_cases, held_out_cases = split_by_patient(history.cases, 4, arguments.split)
    estimate_minutes = build_booking_estimator(training_cases)
    training_pool, held_out_pool = (
        [
            case
            for case in add_booked_minutes(cases, estimate_minutes)
            if case.booking.scheduled_minutes < arguments.max_booked_minutes
        ]
        for cases in (training_cases, held_out_cases)
    )
    training_records = generate_records(training_pool, TRAINING_DAY_COUNT, 0, date(2026, 1, 1))
    model = train_model(build_history(training_records), preset="quick")
    write_roster(roster_path)
    charts = build_charts(generate_records(held_out_pool, arguments.days, arguments.split)).values()
    print_comparison(charts, model, {"main": SITE}, roster_path, arguments)


def measure_room_days(arguments, roster_path):
    training = build_history(read_records(arguments.path / f"{arguments.kind}_train.jsonl"))
    site = Site(timezone="Europe/Berlin", shift_ends=["15:00", "17:00", "19:00"])
    room_days = {(case.booking.site, site.get_working_day(case.start), case.booking.room) for case in training.cases}
    room_counts = Counter((name, day) for name, day, _ in room_days)
    sites = {name: site for name, _ in room_counts}
    rows = ["site,staff_id,start,end"]
    for name in sorted(sites):
        # One person for each room on the busiest training day, with shifts in about the VitalDB roster's proportions.
        room_count = max(count for (site_name, _), count in room_counts.items() if site_name == name)
        ends = np.resize(["15:00", "17:00", "15:00", "19:00"], room_count)
        rows += [f"{name},day {index},06:00,{end}" for index, end in enumerate(ends)]
        rows.append(f"{name},late,11:00,21:00")
    roster_path.write_text("\n".join(rows))
    charts = build_charts(read_records(arguments.path / f"{arguments.kind}_test.jsonl")).values()
    print_comparison(charts, train_model(training, preset="quick"), sites, roster_path, arguments)


def measure_solver():
    for room_count, staff_count in ((16, 27), (60, 100), (120, 200)):
        for has_roles in (False, True):
            engine = make_large_site_engine(room_count, staff_count, has_roles=has_roles)
            start_time = time.process_time()
            engine.advance_to(parse_local_time("13:00"))
            advice = engine.build_staff_advice()
            print(
                f"{room_count} rooms, {staff_count} staff, roles={has_roles}: {len(advice.assignments)} assigned and "
                f"{len(advice.reliefs)} reliefs in {time.process_time() - start_time:.3f} CPU s"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["vitaldb", "room-days", "solver"])
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--split", type=int, default=2)
    parser.add_argument("--days", type=int, default=60)
    parser.add_argument("--max-booked-minutes", type=float, default=np.inf)
    parser.add_argument("--kind", choices=["listed", "unlisted"], default="listed")
    parser.add_argument("--handoff-costs", type=float, nargs="+", default=HANDOFF_COSTS_MINUTES)
    arguments = parser.parse_args()
    if arguments.mode == "solver":
        measure_solver()
        return
    with TemporaryDirectory() as directory:
        measure = measure_vitaldb if arguments.mode == "vitaldb" else measure_room_days
        measure(arguments, Path(directory, "roster.csv"))


if __name__ == "__main__":
    main()
