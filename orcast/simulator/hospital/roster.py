"""A synthetic roster for the synthetic hospital."""

from datetime import date, time, timedelta
from itertools import cycle

from orcast.common.time import to_utc_datetime
from orcast.config.sites import Site
from orcast.schemas.staff import Roster, Shift

_NAMES = (
    *("Adeyemi", "Brandt", "Castillo", "Dubois", "Eriksen", "Fujita", "Gallagher", "Haddad", "Iyer", "Jansen"),
    *("Kowalski", "Lindqvist", "Moreau", "Nakamura", "Okafor", "Petrov", "Quinn", "Rossi", "Santos", "Tan"),
)
# The hours at which the day shifts end, repeated until each room has one.
_END_HOURS = (15, 17, 15, 15, 19, 15)
_ROOMS_PER_LATE_SHIFT = 12


def generate_roster(site_name: str, site: Site, day: date, room_count: int) -> Roster:
    """Return a roster with a day shift for each room, a few late shifts, and one person on call overnight."""
    late_shift_count = -(-room_count // _ROOMS_PER_LATE_SHIFT)
    hours = [(6, end_hour) for _, end_hour in zip(range(room_count), cycle(_END_HOURS))]
    hours += [(11, 21)] * late_shift_count + [(17, 30)]
    midnight = site.to_local_datetime(site.to_timestamp(day, time(0)))
    latest_first = sorted(range(len(hours)), key=lambda index: -hours[index][1])
    shifts = []
    for index, (start_hour, end_hour) in enumerate(hours):
        repeat_count, name_index = divmod(index, len(_NAMES))
        shifts.append(
            Shift(
                staff_id=f"Dr {_NAMES[name_index]} {repeat_count + 1}".removesuffix(" 1"),
                start=midnight + timedelta(hours=start_hour),
                end=midnight + timedelta(hours=end_hour),
                call_order=latest_first.index(index) + 1,
                notice_minutes=30 if index == len(hours) - 1 else None,
            )
        )
    as_of = to_utc_datetime((midnight - timedelta(days=1)).timestamp())
    return Roster(site=site_name, as_of=as_of, day=day.isoformat(), shifts=shifts)
