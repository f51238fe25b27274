"""The embedded backend: the message log and the state stores of one process, in one SQLite file."""
