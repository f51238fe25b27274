"""The cases in a room's schedule, and the forecast of its end time."""

import numpy as np
import pytest

from orcast.common.time import HOUR
from orcast.engine.multi_site import MultiSiteEngine
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import SiteParameters
from orcast.optimization.reassignment import ReassignmentAdvisor
from orcast.schemas.forecasts import QUANTILE_LEVELS
from tests.site_builders import (
    SITE,
    make_action,
    make_afternoon_updates,
    make_finished_update,
    make_quantiles,
    make_running_updates,
    make_update,
    make_waiting_update,
    parse_local_datetime,
    parse_local_time,
    run_site_engine,
)


def forecast_room(messages, until, room="OR 4", **options):
    return [message for message in run_site_engine(messages, until, **options).rooms if message.room == room][-1]


def forecast_by_time(messages, until, **options):
    return {room.as_of.timestamp(): room for room in run_site_engine(messages, until, **options).rooms}


def get_case_ids(room):
    return [case.case_id for case in room.cases]


def make_room_model(**parameters):
    return RoomModel(sites={"main": SiteParameters(**parameters)})


def make_normal_quantiles(mean, standard_deviation):
    samples = np.random.default_rng(0).normal(mean, standard_deviation, 400_000)
    return tuple(np.quantile(samples, QUANTILE_LEVELS))


@pytest.fixture(scope="module")
def no_show_rooms():
    """The messages, by time, of a room whose only case never starts."""
    return forecast_by_time([make_waiting_update("a", parse_local_time("07:30"), 60)], parse_local_time("12:00"))


@pytest.fixture(scope="module")
def idle_rooms():
    """The messages, by time, of a room whose second case never starts."""
    updates = [
        make_finished_update(
            "a", parse_local_time("07:30"), parse_local_time("08:30"), scheduled_start=parse_local_time("07:30")
        ),
        make_waiting_update("b", parse_local_time("09:00"), 60),
    ]
    return forecast_by_time(updates, parse_local_time("23:00"), every_minutes=30)


def test_room_with_one_case_has_forecast_of_that_case():
    room = forecast_room(
        make_running_updates("a", parse_local_time("12:00"), parse_local_time("13:00"), parse_local_time("14:00")),
        parse_local_time("13:00"),
    )

    assert room.remaining_quantiles == pytest.approx(make_quantiles(60), abs=0.1)
    assert [overrun.probability for overrun in room.overruns] == [0, 0]


@pytest.mark.parametrize("correlation", [0.0, 0.5])
def test_room_forecast_matches_sum_of_normal_durations(correlation):
    updates = [
        make_update(
            "a",
            "running",
            parse_local_time("13:00"),
            started_at=parse_local_time("12:00"),
            quantiles=make_normal_quantiles(60, 15),
        )
    ]
    updates += [
        make_update(
            case_id,
            "waiting",
            parse_local_time("06:00"),
            scheduled_start=parse_local_time("12:30"),
            quantiles=make_normal_quantiles(90, 20),
        )
        for case_id in "bc"
    ]
    room_model = make_room_model(
        turnover=make_normal_quantiles(30, 5), cancellation_rates=(0.0,) * 7, correlation=correlation
    )

    room = forecast_room(updates, parse_local_time("13:00"), room_model=room_model)

    variance = 15**2 + 2 * 20**2 + 2 * 5**2 + 2 * correlation * (2 * 15 * 20 + 20**2)
    # The last level is excluded, because a case's tail beyond its quantiles is heavier than normal.
    assert room.remaining_quantiles[:-1] == pytest.approx(make_normal_quantiles(300, np.sqrt(variance))[:-1], abs=4)
    assert room.cases[1].expected_start.timestamp() == pytest.approx(parse_local_time("14:30"), abs=120)


def test_case_does_not_start_long_before_scheduled_start():
    room = forecast_room(
        [
            *make_running_updates("a", parse_local_time("08:00"), parse_local_time("09:00"), parse_local_time("09:30")),
            make_waiting_update("b", parse_local_time("14:00"), 60),
        ],
        parse_local_time("09:00"),
    )

    assert parse_local_time("13:30") < room.cases[1].expected_start.timestamp() < parse_local_time("14:10")


