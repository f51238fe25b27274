"""Parsing of numbers that have a decimal point or a decimal comma, and optional thousands separators."""

import re
from typing import Literal

from orcast.common.limits import MAX_MAGNITUDE

DecimalSeparator = Literal["point", "comma"]


class AmbiguousNumberError(ValueError):
    """The value depends on the decimal separator: `1,200` is either 1200 or 1.2."""


def _compile_number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    integer_part = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+|\d+"
    digits = rf"(?:{integer_part})(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[+-]?(?:{digits})(?:[eE][+-]?\d+)?")


_NUMBER_PATTERNS: dict[DecimalSeparator, re.Pattern[str]] = {
    "point": _compile_number_pattern(decimal=".", thousands=","),
    "comma": _compile_number_pattern(decimal=",", thousands="."),
}
_TO_FLOAT_LITERAL = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}


def find_decimal_separators(text: str) -> list[DecimalSeparator]:
    """Return the separators under which `text` is a number: both for `12` and `1,200`, and one for `1,5`."""
    return [separator for separator, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)]


def is_number(text: str) -> bool:
    return bool(find_decimal_separators(text))


def parse_number(text: str, decimal: DecimalSeparator | None = None) -> float:
    """Parse `text` as a number.

    Args:
        text: The digits, with any sign, separators and exponent.
        decimal: The separator to assume if `text` is ambiguous. With None, `1.200` is 1.2 and `1,200` is an error.

    Raises:
        AmbiguousNumberError: If `text` has an ambiguous comma and `decimal` is None.
        ValueError: If `text` is not a number or exceeds `MAX_MAGNITUDE`. Each message is a predicate, to which the
            caller prepends a subject. None contains `text`.
    """
    separators = find_decimal_separators(text)
    if not separators:
        raise ValueError("is not a number")
    if len(separators) == 1:
        decimal = separators[0]
    elif decimal is None and "," in text:
        raise AmbiguousNumberError("has a comma that could mark decimals or thousands")
    value = float(text.translate(_TO_FLOAT_LITERAL[decimal or "point"]))
    if abs(value) > MAX_MAGNITUDE:
        raise ValueError("is too large")
    return value


def parse_plain_decimal(digits: str) -> float:
    """Parse `digits` that cannot have a thousands separator, such as seconds, so that a comma is a decimal comma."""
    return float(digits.replace(",", "."))
