"""Avro schemas, derived from the pydantic models."""

import json
from datetime import datetime
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AwareDatetime, BaseModel
from pydantic.fields import FieldInfo

from orcast.common.files import open_atomic_text
from orcast.schemas.wire.message_types import MESSAGE_TYPES, get_wire_name

# Holds one subdirectory of schemas for each earlier release, named by version.
_SCHEMA_DIRECTORY = Path(__file__).parents[1] / "avsc"
_RELEASES = ("0.1.0", "0.2.0")

_TIMESTAMP_TYPE = {"type": "long", "logicalType": "timestamp-micros"}
_PRIMITIVE_TYPES: dict[Any, Any] = {
    NoneType: "null",
    bool: "boolean",
    int: "long",
    float: "double",
    str: "string",
    datetime: _TIMESTAMP_TYPE,
    AwareDatetime: _TIMESTAMP_TYPE,
}


def build_avro_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Return the current Avro schema of `model`."""
    return {"namespace": "orcast", **_build_record_schema(model, set())}


def load_released_schemas(model: type[BaseModel]) -> list[dict[str, Any]]:
    """Return the schemas of `model` in earlier releases, oldest first."""
    paths = [_SCHEMA_DIRECTORY / release / _get_file_name(model) for release in _RELEASES]
    return [json.loads(path.read_bytes()) for path in paths if path.exists()]


def export_schemas(directory: Path) -> list[Path]:
    """Write NAME.avsc for each message type to `directory`, and each earlier release's schemas to a subdirectory.

    Returns:
        The paths written.
    """
    texts = {
        directory / _get_file_name(model): json.dumps(build_avro_schema(model), indent=2) + "\n"
        for model in MESSAGE_TYPES
    }
    for release in _RELEASES:
        for schema_path in sorted((_SCHEMA_DIRECTORY / release).iterdir()):
            texts[directory / release / schema_path.name] = schema_path.read_text(encoding="utf-8")
    for path, text in texts.items():
        with open_atomic_text(path) as file:
            file.write(text)
    return list(texts)


def _get_file_name(model: type[BaseModel]) -> str:
    return f"{get_wire_name(model)}.avsc"


def _build_record_schema(model: type[BaseModel], defined_models: set[type]) -> dict[str, Any]:
    defined_models.add(model)
    fields = [_build_field_schema(name, field, defined_models) for name, field in model.model_fields.items()]
    summary = (model.__doc__ or "").partition("\n")[0]
    return {"type": "record", "name": get_wire_name(model), "doc": summary, "fields": fields}


def _build_field_schema(name: str, field: FieldInfo, defined_models: set[type]) -> dict[str, Any]:
    field_schema = {"name": name, "type": _build_type_schema(field.annotation, defined_models)}
    if field.description:
        field_schema["doc"] = field.description
    if not field.is_required():
        field_schema["default"] = field.get_default(call_default_factory=True)
    return field_schema


def _build_type_schema(annotation: Any, defined_models: set[type]) -> Any:
    """Convert `annotation`. Avro defines a record once, so those in `defined_models` are referenced by name."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _build_type_schema(arguments[0], defined_models)
    if origin is Literal:
        # Not an enum: a new value would break every reader that has the old schema.
        return _PRIMITIVE_TYPES[type(arguments[0])]
    if origin in (Union, UnionType):
        # A union's default must be of its first type.
        null_first = sorted(arguments, key=lambda branch: branch is not NoneType)
        return [_build_type_schema(branch, defined_models) for branch in null_first]
    if origin is list:
        return {"type": "array", "items": _build_type_schema(arguments[0], defined_models)}
    if origin is dict:
        return {"type": "map", "values": _build_type_schema(arguments[1], defined_models)}
    if annotation in _PRIMITIVE_TYPES:
        return _PRIMITIVE_TYPES[annotation]
    if annotation in defined_models:
        return get_wire_name(annotation)
    return _build_record_schema(annotation, defined_models)
