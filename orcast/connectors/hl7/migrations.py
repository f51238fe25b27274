"""The schema of the HL7 state store, and migrations from earlier schema versions."""

import json
import sqlite3
from datetime import datetime

from orcast.common.limits import MAX_CASE_MINUTES
from orcast.connectors.hl7.identifiers import (
    Location,
    LocationDetails,
    PatientIdentifier,
    is_bare_room_number,
    normalize_room_name,
)

SCHEMA_VERSION = 2

_SCHEMA_V1 = """
CREATE TABLE salt (text);
CREATE TABLE seen (digest PRIMARY KEY, expires) WITHOUT ROWID;
CREATE TABLE cases (id PRIMARY KEY, placer, filler, room, patient, start, stop, booked, expires, fields);
CREATE TABLE entries (case_id, id, record, PRIMARY KEY (case_id, id)) WITHOUT ROWID;
CREATE TABLE held (number INTEGER PRIMARY KEY AUTOINCREMENT, room, patient, occurred, expires, draft);
CREATE INDEX seen_expiry ON seen (expires);
CREATE INDEX cases_placer ON cases (placer);
CREATE INDEX cases_filler ON cases (filler);
CREATE INDEX cases_room ON cases (room, start)
"""
_MIGRATION_V2 = """
DROP INDEX IF EXISTS cases_patient;
DROP INDEX IF EXISTS held_room;
DROP INDEX IF EXISTS held_patient;
ALTER TABLE cases ADD COLUMN due;
ALTER TABLE cases ADD COLUMN cancelled DEFAULT 0;
ALTER TABLE entries ADD COLUMN dated;
ALTER TABLE held RENAME COLUMN room TO location;
CREATE TABLE rooms (key PRIMARY KEY, site, name, label, details, name_label, UNIQUE (site, name_label));
CREATE TABLE patients (number, case_id REFERENCES cases ON DELETE CASCADE, PRIMARY KEY (number, case_id)) WITHOUT ROWID;
CREATE TABLE held_under (
    key, occurred, number REFERENCES held ON DELETE CASCADE, kind, PRIMARY KEY (key, occurred, number)
) WITHOUT ROWID;
CREATE TABLE frames (
    case_id, occurred, id, signals, documented, readings, expires, PRIMARY KEY (case_id, occurred, id)
) WITHOUT ROWID;
CREATE INDEX rooms_label ON rooms (site, label);
CREATE INDEX patients_case ON patients (case_id);
CREATE INDEX held_under_number ON held_under (number)
"""


def migrate_schema(connection: sqlite3.Connection, version: int) -> None:
    """Migrate from `version` (0 for a new file) to `SCHEMA_VERSION`, in the caller's transaction."""
    if version < 1:
        _execute_script(connection, _SCHEMA_V1)
    if version < 2:
        _execute_script(connection, _MIGRATION_V2)
        _migrate_cases(connection)
        _migrate_pending_entries(connection)
    connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def _execute_script(connection: sqlite3.Connection, script: str) -> None:
    # `executescript` would commit the transaction.
    for statement in script.split(";"):
        connection.execute(statement)


def _migrate_cases(connection: sqlite3.Connection) -> None:
    """Migrate `cases` from version 1, which has one hash per patient and a `site/label` room key. The key is kept."""
    rows = connection.execute("SELECT id, room, patient, fields FROM cases").fetchall()
    for case_id, room, patient, fields_json in rows:
        fields = {name: value for name, (value, _) in json.loads(fields_json).items()}
        start = fields.get("scheduled_start")
        scheduled_start = datetime.fromisoformat(start).timestamp() if start else None
        row = (_serialize_patient(patient), scheduled_start, bool(fields.get("cancelled")), case_id)
        connection.execute("UPDATE cases SET patient = ?, due = ?, cancelled = ? WHERE id = ?", row)
        if (fields.get("scheduled_minutes") or 0) > MAX_CASE_MINUTES:
            # The value exceeds the record limit, and would make every update of the booking fail validation.
            connection.execute(
                "UPDATE cases SET fields = json_remove(fields, '$.scheduled_minutes') WHERE id = ?", [case_id]
            )
        if patient:
            connection.execute("INSERT INTO patients VALUES (?, ?)", (patient, case_id))
        if room:
            _insert_room(connection, room, fields["room"])


def _insert_room(connection: sqlite3.Connection, key: str, name: str) -> None:
    site, _, label = key.rpartition("/")
    if not is_bare_room_number(name):
        label = normalize_room_name(name)
    # Version 1 allows two rooms with one name. The second insert is ignored if the first succeeded.
    for unique_name in (name, f"{name} ({label})"):
        row = (key, site, unique_name, label, json.dumps(LocationDetails()), normalize_room_name(unique_name))
        connection.execute("INSERT OR IGNORE INTO rooms VALUES (?, ?, ?, ?, ?, ?)", row)


def _migrate_pending_entries(connection: sqlite3.Connection) -> None:
    rows = connection.execute("SELECT number, location, patient, occurred, draft FROM held").fetchall()
    for entry_id, room, patient, occurred_at, draft in rows:
        site, _, label = (room or "").rpartition("/")
        location = Location(site, label, label, LocationDetails()) if room else None
        row = (json.dumps(location), _serialize_patient(patient), entry_id)
        connection.execute("UPDATE held SET location = ?, patient = ? WHERE number = ?", row)
        for key in filter(None, (label, patient)):
            connection.execute(
                "INSERT INTO held_under VALUES (?, ?, ?, ?)", (key, occurred_at, entry_id, json.loads(draft)["kind"])
            )


def _serialize_patient(patient_hash: str | None) -> str:
    return json.dumps([PatientIdentifier(patient_hash)] if patient_hash else [])
