"""Injects seeded faults into `orcast serve`, and compares its rooms, alerts and entries with replay after each.

python -m benchmarks.serve_chaos [--faults 300] [--seed 0] [--model DIRECTORY]
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
import traceback
from itertools import count
from pathlib import Path

from benchmarks.chaos import train_quick_model
from tests.serve.faults import SERVE_FAULTS, ServeScenario


def run_day(directory, model, seed, max_fault_count):
    """Run one day of shuffled faults. Return the number injected, and whether every comparison passed."""
    faults = random.Random(seed).sample(list(SERVE_FAULTS), min(len(SERVE_FAULTS), max_fault_count))
    directory.mkdir()
    scenario = ServeScenario(directory, model, seed, faults)
    started_at = time.monotonic()
    try:
        differences = scenario.run()
    except Exception:
        differences = [f"stalled at {scenario.injected_faults[-1:]}\n{traceback.format_exc()}"]
    fault_count = len(scenario.injected_faults)
    seconds = time.monotonic() - started_at
    print(
        f"seed {seed}: {fault_count} faults in {seconds:.0f} s, differences:", *differences[:3] or ["none"], flush=True
    )
    return fault_count, not differences


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="the first day's seed; each later day adds one")
    parser.add_argument("--model", type=Path, help="a model directory; by default, a quick model is trained")
    options = parser.parse_args()
    directory = Path(tempfile.mkdtemp(prefix="orcast-serve-chaos-"))
    model = (options.model or train_quick_model(directory)).resolve()
    total_count = 0
    failed_seeds = []
    for seed in count(options.seed):
        fault_count, has_passed = run_day(directory / str(seed), model, seed, options.faults - total_count)
        total_count += fault_count
        failed_seeds += [] if has_passed else [seed]
        if total_count >= options.faults or not fault_count:
            break
    print(f"{total_count} faults; days that differed or stalled: {len(failed_seeds)}")
    if failed_seeds:
        sys.exit(f"A check failed with the seeds {failed_seeds}. The logs are in {directory}")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
