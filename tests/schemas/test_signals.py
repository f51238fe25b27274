"""Valid ranges and unit conversion of vital signs."""

import math

import pytest

from orcast.connectors.signals import SIGNALS, convert_to_canonical_unit
from orcast.schemas.signals import VALID_RANGES, is_valid_reading


def test_every_standard_signal_has_valid_range():
    assert VALID_RANGES.keys() == SIGNALS.keys()


@pytest.mark.parametrize("sentinel", [-999, -100, -99.9, 8388607, math.nan])
def test_missing_value_sentinel_is_invalid_for_every_signal(sentinel):
    assert not [signal for signal in [*SIGNALS, "site_specific"] if is_valid_reading(signal, sentinel)]


@pytest.mark.parametrize(
    ("signal", "value"), [("heart_rate", 0), ("temperature", 18), ("propofol_rate", 999), ("base_excess", -12)]
)
def test_survivable_extreme_is_valid(signal, value):
    assert is_valid_reading(signal, value)


@pytest.mark.parametrize(
    ("signal", "value", "unit", "expected"),
    [
        ("respiratory_rate", 12, "{resp}/min", 12),
        ("heart_rate", 66, "{H.B.}/min", 66),
        ("spo2", 97, "%{saturation}", 97),
        ("bis", 45, "{score}", 45),
        ("propofol_rate", 600, "mg/h", 30),
        ("remifentanil_rate", 10, "µg/min", 30),
        ("heart_rate", 66, "{beats}/h", None),
    ],
)
def test_value_is_converted_to_canonical_unit(signal, value, unit, expected):
    assert convert_to_canonical_unit(signal, value, unit) == expected
