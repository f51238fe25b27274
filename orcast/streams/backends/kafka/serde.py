"""Message serialization. A deployment writes one encoding and reads all of them, by their first byte."""

import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_RECORD_BYTES
from orcast.schemas.control import Watermark
from orcast.schemas.wire import avro, plain_json
from orcast.schemas.wire.avro import WriterSchema
from orcast.schemas.wire.avro_schemas import build_avro_schema
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.backends.kafka.schema_registry import SchemaRegistryClient

Headers = Iterable[tuple[str, bytes | None]] | None

# Confluent's prefix is a magic byte followed by the schema's registry id or GUID.
_ID_MAGIC_BYTE = b"\0"
_GUID_MAGIC_BYTE = b"\1"
_ID_BYTES = 4
_PREFIX_BYTES = {_ID_MAGIC_BYTE: 1 + _ID_BYTES, _GUID_MAGIC_BYTE: 1 + 16}
# Newer clients can send that prefix in this message header instead.
_SCHEMA_HEADER = "__value_schema_id"

# Failed lookups are cached, so that a run of messages with one unknown schema does not block the partition.
_ERROR_CACHE_TTL_SECONDS = 5
_MAX_CACHED_ERRORS = 10_000

# The range in which any realistic timestamp in milliseconds falls when it is decoded as microseconds.
_MISSCALED_RANGE_START = datetime(1970, 1, 5, tzinfo=UTC)
_MISSCALED_RANGE_END = datetime(1970, 3, 1, tzinfo=UTC)
_TIME_FIELDS = ("documented_at", "occurred_at", "scheduled_start", "as_of")

_Decoder = Callable[[bytes], AnyMessage]


class _CachedError(NamedTuple):
    reason: str
    expires_at: float  # on the monotonic clock


def prepend_schema_id(data: bytes, headers: Headers) -> bytes:
    """Return `data` prefixed with the schema id from `headers`, if any, so that it decodes without them."""
    for name, value in headers or ():
        if name == _SCHEMA_HEADER and value:
            return value + data
    return data


