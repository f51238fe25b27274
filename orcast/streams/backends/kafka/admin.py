"""Describes a deployment's Kafka topics, creates missing ones, and applies their retention."""

import logging
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource
from kafka.errors import (
    IncompatibleBrokerVersion,
    InvalidConfigurationError,
    KafkaError,
    NoError,
    PolicyViolationError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    UnsupportedVersionError,
)

from orcast.common.errors import OrcastError
from orcast.streams.backends.connection import Connection
from orcast.streams.backends.kafka import retention
from orcast.streams.topics import ALL_TOPICS, INPUT_TOPICS, TopicRouter

log = logging.getLogger(__name__)

_ACL_HINT = "docs/guides/kafka-security.md lists the ACLs that each command needs"
_TOPIC_READY_TIMEOUT_MS = 60_000


class TopicSettings(NamedTuple):
    """A topic's retention settings. `configs` is empty if the broker or the account lacks DescribeConfigs."""

    name: str
    configs: dict[str, str]


@contextmanager
def translate_kafka_errors(connection: Connection) -> Iterator[None]:
    """Convert kafka-python's errors to an `OrcastError` that names the broker and the settings to check."""
    try:
        yield
    except KafkaError as error:
        message = f"Kafka at {connection.kafka} (ORCAST_KAFKA): {error}"
        if "bootstrap" in str(error):
            message += f"; {connection.security.format_connection_hint()}"
        elif "Authorization" in str(error):
            message += f"; {_ACL_HINT}"
        raise OrcastError(message) from None


@contextmanager
def _open_admin_client(connection: Connection) -> Iterator[KafkaAdminClient]:
    with translate_kafka_errors(connection), closing(KafkaAdminClient(**connection.build_kafka_options())) as admin:
        yield admin


def ensure_topics(
    connection: Connection, required_topics: Collection[str] = ALL_TOPICS, *, for_writing: bool = True
) -> TopicRouter:
    """Create any missing topics, with the partition count of the existing input topics.

    An account may have access to only some topics, so an unusable topic that is not in `required_topics` raises an
    error only when a message is routed to it.

    Args:
        connection: The deployment.
        required_topics: The topics, without the prefix, that must be usable.
        for_writing: Treat a topic as unusable if it is compacted and must not be.

    Returns:
        A router with the actual partition counts.

    Raises:
        OrcastError: Kafka is unreachable, a required topic is unusable, or the partition counts differ.
    """
    with _open_admin_client(connection) as admin:
        metadata_by_topic = _describe_topics(admin, connection, ALL_TOPICS)
        errors = {
            name: f"this account may not use {connection.get_topic_name(name)}; {_ACL_HINT}"
            for name, metadata in metadata_by_topic.items()
            if metadata.error_code == TopicAuthorizationFailedError.errno
        }

        missing_topics = [
            name
            for name, metadata in metadata_by_topic.items()
            if metadata.error_code == UnknownTopicOrPartitionError.errno
        ]
        if missing_topics:
            existing_counts = filter(None, (metadata_by_topic[name].partition_count for name in INPUT_TOPICS))
            errors |= _create_topics(admin, connection, missing_topics, next(existing_counts, connection.partitions))

        usable_topics = [name for name in ALL_TOPICS if name not in errors]
        admin.wait_for_topics(
            [connection.get_topic_name(name) for name in usable_topics], timeout_ms=_TOPIC_READY_TIMEOUT_MS
        )
        partition_counts = {
            name: metadata.partition_count
            for name, metadata in _describe_topics(admin, connection, usable_topics).items()
        }
        if for_writing:
            errors |= _find_compaction_errors(admin, connection, usable_topics)

    router = TopicRouter(connection, partition_counts, errors)
    for name in required_topics:
        router.list_partitions(name)
    return router


def fetch_topic_settings(connection: Connection) -> list[TopicSettings]:
    """Return the retention settings of every topic of `connection`."""
    with _open_admin_client(connection) as admin:
        return _describe_topic_configs(admin, connection, ALL_TOPICS)


