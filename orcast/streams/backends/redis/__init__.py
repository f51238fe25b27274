"""The Redis backend: the state store, and the workers' shared settings and heartbeats."""
