"""The conditions under which the site engine raises and clears alerts."""

import pytest

from orcast.config.sites import Site
from orcast.schemas.forecasts import Overrun
from tests.site_builders import (
    SITE,
    format_transitions,
    get_alert_transitions,
    make_action,
    make_afternoon_updates,
    make_finished_update,
    make_running_updates,
    make_site_engine,
    make_update,
    make_waiting_update,
    parse_local_datetime,
    parse_local_time,
    run_site_engine,
)


def get_issue_transitions(outputs):
    alerts = (alert for alert in outputs.alerts if alert.type == "stale_case")
    return [(alert.cause, alert.state, alert.as_of.timestamp()) for alert in alerts]


def select_overrun_alerts(outputs):
    return [alert for alert in outputs.alerts if alert.type == "shift_overrun"]


def make_overrun(probability):
    return Overrun(shift_end=parse_local_datetime("15:00"), probability=probability, flag=probability > 0.5)


def make_relief_action(action, time_text, shift_end="15:00"):
    return make_action(action, time_text, room="OR 4", shift_end=parse_local_datetime(shift_end))


@pytest.fixture(scope="module")
def overrun_outputs():
    """The outputs of a room whose second case runs past 15:00."""
    updates = [
        *make_afternoon_updates(until="13:59"),
        make_finished_update("a0", parse_local_time("12:00"), parse_local_time("14:00")),
        *make_running_updates("b0", parse_local_time("14:30"), parse_local_time("16:20"), parse_local_time("16:20")),
        make_finished_update("b0", parse_local_time("14:30"), parse_local_time("16:20:17")),
    ]
    return run_site_engine(updates, parse_local_time("16:20:17"))


@pytest.fixture(scope="module")
def roomless_alerts():
    """The alerts of a case with no room, whose overrun probability changes every minute."""
    probabilities = [0.6, 0.75, 0.5, 0.2, 0.8, 0.1, 0.6, 0.9]
    updates = [
        update.model_copy(update={"overruns": [make_overrun(probability)]})
        for update, probability in zip(
            make_running_updates(
                "a", parse_local_time("14:00"), parse_local_time("14:07"), parse_local_time("15:00"), room=None
            ),
            probabilities,
            strict=True,
        )
    ]
    return run_site_engine(updates, parse_local_time("14:07")).alerts


@pytest.fixture(scope="module")
def missing_stop_outputs():
    """The outputs of a case whose vitals end soon after a closing milestone, and that never stops."""
    updates = make_running_updates(
        "a",
        parse_local_time("12:00"),
        parse_local_time("16:00"),
        parse_local_time("16:30"),
        vitals_until=parse_local_time("14:00"),
    )
    updates[118:] = [
        update.model_copy(update={"leaving_at": parse_local_datetime("13:58")}) for update in updates[118:]
    ]
    return run_site_engine(updates, parse_local_time("16:00"))


def test_overrun_alert_stays_open_until_last_case_ends(overrun_outputs):
    transitions = get_alert_transitions(overrun_outputs, "shift_overrun")

    assert transitions == [("raised", parse_local_time("13:00")), ("cleared", parse_local_time("16:20:17"))]


def test_overrun_alert_identifies_room_shift_end(overrun_outputs):
    raised, cleared = select_overrun_alerts(overrun_outputs)

    assert (raised.id, raised.shift_end, raised.room) == (cleared.id, parse_local_datetime("15:00"), "OR 4")
    assert raised.message.startswith("OR 4 will need relief at 15:00. It should finish at about 16:")


def test_site_outputs_contain_no_procedure(overrun_outputs):
    messages = overrun_outputs.alerts + overrun_outputs.rooms

    assert not any("LAP CHOLE" in message.model_dump_json() for message in messages)


def test_case_without_room_applies_hysteresis_to_own_probability(roomless_alerts):
    transitions = [(alert.state, alert.probability) for alert in roomless_alerts]

    assert transitions == [("raised", 0.75), ("cleared", 0.1), ("raised", 0.9)]


def test_each_episode_has_new_alert_id(roomless_alerts):
    assert roomless_alerts[0].id == roomless_alerts[1].id != roomless_alerts[2].id


@pytest.mark.parametrize(
    "message",
    [make_update("b0", "cancelled", parse_local_time("13:10")), make_relief_action("relieved", "13:10")],
    ids=["cancellation", "relief"],
)
def test_overrun_alert_clears_when_cause_is_removed(message):
    outputs = run_site_engine([*make_afternoon_updates(), message], parse_local_time("13:30"))

    assert get_alert_transitions(outputs, "shift_overrun") == [
        ("raised", parse_local_time("13:00")),
        ("cleared", parse_local_time("13:10")),
    ]


