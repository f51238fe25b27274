"""Parsing of HL7 timestamps at any precision, and the documentation time of a message."""

import re
from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

from orcast.common.time import DAY, MINUTE, to_utc_datetime
from orcast.connectors.hl7.message import NULL, Hl7Message, Segment

_TIMESTAMP = re.compile(r"(?P<digits>(?:\d\d){2,7})(?P<fraction>\.\d{1,9})?(?P<offset>[+-]\d\d:?[0-5]\d|Z)?", re.ASCII)
_TIMESTAMP_PADDING = "00000101000000"
_DATE_DIGIT_COUNT = 8
_DATETIME_DIGIT_COUNT = 14
_HAS_OFFSET = re.compile("[-+Z]")
_MAX_TIME_LENGTH = 40
_VALID_YEARS = range(1801, 2399)
_MAX_TRANSIT_SECONDS = 30 * MINUTE
_MAX_CLOCK_SKEW = timedelta(minutes=5)
_FUTURE_TOLERANCE_SECONDS = MINUTE
_MAX_REORDERING_SECONDS = 7 * DAY
# The fields that hold the time of a reading, a request, a dose and a milestone.
_EVENT_TIME_FIELDS = (("OBX", 14), ("OBR", 7), ("RXA", 3), ("OBX", 5))


def has_time_of_day(text: str) -> bool:
    """Return whether `text` is an HL7 timestamp with at least hour precision."""
    match = _TIMESTAMP.fullmatch(text)
    return match is not None and len(match["digits"]) > _DATE_DIGIT_COUNT


def is_future(timestamp: float, now: float) -> bool:
    """Return whether `timestamp` is after `now` by more than the clock tolerance. Both are epoch seconds."""
    return timestamp > now + _FUTURE_TOLERANCE_SECONDS


def is_misdated(first_timestamp: float, second_timestamp: float, now: float) -> bool:
    """Return whether the first of two consecutive messages is wrongly dated in the future.

    The alternative explanation for their order is that the second message was delayed. All arguments are epoch seconds.
    """
    if not is_future(first_timestamp, now):
        return False
    # A test feed may be dated in the future throughout.
    return not is_future(second_timestamp, now) or first_timestamp - second_timestamp > _MAX_REORDERING_SECONDS


class MessageClock:
    """Parses the timestamps of one message in the correct time zone.

    Args:
        header: The MSH segment.
        zone: The site's time zone.
        reference_time: The approximate send time in epoch seconds. It disambiguates a repeated hour, and is the
            documentation time if MSH-7 is empty.

    Attributes:
        documented_at: The documentation time of the message.
        is_dated: Whether `documented_at` comes from MSH-7.
    """

    def __init__(self, header: Segment, zone: ZoneInfo, reference_time: float) -> None:
        self._zone: tzinfo | None = zone
        candidates = self.parse_candidate_times(header, 7)
        if not candidates:
            self.set_fallback_time(reference_time)
            return
        is_first = len(candidates) == 1 or candidates[0].timestamp() > reference_time - _MAX_TRANSIT_SECONDS
        self.documented_at = candidates[0] if is_first else candidates[1]
        self.is_dated = True
        # The offset in MSH-7 applies to the other timestamps. If it equals the site's offset, keep the site's zone,
        # which is also correct on the other side of a daylight saving transition.
        header_time = header(7)
        if _HAS_OFFSET.search(header_time):
            is_site_offset = self.documented_at.utcoffset() == self.documented_at.astimezone(zone).utcoffset()
            if header_time.endswith("Z") or not is_site_offset:
                self._zone = self.documented_at.tzinfo

    def set_fallback_time(self, timestamp: float) -> None:
        """Use `timestamp` (epoch seconds) as the documentation time, because MSH-7 is missing or implausible."""
        local_time = to_utc_datetime(timestamp).astimezone(self._zone)
        self.documented_at = local_time.replace(tzinfo=timezone(local_time.utcoffset() or timedelta()))
        self.is_dated = False

    def parse_candidate_times(self, segment: Segment, field: int, component: int = 1) -> tuple[datetime, ...]:
        """Return the times that a field can denote, earliest first, each with a fixed UTC offset.

        There are two in the hour that repeats at the end of daylight saving time, and none for an empty or null field.

        Raises:
            Hl7Error: The field is not a valid timestamp.
        """
        text = segment(field, component)
        if not text or text == NULL:
            return ()
        try:
            return _parse_candidate_times(text[:_MAX_TIME_LENGTH], self._zone)
        except ValueError as error:
            raise segment.build_error(field, str(error)) from None

    def parse_datetime(self, segment: Segment, field: int, component: int = 1) -> datetime | None:
        """Parse a date or a scheduled time. In a repeated hour, return the first occurrence."""
        candidates = self.parse_candidate_times(segment, field, component)
        return candidates[0] if candidates else None

    def parse_event_time(self, segment: Segment, field: int) -> datetime | None:
        """Parse the time of a past event, or return None if the field has no time of day.

        In a repeated hour, return the latest occurrence that is not after the documentation time.
        """
        candidates = self.parse_candidate_times(segment, field)
        if not candidates or not has_time_of_day(segment(field)):
            return None
        if len(candidates) > 1 and candidates[1] <= self.documented_at + _MAX_CLOCK_SKEW:
            return candidates[1]
        return candidates[0]

    def find_latest_event_time(self, message: Hl7Message) -> datetime | None:
        """Return the latest event time in `message`, which is a lower bound on its send time."""
        event_times = [
            self.parse_event_time(segment, field)
            for name, field in _EVENT_TIME_FIELDS
            for segment in message.get_segments(name)
            if has_time_of_day(segment(field))
        ]
        return max(filter(None, event_times), default=None)


@lru_cache(maxsize=1024)
def _parse_candidate_times(text: str, zone: tzinfo | None) -> tuple[datetime, ...]:
    match = _TIMESTAMP.fullmatch(text)
    if not match or (match["fraction"] and len(match["digits"]) < _DATETIME_DIGIT_COUNT):
        raise ValueError("is not a timestamp of the form YYYYMMDDHHMMSS+ZZZZ")
    try:
        time = _build_datetime(*match.groups(""))
    except ValueError:
        raise ValueError("is not a valid date and time") from None
    if time.tzinfo:
        return (time,)
    first_offset = time.replace(tzinfo=zone).utcoffset() or timedelta()
    second_offset = time.replace(tzinfo=zone, fold=1).utcoffset() or timedelta()
    offsets = [first_offset, second_offset] if first_offset > second_offset else [first_offset]
    return tuple(time.replace(tzinfo=timezone(offset)) for offset in offsets)


def _build_datetime(digits: str, fraction: str, offset: str) -> datetime:
    """Build a datetime from the groups of `_TIMESTAMP`. It is naive if `offset` is empty."""
    digits += _TIMESTAMP_PADDING[len(digits) :]
    date, time_of_day = digits[:_DATE_DIGIT_COUNT], digits[_DATE_DIGIT_COUNT:]
    if int(date[:4]) not in _VALID_YEARS:
        raise ValueError(date)
    if time_of_day == "240000":
        return datetime.fromisoformat(f"{date}T000000{fraction}{offset}") + timedelta(days=1)
    return datetime.fromisoformat(f"{date}T{time_of_day}{fraction}{offset}")
