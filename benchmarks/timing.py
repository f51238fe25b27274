"""Timing of commands and calls, and the results file that the benchmarks share."""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from tests.streams.harness import ORCAST_COMMAND

RESULTS_PATH = Path(__file__).parents[1] / "build" / "bench.json"
WORK_DIRECTORY = RESULTS_PATH.parent / "bench"


def save_results(measurements):
    print(json.dumps(measurements), flush=True)
    RESULTS_PATH.parent.mkdir(exist_ok=True)
    previous_results = json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.exists() else {}
    RESULTS_PATH.write_text(json.dumps(previous_results | measurements, indent=2) + "\n")


def time_command(command_line, environment=None):
    """Run `orcast command_line` in WORK_DIRECTORY. Return its wall time, CPU time and total peak memory."""
    start_time, peak_bytes = time.perf_counter(), 0
    cpu_before = _get_children_cpu_seconds()
    command = [*ORCAST_COMMAND, *command_line.split()]
    with psutil.Popen(command, cwd=WORK_DIRECTORY, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in (process, *process.children())))
            time.sleep(min(0.2, 0.005 + (time.perf_counter() - start_time) / 200))
    if process.returncode:
        sys.exit(f"orcast {command_line} failed")
    measurements = {
        "seconds": round(time.perf_counter() - start_time, 2),
        "cpu_seconds": round(_get_children_cpu_seconds() - cpu_before, 2),
        "peak_mib": peak_bytes // 2**20,
    }
    print(f"orcast {command_line}: {measurements}", flush=True)
    return measurements


def _get_children_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def time_call(function):
    start_time = time.perf_counter()
    function()
    return {"seconds": round(time.perf_counter() - start_time, 3)}


def measure_at_two_sizes(measure, base_size, unit):
    """Call `measure` with `base_size` and ten times that. Return both results, and the ratio of each time."""
    small_results, large_results = measure(base_size), measure(10 * base_size)
    growth = {name: round(large_results[name]["seconds"] / small_results[name]["seconds"], 1) for name in small_results}
    return {
        f"{base_size} {unit}": small_results,
        f"{10 * base_size} {unit}": large_results,
        "ten_times_the_input": growth,
    }


def run_parts(description, default_parts, optional_parts=(), **options):
    """Run the parts that the command line names, or else `default_parts`, and save their results.

    Args:
        description: The help text.
        default_parts: Functions named `measure_PART`, each of which returns a dictionary of results.
        optional_parts: More such functions, which run only when they are named.
        **options: The `add_argument` keywords of each command-line option, whose value is passed to every part.
    """
    parts = {part.__name__.removeprefix("measure_"): part for part in (*default_parts, *optional_parts)}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    for name, keywords in options.items():
        parser.add_argument(f"--{name}", **keywords)
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown_parts)}")
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for part in [parts[name] for name in arguments.parts] or default_parts:
        save_results(part(*(getattr(arguments, name) for name in options)))


@cache
def ensure_model():
    """Return the directory of the benchmarks' model, training it on 300 cases if no earlier benchmark left one."""
    directory = WORK_DIRECTORY / "model"
    if not directory.exists():
        WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
        time_command("simulate --cases 300 --seed 11 --out past.jsonl")
        time_command("train past.jsonl --out model")
    return directory
