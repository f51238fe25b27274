"""On the wall clock, after any fault or delay, the board and an alert subscriber match a replay of the records.

Set WALL_DAYS to the number of seeds to run; the default is 2.
"""

import os
from datetime import time

import pytest

from orcast.common.time import DAY, HOUR, to_utc_datetime
from orcast.schemas.rooms import RoomAction
from orcast.simulator import hospital
from tests.builders import SITES, make_booking, make_event, make_vitals, to_timestamp
from tests.streams.in_memory import FaultInjectionScenario, InMemoryDeployment, ReplayOracle, find_differences

SEEDS = range(int(os.environ.get("WALL_DAYS", 2)))
TWO_SITES = {"main": SITES["main"], "north": SITES["main"]}
START = "anaesthesia_start"
STOP = "anaesthesia_stop"


class FallbackOnlyModel:
    """The model's Bayesian fallback with its site parameters, which runs a day several times faster."""

    def __init__(self, model):
        self.habits = model.habits
        self._fallback = model.fallback

    def __getattr__(self, name):
        return getattr(self._fallback, name)


@pytest.fixture(scope="module")
def fast_model(model):
    return FallbackOnlyModel(model)


def run_fault_scenario(model, seed, first_hour, last_hour):
    site = hospital.SITES["main"]
    records = list(hospital.simulate(12, seed, rooms=3))
    # Vitals in every fifth minute are enough for their absence to be detected.
    records = [record for record in records if record.kind != "vitals" or record.occurred_at.minute % 5 == 0]
    start, until = (site.to_timestamp(hospital.FIRST_DAY, time(hour)) for hour in (first_hour, last_hour))
    scenario = FaultInjectionScenario(records, model, hospital.SITES, start, until, seed)
    scenario.run()
    return scenario


@pytest.mark.parametrize("seed", SEEDS)
def test_full_day_with_faults_matches_replay(fast_model, seed):
    scenario = run_fault_scenario(fast_model, seed, 7, 18)
    assert scenario.comparison_count > 100 and len(scenario.faults) > 20
    assert len(scenario.deployment.read_messages("alerts")) > 10 and not scenario.deployment.rejections


def test_network_model_matches_replay_after_faults(model):
    assert run_fault_scenario(model, 1000, 13, 15).comparison_count > 20


def make_long_case(case_id="c1", room="OR 1"):
    """Return the records of a running case that is certain to run past 13:00."""
    return [make_booking(-60, case_id, room=room, scheduled_minutes=400), make_event(START, -10, case_id=case_id)]


def start_deployment(model, records, minute=0, sites=SITES):
    deployment = InMemoryDeployment(model, sites, to_timestamp(-1))
    deployment.send(*records)
    deployment.run_until(to_timestamp(minute))
    return deployment


def assert_matches_replay(deployment, records, minute, actions=()):
    deployment.run_until(to_timestamp(minute))
    oracle = ReplayOracle(records, deployment.context.model, deployment.context.sites, to_timestamp(minute))
    oracle.engines.accept_messages(actions)
    oracle.advance_to(to_timestamp(minute))
    assert find_differences(deployment, oracle) == []


def list_open_alerts(deployment, site="main"):
    return [(alert.type, alert.cause) for alert in deployment.get_board_state(site).list_open_alerts()]


def make_relief_action(action, minute):
    return RoomAction(
        site="main",
        as_of=to_utc_datetime(to_timestamp(minute)),
        action=action,
        room="OR 1",
        shift_end=to_utc_datetime(to_timestamp(60)),
    )


def test_late_finish_event_updates_room(fast_model):
    records = [*make_long_case(), *(make_vitals({"bis": 40}, minute) for minute in range(-9, 3))]
    deployment = start_deployment(fast_model, records[:-3])
    deployment.send(*records[-3:])
    deployment.run_until(to_timestamp(4))
    late_records = [make_event("procedure_finish", 2.5), make_event("room_out", 2.6)]
    deployment.send(*late_records)
    assert_matches_replay(deployment, records + late_records, 34)
    assert "dead_feed" not in {alert.cause for alert in deployment.read_messages("alerts")}
    assert deployment.get_board_state().get_room("OR 1").state == "done"


@pytest.mark.parametrize("fault", ["redis", "crash"])
def test_reraised_alert_gets_new_id(fast_model, fault):
    deployment = start_deployment(fast_model, make_long_case())
    actions = [make_relief_action("relieved", 1.2), make_relief_action("unrelieved", 2.2)]
    deployment.run_until(to_timestamp(1))
    deployment.send(actions[0])
    deployment.pending_crash = ("sites", 1) if fault == "crash" else None
    deployment.run_until(to_timestamp(2))
    deployment.send(actions[1])
    deployment.run_until(to_timestamp(3))
    if fault == "redis":
        deployment.reset_redis()
    assert_matches_replay(deployment, make_long_case(), 5, actions)
    shift_end_alerts = [
        alert for alert in deployment.read_messages("alerts") if alert.shift_end == to_utc_datetime(to_timestamp(60))
    ]
    assert [alert.state for alert in shift_end_alerts] == ["raised", "cleared", "raised"]
    assert shift_end_alerts[0].id == shift_end_alerts[1].id != shift_end_alerts[2].id


def test_case_changes_during_rebuild_match_replay(fast_model):
    records = [*make_long_case(), *make_long_case("c2", "OR 2")]
    deployment = start_deployment(fast_model, records, 2, TWO_SITES)
    deployment.reset_redis()
    new_records = [make_event(STOP, 2.2), make_booking(2.3, "c2", room="OR 2", site="north", scheduled_minutes=400)]
    deployment.send(*new_records)
    assert_matches_replay(deployment, records + new_records, 3)
    assert deployment.get_board_state("main").cases["c2"].update.state == "withdrawn"
    case_forecasts = [forecast for forecast in deployment.read_messages("forecasts") if forecast.case_id == "c1"]
    assert max(case_forecasts, key=lambda forecast: forecast.as_of).state == case_forecasts[-1].state == "finished"


