"""A default model, with all its members, reproduces the outputs of the release that saved it."""

import json
import zipfile
from pathlib import Path

import pytest

ARCHIVES = sorted(Path(__file__).with_name("default_models").glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def release_directory(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_matches_release(actual, expected):
    """A later release may add fields, and its numbers may differ in the last place."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_matches_release(actual[name], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_matches_release(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=0.01)
    else:
        assert actual == expected


def test_default_model_forecasts_match_release(orcast, release_directory):
    inputs = (
        release_directory / "records.jsonl",
        "--model",
        release_directory / "model",
        "--config",
        release_directory / "settings.toml",
    )
    orcast(
        "replay",
        *inputs,
        "--every",
        20,
        "--out",
        release_directory / "again.jsonl",
        "--rooms",
        release_directory / "rooms-again.jsonl",
    )
    assert read_json_lines(release_directory / "forecasts.jsonl")
    assert_matches_release(
        read_json_lines(release_directory / "again.jsonl"), read_json_lines(release_directory / "forecasts.jsonl")
    )
    assert_matches_release(
        read_json_lines(release_directory / "rooms-again.jsonl"), read_json_lines(release_directory / "rooms.jsonl")
    )


def test_default_model_estimates_match_release(orcast, release_directory):
    orcast(
        "predict",
        release_directory / "records.jsonl",
        "--model",
        release_directory / "model",
        "--out",
        release_directory / "again.jsonl",
    )
    assert read_json_lines(release_directory / "estimates.jsonl")
    assert_matches_release(
        read_json_lines(release_directory / "again.jsonl"), read_json_lines(release_directory / "estimates.jsonl")
    )
