"""The manifest of a model directory, used to reject a corrupt or newer model before any of it is loaded."""

import shutil
from contextlib import AbstractContextManager
from hashlib import file_digest
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, ValidationError

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.files import create_atomic_directory
from orcast.schemas.records import SpanName

FORMAT_VERSION = 3
MANIFEST_FILE_NAME = "model.json"


class _VersionHeader(BaseModel):
    format_version: int


class TrainingDates(BaseModel):
    """When a model was trained, and when its latest training case ended. Both are None in format 1."""

    trained_at: AwareDatetime | None = None
    latest_case_at: AwareDatetime | None = None


class Manifest(_VersionHeader):
    """The schema of model.json. `sha256` maps the relative path of every other file to its checksum."""

    id: str
    span: SpanName
    dates: TrainingDates = TrainingDates()
    sha256: dict[str, str]


def write_manifest(directory: Path, model_id: str, span: SpanName, dates: TrainingDates) -> None:
    checksums = {
        path.relative_to(directory).as_posix(): _compute_sha256(path)
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    }
    manifest = Manifest(format_version=FORMAT_VERSION, id=model_id, span=span, dates=dates, sha256=checksums)
    (directory / MANIFEST_FILE_NAME).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")


def verify_model(directory: Path) -> Manifest:
    """Verify the format version and checksums of the model in `directory`, and return its manifest.

    Raises:
        OrcastError: The manifest or a listed file is missing or corrupt, or the format is newer.
    """
    if not (directory / MANIFEST_FILE_NAME).is_file():
        raise OrcastError(f"{directory} is not a model: it has no {MANIFEST_FILE_NAME}")
    text = (directory / MANIFEST_FILE_NAME).read_bytes()
    try:
        version = _VersionHeader.model_validate_json(text).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise OrcastError(
                f"{directory} has format_version={version}; expected 1 to {FORMAT_VERSION}. Upgrade orcast"
            )
        manifest = Manifest.model_validate_json(text)
    except ValidationError as error:
        raise OrcastError(f"{directory / MANIFEST_FILE_NAME} is corrupt: {format_validation_error(error)}") from None
    for name, digest in manifest.sha256.items():
        if not (directory / name).is_file() or _compute_sha256(directory / name) != digest:
            raise OrcastError(
                f"{directory / name} is missing or corrupt: it does not match its checksum in {MANIFEST_FILE_NAME}"
            )
    return manifest


def stage_model_directory(directory: Path) -> AbstractContextManager[Path]:
    """Yield a staging directory that replaces the model in `directory` on exit, leaving none of its files."""
    return create_atomic_directory(directory, MANIFEST_FILE_NAME, obsolete_names=_list_model_entries(directory))


def copy_model(source_directory: Path, target_directory: Path) -> None:
    with stage_model_directory(target_directory) as staging_directory:
        for name in (MANIFEST_FILE_NAME, *verify_model(source_directory).sha256):
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source_directory / name, staging_directory / name)


def _list_model_entries(directory: Path) -> set[str]:
    """Return the top-level names that the manifest in `directory` lists; none if it is missing or corrupt."""
    try:
        manifest = Manifest.model_validate_json((directory / MANIFEST_FILE_NAME).read_bytes())
    except (OSError, ValidationError):
        return set()
    return {name.partition("/")[0] for name in manifest.sha256}


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
