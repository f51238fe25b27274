"""Avro single-object encoding: the bytes C3 01, the writer schema's fingerprint, then the body.

A reader knows only the fingerprints of its own release and earlier ones. Each message is therefore written with the
oldest released schema that can represent it, so that consumers built on that release keep working.

`WriterSchema` decodes messages that were written with any other schema.
"""

import json
from collections.abc import Callable
from functools import cache
from io import BytesIO
from typing import Any

from fastavro import parse_schema, schemaless_reader, schemaless_writer
from fastavro.schema import SchemaParseException, UnknownType, fingerprint, to_parsing_canonical_form

from orcast.common.errors import OrcastError
from orcast.schemas.wire.avro_schemas import build_avro_schema, load_released_schemas
from orcast.schemas.wire.message_types import MESSAGE_TYPES, AnyMessage, get_wire_name, validate_message, validate_size

MAGIC_BYTES = b"\xc3\x01"
HEADER_BYTES = 10
_PRIMITIVES = ("boolean", "long", "double", "string")

_NULL_BRANCH = ("null", None)

_MODEL_BY_WIRE_NAME = {get_wire_name(model): model for model in MESSAGE_TYPES}
_MODEL_BY_KIND = {model.model_fields["kind"].default: model for model in MESSAGE_TYPES if "kind" in model.model_fields}
_MAP_FIELDS = ("values", "attributes")

# Parsing arbitrary JSON as a schema can raise any of these.
_SCHEMA_PARSE_ERRORS = (
    SchemaParseException,
    UnknownType,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RecursionError,
)
_INVALID_SCHEMA_MESSAGE = "its schema is not a single self-contained Avro record"


def build_header(schema: Any) -> bytes:
    """Return the 10-byte prefix of every message that is written with `schema`."""
    return MAGIC_BYTES + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))


def _get_optional_branch(avro_type: Any) -> str | None:
    """Return the non-null type's name if `avro_type` is a union of null and one primitive, and None otherwise."""
    match avro_type:
        case ["null", str(name) | {"type": str(name), "logicalType": _}] if name in _PRIMITIVES:
            return name
    return None