@pytest.mark.parametrize("time_text", ["07:45", "08:30", "09:15"])
def test_overdue_case_has_expected_start_in_future(no_show_rooms, time_text):
    timestamp = parse_local_time(time_text)

    assert no_show_rooms[timestamp].cases[0].expected_start.timestamp() > timestamp


def test_room_is_done_after_no_show_timeout(no_show_rooms):
    last_time = max(no_show_rooms)

    assert (last_time, no_show_rooms[last_time].state) == (parse_local_time("09:30"), "done")


def test_evening_case_does_not_restore_no_show():
    updates = [
        make_waiting_update("a", parse_local_time("07:30"), 60),
        *make_running_updates("e", parse_local_time("19:00"), parse_local_time("19:10"), parse_local_time("20:00")),
    ]

    assert get_case_ids(forecast_room(updates, parse_local_time("19:10"))) == ["e"]


def test_moved_case_changes_both_schedules():
    updates = [
        *make_afternoon_updates(["OR 4", "OR 5"]),
        make_waiting_update("b0", parse_local_time("13:30"), 120, as_of=parse_local_time("13:10"), room="OR 5"),
    ]

    assert get_case_ids(forecast_room(updates, parse_local_time("13:30"))) == ["a0"]
    assert get_case_ids(forecast_room(updates, parse_local_time("13:30"), "OR 5")) == ["a1", "b0", "b1"]


def test_cancelled_case_is_removed_from_schedule():
    updates = [*make_afternoon_updates(), make_update("b0", "cancelled", parse_local_time("13:10"))]

    assert get_case_ids(forecast_room(updates, parse_local_time("13:30"))) == ["a0"]


def test_unscheduled_add_on_is_appended_to_schedule():
    add_on = make_update(
        "add", "waiting", parse_local_time("13:05"), booked_at=parse_local_time("13:05"), quantiles=make_quantiles(60)
    )

    assert get_case_ids(forecast_room([*make_afternoon_updates(), add_on], parse_local_time("13:30"))) == [
        "a0",
        "b0",
        "add",
    ]


def test_add_on_probability_affects_overrun_but_not_listed_quantiles():
    updates = make_running_updates("a", parse_local_time("12:00"), parse_local_time("13:00"), parse_local_time("14:00"))

    room = forecast_room(
        updates, parse_local_time("13:00"), room_model=make_room_model(refill_probabilities=(0.3,) * 16)
    )

    assert room.listed_quantiles == pytest.approx(make_quantiles(60), abs=0.1)
    assert room.overruns[0].probability == pytest.approx(0.3, abs=0.02)


def test_case_without_stop_is_superseded_by_next_case():
    updates = [
        *make_running_updates("a", parse_local_time("08:00"), parse_local_time("12:00"), parse_local_time("18:00")),
        *make_running_updates("b", parse_local_time("10:00"), parse_local_time("10:59"), parse_local_time("11:00")),
        make_finished_update("b", parse_local_time("10:00"), parse_local_time("11:00")),
    ]

    room = forecast_room(updates, parse_local_time("12:00"))

    assert (room.state, room.as_of) == ("done", parse_local_datetime("11:00"))


def test_case_with_continuing_vitals_is_not_superseded():
    updates = [
        *make_running_updates(
            "a",
            parse_local_time("08:00"),
            parse_local_time("12:00"),
            parse_local_time("18:00"),
            vitals_until=parse_local_time("12:00"),
        ),
        make_finished_update("b", parse_local_time("10:00"), parse_local_time("11:00")),
    ]

    assert get_case_ids(forecast_room(updates, parse_local_time("12:00"))) == ["a"]


