"""Saves one of each stored format, from synthetic records, for later releases to open. It needs `make services`.

python -m tests.formats.freeze NAME writes NAME.zip here, in default_models and in serve_backups. Never write
over a released one.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from base64 import b64encode
from contextlib import closing
from pathlib import Path
from zoneinfo import ZoneInfo

from orcast.common.time import to_utc_datetime
from orcast.connectors.hl7.message import Hl7Message
from orcast.connectors.hl7.settings import Hl7Settings
from orcast.connectors.hl7.state import Hl7StateStore
from orcast.connectors.hl7.translator import Translator
from orcast.notify.state import Notification, NotifierState, record_delivery
from orcast.schemas.record_files import write_records
from orcast.schemas.rooms import Alert, RoomAction
from orcast.services.serve.backup import create_backup
from orcast.services.serve.data_directory import DataDirectory
from orcast.simulator.hospital.scheduling import simulate
from orcast.streams.client import Producer, Subscription
from orcast.streams.publish import publish_records
from orcast.streams.topics import ALL_TOPICS, ProducerRecord
from tests.builders import NOON
from tests.connectors.hl7_messages import make_booking_message, make_milestone_message
from tests.serve.builders import UTC_SETTINGS, format_schedule, make_running_case
from tests.serve.harness import ServeProcess
from tests.streams.harness import ORCAST_COMMAND, SETTINGS, Deployment, wait_until

CODED_TABLE = (
    "procedure,code\n"
    + "".join(f"{side} {part},{part}\n" for side in ("left", "right") for part in ("hip", "knee")) * 8
)


def translate_message(state, text):
    translator = Translator(Hl7Settings(), {"main": ZoneInfo("America/Chicago")}, state)
    context = translator.build_context(Hl7Message(text.encode()), reference_time=NOON)
    return translator.apply_message(translator.parse_body(context), now=NOON).records


def freeze_formats(directory):
    def run_orcast(*arguments):
        process = deployment.run_command(*arguments)
        assert process.returncode == 0, process.stderr

    with closing(Deployment(directory, directory / "model")) as deployment:
        records = list(simulate(5, 3, rooms=2))
        training_path = directory / "past.jsonl"
        write_records(directory / "records.jsonl", records)
        write_records(training_path, simulate(26, 1))
        run_orcast("train", training_path, "--preset", "quick", "--out", directory / "model")
        replay = (
            "replay",
            directory / "records.jsonl",
            "--model",
            directory / "model",
            "--config",
            deployment.settings_path,
        )
        run_orcast(*replay, "--every", 20, "--out", directory / "forecasts.jsonl")
        (directory / "coded.csv").write_text(CODED_TABLE)
        run_orcast("codes", "train", directory / "coded.csv", "--out", directory / "codes")

        # A deployment stopped in the middle of its day.
        morning_records = records[: len(records) // 2]
        worker = deployment.start_worker()
        with Producer(deployment.connection) as producer:
            producer.send(
                RoomAction(site="main", as_of=morning_records[-1].documented_at, action="reopened", room="OR 1")
            )
            producer.send_encoded([ProducerRecord("events", 0, None, b"not a record")])
            publish_records(
                [record for record in records if record.documented_at <= morning_records[-1].documented_at], producer
            )
        deployment.wait_for_clock(morning_records[-1].documented_at.timestamp())
        worker.terminate()
        (directory / "deployment.json").write_text(
            json.dumps({"topics": _dump_topics(deployment), "redis": _dump_redis(deployment)})
        )
        training_path.unlink()
        (directory / "worker-0.log").unlink()
        run_orcast("archive", "--out", directory / "archive", "--once")
    _make_notifier_state().save(directory / "notify.json")
    with closing(Hl7StateStore(directory / "hl7.sqlite")) as state:
        translate_message(state, make_booking_message())
        translate_message(state, make_milestone_message("room_in", "0800"))


def freeze_default_model(directory):
    def run_orcast(line):
        subprocess.run([*ORCAST_COMMAND, *line.split()], cwd=directory, check=True)

    (directory / "settings.toml").write_text(SETTINGS)
    write_records(directory / "records.jsonl", simulate(5, 3, rooms=2))
    write_records(directory / "past.jsonl", simulate(120, 1, rooms=2))
    run_orcast("train past.jsonl --config settings.toml --out model")
    run_orcast(
        "replay records.jsonl --model model --config settings.toml --every 20 --out forecasts.jsonl --rooms rooms.jsonl"
    )
    run_orcast("predict records.jsonl --model model --out estimates.jsonl")
    (directory / "past.jsonl").unlink()


def freeze_serve_backup(directory, backup_path):
    """Back up a service with a running case, a watched export, an entry, a roster and a mapping."""
    (directory / "watched").mkdir()
    (directory / "watched" / "list.csv").write_text(format_schedule({"c2": "OR 2"}))
    service = ServeProcess(directory, "--watch", directory / "watched", settings=UTC_SETTINGS, is_instrumented=False)
    with closing(service):
        client = service.start().client
        service.post_records(make_running_case()).raise_for_status()
        wait_until(lambda: len(service.read_messages("cases")) == 2 and service.get_json("rooms"), "both cases")
        client.post("api/actions", json={"action": "closed", "room": "OR 1"}).raise_for_status()
        client.post("api/mapping?purpose=bookings", json={"statuses": {"On hold": "cancelled"}}).raise_for_status()
        client.post(
            "api/staff/roster",
            content="staff_id,start,end\ns1,07:00,15:00\n",
            headers={"content-type": "application/octet-stream"},
        ).raise_for_status()
        assert service.terminate() == 0
    backup_path.parent.mkdir(exist_ok=True)
    create_backup(DataDirectory(service.data), backup_path)


def _make_notifier_state():
    """One open alert, already sent to the desk."""
    notifier_state = NotifierState(offsets=[("orcast.alerts", 0, 1)])
    alert = Alert(
        id="a", type="stale_feed", state="raised", site="main", as_of=to_utc_datetime(NOON), message="No records."
    )
    notifier_state.record_alert(alert, sent_at=NOON, now=NOON)
    record_delivery(notifier_state, Notification("a", "desk", "raised"))
    return notifier_state


def _encode_base64(data):
    return data and b64encode(data).decode()


def _dump_topics(deployment):
    producer_records = []
    with closing(Subscription(*ALL_TOPICS, from_start=True, connection=deployment.connection)) as subscription:
        while not subscription.is_caught_up:
            raw_records = subscription.poll_raw(1)
            producer_records += [
                (
                    raw_record.topic.rpartition(".")[2],
                    raw_record.partition,
                    _encode_base64(raw_record.key),
                    _encode_base64(raw_record.value),
                )
                for raw_record in raw_records
            ]
    return producer_records


def _dump_redis(deployment):
    redis = deployment.redis
    readers = {
        b"hash": lambda key: {field.decode(): _encode_base64(value) for field, value in redis.hgetall(key).items()},
        b"set": lambda key: sorted(map(_encode_base64, redis.smembers(key))),
        b"string": lambda key: _encode_base64(redis.get(key)),
    }
    return {key.decode().partition(":")[2]: readers[redis.type(key)](key) for key in deployment.list_redis_keys()}


if __name__ == "__main__":
    formats_directory = Path(__file__).parent
    for freeze_release, output_directory in (
        (freeze_formats, formats_directory),
        (freeze_default_model, formats_directory / "default_models"),
    ):
        with tempfile.TemporaryDirectory() as temporary_directory:
            freeze_release(Path(temporary_directory))
            shutil.make_archive(output_directory / sys.argv[1], "zip", temporary_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        freeze_serve_backup(Path(temporary_directory), formats_directory / "serve_backups" / f"{sys.argv[1]}.zip")
