"""A minimal client for the Confluent Schema Registry API."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote
from uuid import UUID

from orcast.common.errors import OrcastError
from orcast.config.environment import reveal_secret
from orcast.streams.backends.security import Credentials

_REQUEST_TIMEOUT_SECONDS = 5
_MAX_RESPONSE_BYTES = 2_000_000
_SCHEMA_NOT_FOUND_CODE = 40403
_MAX_SCHEMA_ID = 2**31 - 1  # a Java int; a larger id gets the same 404 response as a wrong URL
# Compression is disabled, so that `_MAX_RESPONSE_BYTES` also bounds memory.
_REQUEST_HEADERS = {"Content-Type": "application/vnd.schemaregistry.v1+json", "Accept-Encoding": "identity"}


class RegistryUnavailableError(ConnectionError):
    """The registry is unreachable or returned an error. It is transient, so no message is rejected for it."""


@dataclass
class _Response:
    status: int
    body: dict[str, Any]  # empty if the body is not a JSON object


class SchemaRegistryClient:
    """Maps schemas to ids and back. It follows no redirects and uses no proxy, so the password reaches one host.

    Args:
        url: The value of ORCAST_SCHEMA_REGISTRY.
        credentials: The TLS settings, and a username and password that override those in `url`.
    """

    def __init__(self, url: str, credentials: Credentials) -> None:
        url_parts = credentials.parse_url(url, "http", "https")
        self._host = url_parts.hostname
        self._ssl_context = credentials.ssl_context

        # httpx logs each URL, so the credentials are removed from it.
        host_and_port = url_parts.netloc.rpartition("@")[2]
        self._url = f"{url_parts.scheme}://{host_and_port}{url_parts.path.rstrip('/')}"
        username = credentials.username or unquote(url_parts.username or "")
        password = reveal_secret(credentials.password) or unquote(url_parts.password or "")
        self._basic_auth = (username, password) if username else None

    def resolve_schema_id(self, subject: str, schema: Any) -> int:
        """Return the id of `schema` under `subject`, registering it only if the lookup finds none.

        The lookup comes first so that a site that registers the schemas itself need not grant write access.

        Raises:
            RegistryUnavailableError: The registry is unreachable or rejected the schema.
        """
        path = f"/subjects/{quote(subject, safe='')}"
        body = {"schema": json.dumps(schema)}
        response = self._send_request("POST", path, body)
        if response.status == HTTPStatus.NOT_FOUND:
            response = self._send_request("POST", f"{path}/versions", body)

        schema_id = response.body.get("id")
        if response.status == HTTPStatus.OK and isinstance(schema_id, int):
            return schema_id
        detail = f"returned status {response.status} for the schema for {subject}"
        if response.status == HTTPStatus.CONFLICT:
            detail += ", which is incompatible with the subject's earlier versions"
        raise self._build_error(detail)

    def fetch_schema(self, schema_id: int | UUID) -> tuple[str, str]:
        """Return the type (such as AVRO) and the text of the schema with `schema_id`, an integer id or a GUID.

        Raises:
            OrcastError: The schema is unknown or forbidden. A retry would not help, and would block the partition.
            RegistryUnavailableError: The failure may be transient.
        """
        is_guid = isinstance(schema_id, UUID)
        not_found_error = OrcastError(f"the Schema Registry has no schema with the id {schema_id}")
        if isinstance(schema_id, int) and schema_id > _MAX_SCHEMA_ID:
            raise not_found_error
        response = self._send_request("GET", f"/schemas/guids/{schema_id}" if is_guid else f"/schemas/ids/{schema_id}")
        schema_text = response.body.get("schema")
        if response.status == HTTPStatus.OK and isinstance(schema_text, str):
            return response.body.get("schemaType") or "AVRO", schema_text
        if response.status == HTTPStatus.FORBIDDEN:
            raise OrcastError(f"the Schema Registry does not let this account read the schema with the id {schema_id}")
        # For an id, a 404 without the error code means that the URL is wrong. For a GUID, it also comes from a registry
        # that predates GUIDs.
        if response.status == HTTPStatus.NOT_FOUND and (
            is_guid or response.body.get("error_code") == _SCHEMA_NOT_FOUND_CODE
        ):
            raise not_found_error
        raise self._build_error(f"returned status {response.status} for the schema {schema_id}")

    def _send_request(self, method: str, path: str, body: dict[str, str] | None = None) -> _Response:
        import httpx  # imported lazily, so that commands without a registry start faster

        content = bytearray()
        try:
            with httpx.stream(
                method,
                self._url + path,
                json=body,
                headers=_REQUEST_HEADERS,
                auth=self._basic_auth,
                verify=self._ssl_context,
                timeout=_REQUEST_TIMEOUT_SECONDS,
                follow_redirects=False,
                trust_env=False,
            ) as response:
                for chunk in response.iter_raw():
                    content += chunk
                    if len(content) > _MAX_RESPONSE_BYTES:
                        raise self._build_error(f"returned over {_MAX_RESPONSE_BYTES:,} bytes")
        except httpx.ConnectError as error:
            raise self._build_error(f"is unreachable: {error}") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # The text of these exceptions can contain the request.
            raise self._build_error(f"is unreachable: {type(error).__name__}") from None
        return _Response(response.status_code, _parse_json_object(content))

    def _build_error(self, detail: str) -> RegistryUnavailableError:
        return RegistryUnavailableError(f"the Schema Registry at {self._host} (ORCAST_SCHEMA_REGISTRY) {detail}")


def _parse_json_object(content: bytearray) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
