"""A fake Schema Registry with basic authentication. It serves the calls that orcast and confluent-kafka make.

Its statuses and error codes are those of confluentinc/schema-registry, in `rest/resources` and `rest/exceptions`.
"""

import json
import threading
from base64 import b64encode
from contextlib import contextmanager
from hashlib import md5
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit
from uuid import UUID

USER, PASSWORD = "orcast", "registry-s3cret"

MAX_SCHEMA_ID = 2**31 - 1
# The web framework's response to a path that matches no resource, or has a number that is not a Java int.
PATH_NOT_FOUND = 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
SCHEMA_NOT_FOUND = 404, {"error_code": 40403, "message": "Schema not found"}
FORBIDDEN = 403, {"error_code": 40301, "message": "User is denied operation on Subject"}


def compute_guid(schema):
    return UUID(bytes=md5(json.dumps(schema).encode()).digest())


class RegistryHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.request_count += 1
        status, response_body = self.route_request(unquote(urlsplit(self.path).path).split("/")[1:], body)
        content = json.dumps(response_body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Location", self.path)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def route_request(self, path, body):
        if self.headers["Authorization"] != f"Basic {b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}":
            return 401, {"error_code": 401, "message": "Unauthorized"}
        if self.server.queued_responses:
            return self.server.queued_responses.pop(0)
        if self.server.is_unavailable:
            return 503, {}
        match self.command, path:
            case "GET", ["schemas", "ids", schema_id] if schema_id.isdecimal() and int(schema_id) <= MAX_SCHEMA_ID:
                return self.get_schema(int(schema_id))
            case "GET", ["schemas", "guids", guid]:
                guids = [str(compute_guid(schema)) for schema in self.server.schemas]
                return self.get_schema(guids.index(guid) + 1) if guid in guids else SCHEMA_NOT_FOUND
            case "POST", ["subjects", subject]:
                return self.find_subject_version(subject, json.loads(json.loads(body)["schema"]))
            case "POST", ["subjects", subject, "versions"]:
                return self.register_schema(subject, json.loads(json.loads(body)["schema"]))
        return PATH_NOT_FOUND

    def get_schema(self, schema_id):
        if schema_id in self.server.forbidden_ids:
            return FORBIDDEN
        if not 0 < schema_id <= len(self.server.schemas):
            return SCHEMA_NOT_FOUND
        return 200, {"schema": json.dumps(self.server.schemas[schema_id - 1])}  # Avro, the default, has no schemaType

    def find_subject_version(self, subject, schema):
        versions = self.server.subjects.get(subject)
        if versions is None:
            return 404, {"error_code": 40401, "message": f"Subject '{subject}' not found."}
        if schema not in versions:
            return SCHEMA_NOT_FOUND
        identifiers = {"id": self.server.schemas.index(schema) + 1, "guid": str(compute_guid(schema))}
        return 200, identifiers | {
            "subject": subject,
            "version": versions.index(schema) + 1,
            "schema": json.dumps(schema),
        }

    def register_schema(self, subject, schema):
        """Register `schema`. It has the same id under every subject."""
        for schemas in (self.server.schemas, self.server.subjects.setdefault(subject, [])):
            if schema not in schemas:
                schemas.append(schema)
        return self.find_subject_version(subject, schema)


@contextmanager
def serve_registry(ssl_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        server.schemas = []
        server.subjects = {}
        server.forbidden_ids = set()
        server.request_count = 0
        server.is_unavailable = False
        server.queued_responses = []  # (status, body) pairs that override the next responses
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        scheme = "https" if ssl_context else "http"
        server.url = f"{scheme}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()
