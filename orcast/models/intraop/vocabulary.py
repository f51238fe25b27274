"""The signals, tokens and categories that the intraoperative networks accept, learned from the training data."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import not_
from typing import Annotated, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from orcast.charts.chart import ChartEntry, normalize_name
from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.intraop.dose_units import convert_amount, is_convertible, select_common_unit
from orcast.models.intraop.signal_validation import ReferenceRange, mask_possible_values
from orcast.schemas.records import MILESTONES, CaseRecord, Span

MIN_CASES_PER_NAME = 5
MIN_CASES_PER_CATEGORY = 15
CASES_FOR_HALF_GAIN = 5_000
MAX_SIGNALS = 32
MAX_TOKENS = 2_000
MAX_TIMERS = 40
MAX_TOKENS_WITHOUT_LSTM = 8
MAX_WORDS = 3_000
MAX_SAMPLED_CASES = 1_500
CATEGORY_FIELDS = ("site", "room", "surgeon", "anaesthetist", "service", "urgency", "anaesthesia_type", "last_case")

_Value = TypeVar("_Value")


class RobustScale(BaseModel):
    """A robust centre and spread. Values outside [`low`, `high`] are treated as artefacts and clipped."""

    centre: float = 0.0
    spread: float = 1.0
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def from_values(cls, values: Sequence[float] | FloatArray) -> "RobustScale":
        if len(values) == 0:
            return cls()
        low, lower, centre, upper, high = np.quantile(values, [0.002, 0.1, 0.5, 0.9, 0.998])
        normal_sigma = (upper - lower) / 2.56
        spread = max(normal_sigma, (high - low) / 100)
        if upper == lower:  # nearly constant
            spread = (high - low) / 4 or 1.0
        # A pump's bolus can be 100 times its rate, and would dominate the running averages.
        return cls(centre=centre, spread=spread, low=low, high=min(high, centre + 6 * spread))

    def scale_amount(self, amount: float | None) -> float:
        """Standardize the logarithm of `amount`. None maps to the centre."""
        log_amount = self.centre if amount is None else compute_signed_log(amount)
        return (min(max(log_amount, self.low), self.high) - self.centre) / self.spread


def build_tokens(entry: ChartEntry) -> tuple[str, ...]:
    if entry.kind == "event":
        return (f"event:{entry.name}",)
    return _build_drug_tokens(entry.name, entry.action)


def _build_drug_tokens(drug: str, action: str) -> tuple[str, ...]:
    return f"medication:{drug}", f"medication:{drug} {action}"


def _convert_entry_amount(entry: ChartEntry, unit: str) -> float | None:
    return None if entry.amount is None else convert_amount(entry.amount, entry.unit, unit)


def compute_signed_log(amount: float) -> float:
    return math.copysign(math.log1p(abs(amount)), amount)


def extract_categories(booking: CaseRecord) -> list[str]:
    fields = {name: getattr(booking, name) for name in CATEGORY_FIELDS}
    fields |= {
        f"@{normalize_name(name)}": value for name, value in booking.attributes.items() if type(value) is not float
    }
    return sorted(f"{name}={normalize_name(str(value))}" for name, value in fields.items() if value not in (None, ""))


def extract_subwords(booking: CaseRecord) -> list[str]:
    """Return the procedure's words and character trigrams, so that a new or misspelt name resembles known ones."""
    words = [f" {word} " for word in re.findall(r"\w+", (booking.procedure or "").casefold())]
    return sorted({*words, *(word[start : start + 3] for word in words for start in range(len(word) - 2))})


