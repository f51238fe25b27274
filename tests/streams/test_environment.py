"""Reading the ORCAST_* variables. No test here opens a connection."""

import os

import pytest

from orcast.common.errors import OrcastError
from orcast.config.environment import BoardEnvironment, ConnectorEnvironment, reveal_secret
from orcast.streams.backends.connection import Connection

PASSWORD = "s3cret/@#,=pass"


@pytest.fixture(autouse=True)
def set_environment(monkeypatch):
    """Reset the ORCAST_* variables to a minimal valid set, and return a function that sets more."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"ORCAST_{name.upper()}", str(value))

    for name in [name for name in os.environ if name.startswith("ORCAST_")]:
        monkeypatch.delenv(name)
    set_variables(kafka="127.0.0.1:9092", redis="redis://127.0.0.1")
    return set_variables


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"kafka": ""}, "ORCAST_KAFKA must be set to host:port"),
        ({"kafka": f"orcast:{PASSWORD}@127.0.0.1:9092"}, "ORCAST_KAFKA must be set to host:port"),
        ({"kafka_password": PASSWORD}, "ORCAST_KAFKA_SASL"),
        ({"kafka_sasl": "plain"}, "ORCAST_KAFKA_USERNAME"),
        ({"kafka_sasl": "oauthbearer"}, "ORCAST_KAFKA_TOKEN_PROVIDER must name"),
        ({"redis_sentinels": "sentinel"}, "ORCAST_REDIS_SENTINELS must be set to host:port"),
        ({"kafka_ca": "missing.pem"}, "ORCAST_KAFKA_CA: No such file"),
        ({"kafka_ca": __file__}, "not PEM"),
        ({"kafka_ca": __file__, "kafka_tls": "false"}, "ORCAST_KAFKA_TLS must be true or unset"),
        ({"kafka_tls": "maybe"}, "ORCAST_KAFKA_TLS must be true or false"),
        ({"redis": f"redis://:{PASSWORD}@127.0.0.1"}, "ORCAST_REDIS_PASSWORD"),
        ({"redis_ca": __file__}, "rediss://"),
        ({"schema_registry": f"orcast:{PASSWORD}@127.0.0.1"}, "https://"),
        ({"format": "xml"}, "ORCAST_FORMAT must be avro or json"),
        ({"prefix": "a b"}, "ORCAST_PREFIX must be"),
        ({"partitions": "0"}, "ORCAST_PARTITIONS must be an integer from 1 to 128"),
        ({"partitions": "4.0"}, "ORCAST_PARTITIONS must be an integer"),
        ({"retention_days": "3"}, "ORCAST_RETENTION_DAYS must be an integer from 4"),
    ],
)
def test_invalid_variable_is_named_without_secret(set_environment, variables, message):
    set_environment(**variables)

    with pytest.raises(OrcastError, match=message) as error:
        connection = Connection.from_environment()
        connection.build_kafka_options()
        connection.build_redis_options()

    assert "s3cret" not in str(error.value)


def test_empty_variables_count_as_unset(set_environment):
    set_environment(prefix="", partitions="", retention_days="", format="", kafka_tls="", kafka_password="")

    assert Connection.from_environment() == Connection("127.0.0.1:9092", "redis://127.0.0.1")


def test_lower_case_variable_is_ignored(monkeypatch):
    monkeypatch.setenv("orcast_prefix", "other")

    assert Connection.from_environment().prefix == "orcast"


def test_sasl_enables_tls_by_default(set_environment):
    set_environment(kafka_sasl="plain", kafka_username="user", kafka_password=PASSWORD)

    options = Connection.from_environment().build_kafka_options()

    assert options["security_protocol"] == "SASL_SSL"
    assert options["ssl_context"].check_hostname


def test_password_file_is_read_without_trailing_newline(set_environment, tmp_path):
    (tmp_path / "password").write_text(f"{PASSWORD}\n")
    set_environment(kafka_sasl="plain", kafka_username="user", kafka_password_file=tmp_path / "password")

    assert Connection.from_environment().build_kafka_options()["sasl_plain_password"] == PASSWORD


def test_secret_is_hidden_from_repr(set_environment):
    set_environment(read_token=PASSWORD)

    environment = BoardEnvironment.load()

    assert "s3cret" not in repr(environment)
    assert reveal_secret(environment.read_token) == PASSWORD


def test_invalid_stream_variable_does_not_affect_other_groups(set_environment):
    set_environment(partitions="many", pseudonym_key="key")

    assert reveal_secret(ConnectorEnvironment.load().pseudonym_key) == "key"
