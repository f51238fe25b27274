"""Parsing of numbers with either decimal separator."""

import pytest

from orcast.common.numbers import AmbiguousNumberError, parse_number


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1,5", 1.5), ("-0,125", -0.125), ("1.200", 1.2), ("1,200.5", 1200.5), ("1.200,5", 1200.5), ("1 200", 1200)],
)
def test_decimal_separator_is_inferred(text, expected):
    assert parse_number(text) == expected


def test_ambiguous_comma_raises_error():
    with pytest.raises(AmbiguousNumberError):
        parse_number("1,200")


@pytest.mark.parametrize(("decimal", "expected"), [("point", 1200), ("comma", 1.2)])
def test_decimal_argument_resolves_ambiguous_comma(decimal, expected):
    assert parse_number("1,200", decimal) == expected


@pytest.mark.parametrize("text", ["", "nan", "inf", "1_000", "1,2,3", "²", "1e400"])
def test_invalid_number_raises_error(text):
    with pytest.raises(ValueError, match=r"^is (not a number|too large)$"):
        parse_number(text)
