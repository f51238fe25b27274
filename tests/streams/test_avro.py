"""Avro encoding: the shipped schemas, compatibility with releases and with Apache's library, and invalid input."""

import json
import re
from io import BytesIO

import avro.io
import avro.schema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_RECORD_BYTES
from orcast.schemas.rooms import Alert
from orcast.schemas.wire.avro import build_header, decode_message, encode_message
from orcast.schemas.wire.avro_schemas import build_avro_schema, load_released_schemas
from orcast.schemas.wire.message_types import MESSAGE_TYPES
from orcast.simulator.hospital.scheduling import simulate
from tests.builders import NOON, make_booking, make_event, make_medication, make_vitals, unordered_records
from tests.streams.helpers import SCHEMA_DIRECTORY, encode_unvalidated

SAMPLES = [
    make_booking(
        attributes={"age": 63, "smoker": True, "position": "Supine"}, procedure_codes=["1"], note="Müller 手術"
    ),
    make_event("anaesthesia_start", 0.123, id="e1"),
    make_vitals({"bis": 45.5, "heart_rate": 72}, 3),
    make_medication("sugammadex", 9, dose=200, unit="mg"),
]


HUGE_VARINT = b"\xfe" + b"\xff" * 7 + b"\x7f"
VITALS_RECORD = SAMPLES[2]
TRUNCATED_BEFORE_VALUES = encode_unvalidated(VITALS_RECORD, values={}, occurred_at=0)[:-2]


def test_shipped_schemas_match_generated_schemas(orcast, tmp_path):
    orcast("schemas", "--out", tmp_path)
    exported = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*.avsc")}
    shipped = {path.relative_to(SCHEMA_DIRECTORY): path.read_text() for path in SCHEMA_DIRECTORY.rglob("*.avsc")}
    assert shipped == exported, "run `orcast schemas --out orcast/schemas/avsc`"


@pytest.mark.parametrize("model", MESSAGE_TYPES, ids=lambda model: model.__name__)
def test_schema_only_appends_fields_with_defaults_to_released_schemas(model):
    fields = build_avro_schema(model)["fields"]
    for released in load_released_schemas(model):
        count = len(released["fields"])
        assert build_header(build_avro_schema(model) | {"fields": fields[:count]}) == build_header(released)
        assert all("default" in field for field in fields[count:])


ALERT_FIELDS = {"id": "a", "state": "raised", "site": "main", "as_of": NOON, "message": "Text"}


def test_message_without_new_fields_uses_released_schema():
    released_schema = json.loads((SCHEMA_DIRECTORY / "0.1.0" / "Alert.avsc").read_text())
    alert = Alert(type="shift_overrun", **ALERT_FIELDS)

    data = encode_message(alert)

    assert data.startswith(build_header(released_schema))
    assert decode_message(data) == alert


def test_message_with_new_fields_uses_latest_schema():
    alert = Alert(type="move_case", to_room="OR 2", reason="declined", **ALERT_FIELDS)

    data = encode_message(alert)

    assert data.startswith(build_header(build_avro_schema(Alert)))
    assert decode_message(data) == alert


@given(unordered_records)
@settings(max_examples=20)
def test_records_round_trip_in_any_time_zone(records):
    assert [decode_message(encode_message(record)) for record in records] == records


def test_simulated_records_round_trip():
    assert all(decode_message(encode_message(record)) == record for record in simulate(5, 1))


def parse_with_apache_library(record):
    """Return the record's schema and single-object header, as Apache's library computes them."""
    text = (SCHEMA_DIRECTORY / f"{type(record).__name__}.avsc").read_text()
    # The specification's canonical form of a timestamp is "long", but this library leaves it in braces.
    canonical_schema = avro.schema.parse(re.sub(r'{\s*"type": "long",\s*"logicalType": "[\w-]+"\s*}', '"long"', text))
    return avro.schema.parse(text), b"\xc3\x01" + canonical_schema.fingerprint()


@pytest.mark.parametrize("record", SAMPLES, ids=lambda record: record.kind)
def test_apache_library_decodes_encoded_record(record):
    schema, header = parse_with_apache_library(record)

    data = encode_message(record)

    assert data[:10] == header
    assert avro.io.DatumReader(schema).read(avro.io.BinaryDecoder(BytesIO(data[10:]))) == record.model_dump()


@pytest.mark.parametrize("record", SAMPLES, ids=lambda record: record.kind)
def test_record_encoded_by_apache_library_is_decoded(record):
    schema, header = parse_with_apache_library(record)
    body = BytesIO()

    avro.io.DatumWriter(schema).write(record.model_dump(), avro.io.BinaryEncoder(body))

    assert decode_message(header + body.getvalue()) == record


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xc3\x01" + bytes(8) + b"body", "unknown schema"),
        (encode_message(VITALS_RECORD)[:10] + HUGE_VARINT + b"abc", "does not match"),
        (TRUNCATED_BEFORE_VALUES + HUGE_VARINT + b"\x02a" + bytes(8), "does not match"),
        (encode_message(VITALS_RECORD)[:10] + b"\xff" * 100_000, "does not match"),
        (encode_message(VITALS_RECORD)[:-1], "does not match"),
        (encode_message(VITALS_RECORD) + b"\0", "longer than its schema"),
        (encode_message(VITALS_RECORD) + bytes(MAX_RECORD_BYTES), "longer than 1,000,000 bytes"),
        (encode_unvalidated(VITALS_RECORD, values={"bis": float("nan")}), "values.bis"),
        (encode_unvalidated(VITALS_RECORD, documented_at=2**62), "does not match"),
        (encode_unvalidated(VITALS_RECORD, documented_at=int(NOON * 1e7)), "documented_at"),
        (encode_unvalidated(VITALS_RECORD, version=2), "version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_bytes_raise_error_with_cause(data, cause):
    with pytest.raises(OrcastError, match=cause):
        decode_message(data)


@given(
    st.sampled_from(SAMPLES),
    st.lists(
        st.tuples(st.integers(10, 200), st.integers(0, 3), st.binary(max_size=3) | st.just(HUGE_VARINT)), max_size=3
    ),
)
@settings(max_examples=500)
def test_mutated_bytes_decode_to_valid_record_or_raise_orcast_error(record, mutations):
    data = bytearray(encode_message(record))
    for position, length, replacement in mutations:
        data[position % len(data) : position % len(data) + length] = replacement
    try:
        decoded = decode_message(bytes(data))
    except OrcastError:
        assert mutations
    else:
        assert decode_message(encode_message(decoded)) == decoded
