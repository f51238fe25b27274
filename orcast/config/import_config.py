"""The options of a table import. They are saved with records and models, and applied to later tables."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.files import is_stream, open_atomic_text
from orcast.common.limits import MAX_RECORD_BYTES
from orcast.common.numbers import DecimalSeparator

DateOrder = Literal["day-first", "month-first", "year-first"]


class ImportConfig(BaseModel):
    """The column mapping and parsing options of an import. It holds headings and entry names, and no cell values.

    Attributes:
        columns: The role of each heading, keyed by `normalize_heading`.
        names: Replacement names for events, medications and signals.
        keep_staff_names: Whether staff names are kept as written.
        attributes: The roles that a model reads, keyed by normalized name.
        timezone: The IANA time zone of times that have no offset.
        site: The site of rows that name none.
        dates: The order of day, month and year.
        decimal: The decimal separator.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    columns: dict[str, str] = Field(default_factory=dict)
    names: dict[str, str] = Field(default_factory=dict)
    keep_staff_names: bool = False
    attributes: dict[str, str] = Field(default_factory=dict)
    timezone: str | None = None
    site: str | None = None
    dates: DateOrder | None = None
    decimal: DecimalSeparator | None = None

    def merge_overrides(self, overrides: "ImportConfig") -> "ImportConfig":
        """Return a copy with the non-default values of `overrides`. `columns` and `names` are merged by key."""
        changes = overrides.model_dump(exclude_defaults=True)
        changes["columns"] = self.columns | overrides.columns
        changes["names"] = self.names | overrides.names
        return self.model_copy(update=changes)


class _ImportConfigFile(BaseModel):
    version: Literal[1] = 1
    first_record: str  # a digest, to detect that the records file has been replaced
    recipe: ImportConfig


def normalize_heading(heading: str) -> str:
    """Return the canonical form of `heading`, which is also usable as a name: `pt_position` for `Pt. Position`."""
    return "_".join(re.findall(r"[^\W_]+|[#%]", heading.casefold()))


def save_import_config(records_path: Path, import_config: ImportConfig) -> None:
    """Write `import_config` next to `records_path`, the file that it produced. Streams are skipped."""
    if not is_stream(records_path):
        with open_atomic_text(_get_config_path(records_path), private=True) as file:
            file.write(
                _ImportConfigFile(first_record=_hash_first_record(records_path), recipe=import_config).model_dump_json(
                    indent=2
                )
            )


def load_import_config(records_path: Path) -> ImportConfig:
    """Return the config saved next to `records_path`, or the default if there is none or it describes other records."""
    path = _get_config_path(records_path)
    if is_stream(records_path) or not path.is_file():
        return ImportConfig()
    try:
        config_file = _ImportConfigFile.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise OrcastError(f"{path} is corrupt or from a newer release: {format_validation_error(error)}") from None
    return config_file.recipe if config_file.first_record == _hash_first_record(records_path) else ImportConfig()


def _get_config_path(records_path: Path) -> Path:
    return records_path.with_name(f"{records_path.stem}.recipe.json")


def _hash_first_record(records_path: Path) -> str:
    with records_path.open("rb") as file:
        return sha256(file.readline(MAX_RECORD_BYTES).strip()).hexdigest()
