"""The worker process, which runs the stream processors on Kafka, with their state in Redis."""
