"""Inference of a column's role from its heading alone."""

import re
from typing import NamedTuple

from orcast.connectors.signals import resolve_signal_name
from orcast.connectors.vocabulary import (
    MAX_HEADING_LENGTH,
    MILESTONE_PHRASES,
    TIME_QUALIFIERS,
    WordSet,
    build_phrase_index,
    tokenize_heading,
)

MINUTES_PER_UNIT = {"minutes": 1.0, "hours": 60.0, "seconds": 1 / 60}

_FIELD_PHRASES = build_phrase_index(
    {
        "case_id": "case id, log id, surgery id, room/surgery/procedure case id, appointment id, encounter id, "
        "patient encounter id, encounter, case",
        "room": "room, room id, room description/code/location, scheduled/booked/actual room id",
        "procedure": "scheduled/booked procedure, scheduled/booked procedure description, procedure description, "
        "procedure, cpt description, cpt code description, surgery description, surgery, procedure/surgery type, "
        "description",
        "procedure_codes": "procedure/cpt/surgery code, scheduled cpt/procedure code, scheduled cpt, cpt, code",
        "diagnosis": "preop diagnosis, pre surgery diagnosis",
        "service": "service, service line, department",
        "surgeon": "surgeon id/code, surgeon, consultant surgeon, consultant, consultant id/code",
        "anaesthetist": "anaesthetist id/code, anaesthetist, consultant anaesthetist/anaesthesia",
        "urgency": "urgency, case class/type",
        "anaesthesia_type": "scheduled anaesthesia type, anaesthesia type",
        "cancelled": "cancelled, status, appointment/scheduled/procedure/log status, "
        "cancelled status/reason/code/by/date/dt/at, cancelled date time, cancelled reason code/description",
        "last_case": "last case",
        "attributes.age": "age, patient age, age years",
        "attributes.sex": "sex, patient sex",
        "attributes.asa": "asa, asa class/score/status, asa score status",
        "attributes.bmi": "bmi, patient bmi",
        "attributes.pinned": "pinned/pin/fixed/locked",
        "attributes.destination": "scheduled destination, postop destination, post surgery destination, destination",
        "event": "event, event type/description",
        "signal": "signal, signal sign/type",
        "drug": "drug, drug description",
        "value": "value, signal/event value",
        "dose": "dose, drug dose",
        "unit": "unit, dose/signal/value unit",
        "action": "action, drug action",
    }
)
# `start`, `end`, `case_minutes`, `recorded_at` and `name` are provisional roles, which `layout` resolves.
_TIME_PHRASES = MILESTONE_PHRASES | build_phrase_index(
    {
        "scheduled_start": "scheduled/booked start, scheduled room/wheels in, scheduled room start, "
        "scheduled case/surgery/procedure start, scheduled room, scheduled, estimated start",
        "scheduled_end": "scheduled/booked end, scheduled room/wheels out, scheduled room/case/surgery/procedure end",
        "start": "surgery start, room start, case start, start",
        "end": "surgery end, room end, case end, end",
        "events.recovery_in": "recovery in/start, recovery room in",
        "events.recovery_out": "recovery out/discharge/end, recovery room out/discharge",
        "occurred_at": "occurred, event/signal/drug/action/dose",
        "recorded_at": "recorded",
        "documented_at": "documented, event documented",
    }
)
# The empty phrase matches a heading that is only `Duration`.
_DURATION_PHRASES = build_phrase_index(
    {
        "scheduled": "scheduled/booked, scheduled/booked room, estimated, estimated room",
        "room": "room, room in, wheels in out",
        "anaesthesia": "anaesthesia",
        "case": "case, , surgery/procedure, incision close",
    }
)
# The cells determine which role applies. The first is the default.
_AMBIGUOUS_TIME_PHRASES = build_phrase_index(
    {
        "scheduled_start|scheduled_minutes": "scheduled time, scheduled",
        "scheduled_minutes|scheduled_start": "booked/estimated time, booked/estimated",
        "room_in|room_minutes": "room in time",
        "room_minutes|room_in": "room time",
        "anaesthesia_minutes|anaesthesia_start": "anaesthesia time",
        "case_minutes|start": "case/surgery/procedure time",
    }
)
_DATE_PHRASES = build_phrase_index({"date": "surgery/case/procedure/service date, room/event date, date"})
_BOOKED_AT_PHRASES = build_phrase_index({"documented_at": "booked at, appointment documented at/date"})

