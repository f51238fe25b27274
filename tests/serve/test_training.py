"""Automatic training: its schedule, and the promotion of a first model."""

import sys
import threading
import time
from datetime import timedelta

import pytest

from orcast.api.automatic_training import train_candidate
from orcast.common.time import DAY
from orcast.schemas.record_files import write_records
from orcast.schemas.records import serialize_record
from orcast.services.serve import training
from orcast.services.serve.training import TrainingScheduler
from orcast.simulator.hospital.scheduling import simulate
from tests.serve.builders import UTC_SETTINGS, get_time_ago, shift_records
from tests.streams.harness import wait_until


def simulate_history(case_count):
    """Return recent cases whose bookings are far too long. They keep their weekdays and times of day."""
    records = [
        record.model_copy(update={"scheduled_minutes": 2.5 * record.scheduled_minutes})
        if record.kind == "case" and record.scheduled_minutes
        else record
        for record in simulate(case_count, 1)
        if record.kind != "vitals"
    ]
    week = timedelta(weeks=1)
    return shift_records(records, week * ((get_time_ago(0) - records[-1].documented_at) // week - 1))


def test_uploaded_history_trains_first_model_that_goes_live(start_service, data):
    service = start_service()
    content = "".join(serialize_record(record) + "\n" for record in simulate_history(250))
    service.client.post(
        "api/history?name=past.jsonl", content=content, headers={"content-type": "application/octet-stream"}
    ).raise_for_status()
    # The child process has low priority, so a busy machine would delay it without limit.
    service.kill()

    outcome = train_candidate(data, service.settings_path, "quick")

    assert outcome.startswith("Made model")
    assert service.start().get_json("service")["workers"]["models"][0]["id"] in outcome


def test_too_few_cases_train_no_model(data, tmp_path):
    write_records(data.history / "past.jsonl", simulate_history(10))
    (tmp_path / "settings.toml").write_text(UTC_SETTINGS)

    outcome = train_candidate(data, tmp_path / "settings.toml", "quick")

    assert outcome.startswith("A first model needs")
    assert not data.model.exists()


@pytest.mark.parametrize(
    ("program", "expected_outcome", "expected_days"),
    [("print('Kept it.')", "Kept it.", 30), ("exit(3)", "Training failed: its process exited with status 3.", 1)],
)
def test_new_history_starts_attempt_and_schedules_next(data, monkeypatch, program, expected_outcome, expected_days):
    monkeypatch.setattr(training, "_CHECK_INTERVAL_SECONDS", 0.01)
    data.model.mkdir()
    (data.history / "past.jsonl").touch()
    scheduler = TrainingScheduler(data, [sys.executable, "-c", program])
    stop_event = threading.Event()
    thread = threading.Thread(target=scheduler.run_until_stopped, args=[stop_event])

    thread.start()
    wait_until(lambda: scheduler.state.outcome, "the attempt")
    stop_event.set()
    thread.join()

    saved_state = TrainingScheduler(data, []).state
    assert saved_state.outcome == expected_outcome
    assert round((saved_state.next_attempt_at - time.time()) / DAY) == expected_days
