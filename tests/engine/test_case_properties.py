"""A forecast is a function of the model, the time, and the records documented by that time."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.charts.chart import build_charts
from orcast.engine.cases.engine import CaseEngine
from orcast.engine.rooms.case_status import CaseStatus
from orcast.simulator.case_statuses import build_compact_statuses, expand_statuses
from orcast.simulator.replay import replay_cases
from tests.builders import SITES, to_timestamp, unordered_records
from tests.engine.builders import make_case_engine

END_TIME = to_timestamp(50)
few_examples = settings(max_examples=30)


def get_exact_fields(forecast):
    return forecast.case_id, forecast.as_of, forecast.state, forecast.room, forecast.elapsed_minutes


def get_numeric_fields(forecast):
    if forecast.state != "running":
        return []
    probabilities = (overrun.probability for overrun in forecast.overruns)
    return [*forecast.remaining_quantiles, forecast.lognormal.mu, *probabilities]


def assert_forecasts_equal(actual, expected):
    assert list(map(get_exact_fields, actual)) == list(map(get_exact_fields, expected))
    assert not any(forecast.fallback for forecast in actual)
    for actual_forecast, expected_forecast in zip(actual, expected, strict=True):
        np.testing.assert_allclose(
            get_numeric_fields(actual_forecast), get_numeric_fields(expected_forecast), atol=0.0011, rtol=0
        )


def run_single_pass(model, records, until=END_TIME, **options):
    return make_case_engine(model, *records, **options).advance_to(until).forecasts


def select_running_at(forecasts, timestamp):
    return [
        forecast for forecast in forecasts if forecast.as_of.timestamp() == timestamp and forecast.state == "running"
    ]


@few_examples
@given(unordered_records, st.integers(4, 160))
def test_later_records_do_not_change_earlier_forecasts(model, records, quarter_minutes):
    cutoff = to_timestamp(quarter_minutes / 4)
    known_records = [record for record in records if record.documented_at.timestamp() <= cutoff]
    expected = [forecast for forecast in run_single_pass(model, records) if forecast.as_of.timestamp() <= cutoff]

    assert_forecasts_equal(run_single_pass(model, known_records, cutoff), expected)


@few_examples
@given(unordered_records, st.randoms(use_true_random=True))
def test_forecasts_are_invariant_to_reordered_duplicate_records(model, records, random):
    shuffled_records = records + random.choices(records, k=len(records))
    random.shuffle(shuffled_records)

    assert_forecasts_equal(run_single_pass(model, shuffled_records), run_single_pass(model, records))


@few_examples
@given(unordered_records, st.lists(st.integers(0, 200), max_size=25))
def test_incremental_advance_equals_single_pass(model, records, quarter_minutes):
    engine = CaseEngine(model, SITES)
    pending_records = list(records)
    forecasts = []

    for timestamp in sorted({END_TIME, *(to_timestamp(count / 4) for count in quarter_minutes)}):
        for record in [record for record in pending_records if record.documented_at.timestamp() <= timestamp]:
            engine.accept_record(record)
            pending_records.remove(record)
        forecasts += engine.advance_to(timestamp).forecasts

    assert_forecasts_equal(forecasts, run_single_pass(model, records))


@few_examples
@given(unordered_records, st.randoms(use_true_random=True))
def test_forecast_after_late_records_equals_full_rerun(model, records, random):
    arrivals = [(record.documented_at.timestamp() + random.choice([0, 0, 20, 90, 600]), record) for record in records]
    engine = CaseEngine(model, SITES, now=to_timestamp(-30))
    arrived_records = []

    for timestamp in map(to_timestamp, range(0, 50, 3)):
        for arrival_time, record in arrivals:
            if arrival_time <= timestamp and not any(record is other for other in arrived_records):
                engine.accept_record(record)
                arrived_records.append(record)
        expected = run_single_pass(model, arrived_records, timestamp, now=timestamp - 1)
        actual = engine.advance_to(timestamp).forecasts

        assert_forecasts_equal(select_running_at(actual, timestamp), select_running_at(expected, timestamp))


@few_examples
@given(unordered_records, st.integers(0, 45))
def test_restart_from_stored_records_equals_single_pass(model, records, minute):
    first_engine = CaseEngine(model, SITES)
    store = {}
    for record in records:
        if key := first_engine.accept_record(record):
            store.setdefault(record.case_id, {})[key] = record
    first_outputs = first_engine.advance_to(to_timestamp(minute))

    second_engine = CaseEngine(model, SITES, now=first_engine.now)
    for case_id, stored in store.items():
        second_engine.restore_case(case_id, reversed(stored.values()), first_outputs.published_states.get(case_id))
    second_outputs = second_engine.advance_to(END_TIME)

    assert_forecasts_equal(first_outputs.forecasts + second_outputs.forecasts, run_single_pass(model, records))


@few_examples
@given(unordered_records, st.sampled_from([1, 5, 7]))
def test_replay_equals_engine_at_ticks(model, records, every_minutes):
    expected = [
        forecast
        for forecast in run_single_pass(model, records)
        if forecast.state == "running" and forecast.as_of.timestamp() % (every_minutes * 60) == 0
    ]

    batches = replay_cases(build_charts(records).values(), model, SITES, every_minutes=every_minutes, until=END_TIME)

    assert_forecasts_equal([forecast for batch in batches for forecast in batch.forecasts], expected)


def sort_messages(messages):
    return sorted(messages, key=lambda message: (message.as_of, message.case_id, message.state))


@few_examples
@given(unordered_records)
def test_compact_updates_equal_those_built_at_each_tick(model, records):
    engine = make_case_engine(model, *records)
    expected = [update for minute in range(-30, 51) for update in engine.advance_to(to_timestamp(minute)).updates]

    outputs = make_case_engine(model, *records).advance_to(END_TIME)

    assert outputs.updates == expected
    statuses = [status for _, status in expand_statuses(build_compact_statuses(outputs.compact_updates, SITES))]
    assert statuses == [CaseStatus.from_update(update) for update in expected]


@few_examples
@given(unordered_records, st.lists(st.integers(0, 200), max_size=25), st.randoms(use_true_random=True))
def test_deferring_cases_changes_no_output(model, records, quarter_minutes, random):
    records = [record.model_copy(update={"case_id": case_id}) for case_id in "abc" for record in records]
    engine = make_case_engine(model, *records)
    batches = []

    for timestamp in sorted({END_TIME, *(to_timestamp(count / 4) for count in quarter_minutes)}):
        batches.append(engine.advance_to(timestamp, max_case_count=1))
        batches.append(engine.resume_deferred_cases(random.randrange(3)))
    batches.append(engine.resume_deferred_cases())

    expected = make_case_engine(model, *records).advance_to(END_TIME)
    assert sort_messages(update for batch in batches for update in batch.updates) == sort_messages(expected.updates)
    assert sort_messages(item for batch in batches for item in batch.forecasts) == sort_messages(expected.forecasts)
