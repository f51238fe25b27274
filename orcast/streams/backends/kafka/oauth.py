"""Adapters from a function that returns an OAuth bearer token to the two Kafka clients."""

import asyncio
from collections.abc import Callable

from aiokafka.abc import AbstractTokenProvider as AbstractAsyncTokenProvider
from kafka.net.sasl.oauth import AbstractTokenProvider


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Adapts a token function to kafka-python."""

    def __init__(self, fetch_token: Callable[[], str]) -> None:
        self._fetch_token = fetch_token

    def token(self) -> str:
        return self._fetch_token()


class AsyncTokenProvider(AbstractAsyncTokenProvider):  # type: ignore[misc]
    """Adapts a token function, which may block, to aiokafka."""

    def __init__(self, fetch_token: Callable[[], str]) -> None:
        self._fetch_token = fetch_token

    async def token(self) -> str:
        return await asyncio.to_thread(self._fetch_token)
