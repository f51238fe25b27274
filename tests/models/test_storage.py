import json
import shutil

import pytest

from orcast.common.errors import OrcastError
from orcast.models.model import Model


@pytest.fixture
def model_directory(small_model, tmp_path):
    return shutil.copytree(small_model, tmp_path / "model")


def test_saved_model_contains_only_json_and_safetensors_files(small_model):
    assert {path.suffix for path in small_model.rglob("*") if path.is_file()} == {".json", ".safetensors"}


def test_load_rejects_truncated_weights(model_directory):
    weights_path = model_directory / "live.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-9])

    with pytest.raises(OrcastError, match=r"live\.safetensors is missing or corrupt"):
        Model.load(model_directory)


def test_load_rejects_newer_format_version(model_directory):
    (model_directory / "model.json").write_text(json.dumps({"format_version": 4}))

    with pytest.raises(OrcastError, match="format_version=4"):
        Model.load(model_directory)


def test_load_rejects_directory_without_manifest(tmp_path):
    with pytest.raises(OrcastError, match="not a model"):
        Model.load(tmp_path)
