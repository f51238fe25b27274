"""The archive: the messages of the Kafka topics, stored in daily files."""
