"""The files of every release still load, with the same meaning."""

import json
import zipfile
from base64 import b64decode
from contextlib import closing
from pathlib import Path

import pytest

import orcast as api
from orcast.archive.reader import read_manifest
from orcast.archive.writer import open_archive
from orcast.connectors.hl7.state import Hl7StateStore
from orcast.notify.settings import Route
from orcast.notify.state import NotifierState, find_pending_notifications
from orcast.schemas.forecasts import Forecast
from orcast.schemas.record_files import read_records
from orcast.schemas.records import serialize_record
from orcast.streams.backends.redis import worker_status as site_settings
from orcast.streams.client import Producer
from orcast.streams.publish import publish_records
from orcast.streams.topics import ProducerRecord
from tests.builders import NOON
from tests.connectors.hl7_messages import make_oru, make_pid, make_siu
from tests.formats.freeze import translate_message
from tests.streams.harness import Deployment
from tests.streams.outputs import Outputs

RELEASES = sorted(Path(__file__).parent.glob("*.zip"))
for_releases_after_first = pytest.mark.parametrize(
    "release_directory", RELEASES[1:], indirect=True, ids=lambda path: path.stem
)


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def release_directory(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def read_lines(path):
    return path.read_text().splitlines()


def test_released_inputs_reproduce_released_forecasts(orcast, release_directory):
    inputs = (
        release_directory / "records.jsonl",
        "--model",
        release_directory / "model",
        "--config",
        release_directory / "settings.toml",
    )
    orcast("replay", *inputs, "--every", 20, "--out", release_directory / "again.jsonl")
    expected, actual = (
        Outputs.from_messages(map(Forecast.model_validate_json, read_lines(release_directory / name)), [])
        for name in ("forecasts.jsonl", "again.jsonl")
    )
    assert expected.forecasts and actual.compare_with(expected) == ([], [])


def test_released_code_model_predicts_training_codes(orcast, release_directory):
    orcast(
        "codes",
        "predict",
        release_directory / "coded.csv",
        "--model",
        release_directory / "codes",
        "--out",
        release_directory / "out.jsonl",
    )
    top_codes = [json.loads(line)["codes"][0]["code"] for line in read_lines(release_directory / "out.jsonl")]
    assert top_codes == [row.split(",")[1] for row in read_lines(release_directory / "coded.csv")[1:]]


def test_released_hl7_state_matches_new_messages(release_directory):
    with closing(Hl7StateStore(release_directory / "hl7.sqlite")) as state:
        assert [(record.kind, record.case_id) for record in translate_message(state, make_oru("0830"))] == [
            ("vitals", "c1")
        ]
        assert translate_message(state, make_oru("0831", patient=make_pid("1234"))) == []
        assert [record.case_id for record in translate_message(state, make_oru("0832", patient="PID|1"))] == ["c1"]
        [update] = translate_message(state, make_siu("S14", "0840", "AIL|1||OR^OR 4^^MAIN", f9=20, f10="min"))
        assert (update.room, update.procedure, update.scheduled_minutes) == ("OR 4", "Lap chole", 20)


@for_releases_after_first
def test_released_archive_is_readable(release_directory):
    sent_records = set(map(serialize_record, read_records(release_directory / "records.jsonl")))
    archived_records = set(map(serialize_record, api.read_records(release_directory / "archive")))
    assert archived_records and archived_records < sent_records


@for_releases_after_first
def test_released_archive_opens_for_appending(release_directory):
    archived_records = set(map(serialize_record, api.read_records(release_directory / "archive")))

    with open_archive(release_directory / "archive", read_manifest(release_directory / "archive").prefix) as archive:
        assert sum(offset for _, _, offset in archive.offsets) > len(archived_records)


@for_releases_after_first
def test_released_notifier_state_suppresses_sent_notifications(release_directory):
    pending_notifications = find_pending_notifications(
        NotifierState.load(release_directory / "notify.json"), [Route(to=["desk", "pager"])], {}, NOON
    )
    assert [notification.destination for notification in pending_notifications] == ["pager"]


@pytest.mark.services
def test_worker_resumes_from_released_deployment(release_directory):
    deployment_dump, records = (
        json.loads((release_directory / "deployment.json").read_text()),
        list(read_records(release_directory / "records.jsonl")),
    )
    with (
        closing(Deployment(release_directory, release_directory / "model")) as deployment,
        Producer(deployment.connection) as producer,
    ):
        producer.send_encoded(
            ProducerRecord(topic, partition, key and b64decode(key), b64decode(value))
            for topic, partition, key, value in deployment_dump["topics"]
        )
        for name, value in deployment_dump["redis"].items():
            key = f"{deployment.connection.prefix}:{name}"
            if isinstance(value, dict):
                deployment.redis.hset(key, mapping={field: b64decode(data) for field, data in value.items()})
            elif isinstance(value, list):
                deployment.redis.sadd(key, *map(b64decode, value))
            else:
                deployment.redis.set(key, b64decode(value))
        assert site_settings.load_shared_settings(deployment.connection).clock == "stream"
        for topic in ("rooms", "updates", "rejected"):
            assert deployment.read_messages(topic)

        stopped_at, worker = deployment.get_clock(include_rooms=False), deployment.start_worker()
        publish_records([record for record in records if record.documented_at.timestamp() > stopped_at], producer)
        deployment.wait_for_clock(records[-1].documented_at.timestamp())
        assert not worker.find_events("Rebuilding from the topics")
        assert worker.read_metric("orcast_messages_read_total", stage="cases") < len(records), (
            "the worker reread every record"
        )
        assert Outputs.from_topics(deployment).compare_with(Outputs.from_replay(records, deployment)) == ([], [])
