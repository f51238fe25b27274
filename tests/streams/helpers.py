"""Helpers for stream tests that need no server."""

import json
import time
from base64 import urlsafe_b64encode
from importlib.resources import files
from io import BytesIO

from fastavro import schemaless_writer

from orcast.schemas.wire.avro import encode_message
from orcast.streams.backends.connection import Connection
from orcast.streams.topics import ALL_TOPICS, TopicRouter

SCHEMA_DIRECTORY = files("orcast.schemas") / "avsc"


def encode_unvalidated(record, **changes):
    """Encode `record` with `changes`, which need only match the Avro schema, bypassing pydantic's validation."""
    body = BytesIO()
    schema = json.loads((SCHEMA_DIRECTORY / f"{type(record).__name__}.avsc").read_text())
    schemaless_writer(body, schema, record.model_dump() | changes)
    return encode_message(record)[:10] + body.getvalue()


def make_router(partition_count):
    return TopicRouter(Connection("never-called.invalid:9092"), dict.fromkeys(ALL_TOPICS, partition_count))


def create_unsigned_token():
    """Return a JSON Web Token for the account `orcast`, which Kafka's default OAUTHBEARER validator accepts."""
    parts = ({"alg": "none"}, {"sub": "orcast", "exp": time.time() + 3_600})
    return "".join(urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)
