"""Message serialization: Avro and JSON."""
