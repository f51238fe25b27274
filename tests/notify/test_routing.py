"""The notifier's routing, escalation and deduplication."""

import json
from collections import Counter
from datetime import datetime, timedelta
from itertools import product
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcast.config.sites import Site
from orcast.notify.settings import Route
from orcast.notify.state import (
    RETENTION_SECONDS,
    Notification,
    NotifierState,
    find_pending_notifications,
    record_delivery,
)
from orcast.schemas.rooms import Alert, RoomAction

ZONE = ZoneInfo("America/Chicago")
SITES = {"main": Site(timezone=ZONE), "east": Site(timezone=ZONE)}
TUESDAY = datetime(2027, 3, 2, tzinfo=ZONE)


def make_alert(hour=14, **fields):
    defaults = {"id": "a", "type": "shift_overrun", "state": "raised", "site": "main", "room": "OR 1"}
    return Alert(as_of=TUESDAY + timedelta(hours=hour), message="Text", **defaults | fields)


def make_action(action, alert_id="a"):
    return RoomAction(site="main", as_of=TUESDAY, action=action, alert_id=alert_id)


def make_state(*alerts):
    state = NotifierState()
    for alert in alerts:
        state.record_alert(alert, sent_at=0, now=0)
    return state


def deliver_pending(state, routes, minutes=0):
    """Record every pending notification as delivered, and return each one's (destination, kind)."""
    notifications = find_pending_notifications(state, routes, SITES, minutes * 60)
    for notification in notifications:
        record_delivery(state, notification)
    return [(notification.destination, notification.kind) for notification in notifications]


@pytest.mark.parametrize(
    ("route_settings", "alert", "is_routed"),
    [
        ({}, make_alert(), True),
        ({}, make_alert(type="finishing_soon"), False),
        ({"types": "finishing_soon"}, make_alert(type="finishing_soon"), True),
        ({"types": "stale_feed"}, make_alert(), False),
        ({"sites": "east"}, make_alert(), False),
        ({"rooms": ["or 1"]}, make_alert(), True),
        ({"rooms": ["OR 2"]}, make_alert(), False),
        ({"rooms": ["OR 2"]}, make_alert(type="move_case", to_room="OR 2"), True),
        ({"rooms": ["OR 2"]}, make_alert(type="stale_feed", room=None), True),
        ({"hours": ["07:00", "14:00"]}, make_alert(13.9), True),
        ({"hours": ["07:00", "14:00"]}, make_alert(14), False),
        ({"hours": ["07:00", "14:00"]}, make_alert(6), False),
        ({"hours": ["19:00", "07:00"]}, make_alert(14), False),
        ({"hours": ["19:00", "07:00"]}, make_alert(23), True),
        ({"hours": ["19:00", "07:00"], "weekdays": "Mon"}, make_alert(3), True),
        ({"hours": ["19:00", "07:00"], "weekdays": "Mon"}, make_alert(23), False),
        ({"weekdays": ["tuesday"]}, make_alert(0), True),
    ],
)
def test_route_selects_matching_alerts(route_settings, alert, is_routed):
    deliveries = deliver_pending(make_state(alert), [Route(to="desk", **route_settings)])

    assert bool(deliveries) == is_routed


def test_unacknowledged_alert_is_sent_to_next_duty_period():
    routes = [Route(to="night", hours=["19:00", "07:00"]), Route(to="day", hours=["07:00", "19:00"])]
    state = make_state(make_alert(6.5), make_alert(6.5, id="acknowledged"))
    state.record_action(make_action("acknowledge", "acknowledged"), now=0)

    assert deliver_pending(state, routes) == [("night", "raised")] * 2
    assert find_pending_notifications(state, routes, SITES, 31 * 60) == [Notification("a", "day", "raised")]


def test_alert_escalates_once_after_delay():
    routes = [Route(to="desk", escalate_to="manager", escalate_after_minutes=10)]
    state = make_state(make_alert())

    deliveries = [deliver_pending(state, routes, minutes) for minutes in (9, 12, 60)]

    assert deliveries == [[("desk", "raised")], [("manager", "escalated")], []]


def test_acknowledgement_suppresses_escalation_until_undone():
    routes = [Route(to="desk", escalate_to="manager", escalate_after_minutes=10)]
    state = make_state(make_alert())
    deliver_pending(state, routes)

    state.record_action(make_action("acknowledge"), now=0)
    assert deliver_pending(state, routes, minutes=11) == []

    state.record_action(make_action("unacknowledge"), now=0)
    assert deliver_pending(state, routes, minutes=12) == [("manager", "escalated")]


def test_all_clear_is_sent_only_to_notified_destinations():
    routes = [Route(to="desk", escalate_to="manager", all_clear=True)]
    state = make_state(make_alert())
    deliver_pending(state, routes)

    state.record_alert(make_alert(15, state="cleared"), sent_at=0, now=0)

    assert deliver_pending(state, routes, minutes=60) == [("desk", "cleared")]
    assert deliver_pending(state, routes, minutes=61) == []


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["raise", "clear", "send", "restart"]))))
def test_each_open_alert_is_delivered_exactly_once(steps):
    routes = [Route(to=["desk", "chat"]), Route(to="desk")]
    state = NotifierState()
    raised_ids, cleared_ids, delivery_counts = set(), set(), Counter()

    for alert_id, step in [*steps, ("a", "send")]:
        if step == "raise":
            state.record_alert(make_alert(14, id=alert_id), sent_at=0, now=0)
            raised_ids.add(alert_id)
        elif step == "clear":
            state.record_alert(make_alert(15, id=alert_id, state="cleared"), sent_at=0, now=0)
            cleared_ids.add(alert_id)
        elif step == "restart":
            state = NotifierState.model_validate_json(state.model_dump_json())
        else:
            for notification in find_pending_notifications(state, routes, SITES, 0):
                assert notification.alert_id not in cleared_ids
                delivery_counts[notification.alert_id, notification.destination] += 1
                record_delivery(state, notification)

    assert set(delivery_counts.values()) <= {1}
    assert set(product(raised_ids - cleared_ids, ("desk", "chat"))) <= set(delivery_counts)


def test_delivery_for_evicted_alert_is_ignored():
    state = make_state(make_alert(state="cleared"))
    state.evict_expired(now=RETENTION_SECONDS + 1)

    record_delivery(state, Notification("a", "desk", "cleared"))

    assert not state.alerts


def test_state_is_saved_with_released_keys(tmp_path):
    make_state(make_alert()).save(tmp_path / "state.json")

    stored = json.loads((tmp_path / "state.json").read_text())

    assert list(stored)[:4] == ["version", "offsets", "alerts", "seen_at"]
    assert list(stored["alerts"]["a"])[:6] == ["alert", "sent_at", "learnt_at", "told", "told_again", "told_all_clear"]


def test_escalation_delay_runs_from_start_of_duty_period():
    routes = [Route(to="day", hours=["07:00", "19:00"], escalate_to="manager", escalate_after_minutes=10)]
    state = make_state(make_alert(6.5))

    deliveries = [deliver_pending(state, routes, minutes) for minutes in (31, 39, 41)]

    assert deliveries == [[("day", "raised")], [], [("manager", "escalated")]]