def test_revoked_relief_before_shift_end_raises_overrun_again():
    actions = [make_relief_action("relieved", "13:10"), make_relief_action("unrelieved", "13:20")]

    outputs = run_site_engine([*make_afternoon_updates(), *actions], parse_local_time("13:30"))

    assert get_alert_transitions(outputs, "shift_overrun")[-1] == ("raised", parse_local_time("13:20"))


def test_alerts_follow_site_settings():
    site = Site(
        timezone="America/Chicago",
        shift_ends=["15:00"],
        rooms={"OR 5": {"shift_ends": ["19:00"]}},
        alerts={"shift_overrun": {"lead_minutes": 100}, "finishing_soon": {"enabled": False}},
    )

    alerts = run_site_engine(make_afternoon_updates(["OR 4", "OR 5"], "13:59"), parse_local_time("13:59"), site).alerts

    assert [(alert.room, alert.as_of) for alert in alerts] == [("OR 4", parse_local_datetime("13:20"))]


def test_room_starting_after_shift_end_raises_no_overrun():
    assert (
        run_site_engine([make_waiting_update("a", parse_local_time("18:00"), 90)], parse_local_time("17:30")).alerts
        == []
    )


def test_finishing_soon_stays_open_until_case_ends():
    updates = [
        *make_running_updates("a", parse_local_time("09:00"), parse_local_time("10:05"), parse_local_time("10:00")),
        make_finished_update("a", parse_local_time("09:00"), parse_local_time("10:05:30")),
    ]

    outputs = run_site_engine(updates, parse_local_time("11:00"))

    assert get_alert_transitions(outputs, "finishing_soon") == [
        ("raised", parse_local_time("09:42")),
        ("cleared", parse_local_time("10:05:30")),
    ]


def test_dead_feed_is_open_while_vitals_are_missing():
    updates = make_running_updates(
        "a",
        parse_local_time("08:00"),
        parse_local_time("09:30"),
        parse_local_time("12:00"),
        vitals_until=parse_local_time("09:00"),
    )
    resumed = make_update(
        "a",
        "running",
        parse_local_time("09:31"),
        started_at=parse_local_time("08:00"),
        last_vitals_at=parse_local_time("09:31"),
        quantiles=updates[-1].quantiles,
    )

    outputs = run_site_engine([*updates, resumed], parse_local_time("09:31"))

    assert get_issue_transitions(outputs) == [
        ("dead_feed", "raised", parse_local_time("09:15")),
        ("dead_feed", "cleared", parse_local_time("09:31")),
    ]


def test_dead_feed_is_not_raised_for_case_without_vitals():
    outputs = run_site_engine(
        make_running_updates("a", parse_local_time("08:00"), parse_local_time("11:00"), parse_local_time("12:00")),
        parse_local_time("11:00"),
    )

    assert get_issue_transitions(outputs) == []


def test_missing_stop_raises_no_stop(missing_stop_outputs):
    assert get_issue_transitions(missing_stop_outputs) == [("no_stop", "raised", parse_local_time("14:30"))]


def test_missing_stop_clears_overrun_alert(missing_stop_outputs):
    transitions = get_alert_transitions(missing_stop_outputs, "shift_overrun")

    assert transitions == [("raised", parse_local_time("13:00")), ("cleared", parse_local_time("14:30"))]


def test_stop_before_start_is_open_until_corrected():
    updates = [
        make_finished_update("a", parse_local_time("12:00"), parse_local_time("11:00"), parse_local_time("13:00")),
        make_finished_update("a", parse_local_time("12:00"), parse_local_time("13:00"), parse_local_time("13:40")),
    ]

    outputs = run_site_engine(updates, parse_local_time("14:00"))

    assert get_alert_transitions(outputs, "stale_case") == [
        ("raised", parse_local_time("13:00")),
        ("cleared", parse_local_time("13:40")),
    ]


def test_revoked_relief_after_shift_end_raises_new_overrun():
    actions = [make_relief_action("relieved", "15:06"), make_relief_action("unrelieved", "15:07:30")]

    outputs = run_site_engine(
        [
            *make_running_updates("a", parse_local_time("12:00"), parse_local_time("15:10"), parse_local_time("16:00")),
            *actions,
        ],
        parse_local_time("15:10"),
    )

    expected = [("raised", "13:00"), ("cleared", "15:06"), ("raised", "15:07")]
    assert format_transitions(select_overrun_alerts(outputs)) == expected
    assert outputs.alerts[-1].id != outputs.alerts[0].id


