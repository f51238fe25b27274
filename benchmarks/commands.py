"""Measures each file command's time and peak memory, on synthetic inputs of two sizes.

    python -m benchmarks.commands [PART ...]

`training` and `quick_model` replace the model that the other benchmarks use. `quick_model`, `year` and `paper_scale`
run only when they are named.
"""

import csv
import shutil
from functools import partial
from itertools import islice

import orcast
from benchmarks.input_files import write_cases_table, write_messages, write_vitaldb
from benchmarks.timing import WORK_DIRECTORY, ensure_model, measure_at_two_sizes, run_parts, time_call, time_command
from orcast.archive.writer import open_archive
from orcast.schemas.record_files import read_records
from orcast.simulator.hospital.scheduling import simulate
from tests.streams.harness import SETTINGS

FIRST_DAY = "2027-03-01"  # The synthetic hospital's first day.


def measure_training():
    def measure_size(case_count):
        time_command(f"simulate --cases {case_count} --seed 11 --out past.jsonl")
        return {"train": time_command("train past.jsonl --out model")}

    return {"training": measure_at_two_sizes(measure_size, 300, "cases")}


def measure_quick_model():
    time_command("simulate --cases 300 --seed 11 --out past.jsonl")
    return {"quick_model": time_command("train past.jsonl --preset quick --out model")}


def measure_plans():
    """Time a day's plan from the shell, and from Python with the model loaded."""
    model = orcast.load_model(ensure_model())
    (WORK_DIRECTORY / "sites.toml").write_text(SETTINGS)

    def measure_size(room_count):
        time_command(f"simulate --cases {4 * room_count} --rooms {room_count} --seed 14 --out list.jsonl")
        plan = partial(
            orcast.plan, WORK_DIRECTORY / "list.jsonl", model, config=WORK_DIRECTORY / "sites.toml", date=FIRST_DAY
        )
        return {
            "plan": time_command(f"plan list.jsonl --model model --config sites.toml --date {FIRST_DAY} --out plan"),
            "orcast.plan": time_call(plan),
        }

    return {"plans": measure_at_two_sizes(measure_size, 4, "rooms")}


def measure_python_api():
    """Time the API with the model loaded and the records in memory, as in a notebook."""
    model = orcast.load_model(ensure_model())
    (WORK_DIRECTORY / "sites.toml").write_text(SETTINGS)

    def measure_size(case_count):
        records = list(simulate(case_count, 17))
        return {
            "orcast.predict": time_call(lambda: orcast.predict(records, model)),
            "orcast.replay": time_call(lambda: orcast.replay(records, model)),
            "orcast.review": time_call(lambda: orcast.review(records, config=WORK_DIRECTORY / "sites.toml")),
        }

    measure_size(10)  # Warm-up: the first calls import their libraries.
    return {"python_api": measure_at_two_sizes(measure_size, 100, "cases")}


def measure_year():
    """Time commands on an archive of a year of 30 rooms."""
    (WORK_DIRECTORY / "sites.toml").write_text(SETTINGS)
    shutil.rmtree(WORK_DIRECTORY / "archive", ignore_errors=True)
    records = iter(simulate(25_000, 18, rooms=30))
    with open_archive(WORK_DIRECTORY / "archive", "orcast") as archive:
        while batch := list(islice(records, 100_000)):
            for record in batch:
                archive.add_message(record)
            archive.commit([])
    shutil.copytree(ensure_model(), WORK_DIRECTORY / "live", dirs_exist_ok=True)
    measurements = {
        "archive_mib": sum(path.stat().st_size for path in (WORK_DIRECTORY / "archive").rglob("*.gz")) // 2**20,
        "review": time_command("review archive --config sites.toml --out review"),
        "review of a day": time_command("review archive --config sites.toml --day 2027-06-01 --out review"),
        "predict": time_command("predict archive --model model --out durations.jsonl"),
        "refresh": time_command("refresh archive --model live --config sites.toml --preset quick"),
    }
    return {"a_year_of_30_rooms": measurements}


def measure_files():
    ensure_model()
    return {"files": measure_at_two_sizes(_measure_file_commands, 900, "cases"), "demo": time_command("demo --text")}


def _measure_file_commands(case_count):
    measurements = {"simulate": time_command(f"simulate --cases {case_count} --seed 12 --out next.jsonl")}
    (WORK_DIRECTORY / "sites.toml").write_text(SETTINGS)
    record_count = 0
    with (WORK_DIRECTORY / "codes.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["procedure", "code"])
        for record in read_records(WORK_DIRECTORY / "next.jsonl"):
            record_count += 1
            if record.kind == "case" and record.procedure and record.procedure_codes:
                writer.writerow([record.procedure, record.procedure_codes[0]])
    replay = "replay next.jsonl --model model --every 5 --out forecasts.jsonl"
    command_lines = {
        "predict": "predict next.jsonl --model model --out durations.jsonl",
        "replay": replay,
        "replay with alerts": f"{replay} --config sites.toml --alerts alerts.jsonl",
        "evaluate": "evaluate next.jsonl --model model --config sites.toml --out report",
        "review": "review next.jsonl --config sites.toml --out review",
        "codes train": "codes train codes.csv --out codes",
        "codes predict": "codes predict codes.csv --model codes --out codes.jsonl",
    }
    measurements |= {name: time_command(command_line) for name, command_line in command_lines.items()}
    for name in ("replay", "replay with alerts"):
        measurements[name]["records_per_second"] = round(record_count / measurements[name]["seconds"])
    return measurements


def measure_imports():
    def measure_import(write_input, command_line, base_size, unit):
        def measure_size(size):
            write_input(WORK_DIRECTORY, size)
            return {"import": time_command(f"import {command_line} --out imported.jsonl")}

        return measure_at_two_sizes(measure_size, base_size, unit)

    return {
        "import_table": measure_import(
            write_cases_table, "table export.csv --timezone America/Chicago", 100_000, "rows"
        ),
        "import_hl7": measure_import(write_messages, "hl7 feed.hl7 --config hl7.toml", 20, "cases"),
        "import_vitaldb": measure_import(write_vitaldb, "vitaldb .", 600, "cases"),
    }


def measure_paper_scale():
    simulated = time_command("simulate --cases 70000 --rooms 100 --seed 13 --out large.jsonl")
    train = time_command("train large.jsonl --out large-model")
    (WORK_DIRECTORY / "large.jsonl").unlink()
    return {"paper_scale": {"simulate": simulated, "train": train}}


if __name__ == "__main__":
    run_parts(
        __doc__,
        (measure_training, measure_files, measure_plans, measure_python_api, measure_imports),
        [measure_quick_model, measure_year, measure_paper_scale],
    )
