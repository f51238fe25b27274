"""The documents that describe the board's interfaces: OpenAPI, AsyncAPI and the page's TypeScript declarations."""

import json
import re
from pathlib import Path

import pytest

from tests.board.message_types import DECLARATIONS_PATH, generate_declarations
from tests.board.openapi_compatibility import find_removals
from tests.board.servers import serve_board

RELEASED_OPENAPI_PATH = Path(__file__).with_name("openapi.json")
DOCUMENT_PATHS = ("/openapi.json", "/asyncapi.json")


@pytest.fixture(scope="module")
def client():
    with serve_board() as client:
        yield client


def test_openapi_document_contains_released_document(client):
    released = json.loads(RELEASED_OPENAPI_PATH.read_text(encoding="utf-8"))

    assert list(find_removals(released, client.get("/openapi.json").json())) == []


@pytest.mark.parametrize(
    ("current", "expected_locations"),
    [
        ({"enum": ["b", "a"], "properties": {"title": {"type": "string"}, "new": {}}, "description": "new"}, []),
        ({"enum": ["b"], "properties": {"title": {"type": "string"}}}, ["/enum/0"]),
        ({"enum": ["a"], "properties": {}}, ["/properties/title"]),
        ({"enum": ["a"], "properties": {"title": {"type": "integer"}}}, ["/properties/title/type"]),
    ],
)
def test_find_removals_reports_only_removed_or_changed_values(current, expected_locations):
    released = {"enum": ["a"], "properties": {"title": {"type": "string"}}, "description": "old"}

    assert list(find_removals(released, current)) == expected_locations


def test_asyncapi_channel_address_is_topic_name(client):
    assert client.get("/asyncapi.json").json()["channels"]["alerts"]["address"] == "orcast.alerts"


@pytest.mark.parametrize("path", DOCUMENT_PATHS)
def test_alert_schema_matches_served_alert(client, path):
    schemas = client.get(path).json()["components"]["schemas"]

    assert set(schemas["OpenAlert"]["properties"]) == set(client.get("/api/alerts").json()[0])


@pytest.mark.parametrize("path", DOCUMENT_PATHS)
def test_schema_references_resolve(client, path):
    response = client.get(path)

    referenced_names = set(re.findall(r"#/components/schemas/([\w-]+)", response.text))

    assert referenced_names <= set(response.json()["components"]["schemas"])


def test_interactive_docs_are_disabled(client):
    assert client.get("/docs").status_code == 404


def test_typescript_declarations_match_message_models():
    declarations = DECLARATIONS_PATH.read_text(encoding="utf-8")

    assert declarations == generate_declarations(), "run `python -m tests.board.message_types`"
