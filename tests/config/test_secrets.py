"""References to secrets in the settings."""

import pytest
from pydantic import ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.config.secrets import Secret


def test_secret_is_read_from_environment_variable(monkeypatch):
    monkeypatch.setenv("A_SECRET", "open sesame")

    assert Secret(env="A_SECRET").read_value() == "open sesame"


def test_secret_is_read_from_file_without_bom_or_newline(tmp_path):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfopen sesame\r\n")

    assert Secret(file=tmp_path / "secret").read_value() == "open sesame"


def test_unset_variable_raises_error():
    with pytest.raises(OrcastError, match="NO_SUCH_SECRET is not set"):
        Secret(env="NO_SUCH_SECRET").read_value()


def test_missing_file_raises_error(tmp_path):
    with pytest.raises(OrcastError, match="No such file"):
        Secret(file=tmp_path / "absent").read_value()


def test_inline_secret_is_rejected_without_echo():
    with pytest.raises(ValidationError) as error_info:
        Secret.model_validate("open sesame")

    assert "sesame" not in format_validation_error(error_info.value)
