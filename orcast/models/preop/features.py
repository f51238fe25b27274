"""Extracts named features from a booking, and terms from each feature.

A feature is a number, a text or a set of weighted labels. A view is one way of extracting terms; each (field, view)
pair is a block of columns with its own prior.
"""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from sys import intern

from orcast.common.limits import MAX_CASE_MINUTES
from orcast.common.numbers import parse_number
from orcast.common.time import DAY, HOUR
from orcast.models.codes.terms import extract_ngrams, normalize_text, tokenize_text
from orcast.schemas.records import CaseRecord

WeightedLabels = tuple[tuple[str, float], ...]
FeatureValue = float | str | WeightedLabels
BookingFeatures = dict[str, FeatureValue]

BOOKED_FEATURE = "scheduled_minutes"
BASE_MODEL_FEATURE = "base_model"
ATTRIBUTE_PREFIX = "attributes."
NOTE_ATTRIBUTE_PREFIX = ATTRIBUTE_PREFIX + "note_"  # extracted from the note
TEXT_FIELDS = ("procedure", "diagnosis", "note")
STAFF_FIELDS = ("surgeon", "anaesthetist")
CATEGORICAL_FIELDS = (*STAFF_FIELDS, "site", "room", "service", "urgency", "anaesthesia_type")

_NUMBER_REGEX = r"\d{1,12}(?:[.,]\d{1,12})?"
_BOUNDED_NUMBER_PATTERN = re.compile(rf"[<>≤≥~]?=? ?(-?{_NUMBER_REGEX}) ?\+?")
_AGE_PART_PATTERN = re.compile(rf"({_NUMBER_REGEX})[ -]?([^\W\d]+)")
_YEARS_PER_UNIT = {
    unit: years
    for years, units in (
        (1.0, "y yo yr yrs year years j jr jaar jahr jahre an ans ano anos anni 岁 歳"),
        (1 / 12, "m mo mos mth mths month months mnd maand maanden monat monate mois mes meses mesi 月 个月"),
        (7 / 365.25, "w wk wks week weeks weken woche wochen semaine semaines semana semanas 周"),
        (1 / 365.25, "d day days dag dagen tag tage jour jours dia dias 天"),
    )
    for unit in units.split()
}
_SEPARATOR_PATTERN = re.compile(r"[+;,&、]| / ")
_UNILATERAL_WORDS = (
    "left",
    "right",
    "lt",
    "rt",
    "links",
    "rechts",
    "gauche",
    "droit",
    "droite",
    "izquierda",
    "derecha",
)
_BILATERAL_WORDS = ("both", "bilat", "bil", "beiderzijds", "bdz", "beidseits", "bilaterale")
_LATERALITY_BY_WORD = dict.fromkeys(_UNILATERAL_WORDS, "unilateral") | dict.fromkeys(_BILATERAL_WORDS, "bilateral")

MAX_COUNTED_PARTS = 5
NGRAM_SIZE = 4
UNPAIRED_FIELDS = ("procedure", "note", "site")

# A feature paired with the procedure, to model their interaction.
ProcedurePair = tuple[str, str]


def extract_features(booking: CaseRecord) -> BookingFeatures:
    """Return the features of `booking` by name, omitting blank and absent fields."""
    features: BookingFeatures = {}
    for name in TEXT_FIELDS + CATEGORICAL_FIELDS:
        if text := normalize_text(getattr(booking, name) or ""):
            features[name] = text
    if booking.scheduled_minutes and booking.scheduled_minutes <= MAX_CASE_MINUTES:
        features[BOOKED_FEATURE] = booking.scheduled_minutes
    if booking.scheduled_start:
        # Use UTC: Kafka drops the offset, and a forecast must not depend on the transport.
        days, seconds = divmod(booking.scheduled_start.timestamp(), DAY)
        features["scheduled_start.hour"] = seconds / HOUR
        features["scheduled_start.weekday"] = days % 7
    if booking.last_case is not None:
        features["last_case"] = float(booking.last_case)
    if codes := sorted({normalize_text(code) for code in booking.procedure_codes} - {""}):
        features["procedure_codes"] = tuple((code, 1.0) for code in codes)
    for name, value in sorted(booking.attributes.items()):
        feature_value = parse_attribute(value) if isinstance(value, str) else float(value)
        if feature_value != "" and not name.endswith("@span"):  # @span is a value's location in the note
            features[intern(ATTRIBUTE_PREFIX + name)] = feature_value
    return features


