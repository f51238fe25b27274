"""The column mappings that the board stores: one for each site's lists of bookings, and one for its past exports."""

from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.files import get_state_directory, open_atomic_text
from orcast.config.import_config import DateOrder
from orcast.connectors.table.options import ColumnMapping, Purpose
from orcast.connectors.table.raw_table import normalize_cell

MAX_MAPPING_ENTRIES = 1_000

_Key = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class MappingChanges(BaseModel):
    """Changes to a site's mapping. A null value removes its entry, so that it is inferred again."""

    model_config = ConfigDict(extra="forbid")

    columns: dict[_Key, str | None] = Field(default_factory=dict, description='The role of each heading; "" skips it')
    statuses: dict[_Key, Literal["cancelled", "active"] | None] = Field(default_factory=dict)
    dates: DateOrder | None = Field(default=None, description="How to read 02/03/2027. If omitted, it is unchanged")
    reset: bool = Field(default=False, description="Remove every earlier entry first")


def get_mapping_path(site_name: str, purpose: Purpose) -> Path:
    return get_state_directory() / "mappings" / f"{quote(site_name, safe='')}.{purpose}.toml"


def load_site_mapping(site_name: str, purpose: Purpose) -> ColumnMapping:
    """Return the stored mapping, or an empty one. Raise `OrcastError` if its file is invalid."""
    path = get_mapping_path(site_name, purpose)
    return ColumnMapping.load(path) if path.exists() else ColumnMapping()


def update_site_mapping(site_name: str, purpose: Purpose, changes: MappingChanges) -> None:
    """Apply `changes` to the stored mapping, atomically.

    Raises:
        OrcastError: A role is invalid, the mapping would exceed `MAX_MAPPING_ENTRIES`, or it cannot be written.
    """
    fields = (ColumnMapping() if changes.reset else load_site_mapping(site_name, purpose)).model_dump()
    for name in ("columns", "statuses"):
        entries = fields[name] | {
            normalize_cell(key).casefold(): value for key, value in getattr(changes, name).items()
        }
        fields[name] = {key: value for key, value in entries.items() if value is not None}
        if len(fields[name]) > MAX_MAPPING_ENTRIES:
            raise OrcastError(f"a mapping may have at most {MAX_MAPPING_ENTRIES:,} {name}")
    if "dates" in changes.model_fields_set:
        fields["dates"] = changes.dates
    try:
        mapping = ColumnMapping.model_validate(fields | {"allow_missing_columns": True})
        with open_atomic_text(get_mapping_path(site_name, purpose), private=True) as file:
            file.write(mapping.format_toml())
    except ValidationError as error:
        raise OrcastError(format_validation_error(error)) from None
    except OSError as error:
        raise OrcastError(f"the board cannot write to its state directory: {error.strerror}") from None
