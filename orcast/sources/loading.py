"""Loads the settings and the model that an entry point's `config` and `model` arguments name."""

from __future__ import annotations

from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from orcast.common.arguments import AnyPath, to_optional_path

if TYPE_CHECKING:
    from orcast.config.sites import Site
    from orcast.connectors.notes.settings import NoteSettings
    from orcast.models.data_profile import InputRequirements
    from orcast.models.model import Model


def load_required_sites(config: AnyPath | None) -> dict[str, Site]:
    """Load the sites from the settings file `config`, which must define at least one. Return {} if it is None."""
    from orcast.config.settings_file import load_sites

    return {} if config is None else load_sites(Path(config))


def load_optional_sites(config: AnyPath | None) -> dict[str, Site]:
    """Load the sites from the settings file `config`, which may have no `[sites]` section or be None."""
    from orcast.config.settings_file import load_section
    from orcast.config.sites import Site

    return {} if config is None else load_section(Path(config), "sites", dict[str, Site])


def load_optional_note_settings(config: AnyPath | None) -> NoteSettings | None:
    """Load the `[notes]` section of `config`, or return None if there is none."""
    from orcast.connectors.notes.settings import load_note_settings

    return load_note_settings(to_optional_path(config))


def verify_model(model: Model | AnyPath | None) -> None:
    """Verify the checksums of `model` if it is a directory, so that corruption is found before records are read."""
    from orcast.models.storage.manifest import verify_model

    if isinstance(model, str | PathLike):
        verify_model(Path(model))


def load_model_expectations(model: Model | AnyPath) -> InputRequirements:
    """Return the input fields and import configuration of `model`, for a `RecordSource`. A directory is verified."""
    from orcast.models.data_profile import InputRequirements

    if not isinstance(model, str | PathLike):
        return InputRequirements(model.preop.pipeline, model.data_profile)
    verify_model(model)
    return InputRequirements.load(Path(model))


def resolve_model(model: Model | AnyPath) -> Model:
    """Return `model`, loading it first if it is a directory."""
    from orcast.models.model import Model

    return model if isinstance(model, Model) else Model.load(Path(model))


def import_torch() -> None:
    """Import PyTorch. This takes seconds, so callers defer it or overlap it with other processes' reading."""
    import_module("orcast.models.model")
