"""The staff advice, through the site engine."""

import pytest

from orcast.config.sites import StaffingSettings
from orcast.schemas.staff import compute_staff_key
from tests.optimization.staff_builders import (
    get_advice,
    get_providers_by_room,
    make_case_updates,
    make_entry,
    make_roster,
    make_shift,
    make_staff_engine,
)
from tests.site_builders import SITE, parse_local_datetime, parse_local_time

LONG_CASE = make_case_updates("long", "OR 1", "12:00", "16:30")
EARLY = make_shift("early", "15:00")
LATE = make_shift("late", "21:00", start="13:00")
OTHER_LATE = make_shift("other", "21:00", start="13:00")


def list_alerts(messages, time_text, alert_type):
    alerts = make_staff_engine(messages).advance_to(parse_local_time(time_text)).alerts
    return [alert for alert in alerts if alert.type == alert_type]


def test_late_shift_starts_in_the_room_that_runs_late():
    roster = make_roster(EARLY, make_shift("late", "19:00"))
    cases = make_case_updates("short", "OR 2", "12:00", "13:00")

    advice = get_advice([roster, *LONG_CASE, *cases], "12:10")

    assert get_providers_by_room(advice) == {"OR 1": "late", "OR 2": "early"}


def test_provider_changes_between_cases_before_one_that_outlasts_the_shift():
    cases = make_case_updates("first", "OR 1", "12:00", "13:30") + make_case_updates("second", "OR 1", "14:00", "17:00")

    advice = get_advice([make_roster(EARLY, LATE), *cases], "13:35")

    assert [(line.kind, line.outgoing_id, line.incoming_id) for line in advice.reliefs] == [
        ("between_cases", "early", "late")
    ]


def test_long_case_is_handed_over_at_the_shift_end():
    engine = make_staff_engine([make_roster(EARLY, LATE), *LONG_CASE])

    assignments = engine.advance_to(parse_local_time("17:00")).assignments

    assert [(item.staff_id, item.end) for item in assignments] == [
        ("early", parse_local_datetime("15:00")),
        ("late", parse_local_datetime("16:30")),
    ]


@pytest.mark.parametrize(("handoff_minutes", "expected_id"), [(30, "early"), (5, "late")])
def test_nearly_finished_case_is_handed_over_only_if_handoffs_are_cheap(handoff_minutes, expected_id):
    site = SITE.model_copy(update={"staffing": StaffingSettings(handoff_cost_minutes=handoff_minutes)})
    messages = [make_roster(EARLY, LATE), *make_case_updates("case", "OR 1", "12:00", "15:15")]

    advice = get_advice(messages, "15:05", site=site)

    assert get_providers_by_room(advice) == {"OR 1": expected_id}


def test_reliever_is_one_who_avoids_a_second_handoff():
    roster = make_roster(EARLY, make_shift("middle", "16:00", start="13:00"), LATE)

    advice = get_advice([roster, *LONG_CASE], "15:01")

    assert get_providers_by_room(advice) == {"OR 1": "late"}


def test_reason_has_minutes_and_probability():
    (relief,) = get_advice([make_roster(EARLY, LATE), *LONG_CASE], "14:00").reliefs

    assert relief.reason.startswith("The chance that the room runs past 15:00 is over 99%. With no relief, expect 90")


@pytest.mark.parametrize("staff_id", ["late", "other"])
def test_accepted_person_gives_the_relief(staff_id):
    entry = make_entry("accept", "14:00", staff_id, room="OR 1")

    advice = get_advice([make_roster(EARLY, LATE, OTHER_LATE), *LONG_CASE, entry], "15:01")

    assert get_providers_by_room(advice) == {"OR 1": staff_id}


def test_second_claim_on_a_relief_is_ignored():
    entries = [make_entry("accept", time, name, room="OR 1") for time, name in (("14:00", "other"), ("14:01", "late"))]

    advice = get_advice([make_roster(EARLY, LATE, OTHER_LATE), *LONG_CASE, *entries], "14:05")

    assert advice.entries == entries[:1]