def apply_retention(connection: Connection) -> None:
    """Set the retention of existing topics to that of newly created ones."""
    target_configs = {
        name: retention.build_topic_configs(name, connection.retention_days) for name in retention.RETAINED_TOPICS
    }
    resources = [
        ConfigResource("topic", connection.get_topic_name(name), configs) for name, configs in target_configs.items()
    ]
    with _open_admin_client(connection) as admin:
        results = admin.alter_configs(resources, raise_on_unknown=False, incremental=True)["topic"]
        for topic, result in results.items():
            if result != "OK":
                raise OrcastError(f"Kafka failed to alter the configuration of {topic}: {result}; {_ACL_HINT}")
        # The change reaches the brokers shortly after the controller commits it.
        deadline = time.monotonic() + _TOPIC_READY_TIMEOUT_MS / 1000
        while (
            time.monotonic() < deadline
            and dict(_describe_topic_configs(admin, connection, target_configs)) != target_configs
        ):
            time.sleep(0.1)


class _TopicMetadata(NamedTuple):
    error_code: int
    partition_count: int


def _describe_topics(
    admin: KafkaAdminClient, connection: Connection, names: Collection[str]
) -> dict[str, _TopicMetadata]:
    """Describe topics by name, because a broker's listing omits those that the account cannot access."""
    short_names = {connection.get_topic_name(name): name for name in names}
    descriptions = admin.describe_topics(list(short_names)) if names else []
    return {
        short_names[topic["name"]]: _TopicMetadata(topic["error_code"], len(topic["partitions"]))
        for topic in descriptions
    }


def _create_topics(
    admin: KafkaAdminClient, connection: Connection, names: list[str], partition_count: int
) -> dict[str, str]:
    """Create the topics in `names`, and return an error message for each that could not be created."""
    short_names = {connection.get_topic_name(name): name for name in names}
    topic_specs = {
        topic: {
            "num_partitions": partition_count,
            "configs": retention.build_topic_configs(name, connection.retention_days),
        }
        for topic, name in short_names.items()
    }
    results = {result["name"]: result for result in admin.create_topics(topic_specs, raise_errors=False)["topics"]}
    # A managed broker can cap retention. Its default is then used, and the worker reports it if it is too short.
    rejected_specs = {
        topic: {"num_partitions": partition_count}
        for topic, result in results.items()
        if result["error_code"] in (PolicyViolationError.errno, InvalidConfigurationError.errno)
    }
    if rejected_specs:
        log.warning("Kafka rejected the retention of %s; using the broker's default", ", ".join(rejected_specs))
        results |= {
            result["name"]: result for result in admin.create_topics(rejected_specs, raise_errors=False)["topics"]
        }
    return {
        short_names[result["name"]]: f"Kafka failed to create {result['name']}: {result['error_message']}"
        for result in results.values()
        # Another process may be creating the same topics concurrently.
        if result["error_code"] not in (NoError.errno, TopicAlreadyExistsError.errno)
    }


def _describe_topic_configs(
    admin: KafkaAdminClient, connection: Connection, names: Collection[str]
) -> list[TopicSettings]:
    if not names:
        return []
    resources = [
        ConfigResource("topic", connection.get_topic_name(name), dict.fromkeys(retention.CONFIG_NAMES))
        for name in names
    ]
    try:
        descriptions = admin.describe_configs(resources, config_filter="all")["topic"]
    except (IncompatibleBrokerVersion, UnsupportedVersionError):
        return [TopicSettings(name, {}) for name in names]
    return [
        TopicSettings(
            name, {key: config["value"] for key, config in descriptions[connection.get_topic_name(name)].items()}
        )
        for name in names
    ]


def _find_compaction_errors(admin: KafkaAdminClient, connection: Connection, names: list[str]) -> dict[str, str]:
    non_compactable_topics = [name for name in names if name in retention.NON_COMPACTABLE_TOPICS]
    return {
        name: (
            f"{connection.get_topic_name(name)} is compacted, so Kafka would keep only the last message of each case "
            "or site; set its cleanup.policy to delete, as `orcast topics --apply` does"
        )
        for name, configs in _describe_topic_configs(admin, connection, non_compactable_topics)
        if retention.is_compacted(configs)
    }
