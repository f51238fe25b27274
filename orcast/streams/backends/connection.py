"""A deployment's connection settings and message encoding."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from orcast.config.environment import DEFAULT_PARTITION_COUNT, DEFAULT_PREFIX, StreamEnvironment, reveal_secret
from orcast.schemas.wire import avro
from orcast.schemas.wire.message_types import AnyMessage
from orcast.streams.backends.kafka.schema_registry import SchemaRegistryClient
from orcast.streams.backends.kafka.serde import Headers, MessageSerde, prepend_schema_id
from orcast.streams.backends.security import KAFKA_MAX_IDLE_MS, Credentials, KafkaSecurity, build_redis_options
from orcast.streams.topics import INTERNAL_TOPICS

_BOOTSTRAP_TIMEOUT_MS = 10_000


@dataclass(frozen=True)
class Connection:
    """A deployment's settings. It opens no connection; it builds the options for each client library.

    It is also the deployment's `TopicCodec`.

    Attributes:
        kafka: The bootstrap servers, as comma-separated host:port.
        redis: The Redis URL, which may contain a password.
        prefix: The prefix of topics and Redis keys, and the name of the consumer group.
        partitions: The partition count of topics that orcast creates.
        security: Kafka's TLS and SASL settings.
        redis_credentials: The account and certificates for Redis.
        format: The encoding of produced messages: "avro" or "json".
        registry_url: The Schema Registry's URL, which may contain a password.
        registry_credentials: The account and certificates for the Schema Registry.
        schema_directory: A directory of other producers' .avsc files.
        retention_days: The retention of topics that orcast creates. None is unlimited.
        redis_sentinels: Sentinels, as comma-separated host:port. With them, the host in `redis` is a service name.
    """

    kafka: str
    redis: str | None = field(default=None, repr=False)
    prefix: str = DEFAULT_PREFIX
    partitions: int = DEFAULT_PARTITION_COUNT
    security: KafkaSecurity = field(default_factory=KafkaSecurity)
    redis_credentials: Credentials = field(default_factory=lambda: Credentials("ORCAST_REDIS"))
    format: str = "avro"
    registry_url: str | None = field(default=None, repr=False)
    registry_credentials: Credentials = field(default_factory=lambda: Credentials("ORCAST_SCHEMA_REGISTRY"))
    schema_directory: str | None = None
    retention_days: int | None = None
    redis_sentinels: str | None = None

    def __post_init__(self) -> None:
        # An invalid registry URL or schema directory must fail at start-up, where it cannot cause rejections.
        _ = self._serde

    @classmethod
    def from_environment(cls) -> "Connection":
        """Read the settings from the ORCAST_* variables.

        Raises:
            OrcastError: A variable is missing or invalid.
        """
        environment = StreamEnvironment.load()
        return cls(
            kafka=environment.kafka,
            redis=reveal_secret(environment.redis),
            prefix=environment.prefix,
            partitions=environment.partitions,
            security=KafkaSecurity.from_environment(environment),
            redis_credentials=Credentials.from_environment("ORCAST_REDIS"),
            format=environment.format,
            registry_url=reveal_secret(environment.schema_registry),
            registry_credentials=Credentials.from_environment("ORCAST_SCHEMA_REGISTRY"),
            schema_directory=environment.schemas,
            retention_days=environment.retention_days,
            redis_sentinels=environment.redis_sentinels,
        )

    @property
    def bootstrap_servers(self) -> list[str]:
        return [server.strip() for server in self.kafka.split(",")]

    def get_topic_name(self, name: str) -> str:
        """Return the full name of the topic `name`, with the deployment's prefix."""
        return f"{self.prefix}.{name}"

    def build_kafka_options(self) -> dict[str, Any]:
        """Return the keyword arguments for kafka-python's clients."""
        return self._build_client_options(is_async=False) | {"bootstrap_timeout_ms": _BOOTSTRAP_TIMEOUT_MS}

    def build_aiokafka_options(self) -> dict[str, Any]:
        """Return the keyword arguments for aiokafka's clients."""
        return self._build_client_options(is_async=True)

    def _build_client_options(self, *, is_async: bool) -> dict[str, Any]:
        return {
            "bootstrap_servers": self.bootstrap_servers,
            "client_id": "orcast",
            "connections_max_idle_ms": KAFKA_MAX_IDLE_MS,
            **self.security.build_client_options(is_async=is_async),
        }

    def build_redis_options(self) -> dict[str, Any]:
        """Return the keyword arguments for redis-py's `from_url`.

        Raises:
            OrcastError: ORCAST_REDIS is unset or invalid, or a certificate cannot be loaded.
        """
        return build_redis_options(self.redis or "", self.redis_credentials)

    @cached_property
    def _serde(self) -> MessageSerde:
        registry = SchemaRegistryClient(self.registry_url, self.registry_credentials) if self.registry_url else None
        schema_directory = Path(self.schema_directory) if self.schema_directory else None
        return MessageSerde(as_json=self.format == "json", registry=registry, schema_directory=schema_directory)

    def encode(self, topic: str, message: AnyMessage) -> bytes:
        """Encode `message` for `topic`, which has no prefix. Internal topics always use the native encoding."""
        if topic in INTERNAL_TOPICS:
            return avro.encode_message(message)
        return self._serde.encode(self.get_topic_name(topic), message)

    def decode(self, data: bytes, headers: Headers = None) -> AnyMessage:
        """Decode `data`, whose schema id may be in `headers`.

        Raises:
            OrcastError: The message is invalid, so a worker rejects it permanently.
            RegistryUnavailableError: Its schema cannot be fetched at present.
        """
        return self._serde.decode(prepend_schema_id(data, headers))

    def to_native_encoding(self, message: AnyMessage, data: bytes) -> bytes:
        """Return `message`, which was decoded from `data`, in the encoding of the state store and internal topics."""
        return data if self._serde.is_native_encoding(data) else avro.encode_message(message)