@pytest.mark.parametrize(
    "entry", [make_entry("sick", "14:00", "early"), make_entry("move", "14:00", "late", room="OR 1")]
)
def test_undo_restores_the_provider(entry):
    messages = [make_roster(EARLY, LATE), *LONG_CASE, entry, make_entry("undo", "14:02", entry_time=entry.as_of)]

    providers = [get_providers_by_room(get_advice(messages, time))["OR 1"] for time in ("14:01", "14:03")]

    assert providers == ["late", "early"]


def test_staying_late_removes_the_relief():
    entry = make_entry("stay_late", "14:00", "early", until=parse_local_datetime("18:00"))

    assert get_advice([make_roster(EARLY, LATE), *LONG_CASE, entry], "14:00").reliefs == []


def test_booking_says_who_is_in_a_running_case():
    roster = make_roster(make_shift("1", "15:00", name="Dr Early"), make_shift("2", "19:00"))

    advice = get_advice([roster, *make_case_updates("c", "OR 1", "12:00", "16:30", anaesthetist="DR EARLY")], "12:05")

    assert get_providers_by_room(advice) == {"OR 1": "1"}


def test_room_with_no_qualified_person_is_reported_before_its_case():
    roster = make_roster(make_shift("general", "19:00", services=["General"]))
    cases = make_case_updates("c", "OR 1", "12:00", "14:00", service="Cardiac")

    (uncovered,) = get_advice([roster, *cases], "11:00").uncovered

    assert (uncovered.room, SITE.to_local_datetime(uncovered.since.timestamp()).hour) == ("OR 1", 12)


def test_supervision_ratio_limits_the_covered_rooms():
    residents = [make_shift(f"resident {index}", "19:00", role="Resident") for index in range(3)]
    cases = [update for room in "ABC" for update in make_case_updates(room, room, "12:00", "14:00")]

    advice = get_advice([make_roster(make_shift("boss", "19:00", role="Attending"), *residents), *cases], "12:05")

    assert ([item.supervisor_id for item in advice.assignments], len(advice.uncovered)) == (["boss", "boss"], 1)


def test_people_go_home_by_call_order():
    shifts = [make_shift(name, "19:00", call_order=order) for name, order in (("a", 2), ("b", 1), ("c", 3))]

    advice = get_advice([make_roster(*shifts), *LONG_CASE], "13:00")

    assert [departure.staff_id for departure in advice.departures][:2] == ["c", "a"]


def test_break_window_ends_before_the_case_may_end():
    (window,) = get_advice(
        [make_roster(EARLY, LATE), *make_case_updates("c", "OR 1", "12:00", "15:00")], "13:00"
    ).breaks

    assert (window.staff_id, window.cover_ids) == ("early", ["late"])
    assert window.end < parse_local_datetime("14:30")


def test_call_in_alert_comes_before_the_notice_runs_out():
    on_call = make_shift("standby", "23:00", start="15:00", notice_minutes=45)

    (alert,) = list_alerts([make_roster(EARLY, on_call), *LONG_CASE], "14:15", "call_in")

    assert alert.staff_keys == [compute_staff_key("main", "standby")]


def test_called_person_relieves_after_their_notice():
    on_call = make_shift("standby", "23:00", start="15:00", notice_minutes=45)
    messages = [make_roster(EARLY, on_call), *LONG_CASE, make_entry("call_in", "14:30", "standby")]

    providers = [get_providers_by_room(get_advice(messages, time))["OR 1"] for time in ("15:14", "15:15")]

    assert providers == ["early", "standby"]


def test_relief_alert_has_no_name():
    (alert,) = list_alerts([make_roster(EARLY, LATE), *LONG_CASE], "14:55", "relief")

    assert alert.message == "OR 1 changes provider at about 15:00, during the case."
    assert "early" not in alert.model_dump_json()


def test_site_with_no_roster_has_no_advice():
    assert get_advice(LONG_CASE, "14:00") is None


def test_room_is_not_left_empty_for_a_person_who_has_yet_to_arrive():
    cases = make_case_updates("first", "OR 1", "11:00", "12:40") + make_case_updates("second", "OR 1", "13:10", "17:00")

    advice = get_advice([make_roster(EARLY, LATE), *cases], "12:50")

    assert get_providers_by_room(advice) == {"OR 1": "early"}
