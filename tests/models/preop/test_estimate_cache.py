from unittest.mock import Mock

import numpy as np
import pytest

from orcast.models.preop import pipeline
from tests.models.preop.synthetic_clinic import make_booking


@pytest.fixture
def preop_spy(model):
    return Mock(wraps=model.preop)


def get_predicted_case_ids(preop_spy):
    return [[booking.case_id for booking in call.args[0]] for call in preop_spy.predict.call_args_list]


def test_cache_predicts_only_new_or_evicted_bookings(model, preop_spy, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_CACHED_ESTIMATES", 2)
    cache = pipeline.EstimateCache(preop_spy)
    first = make_booking(case_id="a", scheduled_minutes=30)
    second = make_booking(case_id="b", scheduled_minutes=90)
    third = make_booking(case_id="c", scheduled_minutes=300)

    for bookings in ([first, second], [second, third, first, third], [first, third], []):
        np.testing.assert_allclose(cache.get_estimates(bookings).quantiles, model.preop.predict(bookings).quantiles)

    assert get_predicted_case_ids(preop_spy) == [["a", "b"], ["c"], ["a"], []]


def test_cache_predicts_modified_booking_again(preop_spy):
    cache = pipeline.EstimateCache(preop_spy)
    booking = make_booking(case_id="c", scheduled_minutes=300)
    cache.get_estimates([booking])

    booking.attributes["age"] = 80.0
    cache.get_estimates([booking])

    assert get_predicted_case_ids(preop_spy) == [["c"], ["c"]]
