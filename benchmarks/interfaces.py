"""Measures start-up time, and the Kafka and HTTP interfaces at two input sizes. It needs `make services`.

python -m benchmarks.interfaces [PART ...]
"""

import os
import re
import shutil
import statistics
import subprocess
from functools import partial

import httpx
from hl7.client import MLLPClient

from benchmarks.board import generate_minute_messages
from benchmarks.input_files import write_cases_table, write_messages, write_vitaldb
from benchmarks.load import create_deployment, get_resident_mib
from benchmarks.timing import WORK_DIRECTORY, measure_at_two_sizes, run_parts, time_call, time_command
from orcast.simulator.hospital.scheduling import simulate
from orcast.streams.client import Producer, subscribe
from tests.board.servers import run_server_command
from tests.connectors.hl7_messages import make_booking_message
from tests.streams.harness import ORCAST_COMMAND

READ_PATHS = ("status", "rooms", "alerts", "relief", "running", "accuracy", "add-on?minutes=90", "case?case_id=a0")


def measure_startup():
    """Return the minimum time of five runs of each command that needs no model, on minimal input."""
    write_cases_table(WORK_DIRECTORY, 1)
    write_vitaldb(WORK_DIRECTORY, 1)
    (WORK_DIRECTORY / "tracks.parquet").unlink()
    (WORK_DIRECTORY / "one.hl7").write_text(make_booking_message(), newline="")
    # With ORCAST_KAFKA unset, these exit after their imports.
    kafka_commands = (
        "publish one.jsonl",
        "subscribe alerts",
        "export --out x",
        "resend",
        "listen hl7",
        "board --port 0",
    )
    file_commands = (
        "--help",
        "simulate --cases 1 --out one.jsonl",
        "schemas --out schemas",
        "import table export.csv --timezone UTC --dates month-first --out imported.jsonl",
        "import hl7 one.hl7 --timezone UTC --out imported.jsonl",
        "import vitaldb . --out imported.jsonl",
    )

    def run_command(command_line):
        environment = os.environ | {"ORCAST_KAFKA": ""}
        process = subprocess.run(
            [*ORCAST_COMMAND, *command_line.split()],
            cwd=WORK_DIRECTORY,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert "ORCAST_KAFKA" in process.stderr if command_line in kafka_commands else process.returncode == 0, (
            process.stderr
        )

    return {
        "starts": {
            command_line: min(time_call(partial(run_command, command_line))["seconds"] for _ in range(5))
            for command_line in file_commands + kafka_commands
        }
    }


def measure_topics():
    def measure_size(case_count):
        time_command(f"simulate --cases {case_count} --seed 15 --out days.jsonl")
        shutil.rmtree(WORK_DIRECTORY / "kept", ignore_errors=True)
        command_lines = (
            "publish days.jsonl",
            "subscribe vitals --from-start --until-idle 0",
            "export --out exported.jsonl",
            "archive --out kept --once",
        )
        records = list(simulate(case_count, 16))
        with create_deployment() as deployment, Producer(deployment.connection) as producer:
            measurements = {
                command_line.split()[0]: time_command(command_line, deployment.environment)
                for command_line in command_lines
            }
            read_vitals = partial(
                subscribe, "vitals", from_start=True, until_end=True, connection=deployment.connection
            )
            return measurements | {
                "subscribe()": time_call(lambda: sum(1 for _ in read_vitals())),
                "send(), all at once": time_call(lambda: producer.send(*records)),
                "send(), one for each case": time_call(
                    lambda: [producer.send(record) for record in records[:case_count]]
                ),
            }

    return {"topics": measure_at_two_sizes(measure_size, 100, "cases")}


def measure_listener():
    def measure_size(case_count):
        messages = write_messages(WORK_DIRECTORY, case_count)
        with create_deployment() as deployment:
            command_line = [
                *ORCAST_COMMAND,
                "listen",
                "hl7",
                "--port",
                "0",
                "--config",
                WORK_DIRECTORY / "hl7.toml",
                "--state",
                "state",
            ]
            options = {
                "cwd": deployment.directory,
                "env": deployment.environment,
                "stderr": subprocess.PIPE,
                "text": True,
            }
            with subprocess.Popen(command_line, **options) as process:
                try:
                    port = int(re.search(r":(\d+)", process.stderr.readline())[1])
                    with MLLPClient("127.0.0.1", port) as client:
                        acknowledgements = []
                        measurements = time_call(lambda: acknowledgements.extend(map(client.send_message, messages)))
                    assert all(b"MSA|AA" in acknowledgement for acknowledgement in acknowledgements)
                    return {
                        "listen hl7": measurements
                        | {"messages": len(messages), "mib": round(get_resident_mib(process))}
                    }
                finally:
                    process.terminate()

    return {"listener": measure_at_two_sizes(measure_size, 4, "cases")}


def measure_http():
    """Return the median time of 30 requests to each endpoint."""

    def measure_size(room_count):
        with create_deployment() as deployment, Producer(deployment.connection) as producer:
            producer.send(*next(generate_minute_messages(room_count, 1))[0])
            board_arguments = ("board", "--config", deployment.settings_path, "--clock", "stream")
            with (
                run_server_command(*board_arguments, environment=deployment.environment) as url,
                httpx.Client(base_url=f"{url}api/", trust_env=False) as client,
            ):
                requests = {path.partition("?")[0]: partial(client.get, path) for path in READ_PATHS}
                requests["actions"] = partial(client.post, "actions", json={"action": "reopened", "room": "OR 1"})
                requests["estimates"] = partial(client.post, "estimates", json={"case_id": "a0", "minutes": 20})
                return {name: {"seconds": _measure_median_seconds(request)} for name, request in requests.items()}

    return {"http": measure_at_two_sizes(measure_size, 20, "rooms")}


def _measure_median_seconds(request):
    return statistics.median(time_call(lambda: request().raise_for_status())["seconds"] for _ in range(30))


if __name__ == "__main__":
    run_parts(__doc__, (measure_startup, measure_topics, measure_listener, measure_http))
