"""Loading of the TOML file named by `--config`. Each component validates its own section."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.config.sites import Site

SECTIONS = ("sites", "board", "hl7", "notes", "evaluation", "notify")

Section = TypeVar("Section")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the file at `path`, or raise `OrcastError` if it is not valid UTF-8 TOML."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise OrcastError(f"{path} is not valid UTF-8 TOML: {error}") from None


def load_section(path: Path, name: str, section_type: type[Section]) -> Section:
    """Load one top-level table of a settings file. An absent table is treated as empty.

    Args:
        path: The settings file.
        name: The table's name, one of `SECTIONS`.
        section_type: The type to validate the table against.

    Raises:
        OrcastError: If the file has an unsupported version or an unknown section, or the table is invalid.
    """
    settings = read_toml(path)
    if settings.pop("version", 1) != 1:
        raise OrcastError(f"{path}: unsupported `version`; expected 1")
    if unknown_sections := sorted(set(settings) - set(SECTIONS)):
        raise OrcastError(f"{path}: unknown section {unknown_sections[0]!r}; the sections are {', '.join(SECTIONS)}")
    try:
        return TypeAdapter(section_type).validate_python(settings.get(name, {}))
    except ValidationError as error:
        raise OrcastError(f"{path}, in [{name}]: {format_validation_error(error)}") from None


def load_board_sites(path: Path | None) -> dict[str, Site]:
    """Return the sites in `path`. The result is empty if `path` is None or the file has only `[board]`."""
    if path is None or read_toml(path).keys() - {"version"} == {"board"}:
        return {}
    return load_sites(path)


def load_sites(path: Path) -> dict[str, Site]:
    """Return the `[sites.NAME]` tables of `path` by name, or raise `OrcastError` if there is none."""
    sites = load_section(path, "sites", dict[str, Site])
    if not sites:
        raise OrcastError(f"{path} defines no site; add [sites.main] with its timezone and shift_ends")
    return sites
