"""Parsing of the date and time of day in a single cell, and inference of a column's time format."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta
from functools import lru_cache
from typing import NamedTuple

from orcast.common.numbers import parse_plain_decimal
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.config.import_config import DateOrder

_SAMPLED_CELLS = 500
_CACHED_DATES = 16_384
_INTEGER = re.compile(r"(\d{1,6})(?:\.0)?")
_HHMMSS = re.compile(r"([01]\d|2[0-4])[0-5]\d[0-5]\d")
_DOTTED_CLOCK = re.compile(r"(?:[2-9]|[12]\d)[.,][0-5]\d")
_DOTTED_AFTER_MIDNIGHT = re.compile(r"0[.,]([0-5]\d)")
_PLAUSIBLE_SERIAL_DAYS = range(32_874, 54_789)  # Excel serial dates from 1990 to 2049

_PARTS_IN_ORDER: dict[DateOrder, tuple[str, str, str]] = {
    "day-first": ("day", "month", "year"),
    "month-first": ("month", "day", "year"),
    "year-first": ("year", "month", "day"),
}
_EPOCH = date(1970, 1, 1)
_EXCEL_EPOCH_DAYS = (date(1899, 12, 30) - _EPOCH).days
# Dates that databases and spreadsheets attach to a time that has no date.
_PLACEHOLDER_DATES = {
    (1899, 12, 30),
    (1899, 12, 31),
    (1900, 1, 1),
    (1900, 1, 0),
    (1904, 1, 1),
    (1904, 1, 2),
    (1970, 1, 1),
}
_VALID_YEARS = range(1901, 2399)
_TWO_DIGIT_YEAR_PIVOT = 69  # as in POSIX
_MAX_DATE_LENGTH = 60
_MAX_OFFSET_HOURS = 14
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTHS = {name: number for number, name in enumerate(_MONTH_NAMES, 1)}

_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_NUMERIC_DATE = re.compile(r"\d{1,2}(?P<separator>[-/.]) ?\d{1,2}(?P=separator) ?\d{1,4}\.?")
_CLOCK = re.compile(
    r"(?P<hour>\d{1,2})(?:[:.h]?(?P<minute>\d\d)(?:[:.]?(?P<second>\d\d(?:[.,]\d+)?))?)?(?: ?(?:h|hrs|uhr))?"
    r" ?(?:(?P<half>[ap])\.?(?:m\.?)?)?"
    r" ?(?:(?P<utc>z|utc|gmt)|(?P<sign>[+-])(?P<offset_hours>\d\d):?(?P<offset_minutes>[0-5]\d)?)?"
)
_COMPACT_DATETIME = re.compile(r"(?P<date>(?:19|2[0-3])\d{6})T?(?P<clock>\d{4}.*)?")  # 20220103T0705
_EXCEL_SERIAL = re.compile(r"(?P<day>[1-7]\d{4}|0)(?P<fraction>[.,]\d+)?")  # Excel's 44974.375
_CLOCK_WITHOUT_COLON = re.compile(  # 3 Jan 2022 7.05, or 7 pm
    r"(?:(?P<date>.{6,}) )?"
    r"(?P<clock>(?i:\d{1,2}[.h]?\d\d(?: ?(?:[ap]\.?m\.?|h|hrs|uhr))?|\d{1,2} ?(?:[ap]\.?m\.?|h|uhr)))"
)
_MONTH_PATTERN = "(?:" + "|".join(_MONTHS) + r")[a-zé]{0,6}\.?"
_DATE_IN_TEXT = re.compile(
    r"\b(?:(?P<numeric>\d{4}-\d\d-\d\d|\d{1,2}[-/.]\d{1,2}[-/.](?:\d{4}|\d\d))"
    rf"|(?P<named>\d{{1,2}}(?:st|nd|rd|th|\.)?[ -]?(?:of )?{_MONTH_PATTERN}|{_MONTH_PATTERN} \d{{1,2}}(?:st|nd|rd|th)?)"
    r"(?:,?[ -](?P<year>20\d\d))?)(?!\w)"
)
_PARSE_ERROR_REASON = "is not a date or time"


def split_date_and_time(cell: str) -> tuple[str, str]:
    """Split `cell` into its date text and its time-of-day text. Either may be empty."""
    if (colon_index := cell.find(":")) > 0:
        date_text, clock_start = _split_prefix(cell[:colon_index])
        return date_text, cell[clock_start:]
    if match := _COMPACT_DATETIME.fullmatch(cell):
        return match["date"], match["clock"] or ""
    if cell != "0" and (match := _EXCEL_SERIAL.fullmatch(cell)):
        day = match["day"].lstrip("0")
        if not match["fraction"]:
            return day, ""
        return day, format_clock_time(parse_plain_decimal(match["fraction"]) * DAY)
    if match := _CLOCK_WITHOUT_COLON.fullmatch(cell):
        date_text = match["date"] or ""
        # In 3 Jan 2022, the last token is the year and not a time.
        if not date_text or len(_tokenize_date(date_text)) >= 3:
            return date_text, match["clock"]
    return cell, ""


@lru_cache(maxsize=_CACHED_DATES)
def _split_prefix(prefix: str) -> tuple[str, int]:
    """Return the date text in the `prefix` before a cell's first colon, and the index at which the time starts."""
    if len(prefix) > 2 and prefix[-3:].isdigit():  # a trailing year, as in 03JAN2022:07:05:00
        return prefix, len(prefix) + 1
    clock_start = len(prefix) - (2 if prefix[-2:-1].isdigit() else 1)
    return prefix[:clock_start], clock_start


