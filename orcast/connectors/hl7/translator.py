"""Translation of one HL7 message into records and state changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, Self
from zoneinfo import ZoneInfo

from pydantic_core import from_json, to_json

from orcast.common.errors import OrcastError
from orcast.common.time import DAY, HOUR
from orcast.connectors.hl7 import bookings
from orcast.connectors.hl7.case_matching import (
    MAX_START_DEVIATION_SECONDS,
    MILESTONE_MARGIN_SECONDS,
    CaseMatchKeys,
    explain_unmatched_entry,
    find_matching_case,
    resolve_room_changes,
)
from orcast.connectors.hl7.context import MessageContext
from orcast.connectors.hl7.entries import UnmatchedEntry, parse_events, parse_oru_entries, parse_ras_entries
from orcast.connectors.hl7.identifiers import normalize_room_name
from orcast.connectors.hl7.message import NULL, ErrorCode, Hl7Error, Hl7Message, Segment
from orcast.connectors.hl7.settings import ATTRIBUTE_PREFIX, Hl7Settings, find_mapped_name, load_hl7_settings
from orcast.connectors.hl7.state import BookingField, Hl7StateStore, PendingEntry, StoredCase
from orcast.connectors.hl7.terminology import ChannelCache, CodeResolver, TermClassifier, quote_code
from orcast.connectors.hl7.timestamps import MessageClock
from orcast.connectors.hl7.transfers import parse_transfer
from orcast.connectors.hl7.versioning import (
    MessageVersion,
    RecordDraft,
    apply_withdrawals,
    build_record,
    insert_frame,
    load_charted_events,
    upsert_entry,
)
from orcast.connectors.pseudonyms import compute_pseudonym, load_configured_key, load_secret_key
from orcast.schemas.records import OPENING_MILESTONES, Record

_CASE_RETENTION_SECONDS = 120 * DAY
PENDING_RETENTION_SECONDS = 12 * HOUR
_STOP_MILESTONES = ("anaesthesia_stop", "room_out")
_ENTRY_DESCRIPTIONS = {"vitals": "readings", "medication": "doses", "event": "events"}

# O01 is the RAS trigger event in HL7 2.3.
_TRIGGER_EVENTS = {"SIU": bookings.SIU_TRIGGER_EVENTS, "ORU": ("R01",), "RAS": ("O01", "O17"), "ADT": ("A02", "A03")}
_PROCESSING_IDS = TermClassifier({"P": r"p|prod|production", "T": r"t|test|training", "D": r"d|debug(ging)?"})
_NO_RECORD_REASONS = {
    "SIU": "the message does not change the booking",
    "ORU": "the message has no new reading of a known signal",
    "RAS": "the message changes no dose",
    "ADT": "the message moves no case's patient into or out of the recovery room",
}


@dataclass(slots=True)
class HandlerResult:
    """The result of applying one message.

    Attributes:
        reason: Why the message gave no record, or why some of its entries are pending.
        records: The records to publish.
        pending_ids: The ids of the message's entries that have no case yet.
        released_ids: The ids of earlier pending entries that were matched to a case.
        dropped_count: The number of older pending entries that were deleted to stay within the limit.
        skipped_parts: A description of each part of the message that was ignored.
        warnings: A description of each part that was used but should be checked.
    """

    reason: str = ""
    records: list[Record] = field(default_factory=list)
    pending_ids: list[int] = field(default_factory=list)
    released_ids: list[int] = field(default_factory=list)
    dropped_count: int = 0
    skipped_parts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(slots=True)
class MessageHandler:
    """Applies one message to `state` inside a transaction, and accumulates the effects in `result`."""

    state: Hl7StateStore
    version: MessageVersion
    result: HandlerResult

    def update_booking(
        self, case: StoredCase, fields: dict[str, BookingField], changes: dict[str, Any], fallback_procedure: str
    ) -> None:
        """Merge `changes` into a booking by last-write-wins, emit a record if it changed, and save the case.

        Args:
            case: The case, which is updated in place.
            fields: The stored booking fields, which are updated in place.
            changes: The new values by field name, with None for a deletion.
            fallback_procedure: The procedure to use if none has been set, or "".
        """
        version = self.version
        previous_booking = _build_booking_draft(fields)
        for name, value in from_json(to_json(changes)).items():
            version_time = fields[name].version_time if name in fields else 0.0
            if version.is_newer_than(version_time):
                fields[name] = BookingField(value, version.compute_version_time(version_time))
        if fallback_procedure:
            # Version time 0 lets any procedure from an AIS segment replace it.
            fields.setdefault("procedure", BookingField(fallback_procedure, 0.0))

        booking = _build_booking_draft(fields)
        if (
            case.booking_documented_at is None
            or booking != previous_booking
            or version.is_after_misdated(case.booking_documented_at)
        ):
            times = version.compute_documentation_times(case.booking_documented_at)
            self.result.records += [build_record(booking, case.id, time) for time in times]
            case.booking_documented_at = times[-1].timestamp()

        start = booking.get("scheduled_start")
        case.scheduled_start = datetime.fromisoformat(start).timestamp() if start else None
        case.room_key = fields["room_key"].value if "room_key" in fields else None
        case.is_cancelled = bool(booking.get("cancelled"))
        case.expires_at = max(
            case.expires_at,
            version.now + _CASE_RETENTION_SECONDS,
            (case.scheduled_start or 0) + _CASE_RETENTION_SECONDS,
        )
        self.state.save_case(case)
        self.state.save_booking(case.id, fields)

    def route_entry(self, match_keys: CaseMatchKeys, draft: RecordDraft) -> None:
        """Store `draft` under its case, or keep it pending if none matches yet, since milestones are charted late."""
        case = find_matching_case(self.state, match_keys, draft)
        if case is None:
            self._defer_entry(match_keys, draft)
            return
        self._assign_patient(case, match_keys)
        self.store_entry(case, draft, self.version)
        if draft["kind"] == "event":
            self.update_case_interval(case)

    def _assign_patient(self, case: StoredCase, match_keys: CaseMatchKeys) -> None:
        """Give a case with no patient that of its first entry, so that it never matches the next patient's entries."""
        if match_keys.patient and not case.patient:
            case.patient = match_keys.patient
            self.state.save_case(case)

    def _defer_entry(self, match_keys: CaseMatchKeys, draft: RecordDraft) -> None:
        version = self.version
        # Validate now, so that an invalid entry rejects this message and not the one that releases it.
        build_record(draft, "pending", version.documented_at)
        draft_json = to_json(draft | {"documented_at": version.documented_at, "is_dated": version.is_dated}).decode()
        occurred_at = draft["occurred_at"].timestamp()
        entry = PendingEntry(match_keys.location, match_keys.patient, draft_json)
        entry_id = self.state.pending.add_entry(
            entry, draft["kind"], occurred_at, version.now + PENDING_RETENTION_SECONDS
        )
        self.result.pending_ids.append(entry_id)
        self.result.dropped_count += self.state.pending.delete_overflow(entry_id)
        self.result.reason = explain_unmatched_entry(
            self.state, match_keys, occurred_at, _ENTRY_DESCRIPTIONS[draft["kind"]]
        )

    def store_entry(self, case: StoredCase, draft: RecordDraft, version: MessageVersion) -> None:
        """Store `draft` under `case` and emit its records, unless it is a duplicate or is superseded."""
        records = self.result.records
        if draft["kind"] != "vitals":
            records += upsert_entry(self.state, case.id, draft, version)
            return
        if "withdraws" in draft:
            withdrawal_records = apply_withdrawals(self.state, case.id, draft, version)
            records += withdrawal_records
            if not withdrawal_records and not draft["values"]:
                self.result.skipped_parts.append("a withdrawal matches no stored reading at its time")
        if draft["values"] and (frame := insert_frame(self.state, case.id, draft, version)):
            records.append(frame)

    def update_case_interval(self, case: StoredCase) -> None:
        """Recompute the start and stop of `case` from its milestones, and release the pending entries that match it."""
        events = load_charted_events(self.state, case)
        starts = [event.occurred_at.timestamp() for event in events if event.name in OPENING_MILESTONES]
        stops = [event.occurred_at.timestamp() for event in events if event.name in _STOP_MILESTONES]
        interval = (min(starts, default=None), max(stops, default=None))
        if interval != (case.start, case.stop):
            case.start, case.stop = interval
            self.state.save_case(case)
        self._release_pending_entries(case)

    def _release_pending_entries(self, case: StoredCase) -> None:
        for entry_id, entry in self._find_pending_candidates(case).items():
            draft = from_json(entry.draft_json)
            draft["occurred_at"] = datetime.fromisoformat(draft["occurred_at"])
            match_keys = CaseMatchKeys(entry.location, entry.patient)
            matched_case = find_matching_case(self.state, match_keys, draft)
            if matched_case is None or matched_case.id != case.id:
                continue
            documented_at = datetime.fromisoformat(draft.pop("documented_at"))
            self._assign_patient(case, match_keys)
            self.store_entry(case, draft, MessageVersion(documented_at, draft.pop("is_dated", True), self.version.now))
            self.state.pending.remove_entry(entry_id)
            self.result.released_ids.append(entry_id)
            if draft["kind"] == "event":
                # The event may have changed the case's interval, and therefore which other entries match.
                self.update_case_interval(case)
                return

    def _find_pending_candidates(self, case: StoredCase) -> dict[int, PendingEntry]:
        keys = [identifier.number for identifier in case.patient]
        if not case.start:
            # The patient's first milestone can arrive before the booking.
            expected_start = case.scheduled_start or self.version.documented_at.timestamp()
            return self.state.pending.find_entries(
                keys,
                ["event"],
                expected_start - MAX_START_DEVIATION_SECONDS,
                expected_start + MAX_START_DEVIATION_SECONDS,
            )
        if room := self.state.get_room(case.room_key):
            keys += [room.label, normalize_room_name(room.name)]
        return self.state.pending.find_entries(
            keys, _ENTRY_DESCRIPTIONS, case.start - MILESTONE_MARGIN_SECONDS, case.end + MILESTONE_MARGIN_SECONDS
        )


