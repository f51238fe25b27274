import pytest

from orcast.schemas.forecasts import MEDIAN_INDEX
from tests.builders import make_event, to_timestamp
from tests.engine.builders import BOOKING, START_EVENT, compute_forecast, make_case_engine

EARLIER_RECORDS = (BOOKING, START_EVENT, make_event("procedure_start", 20))
NEW_EVENTS = (make_event("closing", 59.2), make_event("procedure_finish", 59.5))


def compute_median(model, *new_records):
    engine = make_case_engine(model, *EARLIER_RECORDS, *new_records)
    return engine.advance_to(to_timestamp(60)).forecasts[-1].remaining_quantiles[MEDIAN_INDEX]


@pytest.mark.parametrize("earlier_minutes", [[], [58, 59, 59.3, 59.9]], ids=["uncached", "cached"])
def test_effect_equals_difference_from_forecast_without_record(model, earlier_minutes):
    closing, finish = NEW_EVENTS
    median = compute_median(model, closing, finish)
    expected_effects = {
        "closing": median - compute_median(model, finish),
        "procedure_finish": median - compute_median(model, closing),
    }
    engine = make_case_engine(model, *EARLIER_RECORDS, *NEW_EVENTS, explain_changes=True)
    for minute in earlier_minutes:
        engine.advance_to(to_timestamp(minute))

    update = engine.advance_to(to_timestamp(60)).updates[-1]

    assert {effect.name: effect.minutes for effect in update.entry_effects} == pytest.approx(expected_effects, abs=0.06)
    assert expected_effects["procedure_finish"] < -1


def test_explanations_do_not_change_later_forecasts(model):
    engine = make_case_engine(model, *EARLIER_RECORDS, *NEW_EVENTS, explain_changes=True)
    engine.advance_to(to_timestamp(60))

    [forecast] = engine.advance_to(to_timestamp(61)).forecasts

    expected = compute_forecast(model, 61, *EARLIER_RECORDS, *NEW_EVENTS)
    assert forecast.remaining_quantiles == pytest.approx(expected.remaining_quantiles, abs=0.01)


def test_backlog_is_not_explained(model):
    engine = make_case_engine(model, *EARLIER_RECORDS, *NEW_EVENTS, explain_changes=True)

    updates = engine.advance_to(to_timestamp(70)).updates

    assert [update.entry_effects for update in updates if "closing" in update.entries] == [[]]