def test_outage_longer_than_history_raises_alert_for_missed_shift_end(fast_model):
    deployment = InMemoryDeployment(fast_model, SITES, to_timestamp(-200))
    records = [make_booking(-300, room="OR 1", scheduled_minutes=900), make_event(START, -250)]
    deployment.send(*records)
    deployment.run_until(to_timestamp(-199))
    deployment.restart_worker()
    deployment.now = to_timestamp(239)
    assert_matches_replay(deployment, records, 240)
    assert len(deployment.get_board_state().list_open_alerts()) == 2


def test_finished_case_is_reduced_to_tombstone(fast_model):
    deployment = start_deployment(fast_model, [*make_long_case(), make_event(STOP, -5)])

    deployment.commit_at(to_timestamp(3 * DAY / 60 - 2))

    field_names = [list(fields) for state in deployment.redis.values() for fields in state.entries.values()]
    assert field_names.count(["ending"]) == 1


@pytest.mark.parametrize("fault", ["restart_worker", "reset_redis"])
def test_booking_resent_days_later_does_not_reopen_finished_case(fast_model, fault):
    deployment = start_deployment(fast_model, [*make_long_case(), make_event(STOP, -5)])
    later_minute = 3 * DAY / 60
    deployment.commit_at(to_timestamp(later_minute - 2))
    getattr(deployment, fault)()
    deployment.commit_at(to_timestamp(later_minute - 1))
    deployment.send(make_booking(later_minute - 0.5, room="OR 1", scheduled_minutes=400))
    deployment.run_until(to_timestamp(later_minute + 2))
    assert deployment.get_board_state().cases["c1"].update.state == "finished"
    assert list_open_alerts(deployment) == []


@pytest.mark.parametrize("minutes", [10, 300])
def test_future_start_event_raises_clock_ahead_alert(fast_model, minutes):
    deployment = start_deployment(fast_model, [make_booking(-60, room="OR 1"), make_event(START, minutes)], 1)

    state = deployment.get_board_state()

    [alert] = [alert for alert in state.list_open_alerts() if alert.type == "stale_case"]
    assert (alert.cause, alert.room) == ("clock_ahead", "OR 1")
    assert state.cases["c1"].update.state == "waiting"


@pytest.mark.parametrize("minutes", [10, 300])
def test_clock_ahead_alert_clears_after_event_time(fast_model, minutes):
    deployment = start_deployment(fast_model, [make_booking(-60, room="OR 1"), make_event(START, minutes)], 1)

    deployment.now = to_timestamp(minutes + 31)
    deployment.run_until(to_timestamp(minutes + 32))

    assert ("stale_case", "clock_ahead") not in list_open_alerts(deployment)


def test_rebuild_does_not_count_expired_bookings_as_open(fast_model, monkeypatch):
    monkeypatch.setattr("orcast.engine.cases.engine.MAX_OPEN_CASES", 30)
    deployment = InMemoryDeployment(fast_model, SITES, to_timestamp(-1))
    for days_ago in range(120, 10, -10):
        scheduled_minute = -days_ago * DAY / 60
        deployment.send(
            *(
                make_booking(
                    scheduled_minute - 600,
                    f"{days_ago} {index}",
                    scheduled_start=to_utc_datetime(to_timestamp(scheduled_minute)),
                )
                for index in range(20)
            )
        )
        deployment.commit_without_clock()
    deployment.send(*make_long_case())
    deployment.run_until(to_timestamp(0))
    assert deployment.rejections == []
    assert list(deployment.get_board_state().cases) == ["c1"]


def test_room_case_limit_rejects_only_excess_bookings(fast_model, monkeypatch):
    monkeypatch.setattr("orcast.common.limits.MAX_CASES_PER_ROOM_AND_DAY", 20)
    excess_bookings = [make_booking(-5, f"f{number}", room="OR 9") for number in range(50)]
    deployment = start_deployment(fast_model, [*excess_bookings, *make_long_case()])
    assert deployment.rejections == ["its room already has 20 cases on that day"] * 30
    assert [len(room.cases) for room in deployment.get_board_state().list_rooms()] == [1, 20]


@pytest.fixture
def stale_deployment(fast_model):
    """A deployment that rebuilt its state during a three-hour gap in all records."""
    rooms = [f"OR {number}" for number in range(4)]
    records = [record for room in rooms for record in make_long_case(room, room)]
    records += [make_vitals({"bis": 40}, minute, case_id=room) for room in rooms for minute in range(-9, 0)]
    deployment = start_deployment(fast_model, records, 10)
    deployment.reset_redis()
    deployment.now = to_timestamp(3 * HOUR / 60)
    deployment.run_until(to_timestamp(181))
    return deployment


def test_stale_feed_status_survives_rebuild(stale_deployment):
    alerts = stale_deployment.read_messages("alerts")
    status = stale_deployment.get_board_status()

    assert [alert.state for alert in alerts if alert.type == "stale_feed"] == ["raised"]
    assert (status.stale, status.notice) == (True, "No records since 11:59")


def test_stale_feed_status_clears_when_records_resume(stale_deployment):
    stale_deployment.send(make_vitals({"bis": 40}, 181.5, case_id="OR 0"))
    stale_deployment.run_until(to_timestamp(182))

    status = stale_deployment.get_board_status()

    assert (status.stale, status.notice) == (False, None)
