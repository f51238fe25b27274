"""A client for an OpenAI-compatible server. It uses no proxy and follows no redirect, so notes reach no other host."""

import json
import ssl
from functools import cache
from http import HTTPStatus
from typing import Any

import anyio
import httpx
from anyio.from_thread import start_blocking_portal

from orcast.common.certificates import describe_certificate_error
from orcast.config.environment import ConnectorEnvironment, reveal_secret
from orcast.connectors.notes.settings import NoteSettings

MAX_RESPONSE_BYTES = 1_000_000

Json = dict[str, Any]

# Thinking tokens count against `max_tokens`, and can exhaust it. Ollama accepts the first option, and llama.cpp and
# vLLM the second. Some servers reject unknown options, so the combinations are tried in order.
_OLLAMA_OPTION = {"reasoning_effort": "none"}
_TEMPLATE_OPTION = {"chat_template_kwargs": {"enable_thinking": False}}
_DISABLE_THINKING_OPTIONS: tuple[Json, ...] = (_OLLAMA_OPTION | _TEMPLATE_OPTION, _TEMPLATE_OPTION, _OLLAMA_OPTION, {})

_REJECTION_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
# A prompt with fewer tokens and fewer characters than these fits in any server's context.
_SAFE_PROMPT_TOKENS = 1_000
_SAFE_PROMPT_CHARACTERS = 4_000
_PADDING = "\n" + "End of the note. " * 4


class ExtractionError(Exception):
    """A note could not be processed. The message contains no text from the note or the response."""


class ServerUnavailableError(ExtractionError):
    """The server failed in a way that does not depend on the note."""


class _RequestRejectedError(ExtractionError):
    """The server rejected the request, because the note is too long or an option is unsupported."""


class CompletionClient:
    """Requests chat completions, and caches which options for disabling thinking the server accepts."""

    def __init__(self, settings: NoteSettings) -> None:
        self._settings = settings
        self._candidate_options = _DISABLE_THINKING_OPTIONS

    def request_completion(self, request: Json) -> Json:
        """Send a chat completion request, with `timeout_seconds` as the deadline for the whole exchange.

        Args:
            request: The request body.

        Returns:
            The JSON object in the model's response.

        Raises:
            ServerUnavailableError: The request timed out, the connection failed or the server returned an error.
            ExtractionError: The request was rejected, or the response is malformed or truncated.
        """
        try:
            # Only an async task can be cancelled at a deadline. It runs in its own thread, as a notebook's thread
            # already has an event loop.
            with start_blocking_portal() as portal:
                return portal.call(self._request_completion, request)
        except TimeoutError:
            raise ServerUnavailableError(f"no response within {self._settings.timeout_seconds:g} seconds") from None
        except httpx.HTTPError as error:
            raise ServerUnavailableError(
                f"no connection ({describe_certificate_error(error) or type(error).__name__})"
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ExtractionError("a malformed response") from None

    async def _request_completion(self, request: Json) -> Json:
        headers = {"Accept-Encoding": "identity"}
        if key := reveal_secret(ConnectorEnvironment.load().notes_key):
            headers["Authorization"] = f"Bearer {key}"
        client = httpx.AsyncClient(
            headers=headers, timeout=None, verify=_create_ssl_context(), trust_env=False, follow_redirects=False
        )
        async with client:
            with anyio.fail_after(self._settings.timeout_seconds):
                response_body = await self._post_without_thinking(client, request)
                if await self._is_prompt_truncated(client, request, response_body):
                    raise ExtractionError("a prompt that the server truncated; increase its context length")
        return _parse_completion(response_body)

    async def _post_without_thinking(self, client: httpx.AsyncClient, request: Json) -> Json:
        for options in self._candidate_options:
            try:
                response_body = await self._post_request(client, request | options)
            except _RequestRejectedError as error:
                last_error = error
            else:
                self._candidate_options = (options,)
                return response_body
        raise last_error

    async def _is_prompt_truncated(self, client: httpx.AsyncClient, request: Json, response_body: Json) -> bool:
        """Return whether the server truncated the prompt, as Ollama does silently when it exceeds the context.

        A truncated prompt has the same token count after padding is appended.
        """
        token_count = _get_prompt_token_count(response_body)
        character_count = sum(len(message["content"]) for message in request["messages"])
        if not token_count or (token_count < _SAFE_PROMPT_TOKENS and character_count < _SAFE_PROMPT_CHARACTERS):
            return False
        *previous_messages, note = request["messages"]
        padded_request = {
            "messages": [*previous_messages, note | {"content": note["content"] + _PADDING}],
            "max_tokens": 1,
        }
        try:
            padded_response = await self._post_without_thinking(client, request | padded_request)
        except _RequestRejectedError:
            return False  # a server that rejects long prompts does not truncate them
        return _get_prompt_token_count(padded_response) == token_count

    async def _post_request(self, client: httpx.AsyncClient, request: Json) -> Json:
        url = str(self._settings.endpoint).rstrip("/") + "/chat/completions"
        body = b""
        async with client.stream("POST", url, json=request) as response:
            if response.status_code != HTTPStatus.OK:
                error_type = (
                    _RequestRejectedError if response.status_code in _REJECTION_STATUSES else ServerUnavailableError
                )
                raise error_type(f"HTTP status {response.status_code}")
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise ExtractionError(f"a response of more than {MAX_RESPONSE_BYTES:,} bytes")
        return dict(json.loads(body))


@cache
def _create_ssl_context() -> ssl.SSLContext:
    """Load the system's certificate authorities, which include the hospital's. It is cached because it is slow."""
    return ssl.create_default_context()


def _get_prompt_token_count(response_body: Json) -> int:
    """Return the prompt token count in `response_body`, or 0 if the server does not report it."""
    return int((response_body.get("usage") or {}).get("prompt_tokens") or 0)


def _parse_completion(response_body: Json) -> Json:
    choice = response_body["choices"][0]
    _, _, after_thinking = (choice["message"]["content"] or "").rpartition("</think>")
    try:
        # If the server ignores the schema, the model may surround the object with text or a code fence.
        start = after_thinking.index("{")
        end = after_thinking.rindex("}") + 1
        return dict(json.loads(after_thinking[start:end]))
    except ValueError:
        if choice.get("finish_reason") == "length":
            raise ExtractionError(
                "a response that ran out of tokens; disable the model's thinking on the server"
            ) from None
        raise