def _build_booking_draft(fields: dict[str, BookingField]) -> RecordDraft:
    booking: RecordDraft = {"kind": "case", "attributes": {}}
    for name, (value, _) in sorted(fields.items()):
        if value is None or name == "room_key":
            continue
        if name.startswith(ATTRIBUTE_PREFIX):
            booking["attributes"][name.removeprefix(ATTRIBUTE_PREFIX)] = value
        else:
            booking[name] = value
    return booking


class ParsedMessage(NamedTuple):
    """A message that is parsed but not yet applied.

    Attributes:
        context: The message and its context.
        digest: The deduplication key, or None if the message has neither a control id nor a timestamp.
        entries: The events, readings and doses. It is empty for an SIU message.
    """

    context: MessageContext
    digest: bytes | None
    entries: list[UnmatchedEntry]


class Translator:
    """Translates messages into records, using the state left by earlier messages.

    For each message, call `build_context`, `parse_body` and then `apply_message`.

    Args:
        settings: The `[hl7]` settings.
        zones: The time zone of each site that `settings` refers to.
        state: The state store.
    """

    def __init__(self, settings: Hl7Settings, zones: Mapping[str, ZoneInfo], state: Hl7StateStore) -> None:
        self.settings = settings
        self.state = state
        self._zones = zones
        self._resolver = CodeResolver(settings)
        self._channels = ChannelCache(settings, self._resolver)
        self._staff_key = None if settings.keep_staff_names else load_secret_key()
        self._patient_pseudonym_key = load_configured_key()

    @classmethod
    def from_config(cls, config_path: Path | None, zone: ZoneInfo | None, state: Hl7StateStore) -> Self:
        """Create a translator from the settings file `config_path`. `zone`, if given, applies to every site."""
        settings, zones = load_hl7_settings(config_path, zone)
        return cls(settings, zones, state)

    def build_context(self, message: Hl7Message, reference_time: float) -> MessageContext:
        """Validate the header of `message`, and resolve its site and documentation time.

        Args:
            message: The message.
            reference_time: Its approximate send time, in epoch seconds.

        Raises:
            Hl7Error: The message type, trigger event, processing id or version is unsupported, or MSH-7 is invalid.
        """
        self._validate_header(message)
        site = self._resolve_site(message.header)
        clock = MessageClock(message.header, self._zones[site], reference_time)
        return MessageContext(
            message, self.settings, self._resolver, self._channels, self._staff_key, self.state.salt, site, clock
        )

    def build_clock(self, header: Segment, reference_time: float) -> MessageClock:
        """Build the clock for the MSH segment `header`, without validating the message type."""
        return MessageClock(header, self._zones[self._resolve_site(header)], reference_time)

    def _resolve_site(self, header: Segment) -> str:
        sites = self.settings.sites
        facility_site = find_mapped_name(sites, header(4)) if sites else None
        return facility_site or self.settings.site

    def _validate_header(self, message: Hl7Message) -> None:
        header = message.header
        message_type = message.message_type
        if message_type not in _TRIGGER_EVENTS:
            reason = f"is {message_type[:3]!r}; expected one of {', '.join(_TRIGGER_EVENTS)}"
            raise header.build_error(9, reason, ErrorCode.UNSUPPORTED_MESSAGE_TYPE)
        if message.trigger_event not in _TRIGGER_EVENTS[message_type]:
            expected_events = ", ".join(_TRIGGER_EVENTS[message_type])
            reason = f"is {message_type} {message.trigger_event[:3]!r}; expected one of {expected_events}"
            raise header.build_error(9, reason, ErrorCode.UNSUPPORTED_EVENT_CODE)
        processing_id = header(11)[:20].upper() or "P"
        accepted_ids = self.settings.processing_ids
        if processing_id not in accepted_ids and _PROCESSING_IDS.classify((processing_id,)) not in accepted_ids:
            reason = (
                f"is {quote_code([processing_id])}, which is not among [hl7] processing_ids; "
                "T is training and D debugging"
            )
            raise header.build_error(11, reason, ErrorCode.UNSUPPORTED_PROCESSING_ID)
        version = header(12)
        if version and not version.startswith("2."):
            raise header.build_error(12, "is not an HL7 2.x version", ErrorCode.UNSUPPORTED_VERSION_ID)

    def parse_body(self, context: MessageContext) -> ParsedMessage:
        """Do all the parsing that needs no state. Raise `Hl7Error` if a field is invalid."""
        message_type = context.message.message_type
        entries = parse_oru_entries(context) if message_type == "ORU" else []
        if message_type == "RAS":
            entries = parse_ras_entries(context)
        return ParsedMessage(context, self._compute_digest(context.message), entries)

    def _compute_digest(self, message: Hl7Message) -> bytes | None:
        # Senders reuse control ids, so the body is hashed too. Some update MSH-7 on a resend, so it is used only if
        # there is no control id.
        header = message.header
        id_or_time = header.get_raw(10) if header(10) else header.get_raw(7)
        if not id_or_time:
            return None  # unchanged readings would be mistaken for duplicates
        identity = [header.get_raw(3), header.get_raw(4), header.get_raw(9), id_or_time]
        _, *body = filter(None, map(bytes.strip, message.data.splitlines()))
        return blake2b(repr((identity, body)).encode(), digest_size=16, key=self.state.salt.encode()).digest()

    def apply_message(self, parsed: ParsedMessage, now: float) -> HandlerResult:
        """Apply a message to the state, inside the caller's transaction.

        Args:
            parsed: The result of `parse_body`.
            now: The processing time, in epoch seconds.

        Returns:
            The records and diagnostics. A duplicate message gives no records.

        Raises:
            Hl7Error: The message is invalid. The state is unchanged, so a resend is not treated as a duplicate.
        """
        context = parsed.context
        message_type = context.message.message_type
        retention_seconds = DAY if message_type in ("ORU", "ADT") else _CASE_RETENTION_SECONDS
        with self.state.open_savepoint():
            if parsed.digest and not self.state.register_message(parsed.digest, now + retention_seconds):
                return HandlerResult("the message is a duplicate")
            result = HandlerResult(
                _NO_RECORD_REASONS[message_type], skipped_parts=context.skipped_parts, warnings=context.warnings
            )
            version = MessageVersion(context.clock.documented_at, context.clock.is_dated, now)
            self._dispatch_message(parsed, MessageHandler(self.state, version, result))
        return result

    def _dispatch_message(self, parsed: ParsedMessage, handler: MessageHandler) -> None:
        try:
            if parsed.context.message.message_type == "SIU":
                self._apply_booking(parsed.context, handler)
            elif parsed.context.message.message_type == "ADT" and (
                transfer := parse_transfer(parsed.context, self.state)
            ):
                handler.store_entry(*transfer, handler.version)
            for match_keys, draft in parsed.entries:
                handler.route_entry(match_keys, draft)
        except Hl7Error:
            raise
        except OrcastError as error:
            raise Hl7Error(ErrorCode.DATA_TYPE_ERROR, f"message gives an invalid record: {error}") from None

    def _apply_booking(self, context: MessageContext, handler: MessageHandler) -> None:
        message = context.message
        case = self._resolve_booked_case(message)
        fields = self.state.load_booking(case.id)
        changes = bookings.parse_booking_changes(context, {name: field.value for name, field in fields.items()})
        changes |= resolve_room_changes(self.state, context, case.room_key)
        pid_segment = message.get_first_segment("PID")
        if patient := context.parse_patient(pid_segment):
            if not case.patient or handler.version.is_newer_than(case.booking_documented_at or 0.0):
                case.patient = patient
            if self._patient_pseudonym_key and pid_segment(3):
                changes["patient_key"] = compute_pseudonym(pid_segment(3), self._patient_pseudonym_key)
        handler.update_booking(case, fields, changes, bookings.parse_appointment_reason(message))
        for draft in parse_events(context, message.get_segments("OBX")):
            handler.store_entry(case, draft, handler.version)
        handler.update_case_interval(case)

    def _resolve_booked_case(self, message: Hl7Message) -> StoredCase:
        if not message.get_segments("SCH"):
            raise Hl7Error(ErrorCode.SEGMENT_SEQUENCE_ERROR, "message has no SCH segment")
        schedule = message.get_first_segment("SCH")
        placer_id = schedule(1).replace(NULL, "")
        filler_id = schedule(2).replace(NULL, "")
        if not placer_id and not filler_id:
            raise schedule.build_error(
                2, "and SCH-1 are empty, so the case has no id", ErrorCode.REQUIRED_FIELD_MISSING
            )
        case = self.state.find_case_by_appointment(placer_id, filler_id) or StoredCase(filler_id or placer_id)
        case.placer_id = placer_id or case.placer_id
        case.filler_id = filler_id or case.filler_id
        return case
