"""Time units in seconds, and conversion of timestamps (seconds since the epoch) to datetimes."""

from datetime import UTC, datetime
from functools import lru_cache

MINUTE = 60.0
HOUR = 3600.0
DAY = 86400.0

# Placeholder dates for cases from a table with no dates, in days since the epoch. No real record is from 1971 to 1979.
UNDATED_DAYS = range(368, 3_368)


@lru_cache(maxsize=4096)
def to_utc_datetime(timestamp: float) -> datetime:
    """Convert `timestamp` to an aware UTC datetime. It is cached because messages repeat the same times."""
    return datetime.fromtimestamp(timestamp, UTC)


def is_undated(timestamp: float) -> bool:
    """Return whether `timestamp` has a placeholder date. The three-day margin covers time zones and long cases."""
    return UNDATED_DAYS.start - 3 <= timestamp / DAY < UNDATED_DAYS.stop + 3
