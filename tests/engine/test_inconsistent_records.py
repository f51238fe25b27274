"""A case with inconsistent records still gets forecasts, and an alert that names the cause."""

import pytest

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from orcast.common.time import to_utc_datetime
from orcast.simulator.replay import replay_cases, replay_sites
from tests.builders import SITES, make_booking, make_event, make_vitals, to_timestamp
from tests.engine.builders import BOOKING, START_EVENT, compute_forecast, make_case_engine

MINUTES_PER_DAY = 1440
START = "anaesthesia_start"
STOP = "anaesthesia_stop"
RECORDS_WITHOUT_START = [BOOKING, make_event("room_in", 0), make_event("procedure_start", 20)]
with_start_ids = pytest.mark.parametrize("start_id", [None, "start"])


def to_datetime(minute):
    return to_utc_datetime(to_timestamp(minute))


def replay_records(model, records, minute, every_minutes=10):
    """Return the case updates, and the (cause, state) of each `stale_case` alert."""
    options = {"every_minutes": every_minutes, "until": to_timestamp(minute)}
    batches = list(replay_cases(build_charts(records).values(), model, SITES, **options))
    updates = [update for batch in batches for update in batch.updates]
    alerts = [alert for batch in replay_sites(batches, model.habits, SITES, **options) for alert in batch.alerts]
    return updates, [(alert.cause, alert.state) for alert in alerts if alert.type == "stale_case"]


