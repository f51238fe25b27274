"""Times the staffing, capacity and analysis features through each interface, on synthetic inputs of two sizes.

python -m benchmarks.features [PART ...]
"""

import csv
import statistics
import tempfile
import time
from contextlib import closing
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path

import orcast
from benchmarks.timing import WORK_DIRECTORY, ensure_model, measure_at_two_sizes, run_parts, time_call, time_command
from orcast.common.time import DAY
from orcast.config.settings_file import load_sites
from orcast.simulator.hospital.roster import generate_roster
from orcast.simulator.hospital.scheduling import simulate
from tests.serve.harness import ServeProcess
from tests.streams.harness import SETTINGS, wait_until

SCENARIO = {"closed_rooms": ["OR 1"]}
HOSPITAL_ROOM_COUNT = 16
RECORDS_PER_REQUEST = 5_000


def write_inputs(room_count):
    """Write the settings, a scenario and a roster that applies to every day, in WORK_DIRECTORY."""
    (WORK_DIRECTORY / "sites.toml").write_text(SETTINGS)
    (WORK_DIRECTORY / "scenario.toml").write_text(f"closed_rooms = {SCENARIO['closed_rooms']}\n")
    site = load_sites(WORK_DIRECTORY / "sites.toml")["main"]
    shifts = generate_roster("main", site, date(2027, 3, 1), room_count).shifts
    with (WORK_DIRECTORY / "roster.csv").open("w", newline="") as file:
        rows = ([shift.staff_id, f"{shift.start:%H:%M}", f"{shift.end:%H:%M}"] for shift in shifts)
        csv.writer(file).writerows([["name", "start", "end"], *rows])


def measure_commands():
    ensure_model()
    write_inputs(HOSPITAL_ROOM_COUNT)
    replay = "replay days.jsonl --model model --config sites.toml --out forecasts.jsonl"
    command_lines = {
        "replay --alerts": f"{replay} --alerts alerts.jsonl",
        "replay --rooms": f"{replay} --rooms rooms.jsonl",
        "replay --roster": f"{replay} --roster roster.csv --assignments assignments.jsonl",
        "replay --recovery": f"{replay} --recovery recovery.jsonl",
        "scenario": "scenario days.jsonl --config sites.toml --scenario scenario.toml --out scenario",
        "review": "review days.jsonl --config sites.toml --out review",
    }

    def measure_size(case_count):
        time_command(f"simulate --cases {case_count} --seed 21 --out days.jsonl")
        return {name: time_command(command_line) for name, command_line in command_lines.items()}

    return {"feature_commands": measure_at_two_sizes(measure_size, 130, "cases")}


def measure_python():
    """Time the API with the model loaded and the records in memory. `compare` gets a table from `replay`."""
    model = orcast.load_model(ensure_model())
    write_inputs(HOSPITAL_ROOM_COUNT)

    def measure_size(case_count):
        records = list(simulate(case_count, 22))
        table = orcast.replay(records, model)
        evaluate = partial(orcast.evaluate, records, model, lightgbm=False)
        return {
            "orcast.scenario": time_call(
                lambda: orcast.scenario(records, config=WORK_DIRECTORY / "sites.toml", scenario=SCENARIO)
            ),
            "orcast.evaluate": time_call(lambda: evaluate().scores),
            "orcast.evaluate, compare": time_call(lambda: evaluate(compare={"table": table}).scores),
        }

    measure_size(50)  # Warm-up: the first calls import their libraries.
    return {"feature_python": measure_at_two_sizes(measure_size, 130, "cases")}


def build_current_records(room_count):
    """Return the records of a simulated hospital whose first day has reached the afternoon, with 10 days booked."""
    records = list(simulate(40 * room_count, 23, rooms=room_count))
    now = min(record.occurred_at for record in records if record.kind == "event") + timedelta(hours=6)
    offset = timedelta(seconds=time.time() - now.timestamp())
    first_bookings = {record.case_id: record for record in reversed(records) if record.kind == "case"}
    future_bookings = [
        booking.model_copy(update={"documented_at": now - timedelta(seconds=DAY)})
        for booking in first_bookings.values()
        if booking.documented_at > now and booking.scheduled_start
    ]
    return [
        record.model_copy(update={name: value + offset for name, value in record if isinstance(value, datetime)})
        for record in (*future_bookings, *records)
        if record.documented_at <= now
    ]


def measure_serve():
    """Time `serve`'s requests with a roster, as the median of five, and then a backup and a restore."""
    model = ensure_model()

    def measure_size(room_count):
        write_inputs(room_count)
        records = build_current_records(room_count)
        options = ("--model", model, "--roster", WORK_DIRECTORY / "roster.csv")
        with (
            tempfile.TemporaryDirectory() as directory,
            closing(ServeProcess(Path(directory), *options, is_instrumented=False)) as service,
        ):
            service.start()

            def post_all_records():
                for index in range(0, len(records), RECORDS_PER_REQUEST):
                    service.post_records(records[index : index + RECORDS_PER_REQUEST]).raise_for_status()

            measurements = {"records": time_call(post_all_records) | {"count": len(records)}}
            wait_until(lambda: any(room["state"] == "running" for room in service.get_json("rooms")), "the rooms")
            wait_until(lambda: service.get_json("staff")["assignments"], "the staff advice")
            for path, parameters in {"staff": {}, "recovery": {}, "lists": {"minutes": 90}}.items():
                request = partial(service.get_json, path, **parameters)
                measurements[path] = {"seconds": statistics.median(time_call(request)["seconds"] for _ in range(5))}
            measurements["backup"] = time_command(f"backup --data {service.data} --out {directory}/backup")
            measurements["restore"] = time_command(f"restore {directory}/backup --data {directory}/restored")
        return measurements

    return {"feature_serve": measure_at_two_sizes(measure_size, 6, "rooms")}


if __name__ == "__main__":
    run_parts(__doc__, (measure_commands, measure_python, measure_serve))
