"""Generates the TypeScript declarations of the messages that the board sends to its pages.

Run `python -m tests.board.message_types` after changing one of their models.
"""

import json
import textwrap
from pathlib import Path

from pydantic.json_schema import models_json_schema

import orcast.board
from orcast.board.action_history import HistoryEntry
from orcast.board.board import Status
from orcast.board.capacity.open_lists import OpenLists
from orcast.board.page_messages import DailyReviewSheet, PanelSections, PlanSheet, TimelineRow
from orcast.board.routes.read import Identity
from orcast.board.service_status import ServiceStatus
from orcast.board.tracked_case import CaseHistory
from orcast.optimization.add_ons import Placements
from orcast.optimization.advice import Advice
from orcast.schemas.recovery import RecoveryForecast

DECLARATIONS_PATH = Path(orcast.board.__file__).with_name("page") / "messages.d.ts"

_HEADER = "// Generated from the pydantic models by `python -m tests.board.message_types`. Do not edit."
_RESPONSE_MODELS = {
    "me": Identity,
    "service": ServiceStatus,
    "case": CaseHistory,
    "move": Advice,
    "add-on": Placements,
    "lists": OpenLists,
    "recovery": RecoveryForecast,
    "day": DailyReviewSheet,
}
_MODELS = (Status, TimelineRow, PanelSections, PlanSheet, HistoryEntry, *_RESPONSE_MODELS.values())
_SCALAR_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}


def generate_declarations():
    """Return the contents of messages.d.ts."""
    _, document = models_json_schema([(model, "serialization") for model in _MODELS], ref_template="{model}")
    response_types = {endpoint: model.__name__ for endpoint, model in _RESPONSE_MODELS.items()}
    response_types["entries"] = f"{HistoryEntry.__name__}[]"
    responses = [f"  {_format_key(endpoint)}: {name};" for endpoint, name in response_types.items()]
    blocks = [
        _HEADER,
        "/** The response type of each GET endpoint that the pages call. */\n"
        + "\n".join(["export interface ApiResponses {", *responses, "}"]),
        *(_format_interface(name, schema) for name, schema in document["$defs"].items()),
    ]
    return "\n\n".join(blocks) + "\n"


def _format_interface(name, schema):
    # Every field is required, because pydantic serializes default values too.
    lines = [f"export interface {name} {{"]
    for key, field in schema["properties"].items():
        if "description" in field:
            lines += textwrap.wrap(f"/** {field['description']} */", 120, initial_indent="  ", subsequent_indent="  ")
        lines.append(f"  {_format_key(key)}: {_format_type(field)};")
    return "\n".join([*lines, "}"])


def _format_key(key):
    return key if key.isidentifier() else json.dumps(key)


def _format_type(schema):
    match schema:
        case {"$ref": name}:
            return name
        case {"anyOf": alternatives}:
            return " | ".join(map(_format_type, alternatives))
        case {"const": value}:
            return json.dumps(value)
        case {"enum": values}:
            return " | ".join(map(json.dumps, values))
        case {"prefixItems": items}:
            return f"[{', '.join(map(_format_type, items))}]"
        case {"items": item}:
            return f"Array<{_format_type(item)}>"
        case {"additionalProperties": value}:
            return f"Record<string, {_format_type(value)}>"
    return _SCALAR_TYPES[schema["type"]]


if __name__ == "__main__":
    DECLARATIONS_PATH.write_text(generate_declarations(), encoding="utf-8")