_BRACKETED = re.compile(r"\(.*\)|\[.*\]")
_PUNCTUALITY = re.compile(r"(?<![a-z])on[\W_]?time", re.IGNORECASE)  # `Start On Time` is a flag, not a time
_STOP_WORDS = {"of", "primary", "yn"}
_DURATION_QUALIFIERS = {*MINUTES_PER_UNIT, "duration", "time", "total", "actual", "patient"}

# Rank penalties, so that a more specific heading wins.
_BARE_TIME_RANK = 5
_VAGUE_TIME_RANK = 10
_EXTRA_WORDS_RANK = 20


class RoleCandidate(NamedTuple):
    """A possible role for a column.

    Attributes:
        role: The role, or "" to skip the column.
        rank: The priority. If several columns have the same candidate role, the lowest rank wins.
        has_explicit_unit: Whether the unit of a duration is stated, not assumed.
        alternative_role: The other role, if only the cells can distinguish a time of day from a duration.
    """

    role: str
    rank: int = 0
    has_explicit_unit: bool = False
    alternative_role: str = ""


def infer_heading_role(heading: str) -> RoleCandidate | None:
    """Return the role that `heading` suggests, or None if it is unknown."""
    without_unit = _BRACKETED.sub("", heading[:MAX_HEADING_LENGTH])
    if signal := resolve_signal_name(without_unit):
        return RoleCandidate(f"signals.{signal}")
    if _PUNCTUALITY.search(without_unit):
        return None
    words = tokenize_heading(heading) - _STOP_WORDS
    if words == {"name"}:
        return RoleCandidate("name")
    if words == {"actual"}:
        return RoleCandidate("room_minutes", _VAGUE_TIME_RANK, alternative_role="room_in")
    if not words:
        return None
    return _match_duration(words) or _match_time(words) or _match_field(words - {"name"})


def _match_field(words: WordSet) -> RoleCandidate | None:
    if words & {"cpt", "code"}:  # CPT 1, CPT 2 and so on
        words = frozenset(word for word in words if not word.isdigit())
    if phrase := _FIELD_PHRASES.get(words):
        return RoleCandidate(phrase.meaning, phrase.rank)
    if phrase := _FIELD_PHRASES.get(words - {"case", "surgery"}):
        return RoleCandidate(phrase.meaning, phrase.rank + _EXTRA_WORDS_RANK)
    return None


def _match_duration(words: WordSet) -> RoleCandidate | None:
    unit = next((unit for unit in MINUTES_PER_UNIT if unit in words), None)
    is_duration = unit is not None or "duration" in words or ("total" in words and len(words) > 1)
    if not is_duration:
        return None
    subject = words - _DURATION_QUALIFIERS
    if subject & {"scheduled", "booked", "estimated"}:
        subject -= {"case", "surgery", "procedure"}
    phrase = _DURATION_PHRASES.get(subject)
    if phrase is None and unit:  # Duration in minutes
        phrase = _DURATION_PHRASES.get(subject - {"in"})
    if phrase is None:
        return None
    return RoleCandidate(f"{phrase.meaning}_{unit or 'minutes'}", phrase.rank, has_explicit_unit=unit is not None)


def _match_time(words: WordSet) -> RoleCandidate | None:
    if phrase := _BOOKED_AT_PHRASES.get(words):
        return RoleCandidate(phrase.meaning, phrase.rank + _VAGUE_TIME_RANK)
    if phrase := _AMBIGUOUS_TIME_PHRASES.get(words - {"actual", "patient"}):
        role, alternative_role = phrase.meaning.split("|")
        return RoleCandidate(role, phrase.rank + _VAGUE_TIME_RANK, alternative_role=alternative_role)
    if words & {"dt", "date"}:
        date_words = (words - {"dt", "time", "actual"}) | {"date"}
        if phrase := _DATE_PHRASES.get(date_words):
            return RoleCandidate("occurred_at" if "time" in words else "date", phrase.rank + _VAGUE_TIME_RANK)

    subject = words - TIME_QUALIFIERS
    if not subject and "time" in words:
        return RoleCandidate("occurred_at", _BARE_TIME_RANK)
    phrase = _TIME_PHRASES.get(subject)
    # `Event` is a field, and only `Event Time` is a time.
    if phrase is None or (subject == words and words in _FIELD_PHRASES):
        return None
    if "date" in words and "time" not in words:
        return RoleCandidate(f"{phrase.meaning}_date", phrase.rank)
    return RoleCandidate(phrase.meaning, phrase.rank)