def make_case_records(start_minute, start_id=None):
    return [
        make_booking(start_minute - 300, room="OR 4", scheduled_start=to_datetime(start_minute), scheduled_minutes=120),
        make_event(START, start_minute, id=start_id),
        make_vitals({"bis": 40 + start_minute // MINUTES_PER_DAY}, start_minute + 5),
        make_event("procedure_finish", start_minute + 50),
        make_event(STOP, start_minute + 60),
    ]


def make_reused_id_records(start_id):
    return make_case_records(0, start_id) + make_case_records(MINUTES_PER_DAY, start_id)


@with_start_ids
def test_reused_case_id_is_forecast_as_new_case(model, start_id):
    expected = compute_forecast(model, MINUTES_PER_DAY + 20, *make_case_records(MINUTES_PER_DAY))

    assert compute_forecast(model, MINUTES_PER_DAY + 20, *make_reused_id_records(start_id)) == expected


@with_start_ids
def test_reused_case_id_repeats_state_sequence(model, start_id):
    updates, _ = replay_records(model, make_reused_id_records(start_id), MINUTES_PER_DAY + 70, every_minutes=30)

    assert [update.state for update in updates] == ["waiting", "running", "running", "finished"] * 2


@with_start_ids
def test_reused_case_id_is_excluded_from_history(start_id):
    history = History.from_charts(build_charts(make_reused_id_records(start_id)).values())

    assert history.exclusion_counts == {"id used for more than one case": 1}


def test_reused_case_id_resets_elapsed_time_when_stop_event_is_missing(model):
    records = [*make_case_records(0)[:-1], *make_case_records(MINUTES_PER_DAY)]

    assert compute_forecast(model, MINUTES_PER_DAY + 20, *records).elapsed_minutes == 20


def test_start_event_after_stop_event_resets_elapsed_time(model):
    records = [*make_case_records(0), make_event(START, 80)]

    assert compute_forecast(model, 90, *records).elapsed_minutes == 10


def test_booking_resent_after_stop_does_not_start_new_case(model):
    schedule = {"room": "OR 4", "scheduled_start": to_datetime(MINUTES_PER_DAY)}
    records = [make_booking(-300, **schedule), START_EVENT, make_event(STOP, 60), make_booking(200, **schedule)]

    updates, _ = replay_records(model, records, 300)

    assert updates[-1].state == "finished"


@pytest.mark.parametrize("delay_minutes", [3 * MINUTES_PER_DAY, MINUTES_PER_DAY, -300])
def test_implausible_start_is_replaced_by_documentation_time(model, delay_minutes):
    wrong_start = make_event(START, -delay_minutes, delay_minutes=delay_minutes, id="start")

    assert compute_forecast(model, 20, BOOKING, wrong_start) == compute_forecast(model, 20, BOOKING, START_EVENT)


@pytest.mark.parametrize(
    ("delay_minutes", "cause"),
    [(3 * MINUTES_PER_DAY, "start_long_ago"), (MINUTES_PER_DAY, "start_long_ago"), (-300, "start_in_future")],
)
def test_implausible_start_raises_alert_until_corrected(model, delay_minutes, cause):
    wrong_start = make_event(START, -delay_minutes, delay_minutes=delay_minutes, id="start")
    correction = make_event(START, -2, delay_minutes=32, id="start")

    _, alerts = replay_records(model, [BOOKING, wrong_start, correction], 40)

    assert alerts == [(cause, "raised"), (cause, "cleared")]


def test_case_backfilled_next_day_keeps_its_times(model):
    records = [
        BOOKING,
        make_event("room_in", -5, delay_minutes=MINUTES_PER_DAY),
        make_event(START, 0, delay_minutes=MINUTES_PER_DAY),
        make_event(STOP, 60, delay_minutes=MINUTES_PER_DAY - 59),
    ]

    updates, alerts = replay_records(model, records, MINUTES_PER_DAY + 10)

    assert (updates[-1].started_at, updates[-1].ended_at) == (to_datetime(0), to_datetime(60))
    assert "start_long_ago" not in dict(alerts)


def test_missing_start_is_imputed_from_other_milestones(model):
    forecast = compute_forecast(model, 40, *RECORDS_WITHOUT_START)

    assert forecast == compute_forecast(model, 40, *RECORDS_WITHOUT_START, START_EVENT)


def test_case_with_missing_start_runs_until_room_out(model):
    updates, _ = replay_records(model, [*RECORDS_WITHOUT_START, make_event("room_out", 55)], 70)

    assert [(update.state, update.as_of) for update in updates[1:]] == [
        *(("running", to_datetime(minute)) for minute in (30, 40, 50)),
        ("finished", to_datetime(55)),
    ]


def test_missing_start_raises_alert_until_case_ends(model):
    _, alerts = replay_records(model, [*RECORDS_WITHOUT_START, make_event("room_out", 55)], 70)

    assert alerts == [("no_start", "raised"), ("no_start", "cleared")]


def test_late_start_event_replaces_imputed_start(model):
    records = [BOOKING, make_event("procedure_start", 30), make_event(START, 0, delay_minutes=45)]

    assert [compute_forecast(model, minute, *records).elapsed_minutes for minute in (41, 46)] == [36, 46]


@pytest.mark.parametrize(
    ("bookings", "expected_state"),
    [
        ([(1, False), (0, True)], "cancelled"),
        ([(0, True), (30, False)], "waiting"),
        ([(-60, False), (0, True), (1, False)], "waiting"),
    ],
    ids=["booking_from_clock_ahead", "later_booking", "reinstatement"],
)
def test_cancellation_applies_to_first_booking_within_clock_skew(model, bookings, expected_state):
    records = [make_booking(minutes, room="OR 4", cancelled=cancelled) for minutes, cancelled in bookings]

    updates = make_case_engine(model, *records).advance_to(to_timestamp(40)).updates

    assert updates[-1].state == expected_state


def test_site_name_in_other_letter_case_resolves_to_configured_site(model):
    bookings = make_booking(-60, site="main", room="OR 4"), make_booking(2, site="Main", room="OR 4")

    outputs = make_case_engine(model, *bookings, make_event("anaesthesia_start", 0)).advance_to(to_timestamp(5))

    assert {message.site for message in (*outputs.forecasts, *outputs.updates)} == {"main"}
    assert {update.state for update in outputs.updates} == {"waiting", "running"}
    assert outputs.forecasts[-1].overruns