@lru_cache(maxsize=2**12)
def parse_attribute(value: str) -> float | str:
    """Parse `value` as a number (">89", or "3 years 4 months" in years), or else return its normalized text.

    An ambiguous number such as "1,200" remains text.
    """
    text = normalize_text(value)
    try:
        if number := _BOUNDED_NUMBER_PATTERN.fullmatch(text):
            return parse_number(number[1])
        if _is_age(text):
            return sum(parse_number(count) * _YEARS_PER_UNIT[unit] for count, unit in _AGE_PART_PATTERN.findall(text))
    except ValueError:
        return text
    return text


def _is_age(text: str) -> bool:
    """Return whether `text` is counts of time units, with at most one other word such as "and" or "old"."""
    units = [unit for _, unit in _AGE_PART_PATTERN.findall(text)]
    if not units or not text[0].isdigit():
        return False
    if not all(unit in _YEARS_PER_UNIT for unit in units):
        return False
    other_words = tokenize_text(_AGE_PART_PATTERN.sub("", text))
    return len(other_words) <= 1


def split_procedures(text: str) -> list[str]:
    """Split `text` into its procedures or diagnoses, mapping laterality to "unilateral" or "bilateral"."""
    parts = []
    for part in _SEPARATOR_PATTERN.split(text):
        if tokens := [_LATERALITY_BY_WORD.get(word, word) for word in tokenize_text(part)]:
            parts.append(" ".join(sorted(tokens)))
    return parts


def iter_categorical_features(features: BookingFeatures) -> Iterator[tuple[str, FeatureValue | ProcedurePair]]:
    """Yield each non-numeric feature, both alone and paired with the procedure."""
    procedure = features.get("procedure")
    for name, value in features.items():
        if isinstance(value, float):
            continue
        yield name, value
        if isinstance(value, str) and isinstance(procedure, str) and name not in UNPAIRED_FIELDS:
            yield name, (value, procedure)


def extract_terms(name: str, value: FeatureValue | ProcedurePair) -> dict[tuple[str, str], float]:
    """Return the weight of each (view, term) of the feature `name`."""
    if isinstance(value, tuple):
        is_pair = isinstance(value[0], str)
        if is_pair:
            return {("paired", "\n".join(map(str, value))): 1.0}
        return {("label", label[0]): float(label[1]) for label in value}
    text = str(value)
    tokens = tokenize_text(text)
    if name == "note":
        return _weight_terms_equally("word", tokens)
    terms = {("whole", text): 1.0}
    if name in CATEGORICAL_FIELDS or (name.startswith(ATTRIBUTE_PREFIX) and len(tokens) < 2):
        return terms
    parts = split_procedures(text)
    terms |= {("part", part): 1.0 for part in parts}
    terms |= _weight_terms_equally("word", tokens)
    if not name.startswith(ATTRIBUTE_PREFIX):
        # One term per part after the first, so that their effects are cumulative.
        terms |= {("count", str(extra_count)): 1.0 for extra_count in range(1, min(len(parts), MAX_COUNTED_PARTS))}
        terms |= _weight_terms_equally("gram", extract_ngrams(tokens, NGRAM_SIZE))
    return terms


def _weight_terms_equally(view: str, terms: list[str]) -> dict[tuple[str, str], float]:
    """Give the distinct `terms` equal weights with unit L2 norm, so that text length has no effect."""
    distinct = dict.fromkeys(terms)
    return {(view, term): 1 / math.sqrt(len(distinct)) for term in distinct}
