"""Measures the HL7 listener's throughput over many concurrent connections."""

import asyncio
import re
import subprocess
import time
from collections import defaultdict
from itertools import cycle

import psutil

from benchmarks.load import create_deployment
from benchmarks.timing import WORK_DIRECTORY
from orcast.simulator.hospital.scheduling import simulate
from tests.connectors.hl7_messages import encode_feed
from tests.streams.harness import ORCAST_COMMAND, SETTINGS

CONNECTION_COUNT = 50
MIN_MESSAGES_PER_CASE = 80


def build_frames(frames_per_connection):
    """Return MLLP frames for each connection. Each case has its own room, so connections are independent."""
    by_case = defaultdict(list)
    for record in simulate(CONNECTION_COUNT * (2 + frames_per_connection // MIN_MESSAGES_PER_CASE), 14):
        if record.kind == "case":
            record = record.model_copy(update={"room": f"OR {record.case_id}"})
        by_case[record.case_id].append(record)
    _, name_settings = encode_feed(record for records in by_case.values() for record in records)
    (WORK_DIRECTORY / "hl7.toml").write_text(SETTINGS + name_settings)
    frames_by_connection = [[] for _ in range(CONNECTION_COUNT)]
    for frames, records in zip(cycle(frames_by_connection), by_case.values()):
        messages, _ = encode_feed(records)
        frames += [b"\x0b" + text.encode() + b"\x1c\r" for text in messages]
    return [frames[:frames_per_connection] for frames in frames_by_connection]


async def send_frames(port, frames):
    """Send `frames`, waiting for each acknowledgement as a real sender does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for frame in frames:
        writer.write(frame)
        assert b"MSA|AA" in await reader.readuntil(b"\x1c\r")
    writer.close()


async def send_concurrently(port, frames_by_connection):
    await asyncio.gather(*(send_frames(port, frames) for frames in frames_by_connection))


def measure_listener_rate(frames_by_connection, environment):
    message_count = sum(map(len, frames_by_connection))
    command = [*ORCAST_COMMAND, "listen", "hl7", "--port", "0", "--state", "state"]
    command += ["--config", WORK_DIRECTORY / "hl7.toml"]
    with create_deployment() as deployment:
        options = {"cwd": deployment.directory, "env": deployment.environment | environment}
        with psutil.Popen(command, **options, stderr=subprocess.PIPE, text=True) as process:
            try:
                port = int(re.search(r":(\d+)", process.stderr.readline())[1])
                cpu_before = sum(process.cpu_times())
                start_time = time.perf_counter()
                asyncio.run(send_concurrently(port, frames_by_connection))
                seconds = time.perf_counter() - start_time
                cpu_seconds = sum(process.cpu_times()) - cpu_before
            finally:
                process.terminate()
    return {
        "messages_per_second": round(message_count / seconds),
        "cpu_ms_per_message": round(1000 * cpu_seconds / message_count, 2),
    }
