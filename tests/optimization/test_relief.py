"""Relief lists, and the distribution of the number of running rooms."""

import numpy as np
import pytest

from orcast.optimization.relief import build_relief_lists, compute_count_distribution, forecast_running_room_counts
from tests.site_builders import (
    SITE,
    make_running_updates,
    parse_local_datetime,
    parse_local_time,
    run_site_engine,
)

NOW = parse_local_time("14:00")


def make_rooms(**end_times):
    updates = [
        update
        for room, end in end_times.items()
        for update in make_running_updates(room, parse_local_time("13:59"), NOW, parse_local_time(end), room=room)
    ]
    return run_site_engine(updates, NOW).rooms[-len(end_times) :]


@pytest.fixture(scope="module")
def relief_lists():
    return build_relief_lists(make_rooms(early="14:20", close="15:05", late="16:00", latest="18:00"), SITE, NOW)


def test_relief_list_is_ranked_by_overtime(relief_lists):
    rooms = relief_lists[0].rooms

    assert [room.room for room in rooms] == ["latest", "late", "close"]
    assert rooms[1].overtime_minutes == pytest.approx(60, abs=1)


def test_room_ending_near_shift_end_is_about_to_finish(relief_lists):
    assert [room.about_to_finish for room in relief_lists[0].rooms] == [False, False, True]


def test_each_shift_end_has_own_relief_list(relief_lists):
    _, second = relief_lists

    assert (second.shift_end, [room.room for room in second.rooms]) == (parse_local_datetime("17:00"), ["latest"])


def test_running_room_count_follows_room_forecasts():
    rooms = make_rooms(**dict.fromkeys("abcdefghij", "16:00"))

    counts = forecast_running_room_counts(rooms, [NOW, parse_local_time("16:00"), parse_local_time("19:00")])

    assert [(count.expected, count.low, count.high) for count in counts] == [(10, 10, 10), (5, 3, 7), (0, 0, 0)]


@pytest.mark.parametrize("room_count", [40, 200])
def test_count_distribution_matches_correlated_simulation(room_count):
    rng = np.random.default_rng(0)
    errors = np.sqrt(0.1) * rng.normal(size=(20_000, 1)) + np.sqrt(0.9) * rng.normal(size=(20_000, room_count))
    is_running = errors > 0.5
    levels = (0.1, 0.5, 0.9)

    [pmf] = compute_count_distribution(np.full((room_count, 1), is_running.mean()))

    expected = np.quantile(is_running.sum(axis=1), levels)
    assert pmf.sum() == pytest.approx(1)
    assert pmf.cumsum().searchsorted(levels) == pytest.approx(expected, abs=room_count / 40)


def test_count_interval_reports_actual_coverage():
    [count] = forecast_running_room_counts(make_rooms(**dict.fromkeys("abc", "16:00")), [parse_local_time("16:00")])

    assert count.high - count.low == 2
    assert count.chance == pytest.approx(0.85, abs=0.02)