@lru_cache(maxsize=4096)
def extract_clock_seconds(cell: str) -> float:
    """Return the time of day in `cell` as seconds since midnight, or NaN. It ignores the format of the column."""
    try:
        return parse_clock_time(split_date_and_time(cell)[1])[0]
    except ValueError:
        return math.nan


def find_dates_in_text(text: str, reference_day: date) -> set[str]:
    """Return the dates in the free `text`, in ISO 8601 if their order is certain.

    A date with no year gets that of another date in `text`, or else the year that is closest to `reference_day`.
    """
    matches = list(_DATE_IN_TEXT.finditer(text.lower()))
    stated_years = re.findall(r"\b20\d\d\b", text)
    nearby_years = stated_years[:1] or [str(reference_day.year + step) for step in (-1, 0, 1)]
    named_days = set()
    for match in filter(lambda match: match["named"], matches):
        day_and_month = re.sub(r"(?<=\d)(st|nd|rd|th)", " ", match["named"])
        with suppress(ValueError):
            years = [match["year"]] if match["year"] else nearby_years
            days = (_EPOCH + timedelta(parse_epoch_day(f"{day_and_month} {year}", "day-first")) for year in years)
            named_days.add(min(days, key=lambda day: abs(day - reference_day)).isoformat())
    return named_days or {match["numeric"] for match in matches if match["numeric"]}


def format_clock_time(seconds: float) -> str:
    """Format `seconds` as h:mm:ss."""
    minutes, second = divmod(round(seconds), 60)
    hour, minute = divmod(minutes, 60)
    return f"{hour}:{minute:02}:{second:02}"


def find_ambiguous_date_separator(text: str) -> str | None:
    """Return the separator if `text` is a date such as 01/03/22, whose value depends on the date order."""
    match = _NUMERIC_DATE.fullmatch(_WEEKDAY.sub("", text.lower()).rstrip("t ,-"))
    return match["separator"] if match else None


@lru_cache(maxsize=_CACHED_DATES)
def parse_epoch_day(text: str, order: DateOrder) -> float:
    """Parse the date `text` into days since 1970-01-01, or NaN if it is empty or a placeholder.

    `order` applies only if the text does not determine its own order. Raise `ValueError` for an invalid date.
    """
    if not text:
        return math.nan
    tokens = _tokenize_date(text[:_MAX_DATE_LENGTH])
    if len(tokens) == 1 and _EXCEL_SERIAL.fullmatch(text):
        return _EXCEL_EPOCH_DAYS + int(text) if int(text) else math.nan
    if len(tokens) == 1 and len(tokens[0]) == len("yyyymmdd"):
        digits = tokens[0]
        tokens = [digits[:4], digits[4:6], digits[6:]]

    explicit_order = _detect_explicit_order(tokens)
    if explicit_order is None and not find_ambiguous_date_separator(text):
        raise ValueError(_PARSE_ERROR_REASON)
    year, month, day = _parse_date_parts(tokens, explicit_order or order)
    if (year, month, day) in _PLACEHOLDER_DATES:
        return math.nan
    if year in _VALID_YEARS:
        with suppress(ValueError, OverflowError):
            return (date(year, month, day) - _EPOCH).days
    if explicit_order is None:
        raise ValueError(f"has a date that doesn't exist when read {order}")
    raise ValueError("has a date that doesn't exist")


def _tokenize_date(text: str) -> list[str]:
    return re.findall(r"\d+|[a-z]{3,}", _WEEKDAY.sub("", text.lower()))


def _detect_explicit_order(tokens: list[str]) -> DateOrder | None:
    """Return the order that a four-digit year or a month name implies. Raise `ValueError` for a non-date."""
    words = [token for token in tokens if not token.isdigit()]
    if len(tokens) != 3 or len(words) > 1 or any(word[:3] not in _MONTHS for word in words):
        raise ValueError(_PARSE_ERROR_REASON)
    if len(tokens[0]) == len("yyyy") and tokens[0].isdigit():
        return "year-first"
    if words:
        return "day-first" if tokens[1] in words else "month-first"
    return None


