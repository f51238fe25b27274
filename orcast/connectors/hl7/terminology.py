"""Resolution of senders' codes to signals, events, booking fields and result statuses.

A coded field may have a code, a text or both, in any letter case. A feed repeats a small set of them, so results are
cached.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Generic, Literal, NamedTuple, TypeVar

from orcast.connectors.hl7.identifiers import parse_location
from orcast.connectors.hl7.message import Segment
from orcast.connectors.hl7.settings import Hl7Settings, find_mapped_name
from orcast.connectors.signals import PUMP_CONCENTRATIONS, convert_to_canonical_unit, is_flow_unit
from orcast.connectors.vocabulary import resolve_milestone_name

# The ISO/IEEE 11073 (MDC) code and reference id, or the LOINC code, of each source, in priority order: an arterial line
# before a cuff, the ECG before the pulse oximeter.
_SIGNAL_CODES: dict[str, list[str]] = {
    "heart_rate": [
        "147842 MDC_ECG_HEART_RATE",
        "8867-4",
        "149522 MDC_BLD_PULS_RATE_INV",
        "149530 MDC_PULS_OXIM_PULS_RATE",
        "8889-8",
        "149538 NOM_PLETH_PULS_RATE",
        "149514 MDC_PULS_RATE",
        "149546 MDC_PULS_RATE_NON_INV",
    ],
    "systolic_pressure": [
        "150033 MDC_PRESS_BLD_ART_SYS",
        "150037 MDC_PRESS_BLD_ART_ABP_SYS",
        "150017 MDC_PRESS_BLD_SYS",
        "8480-6",
        "150021 MDC_PRESS_BLD_NONINV_SYS",
        "150301 MDC_PRESS_CUFF_SYS",
    ],
    "diastolic_pressure": [
        "150034 MDC_PRESS_BLD_ART_DIA",
        "150038 MDC_PRESS_BLD_ART_ABP_DIA",
        "150018 MDC_PRESS_BLD_DIA",
        "8462-4",
        "150022 MDC_PRESS_BLD_NONINV_DIA",
        "150302 MDC_PRESS_CUFF_DIA",
    ],
    "mean_arterial_pressure": [
        "150035 MDC_PRESS_BLD_ART_MEAN",
        "150039 MDC_PRESS_BLD_ART_ABP_MEAN",
        "150019 MDC_PRESS_BLD_MEAN",
        "8478-0",
        "150023 MDC_PRESS_BLD_NONINV_MEAN",
        "150303 MDC_PRESS_CUFF_MEAN",
    ],
    "spo2": ["150456 MDC_PULS_OXIM_SAT_O2", "59408-5", "2708-6"],
    "etco2": ["151708 MDC_CONC_AWAY_CO2_ET", "151728 MDC_AWAY_CO2_ET", "19891-1", "19889-5"],
    "respiratory_rate": [
        "151594 MDC_CO2_RESP_RATE",
        "151570 MDC_AWAY_RESP_RATE",
        "151562 MDC_RESP_RATE",
        "151552 NOM_RESP",
        "9279-1",
        "151586 MDC_VENT_RESP_RATE",
        "151578 MDC_TTHOR_RESP_RATE",
    ],
    "temperature": [
        "150368 MDC_TEMP_CORE",
        "150372 MDC_TEMP_ESOPH",
        "150380 MDC_TEMP_NASOPH",
        "150348 MDC_TEMP_FOLEY",
        "150364 MDC_TEMP_BODY",
        "8310-5",
        "150344 MDC_TEMP",
    ],
    "bis": ["153644 MDC_EEG_BISPECTRAL_INDEX"],
    "fio2": ["152196 MDC_CONC_AWAY_O2_INSP", "3150-0"],
    "expired_sevoflurane": ["152096 MDC_CONC_AWAY_SEVOFL_ET"],
    "expired_desflurane": ["152084 MDC_CONC_AWAY_DESFL_ET"],
    "expired_nitrous_oxide": ["152108 MDC_CONC_AWAY_N2O_ET"],
    "mac": ["152864 MDC_CONC_MAC_SUM", "152872 MDC_CONC_MAC"],
    "propofol_rate": [],
    "remifentanil_rate": [],
}

_MDIL_CODE = re.compile(r"[\da-f]{4}-[\da-f]{4}", re.IGNORECASE | re.ASCII)

_MAPPED_RANK = -1  # a site's mapping has priority over every standard source
_RESOLVER_CACHE_SIZE = 8192

Category = TypeVar("Category")

_MAX_QUOTED_CODE_LENGTH = 60

ResultStatus = Literal["withdrawn", "corrected", "absent", "valid"]

_NUMERIC_TYPES = ("NM", "SN", "ST", "")
_INVALID_FLAG = re.compile(r"\b(INV|DEMO|TEST|CAL|NAV)\b", re.IGNORECASE)  # in OBX-8, as PCD-01 uses it
_CHANNEL_CACHE_SIZE = 8192
_MAX_CHANNEL_KEY_LENGTH = 1_000


class TermClassifier(Generic[Category]):
    """Classifies a coded field with regular expressions.

    Args:
        patterns: For each category, a pattern that must match a whole normalized term. The first match wins.
    """

    def __init__(self, patterns: dict[Category, str]) -> None:
        self._patterns = {category: re.compile(pattern) for category, pattern in patterns.items()}
        self.classify = lru_cache(maxsize=1024)(self._classify)

    def _classify(self, names: tuple[str, ...]) -> Category | None:
        """Return the first category that matches any of `names` (a field's codes and texts), or None."""
        terms = [_normalize_term(name) for name in names]
        for category, pattern in self._patterns.items():
            if any(map(pattern.fullmatch, terms)):
                return category
        return None


def _normalize_term(text: str) -> str:
    """Casefold `text`, strip its accents, and replace each run of punctuation with a space."""
    letters = (letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    return re.sub(r"[\W_]+", " ", "".join(letters).casefold()).strip()


def quote_code(names: Sequence[str]) -> str:
    """Quote a field's code and text for a diagnostic message."""
    return repr("^".join(names[:2])[:_MAX_QUOTED_CODE_LENGTH])


# HL7 table 0085.
_RESULT_STATUSES = TermClassifier[ResultStatus](
    {
        "withdrawn": r"d|w|deleted?|wrong( patient)?|(entered )?in error|withdrawn|retracted|removed|invalid",
        "corrected": r"c|a|correct(ed|ion)( result)?|amended|modified",
        "absent": r"x|i|n|o|pending|not asked|cancell?ed",
        "valid": r"f|r|p|s|u|b|v|final( result)?|preliminary|partial|(un)?verified",
    }
)


def parse_result_status(observation: Segment, warnings: list[str]) -> ResultStatus:
    """Parse OBX-11 of `observation`. An unknown status counts as "valid", and is appended to `warnings`."""
    names = observation.get_names(11)
    if not names:
        return "valid"
    status = _RESULT_STATUSES.classify(names)
    if status is None:
        warnings.append(f"the result status {quote_code(names)} is unknown, so the result is treated as valid")
    return status or "valid"


class SignalSource(NamedTuple):
    """A signal and the priority of its source. Among simultaneous sources, the lowest `rank` wins."""

    signal: str
    rank: int


def _build_signal_sources() -> dict[str, SignalSource]:
    sources = {}
    for signal, ranked_codes in _SIGNAL_CODES.items():
        for rank, names in enumerate(ranked_codes):
            for name in names.split():
                sources[name] = SignalSource(signal, rank)
    canonical_sources = {signal.upper(): SignalSource(signal, 0) for signal in _SIGNAL_CODES}
    return sources | canonical_sources


# Keyed by code, by MDC reference id, and by the upper-case signal name.
SIGNAL_SOURCES = _build_signal_sources()


def prepend_mdc_codes(names: tuple[str, ...]) -> tuple[str, ...]:
    """Return `names`, preceded by the MDC equivalent of each Philips MDIL code.

    MDIL codes are MDC codes in hexadecimal: 0002-4182 is 147842.
    """
    decimal_codes = (str(int(name.replace("-", ""), 16)) for name in names if _MDIL_CODE.fullmatch(name))
    return (*decimal_codes, *names)


class ObservationTarget(NamedTuple):
    """The booking field, event or signal that an OBX segment reports. All are None for an unknown code."""

    field: str | None
    event: str | None
    source: SignalSource | None


class CodeResolver:
    """Resolves codes and locations with the site's mappings first, then the standard ones.

    Attributes:
        resolve_observation: Cached function from the names in OBX-3 to an `ObservationTarget`.
        resolve_location: Cached function from a location's components and site to a `Location`.
    """

    def __init__(self, settings: Hl7Settings) -> None:
        self._settings = settings
        self.resolve_observation = lru_cache(_RESOLVER_CACHE_SIZE)(self._resolve_observation)
        self.resolve_location = lru_cache(_RESOLVER_CACHE_SIZE)(partial(parse_location, mapping=settings.rooms))

    def _resolve_observation(self, names: tuple[str, ...]) -> ObservationTarget:
        return ObservationTarget(
            find_mapped_name(self._settings.fields, *names),
            self.resolve_event(names),
            self._resolve_signal_source(names),
        )

    def resolve_event(self, names: tuple[str, ...]) -> str | None:
        """Return the event name that any of `names` denotes, or None."""
        if mapped_name := find_mapped_name(self._settings.events, *names):
            return resolve_milestone_name(mapped_name) or mapped_name
        return next(filter(None, map(resolve_milestone_name, names)), None)

    def _resolve_signal_source(self, names: tuple[str, ...]) -> SignalSource | None:
        names = prepend_mdc_codes(names)
        if mapped_name := find_mapped_name(self._settings.signals, *names):
            return SignalSource(mapped_name, _MAPPED_RANK)
        # A vendor code can collide with a standard one, so the reference id has priority.
        reference_ids = [name for name in names if name.startswith("MDC_")]
        sources = (SIGNAL_SOURCES.get(name.upper()) for name in (*reference_ids, *names))
        return next(filter(None, sources), None)


class DeviceChannel(NamedTuple):
    """The metadata of a reading: everything in its OBX segment except the value and time.

    Attributes:
        source: The signal, or None if the observation is not a known signal.
        has_value: Whether the result status allows a value.
        is_withdrawal: Whether it withdraws the previous reading of this source and time.
        is_structured: Whether the value has type SN, whose first component is a comparator.
        unit: The unit to convert from.
        concentration_ratio: The concentration of a pump's drug divided by the reference concentration.
        skip_reason: Why the channel's values are skipped, or "".
        warnings: Warnings to report for each reading.
    """

    source: SignalSource | None = None
    has_value: bool = False
    is_withdrawal: bool = False
    is_structured: bool = False
    unit: str = ""
    concentration_ratio: float = 1.0
    skip_reason: str = ""
    warnings: tuple[str, ...] = ()


class ChannelCache:
    """A bounded cache of parsed channels. A monitor repeats the same metadata in every message."""

    def __init__(self, settings: Hl7Settings, resolver: CodeResolver) -> None:
        self._settings = settings
        self._resolver = resolver
        self._channels: dict[object, DeviceChannel] = {}

    def get_channel(self, observation: Segment) -> DeviceChannel:
        """Return the channel of the OBX segment `observation`, parsing it on a cache miss."""
        # The key is OBX-2 (value type), OBX-3 (identifier), OBX-6 (unit), OBX-8 (flags) and OBX-11 (status).
        fields = observation.fields
        key_fields = (*fields[2:4], *fields[6:9:2], *fields[11:12])
        key = (observation.dialect, key_fields)
        channel = self._channels.get(key)
        if channel is None:
            channel = self._parse_channel(observation)
            if len(self._channels) >= _CHANNEL_CACHE_SIZE:
                self._channels.clear()
            if sum(map(len, key_fields)) <= _MAX_CHANNEL_KEY_LENGTH:
                self._channels[key] = channel
        return channel

    def _parse_channel(self, observation: Segment) -> DeviceChannel:
        value_type = observation(2).upper()
        if value_type not in _NUMERIC_TYPES:
            return DeviceChannel()
        names = observation.get_names(3)
        target = self._resolver.resolve_observation(names)
        if target.event or target.source is None:
            is_unknown = value_type == "NM" and not target.event
            return DeviceChannel(
                skip_reason=f"the signal {quote_code(names)} is not in [hl7.signals]" if is_unknown else ""
            )

        signal = target.source.signal
        warnings: list[str] = []
        status = parse_result_status(observation, warnings)
        units = prepend_mdc_codes(observation.get_names(6)) or ("",)
        unit = next((unit for unit in units if convert_to_canonical_unit(signal, 1, unit) is not None), None)
        skip_reason = ""
        if _INVALID_FLAG.search(observation.get_raw(8)):
            skip_reason = f"a reading of {signal} is marked as invalid"
        elif unit is None:
            skip_reason = f"{signal} can't be converted from the unit {quote_code(observation.get_names(6))}"
        concentration_ratio = self._compute_concentration_ratio(signal, unit or "", warnings)
        return DeviceChannel(
            source=target.source,
            has_value=status in ("valid", "corrected"),
            is_withdrawal=status in ("withdrawn", "corrected"),
            is_structured=value_type == "SN",
            unit=unit or "",
            concentration_ratio=concentration_ratio,
            skip_reason=skip_reason,
            warnings=tuple(warnings),
        )

    def _compute_concentration_ratio(self, signal: str, unit: str, warnings: list[str]) -> float:
        reference_concentration = PUMP_CONCENTRATIONS.get(signal)
        if reference_concentration is None or not is_flow_unit(unit):
            return 1.0
        if signal not in self._settings.mg_per_ml:
            warnings.append(
                f"{signal} is assumed to have a concentration of {reference_concentration:g} mg/mL; "
                "set it in [hl7.mg_per_ml]"
            )
        return self._settings.mg_per_ml.get(signal, reference_concentration) / reference_concentration
