"""Imports one file: past cases go to the training history, and the others to the log.

A table is a snapshot, and is exported repeatedly. Only what has changed since the last export is sent, dated by its
arrival. A records file states its own times, and is sent as it is.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from hashlib import blake2b
from itertools import islice
from pathlib import Path

from orcast.board.imports.mappings import get_mapping_path
from orcast.board.service_status import FileResult
from orcast.common.errors import OrcastError
from orcast.common.time import DAY, to_utc_datetime
from orcast.config.sites import Site
from orcast.connectors.table.options import Purpose
from orcast.engine.cases.state import ENDED_RETENTION_SECONDS
from orcast.schemas.record_files import read_records, write_records
from orcast.schemas.records import MILESTONES, CaseRecord, EventRecord, Record
from orcast.services.serve.import_state import ExportedCase, ImportState
from orcast.sources.records import RecordSource
from orcast.sources.tables import EXPORT_SUFFIXES, TableOptions
from orcast.streams.protocols import MessageLog

MAX_TABLE_BYTES = 100_000_000
RECORDS_SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson")
# A missing case is cancelled only after this delay, in case its export was read while its writer had stalled.
REMOVAL_DELAY_SECONDS = 20
MISSING_CASE_DISPLAY_SECONDS = 2 * DAY

_RECORDS_PER_APPEND = 5_000
_MAX_REPORTED_ROWS = 5


class InvalidFileError(OrcastError):
    """The file cannot be used, and reading it again would not help."""


class FileImporter:
    """Imports files one at a time. It is thread-safe.

    Args:
        message_log: Receives the records of current and future cases.
        state: The cases of earlier tables.
        history_directory: Receives the records of past cases.
        sites: The sites by name.
        table: The options for reading tables.
    """

    def __init__(
        self,
        message_log: MessageLog,
        state: ImportState,
        history_directory: Path,
        sites: Mapping[str, Site],
        table: TableOptions,
    ) -> None:
        self._log = message_log
        self._producer = message_log.open_producer()
        self._state = state
        self._history_directory = history_directory
        self._sites = sites
        self._table = table
        self._lock = threading.Lock()

    def import_file(self, path: Path, name: str, digest: str, *, is_history_only: bool = False) -> FileResult:
        """Import the file at `path`. Nothing is stored unless the whole file can be read.

        Args:
            path: A records file or a table, which must not change during the call.
            name: The file's name, for messages.
            digest: A hash of its content, which names its history file.
            is_history_only: Ignore the cases that have not ended.

        Raises:
            InvalidFileError: The file is unreadable. The message gives the location and the cause.
            OrcastError: The records could not be stored. The call can be repeated.
        """
        with self._lock:
            result = FileResult(name=name, read_at=to_utc_datetime(time.time()))
            history_path = self._history_directory / f"{digest[:32]}.jsonl"
            if name.lower().endswith(RECORDS_SUFFIXES):
                self._import_records(path, result, history_path, is_history_only)
            elif name.lower().endswith(EXPORT_SUFFIXES):
                self._import_table(path, result, history_path, is_history_only)
            else:
                raise InvalidFileError(f"expected a name that ends in {', '.join(EXPORT_SUFFIXES + RECORDS_SUFFIXES)}")
            return result

    def remove_missing_cases(self) -> None:
        """Cancel the cases that have been missing from their day's export for `REMOVAL_DELAY_SECONDS`."""
        with self._lock:
            now = time.time()
            cases = [
                case
                for case in self._state.list_missing_cases(now - MISSING_CASE_DISPLAY_SECONDS)
                if case.is_removable and (case.missing_since or now) <= now - REMOVAL_DELAY_SECONDS
            ]
            started_ids = self._find_started_case_ids() if cases else set()
            cancellations = []
            for case in cases:
                case.is_removable = False
                if case.booking and case.case_id not in started_ids:
                    case.is_removed = True
                    case.digests.pop("case", None)
                    changes = {"cancelled": True, "documented_at": to_utc_datetime(now)}
                    cancellations.append(case.booking.model_copy(update=changes))
            self._producer.send(*cancellations)
            self._state.save_cases(cases)

    def _import_records(self, path: Path, result: FileResult, history_path: Path, is_history_only: bool) -> None:
        # The file is read up to three times, so that its size does not affect memory use.
        latest_times: dict[str, float] = defaultdict(float)
        try:
            for record in read_records(path):
                latest_times[record.case_id] = max(latest_times[record.case_id], _get_relevant_time(record))
        except OrcastError as error:
            raise _build_file_error(error, path, result.name) from None
        cutoff = time.time() - ENDED_RETENTION_SECONDS
        past_ids = {case_id for case_id, timestamp in latest_times.items() if timestamp < cutoff}
        if past_ids:
            write_records(history_path, (record for record in read_records(path) if record.case_id in past_ids))
        result.history_case_count = len(past_ids)
        if len(past_ids) < len(latest_times) and not is_history_only:
            result.sent_record_count = self._send_records(
                record for record in read_records(path) if record.case_id not in past_ids
            )

    def _import_table(self, path: Path, result: FileResult, history_path: Path, is_history_only: bool) -> None:
        records_by_case = self._read_table(path, result, "log" if is_history_only else "bookings")
        now = time.time()
        exported_at = min(path.stat().st_mtime, now)
        history_records: list[Record] = []
        live_records: list[Record] = []
        cases = []
        previous_cases = []
        for case_id, records in records_by_case.items():
            previous = self._state.get_case(case_id)
            if previous and previous.exported_at > exported_at:
                continue  # a newer export has already listed it
            case = ExportedCase(case_id=case_id, file_name=result.name, exported_at=exported_at)
            has_ended = max(map(_get_relevant_time, records)) < now - ENDED_RETENTION_SECONDS
            case.is_history = has_ended and (previous is None or previous.is_history)
            if case.is_history:
                case.digests = {"all": _hash_text("".join(sorted(map(_hash_content, records))))}
                if previous is None or previous.digests != case.digests:
                    history_records += records
                    result.history_case_count += 1
            elif is_history_only:
                continue
            else:
                live_records += self._select_changed_records(case, records, previous, now)
                previous_cases += [previous] if previous else []
            cases.append(case)
        missing_cases = self._find_missing_cases(cases, previous_cases, records_by_case.keys(), exported_at)
        for case in missing_cases:
            case.exported_at = exported_at
            if case.missing_since is None:
                case.missing_since, case.missing_from = now, result.name
            # A row that could not be read may be this case's.
            case.is_removable = not (result.skipped_rows or case.is_removed)
        if history_records:
            write_records(history_path, history_records)
        # A crash before the state is saved repeats the records, which changes nothing.
        result.sent_record_count = self._send_records(live_records)
        self._state.save_cases([*cases, *missing_cases])

    def _read_table(self, path: Path, result: FileResult, purpose: Purpose) -> dict[str, list[Record]]:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InvalidFileError(f"a table can have at most {MAX_TABLE_BYTES:,} bytes; split it by month")
        options = self._table.copy()
        saved_mapping = get_mapping_path(options.get("site") or next(iter(self._sites)), purpose)
        if not options.get("mapping") and saved_mapping.is_file():
            options["mapping"] = saved_mapping
        source = RecordSource(path, self._sites, lambda message: None, options, bookings_only=True)
        records_by_case = defaultdict(list)
        try:
            for record in source.iter_records():
                records_by_case[record.case_id].append(record)
        except OrcastError as error:
            raise _build_file_error(error, path, result.name) from None
        rows = [row.replace(str(path), result.name) for row in source.unusable_rows]
        result.skipped_rows = rows[:_MAX_REPORTED_ROWS] + ["and more"] * (len(rows) > _MAX_REPORTED_ROWS)
        return records_by_case

    def _select_changed_records(
        self, case: ExportedCase, records: Sequence[Record], previous: ExportedCase | None, now: float
    ) -> Iterator[Record]:
        """Yield the records that differ from those sent for `previous`, and record all of them in `case`."""
        sent_digests = previous.digests if previous else {}
        case.digests = dict(sent_digests)
        is_only_booked = all(record.kind == "case" for record in records)
        for identity, record in _index_latest_records(records).items():
            case.digests[identity] = _hash_content(record)
            if isinstance(record, CaseRecord):
                case.booking = record
                if record.scheduled_start and (site := self._sites.get(record.site)):
                    case.day = f"{record.site} {site.get_working_day(record.scheduled_start.timestamp())}"
            if sent_digests.get(identity) == case.digests[identity]:
                continue
            # The importer infers `documented_at` from a row's times, which would order a correction wrongly.
            is_revision = identity in sent_digests or (identity == "case" and (is_only_booked or previous is not None))
            documented_at = now if is_revision else min(record.documented_at.timestamp(), now)
            yield record.model_copy(update={"documented_at": to_utc_datetime(documented_at)})

    def _find_missing_cases(
        self,
        cases: Sequence[ExportedCase],
        previous_cases: Sequence[ExportedCase],
        listed_ids: Iterable[str],
        exported_at: float,
    ) -> list[ExportedCase]:
        """Return the cases that an older export of the same day listed, and this one does not.

        Departments may export separate lists for one day, so an older file counts only if it has this file's name or
        shares a case with it.
        """
        superseded_names = {case.file_name for case in (*cases, *previous_cases)}
        listed = set(listed_ids)
        return [
            case
            for day in {case.day for case in cases if case.day}
            for case in self._state.list_cases_of_day(day)
            if case.case_id not in listed and case.exported_at <= exported_at
            if case.file_name in superseded_names or case.missing_from in superseded_names
            if case.booking and not case.booking.cancelled
        ]

    def _find_started_case_ids(self) -> set[str]:
        case_ids: set[str] = set()
        with closing(self._log.open_subscription("events", from_start=True)) as subscription:
            while not subscription.is_caught_up:
                case_ids.update(
                    event.case_id
                    for event in subscription.poll(0)
                    if isinstance(event, EventRecord) and event.name in MILESTONES
                )
        return case_ids

    def _send_records(self, records: Iterable[Record]) -> int:
        iterator = iter(records)
        record_count = 0
        while batch := list(islice(iterator, _RECORDS_PER_APPEND)):
            self._producer.send(*batch)
            record_count += len(batch)
        return record_count


def _index_latest_records(records: Iterable[Record]) -> dict[str, Record]:
    """Key `records` by identity. A milestone gets an id, so that a corrected time replaces the earlier one."""
    records_by_identity: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: record.documented_at):
        if isinstance(record, EventRecord) and record.name in MILESTONES and record.id is None:
            record = record.model_copy(update={"id": f"export {record.name}"})
        identity = "case" if record.kind == "case" else f"{record.kind} {record.id or _hash_content(record)}"
        records_by_identity[identity] = record
    return records_by_identity


def _get_relevant_time(record: Record) -> float:
    """Return the latest time that `record` concerns: its documentation, or the start that it books."""
    scheduled_start = record.scheduled_start if isinstance(record, CaseRecord) else None
    return max(record.documented_at, scheduled_start or record.documented_at).timestamp()


def _hash_content(record: Record) -> str:
    return _hash_text(record.model_dump_json(exclude={"documented_at"}))


def _hash_text(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


def _build_file_error(error: OrcastError, path: Path, name: str) -> InvalidFileError:
    return InvalidFileError(error.format_for_command_line().replace(str(path), name).replace(path.name, name))
