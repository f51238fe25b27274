"""The `[notes]` section of the settings file."""

import os
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, StringConstraints, model_validator

from orcast.common.errors import OrcastError
from orcast.common.hosts import is_loopback
from orcast.config.settings_file import load_section, read_toml
from orcast.schemas.records import Name

PLAN_FIELD = "plan"

FieldName = Annotated[str, StringConstraints(pattern=r"^\w{1,60}$")]


def _get_default_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orcast" / "notes"


class NoteSettings(BaseModel):
    """The language model that processes notes, and the fields to extract.

    Attributes:
        endpoint: The base URL of an OpenAI-compatible server.
        model: The language model's name on that server.
        fields: Up to 50 field names, each with its meaning.
        plans: Up to 500 standard procedure names. The model selects up to four from the procedure and the note.
        allow_hosts: Hosts other than loopback to which notes may be sent. Use `https` for them.
        timeout_seconds: The timeout for one note, from connecting to the last byte of the reply.
        cache: The directory of cached replies, which quote notes. Only its owner can read it, and it is safe to delete.
    """

    # Every command imports this class, and few need its validator, which is slow to build.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    endpoint: HttpUrl
    model: Name
    fields: dict[FieldName, Name] = Field(
        default_factory=dict, max_length=50, description="The description of each field"
    )
    plans: list[Name] = Field(default_factory=list, max_length=500, description="The standard names of procedures")
    allow_hosts: list[Name] = Field(default_factory=list)
    timeout_seconds: float = Field(default=60, gt=0, le=3600)
    cache: Path = Field(default_factory=_get_default_cache_directory)

    @property
    def host(self) -> str:
        return (self.endpoint.host or "").strip("[]")

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if not is_loopback(self.host) and self.host not in map(str.lower, self.allow_hosts):
            raise ValueError(
                f"endpoint host {self.host!r} is not loopback, so notes would leave this machine; "
                "to permit that, add it to allow_hosts"
            )
        if not self.fields and not self.plans:
            raise ValueError("fields and plans are both empty; set at least one")
        if PLAN_FIELD in self.fields:
            raise ValueError(
                f"{PLAN_FIELD!r} is reserved and can't be a key of fields; list the standard procedures in plans"
            )
        return self


def load_note_settings(config_path: Path | None) -> NoteSettings | None:
    """Load the `[notes]` section of `config_path`, or return None if there is no file or no such section."""
    if config_path is None or "notes" not in read_toml(config_path):
        return None
    return load_section(config_path, "notes", NoteSettings)


def require_note_settings(config_path: Path) -> NoteSettings:
    """Load the `[notes]` section of `config_path`. Raise `OrcastError` if it is missing."""
    if (settings := load_note_settings(config_path)) is None:
        raise OrcastError(f"{config_path} has no [notes] section")
    return settings