def _parse_date_parts(tokens: list[str], order: DateOrder) -> tuple[int, int, int]:
    texts = dict(zip(_PARTS_IN_ORDER[order], tokens, strict=True))
    numbers = {part: _MONTHS.get(text[:3]) or int(text) for part, text in texts.items()}
    year = numbers["year"]
    if len(texts["year"]) == len("yy"):
        year += 2000 if year < _TWO_DIGIT_YEAR_PIVOT else 1900
    return year, numbers["month"], numbers["day"]


def parse_clock_time(text: str) -> tuple[float, float]:
    """Parse `text` into seconds since midnight and a UTC offset in seconds. A missing part is NaN."""
    if not text:
        return math.nan, math.nan
    match = _CLOCK.fullmatch(text.lower())
    if not match:
        raise ValueError(_PARSE_ERROR_REASON)
    hour = int(match["hour"])
    minute = int(match["minute"] or 0)
    second = parse_plain_decimal(match["second"] or "0")
    if match["half"] == "a" and hour == 12:
        hour = 0
    elif match["half"] == "p" and hour < 12:
        hour += 12
    seconds = hour * HOUR + minute * MINUTE + second

    # A leap second and 24:00 are both valid.
    is_valid = minute < 60 and second < 61 and seconds <= DAY
    has_conflicting_am = match["half"] == "a" and hour > 12
    if not is_valid or has_conflicting_am or int(match["offset_hours"] or 0) > _MAX_OFFSET_HOURS:
        raise ValueError("has a time that doesn't exist")
    return seconds, _parse_utc_offset(match)


def _parse_utc_offset(match: re.Match[str]) -> float:
    if match["utc"]:
        return 0
    if not match["sign"]:
        return math.nan
    magnitude = int(match["offset_hours"]) * HOUR + int(match["offset_minutes"] or 0) * MINUTE
    return magnitude if match["sign"] == "+" else -magnitude


class ClockFormat(NamedTuple):
    """The time format of a column, which disambiguates cells such as `45`, `73000`, `0.45` and `1`.

    Attributes:
        is_time_only: Whether the column has times of day without dates.
        digit_count: 4 for hhmm or 6 for hhmmss, if the cells are integers without leading zeros. Otherwise 0.
        is_dotted: Whether 7.30 means 07:30, so that 0.30 is not a fraction of a day.
    """

    is_time_only: bool = False
    digit_count: int = 0
    is_dotted: bool = False

    def normalize_cell(self, cell: str) -> str:
        """Rewrite `cell` so that it can be parsed without the column's format. A cell with a colon is unchanged."""
        if not self.is_time_only:
            return cell
        if self.is_dotted and (match := _DOTTED_AFTER_MIDNIGHT.fullmatch(cell)):
            return f"0:{match[1]}"
        if not (match := _INTEGER.fullmatch(cell)):
            return cell
        number = match[1]
        if len(number) <= self.digit_count:
            padded = number.zfill(self.digit_count)
            return ":".join(re.findall("..", padded))
        # Excel stores times as fractions of a day, so 0 and 1 are both midnight.
        return {"0": "00:00", "1": "24:00"}.get(number, cell)


def infer_clock_format(cells: list[str], parse_day_and_clock: Callable[[str], tuple[float, float]]) -> ClockFormat:
    """Infer the format from a sample of `cells`. `parse_day_and_clock` parses one cell, with NaN for a missing part."""
    filled_cells = list(filter(None, cells))
    sample = filled_cells[:: 1 + len(filled_cells) // _SAMPLED_CELLS]
    integers = [match[1] for cell in sample if (match := _INTEGER.fullmatch(cell))]
    if len(integers) > len(sample) / 2 and (digit_count := _infer_clock_digit_count(integers)):
        return ClockFormat(is_time_only=True, digit_count=digit_count)

    parsed_cells = list(map(parse_day_and_clock, sample))
    date_count = sum(1 for day, _ in parsed_cells if not math.isnan(day))
    clock_count = sum(1 for day, clock in parsed_cells if math.isnan(day) and clock > 0)
    # A short column may contain only midnights. A longer column of only midnights contains placeholders.
    is_time_only = clock_count > date_count or (not date_count and len(sample) <= 2)
    return ClockFormat(is_time_only, is_dotted=any(map(_DOTTED_CLOCK.fullmatch, sample)))


def _infer_clock_digit_count(integers: list[str]) -> int:
    """Return 4 if `integers` are hhmm, 6 if they are hhmmss, and otherwise 0, as for Excel serial dates."""
    long_integers = [number for number in integers if len(number) > len("hhmm")]
    has_whole_minutes = all(number.endswith("00") for number in integers if number != "0")
    if len(long_integers) <= len(integers) / 10 and not (long_integers and has_whole_minutes):
        return 4 if any(len(number) > len("mm") for number in integers) else 0
    is_in_serial_range = all(int(number) in _PLAUSIBLE_SERIAL_DAYS for number in long_integers)
    clock_count = sum(1 for number in long_integers if _HHMMSS.fullmatch(number.zfill(6)))
    if clock_count < 0.9 * len(long_integers) or (is_in_serial_range and not has_whole_minutes):
        return 0
    return 6
