"""TLS and credentials for Kafka, Redis and the Schema Registry. No error message contains a secret."""

import pkgutil
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import SplitResult, urlsplit

from pydantic import SecretStr

from orcast.common.errors import OrcastError
from orcast.config.environment import CredentialsEnvironment, StreamEnvironment, reveal_secret

SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")

# Azure Event Hubs drops a connection that is idle for 240 s, and rejects a request of over 1,046,528 bytes.
KAFKA_MAX_IDLE_MS = 180_000
KAFKA_MAX_REQUEST_BYTES = 1_040_000


@dataclass(frozen=True)
class Credentials:
    """One server's account and certificates. `variable_prefix`, such as ORCAST_KAFKA, names them in errors."""

    variable_prefix: str
    username: str | None = field(default=None, repr=False)
    password: SecretStr | None = field(default=None, repr=False)
    ca_path: str | None = None
    cert_path: str | None = None
    key_path: str | None = None

    @classmethod
    def from_environment(cls, variable_prefix: str) -> "Credentials":
        """Read the variables that start with `variable_prefix`, such as ORCAST_KAFKA_PASSWORD."""
        environment = CredentialsEnvironment.load(f"{variable_prefix}_")
        return cls(
            variable_prefix,
            username=environment.username,
            password=environment.read_password(),
            ca_path=environment.ca,
            cert_path=environment.cert,
            key_path=environment.key,
        )

    @property
    def has_certificates(self) -> bool:
        return bool(self.ca_path or self.cert_path or self.key_path)

    @cached_property
    def ssl_context(self) -> ssl.SSLContext:
        """A context that verifies the server's certificate and host name, against `ca_path` or the system's CAs."""
        with _translate_pem_errors(f"{self.variable_prefix}_CA"):
            context = ssl.create_default_context(cafile=self.ca_path)
        if self.cert_path or self.key_path:
            with _translate_pem_errors(f"{self.variable_prefix}_CERT and _KEY"):
                # Without a `password` argument, OpenSSL would prompt on the terminal for an encrypted key.
                context.load_cert_chain(self.cert_path or "", self.key_path, password="")
        return context

    def parse_url(self, url: str, plain_scheme: str, tls_scheme: str) -> SplitResult:
        """Parse a server's `url`.

        Raises:
            OrcastError: It has neither scheme, or certificates are set and it lacks `tls_scheme`.
        """
        parts = _split_url(url)
        if parts is None or parts.scheme not in (plain_scheme, tls_scheme):
            raise OrcastError(
                f"{self.variable_prefix} must be set to {plain_scheme}://host:port, or {tls_scheme}:// for TLS; "
                f"put a password that contains punctuation in {self.variable_prefix}_PASSWORD"
            )
        if self.has_certificates and parts.scheme != tls_scheme:
            raise OrcastError(f"{self.variable_prefix} must start with {tls_scheme}:// when certificates are set")
        return parts