def _build_branch_namer(record_schema: dict[str, Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Return a function that names the branch of a record's unions, so that fastavro need not try each in turn."""
    types = {field["name"]: field["type"] for field in record_schema["fields"]}
    branches = {name: branch for name, avro_type in types.items() if (branch := _get_optional_branch(avro_type))}
    item_namers = {}
    for name, avro_type in types.items():
        match avro_type:
            case {"items": {"fields": fields} as item} if any(_get_optional_branch(field["type"]) for field in fields):
                item_namers[name] = _build_branch_namer(item)
            case ["null", {"fields": _, "name": str(record_name)}]:
                branches[name] = f"orcast.{record_name}"

    def name_branches(fields: dict[str, Any]) -> dict[str, Any]:
        named_fields = fields.copy()
        for name, branch in branches.items():
            named_fields[name] = _NULL_BRANCH if fields[name] is None else (branch, fields[name])
        for name, name_item_branches in item_namers.items():
            named_fields[name] = list(map(name_item_branches, fields[name]))
        return named_fields

    return name_branches


class _SchemaVersion:
    """One release's schema for one message type. Later versions only add fields that have defaults."""

    def __init__(self, model: type[AnyMessage], schema: dict[str, Any]) -> None:
        self.model = model
        self.schema = parse_schema(schema)
        self.header = build_header(self.schema)
        field_names = {field["name"] for field in schema["fields"]}
        self._newer_field_defaults = {
            name: field.get_default(call_default_factory=True)
            for name, field in model.model_fields.items()
            if name not in field_names
        }
        self._name_branches = _build_branch_namer(schema)

    def encode_fields(self, fields: dict[str, Any]) -> bytes:
        buffer = BytesIO()
        buffer.write(self.header)
        schemaless_writer(buffer, self.schema, self._name_branches(fields))
        return buffer.getvalue()

    def can_represent(self, fields: dict[str, Any]) -> bool:
        return all(fields[name] == default for name, default in self._newer_field_defaults.items())


_VERSIONS_BY_MODEL = {
    model: [_SchemaVersion(model, schema) for schema in (*load_released_schemas(model), build_avro_schema(model))]
    for model in MESSAGE_TYPES
}
_VERSION_BY_HEADER = {version.header: version for versions in _VERSIONS_BY_MODEL.values() for version in versions}


def encode_message(message: AnyMessage, *, use_latest_schema: bool = False) -> bytes:
    """Serialize `message` in the single-object encoding.

    Args:
        message: The record or message.
        use_latest_schema: Whether to use the current schema instead of the oldest sufficient one. Use it for readers
            that resolve schemas through a registry.

    Raises:
        OrcastError: If the result exceeds `MAX_RECORD_BYTES`.
    """
    fields = message.model_dump()
    versions = _VERSIONS_BY_MODEL[type(message)]
    version = (
        versions[-1] if use_latest_schema else next(version for version in versions if version.can_represent(fields))
    )
    data = version.encode_fields(fields)
    validate_size(data)
    return data


def has_known_header(data: bytes) -> bool:
    """Return whether `decode_message` recognizes the schema fingerprint of `data`."""
    return data[:HEADER_BYTES] in _VERSION_BY_HEADER


def find_message_type(data: bytes) -> type[AnyMessage] | None:
    """Return the message class that the header of `data` identifies, or None. The body is not decoded."""
    version = _VERSION_BY_HEADER.get(data[:HEADER_BYTES])
    return version.model if version else None


def read_leading_fields(data: bytes, field_count: int) -> dict[str, Any]:
    """Return the first `field_count` fields of `data`, unvalidated. `has_known_header(data)` must be true."""
    fields: Any = schemaless_reader(
        BytesIO(data[HEADER_BYTES:]), _build_leading_schema(data[:HEADER_BYTES], field_count)
    )
    return dict(fields)


@cache
def _build_leading_schema(header: bytes, field_count: int) -> Any:
    schema: Any = _VERSION_BY_HEADER[header].schema
    return schema | {"fields": schema["fields"][:field_count]}


def decode_message(data: bytes) -> AnyMessage:
    """Deserialize one message in the single-object encoding.

    Raises:
        OrcastError: If `data` is too long, has an unknown schema or is invalid. The message quotes none of its content.
    """
    validate_size(data)
    if version := _VERSION_BY_HEADER.get(data[:HEADER_BYTES]):
        return validate_message(version.model, read_body(data[HEADER_BYTES:], version.schema))
    if data.startswith(MAGIC_BYTES):
        unknown_fingerprint = data[len(MAGIC_BYTES) : HEADER_BYTES].hex()
        raise OrcastError(f"unknown schema, with fingerprint {unknown_fingerprint}; see ORCAST_SCHEMAS")
    raise OrcastError("not Avro in the single-object encoding, which starts with the bytes C3 01")


def read_body(body: bytes, schema: Any) -> Any:
    """Decode the Avro `body` with `schema`, or raise `OrcastError` if it does not match or has trailing bytes."""
    # Every array and map item takes at least one byte, so a corrupt count or length ends at the end of the input.
    buffer = BytesIO(body)
    try:
        fields = schemaless_reader(buffer, schema)
    except (ArithmeticError, EOFError, IndexError, TypeError, ValueError) as error:
        raise OrcastError(f"the Avro body does not match its schema ({type(error).__name__})") from None
    if buffer.read(1):
        raise OrcastError("the Avro body is longer than its schema")
    return fields


class WriterSchema:
    """A writer's schema that is older or newer than orcast's, or is the producer's own.

    The record name, in any namespace, selects the message type. If the name is unknown, the `kind` field does. As in
    Avro schema resolution, unknown fields are dropped and missing fields take their defaults.

    Args:
        text: The schema, as JSON.

    Raises:
        OrcastError: If `text` is not a self-contained record schema, is recursive, or has a zero-length type.
    """

    def __init__(self, text: str | bytes) -> None:
        try:
            schema = json.loads(text)
            short_name = schema["name"].rpartition(".")[2]
            self._model = _MODEL_BY_WIRE_NAME.get(short_name)
            self._schema = parse_schema(schema)
            _validate_bounded(self._schema, enclosing_names=())
            self.header = build_header(schema)
        except _SCHEMA_PARSE_ERRORS:
            raise OrcastError(_INVALID_SCHEMA_MESSAGE) from None
        if schema["type"] != "record":
            raise OrcastError(_INVALID_SCHEMA_MESSAGE)

    def decode_body(self, body: bytes) -> AnyMessage:
        """Decode and validate `body`, which has no header, or raise `OrcastError`."""
        fields = read_body(body, self._schema)
        model = self._model or _MODEL_BY_KIND.get(str(fields.get("kind")))
        if model is None:
            raise OrcastError("its schema has neither the name of an orcast message type nor a known `kind` value")
        known_fields = {name: value for name, value in _drop_nulls(fields).items() if name in model.model_fields}
        for name in _MAP_FIELDS:
            if isinstance(known_fields.get(name), dict):
                known_fields[name] = _drop_nulls(known_fields[name])
        return validate_message(model, known_fields)


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _validate_bounded(schema: Any, enclosing_names: tuple[str, ...]) -> None:
    """Reject recursive and zero-length types, with which a few bytes of input could cause unbounded work.

    `enclosing_names` are the names of the types that contain `schema`.
    """
    if isinstance(schema, list):  # a union
        for branch in schema:
            _validate_bounded(branch, enclosing_names)
    elif isinstance(schema, dict):
        if _is_zero_length(schema):
            raise OrcastError("its schema has a zero-length type")
        for nested_type in _get_nested_types(schema):
            _validate_bounded(nested_type, (*enclosing_names, schema.get("name", "")))
    elif schema and schema in enclosing_names:
        raise OrcastError("its schema is recursive")


def _is_zero_length(schema: dict[str, Any]) -> bool:
    """Return whether `schema` is a fixed type of size 0, or a record or an array that holds only nulls."""
    if schema.get("size") == 0:
        return True
    if "fields" in schema:
        return all(_is_null(field["type"]) for field in schema["fields"])
    return "items" in schema and _is_null(schema["items"])


def _get_nested_types(schema: dict[str, Any]) -> list[Any]:
    """Return the types directly inside `schema`: record fields, array items, map values, or the wrapped type."""
    field_types = [field["type"] for field in schema.get("fields", [])]
    return field_types + [schema[key] for key in ("items", "values", "type") if key in schema]


def _is_null(schema: Any) -> bool:
    type_name = schema["type"] if isinstance(schema, dict) else schema
    return bool(type_name == "null")
