"""Last-write-wins versioning of booking fields, events, doses and frames.

The functions compare a draft with the stored version, and return the records that bring a chart up to date.
"""

from datetime import datetime
from hashlib import blake2b
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import to_json

from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.time import DAY, MINUTE, to_utc_datetime
from orcast.connectors.hl7.message import Segment
from orcast.connectors.hl7.state import Hl7StateStore, StoredCase, StoredEntry, StoredFrame
from orcast.connectors.hl7.timestamps import MessageClock, is_misdated
from orcast.schemas.records import EventRecord, MedicationRecord, Record, VitalsRecord, parse_record, serialize_record

# A record's fields without `case_id` and `documented_at`, plus any of `_HINT_KEYS`. Pending drafts are stored as JSON,
# so these keys are part of the state file format.
RecordDraft = dict[str, Any]

_HINT_KEYS = {
    "revises",  # the entry corrects or retracts a previous one
    "was_not_given",  # the dose gives a record only if it retracts a stored one
    "or_earlier",  # the earlier candidate for a time in a repeated hour
    "ranks",  # the rank of each signal's source
    "withdraws",  # by signal, the ranks of the sources whose readings at this time are withdrawn
}

# Records with equal times are ordered by a hash, so a later change with the same MSH-7 is offset by this much.
_TIE_BREAK_SECONDS = 0.001
_SIMULTANEOUS_SECONDS = 0.5  # allows for many tie breaks

EventOrDose = EventRecord | MedicationRecord

_FRAME_RETENTION_SECONDS = 2 * DAY
# Every frame has an id, so that it can be withdrawn, and a chart keeps every frame that has an id. To bound its size, a
# monitor that exceeds this rate is downsampled to one frame per `_DOWNSAMPLED_INTERVAL_SECONDS`.
_MAX_FRAMES_PER_WINDOW = 64
_FRAME_WINDOW_SECONDS = 5 * MINUTE
_DOWNSAMPLED_INTERVAL_SECONDS = 15


def build_record(draft: RecordDraft, case_id: str, documented_at: datetime) -> Record:
    """Build and validate the record for `draft`. Raise `OrcastError` if it is invalid."""
    fields = {name: value for name, value in draft.items() if name not in _HINT_KEYS}
    fields["case_id"] = case_id
    fields["documented_at"] = documented_at
    if draft["kind"] == "vitals":
        # Fast path: most records are frames, which are too small to need the size check of JSON parsing.
        try:
            return VitalsRecord.model_validate(fields)
        except ValidationError as error:
            raise OrcastError(format_validation_error(error)) from None
    return parse_record(to_json(fields))


def build_repeated_hour_hint(clock: MessageClock, segment: Segment, field: int) -> RecordDraft:
    """Return the `or_earlier` hint if the time in `field` of `segment` is in a repeated hour."""
    candidates = clock.parse_candidate_times(segment, field)
    return {"or_earlier": candidates[0].timestamp()} if len(candidates) > 1 else {}


def format_id_timestamp(time: datetime) -> str:
    """Format `time` for use in an entry id."""
    return f"{time.timestamp():.0f}"


def compute_id_digest(*parts: object) -> str:
    """Hash `parts` for use in an entry id."""
    return blake2b(repr(parts).encode(), digest_size=5).hexdigest()


class MessageVersion(NamedTuple):
    """The times that order one message against the others. Float times are epoch seconds.

    Attributes:
        documented_at: The documentation time of the message.
        is_dated: Whether `documented_at` comes from MSH-7.
        now: The processing time.
    """

    documented_at: datetime
    is_dated: bool
    now: float

    def is_newer_than(self, previous_time: float) -> bool:
        """Return whether this message replaces a value whose version time is `previous_time`.

        A delayed message does not replace a newer value, unless that value is wrongly dated in the future.
        """
        timestamp = self.documented_at.timestamp()
        return (
            not self.is_dated
            or previous_time <= timestamp + _SIMULTANEOUS_SECONDS
            or self.is_after_misdated(previous_time)
        )

    def is_after_misdated(self, previous_time: float | None) -> bool:
        """Return whether `previous_time` is from an earlier message that is wrongly dated in the future."""
        return previous_time is not None and is_misdated(previous_time, self.documented_at.timestamp(), self.now)

    def compute_version_time(self, previous_time: float) -> float:
        """Return the version time to store. An undated message keeps `previous_time`."""
        return self.documented_at.timestamp() if self.is_dated else previous_time

    def compute_documentation_times(self, last_documented_at: float | None) -> list[datetime]:
        """Return the documentation times for a record that replaces one documented at `last_documented_at`."""
        if last_documented_at is None or self.documented_at.timestamp() > last_documented_at:
            return [self.documented_at]
        tie_break_time = to_utc_datetime(last_documented_at + _TIE_BREAK_SECONDS).astimezone(self.documented_at.tzinfo)
        # A future-dated record would take effect at its date, so it is replaced both now and at that date.
        return [self.documented_at, tie_break_time] if self.is_after_misdated(last_documented_at) else [tie_break_time]


def load_charted_events(state: Hl7StateStore, case: StoredCase) -> list[EventRecord]:
    """Load the events of `case` that are not retracted."""
    entries = (parse_record(entry.record_json) for entry in state.load_entries(case.id, "event ").values())
    return [entry for entry in entries if isinstance(entry, EventRecord) and not entry.retracted]


