"""Synonyms that hospitals use for fields, milestones and statuses.

A heading is tokenized into a set of canonical words, so `WHEELS_IN_DTTM`, `wheelsIn` and `Time wheeled in` all match.
"""

import re
import unicodedata
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

WordSet = frozenset[str]

MAX_HEADING_LENGTH = 80

# Each line or semicolon-separated part is a canonical word followed by its synonyms. `a+b` expands to two words.
_SYNONYMS = """
case cases fall cas caso casus
encounter enc csn visit episode
log; appointment appt booking
id identifier number num no nr nbr key nummer numero ref reference #
recovery pacu aufwachraum awr sspi; discharge discharged; destination dest; postop; post
outcome disposition ausgang uitkomst; performed done attended; location loc; reason grund motif motivo reden; by
room or rm suite theatre theater ot saal salle quirofano sala kamer zaal ok bloc
surgery surgical surg operation operative operating op operatie cirugia cirurgia
procedure procedures proc eingriff prozedur intervention procedimiento ingreep verrichting acte procedimento intervento
description desc descr text title bezeichnung libelle omschrijving descripcion
code codes cd codigo
cpt hcpcs opcs ops ccam
service specialty speciality svc fachabteilung fachrichtung specialite servicio especialidad specialisme
department dept abteilung afdeling; line
surgeon physician operateur chirurg chirurgien cirujano cirurgiao chirurgo
consultant doctor provider operator medecin medico arzt
site hospital campus facility building clinic klinik krankenhaus standort hopital ziekenhuis locatie
site centro centre center
anaesthetist anesthetist anaesthesiologist anesthesiologist anasthesist anesthesiste
anaesthetist anaesthesist anesthesist anesthesioloog anasthesiologe anestesiologo anestesista
anaesthesia anesthesia anaesthetic anesthetic anes anaes anesth anaesth ane an narkose anasthesie anaesthesie
anaesthesia anesthesie anestesia
scheduled schedule sched sch planned plan geplant geplante geplanter prevu prevue prevista previsto geplande
scheduled gepland programada programado
booked; estimated estimate est expected predicted allotted allocated requested
start started starts begin began beginn anfang debut inicio aanvang inizio
end ended ends stop stopped finish finished complete completed comp ende fin einde eind fim fine
in into enter entry arrival arrive entree entrada eintritt
out exit leave left departure sortie salida austritt uit
wheels wheel wheeled
incision cut knife schnitt incisie
close closed closure naht fermeture cierre; closing; skin
intubation intubated; extubation extubated
date day datum fecha jour dag; dt; time tm zeit uhrzeit heure hora tijd hhmm
date+time datetime dttm dtm timestamp ts instant
at on; actual act real; patient pt pat
duration length dur dauer duree duracion duur durata duracao elapsed; total
minutes minute min mins minuten minutos; hours hour hrs h stunden uren horas heures; seconds secs sec s
name nm; of the to de der du en; primary main principal responsible lead attending
diagnosis dx diagnose diagnostic diagnostico indication indicatie; preop preoperative; pre
urgency priority dringlichkeit urgence urgentie prioriteit urgencia prioridad priorite
class classification; type typ tipo soort technique techniek art; status state statut etat estado stato
cancelled canceled cancel cancellation cancelation cxl canx
cancelled storniert abgesagt annule geannuleerd cancelado
last; yn flag is
age alter edad leeftijd idade; years yrs; sex gender geschlecht sexe sexo geslacht sesso genero
asa; bmi; score rating physical ps
event milestone; signal parameter vital vitals measure measurement meas observation variable; sign
drug medication med meds medicine; dose dosage amount; unit units uom; value result reading; action mar
occurred taken given administered administration admin observed; recorded
documented charted entered filed stored created
room+in einschleusung; room+out ausschleusung
"""
_MILESTONES = {
    "room_in": "wheels in, room in, wheels room in, in",
    "anaesthesia_start": "anaesthesia start",
    "intubation": "intubation",
    "procedure_start": "procedure start, incision, skin incision, incision start, incision skin start",
    "closing": "closing, closing/close start",
    "procedure_finish": "procedure end, close, skin/incision close, close/closing end",
    "extubation": "extubation",
    "anaesthesia_stop": "anaesthesia end",
    "room_out": "wheels out, room out, wheels room out, out",
}
TIME_QUALIFIERS = frozenset({"date", "dt", "time", "at", "actual", "patient", "of"})
_CLOCK_FORMAT = re.compile(r"\bh+:mm(:ss)?\b")
_TOKEN = re.compile(r"[^\W\d_]+|\d+|#")
_MIN_COMPOUND_PART_LENGTH = 2

