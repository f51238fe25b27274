"""Runs held-out VitalDB cases through the commands and a worker, and compares the outputs with `orcast replay`."""

import json
from contextlib import closing

import pytest

from orcast.schemas.forecasts import Forecast
from orcast.schemas.record_files import read_records, write_records
from orcast.schemas.rooms import Alert
from tests.streams.harness import Deployment
from tests.streams.outputs import Outputs

pytestmark = [pytest.mark.services, pytest.mark.reference]

TRAINING_CASE_COUNT, TEST_CASE_COUNT = 200, 15
EVERY_THREE_HOURS = json.dumps([f"{hour:02}:00" for hour in range(0, 24, 3)])


def parse_outputs(forecasts, alerts):
    return Outputs.from_messages(
        map(Forecast.model_validate_json, forecasts.splitlines()), map(Alert.model_validate_json, alerts.splitlines())
    )


def test_worker_outputs_match_replay_on_reference_data(orcast, reference_data, tmp_path):
    orcast(
        "import",
        "vitaldb",
        reference_data / "vitaldb",
        "--cases",
        TRAINING_CASE_COUNT + TEST_CASE_COUNT,
        "--out",
        tmp_path / "all",
    )
    records = sorted(read_records(tmp_path / "all"), key=lambda record: record.documented_at)
    test_case_ids = set(list(dict.fromkeys(record.case_id for record in records))[TRAINING_CASE_COUNT:])
    test_records = [record for record in records if record.case_id in test_case_ids]
    write_records(tmp_path / "training", (record for record in records if record.case_id not in test_case_ids))
    write_records(tmp_path / "test", test_records)
    orcast("train", tmp_path / "training", "--preset", "quick", "--out", tmp_path / "model")
    midpoint = test_records[len(test_records) // 2].documented_at
    write_records(tmp_path / "first", (record for record in test_records if record.documented_at <= midpoint))
    write_records(tmp_path / "second", (record for record in test_records if record.documented_at > midpoint))

    with closing(Deployment(tmp_path, tmp_path / "model")) as deployment:
        deployment.settings_path.write_text(
            f'[sites.main]\ntimezone = "Asia/Seoul"\nshift_ends = {EVERY_THREE_HOURS}\n'
        )
        assert deployment.run_command("publish", tmp_path / "first").returncode == 0
        worker = deployment.start_worker()
        orcast(
            *(
                "replay",
                tmp_path / "test",
                "--model",
                deployment.model_directory,
                "--config",
                deployment.settings_path,
            ),
            *("--every", 1, "--out", tmp_path / "forecasts", "--alerts", tmp_path / "alerts"),
        )
        worker.wait_until_ready()
        assert deployment.run_command("publish", tmp_path / "second").returncode == 0
        deployment.wait_for_clock(test_records[-1].documented_at.timestamp())
        forecasts, alerts = (
            deployment.run_command("subscribe", topic, "--from-start", "--until-idle", 0).stdout
            for topic in ("forecasts", "alerts")
        )
        assert (
            worker.read_metric("orcast_live_error_minutes_count") > worker.read_metric("orcast_live_covered_total") > 0
        )
        assert worker.terminate() == 0
        assert deployment.count_uncommitted_offsets() == 0

    expected = parse_outputs((tmp_path / "forecasts").read_text(), (tmp_path / "alerts").read_text())
    assert {case_id for case_id, _ in expected.forecasts} == test_case_ids
    assert {state for _, kind, state, *_ in expected.alerts if kind == "shift_overrun"} == {"raised", "cleared"}
    assert parse_outputs(forecasts, alerts).compare_with(expected) == ([], [])
    assert sorted(alerts.splitlines()) == sorted((tmp_path / "alerts").read_text().splitlines())
    last_states = {line["case_id"]: line["state"] for line in map(json.loads, forecasts.splitlines())}
    assert last_states == dict.fromkeys(test_case_ids, "finished")
