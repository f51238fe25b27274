"""The Kafka backend: topic administration, serialization, direct reads and the Faust consumer."""
