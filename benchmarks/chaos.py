"""`make chaos`: injects seeded faults into real workers, boards, Kafka and Redis, and compares each day with replay.

python -m benchmarks.chaos [--faults 1000] [--seed 0] [--clock wall|stream] [--model DIRECTORY]
"""

import argparse
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path
from queue import Queue
from typing import NamedTuple

from tests.streams.harness import ORCAST_COMMAND, Deployment, LocalServers
from tests.streams.stream_clock_faults import STREAM_CLOCK_FAULTS, StreamClockScenario
from tests.streams.wall_clock_faults import WALL_CLOCK_FAULTS, WallClockScenario

RECOVERY_TARGET_SECONDS = 30
SCENARIOS_BY_CLOCK = {
    "wall": (WallClockScenario, WALL_CLOCK_FAULTS),
    "stream": (StreamClockScenario, STREAM_CLOCK_FAULTS),
}
# Each of these restarts a JVM or an interpreter, so a day includes only one of them.
SLOW_FAULTS = ("kafka restarts", "kafka killed", "faust crashes")


class ScenarioPlan(NamedTuple):
    seed: int
    clock: str
    faults: list[str]


def train_quick_model(directory):
    subprocess.run([*ORCAST_COMMAND, "simulate", "--cases", "400", "--out", directory / "records.jsonl"], check=True)
    subprocess.run(
        [*ORCAST_COMMAND, "train", directory / "records.jsonl", "--preset", "quick", "--out", directory / "model"],
        check=True,
    )
    return directory / "model"


def generate_plans(fault_count, first_seed, only_clock):
    """Yield one shuffled plan a day, up to `fault_count` faults. By default every third uses the stream clock."""
    for seed in count(first_seed):
        if fault_count <= 0:
            return
        clock = only_clock or ("stream" if seed % 3 == 2 else "wall")
        rng = random.Random(seed)
        _, available_faults = SCENARIOS_BY_CLOCK[clock]
        faults = [fault for fault in available_faults if fault not in SLOW_FAULTS] + [rng.choice(SLOW_FAULTS)]
        rng.shuffle(faults)
        yield ScenarioPlan(seed, clock, faults[:fault_count])
        fault_count -= len(faults)


def run_scenario(plan, directory, model, servers, outage_seconds):
    """Run one day, and return its counts and the recovery time of each killed worker, in seconds."""
    started_at = time.monotonic()
    name = f"seed {plan.seed}, {plan.clock} clock"
    scenario_type, _ = SCENARIOS_BY_CLOCK[plan.clock]
    (directory / str(plan.seed)).mkdir()
    with closing(Deployment(directory / str(plan.seed), model, **servers.run_command("start"))) as deployment:
        scenario = scenario_type(deployment, servers, plan.seed, plan.faults, outage_seconds)
        try:
            lost, mismatched = scenario.run()
        except Exception:
            print(f"{name}: stalled at {scenario.injected_faults[-1:]}\n{traceback.format_exc()}", flush=True)
            return Counter(stalled=1), []
    seconds = time.monotonic() - started_at
    fault_count = len(scenario.injected_faults)
    print(f"{name}: {fault_count} faults in {seconds:.0f} s, lost {lost[:3]}, differed {mismatched[:3]}", flush=True)
    return Counter({plan.clock: fault_count, "lost": len(lost), "differed": len(mismatched)}), scenario.recovery_seconds


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0, help="the first day's seed; each later day adds one")
    parser.add_argument("--clock", choices=list(SCENARIOS_BY_CLOCK), help="the clock mode; by default, both")
    parser.add_argument("--model", type=Path, help="a model directory; by default, a quick model is trained")
    parser.add_argument("--outage", type=float, default=3, help="the duration of a server outage, in seconds")
    parser.add_argument("--jobs", type=int, default=2, help="the number of concurrent days, each with its own servers")
    return parser.parse_args()


def main():
    options = parse_options()
    directory = Path(tempfile.mkdtemp(prefix="orcast-chaos-"))
    model = (options.model or train_quick_model(directory)).resolve()
    all_servers = [LocalServers(directory / f"servers-{job}") for job in range(options.jobs)]
    free_servers = Queue()
    for servers in all_servers:
        free_servers.put(servers)

    def run_on_free_servers(plan):
        servers = free_servers.get()
        try:
            return run_scenario(plan, directory, model, servers, options.outage)
        finally:
            free_servers.put(servers)

    totals = Counter()
    recovery_seconds = []
    try:
        with ThreadPoolExecutor(options.jobs) as pool:
            for counts, seconds in pool.map(
                run_on_free_servers, generate_plans(options.faults, options.seed, options.clock)
            ):
                totals += counts
                recovery_seconds += seconds
    finally:
        for servers in all_servers:
            servers.run_command("stop")

    print(f"{totals['wall']} faults on the wall clock and {totals['stream']} on the stream clock")
    print(f"Lost {totals['lost']}, differed {totals['differed']}, days that stalled {totals['stalled']}")
    if recovery_seconds:
        median = statistics.median(recovery_seconds)
        longest = max(recovery_seconds)
        print(f"Recovery after {len(recovery_seconds)} kills: median {median:.1f} s, longest {longest:.1f} s")
    is_recovery_slow = max(recovery_seconds, default=0) >= RECOVERY_TARGET_SECONDS
    if totals["lost"] or totals["differed"] or totals["stalled"] or is_recovery_slow:
        sys.exit(f"A check failed. The workers' logs are in {directory}")
    shutil.rmtree(directory)


if __name__ == "__main__":
    main()