class Vocabulary(BaseModel):
    """The input names of the networks. Order matters: a name's index is its row in the weights."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    signals: dict[str, RobustScale] = {}
    tokens: dict[str, RobustScale] = {}  # events and drugs, with the scale of their log amounts
    # The tokens whose minutes since last occurrence are a feature.
    timers: Annotated[list[str], Field(alias="clocks")] = []
    categories: dict[str, float] = {}  # gains that attenuate rare categories, which could identify patients
    subwords: Annotated[list[str], Field(alias="fragments")] = []
    # Models of release 0.1.0 have neither field, and skip validation and conversion. Empty values are not serialized,
    # so that those models keep their ids.
    reference_ranges: Annotated[dict[str, ReferenceRange], Field(alias="usual")] = Field(default={}, exclude_if=not_)
    units: dict[str, str] = Field(default={}, exclude_if=not_)  # the dose unit of each token that has one

    @cached_property
    def indices(self) -> dict[str, dict[str, int]]:
        """For each field, the index of each name."""
        return {
            field: {name: index for index, name in enumerate(getattr(self, field))} for field in Vocabulary.model_fields
        }

    @cached_property
    def timer_index_by_token(self) -> IndexArray:
        """For each token, the index of its timer, or -1."""
        return np.array([self.indices["timers"].get(token, -1) for token in self.tokens], np.intp)

    @cached_property
    def reference_bounds(self) -> FloatArray:
        """The lower and upper reference bound of each signal, with shape (2, signals)."""
        unbounded = ReferenceRange(-math.inf, math.inf)
        return np.reshape([self.reference_ranges.get(signal, unbounded) for signal in self.signals], (-1, 2)).T

    def convert_dose(self, token: str, entry: ChartEntry) -> float | None:
        """Return the amount of `entry` in the training unit of `token`, or None if it is absent or not convertible."""
        return _convert_entry_amount(entry, self.units.get(token, ""))

    def is_dose_ignored(self, drug: str, action: str, unit: str) -> bool:
        """Return whether `drug` is known but `unit` converts to none of its training units."""
        trained_units = [
            self.units.get(token, "") for token in _build_drug_tokens(drug, action) if token in self.tokens
        ]
        return bool(trained_units) and not any(is_convertible(unit, trained_unit) for trained_unit in trained_units)

    @property
    def requires_lstm(self) -> bool:
        """Whether the inputs justify an LSTM. Timers fully describe a few events that have no amounts."""
        has_amounts = any(scale.low != scale.high for scale in self.tokens.values())
        return bool(self.signals) or has_amounts or len(self.tokens) > MAX_TOKENS_WITHOUT_LSTM

    def has_name(self, kind: str, name: str) -> bool:
        return name in self.signals if kind == "vitals" else f"{kind}:{name}" in self.tokens

    def extend_with_cases(self, cases: Sequence[PastCase], span: Span) -> "Vocabulary":
        """Return this vocabulary with the new names in `cases` appended, so that trained weights keep their rows."""
        tokens, units, timer_tokens = _fit_tokens(cases, span)
        readings = _sample_possible_readings(cases)
        signals = {name: RobustScale.from_values(np.concatenate(by_case)) for name, by_case in readings.items()}
        reference_ranges = {name: ReferenceRange.from_readings(name, by_case) for name, by_case in readings.items()}
        categories = _count_common_names(
            (extract_categories(case.booking) for case in cases), MIN_CASES_PER_CATEGORY, MAX_WORDS
        )
        subwords = _count_common_names(
            (extract_subwords(case.booking) for case in cases), MIN_CASES_PER_CATEGORY, MAX_WORDS
        )
        gains = {name: count / (count + CASES_FOR_HALF_GAIN) for name, count in categories.items()}
        return Vocabulary(
            signals=_append_new_items(self.signals, signals),
            tokens=_append_new_items(self.tokens, tokens),
            timers=list(dict.fromkeys(self.timers + timer_tokens[:MAX_TIMERS])),
            categories=_append_new_items(self.categories, gains),
            subwords=list(dict.fromkeys([*self.subwords, *subwords])),
            reference_ranges=_append_new_items(self.reference_ranges, reference_ranges),
            units=_append_new_items(self.units, units),
        )


def _append_new_items(existing: dict[str, _Value], additional: dict[str, _Value]) -> dict[str, _Value]:
    return existing | {name: value for name, value in additional.items() if name not in existing}


def _count_common_names(names_by_case: Iterable[Iterable[str]], min_count: int, max_names: int) -> dict[str, int]:
    counts = Counter(name for names in names_by_case for name in set(names))
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:max_names]
    return {name: count for name, count in ranked if count >= min_count}


def _sample_possible_readings(cases: Sequence[PastCase]) -> dict[str, list[FloatArray]]:
    """Return each common signal's possible values, as one array per case for a sample of `cases`."""
    signals_by_case = [
        {
            name
            for (kind, name), first_time in case.chart.get_first_times_by_name().items()
            if kind == "vitals" and first_time < case.stop
        }
        for case in cases
    ]
    samples: dict[str, list[FloatArray]] = {
        name: [] for name in _count_common_names(signals_by_case, MIN_CASES_PER_NAME, MAX_SIGNALS)
    }
    sample_counts = Counter[str]()
    for case, names in zip(cases, signals_by_case, strict=True):
        if not any(name in samples and sample_counts[name] < MAX_SAMPLED_CASES for name in names):
            continue
        sample_counts.update(names)
        values_by_signal = defaultdict[str, list[FloatArray]](list)
        for name, values in _iter_readings(case):
            values_by_signal[name].append(values)
        for name in values_by_signal.keys() & samples.keys():
            values = np.concatenate(values_by_signal[name])
            if (is_possible := mask_possible_values(name, values)).any():
                samples[name].append(values[is_possible])
    return {name: by_case for name, by_case in samples.items() if by_case}


