"""References to secrets. The settings file holds the location of a secret, never its value."""

import os
from pathlib import Path
from typing import Self

from pydantic import model_validator

from orcast.common.errors import OrcastError
from orcast.config.sites import Settings


class Secret(Settings):
    """A reference to a secret, written `{ env = "NAME" }` or `{ file = "/run/secrets/name" }`."""

    env: str | None = None
    file: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_inline_value(cls, value: object) -> object:
        if isinstance(value, str):
            raise ValueError('keep the secret out of the settings: write { env = "NAME" } or { file = "PATH" }')
        return value

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if (self.env is None) == (self.file is None):
            raise ValueError("expected exactly one of `env` and `file`")
        return self

    def read_value(self) -> str:
        """Return the secret with surrounding whitespace removed.

        Raises:
            OrcastError: If the variable is unset, or the file is unreadable or empty.
        """
        try:
            secret = self.file.read_text(encoding="utf-8-sig") if self.file else os.environ.get(self.env or "", "")
        except (OSError, UnicodeDecodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise OrcastError(f"cannot read the secret in {self.file}: {reason}") from None
        if not secret.strip():
            raise OrcastError(f"{self.file} is empty" if self.file else f"environment variable {self.env} is not set")
        return secret.strip()
