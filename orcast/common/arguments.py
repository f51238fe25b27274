"""Types, parsers and validators for arguments that several entry points share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import date, datetime
from os import PathLike
from pathlib import Path
from typing import get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from orcast.common.errors import OrcastError

AnyPath = str | PathLike[str]
ProgressCallback = Callable[[str], None]


def print_to_stderr(message: str) -> None:
    """Print `message` to standard error. This is the default `ProgressCallback`."""
    print(message, file=sys.stderr, flush=True)


def to_optional_path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path)


def parse_timezone(name: str | ZoneInfo) -> ZoneInfo:
    """Return the time zone with the IANA name `name`, or raise `OrcastError`."""
    try:
        return ZoneInfo(str(name))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise OrcastError(f"{name!r} is not a time zone; name one such as America/Chicago or Europe/Berlin") from None


def parse_timestamp(value: str | datetime) -> float:
    """Convert `value`, an ISO 8601 time or a datetime, to seconds since the epoch.

    Raises:
        OrcastError: `value` is malformed or has no UTC offset.
    """
    try:
        parsed = datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if parsed is None or parsed.tzinfo is None:
        raise OrcastError(f"{str(value)!r} is not a time with an offset, such as 2027-03-02T15:00:00-06:00")
    return parsed.timestamp()


def check_range(name: str, value: float, minimum: float, maximum: float) -> None:
    """Raise `OrcastError` unless `minimum <= value <= maximum`. `name` is the parameter's name in the message."""
    if not minimum <= value <= maximum:
        raise OrcastError(f"{name} must be from {minimum:g} to {maximum:g}, and is {value}")


def check_choice(name: str, value: str | None, choices: object) -> None:
    """Raise `OrcastError` unless `value` is None or a member of `choices`, which is a `Literal` type."""
    if value is not None and value not in get_args(choices):
        raise OrcastError(f"{name} must be one of {', '.join(get_args(choices))}, and is {value!r}")


def parse_date(value: str | date) -> date:
    """Convert `value`, an ISO 8601 date or a date object, to a date, or raise `OrcastError`."""
    if isinstance(value, datetime):
        return value.date()
    if isinstance(value, date):
        return value
    try:
        return date.fromisoformat(value.strip())
    except ValueError:
        raise OrcastError(f"{value!r} is not a day written as year, month and day, such as 2027-03-02") from None
