"""Runs against a private Kafka with SASL, TLS and ACLs, a private Redis with TLS, and Confluent's clients."""

import json
import re
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from threading import Event
from types import SimpleNamespace

import httpx
import pytest
import trustme
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from cryptography.hazmat.primitives import serialization
from kafka import KafkaAdminClient
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ResourcePattern,
    ResourceType,
    UserScramCredentialUpsertion,
)
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.schemas.record_files import read_records, write_records
from orcast.schemas.records import CaseRecord, EventRecord
from orcast.schemas.rooms import Alert, RoomAction
from orcast.schemas.wire.avro_schemas import build_avro_schema
from orcast.services.archiver import run_archiver
from orcast.services.notifier import run_notifier
from orcast.streams import client
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka.log import KafkaLog
from orcast.streams.topics import ALL_TOPICS, INPUT_TOPICS
from tests.board.servers import run_server_command
from tests.builders import make_booking, make_event, make_medication, make_vitals, to_timestamp
from tests.notify.receivers import WebhookServer, write_notify_settings
from tests.streams import fake_registry
from tests.streams.fault_injection import write_atomically
from tests.streams.harness import REPOSITORY_ROOT, Deployment, LocalServers, wait_until

PASSWORD = "s3cret/@#,=pass"
RECORDS = [
    make_booking(room="OR 4", scheduled_minutes=240),
    make_event("anaesthesia_start", 175),
    make_medication("propofol", 176),
]
RECORDS += [make_vitals({"heart_rate": 70}, 177)]
BROKER_CONFIG = """
listeners=PLAINTEXT://127.0.0.1:{{port}},CONTROLLER://127.0.0.1:{{controller}},SASL_SSL://127.0.0.1:{sasl},SSL://127.0.0.1:{mutual}
advertised.listeners=PLAINTEXT://127.0.0.1:{{port}},SASL_SSL://127.0.0.1:{sasl},SSL://127.0.0.1:{mutual}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL
ssl.keystore.type=PEM
ssl.keystore.location={directory}/server.pem
ssl.truststore.type=PEM
ssl.truststore.location={directory}/ca.pem
listener.name.ssl.ssl.client.auth=required
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:orcast
ssl.principal.mapping.rules=RULE:^.*$/orcast/
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER
listener.name.sasl_ssl.oauthbearer.sasl.jaas.config={security}.oauthbearer.OAuthBearerLoginModule required \
    unsecuredLoginStringClaim_sub="broker";
listener.name.sasl_ssl.plain.sasl.jaas.config={security}.plain.PlainLoginModule required {users};
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={security}.scram.ScramLoginModule required;
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={security}.scram.ScramLoginModule required;
"""
REDIS_CONFIG = """
requirepass "{password}"
tls-port {redis}
tls-cert-file {directory}/server.pem
tls-key-file {directory}/server.pem
tls-ca-cert-file {directory}/ca.pem
"""


