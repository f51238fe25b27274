"""Compare the working tree with an earlier commit, in outputs and in speed, on synthetic records.

    python -m benchmarks.compare [--commit COMMIT] [PART ...]

Both versions run with the installed dependencies, one after the other. `backlog` and `listener` need
`make services`.
"""

import json
import os
import subprocess
import sys
import tarfile
from datetime import UTC
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np

from benchmarks.hl7_load import build_frames, measure_listener_rate
from benchmarks.input_files import write_cases_table, write_messages
from benchmarks.load import create_deployment
from benchmarks.spreadsheet import write_training_table
from benchmarks.timing import WORK_DIRECTORY, run_parts, time_command
from benchmarks.worker import time_worker_backlog, write_backlog
from orcast.schemas.record_files import write_records
from orcast.simulator.hospital import simulate
from tests.streams.harness import ORCAST_COMMAND, SETTINGS

LAST_RELEASE = "10ecf01"
FORTNIGHT_CASE_COUNT = 640
AFTERNOON_UTC_HOUR = 17
MAX_CHANGE_MINUTES = 0.05


@cache
def build_baseline_environment(commit):
    """Extract the package at `commit`, and return the environment variables that make `python -m` import it."""
    directory = WORK_DIRECTORY.parent / f"orcast-{commit}"
    repository = Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", commit, "orcast"], cwd=repository, stdout=subprocess.PIPE, check=True)
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(directory, filter="data")
    return {"PYTHONPATH": str(directory)}


def time_both_versions(commit, command_line):
    """Time `command_line` at `commit` and in the working tree. `{version}` in it becomes `baseline` or `current`."""
    (WORK_DIRECTORY / "sites.toml").write_text(SETTINGS)
    baseline = time_command(command_line.format(version="baseline"), os.environ | build_baseline_environment(commit))
    current = time_command(command_line.format(version="current"))
    return {"baseline": baseline, "current": current, "speedup": round(baseline["seconds"] / current["seconds"], 2)}


@cache
def train_models(commit):
    """Train `baseline-model` and `current-model` on the same records, and return the timings."""
    time_command("simulate --cases 300 --seed 11 --out compare-past.jsonl")
    return time_both_versions(commit, "train compare-past.jsonl --out {version}-model")


def read_quantiles(path):
    """Return the quantiles of each forecast in `path`, by case and time."""
    forecasts = map(json.loads, path.read_text().splitlines())
    return {(forecast["case_id"], forecast["as_of"]): forecast["remaining_quantiles"] for forecast in forecasts}


def measure_outputs(commit):
    """Replay a simulated fortnight in both versions with the baseline's model, and fail if a forecast has moved."""
    train_models(commit)
    time_command(f"simulate --cases {FORTNIGHT_CASE_COUNT} --seed 12 --out fortnight.jsonl")
    time_both_versions(commit, "replay fortnight.jsonl --model baseline-model --every 1 --out {version}.jsonl")
    expected, actual = (read_quantiles(WORK_DIRECTORY / f"{version}.jsonl") for version in ("baseline", "current"))
    if expected.keys() != actual.keys():
        sys.exit(f"{len(expected.keys() ^ actual.keys()):,} forecasts are made by only one version")
    max_change = float(np.abs(np.subtract(list(expected.values()), [actual[key] for key in expected])).max())
    if max_change > MAX_CHANGE_MINUTES:
        sys.exit(f"a quantile differs from commit {commit} by {max_change:.3f} minutes")
    return {"compare_outputs": {"forecasts": len(expected), "max_change_minutes": round(max_change, 3)}}


def measure_training(commit):
    return {"compare_train": train_models(commit)}


def measure_forecasts(commit):
    """Each version uses the model that it trained."""
    train_models(commit)
    time_command("simulate --cases 900 --seed 12 --out compare-next.jsonl")
    inputs = "compare-next.jsonl --model {version}-model --config sites.toml"
    command_lines = {
        "predict": f"predict {inputs} --out estimates.jsonl",
        "replay": f"replay {inputs} --every 1 --out forecasts.jsonl --alerts alerts.jsonl",
        "evaluate": f"evaluate {inputs} --no-lightgbm --out {{version}}-report",
    }
    return {f"compare_{name}": time_both_versions(commit, line) for name, line in command_lines.items()}


