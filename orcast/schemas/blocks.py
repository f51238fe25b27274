"""The block schedule: recurring room time that is reserved for one service or surgeon."""

from dataclasses import dataclass
from datetime import date, time

WEEKS_OF_MONTH = (1, 2, 3, 4, 5)


@dataclass(frozen=True)
class Block:
    """One recurring reservation.

    Attributes:
        room: The room's name.
        weekday: The day of the week, where Monday is 0.
        service: The service that owns it, or an empty string if only a surgeon is named.
        surgeon: The surgeon who owns it, or an empty string if the whole service does.
        surgeon_pseudonym: The name under which imported records may identify `surgeon`.
        weeks: The occurrences of `weekday` in each month on which it applies, from 1 to 5.
        start: The local start time. None means the room's opening time.
        end: The local end time. None means `hours` after the start, or else the end of the room's staffed time.
        hours: Its length, if `end` is not given.
    """

    room: str
    weekday: int
    service: str = ""
    surgeon: str = ""
    surgeon_pseudonym: str = ""
    weeks: tuple[int, ...] = WEEKS_OF_MONTH
    start: time | None = None
    end: time | None = None
    hours: float | None = None

    def is_active_on(self, day: date) -> bool:
        return day.weekday() == self.weekday and (day.day - 1) // 7 + 1 in self.weeks