def test_schedule_ends_at_working_day_boundary_not_midnight():
    after_midnight = parse_local_time("00:30", "2027-03-03")
    updates = [
        *make_running_updates("a", parse_local_time("23:00"), parse_local_time("23:30"), after_midnight),
        make_waiting_update("b", after_midnight, 60),
        make_waiting_update("c", parse_local_time("07:30", "2027-03-03"), 60),
    ]

    assert get_case_ids(forecast_room(updates, parse_local_time("23:30"))) == ["a", "b"]


@pytest.mark.parametrize(("expected_end", "case_ids"), [("05:40", ["a"]), ("07:40", ["a", "b"])])
def test_night_case_joins_morning_schedule_only_if_it_may_delay_it(expected_end, case_ids):
    updates = [
        *make_running_updates(
            "a", parse_local_time("04:00"), parse_local_time("05:30"), parse_local_time(expected_end)
        ),
        make_waiting_update("b", parse_local_time("07:30"), 60),
    ]

    assert get_case_ids(forecast_room(updates, parse_local_time("05:30"))) == case_ids


@pytest.mark.parametrize(("day", "hours"), [("2027-03-14", 13), ("2027-11-07", 15)])
def test_daylight_saving_change_moves_shift_end_not_expected_end(day, hours):
    now = parse_local_time("00:59", day) + 60

    room = forecast_room(make_running_updates("a", now - HOUR, now, now + 3 * HOUR), now)

    assert room.expected_end.timestamp() == pytest.approx(now + 3 * HOUR, abs=30)
    assert room.overruns[0].shift_end.timestamp() == now + hours * HOUR


def test_closure_removes_waiting_cases():
    room = forecast_room(
        [*make_afternoon_updates(), make_action("closed", "13:10", room="OR 4")], parse_local_time("13:30")
    )

    assert (get_case_ids(room), room.closed) == (["a0"], True)


def test_reopening_restores_waiting_cases():
    actions = [make_action("reopened", "13:20", room="OR 4"), make_action("closed", "13:10", room="OR 4")]

    assert get_case_ids(forecast_room([*make_afternoon_updates(), *actions], parse_local_time("13:30"))) == ["a0", "b0"]


def test_multi_site_engine_merges_configured_sites_in_time_order():
    engine = MultiSiteEngine({"main": SITE, "annex": SITE}, RoomModel(), advisor_factory=ReassignmentAdvisor)
    updates = make_running_updates("a", parse_local_time("12:00"), parse_local_time("12:01"), parse_local_time("14:00"))
    for site_name in ("main", "annex", "unknown"):
        engine.accept_messages(update.model_copy(update={"site": site_name}) for update in updates)

    rooms = engine.advance_to(parse_local_time("12:01")).rooms

    assert [(room.as_of, room.site) for room in rooms] == [
        (parse_local_datetime("12:00"), "main"),
        (parse_local_datetime("12:00"), "annex"),
        (parse_local_datetime("12:01"), "main"),
        (parse_local_datetime("12:01"), "annex"),
    ]


def test_started_schedule_keeps_waiting_case_until_after_last_shift_end(idle_rooms):
    afternoon = idle_rooms[parse_local_time("14:00")]
    last_time = max(idle_rooms)

    assert (afternoon.state, get_case_ids(afternoon)) == ("turnover", ["b"])
    assert (last_time, idle_rooms[last_time].state) == (parse_local_time("19:00"), "done")


def test_past_overrun_is_uncertain_for_long_idle_room(idle_rooms):
    assert 0 < idle_rooms[parse_local_time("16:00")].overruns[0].probability < 0.6


def test_late_start_restores_no_shows_except_skipped_case():
    updates = [
        make_waiting_update("skipped", parse_local_time("07:00"), 30),
        make_waiting_update("b", parse_local_time("09:00"), 60),
        *make_running_updates(
            "a",
            parse_local_time("13:00"),
            parse_local_time("13:10"),
            parse_local_time("14:00"),
            scheduled_start=parse_local_time("07:30"),
        ),
    ]

    assert get_case_ids(forecast_room(updates, parse_local_time("13:10"))) == ["a", "b"]
