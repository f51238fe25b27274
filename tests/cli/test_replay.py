import json
from datetime import datetime

import pytest

from orcast.schemas.record_files import write_records
from tests.builders import make_booking, make_event

SETTINGS = '[sites.main]\ntimezone = "America/Chicago"\nshift_ends = ["13:00"]\n'


@pytest.fixture
def replay(orcast, small_model, tmp_path):
    records = [
        make_booking(scheduled_minutes=300),
        make_event("anaesthesia_start", 1),
        make_event("anaesthesia_stop", 92.5),
    ]
    write_records(tmp_path / "records.jsonl", records)
    (tmp_path / "sites.toml").write_text(SETTINGS)

    def run_replay(*options, out=tmp_path / "out.jsonl", fails=False):
        return orcast("replay", tmp_path / "records.jsonl", "--model", small_model, "--out", out, *options, fails=fails)

    return run_replay


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_forecast_times_are_aligned_to_utc_clock(replay, tmp_path):
    replay("--every", 30)

    times = [forecast["as_of"] for forecast in read_json_lines(tmp_path / "out.jsonl")]
    assert times == ["2027-03-02T18:30:00Z", "2027-03-02T19:00:00Z", "2027-03-02T19:30:00Z"]


def test_forecasts_have_no_overruns_without_config(replay, tmp_path):
    replay("--every", 30)

    forecasts = read_json_lines(tmp_path / "out.jsonl")
    assert {(len(forecast["overruns"]), len(forecast["remaining_quantiles"])) for forecast in forecasts} == {(0, 19)}


def test_output_is_readable_only_by_owner(replay, tmp_path):
    replay("--every", 30)

    assert (tmp_path / "out.jsonl").stat().st_mode & 0o077 == 0


def test_until_stops_replay(replay, tmp_path):
    replay("--every", 1, "--until", "2027-03-02T12:10:00-06:00")
    assert [forecast["elapsed_minutes"] for forecast in read_json_lines(tmp_path / "out.jsonl")] == list(range(10))


def test_overrun_alert_spans_shift_end(replay, tmp_path):
    replay("--config", tmp_path / "sites.toml", "--every", 1, "--alerts", tmp_path / "alerts.jsonl")
    raised, cleared = (
        alert for alert in read_json_lines(tmp_path / "alerts.jsonl") if alert["type"] == "shift_overrun"
    )
    assert (raised["state"], cleared["state"], raised["id"]) == ("raised", "cleared", cleared["id"])
    assert datetime.fromisoformat(raised["as_of"]) < datetime.fromisoformat(raised["shift_end"])
    assert (raised["shift_end"], cleared["as_of"]) == ("2027-03-02T19:00:00Z", "2027-03-02T19:32:30Z")


def test_alerts_require_config(replay, tmp_path):
    assert "give --config" in replay("--alerts", tmp_path / "alerts.jsonl", fails=True).output


def test_until_requires_offset(replay):
    assert "with an offset" in replay("--until", "2027-03-02T12:10:00", fails=True).output


def test_output_must_not_be_an_input(replay, tmp_path):
    assert "named twice" in replay(out=tmp_path / "records.jsonl", fails=True).output


def test_invalid_timezone_is_reported_before_any_file_is_written(replay, tmp_path):
    (tmp_path / "sites.toml").write_text(SETTINGS.replace("Chicago", "Gotham"))

    result = replay("--config", tmp_path / "sites.toml", fails=True)

    assert "timezone" in result.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["records.jsonl", "sites.toml"]


def test_recovery_output_has_four_hours_at_each_tick(replay, tmp_path):
    (tmp_path / "sites.toml").write_text(SETTINGS)

    replay("--config", tmp_path / "sites.toml", "--recovery", tmp_path / "recovery.jsonl")

    forecasts = [json.loads(line) for line in (tmp_path / "recovery.jsonl").read_text().splitlines()]
    assert {(forecast["site"], len(forecast["intervals"])) for forecast in forecasts} == {("main", 8)}
    assert max(sum(interval["expected_arrivals"] for interval in forecast["intervals"]) for forecast in forecasts) > 0.9
