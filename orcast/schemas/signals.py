"""The physically possible range of each signal. Monitors send values outside it to indicate a missing reading."""

from orcast.common.limits import MAX_MAGNITUDE

# The minimum and maximum, in canonical units. The ranges are wide enough for cardiac arrest and hypothermic bypass.
VALID_RANGES: dict[str, tuple[float, float]] = {
    "heart_rate": (0, 350),  # /min
    "systolic_pressure": (0, 400),  # mmHg
    "diastolic_pressure": (0, 350),
    "mean_arterial_pressure": (0, 350),
    "spo2": (1, 100),  # %; a disconnected oximeter reports 0
    "etco2": (0, 250),  # mmHg
    "respiratory_rate": (0, 200),  # /min
    "temperature": (10, 47),  # °C
    "bis": (0, 100),
    "fio2": (10, 100),  # %
    "expired_sevoflurane": (0, 20),
    "expired_desflurane": (0, 30),
    "expired_nitrous_oxide": (0, 100),
    "mac": (0, 10),
    "propofol_rate": (0, 3000),  # mL/h
    "remifentanil_rate": (0, 3000),
}

# Sentinels for a missing reading. They are the only check on a site-specific signal, whose range is unknown.
MISSING_VALUE_SENTINELS = frozenset(
    {-99.9, -100, -999, -999.9, -1000, -9999, -10000, -32767, -32768, 32767, 8388607, 8388608}
)


def is_valid_reading(signal: str, value: float) -> bool:
    """Return whether `value`, in the canonical unit of `signal`, is a possible reading. NaN is not."""
    if signal not in VALID_RANGES:
        return abs(value) <= MAX_MAGNITUDE and value not in MISSING_VALUE_SENTINELS
    min_value, max_value = VALID_RANGES[signal]
    return min_value <= value <= max_value
