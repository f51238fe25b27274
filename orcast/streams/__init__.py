"""Stream processing: the client, the processors, their runtime, and the Kafka and Redis backends."""
