"""Predictions of a day-surgery model for bookings outside its training distribution."""

from dataclasses import replace

import numpy as np
import pytest

from orcast.api.prediction import predict
from orcast.models.forecaster import build_scoring_requests
from orcast.models.preop.pipeline import PreopModel
from orcast.models.training import train_model
from orcast.schemas.forecasts import MEDIAN_INDEX, P10_INDEX, P90_INDEX
from tests.builders import make_booking, make_event, to_timestamp
from tests.models.builders import build_history

MEDIAN_MINUTES = {"Carpal tunnel release": 30, "Knee arthroscopy": 50, "Inguinal hernia repair": 75}
HERNIA = {"procedure": "Inguinal hernia repair", "scheduled_minutes": 75, "service": "Day surgery", "surgeon": "A"}
WHIPPLE = HERNIA | {"procedure": "Whipple", "scheduled_minutes": 420}
LONG_HERNIA = HERNIA | {"scheduled_minutes": 100}
# A change to a booking, and whether it makes the booking out of distribution.
NOVEL_FIELDS = [
    ({"surgeon": "Z"}, False),
    ({"procedure": "Inguinal hernia repiar"}, False),
    ({"procedure": "Tonsillectomy"}, True),
    ({"service": "Urology"}, True),
]
LEVELS = np.array([0.1, 0.5, 0.9])


def generate_day_cases(count, seed):
    rng = np.random.default_rng(seed)
    for index in range(count):
        case = {"case_id": f"{seed}-{index}"}
        name = str(rng.choice(list(MEDIAN_MINUTES)))
        booked_minutes = round(MEDIAN_MINUTES[name] * rng.lognormal(0, 0.2))
        surgeon = str(rng.choice(list("ABC")))
        yield make_booking(
            **HERNIA | {"procedure": name, "scheduled_minutes": booked_minutes, "surgeon": surgeon}, **case
        )
        start = 200.0 * index
        minutes = MEDIAN_MINUTES[name] * rng.lognormal(0, 0.2)
        yield make_event("anaesthesia_start", start, **case)
        yield make_event("procedure_start", start + 0.2 * minutes, **case)
        yield make_event("procedure_finish", start + 0.9 * minutes, **case)
        yield make_event("anaesthesia_stop", start + minutes, **case)


@pytest.fixture(scope="module")
def day_surgery_model():
    return train_model(build_history(generate_day_cases(200, 1)), preset="quick")


@pytest.fixture(scope="module")
def held_out_cases():
    return build_history(generate_day_cases(400, 2)).cases


def predict_booking(model, **fields):
    return model.preop.predict([make_booking(**fields)])[0]


def forecast_case(model, fields, minute, *records):
    """Return the 10%, 50% and 90% quantiles of remaining minutes, and the out-of-distribution flag."""
    start, stop = make_event("anaesthesia_start", 0), make_event("anaesthesia_stop", 900)
    [case] = build_history([make_booking(**fields), start, *records, stop]).cases
    requests = build_scoring_requests(case, model.span, np.array([to_timestamp(minute)]))
    distribution, caches = model.forecast_incrementally(requests, [None])
    return distribution.quantiles(LEVELS)[0], model.detect_out_of_distribution([case.booking], caches).item()


@pytest.mark.parametrize("fields", [WHIPPLE, HERNIA | {"scheduled_minutes": 420}], ids=["new name", "known name"])
def test_booking_beyond_training_range_falls_back_to_booked_minutes(day_surgery_model, fields):
    [row] = predict([make_booking(**fields)], day_surgery_model).to_pylist()

    assert row["unfamiliar"]
    assert row["q50"] == pytest.approx(420, rel=0.12)
    assert row["q10"] < 300 < 580 < row["q90"]
    assert row["surgery_minutes"] > 300
    assert row["surgery_over_240"] > 0.6


def test_in_distribution_cases_are_rarely_flagged(day_surgery_model, held_out_cases):
    estimates = day_surgery_model.preop.predict([case.booking for case in held_out_cases])

    assert estimates.is_out_of_distribution.mean() < 0.02


def test_in_distribution_intervals_have_nominal_coverage(day_surgery_model, held_out_cases):
    minutes = np.array([case.minutes for case in held_out_cases])

    quantiles = day_surgery_model.preop.predict([case.booking for case in held_out_cases]).quantiles

    coverage = np.mean((quantiles[:, P10_INDEX] <= minutes) & (minutes <= quantiles[:, P90_INDEX]))
    assert 0.74 < coverage < 0.87


@pytest.mark.parametrize(("change", "is_flagged"), NOVEL_FIELDS)
def test_only_unseen_procedure_or_service_is_flagged(day_surgery_model, change, is_flagged):
    assert not predict_booking(day_surgery_model, **LONG_HERNIA).is_out_of_distribution
    assert predict_booking(day_surgery_model, **LONG_HERNIA | change).is_out_of_distribution == is_flagged


