"""Fixtures for every test, and the rule that CI leaves nothing out."""

import os
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from orcast.cli.main import main

# A zone far from UTC shows up any time that is read as local.
os.environ["TZ"] = "Pacific/Auckland"
os.environ.setdefault("OMP_NUM_THREADS", "1")
time.tzset()

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

REFERENCE_DATA = Path(os.environ.get("ORCAST_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
SKIP_REASONS = {
    "services": not os.environ.get("ORCAST_KAFKA") and "Kafka and Redis are not running: see `make services`",
    "browser": not (shutil.which("chromium") and shutil.which("npm")) and "install Chromium, as `chromium`, and npm",
    "llama": not (shutil.which("llama-server") or shutil.which("micromamba")) and "install llama.cpp or micromamba",
    "reference": not REFERENCE_DATA.is_dir() and "set ORCAST_TEST_DATA to the reference data (docs/development.md)",
}


def pytest_runtest_setup(item):
    for marker, reason in SKIP_REASONS.items():
        if reason and item.get_closest_marker(marker):
            (pytest.fail if os.environ.get("ORCAST_TEST_ALL") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def isolated_state_directory(tmp_path_factory):
    """The secret for pseudonyms is made here, and not among the developer's own files."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def reference_data():
    return REFERENCE_DATA


@pytest.fixture(scope="session")
def orcast():
    """Run a command in this process. It must succeed, unless `fails=True`; then it must fail with a message."""

    def run_command(*arguments, fails=False):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def small_model(orcast, tmp_path_factory):
    """The folder of a small model trained on the synthetic hospital."""
    directory = tmp_path_factory.mktemp("small_model")
    orcast("simulate", "--cases", 400, "--seed", 1, "--out", directory / "records.jsonl")
    orcast("train", directory / "records.jsonl", "--preset", "quick", "--out", directory / "model")
    return directory / "model"


@pytest.fixture(scope="session")
def model(small_model):
    """The small model, loaded."""
    from orcast.models.model import Model

    return Model.load(small_model)