def upsert_entry(state: Hl7StateStore, case_id: str, draft: RecordDraft, version: MessageVersion) -> list[Record]:
    """Store an event or dose, and return its records. A duplicate or a superseded `draft` gives none."""
    record = build_record(draft, case_id, version.documented_at)
    assert isinstance(record, EventOrDose)
    stored_entries = state.load_entries(case_id, f"{record.kind} {draft['id'].split()[0]}")
    series = {
        key: entry
        for key in stored_entries
        if isinstance(entry := parse_record(stored_entries[key].record_json), EventOrDose)
    }
    record = _preserve_repeated_hour(record, series, draft.get("or_earlier"))
    key = f"{record.kind} {record.id}"
    if record.kind == "medication" and draft["revises"] and key not in series:
        key = _find_revised_dose_key(record, series) or key

    if key not in series:
        state.save_entry(case_id, key, StoredEntry(serialize_record(record), version.compute_version_time(0.0)))
        return [] if draft.get("was_not_given") else [record]
    previous = series[key]
    last_documented_at = previous.documented_at.timestamp()
    version_time = stored_entries[key].version_time
    version_time = last_documented_at if version_time is None else version_time
    record = record.model_copy(update={"id": previous.id})
    if not version.is_newer_than(version_time) or (
        _is_equivalent(record, previous) and not version.is_after_misdated(version_time)
    ):
        return []
    records: list[Record] = [
        record.model_copy(update={"documented_at": time})
        for time in version.compute_documentation_times(last_documented_at)
    ]
    state.save_entry(
        case_id, key, StoredEntry(serialize_record(records[-1]), version.compute_version_time(version_time))
    )
    return records


def _preserve_repeated_hour(
    record: EventOrDose, series: dict[str, EventOrDose], earlier_candidate: float | None
) -> EventOrDose:
    """Keep the first interpretation of a time in a repeated hour, if `series` has the entry at `earlier_candidate`."""
    for previous in series.values():
        if previous.name == record.name and previous.occurred_at.timestamp() == earlier_candidate:
            return record.model_copy(update={"id": previous.id, "occurred_at": previous.occurred_at})
    return record


def _is_equivalent(record: EventOrDose, previous: EventOrDose) -> bool:
    if record.retracted and previous.retracted:
        return True
    return record.model_copy(update={"documented_at": previous.documented_at}) == previous


def _find_revised_dose_key(update: MedicationRecord, series: dict[str, EventOrDose]) -> str | None:
    """Find the dose in `series` at the time of `update` or, unless `update` is a deletion, the nearest one."""
    doses = {key: dose for key, dose in series.items() if not dose.retracted}
    same_time_keys = [key for key, dose in doses.items() if dose.occurred_at == update.occurred_at]
    same_drug_keys = [key for key in same_time_keys if doses[key].name == update.name]
    if same_time_keys:
        return (same_drug_keys or same_time_keys)[0]
    if update.retracted:
        return None
    return min(doses, key=lambda key: abs(doses[key].occurred_at - update.occurred_at), default=None)


def apply_withdrawals(state: Hl7StateStore, case_id: str, draft: RecordDraft, version: MessageVersion) -> list[Record]:
    """Remove the readings that `draft` withdraws from the stored frames of its time, and return the updated records."""
    occurred_at: datetime = draft["occurred_at"]
    withdrawn_ranks = draft["withdraws"]
    records: list[Record] = []
    for frame in state.load_frames(case_id, occurred_at.timestamp()):
        remaining_values = {
            signal: value
            for signal, value in frame.values.items()
            if frame.ranks.get(signal) not in withdrawn_ranks.get(signal, ())
        }
        if remaining_values == frame.values:
            continue
        fields = {
            "kind": "vitals",
            "id": frame.id,
            "occurred_at": occurred_at,
            "values": remaining_values,
            "retracted": not remaining_values,
        }
        times = version.compute_documentation_times(frame.documented_at)
        records += [build_record(fields, case_id, time) for time in times]
        updated_frame = frame._replace(documented_at=times[-1].timestamp(), values=remaining_values)
        state.save_frame(case_id, occurred_at.timestamp(), updated_frame, version.now + _FRAME_RETENTION_SECONDS)
    return records


def insert_frame(state: Hl7StateStore, case_id: str, draft: RecordDraft, version: MessageVersion) -> Record | None:
    """Return the vitals record for `draft`, and store the frame under an id so that its readings can be withdrawn.

    Return None for a duplicate: a monitor repeats the last cuff reading in every message. Also return None for a
    frame that downsampling drops.
    """
    values = draft["values"]
    occurred_at = draft["occurred_at"].timestamp()
    is_correction = "withdraws" in draft
    # A correction can restore withdrawn values, so it is never a duplicate.
    content_digest = compute_id_digest(to_json(values), version.documented_at if is_correction else None)
    frame_id = f"{format_id_timestamp(draft['occurred_at'])} {content_digest}"
    recent_ids = state.find_frame_ids(case_id, values, occurred_at - _FRAME_WINDOW_SECONDS, occurred_at)
    if frame_id in recent_ids:
        return None
    interval_start = occurred_at - occurred_at % _DOWNSAMPLED_INTERVAL_SECONDS
    is_over_rate = len(recent_ids) >= _MAX_FRAMES_PER_WINDOW and not is_correction
    if is_over_rate and state.find_frame_ids(case_id, values, interval_start, occurred_at):
        return None
    frame = StoredFrame(frame_id, version.documented_at.timestamp(), values, draft.get("ranks", {}))
    state.save_frame(case_id, occurred_at, frame, version.now + _FRAME_RETENTION_SECONDS)
    return build_record(draft | {"id": frame_id}, case_id, version.documented_at)
