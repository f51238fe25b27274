"""The `orcast serve` process, which runs every live component on the SQLite backend."""
