"""JSON encoding of messages. Records have the same form as in a records file, and other messages gain a `kind` key."""

from pydantic import ValidationError
from pydantic.alias_generators import to_snake
from pydantic_core import from_json

from orcast.common.errors import OrcastError, format_validation_error
from orcast.schemas.records import Record, parse_record, serialize_record
from orcast.schemas.wire.message_types import MESSAGE_TYPES, AnyMessage, get_wire_name, validate_message, validate_size

# The `kind` values of message types that have no such field, such as "clock_mark" for `Watermark`.
_KIND_BY_MODEL = {model: to_snake(get_wire_name(model)) for model in MESSAGE_TYPES if "kind" not in model.model_fields}
_MODEL_BY_KIND = {kind: model for model, kind in _KIND_BY_MODEL.items()}


def encode_message(message: AnyMessage) -> bytes:
    """Serialize `message` as one JSON object, or raise `OrcastError` if that exceeds `MAX_RECORD_BYTES`."""
    if isinstance(message, Record):
        text = serialize_record(message)
    else:
        kind = _KIND_BY_MODEL[type(message)]
        other_fields = message.model_dump_json().removeprefix("{")
        text = '{"kind":"' + kind + '",' + other_fields
    data = text.encode()
    validate_size(data)
    return data


def decode_message(data: bytes) -> AnyMessage:
    """Deserialize one message from the JSON in `data`, or raise an `OrcastError` that names the invalid field."""
    try:
        fields = from_json(data)
    except ValueError:
        fields = None  # `parse_record` reports the error
    if isinstance(fields, dict) and (model := _MODEL_BY_KIND.get(str(fields.get("kind")))):
        return validate_message(model, fields)
    try:
        return parse_record(data)
    except ValidationError as error:
        raise OrcastError(format_validation_error(error)) from None
