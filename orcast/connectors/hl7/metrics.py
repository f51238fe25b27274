"""Prometheus metrics of the HL7 listener. deploy/alert-rules.yml has alerting rules for them."""

from prometheus_client import Counter, Gauge

_MESSAGES = Counter("orcast_hl7_messages", "Messages processed, by outcome", ["outcome"])
ACCEPTED_MESSAGES = _MESSAGES.labels("taken")
REJECTED_MESSAGES = _MESSAGES.labels("refused")
FAILED_MESSAGES = _MESSAGES.labels("failed")

_DROPPED_ENTRIES = Counter(
    "orcast_hl7_dropped_entries", "Acknowledged entries that were dropped without a matching case", ["cause"]
)
EXPIRED_ENTRIES = _DROPPED_ENTRIES.labels("expired")
OVERFLOWED_ENTRIES = _DROPPED_ENTRIES.labels("limit")

RECORDS = Counter("orcast_hl7_records", "Records that Kafka has confirmed")
SKIPPED_PARTS = Counter("orcast_hl7_left_out", "Parts of acknowledged messages that were unknown or unusable")
PENDING_ENTRIES = Gauge("orcast_hl7_waiting_entries", "Pending entries that have no case yet")
CONNECTIONS = Gauge("orcast_hl7_connections", "Open connections from senders")
READY = Gauge("orcast_hl7_ready", "1 if the listener can store messages")
