"""`move_case` alerts, from a site engine with the reassignment advisor."""

import pytest

from orcast.common.time import MINUTE
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import SiteParameters
from tests.optimization.builders import make_site
from tests.site_builders import (
    format_transitions,
    make_action,
    make_finished_update,
    make_quantiles,
    make_running_updates,
    make_site_engine,
    make_waiting_update,
    parse_local_time,
    run_site_engine,
)

SITE = make_site()
PUNCTUAL_MODEL = RoomModel(sites={"main": SiteParameters(later_delay=tuple(make_quantiles(-5)[::-1]))})


def make_updates(until="13:30", first_case_end="15:00", surgeon=None):
    """Return a day on which room A has a long second case, and room B finishes its only case at 12:30."""
    return [
        *make_running_updates(
            "a",
            parse_local_time("11:00"),
            parse_local_time(until),
            parse_local_time(first_case_end),
            room="A",
            surgeon=surgeon,
        ),
        make_waiting_update("next", parse_local_time("13:00"), 150, room="A", surgeon=surgeon, procedure="HERNIA"),
        *make_running_updates(
            "b", parse_local_time("11:00"), parse_local_time("12:29"), parse_local_time("12:30"), room="B"
        ),
        make_finished_update("b", parse_local_time("11:00"), parse_local_time("12:30"), room="B"),
    ]


def select_move_alerts(alerts):
    return [alert for alert in alerts if alert.type == "move_case"]


def compute_move_alerts(messages, until="13:30", site=SITE, **options):
    return select_move_alerts(
        run_site_engine(messages, parse_local_time(until), site, emit_rooms=False, **options).alerts
    )


@pytest.fixture(scope="module")
def alert():
    """The only alert of the default day."""
    [alert] = compute_move_alerts(make_updates())
    return alert


def test_alert_is_raised_shortly_before_target_room_is_free(alert):
    assert format_transitions([alert]) == [("raised", "12:05")]


def test_alert_describes_move(alert):
    assert (alert.case_id, alert.room, alert.to_room) == ("next", "A", "B")
    assert alert.saves_minutes == pytest.approx(120, abs=8)
    assert alert.message.startswith("Move case next from Room A to Room B, to save about")


def test_alert_contains_no_procedure(alert):
    assert "HERNIA" not in alert.model_dump_json()


def test_alert_is_independent_of_tick_interval(alert):
    assert compute_move_alerts(make_updates(), every_minutes=5) == [alert]


@pytest.mark.parametrize(
    ("message", "expected_text"),
    [
        (
            make_waiting_update("next", parse_local_time("13:00"), 150, parse_local_time("12:41"), room="B"),
            "has moved to Room B",
        ),
        (
            make_waiting_update("next", parse_local_time("13:00"), 150, parse_local_time("12:41"), room="A").model_copy(
                update={"state": "cancelled"}
            ),
            "no longer",
        ),
        (make_action("closed", "12:41", room="B"), "Room B is closed"),
    ],
)
def test_obsolete_alert_clears_within_one_minute(message, expected_text):
    raised, cleared = compute_move_alerts([*make_updates(), message])

    assert format_transitions([cleared]) == [("cleared", "12:41")]
    assert cleared.id == raised.id
    assert expected_text in cleared.message


def test_alert_clears_when_saving_falls_below_threshold():
    updates = [
        *make_updates("12:39"),
        make_finished_update("a", parse_local_time("11:00"), parse_local_time("12:40"), room="A"),
    ]

    raised, cleared = compute_move_alerts(updates, until="13:00")

    assert (cleared.id, format_transitions([cleared])) == (raised.id, [("cleared", "12:40")])
    assert "would now save little" in cleared.message


def test_alert_clears_when_target_room_gets_another_case():
    _, cleared = compute_move_alerts(
        [
            *make_updates(),
            make_waiting_update("add-on", parse_local_time("13:00"), 20, parse_local_time("12:38"), room="B"),
        ]
    )

    assert format_transitions([cleared]) == [("cleared", "12:38")]
    assert "Room B has been given another case" in cleared.message


def test_decline_persists_across_restart(alert):
    decline = make_action("decline", "12:11", alert_id=alert.id)
    engine = make_site_engine([*make_updates(), decline], SITE, emit_rooms=False)

    alerts = engine.advance_to(parse_local_time("12:15")).alerts
    alerts += (
        make_site_engine(site=SITE, snapshot=engine.create_snapshot()).advance_to(parse_local_time("13:30")).alerts
    )

    assert format_transitions(select_move_alerts(alerts)) == [("raised", "12:05"), ("cleared", "12:11")]


