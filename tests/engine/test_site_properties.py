"""The site engine's outputs are independent of message order, batching and restarts."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.common.errors import OrcastError
from orcast.common.time import DAY, HOUR, MINUTE
from orcast.models.rooms.calibration import COEFFICIENTS_PER_COMPONENT, COMPONENT_COUNT, EndTimeCalibrator
from orcast.models.rooms.room_model import RoomModel
from orcast.models.rooms.site_parameters import SiteParameters
from tests.site_builders import (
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

SITE_PARAMETERS = SiteParameters(
    refill_probabilities=(0.1,) * 16, move_probabilities=(0.1,) * 16, remaining_move_fractions=(0.5,) * 16
)
ROOM_MODEL = RoomModel(sites={"main": SITE_PARAMETERS})
END_TIME = parse_local_time("17:30")


@cache
def make_messages():
    return [
        *make_afternoon_updates(["OR 4", "OR 5"], "13:59"),
        make_finished_update("a0", parse_local_time("12:00"), parse_local_time("13:59:20")),
        *make_running_updates(
            "b1",
            parse_local_time("14:20"),
            parse_local_time("15:30"),
            parse_local_time("15:30"),
            room="OR 5",
            vitals_until=parse_local_time("14:50"),
        ),
        make_finished_update(
            "b1", parse_local_time("14:20"), parse_local_time("15:30"), parse_local_time("15:30:45"), room="OR 5"
        ),
        make_update("b0", "cancelled", parse_local_time("14:31:07")),
        make_waiting_update("next", parse_local_time("07:30", "2027-03-03"), 60, as_of=parse_local_time("14:00")),
        make_action("relieved", "14:40:30", room="OR 5", shift_end=parse_local_datetime("15:00")),
    ]


@cache
def run_single_pass(every_minutes):
    return run_site_engine(make_messages(), END_TIME, room_model=ROOM_MODEL, every_minutes=every_minutes)


@pytest.fixture(scope="module")
def daily_snapshots():
    """The snapshot after each of 30 days that have one overrun and one no-show."""
    engine = make_site_engine(room_model=ROOM_MODEL, every_minutes=15, emit_rooms=False)
    snapshots = []
    for index in range(30):
        start = parse_local_time("12:00") + index * DAY
        for message in (
            *make_running_updates(f"a{index}", start, start + 3 * HOUR, start + 4 * HOUR)[::15],
            make_finished_update(f"a{index}", start, start + 4 * HOUR),
            make_waiting_update(f"no show {index}", start, 60, room=f"room {index}"),
        ):
            engine.accept_message(message)
        assert engine.advance_to(start + 11 * HOUR).alerts
        snapshots.append(engine.create_snapshot())
    return snapshots


@settings(max_examples=12)
@given(
    st.randoms(use_true_random=True),
    st.lists(st.floats(parse_local_time("04:00"), END_TIME), max_size=8),
    st.sampled_from([1, 5]),
    st.booleans(),
)
def test_shuffled_duplicated_batches_with_restarts_equal_single_pass(random, restart_times, every_minutes, emit_rooms):
    options = {"room_model": ROOM_MODEL, "every_minutes": every_minutes, "emit_rooms": emit_rooms}
    alerts, rooms, snapshot, batch_start = [], [], None, 0
    for batch_end in [*sorted(restart_times), END_TIME]:
        batch = [
            message
            for message in make_messages()
            if batch_start < message.as_of.timestamp() <= batch_end or random.random() < 0.2
        ]
        engine = make_site_engine(random.sample(batch, len(batch)), snapshot=snapshot, **options)
        outputs = engine.advance_to(batch_end)
        alerts += outputs.alerts
        rooms += outputs.rooms
        snapshot, batch_start = engine.create_snapshot(), batch_end

    expected = run_single_pass(every_minutes)
    assert len(alerts) > 8
    assert alerts == expected.alerts
    assert rooms == (expected.rooms if emit_rooms else [])


def test_duplicate_action_for_finished_room_emits_no_message():
    engine = make_site_engine(make_messages(), room_model=ROOM_MODEL)
    engine.advance_to(parse_local_time("16:00"))

    engine.accept_message(make_messages()[-1])

    assert engine.advance_to(parse_local_time("16:01")).rooms == []


def test_advance_limited_by_max_room_messages_equals_single_pass():
    engine = make_site_engine(make_messages(), room_model=ROOM_MODEL)
    batches = []

    while engine.now != END_TIME:
        batches.append(engine.advance_to(END_TIME, max_room_messages=50))

    assert len(batches) > 3
    assert max(len(batch.rooms) for batch in batches) < 60
    assert [room for batch in batches for room in batch.rooms] == run_single_pass(1).rooms
    assert [alert for batch in batches for alert in batch.alerts] == run_single_pass(1).alerts


def test_first_tick_after_skip_clears_obsolete_alerts():
    engine = make_site_engine(make_messages(), room_model=ROOM_MODEL)
    engine.advance_to(parse_local_time("13:30"))
    open_ids = {alert.id for alert in engine.open_alerts}

    engine.skip_to(parse_local_time("16:00"))
    outputs = engine.advance_to(parse_local_time("16:01"))

    assert {message.as_of for message in outputs.alerts + outputs.rooms} == {parse_local_datetime("16:01")}
    assert {alert.id for alert in outputs.alerts if alert.state == "cleared"} == open_ids != set()
    assert engine.open_alerts == []


def test_snapshot_size_is_bounded(daily_snapshots):
    assert len(daily_snapshots[-1]) < 1.05 * len(daily_snapshots[9])


def test_idle_century_evicts_state_without_alerts(daily_snapshots):
    engine = make_site_engine(room_model=ROOM_MODEL, every_minutes=15, emit_rooms=False, snapshot=daily_snapshots[-1])

    outputs = engine.advance_to(parse_local_time("12:00") + 36_500 * DAY)

    assert outputs.alerts == []
    assert len(engine.create_snapshot()) < len(daily_snapshots[-1]) / 4


def test_snapshot_from_newer_release_is_rejected():
    with pytest.raises(OrcastError, match="newer release"):
        make_site_engine(snapshot=b'{"version": 4}')


@pytest.mark.parametrize("emit_alerts", [True, False])
def test_ticks_forecast_as_a_batch_equal_ticks_forecast_singly(emit_alerts):
    rng = np.random.default_rng(0)
    terms = ("always", "hour", "listed end", "overfull", "time idle")
    size = COMPONENT_COUNT * COEFFICIENTS_PER_COMPONENT
    calibrator = EndTimeCalibrator(coefficients={term: rng.normal(0, 0.1, size).tolist() for term in terms})
    room_model = ROOM_MODEL.model_copy(update={"booked_calibrator": calibrator})
    engine = make_site_engine(make_messages(), room_model=room_model)
    minutes = np.arange(parse_local_time("04:00"), END_TIME + 1, MINUTE).tolist()
    expected = [room for timestamp in minutes for room in engine.advance_to(timestamp).rooms]

    outputs = run_site_engine(make_messages(), END_TIME, room_model=room_model, emit_alerts=emit_alerts)

    assert {room.state for room in expected} >= {"running", "turnover", "done"}
    assert outputs.rooms == expected
    assert any(alert.type == "shift_overrun" for alert in outputs.alerts) == emit_alerts
