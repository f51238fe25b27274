"""`orcast serve` across faults, automatic training, a restore, and the move to Kafka."""

import shutil
import time
from contextlib import closing

import pytest

from orcast.api.records import read_records
from orcast.common.time import MINUTE
from tests.notify.receivers import WebhookServer, write_notify_settings
from tests.serve.builders import make_frame, make_running_case
from tests.serve.faults import ServeScenario
from tests.streams.fault_injection import write_atomically
from tests.streams.harness import Deployment, wait_until


def test_rooms_alerts_and_entries_equal_replay_after_faults(tmp_path, small_model):
    faults = ["killed after cases outputs", "disk full", "killed during requests"]
    scenario = ServeScenario(tmp_path, small_model, seed=0, faults=faults)

    assert scenario.run() == []
    assert scenario.injected_faults == faults


@pytest.fixture
def webhooks():
    with closing(WebhookServer()) as server:
        yield server


def advance_clock(directory, minutes):
    """Set the clock of the processes in `directory` to the start of a minute, `minutes` after the real one."""
    write_atomically(directory / "shift", str(minutes * MINUTE + 2 - time.time() % MINUTE))


@pytest.fixture
def busy_service(tmp_path, start_service, webhooks):
    """A service with a running case, a closed room, and an alert that has been notified."""
    routes = '[[notify.routes]]\nto = "desk"\ntypes = "stale_feed"\n'
    settings = write_notify_settings(tmp_path, {"desk": webhooks.get_url("desk")}, routes).read_text()
    advance_clock(tmp_path, -1)
    service = start_service(settings=settings)
    for case_id in ("c1", "c2", "c3"):
        frames = [make_frame(minutes_ago, case_id) for minutes_ago in range(59, 40, -1)]
        service.post_records(make_running_case(case_id, f"OR {case_id[1]}", elapsed_minutes=60) + frames)
    advance_clock(tmp_path, 0)
    wait_until(lambda: service.find_events("Notified"), "the notification", 60)
    service.client.post("api/actions", json={"action": "closed", "room": "OR 2"}).raise_for_status()
    return service


def test_restore_keeps_entries_and_notifies_nobody_again(busy_service, orcast, tmp_path, webhooks):
    state_path = busy_service.data / "state" / "orcast" / "orcast.notify.json"
    wait_until(lambda: state_path.exists() and '"told":["desk"]' in state_path.read_text(), "the notifier's state")
    alert_ids = {alert["id"] for alert in busy_service.get_json("alerts")}
    orcast("backup", "--data", busy_service.data, "--out", tmp_path / "backup.zip")
    busy_service.kill()
    shutil.rmtree(busy_service.data)

    orcast("restore", tmp_path / "backup.zip", "--data", busy_service.data)
    busy_service.start()

    assert [entry["action"] for entry in busy_service.get_json("entries")] == ["closed"]
    assert {alert["id"] for alert in busy_service.get_json("alerts")} >= alert_ids
    wait_until(lambda: "orcast_notify_waiting{" in busy_service.client.get("metrics").text, "the notifier")
    assert busy_service.terminate() == 0
    assert len(webhooks.get_messages("desk")) == 1


@pytest.mark.services
def test_migration_to_kafka_keeps_open_day(busy_service, tmp_path, small_model, orcast, monkeypatch):
    [alert_id] = [alert["id"] for alert in busy_service.get_json("alerts") if alert["type"] == "stale_feed"]
    assert busy_service.terminate() == 0
    with closing(Deployment(tmp_path, small_model, partitions=2)) as deployment:
        monkeypatch.setenv("ORCAST_PREFIX", deployment.connection.prefix)
        monkeypatch.setenv("ORCAST_PARTITIONS", "2")

        orcast("migrate", "--data", busy_service.data)
        advance_clock(tmp_path, 2)
        deployment.start_instrumented_worker("wall")

        def find_rooms():
            rooms = {room.room: room for room in deployment.read_messages("rooms")}
            return len(rooms) == 3 and rooms

        rooms = wait_until(find_rooms, "the rooms")
        assert [case.state for name in ("OR 1", "OR 3") for case in rooms[name].cases] == ["running"] * 2
        assert [name for name, room in rooms.items() if room.closed] == ["OR 2"]
        assert len(deployment.read_messages("vitals")) == 3 * 19
        stale_feed_alerts = [alert for alert in deployment.read_messages("alerts") if alert.type == "stale_feed"]
        assert [(alert.id, alert.state) for alert in stale_feed_alerts] == [(alert_id, "raised")]
        orcast("archive", "--out", busy_service.data / "archive", "--once")
    bookings = read_records(busy_service.data / "archive")
    assert sorted(record.case_id for record in bookings if record.kind == "case") == ["c1", "c2", "c3"]
