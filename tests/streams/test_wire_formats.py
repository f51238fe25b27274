"""Message encodings: single-object Avro, Confluent framing, JSON, and other producers' schemas."""

import json
from contextlib import suppress
from io import BytesIO

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from fastavro import schemaless_writer
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.common.errors import OrcastError
from orcast.schemas.control import Rejection, Watermark
from orcast.schemas.records import EventRecord, serialize_record
from orcast.schemas.wire import avro
from orcast.schemas.wire.avro import WriterSchema
from orcast.schemas.wire.avro_schemas import build_avro_schema
from orcast.streams.backends.connection import Connection
from tests.builders import make_booking, make_event, make_medication, make_vitals
from tests.streams.fake_registry import PASSWORD, USER, serve_registry

EVENT = make_event("room_in", 0)
MESSAGES = [
    make_booking(attributes={"age": 63.0, "frail": True, "sex": "F"}),
    EVENT,
    make_medication("a", 1),
    make_vitals({"bis": 45}, 2),
    Watermark(as_of=EVENT.occurred_at),
    Rejection(topic="t", partition=0, offset=1, reason="why"),
]
EVENT_SCHEMA = build_avro_schema(EventRecord)
OLDER_FIELDS = [field for field in EVENT_SCHEMA["fields"] if field["name"] not in ("value", "retracted", "version")]
NEWER_FIELDS = [{"name": "ward", "type": "string", "default": "west"}, *reversed(EVENT_SCHEMA["fields"])]
FOREIGN_SCHEMAS = {
    "older": EVENT_SCHEMA | {"fields": OLDER_FIELDS},
    "newer": EVENT_SCHEMA | {"fields": NEWER_FIELDS},
    "renamed": EVENT_SCHEMA | {"name": "HospitalEvent", "namespace": "org.hospital"},
}


def encode_body(schema, fields):
    buffer = BytesIO()
    schemaless_writer(buffer, schema, fields)
    return buffer.getvalue()


def build_millisecond_schema(message):
    """Return the schema of `message` with millisecond timestamps, which has the same fingerprint as the original."""
    return json.loads(json.dumps(build_avro_schema(type(message))).replace("timestamp-micros", "timestamp-millis"))


@pytest.fixture
def server():
    with serve_registry() as server:
        yield server


def make_connection(server, password=PASSWORD):
    return Connection("kafka:9092", registry_url=server.url.replace("//", f"//{USER}:{password}@"))


@pytest.mark.parametrize("message", MESSAGES)
def test_reader_decodes_every_framing(server, message):
    topic, reader = type(message).__name__, make_connection(server)
    writers = {
        b"\xc3\x01": Connection("k:1"),
        b'{"kind"': Connection("k:1", format="json"),
        b"\0": make_connection(server),
    }

    for expected_prefix, writer in writers.items():
        data = writer.encode(topic, message)
        assert data.startswith(expected_prefix)
        assert reader.decode(data) == message


@pytest.mark.parametrize("name", FOREIGN_SCHEMAS)
def test_foreign_schema_is_resolved_from_registry(server, name):
    schema = FOREIGN_SCHEMAS[name]
    server.schemas.append(schema)

    assert make_connection(server).decode(b"\0\0\0\0\1" + encode_body(schema, EVENT.model_dump())) == EVENT


@pytest.mark.parametrize("name", FOREIGN_SCHEMAS)
def test_unknown_fingerprint_error_names_schema_variable(name):
    schema = FOREIGN_SCHEMAS[name]

    with pytest.raises(OrcastError, match="ORCAST_SCHEMAS"):
        Connection("k:1").decode(avro.build_header(schema) + encode_body(schema, EVENT.model_dump()))


@pytest.mark.parametrize("name", FOREIGN_SCHEMAS)
def test_foreign_schema_is_resolved_from_directory(tmp_path, name):
    schema = FOREIGN_SCHEMAS[name]
    (tmp_path / "foreign.avsc").write_text(json.dumps(schema))
    connection = Connection("k:1", schema_directory=str(tmp_path))

    assert connection.decode(avro.build_header(schema) + encode_body(schema, EVENT.model_dump())) == EVENT


@pytest.fixture
def encoded_event(server):
    """`EVENT` in Confluent framing, with its schema registered on `server`."""
    return make_connection(server).encode("events", EVENT)


@pytest.mark.usefixtures("encoded_event")
def test_schema_is_registered_under_topic_subject(server):
    assert list(server.subjects) == ["orcast.events-value"]


def test_unknown_schema_id_rejects_message(server, encoded_event):
    with pytest.raises(OrcastError, match="no schema with the id 9"):
        make_connection(server).decode(b"\0\0\0\0\x09" + encoded_event[5:])


def test_wrong_registry_password_raises_connection_error_without_password(server, encoded_event):
    connection = make_connection(server, "wr0ng")

    with pytest.raises(ConnectionError, match="401") as error_info:
        connection.decode(encoded_event)

    assert "wr0ng" not in f"{error_info.value} {connection!r}"


