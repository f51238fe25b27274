"""The retention policy of the topics. Kafka's default silently deletes messages after one week."""

import math
from collections.abc import Mapping

from orcast.common.time import DAY
from orcast.streams.topics import (
    ALL_TOPICS,
    BOOKING_RETENTION_DAYS,
    BOOKING_TOPICS,
    INPUT_TOPICS,
    INTERNAL_TOPICS,
    MIN_CASES_RETENTION_DAYS,
)

# Case forecasts are most of the output volume and are not archived, so they keep the broker's default.
RETAINED_TOPICS = tuple(topic for topic in ALL_TOPICS if topic != "forecasts")
NON_COMPACTABLE_TOPICS = (*INPUT_TOPICS, *INTERNAL_TOPICS, "alerts")
CONFIG_NAMES = ("cleanup.policy", "retention.ms", "retention.bytes")

# Workers derive these topics from the input topics, so they need no unlimited retention.
_MAX_DAYS_BY_TOPIC = {"rooms": 30, "updates": 30, "forwarded": BOOKING_RETENTION_DAYS}
_UNLIMITED = "-1"
_MS_PER_DAY = int(DAY * 1000)


def compute_required_days(topic: str, retention_days: int | None) -> float:
    """Return the retention that `topic` needs, given ORCAST_RETENTION_DAYS. None means unlimited."""
    days = min(retention_days or math.inf, _MAX_DAYS_BY_TOPIC.get(topic, math.inf))
    if topic == "cases":
        return max(days, MIN_CASES_RETENTION_DAYS)
    return max(days, BOOKING_RETENTION_DAYS) if topic in BOOKING_TOPICS else days


def build_topic_configs(topic: str, retention_days: int | None) -> dict[str, str]:
    """Return explicit Kafka configs for `topic`, because a broker's defaults may compact it or limit its size."""
    if topic not in RETAINED_TOPICS:
        return {}
    days = compute_required_days(topic, retention_days)
    retention_ms = _UNLIMITED if days == math.inf else str(int(days) * _MS_PER_DAY)
    return {"cleanup.policy": "delete", "retention.ms": retention_ms, "retention.bytes": _UNLIMITED}


def is_compacted(topic_configs: Mapping[str, str]) -> bool:
    return "compact" in topic_configs.get("cleanup.policy", "")


def has_insufficient_retention(topic: str, topic_configs: Mapping[str, str], retention_days: int | None) -> bool:
    """Return whether `topic_configs` would delete messages sooner than those of a topic that orcast creates."""
    if topic not in RETAINED_TOPICS or not topic_configs:
        return False
    return (
        is_compacted(topic_configs)
        or _has_size_limit(topic_configs)
        or _parse_retention_days(topic_configs) < compute_required_days(topic, retention_days)
    )


def format_retention(topic_configs: Mapping[str, str]) -> str:
    """Describe the retention of `topic_configs` for the output of `orcast topics`."""
    if not topic_configs:
        return "unknown, as this account may not see its settings"
    if is_compacted(topic_configs):
        return "the last message of each key"
    days = _parse_retention_days(topic_configs)
    text = "for ever" if days == math.inf else f"{days:g} days"
    if _has_size_limit(topic_configs):
        text += f", up to {int(topic_configs['retention.bytes']):,} bytes a partition"
    return text


def _parse_retention_days(topic_configs: Mapping[str, str]) -> float:
    milliseconds = int(topic_configs["retention.ms"])
    return math.inf if milliseconds < 0 else milliseconds / _MS_PER_DAY


def _has_size_limit(topic_configs: Mapping[str, str]) -> bool:
    return int(topic_configs["retention.bytes"]) >= 0
