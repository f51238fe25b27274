"""The SQLite state store."""

import uuid
from collections.abc import AsyncIterator

from orcast.streams.backends.sqlite.database import Database
from orcast.streams.state import Checkpoint, FencedError, StateChanges, parse_checkpoint


class SqliteStateStore:
    """The `StateStore` for SQLite.

    Args:
        database: The file that also holds the log.
        processor_name: The `name` of the processor.
        partition: The partition number.
    """

    def __init__(self, database: Database, processor_name: str, partition: int = 0) -> None:
        self._database = database
        self._name = f"{processor_name}:{partition}"
        self._token = uuid.uuid4().hex

    async def claim_ownership(self) -> None:
        with self._database.open_transaction(is_durable=False) as connection:
            connection.execute(
                "INSERT INTO checkpoints (store, token) VALUES (?1, ?2) ON CONFLICT (store) DO UPDATE SET token = ?2",
                (self._name, self._token),
            )

    async def verify_ownership(self) -> None:
        if self._database.fetch_rows("SELECT token FROM checkpoints WHERE store = ?", self._name) != [(self._token,)]:
            raise FencedError(has_other_owner=True)

    async def load_checkpoint(self, initial_checkpoint: Checkpoint) -> Checkpoint:
        rows = self._database.fetch_rows("SELECT checkpoint FROM checkpoints WHERE store = ?", self._name)
        location = f"the checkpoint {self._name} in {self._database.path}"
        return parse_checkpoint(rows[0][0] if rows else None, initial_checkpoint, location, "Restore a backup")

    async def list_state_keys(self) -> list[str]:
        rows = self._database.fetch_rows("SELECT DISTINCT state_key FROM entries WHERE store = ?", self._name)
        return sorted(state_key for (state_key,) in rows)

    async def iter_entries(self) -> AsyncIterator[tuple[str, dict[str, bytes]]]:
        query = "SELECT field_name, value FROM entries WHERE store = ? AND state_key = ?"
        for state_key in await self.list_state_keys():
            yield state_key, dict(self._database.fetch_rows(query, self._name, state_key))

    async def write_state(self, checkpoint: Checkpoint, changes: StateChanges) -> None:
        rows = [(self._name, key, *field) for key, fields in changes.fields.items() for field in fields.items()]
        # If a power failure undoes this write, the task repeats the messages from the previous checkpoint.
        with self._database.open_transaction(is_durable=False) as connection:
            update = connection.execute(
                "UPDATE checkpoints SET checkpoint = ? WHERE store = ? AND token = ?",
                (checkpoint.model_dump_json(), self._name, self._token),
            )
            if not update.rowcount:
                raise FencedError(has_other_owner=True)
            connection.executemany(
                "DELETE FROM entries WHERE store = ? AND state_key = ?",
                [(self._name, key) for key in changes.deleted_keys],
            )
            connection.executemany(
                "INSERT INTO entries VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET value = ?4",
                rows,
            )