def test_decoding_recovers_after_registry_outage(server, encoded_event):
    reader = make_connection(server)
    server.is_unavailable = True
    with pytest.raises(ConnectionError):
        reader.decode(encoded_event)

    server.is_unavailable = False

    assert reader.decode(encoded_event) == EVENT


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((307, {}), "returned status 307"),
        ((200, []), "returned status 200"),
        ((200, {"schema": " " * 2_000_000}), "2,000,000 bytes"),
    ],
    ids=["redirect", "not an object", "too long"],
)
def test_unexpected_registry_response_raises_connection_error_without_logging_password(server, caplog, response, cause):
    caplog.set_level("DEBUG")
    data = make_connection(server).encode("events", EVENT)
    server.queued_responses.append(response)
    with pytest.raises(ConnectionError, match=cause):
        make_connection(server).decode(data)

    assert server.url in caplog.text
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(
    ("prefix", "cause"),
    [
        (b"\0\x80\0\0\0", "no schema with the id 2147483648"),
        (b"\0\0\0\0\7", "does not let this account read"),
        (b"\1" + bytes(16), "no schema with the id 00000000-"),
    ],
    ids=["too large", "forbidden", "unknown guid"],
)
def test_permanent_lookup_failure_is_cached(server, prefix, cause):
    server.forbidden_ids.add(7)
    reader = make_connection(server)
    for _ in range(3):
        with pytest.raises(OrcastError, match=cause):
            reader.decode(prefix + encode_body(EVENT_SCHEMA, EVENT.model_dump()))

    assert server.request_count <= 1


def test_wrong_registry_path_raises_connection_error(server):
    data = make_connection(server).encode("events", EVENT)
    server.url += "/wrong"
    with pytest.raises(ConnectionError, match="returned status 404"):
        make_connection(server).decode(data)


def test_schema_id_in_message_header_is_resolved(server):
    schemas = SchemaRegistryClient({"url": server.url, "basic.auth.user.info": f"{USER}:{PASSWORD}"})
    serialize = AvroSerializer(
        schemas, json.dumps(EVENT_SCHEMA), conf={"schema.id.serializer": header_schema_id_serializer}
    )
    headers = [("trace", b"1")]
    data = serialize(EVENT.model_dump(), SerializationContext("orcast.events", MessageField.VALUE, headers))

    assert data == encode_body(EVENT_SCHEMA, EVENT.model_dump())
    assert make_connection(server).decode(data, headers) == EVENT
    assert make_connection(server).decode(data, [("__value_schema_id", b"\0\0\0\0\1")]) == EVENT


@pytest.mark.parametrize("message", MESSAGES[:5])
def test_millisecond_timestamps_under_native_fingerprint_are_rejected(message):
    schema = build_millisecond_schema(message)
    data = avro.build_header(schema) + encode_body(schema, message.model_dump())

    assert avro.has_known_header(data)
    with pytest.raises(OrcastError, match=r"1970.*ORCAST_SCHEMAS"):
        Connection("k:1").decode(data)


@pytest.mark.parametrize("message", MESSAGES[:5])
def test_millisecond_timestamps_are_decoded_with_configured_schema(tmp_path, message):
    schema = build_millisecond_schema(message)
    data = avro.build_header(schema) + encode_body(schema, message.model_dump())
    (tmp_path / "foreign.avsc").write_text(json.dumps(schema))

    connection = Connection("k:1", schema_directory=str(tmp_path))

    assert connection.decode(data) == connection.decode(avro.encode_message(message)) == message
    assert avro.decode_message(connection.to_native_encoding(message, data)) == message


def test_unreachable_registry_error_names_host():
    with serve_registry() as server:
        connection = make_connection(server)
    with pytest.raises(ConnectionError, match=r"127\.0\.0\.1 .ORCAST_SCHEMA_REGISTRY. is unreachable.*refused"):
        connection.encode("events", EVENT)


@pytest.mark.parametrize(
    "field",
    [
        ["null", "EventRecord"],
        {"type": "array", "items": "null"},
        {"type": "array", "items": {"type": "record", "name": "Empty", "fields": []}},
        "Undefined",
    ],
)
def test_schema_with_unbounded_decoding_cost_is_rejected(field):
    with pytest.raises(OrcastError, match="its schema"):
        WriterSchema(json.dumps(EVENT_SCHEMA | {"fields": [*EVENT_SCHEMA["fields"], {"name": "more", "type": field}]}))


def test_local_timestamp_is_rejected():
    local_timestamp_field = {"name": "occurred_at", "type": {"type": "long", "logicalType": "local-timestamp-micros"}}
    schema = EVENT_SCHEMA | {
        "fields": [
            local_timestamp_field if field["name"] == "occurred_at" else field for field in EVENT_SCHEMA["fields"]
        ]
    }
    with pytest.raises(OrcastError, match="occurred_at"):
        WriterSchema(json.dumps(schema)).decode_body(encode_body(schema, EVENT.model_dump()))


@settings(max_examples=300)
@given(st.booleans(), st.integers(0, 150), st.binary(min_size=1, max_size=10))
def test_corrupt_message_raises_only_orcast_error(as_json, index, garbage):
    data = serialize_record(EVENT).encode() if as_json else encode_body(FOREIGN_SCHEMAS["newer"], EVENT.model_dump())
    decode = Connection("k:1").decode if as_json else WriterSchema(json.dumps(FOREIGN_SCHEMAS["newer"])).decode_body
    index %= len(data)
    with suppress(OrcastError):
        assert isinstance(decode(data[:index] + garbage + data[index + 1 :]), EventRecord)
