"""The API's documents: AsyncAPI for the topics and the event stream, and the pinned parts of OpenAPI."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from orcast.board.state import OpenAlert
from orcast.schemas.forecasts import Forecast
from orcast.schemas.records import CaseRecord, EventRecord, MedicationRecord, VitalsRecord
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.schemas.staff import Assignment, StaffAdvice

_INPUT_TOPICS: dict[str, type[BaseModel]] = {
    "cases": CaseRecord,
    "events": EventRecord,
    "vitals": VitalsRecord,
    "medications": MedicationRecord,
}
_OUTPUT_TOPICS: dict[str, type[BaseModel]] = {"forecasts": Forecast, "rooms": Room, "alerts": Alert}
_STREAM_EVENTS: dict[str, type[BaseModel]] = {"alert": Alert, "room": Room, "action": RoomAction}
_SCHEMA_REF_PREFIX = "#/components/schemas/"

# Pydantic derives a schema's name and description from its class's name and docstring. The OpenAPI document is a
# released interface, so these tables override them with the published values.
_PUBLISHED_SCHEMA_NAMES = {"PlaybackState": "Pace"}
_PUBLISHED_DESCRIPTIONS_PATH = Path(__file__).with_name("openapi_descriptions.json")
# Descriptions for the fields that have none in their class, by schema. Those under "*" apply to any schema.
_FIELD_DESCRIPTIONS_PATH = Path(__file__).with_name("openapi_fields.json")


def pin_openapi_schemas(document: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the OpenAPI `document` with the published names and descriptions of its schemas."""
    text = json.dumps(document)
    for class_name, name in _PUBLISHED_SCHEMA_NAMES.items():
        text = text.replace(f'"{_SCHEMA_REF_PREFIX}{class_name}"', f'"{_SCHEMA_REF_PREFIX}{name}"')
    pinned: dict[str, Any] = json.loads(text)
    schemas = pinned["components"]["schemas"]
    for class_name, name in _PUBLISHED_SCHEMA_NAMES.items():
        schemas[name] = schemas.pop(class_name) | {"title": name}
    # A null description means that the schema is published without one.
    for name, description in json.loads(_PUBLISHED_DESCRIPTIONS_PATH.read_text(encoding="utf-8")).items():
        schemas[name].pop("description", None)
        if description is not None:
            schemas[name]["description"] = description
    field_descriptions = json.loads(_FIELD_DESCRIPTIONS_PATH.read_text(encoding="utf-8"))
    for name, schema in schemas.items():
        descriptions = field_descriptions["*"] | field_descriptions.get(name, {})
        for field in descriptions.keys() & schema.get("properties", {}).keys():
            schema["properties"][field].setdefault("description", descriptions[field])
    pinned["components"]["schemas"] = dict(sorted(schemas.items()))
    return pinned


def build_asyncapi_document(prefix: str) -> dict[str, Any]:
    """Generate the AsyncAPI document from the message schemas. `prefix` is the prefix of the topic names."""
    topics = _INPUT_TOPICS | _OUTPUT_TOPICS
    channels = {name: _build_topic_channel(f"{prefix}.{name}", model) for name, model in topics.items()}
    channels["stream"] = _build_stream_channel()
    channels["staff_stream"] = {
        "address": "/api/staff/events",
        "description": "The board's server-sent events about staff. A message's name is its event type.",
        "messages": {
            name: _build_message(name, _build_reference(model), "application/json")
            for name, model in (("staff", StaffAdvice), ("assignment", Assignment))
        },
    }
    models: list[type[BaseModel]] = [*topics.values(), RoomAction, OpenAlert, StaffAdvice, Assignment]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template=_SCHEMA_REF_PREFIX + "{model}"
    )
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "orcast", "version": version("orcast")},
        "channels": channels,
        "operations": {name: _build_operation(name) for name in channels},
        "components": {"schemas": schemas["$defs"]},
    }


def _build_topic_channel(topic: str, model: type[BaseModel]) -> dict[str, Any]:
    return {
        "address": topic,
        "description": "A Kafka topic. Values are Avro with these fields; `orcast schemas` writes the schemas.",
        "messages": {model.__name__: _build_message(model.__name__, _build_reference(model), "avro/binary")},
    }


def _build_stream_channel() -> dict[str, Any]:
    payloads = {name: _build_reference(model) for name, model in _STREAM_EVENTS.items()}
    payloads["open_alerts"] = {"type": "array", "items": _build_reference(OpenAlert)}
    payloads["heartbeat"] = {"type": "object"}
    return {
        "address": "/api/events",
        "description": "The board's server-sent events. A message's name is its event type.",
        "messages": {name: _build_message(name, payload, "application/json") for name, payload in payloads.items()},
    }


def _build_operation(channel: str) -> dict[str, Any]:
    action = "receive" if channel in _INPUT_TOPICS else "send"
    return {"action": action, "channel": {"$ref": f"#/channels/{channel}"}}


def _build_reference(model: type[BaseModel]) -> dict[str, Any]:
    return {"$ref": _SCHEMA_REF_PREFIX + model.__name__}


def _build_message(name: str, payload: dict[str, Any], content_type: str) -> dict[str, Any]:
    return {"name": name, "contentType": content_type, "payload": payload}
