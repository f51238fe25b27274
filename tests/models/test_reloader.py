"""`ModelReloader`, with a loader whose model is the text of a file."""

import pytest

from orcast.common.errors import OrcastError
from orcast.models.storage.manifest import MANIFEST_FILE_NAME
from orcast.models.storage.reloader import ModelReloader


def deploy_model(directory, version, *, is_complete=True):
    (directory / MANIFEST_FILE_NAME).write_text(version)
    (directory / "weights").write_text(version if is_complete else "")


def load_weights(directory):
    if weights := (directory / "weights").read_text():
        return weights
    raise OrcastError("the weights are empty")


@pytest.fixture
def directory(tmp_path):
    deploy_model(tmp_path, "v1")
    return tmp_path


def test_unchanged_manifest_is_not_reloaded(directory):
    assert not ModelReloader(directory, load_weights).reload_if_changed()


def test_changed_manifest_is_reloaded(directory):
    reloader = ModelReloader(directory, load_weights)

    deploy_model(directory, "v2")

    assert reloader.get_latest_model() == "v2"


def test_missing_manifest_keeps_model_without_error(directory):
    reloader = ModelReloader(directory, load_weights)

    (directory / MANIFEST_FILE_NAME).unlink()

    assert reloader.get_latest_model() == "v1"
    assert not reloader.has_load_error


def test_failed_load_is_reported_once(directory):
    errors = []
    reloader = ModelReloader(directory, load_weights, on_error=errors.append)
    deploy_model(directory, "v2", is_complete=False)

    models = [reloader.get_latest_model() for _ in range(2)]

    assert models == ["v1", "v1"]
    assert len(errors) == 1
    assert reloader.has_load_error


@pytest.mark.parametrize(("retry_delay_seconds", "expected"), [(0, "v2"), (3600, "v1")])
def test_failed_load_is_retried_after_delay(directory, retry_delay_seconds, expected):
    reloader = ModelReloader(directory, load_weights, retry_delay_seconds=retry_delay_seconds)
    deploy_model(directory, "v2", is_complete=False)
    reloader.reload_if_changed()

    deploy_model(directory, "v2")

    assert reloader.get_latest_model() == expected


def test_manifest_change_during_initial_load_raises_error(directory):
    with pytest.raises(OrcastError, match="changed while it was being read"):
        ModelReloader(directory, lambda path: deploy_model(path, "v2"))
