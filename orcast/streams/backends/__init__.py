"""The Kafka and Redis backends, and the connection settings that they share."""
