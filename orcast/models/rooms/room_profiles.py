"""Learns the services that each room takes, and its usual hours."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from orcast.charts.history import PastCase
from orcast.common.time import MINUTE
from orcast.config.sites import normalize_label
from orcast.models.rooms.day_start import DayStartEstimator
from orcast.models.rooms.site_parameters import RoomProfile

# A room with fewer cases has no profile.
_MIN_CASE_COUNT = 5
# A service that is rarer in a room than either limit was an exception, such as an emergency.
_MIN_SERVICE_CASE_COUNT = 2
_MIN_SERVICE_FRACTION = 0.02
_MIN_DAY_COUNT = 10
# The usual hours exclude this fraction of days at each end.
_UNUSUAL_DAY_FRACTION = 0.1


def fit_room_profiles(cases: Sequence[PastCase], day_starts: DayStartEstimator) -> dict[str, RoomProfile]:
    """Return the profile of each room that has enough of one site's `cases`, by room name."""
    cases_by_room = defaultdict(list)
    for case in cases:
        cases_by_room[case.booking.room or ""].append(case)
    return {
        room: RoomProfile(services=_select_services(room_cases), usual_minutes=_estimate_hours(room_cases, day_starts))
        for room, room_cases in sorted(cases_by_room.items())
        if len(room_cases) >= _MIN_CASE_COUNT
    }


def _select_services(cases: Sequence[PastCase]) -> tuple[str, ...]:
    counts = Counter(normalize_label(case.booking.service) for case in cases)
    spellings = {normalize_label(case.booking.service): case.booking.service or "" for case in cases}
    min_count = max(_MIN_SERVICE_CASE_COUNT, _MIN_SERVICE_FRACTION * len(cases))
    return tuple(spellings[service] for service, count in sorted(counts.items()) if count >= min_count)


def _estimate_hours(cases: Sequence[PastCase], day_starts: DayStartEstimator) -> tuple[float, float] | None:
    cases_by_day = defaultdict(list)
    for case in cases:
        cases_by_day[day_starts.estimate_day_start(case.start)].append(case)
    if len(cases_by_day) < _MIN_DAY_COUNT:
        return None
    first_starts = [min(case.start for case in day_cases) - day for day, day_cases in cases_by_day.items()]
    last_stops = [max(case.stop for case in day_cases) - day for day, day_cases in cases_by_day.items()]
    return (
        round(float(np.quantile(first_starts, _UNUSUAL_DAY_FRACTION)) / MINUTE),
        round(float(np.quantile(last_stops, 1 - _UNUSUAL_DAY_FRACTION)) / MINUTE),
    )