def parse_documented_acls():
    """Parse the ACL table in the docs into topics by command and operation."""
    section = (
        (REPOSITORY_ROOT / "docs" / "guides" / "kafka-security.md")
        .read_text()
        .partition("### Least privilege")[2]
        .partition("\n## ")[0]
    )
    acls_by_user = {}
    for user, *cells in re.findall(r"^\| `(\w+)[^|]*\|([^|]*)\|([^|]*)\|$", section, re.MULTILINE):
        topics = [re.findall(r"\w+", cell.replace("The inputs", " ".join(INPUT_TOPICS))) for cell in cells]
        topics = [[word for word in words if word in ALL_TOPICS] for words in topics]
        acls_by_user[user] = dict(zip((ACLOperation.READ, ACLOperation.WRITE), topics, strict=True))
    return acls_by_user


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def secured_servers(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("secured"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    trustme.CA().cert_pem.write_to_path(directory / "untrusted.pem")
    for name, subject in (("server", "127.0.0.1"), ("client", "client.test")):
        certificate = authority.issue_cert(subject)
        # Kafka reads only PKCS 8 keys.
        key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        (directory / f"{name}.pem").write_bytes(key + certificate.cert_chain_pems[0].bytes())
    parameters = {name: find_free_port() for name in ("sasl", "mutual", "redis")} | {
        "directory": directory,
        "password": PASSWORD,
    }
    parameters["users"] = " ".join(f'user_{user}="{PASSWORD}"' for user in ("orcast", *parse_documented_acls()))
    for name, extra in (("kafka", BROKER_CONFIG), ("redis", REDIS_CONFIG)):
        (directory / name).mkdir()
        (directory / name / "extra").write_text(extra.format(security="org.apache.kafka.common.security", **parameters))
    servers = LocalServers(directory)
    try:
        with closing(KafkaAdminClient(bootstrap_servers=servers.run_command("start")["kafka"])) as admin:
            for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512"):
                admin.alter_user_scram_credentials([UserScramCredentialUpsertion("orcast", mechanism, PASSWORD)])
        yield SimpleNamespace(**parameters)
    finally:
        servers.run_command("stop")


@pytest.fixture
def set_environment(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"ORCAST_{name.upper()}", str(value))

    return set_variables


@pytest.fixture
def secured_cluster(secured_servers, set_environment):
    ca, identity = secured_servers.directory / "ca.pem", secured_servers.directory / "client.pem"
    set_environment(kafka=f"127.0.0.1:{secured_servers.sasl}", kafka_ca=ca, partitions=1)
    set_environment(kafka_sasl="SCRAM-SHA-512", kafka_username="orcast", kafka_password=PASSWORD)
    set_environment(
        redis=f"rediss://127.0.0.1:{secured_servers.redis}/0", redis_password=PASSWORD, redis_ca=ca, redis_cert=identity
    )
    return secured_servers


@pytest.mark.services
def test_confluent_clients_interoperate_with_secured_worker(secured_cluster, set_environment, small_model, tmp_path):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(secured_cluster.directory / "server.pem")
    ca = str(secured_cluster.directory / "ca.pem")
    options = {
        "bootstrap.servers": f"127.0.0.1:{secured_cluster.sasl}",
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": ca,
    }
    options |= {"sasl.mechanism": "PLAIN", "sasl.username": "orcast", "sasl.password": PASSWORD}
    with fake_registry.serve_registry(tls) as server:
        set_environment(schema_registry=server.url, schema_registry_ca=ca)
        set_environment(schema_registry_username=fake_registry.USER, schema_registry_password=fake_registry.PASSWORD)
        login = f"{fake_registry.USER}:{fake_registry.PASSWORD}"
        schemas = SchemaRegistryClient({"url": server.url, "ssl.ca.location": ca, "basic.auth.user.info": login})
        with closing(Deployment(tmp_path, small_model)) as deployment:
            connection = deployment.connection
            deployment.redis = Redis.from_url(**connection.build_redis_options())
            worker, producer = deployment.start_instrumented_worker(), Producer(options)
            with client.Producer(connection) as orcast_producer:
                for record in RECORDS:
                    topic, schema = (
                        connection.get_topic_name(orcast_producer.topics.build_record(record).topic),
                        build_avro_schema(type(record)),
                    )
                    schema["fields"].append({"name": "newer", "type": "string", "default": "field"})
                    context = SerializationContext(topic, MessageField.VALUE)
                    value = AvroSerializer(schemas, json.dumps(schema))(record.model_dump(), context)
                    producer.produce(topic, value, record.case_id)
                assert producer.flush(60) == 0
                orcast_producer.mark(to_utc_datetime(to_timestamp(179)))
            worker.wait_until_ready()
            deployment.wait_for_clock(to_timestamp(179))
            with closing(Consumer(options | {"group.id": "confluent-consumer"})) as consumer:
                consumer.assign([TopicPartition(connection.get_topic_name("alerts"), 0, 0)])
                raw = wait_until(lambda: consumer.poll(1), "an alert")
            alert = AvroDeserializer(schemas)(raw.value(), SerializationContext(raw.topic(), MessageField.VALUE))
            assert (alert["room"], alert["state"]) == ("OR 4", "raised")
            assert Alert(**alert) == deployment.read_messages("alerts")[0]
            assert deployment.read_messages("rejected") == []
            assert deployment.list_redis_keys()
            assert "s3cret" not in worker.log + repr(connection)


@pytest.mark.services
def test_worker_authenticates_with_oauth_token(secured_cluster, set_environment, small_model, tmp_path):
    set_environment(kafka_sasl="OAUTHBEARER", kafka_token_provider="tests.streams.helpers:create_unsigned_token")
    with closing(Deployment(tmp_path, small_model)) as deployment, client.Producer(deployment.connection) as producer:
        deployment.redis = Redis.from_url(**deployment.connection.build_redis_options())
        deployment.start_instrumented_worker()
        producer.send(*RECORDS)
        producer.mark(to_utc_datetime(to_timestamp(178)))
        deployment.wait_for_clock(to_timestamp(178))

        assert deployment.read_messages("forecasts")


@pytest.mark.services
@pytest.mark.parametrize("auth_method", ["PLAIN", "SCRAM-SHA-256", "certificate"])
def test_json_round_trips_with_each_authentication_method(
    orcast, secured_cluster, set_environment, tmp_path, auth_method
):
    set_environment(kafka_sasl=auth_method, prefix=f"json-{auth_method}", format="json")
    if auth_method == "certificate":
        set_environment(
            kafka=f"127.0.0.1:{secured_cluster.mutual}", kafka_cert=secured_cluster.directory / "client.pem"
        )
        set_environment(kafka_sasl="", kafka_username="", kafka_password="")
    write_records(tmp_path / "sent.jsonl", RECORDS)
    orcast("publish", tmp_path / "sent.jsonl")
    with client.Producer() as producer:
        producer.send_encoded([("events", 0, None, b"nonsense")])
    assert "Skipped" in orcast("export", "--out", tmp_path / "saved.jsonl").output
    assert sorted(read_records(tmp_path / "saved.jsonl"), key=lambda record: record.documented_at) == RECORDS
    with closing(client.Subscription("cases", from_start=True)) as subscription:
        values = [json.loads(raw.value) for raw in wait_until(lambda: subscription.poll_raw(1), "a booking")]
    assert [value["room"] for value in values if value["kind"] == "case"] == ["OR 4"]


@pytest.fixture
def webhooks():
    with closing(WebhookServer()) as server:
        yield server


def grant_documented_acls(connection):
    def build_allow_acl(user, operation, resource_type, name):
        return ACL(f"User:{user}", "*", operation, ACLPermissionType.ALLOW, ResourcePattern(resource_type, name))

    acls = [
        build_allow_acl(user, operation, ResourceType.TOPIC, connection.get_topic_name(topic))
        for user, topics_by_operation in parse_documented_acls().items()
        for operation, topics in topics_by_operation.items()
        for topic in topics
    ]
    acls.append(build_allow_acl("worker", ACLOperation.READ, ResourceType.GROUP, connection.prefix))
    with closing(KafkaAdminClient(**connection.build_kafka_options())) as admin:
        assert not admin.create_acls(acls)["failed"]


@pytest.mark.services
def test_each_command_works_with_documented_acls(
    orcast, secured_cluster, set_environment, small_model, tmp_path, webhooks
):
    untested_users = set(parse_documented_acls())

    def switch_user(user):
        set_environment(kafka_sasl="PLAIN", kafka_username=user)
        untested_users.discard(user)

    with closing(Deployment(tmp_path, small_model)) as deployment:
        connection = deployment.connection
        deployment.redis = Redis.from_url(**connection.build_redis_options())
        set_environment(prefix=connection.prefix)
        orcast("topics")
        grant_documented_acls(connection)

        now = to_utc_datetime(time.time())
        deployment.settings_path.write_text(
            f'[sites.main]\ntimezone = "UTC"\nshift_ends = ["{now + timedelta(minutes=30):%H:%M}"]\n'
        )
        common_fields = {"case_id": "c", "documented_at": now - timedelta(minutes=5)}
        records = [CaseRecord(room="OR 4", scheduled_minutes=400, **common_fields)]
        records.append(
            EventRecord(name="anaesthesia_start", occurred_at=common_fields["documented_at"], **common_fields)
        )
        write_records(tmp_path / "sent.jsonl", records)
        switch_user("publish")
        orcast("publish", tmp_path / "sent.jsonl")
        switch_user("listen")
        with client.Producer(required_topics=INPUT_TOPICS) as producer:
            producer.send_encoded([("events", 0, None, b"nonsense")])
            with pytest.raises(OrcastError, match=r"may not use \S+updates"):
                producer.send(RoomAction(site="main", as_of=now, action="closed", room="OR 4"))

        # On the wall clock, the worker also reads the alerts topic.
        switch_user("worker")
        write_atomically(tmp_path / "shift", str(55 - time.time() % 60))
        worker = deployment.start_instrumented_worker("wall").wait_until_ready()
        write_atomically(tmp_path / "shift", str(65 - now.timestamp() % 60 + 60))
        wait_until(
            lambda: deployment.read_messages("alerts") and deployment.count_uncommitted_offsets() == 0, "an alert"
        )
        assert not worker.find_events("A commit failed")
        assert worker.terminate() == 0

        switch_user("subscribe")
        assert "OR 4" in orcast("subscribe", "alerts", "--from-start", "--until-idle", 0).stdout
        assert "may not use" in orcast("subscribe", "updates", fails=True).output
        switch_user("export")
        assert "Wrote 2 records" in orcast("export", "--out", tmp_path / "saved.jsonl").output
        switch_user("resend")
        assert "Sent 1 messages" in orcast("resend").output
        switch_user("archive")
        run_archiver(KafkaLog(), Event(), tmp_path / "archive", None, once=True, on_progress=print)
        assert list((tmp_path / "archive").rglob("*alerts*"))

        switch_user("notes")
        with client.Producer() as producer:
            producer.send(*client.subscribe("cases", from_start=True, until_end=True))

        switch_user("notify")
        config = write_notify_settings(tmp_path, {"desk": webhooks.get_url("desk")}, '[[notify.routes]]\nto = ["desk"]')
        stop = Event()
        with ThreadPoolExecutor() as pool:
            notifier_future = pool.submit(run_notifier, KafkaLog(), stop, config, tmp_path / "notify.json", print)
            try:
                wait_until(lambda: notifier_future.done() or webhooks.get_messages("desk"), "the notification")
            finally:
                stop.set()
            notifier_future.result()

        switch_user("board")
        with run_server_command(
            "board", "--config", deployment.settings_path, environment=deployment.environment
        ) as url:
            [alert, *_] = httpx.get(f"{url}api/alerts", trust_env=False).json()
            acknowledgement = {"action": "acknowledge", "alert_id": alert["id"]}
            httpx.post(f"{url}api/actions", json=acknowledgement, trust_env=False).raise_for_status()
            estimate = {"case_id": "c", "minutes": 20}
            httpx.post(f"{url}api/estimates", json=estimate, trust_env=False).raise_for_status()
    assert not untested_users


@pytest.fixture
def short_bootstrap_timeout(monkeypatch):
    monkeypatch.setattr("orcast.streams.backends.connection._BOOTSTRAP_TIMEOUT_MS", 3_000)


@pytest.mark.services
@pytest.mark.usefixtures("secured_cluster", "short_bootstrap_timeout")
def test_wrong_kafka_password_error_names_authentication_settings(orcast, set_environment, tmp_path, caplog):
    set_environment(kafka_password="wr0ng")

    output = orcast("export", "--out", tmp_path / "out", fails=True).output

    assert "authentication settings (ORCAST_KAFKA_SASL" in output
    assert "wr0ng" not in output + caplog.text
    assert "s3cret" not in output + caplog.text


@pytest.mark.services
@pytest.mark.usefixtures("short_bootstrap_timeout")
def test_untrusted_kafka_certificate_error_names_ca_setting(orcast, secured_cluster, set_environment, tmp_path, caplog):
    set_environment(kafka_ca=secured_cluster.directory / "untrusted.pem")

    output = orcast("export", "--out", tmp_path / "out", fails=True).output

    assert "ORCAST_KAFKA_CA" in output
    assert "s3cret" not in output + caplog.text


@pytest.mark.services
@pytest.mark.parametrize("cause", ["password", "certificate"])
def test_redis_connection_fails_with_invalid_credentials(secured_cluster, caplog, cause):
    untrusted_ca = str(secured_cluster.directory / "untrusted.pem")
    overrides = {"password": "wr0ng"} if cause == "password" else {"ssl_ca_certs": untrusted_ca}
    options = Connection.from_environment().build_redis_options() | overrides

    with pytest.raises(RedisError, match=cause):
        Redis.from_url(**options, retry=Retry(NoBackoff(), 0)).ping()

    assert "wr0ng" not in caplog.text
    assert "s3cret" not in caplog.text