def test_decline_with_unknown_alert_id_matches_by_case_id(alert):
    decline = make_action("decline", "12:11", alert_id="from before a rebuild", case_id=alert.case_id)

    alerts = compute_move_alerts([*make_updates(), decline])

    assert format_transitions(alerts) == [("raised", "12:05"), ("cleared", "12:11")]


def test_no_alert_when_surgeon_travel_removes_saving():
    site = make_site(advice={"surgeon_travel_minutes": 30})

    assert compute_move_alerts(make_updates(surgeon="s1"), site=site) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"rooms": {"B": {"services": ["Eyes"]}}},
        {"rooms": {"B": {"staffed_hours": ["07:00", "14:00"]}}},
        {"alerts": {"move_case": {"enabled": False}}},
    ],
    ids=["services", "staffed_hours", "disabled"],
)
def test_no_alert_when_settings_forbid_move(settings):
    assert compute_move_alerts(make_updates(), site=make_site(**settings)) == []


def test_no_alert_for_pinned_case():
    assert compute_move_alerts([update.model_copy(update={"pinned": True}) for update in make_updates()]) == []


def test_unused_room_is_not_a_target():
    updates = [update for update in make_updates() if update.room == "A"]

    assert compute_move_alerts(updates, site=make_site(rooms={"unused": {}})) == []


def test_no_alert_for_case_waiting_only_for_scheduled_start():
    updates = [update for update in make_updates(first_case_end="13:00") if update.case_id != "next"]
    late_booking = make_waiting_update("next", parse_local_time("14:25"), 150, room="A")

    assert compute_move_alerts([*updates, late_booking], "12:55", room_model=PUNCTUAL_MODEL) == []


def test_alert_is_raised_for_punctual_case_waiting_for_room():
    assert len(compute_move_alerts(make_updates(), room_model=PUNCTUAL_MODEL)) == 1


def test_open_alerts_are_limited_to_max_moves_on_distinct_rooms():
    updates = [
        update.model_copy(update={"case_id": f"{update.case_id}{index}", "room": f"{update.room}{index}"})
        for index in range(3)
        for update in make_updates("12:20")
    ]

    alerts = compute_move_alerts(updates, "12:20", make_site(advice={"max_moves": 2}))

    assert len(alerts) == 2
    assert len({room for alert in alerts for room in (alert.room, alert.to_room)}) == 4


def test_saving_that_oscillates_around_threshold_raises_one_alert():
    other_updates = [update for update in make_updates() if update.case_id != "a"]
    oscillating_updates = [
        update
        for minute in range(0, 90, 5)
        for update in make_running_updates(
            "a",
            parse_local_time("11:00"),
            parse_local_time("13:30"),
            parse_local_time("13:07" if minute % 10 else "13:00"),
            room="A",
        )
        if 0 <= update.as_of.timestamp() - (parse_local_time("11:15") + minute * MINUTE) < 5 * MINUTE
    ]

    alerts = compute_move_alerts([*other_updates, *oscillating_updates], "12:44")

    assert [alert.state for alert in alerts] == ["raised"]


def test_accepted_alert_stays_open_when_saving_falls(alert):
    updates = [
        *make_updates("12:39"),
        make_action("accept", "12:11", alert_id=alert.id),
        make_finished_update("a", parse_local_time("11:00"), parse_local_time("12:40"), room="A"),
    ]

    assert compute_move_alerts(updates, until="13:00") == [alert]


def test_undoing_decline_raises_alert_at_once(alert):
    fields = {"alert_id": alert.id, "case_id": "next", "room": "A"}
    actions = [make_action("decline", "12:11", **fields), make_action("undecline", "12:12:30", **fields)]

    alerts = compute_move_alerts([*make_updates(), *actions])

    assert format_transitions(alerts) == [("raised", "12:05"), ("cleared", "12:11"), ("raised", "12:12")]


def test_alert_clears_when_source_room_closes():
    _, cleared = compute_move_alerts([*make_updates(), make_action("closed", "12:41", room="A")])

    assert format_transitions([cleared]) == [("cleared", "12:41")]


def test_no_alert_when_third_room_uses_required_equipment():
    site = make_site(equipment={"C-arm": {"procedures": ["hernia"]}})
    third_room = make_running_updates(
        "c",
        parse_local_time("11:00"),
        parse_local_time("13:30"),
        parse_local_time("15:00"),
        room="C",
        procedure="Hernia",
    )

    assert compute_move_alerts([*make_updates(), *third_room], site=site) == []