def write_shared_surgeon_bookings(path, room_count):
    """Write a day's bookings in which each room's afternoon surgeon works in the next room in the morning."""
    bookings = []
    for record in simulate(4 * room_count, 14, rooms=room_count):
        if record.kind == "case" and record.scheduled_start:
            is_afternoon = record.scheduled_start.astimezone(UTC).hour >= AFTERNOON_UTC_HOUR
            surgeon_index = (int(record.room.split()[-1]) + is_afternoon) % room_count
            bookings.append(record.model_copy(update={"surgeon": f"surgeon {surgeon_index}"}))
    write_records(path, bookings)


def measure_plan(commit):
    """Plan 160 rooms with shared surgeons. Each version uses the model that it trained."""
    train_models(commit)
    write_shared_surgeon_bookings(WORK_DIRECTORY / "shared-surgeons.jsonl", room_count=160)
    options = "--model {version}-model --config sites.toml --date 2027-03-01 --out {version}-plan"
    return {"compare_plan": time_both_versions(commit, f"plan shared-surgeons.jsonl {options}")}


def measure_backlog(commit):
    """Time a worker on a backlog of 400 cases in Kafka. Each version uses the model that it trained."""
    train_models(commit)
    records_path = WORK_DIRECTORY / "backlog.jsonl"
    end = write_backlog(records_path, case_count=400)
    # Without -P, the working directory's package would be imported in place of the baseline's.
    baseline_launcher = ["env", f"PYTHONPATH={build_baseline_environment(commit)['PYTHONPATH']}"]
    baseline_launcher += [sys.executable, "-P", "-m", "orcast.cli"]
    results = {}
    for version, launcher in {"baseline": baseline_launcher, "current": ORCAST_COMMAND}.items():
        with create_deployment(WORK_DIRECTORY / f"{version}-model") as deployment:
            last_alert, last_room = time_worker_backlog(deployment, records_path, end, launcher)
        results[version] = {"last_alert": last_alert, "last_room": last_room}
    speedups = {
        name: round(results["baseline"][name]["seconds"] / results["current"][name]["seconds"], 2)
        for name in results["current"]
    }
    return {"compare_backlog": {**results, "speedup": speedups}}


def measure_imports(commit):
    write_cases_table(WORK_DIRECTORY, 100_000)
    write_messages(WORK_DIRECTORY, 200)
    arguments = {"table": "export.csv --timezone America/Chicago", "hl7": "feed.hl7 --config hl7.toml"}
    return {
        f"compare_import_{source}": time_both_versions(commit, f"import {source} {text} --out imported.jsonl")
        for source, text in arguments.items()
    }


def measure_listener(commit):
    frames_by_connection = build_frames(frames_per_connection=300)
    baseline = measure_listener_rate(frames_by_connection, build_baseline_environment(commit))
    current = measure_listener_rate(frames_by_connection, {})
    speedup = round(current["messages_per_second"] / baseline["messages_per_second"], 2)
    return {"compare_listener": {"baseline": baseline, "current": current, "speedup": speedup}}


def measure_spreadsheet(commit):
    """Train on 25,000 rows with no events or vitals."""
    write_training_table(WORK_DIRECTORY / "sheet.csv", row_count=25_000)
    return {"compare_spreadsheet": time_both_versions(commit, "train sheet.csv --timezone UTC --out {version}-sheet")}


if __name__ == "__main__":
    run_parts(
        __doc__,
        (
            measure_outputs,
            measure_training,
            measure_forecasts,
            measure_plan,
            measure_backlog,
            measure_imports,
            measure_listener,
        ),
        [measure_spreadsheet],
        commit={"default": LAST_RELEASE, "help": "the baseline; by default, the last release"},
    )
