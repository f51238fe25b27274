"""The SQLite store for the state that persists between messages.

It survives a restart, and several listeners can share it. Table and column names are part of the file format, which
`migrations` defines.
"""

import json
import secrets
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from orcast.common.errors import OrcastError
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.time import MINUTE
from orcast.connectors.hl7.identifiers import (
    Location,
    LocationDetails,
    PatientIdentifiers,
    deserialize_patient,
    normalize_room_name,
)
from orcast.connectors.hl7.migrations import SCHEMA_VERSION, migrate_schema

MAX_PENDING_ENTRIES = 500_000

_LOCK_TIMEOUT_SECONDS = 60
_MAX_CODE_POINT = chr(0x10FFFF)
_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA foreign_keys = ON;
PRAGMA cache_size = -32000; -- KiB
PRAGMA temp_store = MEMORY; -- for savepoints
"""
_CASE_COLUMNS = "id, placer, filler, room, start, stop, due, booked, expires, cancelled, patient"


class PendingEntry(NamedTuple):
    """An acknowledged entry that has no case yet."""

    location: Location | None
    patient: PatientIdentifiers
    draft_json: str


class PendingEntryStore:
    """The pending entries (table `held`), indexed by room label and by each patient number (table `held_under`)."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def add_entry(self, entry: PendingEntry, kind: str, occurred_at: float, expires_at: float) -> int:
        """Insert `entry` of record type `kind`, and return its id. Times are epoch seconds."""
        row = (json.dumps(entry.location), json.dumps(entry.patient), occurred_at, expires_at, entry.draft_json)
        entry_id = self._connection.execute("INSERT INTO held VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid or 0
        keys = {identifier.number for identifier in entry.patient}
        if entry.location:
            keys.add(entry.location.label)
        rows = [(key, occurred_at, entry_id, kind) for key in keys]
        self._connection.executemany("INSERT INTO held_under VALUES (?, ?, ?, ?)", rows)
        return entry_id

    def find_entries(
        self, keys: list[str], kinds: Collection[str], since: float, until: float
    ) -> dict[int, PendingEntry]:
        """Return the entries of `kinds` from `since` to `until` under any of `keys`, by id in arrival order."""
        query = """SELECT number, location, patient, draft FROM held WHERE number IN (
            SELECT number FROM held_under
            WHERE key IN (SELECT value FROM json_each(?)) AND kind IN (SELECT value FROM json_each(?))
            AND occurred BETWEEN ? AND ?
        ) ORDER BY number"""
        rows = self._connection.execute(query, (json.dumps(keys), json.dumps(list(kinds)), since, until))
        return {
            entry_id: PendingEntry(_deserialize_location(location), deserialize_patient(patient), draft)
            for entry_id, location, patient, draft in rows
        }

    def remove_entry(self, entry_id: int) -> None:
        self._connection.execute("DELETE FROM held WHERE number = ?", [entry_id])

    def delete_overflow(self, newest_id: int) -> int:
        """Delete the entries at least `MAX_PENDING_ENTRIES` ids before `newest_id`, and return their count."""
        cursor = self._connection.execute("DELETE FROM held WHERE number <= ?", [newest_id - MAX_PENDING_ENTRIES])
        return cursor.rowcount

    def delete_expired(self, now: float) -> int:
        """Delete the entries that expired before `now` (epoch seconds), and return their count."""
        return self._connection.execute("DELETE FROM held WHERE expires < ?", [now]).rowcount

    def count_entries(self) -> int:
        return int(self._connection.execute("SELECT count(*) FROM held").fetchone()[0])


def _deserialize_location(location_json: str) -> Location | None:
    parts = from_json(location_json)
    if parts is None:
        return None
    location = Location(*parts)
    return location._replace(details=LocationDetails(*location.details))


class BookingField(NamedTuple):
    """A booking field's value (None if deleted), and the time in epoch seconds of the message that set it."""

    value: Any
    version_time: float


@dataclass(slots=True)
class StoredCase:
    """A row of the `cases` table, without the booking fields. Attributes are in the order of `_CASE_COLUMNS`.

    Times are epoch seconds.

    Attributes:
        id: The case id.
        placer_id: SCH-1.
        filler_id: SCH-2.
        room_key: The key of a `StoredRoom`.
        start: The time of the earliest opening milestone.
        stop: The time of the latest stop milestone.
        scheduled_start: The booked start time.
        booking_documented_at: The documentation time of the last booking record.
        expires_at: When the row may be deleted.
        is_cancelled: Whether the booking is cancelled.
        patient: The hashed patient identifiers.
    """

    id: str
    placer_id: str | None = None
    filler_id: str | None = None
    room_key: str | None = None
    start: float | None = None
    stop: float | None = None
    scheduled_start: float | None = None
    booking_documented_at: float | None = None
    expires_at: float = 0.0
    is_cancelled: bool = False
    patient: PatientIdentifiers = ()

    @property
    def end(self) -> float:
        """`stop`, or the latest possible stop time if there is none yet."""
        return self.stop or (self.start or 0) + MAX_CASE_MINUTES * MINUTE


class StoredRoom(NamedTuple):
    """A room that appears in a booking. `name` is the name in records, and is unique within `site`."""

    key: str
    site: str
    name: str
    label: str
    details: LocationDetails


class StoredEntry(NamedTuple):
    """The latest record of an event or dose, and its version time. None means the record's documentation time."""

    record_json: str
    version_time: float | None


class StoredFrame(NamedTuple):
    """The readings of a frame that are not withdrawn, and the rank of each one's source, by signal."""

    id: str
    documented_at: float
    values: dict[str, float]
    ranks: dict[str, int]


class Hl7StateStore:
    """Stores message digests, rooms, cases, their entries and frames, and pending entries.

    Args:
        path: The SQLite file, which is created or migrated as needed. If None, the store is temporary.

    Attributes:
        pending: The entries that have no case yet.
        salt: The random salt of this store, for patient hashes and message digests.

    Raises:
        OrcastError: The file is not a usable database, or has a newer schema version.
    """

    def __init__(self, path: Path | None = None) -> None:
        # Every reading looks up its room and its patient's cases, so these are cached within a transaction.
        self._rooms_by_label: dict[tuple[str, str], list[StoredRoom]] = {}
        self._cases_by_number: dict[str, list[StoredCase]] = {}
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
        try:
            self._connection = sqlite3.connect(
                path or "", timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._connection.executescript(_PRAGMAS)
            with self.open_transaction():
                [version] = self._fetch_row("PRAGMA user_version")
                if version > SCHEMA_VERSION:
                    raise OrcastError(
                        f"{path} has schema version {version}, from a newer release of orcast; "
                        f"expected at most {SCHEMA_VERSION}"
                    )
                migrate_schema(self._connection, version)
                insert_salt = "INSERT INTO salt SELECT ? WHERE NOT EXISTS (SELECT 1 FROM salt)"
                self._connection.execute(insert_salt, [secrets.token_hex()])
            self.pending = PendingEntryStore(self._connection)
            self.salt: str = self._fetch_row("SELECT text FROM salt")[0]
        except sqlite3.Error as error:
            raise OrcastError(f"{path} can't be used as the listener's state: {error}") from None

    def close(self) -> None:
        self._connection.close()

    def _fetch_row(self, query: str, *values: object) -> Any:
        return self._connection.execute(query, values).fetchone()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Open a write transaction, which is committed durably on exit and rolled back on an exception."""
        self._connection.execute("BEGIN IMMEDIATE")
        self._clear_caches()  # another listener may have written to the file
        with self._connection:
            yield

    @contextmanager
    def open_savepoint(self) -> Iterator[None]:
        """Open a nested transaction, which is rolled back on an exception without affecting the outer one."""
        self._connection.execute("SAVEPOINT part")
        try:
            yield
        except BaseException:
            self._connection.execute("ROLLBACK TO part")
            self._clear_caches()
            raise
        finally:
            self._connection.execute("RELEASE part")

    def _clear_caches(self) -> None:
        self._rooms_by_label.clear()
        self._cases_by_number.clear()

    def register_message(self, digest: bytes, expires_at: float) -> bool:
        """Store a message `digest` until `expires_at`. Return False if it is a duplicate."""
        cursor = self._connection.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (digest, expires_at))
        return cursor.rowcount > 0

    def delete_expired(self, now: float) -> int:
        """Delete all rows that expired before `now` (epoch seconds). Return the count of pending entries among them."""
        self._clear_caches()
        self._connection.execute("DELETE FROM entries WHERE case_id IN (SELECT id FROM cases WHERE expires < ?)", [now])
        for table in ("seen", "cases", "frames"):
            self._connection.execute(f"DELETE FROM {table} WHERE expires < ?", [now])
        return self.pending.delete_expired(now)

    # Rooms

    def _select_rooms(self, condition: str, *values: object) -> list[StoredRoom]:
        rows = self._connection.execute(f"SELECT key, site, name, label, details FROM rooms WHERE {condition}", values)
        return [
            StoredRoom(key, site, name, label, _deserialize_details(details))
            for key, site, name, label, details in rows
        ]

    def get_room(self, key: str | None) -> StoredRoom | None:
        return next(iter(self._select_rooms("key = ?", key)), None)

    def find_room_by_name(self, site: str, name: str) -> StoredRoom | None:
        """Find the room of `site` whose name in records equals `name` after normalization."""
        return next(iter(self._select_rooms("site = ? AND name_label = ?", site, normalize_room_name(name))), None)

    def find_rooms_by_label(self, site: str, label: str) -> list[StoredRoom]:
        """Find the rooms of `site` whose booked location has the normalized `label`."""
        rooms = self._rooms_by_label.get((site, label)) or self._select_rooms("site = ? AND label = ?", site, label)
        if rooms:
            self._rooms_by_label[site, label] = rooms
        return rooms

    def save_room(self, room: StoredRoom) -> None:
        row = (room.key, room.site, room.name, room.label, json.dumps(room.details), normalize_room_name(room.name))
        self._connection.execute("REPLACE INTO rooms VALUES (?, ?, ?, ?, ?, ?)", row)
        self._rooms_by_label.clear()

    # Cases

    def _select_cases(self, condition: str, *values: object) -> list[StoredCase]:
        cases = []
        rows = self._connection.execute(f"SELECT {_CASE_COLUMNS} FROM cases WHERE {condition}", values)
        for *columns, patient in rows:
            case = StoredCase(*columns)
            case.patient = deserialize_patient(patient)
            cases.append(case)
        return cases

    def _select_first_case(self, condition: str, *values: object) -> StoredCase | None:
        return next(iter(self._select_cases(f"{condition} LIMIT 1", *values)), None)

    def get_case(self, case_id: str) -> StoredCase | None:
        return self._select_first_case("id = ?", case_id)

    def find_case_by_appointment(self, placer_id: str, filler_id: str) -> StoredCase | None:
        """Find the case with either appointment id. A message may carry only one of the two; the other is ""."""
        if filler_id:
            case = self._select_first_case("filler = ?1 OR id = ?1", filler_id)
            return case or self._select_first_case("placer = ? AND filler IS NULL", placer_id)
        return self._select_first_case("placer = ? ORDER BY booked DESC", placer_id) or self.get_case(placer_id)

    def find_latest_case_in_room(self, room_key: str, timestamp: float) -> StoredCase | None:
        """Find the last case that started in `room_key` at or before `timestamp`."""
        return self._select_first_case("room = ? AND start <= ? ORDER BY start DESC", room_key, timestamp)

    def find_cases_by_patient(self, patient: PatientIdentifiers) -> list[StoredCase]:
        """Find the cases whose patient shares any number with `patient`."""
        cases = {}
        for number, _, _ in patient:
            if number not in self._cases_by_number:
                condition = "id IN (SELECT case_id FROM patients WHERE number = ?)"
                self._cases_by_number[number] = self._select_cases(condition, number)
            for case in self._cases_by_number[number]:
                cases[case.id] = case
        return list(cases.values())

    def save_case(self, case: StoredCase) -> None:
        """Insert or update `case`, and its rows in the patient index."""
        identifiers = (case.id, case.placer_id, case.filler_id, case.room_key)
        times = (case.start, case.stop, case.scheduled_start, case.booking_documented_at, case.expires_at)
        values = (*identifiers, *times, case.is_cancelled, json.dumps(case.patient))
        columns = f"({_CASE_COLUMNS})"
        placeholders = f"({', '.join('?' * len(values))})"
        self._connection.execute(
            f"INSERT INTO cases {columns} VALUES {placeholders} "
            f"ON CONFLICT (id) DO UPDATE SET {columns} = {placeholders}",
            values * 2,
        )
        query = "SELECT number FROM patients WHERE case_id = ?"
        previous_numbers = {number for (number,) in self._connection.execute(query, [case.id])}
        numbers = {identifier.number for identifier in case.patient}
        if numbers != previous_numbers:
            self._connection.execute("DELETE FROM patients WHERE case_id = ?", [case.id])
            self._connection.executemany(
                "INSERT INTO patients VALUES (?, ?)", [(number, case.id) for number in numbers]
            )
        for number in numbers | previous_numbers:
            self._cases_by_number.pop(number, None)

    def load_booking(self, case_id: str) -> dict[str, BookingField]:
        """Load the booking fields of `case_id` by name, or {} for an unknown case."""
        row = self._fetch_row("SELECT fields FROM cases WHERE id = ? AND fields IS NOT NULL", case_id)
        return {name: BookingField(*stored) for name, stored in from_json(row[0]).items()} if row else {}

    def save_booking(self, case_id: str, fields: dict[str, BookingField]) -> None:
        """Store the booking `fields` of a case that is already saved."""
        self._connection.execute("UPDATE cases SET fields = ? WHERE id = ?", (to_json(fields).decode(), case_id))

    # Events and doses

    def load_entries(self, case_id: str, prefix: str) -> dict[str, StoredEntry]:
        """Load the events and doses of `case_id` whose keys start with `prefix`, by key."""
        query = "SELECT id, record, dated FROM entries WHERE case_id = ? AND id >= ? AND id < ?"
        rows = self._connection.execute(query, (case_id, prefix, prefix + _MAX_CODE_POINT))
        return {key: StoredEntry(record, version_time) for key, record, version_time in rows}

    def save_entry(self, case_id: str, key: str, entry: StoredEntry) -> None:
        self._connection.execute("REPLACE INTO entries VALUES (?, ?, ?, ?)", (case_id, key, *entry))

    # Frames

    def load_frames(self, case_id: str, occurred_at: float) -> list[StoredFrame]:
        """Load the frames of `case_id` whose time is `occurred_at` (epoch seconds)."""
        query = "SELECT id, documented, readings FROM frames WHERE case_id = ? AND occurred = ?"
        rows = self._connection.execute(query, (case_id, occurred_at))
        return [
            StoredFrame(frame_id, documented_at, *from_json(readings)) for frame_id, documented_at, readings in rows
        ]

    def find_frame_ids(self, case_id: str, signals: Collection[str], since: float, until: float) -> list[str]:
        """Find the ids of the case's frames from `since` to `until` that were inserted with exactly `signals`."""
        query = "SELECT id FROM frames WHERE case_id = ? AND occurred BETWEEN ? AND ? AND signals = ?"
        return [frame_id for (frame_id,) in self._connection.execute(query, (case_id, since, until, " ".join(signals)))]

    def save_frame(self, case_id: str, occurred_at: float, frame: StoredFrame, expires_at: float) -> None:
        """Insert `frame`, or update its readings if it exists. Times are epoch seconds."""
        readings = to_json([frame.values, frame.ranks])
        row = (case_id, occurred_at, frame.id, " ".join(frame.values), frame.documented_at, readings, expires_at)
        query = """INSERT INTO frames VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (case_id, occurred, id)
            DO UPDATE SET documented = excluded.documented, readings = excluded.readings"""
        self._connection.execute(query, row)


@lru_cache(maxsize=4096)
def _deserialize_details(details_json: str) -> LocationDetails:
    return LocationDetails(*from_json(details_json))