def _iter_readings(case: PastCase) -> Iterator[tuple[str, FloatArray]]:
    """Yield (signal, values) from the vitals frames of `case`, then from its vitals entries."""
    for names, _, frames in case.chart.vitals_frames.iter_frames(-math.inf, case.stop):
        _occurred, *columns = frames.T
        yield from zip(map(normalize_name, names), columns, strict=True)
    for entry in case.chart.get_valid_entries(-math.inf, case.stop):
        for name, value in (entry.values or {}).items():
            yield normalize_name(name), np.array([value])


def _fit_tokens(cases: Sequence[PastCase], span: Span) -> tuple[dict[str, RobustScale], dict[str, str], list[str]]:
    """Return the common tokens' scales, their units, and the timer candidates in descending order of score."""
    entries_with_amounts = defaultdict[str, list[ChartEntry]](list)
    remaining_fractions = defaultdict[str, list[float]](list)  # per case, after the token's last entry
    for case in cases:
        for token, entry in _find_last_entries(case, span).items():
            remaining_fractions[token].append(min((case.stop - entry.documented_time) / (case.stop - case.start), 1))
            if entry.amount is not None:
                entries_with_amounts[token].append(entry)
    common_tokens = [token for token, fractions in remaining_fractions.items() if len(fractions) >= MIN_CASES_PER_NAME]
    common_tokens.sort(key=lambda token: (-len(remaining_fractions[token]), token))
    del common_tokens[MAX_TOKENS:]

    def is_distinct(token: str) -> bool:
        """Return False for the (drug, action) token of a drug that has only that action."""
        drug, _, action = token.partition(" ")
        return not action or remaining_fractions[token] != remaining_fractions[drug]

    milestones = {f"event:{name}" for name in MILESTONES}
    timer_tokens = [token for token in common_tokens if is_distinct(token)]
    timer_tokens.sort(
        key=lambda token: (token not in milestones, -_score_timer_token(remaining_fractions[token]), token)
    )

    units = {
        token: unit
        for token in common_tokens
        if (unit := select_common_unit(entry.unit for entry in entries_with_amounts[token]))
    }
    scales = {}
    for token in common_tokens:
        amounts = (_convert_entry_amount(entry, units.get(token, "")) for entry in entries_with_amounts[token])
        scales[token] = RobustScale.from_values(
            [compute_signed_log(amount) for amount in amounts if amount is not None]
        )
    return scales, units, timer_tokens


def _find_last_entries(case: PastCase, span: Span) -> dict[str, ChartEntry]:
    """Return each token's last entry before the stop of `case`."""
    last_entries: dict[str, ChartEntry] = {}
    for entry in case.chart.get_valid_entries(-math.inf, case.stop - 1e-3):
        if entry.kind != "vitals" and entry.name not in (span.start, span.stop):
            last_entries |= dict.fromkeys(build_tokens(entry), entry)
    return last_entries


def _score_timer_token(remaining_fractions: list[float]) -> float:
    """Score a token highly if it is frequent and occurs late, at a consistent fraction of the case."""
    return float(
        len(remaining_fractions) ** 0.3 * (1 - np.mean(remaining_fractions)) / (0.1 + np.std(remaining_fractions))
    )
