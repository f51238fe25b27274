"""Accuracy of room end times and overrun alerts on the synthetic hospital, with and without calibration.

    python -m benchmarks.rooms [--seeds 201] [--cases 1500] [--every 5] [--model DIRECTORY]

Without --model, the quick preset is trained on the same number of cases of seed 0. Each seed is an independent run of
the same hospital.
"""

import argparse
from pathlib import Path

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.evaluation.rooms.hourly_scores import compute_hourly_scores
from orcast.evaluation.rooms.queries import build_room_queries
from orcast.evaluation.rooms.scorer import RoomScorer
from orcast.models.model import Model
from orcast.models.training import train_model
from orcast.simulator.hospital.scheduling import SITES, simulate
from orcast.simulator.replay import replay_cases


def simulate_charts(case_count, seed):
    return list(build_charts(simulate(case_count, seed)).values())


def print_scores(model, test_charts, every_minutes):
    uncalibrated_model = model.habits.model_copy(update={"booked_calibrator": None, "unbooked_calibrator": None})
    scorers = {
        "orcast": RoomScorer(SITES, model.habits, every_minutes=every_minutes),
        "uncalibrated": RoomScorer(SITES, uncalibrated_model, every_minutes=every_minutes),
    }
    end = max(chart.last_documented_time for chart in test_charts)
    for batch in replay_cases(test_charts, model, SITES, every_minutes=every_minutes, until=end):
        for scorer in scorers.values():
            scorer.add_updates(batch.updates)
    queries = build_room_queries(History.from_charts(test_charts), SITES)
    for name, scorer in scorers.items():
        print(f"  {name}: {scorer.compute_scores().model_dump_json()}")
        hourly_scores = compute_hourly_scores(queries, scorer.samples, None)
        print(f"  {name}, hourly: {hourly_scores.model_dump_json(exclude={'days'})}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[201])
    parser.add_argument("--cases", type=int, default=1500)
    parser.add_argument("--every", type=int, default=5)
    parser.add_argument("--model", type=Path)
    options = parser.parse_args()
    model = (
        Model.load(options.model)
        if options.model
        else train_model(History.from_charts(simulate_charts(options.cases, 0)), preset="quick")
    )
    for seed in options.seeds:
        print(f"Seed {seed}")
        print_scores(model, simulate_charts(options.cases, seed), options.every)


if __name__ == "__main__":
    main()