class MessageSerde:
    """Encodes and decodes Avro's single-object encoding, Confluent's wire format and plain JSON.

    Args:
        as_json: Write plain JSON.
        registry: If given, Avro is written in Confluent's wire format, and that format can be read.
        schema_directory: A directory of the .avsc files of other producers that use no registry.
    """

    def __init__(self, *, as_json: bool, registry: SchemaRegistryClient | None, schema_directory: Path | None) -> None:
        self._as_json = as_json
        self._registry = registry
        self._local_schemas = _load_schemas(schema_directory) if schema_directory else {}
        # Caches of the registry's responses.
        self._prefix_by_subject: dict[str, bytes] = {}
        self._decoder_by_prefix: dict[bytes, _Decoder] = {}
        self._error_by_prefix: dict[bytes, _CachedError] = {}

    def encode(self, topic: str, message: AnyMessage) -> bytes:
        """Encode `message` for `topic`, which includes the deployment's prefix."""
        if self._as_json:
            return plain_json.encode_message(message)
        if self._registry is None:
            return avro.encode_message(message)
        body = avro.encode_message(message, use_latest_schema=True)[avro.HEADER_BYTES :]
        return self._get_confluent_prefix(self._registry, topic, message) + body

    def decode(self, data: bytes) -> AnyMessage:
        """Decode `data` in any supported encoding.

        Raises:
            OrcastError: The message is invalid.
            RegistryUnavailableError: Its schema cannot be fetched at present.
        """
        # `avro.decode_message` also raises the error for an oversized message or an unknown encoding.
        if avro.has_known_header(data) or len(data) > MAX_RECORD_BYTES:
            return self._decode_native(data)
        prefix_bytes = _PREFIX_BYTES.get(data[:1])
        if prefix_bytes and len(data) > prefix_bytes:
            decode = self._get_registry_decoder(data[:prefix_bytes])
            return decode(data[prefix_bytes:])
        if schema := self._local_schemas.get(data[: avro.HEADER_BYTES]):
            return schema.decode_body(data[avro.HEADER_BYTES :])
        text = data.removeprefix(BOM_UTF8).lstrip()
        if text.startswith(b"{"):
            return plain_json.decode_message(text)
        return avro.decode_message(data)

    def is_native_encoding(self, data: bytes) -> bool:
        """Return whether `avro.decode_message` is guaranteed to give the same result for `data` as `decode`."""
        return avro.has_known_header(data) and data[: avro.HEADER_BYTES] not in self._local_schemas

    def _decode_native(self, data: bytes) -> AnyMessage:
        """Decode `data`, checking the time unit: a schema in milliseconds has the same fingerprint as orcast's."""
        message = avro.decode_message(data)
        field = _find_misscaled_time_field(message)
        if field is None:
            return message
        if schema := self._local_schemas.get(data[: avro.HEADER_BYTES]):
            message = schema.decode_body(data[avro.HEADER_BYTES :])
            if _find_misscaled_time_field(message) is None:
                return message
        raise OrcastError(
            f"{field}: the value is early in 1970, which suggests milliseconds decoded as microseconds; "
            "write timestamp-micros, or put the producer's schema in ORCAST_SCHEMAS"
        )

    def _get_confluent_prefix(self, registry: SchemaRegistryClient, topic: str, message: AnyMessage) -> bytes:
        # Watermarks share a topic with records, so they need their own subject.
        subject = f"{topic}-orcast.ClockMark" if isinstance(message, Watermark) else f"{topic}-value"
        if subject not in self._prefix_by_subject:
            schema_id = registry.resolve_schema_id(subject, build_avro_schema(type(message)))
            self._prefix_by_subject[subject] = _ID_MAGIC_BYTE + schema_id.to_bytes(_ID_BYTES)
        return self._prefix_by_subject[subject]

    def _get_registry_decoder(self, prefix: bytes) -> _Decoder:
        if decode := self._decoder_by_prefix.get(prefix):
            return decode
        if self._registry is None:
            raise OrcastError(
                "not Avro in the single-object encoding; Confluent's wire format needs ORCAST_SCHEMA_REGISTRY"
            )
        cached_error = self._error_by_prefix.get(prefix)
        if cached_error and time.monotonic() < cached_error.expires_at:
            raise OrcastError(cached_error.reason)
        try:
            decode = _build_decoder(*self._registry.fetch_schema(_parse_schema_id(prefix)))
        except OrcastError as error:
            if len(self._error_by_prefix) >= _MAX_CACHED_ERRORS:
                self._error_by_prefix.clear()
            self._error_by_prefix[prefix] = _CachedError(str(error), time.monotonic() + _ERROR_CACHE_TTL_SECONDS)
            raise
        self._decoder_by_prefix[prefix] = decode
        return decode


def _find_misscaled_time_field(message: AnyMessage) -> str | None:
    """Return the first field of `message` that appears to hold milliseconds decoded as microseconds."""
    fields = vars(message)
    for name in _TIME_FIELDS:
        timestamp = fields.get(name)
        if timestamp and _MISSCALED_RANGE_END > timestamp > _MISSCALED_RANGE_START:
            return name
    return None


def _parse_schema_id(prefix: bytes) -> int | UUID:
    if prefix.startswith(_GUID_MAGIC_BYTE):
        return UUID(bytes=prefix[1:])
    return int.from_bytes(prefix[1:])


def _build_decoder(schema_type: str, text: str) -> _Decoder:
    if schema_type == "AVRO":
        return WriterSchema(text).decode_body
    if schema_type == "JSON":
        return plain_json.decode_message
    raise OrcastError(f"its schema has the type {schema_type!r}; expected AVRO or JSON")


def _load_schemas(directory: Path) -> dict[bytes, WriterSchema]:
    """Load the .avsc files in `directory`, keyed by their single-object header."""
    schemas = {}
    for path in sorted(directory.iterdir()):
        if path.suffix.lower() != ".avsc":
            continue
        try:
            schema = WriterSchema(path.read_bytes())
        except OrcastError as error:
            raise OrcastError(f"{path}: {error}") from None
        schemas[schema.header] = schema
    return schemas
