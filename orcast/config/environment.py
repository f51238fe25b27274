"""Every ORCAST_* environment variable that orcast reads.

Names are case-sensitive, and an empty variable counts as unset. The variables are grouped by use, so that an invalid
Kafka setting cannot fail a command that needs only a pseudonym key. No error message contains a secret.
"""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from orcast.common.errors import OrcastError

DEFAULT_PREFIX = "orcast"
DEFAULT_PARTITION_COUNT = 4
DEFAULT_VITALDB_API = "https://api.vitaldb.net"

_HOST_AND_PORT_PATTERN = re.compile(r"(\[[\w:.]+\]|[\w.-]+):\d{1,5}")  # an IPv6 address is in brackets
_PREFIX_PATTERN = re.compile(r"[A-Za-z0-9._-]{1,200}")
_PARTITION_COUNT_RANGE = range(1, 129)
_RETENTION_DAYS_RANGE = range(4, 36_501)  # a state rebuild reads the last four days
_BOOLEAN_VALUES = {"true": True, "1": True, "false": False, "0": False}


class _Environment(BaseSettings):
    """A group of variables. A field `name` is read from the variable `<prefix>NAME`."""

    model_config = SettingsConfigDict(
        alias_generator=str.upper,
        case_sensitive=True,
        env_ignore_empty=True,
        env_prefix_target="all",
        frozen=True,
        hide_input_in_errors=True,
    )

    @classmethod
    def load(cls, prefix: str = "ORCAST_") -> Self:
        """Read and validate the variables whose names start with `prefix`.

        Raises:
            OrcastError: A value is invalid. The message names the first such variable.
        """
        try:
            return cls(_env_prefix=prefix)
        except ValidationError as error:
            detail = error.errors(include_input=False)[0]
            variable = prefix + str(detail["loc"][0]).upper()
            raise OrcastError(f"{variable} {detail['msg'].removeprefix('Value error, ')}") from None


class StreamEnvironment(_Environment):
    """The addresses, topic settings and message format of a deployment."""

    kafka: str = Field(default="", description="Kafka bootstrap servers, as comma-separated host:port. Required.")
    kafka_sasl: str | None = Field(default=None, description="PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER.")
    kafka_token_provider: str | None = Field(
        default=None, description="For OAUTHBEARER, a function that returns a current token, as module:function."
    )
    kafka_tls: bool | None = Field(
        default=None, description="true or false. Defaults to true if SASL or a certificate is configured."
    )
    redis: SecretStr | None = Field(default=None, description="The Redis URL: redis://, rediss:// or unix://.")
    redis_sentinels: str | None = Field(
        default=None, description="Sentinels, as comma-separated host:port. The host in ORCAST_REDIS names the service."
    )
    prefix: str = Field(default=DEFAULT_PREFIX, description="The prefix of topics, Redis keys and the consumer group.")
    partitions: int = Field(default=DEFAULT_PARTITION_COUNT, description="The partition count of new topics.")
    retention_days: int | None = Field(default=None, description="The retention of new topics. Unset is unlimited.")
    format: Literal["avro", "json"] = Field(default="avro", description="The encoding of produced messages.")
    schema_registry: SecretStr | None = Field(default=None, description="The URL of a Confluent Schema Registry.")
    schemas: str | None = Field(default=None, description="A directory of other producers' .avsc files.")

    @field_validator("kafka", "redis_sentinels")
    @classmethod
    def _validate_server_list(cls, value: str | None) -> str | None:
        if value is not None and not all(
            _HOST_AND_PORT_PATTERN.fullmatch(server.strip()) for server in value.split(",")
        ):
            # The value is not quoted, because a URL given by mistake may contain a password.
            raise ValueError("must be set to host:port, or a comma-separated list; see docs/reference/environment.md")
        return value

    @field_validator("kafka_sasl")
    @classmethod
    def _normalize_sasl_mechanism(cls, value: str | None) -> str | None:
        return value and value.upper()

    @field_validator("kafka_tls", mode="before")
    @classmethod
    def _parse_tls_flag(cls, value: str | None) -> bool | None:
        if value is not None and value.lower() not in _BOOLEAN_VALUES:
            raise ValueError(f"must be true or false; got {value!r}")
        return None if value is None else _BOOLEAN_VALUES[value.lower()]

    @field_validator("prefix")
    @classmethod
    def _validate_prefix(cls, value: str) -> str:
        if not _PREFIX_PATTERN.fullmatch(value):
            raise ValueError(f"must be at most 200 letters, digits, dots, dashes and underscores; got {value!r}")
        return value

    @field_validator("partitions", mode="before")
    @classmethod
    def _parse_partition_count(cls, value: str | int) -> int:
        return _parse_integer(str(value), _PARTITION_COUNT_RANGE)

    @field_validator("retention_days", mode="before")
    @classmethod
    def _parse_retention_days(cls, value: str | None) -> int | None:
        if value is None:
            return None
        return _parse_integer(value, _RETENTION_DAYS_RANGE, hint=", or unset for unlimited retention")

    @field_validator("format", mode="before")
    @classmethod
    def _parse_format(cls, value: str) -> str:
        if value.lower() not in ("avro", "json"):
            raise ValueError(f"must be avro or json; got {value!r}")
        return value.lower()


class CredentialsEnvironment(_Environment):
    """One server's credentials. Load it with the prefix ORCAST_KAFKA_, ORCAST_REDIS_ or ORCAST_SCHEMA_REGISTRY_."""

    username: str | None = Field(default=None, repr=False, description="The account name.")
    password: SecretStr | None = Field(default=None, description="The account's password.")
    password_file: Path | None = Field(default=None, description="A file that holds the password, if that is unset.")
    ca: str | None = Field(default=None, description="The PEM file of the server's CA. Defaults to the system's CAs.")
    cert: str | None = Field(default=None, description="The PEM file of a client certificate.")
    key: str | None = Field(default=None, description="The PEM file of the client certificate's unencrypted key.")

    def read_password(self) -> SecretStr | None:
        """Return `password` if set, or else the contents of `password_file` without the trailing newline."""
        if self.password is None and self.password_file:
            return SecretStr(self.password_file.read_text(encoding="utf-8-sig").rstrip("\r\n"))
        return self.password


class BoardEnvironment(_Environment):
    """The board's shared access tokens, and whether a proxy adds TLS."""

    read_token: SecretStr | None = Field(default=None, description="A bearer token with read access to every site.")
    write_token: SecretStr | None = Field(default=None, description="A bearer token with write access to every site.")
    records_token: SecretStr | None = Field(default=None, description="A bearer token that can only send records.")
    behind_tls_proxy: bool = Field(default=False, description="true allows plain HTTP beyond loopback.")


class ConnectorEnvironment(_Environment):
    """The keys and addresses that importers use."""

    pseudonym_key: SecretStr | None = Field(default=None, description="The key from which pseudonyms are derived.")
    notes_key: SecretStr | None = Field(default=None, description="The bearer token of the notes endpoint.")
    vitaldb_api: str = Field(default=DEFAULT_VITALDB_API, description="The base URL of the VitalDB API.")


def reveal_secret(secret: SecretStr | None) -> str | None:
    """Return the plain text of `secret`, or None if it is unset."""
    return None if secret is None else secret.get_secret_value()


def _parse_integer(text: str, allowed: range, hint: str = "") -> int:
    """Parse `text` as decimal digits only: pydantic's own parser also accepts "4.0" and "1_0"."""
    if not text.isdecimal() or int(text) not in allowed:
        raise ValueError(f"must be an integer from {allowed[0]} to {allowed[-1]:,}{hint}; got {text!r}")
    return int(text)