def test_relief_at_last_shift_end_applies_to_earlier_shift_ends():
    actions = [make_relief_action("relieved", "17:05", "17:00"), make_relief_action("unrelieved", "17:10", "17:00")]

    outputs = run_site_engine(
        [
            *make_running_updates("a", parse_local_time("12:00"), parse_local_time("17:10"), parse_local_time("19:00")),
            *actions,
        ],
        parse_local_time("17:10"),
    )

    alerts = select_overrun_alerts(outputs)[2:]
    assert format_transitions(alerts) == [("cleared", "17:05")] * 2 + [("raised", "17:10")] * 2
    assert [alert.shift_end for alert in alerts] == [parse_local_datetime("15:00"), parse_local_datetime("17:00")] * 2


def test_overrun_alert_clears_after_twenty_minutes_below_half_probability():
    late_updates = make_running_updates(
        "a", parse_local_time("12:00"), parse_local_time("13:09"), parse_local_time("16:00")
    )
    borderline_updates = [
        update.model_copy(update={"started_at": parse_local_datetime("12:00")})
        for update in make_running_updates(
            "a", parse_local_time("13:10"), parse_local_time("13:50"), parse_local_time("14:57")
        )
    ]

    outputs = run_site_engine([*late_updates, *borderline_updates], parse_local_time("13:50"))

    assert format_transitions(select_overrun_alerts(outputs)) == [("raised", "13:00"), ("cleared", "13:29")]
    assert 0.15 < outputs.alerts[-1].probability < 0.5


@pytest.mark.parametrize("room", ["OR 4", None])
@pytest.mark.parametrize(("min_minutes", "is_raised"), [(0, True), (10, True), (30, False)])
def test_overrun_shorter_than_least_minutes_is_not_raised(room, min_minutes, is_raised):
    site = Site(timezone=SITE.timezone, shift_ends=["15:00"], alerts={"shift_overrun": {"least_minutes": min_minutes}})
    updates = make_running_updates(
        "a",
        parse_local_time("14:30"),
        parse_local_time("14:35"),
        parse_local_time("15:20"),
        room=room,
        overruns=[make_overrun(0.95)],
    )

    outputs = run_site_engine(updates, parse_local_time("14:35"), site)

    assert bool(select_overrun_alerts(outputs)) == is_raised


def test_finishing_soon_expires_without_being_raised_again():
    outputs = run_site_engine(
        make_running_updates("a", parse_local_time("09:00"), parse_local_time("12:00"), parse_local_time("09:30")),
        parse_local_time("12:00"),
    )

    [(_, raised_at), (_, cleared_at)] = get_alert_transitions(outputs, "finishing_soon")
    assert cleared_at - raised_at == 50 * 60


def test_closed_room_lists_displaced_cases():
    messages = [
        make_waiting_update("a", parse_local_time("13:00"), 60),
        make_waiting_update("later", parse_local_time("15:00"), 60, as_of=parse_local_time("12:30")),
        make_action("closed", "12:00", room="OR 4"),
        make_waiting_update("a", parse_local_time("13:00"), 60, as_of=parse_local_time("16:00"), room="OR 5"),
    ]

    rooms = run_site_engine(messages, parse_local_time("18:00")).rooms

    by_time = {room.as_of.timestamp(): room for room in rooms if room.room == "OR 4"}
    displaced = [by_time[parse_local_time(text)].stranded for text in ("11:59", "12:00", "12:30", "15:59", "18:00")]
    assert displaced == [[], ["a"], ["a", "later"], ["a", "later"], ["later"]]
    assert (by_time[parse_local_time("18:00")].state, by_time[parse_local_time("18:00")].cases) == ("closed", [])


def test_duplicate_update_does_not_delay_on_time_update():
    updates = make_running_updates(
        "a", parse_local_time("12:00"), parse_local_time("12:30"), expected_end=parse_local_time("12:35")
    )
    stop_time = parse_local_time("12:30") + 46
    engine = make_site_engine(updates)
    engine.advance_to(stop_time - 6)

    engine.accept_message(updates[-1])
    engine.accept_message(make_finished_update("a", parse_local_time("12:00"), stop_time))
    [alert] = engine.advance_to(parse_local_time("12:32")).alerts

    assert (alert.type, alert.state, alert.as_of.timestamp()) == ("finishing_soon", "cleared", stop_time)
