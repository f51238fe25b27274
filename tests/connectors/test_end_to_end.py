"""Simulated days through the MLLP listener, and a simulated export through import, training and evaluation."""

import csv
import json
import re
import subprocess
from collections import defaultdict
from zoneinfo import ZoneInfo

import httpx
import pytest
from hl7.client import MLLPClient

from orcast.schemas.record_files import read_records, write_records
from orcast.simulator.hospital.scheduling import simulate
from tests.connectors.hl7_messages import encode_feed, make_booking_message, make_oru
from tests.streams.harness import ORCAST_COMMAND, SETTINGS


def replay_forecasts(orcast, records_path, model_directory, settings_path):
    output_path = records_path.with_suffix(".forecasts")
    orcast(
        "replay",
        records_path,
        "--model",
        model_directory,
        "--config",
        settings_path,
        "--every",
        1,
        "--out",
        output_path,
    )
    return output_path.read_text().splitlines()


@pytest.mark.services
def test_mllp_feed_with_listener_crash_gives_same_forecasts_as_its_records(
    orcast, empty_deployment, small_model, tmp_path
):
    settings_path = empty_deployment.settings_path
    write_records(tmp_path / "day.jsonl", simulate(12, seed=5, rooms=3))
    messages, hl7_settings = encode_feed(read_records(tmp_path / "day.jsonl"))
    settings_path.write_text(SETTINGS + hl7_settings)
    command = [*ORCAST_COMMAND, "listen", "hl7", "--config", settings_path]
    command += ["--port", "0", "--state", tmp_path / "state"]
    midpoint = len(messages) // 2

    # The listener is killed at the midpoint, and the sender then resends 200 earlier messages.
    for batch in (messages[:midpoint], messages[:100] + messages[midpoint - 100 :]):
        with subprocess.Popen(command, env=empty_deployment.environment, stderr=subprocess.PIPE, text=True) as listener:
            try:
                port = re.search(r"Listening for HL7 on 127.0.0.1:(\d+)", listener.stderr.readline())[1]
                with MLLPClient("127.0.0.1", int(port)) as client:
                    assert all(b"MSA|AA" in client.send_message(text) for text in batch)
            finally:
                listener.kill()
    orcast("export", "--out", tmp_path / "live.jsonl")

    expected = replay_forecasts(orcast, tmp_path / "day.jsonl", small_model, settings_path)
    assert len(expected) > 500
    assert replay_forecasts(orcast, tmp_path / "live.jsonl", small_model, settings_path) == expected


@pytest.mark.services
def test_listener_serves_monitoring_endpoints(empty_deployment, tmp_path):
    command = [*ORCAST_COMMAND, "listen", "hl7", "--timezone", "UTC", "--port", "0", "--http-port", "0"]
    command += ["--state", tmp_path / "state"]

    with subprocess.Popen(command, env=empty_deployment.environment, stderr=subprocess.PIPE, text=True) as listener:
        try:
            http_port, port = (json.loads(listener.stderr.readline())["port"] for _ in range(2))
            with MLLPClient("127.0.0.1", port) as client:
                for text in (make_booking_message(), make_oru("0810"), make_booking_message(case="")):
                    client.send_message(text)
            with httpx.Client(base_url=f"http://127.0.0.1:{http_port}", trust_env=False) as http:
                ready_status = http.get("/ready").status_code
                metrics = http.get("/metrics").text
        finally:
            listener.terminate()

    assert ready_status == 200
    assert listener.returncode == 0
    for line in ('messages_total{outcome="taken"} 2', "records_total 1", "waiting_entries 1", "ready 1"):
        assert f"\norcast_hl7_{line}.0\n" in metrics


def write_room_time_export(path, records):
    """Write `records` as a CSV export whose only milestones are wheels in and wheels out."""

    def format_local_time(time):
        return time and f"{time.astimezone(ZoneInfo('America/Chicago')):%m/%d/%y %I:%M %p}"

    bookings, event_times = {}, defaultdict(dict)
    for record in records:
        if record.kind == "case":
            bookings[record.case_id] = record
        elif record.kind == "event":
            event_times[record.case_id][record.name] = record.occurred_at
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Case #", "OR", "Procedure", "Booked (min)", "Scheduled Start", "Wheels In", "Wheels Out"])
        for case_id, booking in bookings.items():
            times = (booking.scheduled_start, event_times[case_id].get("room_in"), event_times[case_id].get("room_out"))
            fields = [case_id, booking.room, booking.procedure, booking.scheduled_minutes]
            writer.writerow([*fields, *map(format_local_time, times)])


@pytest.fixture(scope="module")
def export_directory(orcast, tmp_path_factory):
    """A directory with `records.jsonl`, imported from a room-time export, and a `model` trained on it."""
    directory = tmp_path_factory.mktemp("export")
    records_path = directory / "records.jsonl"
    write_room_time_export(directory / "export.csv", simulate(400, seed=2, rooms=6))
    orcast("import", "table", directory / "export.csv", "--timezone", "America/Chicago", "--out", records_path)
    orcast("train", records_path, "--preset", "quick", "--out", directory / "model")
    return directory


def test_model_trained_on_room_times_is_evaluated_on_room_span(orcast, export_directory, tmp_path):
    records_path, model_directory = export_directory / "records.jsonl", export_directory / "model"

    orcast("evaluate", records_path, "--model", model_directory, "--no-lightgbm", "--out", tmp_path / "report")

    assert '"span": "room"' in (tmp_path / "report" / "report.json").read_text()


def test_model_trained_on_room_times_ignores_live_measurements(orcast, export_directory, tmp_path):
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text(SETTINGS)
    records = list(simulate(6, seed=3, rooms=2))
    write_records(tmp_path / "all.jsonl", records)
    write_records(tmp_path / "events.jsonl", (record for record in records if record.kind in ("case", "event")))

    actual = replay_forecasts(orcast, tmp_path / "all.jsonl", export_directory / "model", settings_path)
    expected = replay_forecasts(orcast, tmp_path / "events.jsonl", export_directory / "model", settings_path)

    assert json.loads(expected[0])["span"] == "room"
    assert actual[: len(expected)] == expected