StatusMeaning = Literal["cancelled", "booked", "completed"]

EMERGENCY = re.compile(r"(?<!non.)(?<!non)(emerg|immediate|\bstat\b|notfall|trauma|spoed|acuut)", re.IGNORECASE)
ROOM_NAME = re.compile(
    r"\b(?:(?:main|day|operating) )?"
    r"(?:or|ot|op|ok|th|rm|room|theat(?:re|er)|suite|(?:op-)?saal|salle|sala|quir[oó]fano)"
    r"(?:[ #._-]{0,2}\d{1,3}[a-z]?| [a-h])\b",
    re.IGNORECASE,
)
DITTO_MARKS = frozenset({'"', "''", "“", "”", "„", "〃", "ditto", "Ditto", "same", "Same", "idem", "as above"})
TO_FOLLOW = re.compile(
    r"t[./ ]{0,2}f\.?|(to )?follow\w*|next|then|anschl\w*\.?|[aà] (la )?suiv?[rt]e|aansl\w*", re.IGNORECASE
)

# These words mean a cancellation in any column. Longer words, such as `cancellous` and `annuloplasty`, do not match.
_CANCELLATION_STEMS = (
    "canc",
    "canx",
    "cxl",
    "postponed",
    "show",
    "not performed",
    "abgesagt",
    "storniert",
    "verschoben",
    "nul",
    "vervallen",
    "suspendid",
    "aplazad",
)
_CANCELLATION_PATTERN = (
    r"\b(?:canc(?:el+(?:ed|ation|a[dt][oa])?)?|canx|cxl(?:'?e?d)?|postponed|no.?show|not performed|abgesagt|storniert"
    r"|verschoben|annul[eé]e?|annullat[oa]|anulad[oa]|geannuleerd|vervallen|suspendid[oa]|aplazad[oa])\b"
)
_CANCELLATION_WORD = re.compile(_CANCELLATION_PATTERN)
_LEADING_CANCELLATION = re.compile(rf"(?:^|[(\[*:;-])\W*(?:(?:pt|patient|case|op|surgery)\W+)?{_CANCELLATION_PATTERN}")
_DOUBT = re.compile(r"\?|\b(?:not|nicht|non|if|may|might|possibl[ey]|risk|request\w*)\b")
_PAST_REFERENCE = re.compile(
    r"\b(?:prev\w*|last|before|prior|from|once|twice|times|earlier|slot|list|x ?\d)\b|\d[/.-]\d"
)
_STATUS_PATTERNS: dict[StatusMeaning, re.Pattern[str]] = {
    "cancelled": re.compile(
        r"not done|called off|did not attend|dna$|cx$|void|deleted|deferred|withdrawn|suspended|storn|annul"
        r"|abgesetzt|entf[aä]llt|reportée?$|uitgesteld|rinviat"
    ),
    "completed": re.compile(
        r"complet|done|performed|finished|closed|final|posted|discharged|in (?:progress|room|or|theatre)|started"
        r"|recovery|pacu|durchgef|erledigt|abgeschlossen|r[eé]alis[eé]|termin[eé]|realiza|uitgevoerd|voltooid|eseguit"
    ),
    "booked": re.compile(
        r"not cancel|sched|confirm|conf$|booked|planned|active|ok$|ready|arrived|checked|admitted|pre.?op|add.?on"
        r"|elective|urgent|emerg|routine|(?:in|out|day) ?(?:patient|case)|geplant|best[aä]tigt|pr[eé]vu|program"
        r"|gepland|bevestigd"
    ),
}


class Phrase(NamedTuple):
    """The meaning of a word set, and its rank among the phrases with that meaning. Rank 0 is the best."""

    meaning: str
    rank: int