@contextmanager
def _translate_pem_errors(variables: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise OrcastError(f"{variables}: the file is not PEM, or the key is encrypted or does not match") from None
    except OSError as error:
        raise OrcastError(f"{variables}: {error.strerror}") from None


def _split_url(url: str) -> SplitResult | None:
    """Parse `url`, or return None unless it unambiguously names a host."""
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return None
    # An unescaped "/", "?" or "#" in a password ends the authority early, leaving the "@" in a later component.
    has_stray_password = "@" in parts.path + parts.query + parts.fragment
    if not parts.hostname or port == 0 or has_stray_password:
        return None
    return parts


def _import_token_function(name: str | None) -> Callable[[], str]:
    try:
        function: Callable[[], str] = pkgutil.resolve_name(name or "")
    except (ImportError, AttributeError, ValueError) as error:
        raise OrcastError(f"ORCAST_KAFKA_TOKEN_PROVIDER must name a module:function for OAUTHBEARER: {error}") from None
    if not callable(function):
        raise OrcastError(f"ORCAST_KAFKA_TOKEN_PROVIDER must name a function; {name} is not callable")
    return function


@dataclass(frozen=True)
class KafkaSecurity:
    """Kafka's TLS and SASL settings. `sasl_mechanism` is None without SASL, and `fetch_token` without OAUTHBEARER."""

    credentials: Credentials = field(default_factory=lambda: Credentials("ORCAST_KAFKA"))
    sasl_mechanism: str | None = None
    uses_tls: bool = False
    fetch_token: Callable[[], str] | None = None

    @classmethod
    def from_environment(cls, environment: StreamEnvironment) -> "KafkaSecurity":
        """Read Kafka's credentials. SASL or a certificate enables TLS, unless `environment` disables it explicitly.

        Raises:
            OrcastError: The variables are incomplete or contradictory.
        """
        credentials = Credentials.from_environment("ORCAST_KAFKA")
        mechanism = environment.kafka_sasl
        fetch_token = None
        if mechanism == "OAUTHBEARER":
            fetch_token = _import_token_function(environment.kafka_token_provider)
        elif environment.kafka_token_provider:
            raise OrcastError("ORCAST_KAFKA_TOKEN_PROVIDER requires ORCAST_KAFKA_SASL=OAUTHBEARER")
        elif mechanism or credentials.username or credentials.password:
            if mechanism not in SASL_MECHANISMS:
                raise OrcastError(f"ORCAST_KAFKA_SASL must be set to one of {', '.join(SASL_MECHANISMS)}")
            if not (credentials.username and credentials.password):
                raise OrcastError("ORCAST_KAFKA_SASL requires ORCAST_KAFKA_USERNAME and ORCAST_KAFKA_PASSWORD")

        uses_tls = environment.kafka_tls
        if uses_tls is None:
            uses_tls = bool(mechanism) or credentials.has_certificates
        if credentials.has_certificates and not uses_tls:
            raise OrcastError("ORCAST_KAFKA_TLS must be true or unset when certificates are set; got false")
        return cls(credentials, mechanism, uses_tls, fetch_token)

    @property
    def ssl_context(self) -> ssl.SSLContext | None:
        return self.credentials.ssl_context if self.uses_tls else None

    def build_client_options(self, *, is_async: bool) -> dict[str, Any]:
        """Return the security options for aiokafka if `is_async`, and otherwise for kafka-python."""
        token_provider = None
        if self.fetch_token:
            from orcast.streams.backends.kafka import oauth  # It imports both clients, which is slow.

            token_provider = (oauth.AsyncTokenProvider if is_async else oauth.TokenProvider)(self.fetch_token)
        if self.sasl_mechanism:
            return {
                "security_protocol": "SASL_SSL" if self.uses_tls else "SASL_PLAINTEXT",
                "ssl_context": self.ssl_context,
                "sasl_mechanism": self.sasl_mechanism,
                "sasl_plain_username": self.credentials.username,
                "sasl_plain_password": reveal_secret(self.credentials.password),
                "sasl_oauth_token_provider": token_provider,
            }
        if self.uses_tls:
            return {"security_protocol": "SSL", "ssl_context": self.ssl_context}
        return {}

    def format_connection_hint(self) -> str:
        """List the settings that can cause a failed bootstrap, which kafka-python reports only as a timeout."""
        checks = ["that the broker is running at this address"]
        if self.uses_tls:
            checks.append(
                "the TLS certificates (ORCAST_KAFKA_CA, _CERT and _KEY; from Python 3.13, a CA needs key usage)"
            )
        else:
            checks.append("whether it requires TLS (ORCAST_KAFKA_TLS)")
        if self.sasl_mechanism:
            checks.append("the authentication settings (ORCAST_KAFKA_SASL, _USERNAME and _PASSWORD)")
        else:
            checks.append("whether it requires authentication (ORCAST_KAFKA_SASL)")
        return f"check {checks[0]}, {checks[1]}, and {checks[2]}; see docs/guides/kafka-security.md"


def build_redis_options(url: str, credentials: Credentials) -> dict[str, Any]:
    """Return the keyword arguments for redis-py's `from_url`, with certificate verification if `url` uses TLS."""
    password = reveal_secret(credentials.password)
    options: dict[str, Any] = {"url": url, "username": credentials.username, "password": password}
    if url.startswith("unix://") or credentials.parse_url(url, "redis", "rediss").scheme == "redis":
        return options
    _ = credentials.ssl_context  # report an invalid PEM file at start-up, before the first command
    return options | {
        "ssl_ca_certs": credentials.ca_path,
        "ssl_certfile": credentials.cert_path,
        "ssl_keyfile": credentials.key_path,
        "ssl_cert_reqs": "required",
        "ssl_check_hostname": True,
    }