@pytest.mark.parametrize("change", [change for change, _ in NOVEL_FIELDS])
def test_novel_field_widens_estimate(day_surgery_model, change):
    baseline = predict_booking(day_surgery_model, **LONG_HERNIA)

    novel = predict_booking(day_surgery_model, **LONG_HERNIA | change)

    assert novel.log_sigma > 1.05 * baseline.log_sigma


@pytest.mark.parametrize("change", [change for change, _ in NOVEL_FIELDS])
def test_novel_field_shifts_median_towards_booked_minutes(day_surgery_model, change):
    baseline = predict_booking(day_surgery_model, **LONG_HERNIA)

    novel = predict_booking(day_surgery_model, **LONG_HERNIA | change)

    assert novel.quantiles[MEDIAN_INDEX] > baseline.quantiles[MEDIAN_INDEX]


def test_adjuster_leaves_width_of_blank_booking_unchanged(day_surgery_model):
    preop = day_surgery_model.preop
    unadjusted = replace(preop, pipeline=preop.pipeline.model_copy(update={"adjuster": None}))
    bookings = [make_booking()]

    assert preop.predict(bookings).log_sigma == pytest.approx(unadjusted.predict(bookings).log_sigma)


def test_median_is_monotonic_in_booked_minutes(day_surgery_model):
    bookings = [make_booking(**HERNIA | {"scheduled_minutes": minutes}) for minutes in range(75, 900, 5)]

    medians = day_surgery_model.predict_durations(bookings)[:, MEDIAN_INDEX]

    assert (np.diff(medians) > -0.5).all()


def test_unseen_procedure_without_booked_minutes_has_wide_interval(day_surgery_model):
    unbooked = predict_booking(day_surgery_model, **WHIPPLE | {"scheduled_minutes": None})

    assert unbooked.is_out_of_distribution
    assert unbooked.quantiles[P90_INDEX] > 4 * unbooked.quantiles[P10_INDEX]


@pytest.mark.parametrize("placeholder", [1, 1440])
def test_placeholder_booked_minutes_do_not_trigger_fallback(day_surgery_model, placeholder):
    quantiles = predict_booking(day_surgery_model, **HERNIA | {"scheduled_minutes": placeholder}).quantiles

    assert 35 < quantiles[MEDIAN_INDEX] < 130


@pytest.mark.parametrize("minute", [2, 70, 140])
def test_out_of_distribution_forecast_matches_preoperative_estimate(day_surgery_model, minute):
    expected = predict_booking(day_surgery_model, **WHIPPLE).quantiles[[P10_INDEX, MEDIAN_INDEX, P90_INDEX]]

    remaining_minutes, is_flagged = forecast_case(
        day_surgery_model, WHIPPLE, minute, make_event("procedure_start", min(minute, 30))
    )

    assert is_flagged
    np.testing.assert_allclose(remaining_minutes + minute, expected, rtol=0.08)


def test_out_of_distribution_forecast_is_short_after_procedure_finish(day_surgery_model):
    events = [make_event("procedure_start", 30), make_event("procedure_finish", 300)]

    (_, median_minutes, _), _ = forecast_case(day_surgery_model, WHIPPLE, 302, *events)

    assert median_minutes < 30


def test_running_in_distribution_case_is_not_flagged(day_surgery_model):
    _, is_flagged = forecast_case(day_surgery_model, HERNIA, 10)

    assert not is_flagged


def narrow_new_procedures(preop, narrowing):
    adjuster = preop.pipeline.adjuster.model_copy(update={"new_procedure_narrowing": narrowing})
    return replace(preop, pipeline=preop.pipeline.model_copy(update={"adjuster": adjuster}))


@pytest.mark.parametrize(
    ("fields", "expected_ratio"), [(HERNIA, 1), (HERNIA | {"procedure": "Tonsillectomy"}, np.exp(-0.2)), (WHIPPLE, 1)]
)
def test_narrowing_applies_only_to_new_procedure_in_training_range(day_surgery_model, fields, expected_ratio):
    original, narrowed = (
        narrow_new_procedures(day_surgery_model.preop, narrowing).predict([make_booking(**fields)]).log_sigma
        for narrowing in (0, 0.2)
    )

    assert narrowed / original == pytest.approx(expected_ratio)


def test_interval_of_new_procedures_has_nominal_coverage():
    def rename_procedures(records):
        return [
            record.model_copy(update={"procedure": f"{record.procedure} {record.case_id}"})
            if record.kind == "case" and record.case_id.endswith(("0", "1", "2"))
            else record
            for record in records
        ]

    training, test = (build_history(rename_procedures(generate_day_cases(600, seed))) for seed in (3, 4))
    preop, _ = PreopModel.fit(training.cases, training.span, seed=0, quick=True, base=None, on_progress=len)
    new_cases = [case for case in test.cases if case.booking.procedure not in MEDIAN_MINUTES]
    minutes = np.array([case.minutes for case in new_cases])

    quantiles = preop.predict([case.booking for case in new_cases]).quantiles

    assert 0.73 < np.mean((quantiles[:, P10_INDEX] <= minutes) & (minutes <= quantiles[:, P90_INDEX])) < 0.87
