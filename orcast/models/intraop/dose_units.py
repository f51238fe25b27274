"""Conversion of dose units: 0.1 mg is 100 mcg, and 6 mg/h is 100 mcg/min.

Volumes never convert to masses, because concentrations differ.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple


class _Unit(NamedTuple):
    dimensions: tuple[str, ...]  # the numerator, then the sorted denominators
    factor: float


def _build_units(dimension: str, factors: dict[str, float]) -> dict[str, _Unit]:
    return {word: _Unit((dimension,), factor) for words, factor in factors.items() for word in words.split()}


_UNITS_BY_WORD = {
    **_build_units("mass", {"g gm gram gramme": 1e6, "mg milligram": 1e3, "mcg ug μg microgram microg": 1}),
    **_build_units("mass", {"ng nanogram": 1e-3, "kg kilogram": 1e9}),
    **_build_units("volume", {"l liter litre": 1e3, "ml cc milliliter millilitre": 1, "ul μl mcl": 1e-3}),
    **_build_units("units", {"u unit iu ie ui": 1, "mu miu milliunit milli-unit": 1e-3}),
    **_build_units("moles", {"mol": 1e3, "mmol": 1, "umol μmol micromol": 1e-3}),
    **_build_units("time", {"s sec second": 1 / 60, "min minute": 1, "h hr hour": 60, "d day": 24 * 60}),
}
_SIGNIFICANT_DIGITS = 12  # so that 0.1 mg is exactly 100 mcg


def convert_amount(amount: float, unit: str, target_unit: str) -> float | None:
    """Convert `amount` from `unit` to `target_unit`, or return None. If either is empty, `amount` is unchanged."""
    if unit == target_unit or not unit or not target_unit:
        return amount
    source = _parse_unit(unit)
    target = _parse_unit(target_unit)
    if source.dimensions != target.dimensions:
        return None
    return float(f"{amount * source.factor / target.factor:.{_SIGNIFICANT_DIGITS}g}")


@lru_cache(maxsize=1_024)
def is_convertible(unit: str, target_unit: str) -> bool:
    return convert_amount(1, unit, target_unit) is not None


def select_common_unit(units: Iterable[str]) -> str:
    """Return the most frequent unit of the most frequent dimension in `units`, or "" if all are empty."""
    counts = Counter(filter(None, units))
    counts_by_dimensions = Counter[tuple[str, ...]]()
    for unit, count in counts.items():
        counts_by_dimensions[_parse_unit(unit).dimensions] += count
    return max(
        counts, key=lambda unit: (counts_by_dimensions[_parse_unit(unit).dimensions], counts[unit], unit), default=""
    )


@lru_cache(maxsize=1_024)
def _parse_unit(text: str) -> _Unit:
    """Parse a unit such as `mcg/kg/min`, `mg per hour`, or UCUM's `ug/(kg.min)` and `ug.kg-1.min-1`."""
    # Case folding maps the micro sign to the Greek mu.
    normalized = re.sub(r"\{.*?\}|[\[\]()]|\^?-1", "", text.casefold())
    words = [word for word in re.split(r"\bper\b|[/.·*\s]+", normalized) if word] or [text]
    numerator, *denominators = map(_parse_unit_word, words)
    factor = numerator.factor
    for denominator in denominators:
        factor /= denominator.factor
    return _Unit((*numerator.dimensions, *sorted(denominator.dimensions[0] for denominator in denominators)), factor)


def _parse_unit_word(word: str) -> _Unit:
    """Look up `word`. An unknown word, such as `puff`, is a dimension of its own."""
    singular = word.removesuffix("s")
    return _UNITS_BY_WORD.get(word) or _UNITS_BY_WORD.get(singular) or _Unit((singular,), 1)
