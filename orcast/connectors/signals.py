"""Signal aliases, and conversion to each signal's canonical unit."""

import re
from functools import lru_cache
from typing import NamedTuple

# The factor that converts to the canonical unit, keyed by the result of `_normalize_unit`.
UnitFactors = dict[str, float]


class SignalDefinition(NamedTuple):
    """A signal's unit conversion factors, and its space-separated aliases in tables."""

    factors: UnitFactors
    aliases: str = ""


def _build_unit_factors(factor: float, unit_names: str) -> UnitFactors:
    return dict.fromkeys(unit_names.split(), factor)


# A six-digit unit is an ISO/IEEE 11073 (MDC) code, as monitors send it.
_PERCENT = _build_unit_factors(1.0, "% percent vol% volpercent %vol 262688 268384")
_RATE = _build_unit_factors(
    1.0,
    "/min 1/min min-1 bpm rpm beats/min beat/min breaths/min breath/min "
    "beatpermin pulspermin resppermin permin 264864 264896 264928",
)
_PRESSURE = {
    **_build_unit_factors(1.0, "mmhg torr 266016"),
    **_build_unit_factors(7.50062, "kpa kilopascal 265987"),
    **_build_unit_factors(0.735559, "cmh2o 266048"),
    **_build_unit_factors(0.750062, "hpa mbar hectopascal"),
}
_DIMENSIONLESS = _build_unit_factors(1.0, "1 dimless mac 262656")
_FLOW = _build_unit_factors(1.0, "ml/h ml/hr millilperhr 265266") | _build_unit_factors(60.0, "ml/min")
_MILLIGRAMS_PER_HOUR = {
    **_build_unit_factors(1.0, "mg/h mg/hr"),
    **_build_unit_factors(60.0, "mg/min"),
    **_build_unit_factors(0.001, "ug/h ug/hr mcg/h mcg/hr μg/h μg/hr"),
    **_build_unit_factors(0.06, "ug/min mcg/min μg/min"),
}
_CELSIUS = _build_unit_factors(1.0, "c cel degc celsius 268192")
_FAHRENHEIT = ("f", "degf", "fahr", "fahrenheit", "266560")

# Gases are converted between volume percent and partial pressure at sea level.
_MMHG_PER_PERCENT = 7.6
_CARBON_DIOXIDE = _PRESSURE | dict.fromkeys(_PERCENT, _MMHG_PER_PERCENT)
_GAS = _PERCENT | {unit: factor / _MMHG_PER_PERCENT for unit, factor in _PRESSURE.items()}

# Reference concentrations in mg/mL. As in VitalDB, a pump rate is stored as mL/h at this concentration.
PUMP_CONCENTRATIONS = {"propofol_rate": 20.0, "remifentanil_rate": 0.02}


def _build_pump_signal(signal: str) -> SignalDefinition:
    mass_factors = {unit: factor / PUMP_CONCENTRATIONS[signal] for unit, factor in _MILLIGRAMS_PER_HOUR.items()}
    return SignalDefinition(_FLOW | mass_factors)


SIGNALS = {
    "heart_rate": SignalDefinition(_RATE, "hr pulse pulserate"),
    "mean_arterial_pressure": SignalDefinition(_PRESSURE, "map mbp meanbp bpmean artmean abpmean nibpmean"),
    "systolic_pressure": SignalDefinition(_PRESSURE, "sbp sys systolic systolicbp bpsystolic systolicbloodpressure"),
    "diastolic_pressure": SignalDefinition(
        _PRESSURE, "dbp dia diastolic diastolicbp bpdiastolic diastolicbloodpressure"
    ),
    "spo2": SignalDefinition(_PERCENT, "o2sat oxygensaturation saturation"),
    "etco2": SignalDefinition(_CARBON_DIOXIDE, "endtidalco2"),
    "respiratory_rate": SignalDefinition(_RATE, "rr resp resprate respirations"),
    "temperature": SignalDefinition(_CELSIUS, "temp bodytemperature"),
    "bis": SignalDefinition(_DIMENSIONLESS, "bispectralindex"),
    "fio2": SignalDefinition(_GAS | {"1": 100.0}, "inspiredo2"),
    "expired_sevoflurane": SignalDefinition(_GAS, "etsevo etsevoflurane expsevo"),
    "expired_desflurane": SignalDefinition(_GAS, "etdes etdesflurane expdes"),
    "expired_nitrous_oxide": SignalDefinition(_GAS, "etn2o expn2o"),
    "mac": SignalDefinition(_DIMENSIONLESS),
    "propofol_rate": _build_pump_signal("propofol_rate"),
    "remifentanil_rate": _build_pump_signal("remifentanil_rate"),
}
_SIGNALS_BY_ALIAS = {
    spelling: name for name, signal in SIGNALS.items() for spelling in (name.replace("_", ""), *signal.aliases.split())
}


def resolve_signal_name(text: str) -> str | None:
    """Return the signal that `text` names, such as `heart_rate` for `Pulse`, or None."""
    return _SIGNALS_BY_ALIAS.get(re.sub(r"[\W_]+", "", text.lower()))


@lru_cache(maxsize=1024)
def _normalize_unit(unit: str) -> str:
    """Normalize `unit` so that UCUM's `mm[Hg]`, MDC's `MDC_DIM_MMHG` and `mm Hg` are equal."""
    # In UCUM, text in braces is an annotation, as in {resp}/min. An annotation alone is the unit 1.
    without_annotations = re.sub(r"\{[^{}]*\}", "", unit.casefold()) or "1"
    return re.sub(r"^mdc_dim_|[\s\[\]_°º]", "", without_annotations)


def is_flow_unit(unit: str) -> bool:
    """Return whether `unit` is volumetric, so that a pump rate depends on the drug's concentration. "" means mL/h."""
    return not unit or _normalize_unit(unit) in _FLOW


def convert_to_canonical_unit(signal: str, value: float, unit: str) -> float | None:
    """Convert `value` from `unit` to the canonical unit of `signal`.

    Returns:
        The converted value, or None if `unit` is not valid for `signal`. If `unit` is "" or `signal` is unknown,
        `value` is returned unchanged.
    """
    if not unit or signal not in SIGNALS:
        return value
    if signal == "temperature" and _normalize_unit(unit) in _FAHRENHEIT:
        return round((value - 32) / 1.8, 2)
    factor = SIGNALS[signal].factors.get(_normalize_unit(unit))
    if factor is None:
        return None
    if factor == 1:
        return value
    return round(value * factor, 2)