def build_phrase_index(phrases_by_meaning: dict[str, str]) -> dict[WordSet, Phrase]:
    """Index phrases by word set. Each value of `phrases_by_meaning` is comma-separated, best first; `a/b` is either
    word.
    """
    index = {}
    for meaning, phrase_list in phrases_by_meaning.items():
        for rank, phrase in enumerate(phrase_list.split(",")):
            choices = [word.split("/") for word in phrase.split()]
            for words in product(*choices):
                index[frozenset(words)] = Phrase(meaning, rank)
    return index


def _build_canonical_words() -> dict[str, tuple[str, ...]]:
    canonical_words = {}
    for entry in re.split(r"[\n;]", _SYNONYMS.strip()):
        synonyms = entry.split()
        for synonym in synonyms:
            canonical_words[synonym] = tuple(synonyms[0].split("+"))
    return canonical_words


_CANONICAL_WORDS = _build_canonical_words()
MILESTONE_PHRASES = build_phrase_index(_MILESTONES)


@lru_cache(maxsize=4096)
def tokenize_heading(text: str) -> WordSet:
    """Return the canonical words of `text`. An unknown word is kept unchanged, so that the set matches no phrase."""
    if len(text) > MAX_HEADING_LENGTH:
        return frozenset({text})
    normalized = _strip_accents(text).lower()
    # A format hint such as hh:mm does not identify a column.
    normalized = _CLOCK_FORMAT.sub("duration" if re.search("dur|length", normalized) else "", normalized)
    normalized = normalized.replace("æ", "ae").replace("o.r.", "or ")
    words: set[str] = set()
    for token in _TOKEN.findall(normalized):
        words.update(_split_compound(token) or [token])
    if "room" in words:  # "operating room" is equivalent to "room"
        words.discard("surgery")
    return frozenset(words)


def _strip_accents(text: str) -> str:
    return "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))


@lru_cache(maxsize=4096)
def _split_compound(token: str) -> tuple[str, ...]:
    """Split `token`, such as `anesstart`, into canonical words. Return () unless every part is known."""
    if token in _CANONICAL_WORDS:
        return _CANONICAL_WORDS[token]
    split_indices = range(_MIN_COMPOUND_PART_LENGTH, len(token) - _MIN_COMPOUND_PART_LENGTH + 1)
    for split_index in reversed(split_indices):
        if token[:split_index] in _CANONICAL_WORDS and (remaining_words := _split_compound(token[split_index:])):
            return _CANONICAL_WORDS[token[:split_index]] + remaining_words
    return ()


def resolve_milestone_name(text: str) -> str | None:
    """Return the milestone that the event name `text` denotes, such as `room_in` for `Patient In Room`, or None."""
    words = tokenize_heading(text) - TIME_QUALIFIERS
    if "surgery" in words and words & {"start", "end"}:
        words = (words - {"surgery"}) | {"procedure"}
    if words <= {"in", "out"}:  # sufficient for a heading, but too vague for an event name
        return None
    phrase = MILESTONE_PHRASES.get(words)
    return phrase.meaning if phrase else None


@lru_cache(maxsize=4096)
def classify_status(text: str) -> StatusMeaning | None:
    """Return the meaning of the status `text`, or None if it is unknown."""
    status = text[:MAX_HEADING_LENGTH].lower()
    if (match := _CANCELLATION_WORD.search(status)) and not status.startswith("not cancel"):
        return None if "?" in status or _DOUBT.search(status[: match.start()]) else "cancelled"
    return next((meaning for meaning, pattern in _STATUS_PATTERNS.items() if pattern.match(status)), None)


def classify_remark(text: str) -> StatusMeaning | None:
    """Return whether the free `text` states that its case is cancelled. None means that it may."""
    remark = text.lower()
    if not _CANCELLATION_WORD.search(remark):
        return "booked"
    is_certain = _LEADING_CANCELLATION.search(remark) and not _PAST_REFERENCE.search(remark)
    return "cancelled" if is_certain and classify_status(text) == "cancelled" else None


def has_cancellation_word(texts: list[str]) -> bool:
    """Return whether any of `texts` may mention a cancellation. It is much faster than `classify_remark`."""
    joined_text = "\n".join(texts).lower()
    return any(stem in joined_text for stem in _CANCELLATION_STEMS)
