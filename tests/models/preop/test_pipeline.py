import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcast.common.errors import OrcastError
from orcast.models.preop.cross_fitting import drop_fields
from orcast.models.preop.features import BOOKED_FEATURE
from orcast.models.preop.phases import EMERGENCE_CLASS_EDGES, compute_phase_minutes
from orcast.models.preop.pipeline import PreopModel
from orcast.models.preop.predictions import build_predictions
from orcast.schemas.forecasts import MEDIAN_INDEX
from orcast.schemas.records import SPANS
from tests.models.preop.synthetic_clinic import (
    CODES,
    compute_coverage,
    compute_mean_error,
    fit_preop,
    generate_cases,
    make_booking,
)

TRAINING_CASES = generate_cases(600, 1, with_codes=True)
TEST_CASES = generate_cases(500, 2)
BOOKINGS = [case.booking for case in TEST_CASES]
EMERGENCE_MINUTES = compute_phase_minutes(TEST_CASES, SPANS["anaesthesia"])[:, 2]
EMERGENCE_CLASSES = np.searchsorted(EMERGENCE_CLASS_EDGES, EMERGENCE_MINUTES)
EMERGENCE_CLASS_FREQUENCIES = np.bincount(EMERGENCE_CLASSES, minlength=5) / len(TEST_CASES)


@pytest.fixture(scope="module")
def fit_result():
    return fit_preop(TRAINING_CASES, quick=False, relative_values=dict.fromkeys(CODES.values(), 9) | {"M1": 2})


@pytest.fixture(scope="module")
def preop(fit_result):
    return fit_result[0]


@pytest.fixture(scope="module")
def estimates(preop):
    return preop.predict(BOOKINGS)


@pytest.fixture(scope="module")
def outputs(preop):
    [outputs] = preop.iter_outputs(BOOKINGS)
    return outputs


@pytest.fixture(scope="module")
def estimates_by_missing_fields(preop):
    """Estimates of `BOOKINGS` with successively more fields dropped."""
    fields = [BOOKED_FEATURE, "surgeon", "procedure", "note", "attributes.BMI"]
    return [preop.predict([drop_fields(booking, fields[:count]) for booking in BOOKINGS]) for count in (0, 1, 2, 5)]


@pytest.fixture
def model_directory(preop, tmp_path):
    preop.save(tmp_path)
    return tmp_path


def predict_bypass_median(preop, **changes):
    fields = TEST_CASES[0].booking.model_dump() | {"procedure": "Coronaire bypass", "scheduled_minutes": None}
    return preop.predict([make_booking(**fields | changes)]).quantiles[0, MEDIAN_INDEX]


def test_error_is_lower_than_that_of_booked_minutes(estimates):
    booking_error = np.mean([abs(case.minutes - case.booking.scheduled_minutes) for case in TEST_CASES])

    assert compute_mean_error(estimates, TEST_CASES) < 0.55 * booking_error


def test_out_of_fold_error_matches_test_error(fit_result, estimates):
    _, out_of_fold = fit_result

    assert compute_mean_error(out_of_fold, TRAINING_CASES) == pytest.approx(
        compute_mean_error(estimates, TEST_CASES), rel=0.15
    )


def test_intervals_have_nominal_coverage(estimates):
    assert 0.74 < compute_coverage(estimates, TEST_CASES) < 0.87


def test_out_of_fold_estimates_do_not_leak_between_cases_of_one_patient():
    rng = np.random.default_rng(0)
    # Each patient has two cases with the same random duration and a unique procedure name.
    durations = rng.lognormal(9, 0.5, 150)
    procedures = ["".join(rng.choice(list("abcdefghijk"), 9)) for _ in range(150)]
    cases = [
        replace(
            case,
            booking=make_booking(procedure=procedures[index // 2]),
            stop=case.start + durations[index // 2],
            patient=str(index // 2),
        )
        for index, case in enumerate(generate_cases(300, 3, with_phases=False))
    ]

    model, out_of_fold = fit_preop(cases)

    log_minutes = np.log([case.minutes for case in cases])
    assert model.pipeline.feature_encoder.fields == ["procedure", "site"]
    assert np.corrcoef(out_of_fold.log_minutes[:, 0], log_minutes)[0, 1] < 0.3
    assert out_of_fold.log_sigma.mean() > 0.4


def test_missing_fields_widen_distribution(estimates_by_missing_fields):
    sigmas = [estimates.log_sigma.mean() for estimates in estimates_by_missing_fields]

    assert sigmas == sorted(sigmas)


def test_missing_fields_preserve_coverage(estimates_by_missing_fields):
    for estimates in estimates_by_missing_fields:
        assert 0.7 < compute_coverage(estimates, TEST_CASES) < 0.92


def test_blank_booking_preserves_coverage(preop):
    estimates = preop.predict([make_booking()] * len(TEST_CASES))

    assert 0.7 < compute_coverage(estimates, TEST_CASES) < 0.92


def test_zero_booked_minutes_is_treated_as_missing(preop):
    bookings = [make_booking(procedure="Lobectomie", scheduled_minutes=minutes) for minutes in (None, 0)]

    missing_quantiles, zero_quantiles = preop.predict(bookings).quantiles

    assert missing_quantiles == pytest.approx(zero_quantiles)


def test_unknown_surgeon_is_estimated_between_fastest_and_slowest(preop):
    fastest, unknown, slowest = (predict_bypass_median(preop, surgeon=name) for name in ("de Vries", "Nieuw", "Smit"))

    assert fastest < unknown < slowest


def test_misspelt_procedures_retain_duration_order(preop):
    bypass_minutes = predict_bypass_median(preop, procedure="CORONAIRE BYPAS")
    lobectomy_minutes = predict_bypass_median(preop, procedure="lobektomie")

    assert bypass_minutes > 1.4 * lobectomy_minutes


@settings(max_examples=60)
@given(
    procedure=st.none() | st.text(max_size=30),
    note=st.none() | st.text(max_size=30),
    scheduled_minutes=st.none() | st.floats(0, 2880),
    procedure_codes=st.lists(st.text(max_size=4), max_size=2),
    attributes=st.dictionaries(
        st.sampled_from(["BMI", "Leeftijd", "x"]), st.floats(-1e12, 1e12) | st.text(max_size=9) | st.booleans()
    ),
)
def test_arbitrary_booking_has_valid_batch_independent_distribution(preop, **fields):
    single = preop.predict([make_booking(**fields)])
    batched = preop.predict([make_booking(**fields), *BOOKINGS[:3]])

    assert np.all(np.diff(single.quantiles) > 0)
    assert 5 < single.quantiles[0, MEDIAN_INDEX] < 1600
    for name in ("quantiles", "log_minutes", "log_sigma"):
        actual, expected = getattr(single, name)[0], getattr(batched, name)[0]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9, equal_nan=False)


def test_emergence_accuracy_exceeds_majority_class(outputs):
    predicted_classes = outputs.class_probabilities["emergence"].argmax(axis=1)

    assert np.mean(predicted_classes == EMERGENCE_CLASSES) > EMERGENCE_CLASS_FREQUENCIES.max() + 0.15


def test_emergence_probabilities_match_class_frequencies(outputs):
    mean_probabilities = outputs.class_probabilities["emergence"].mean(axis=0)

    assert mean_probabilities == pytest.approx(EMERGENCE_CLASS_FREQUENCIES, abs=0.05)


def test_emergence_error_is_lower_than_that_of_constant_median(outputs):
    errors = np.abs(np.exp(outputs.estimates.log_minutes[:, 3]) - EMERGENCE_MINUTES)

    assert errors.mean() < 0.7 * np.abs(np.median(EMERGENCE_MINUTES) - EMERGENCE_MINUTES).mean()


def test_code_with_highest_relative_value_is_predicted_as_primary(preop):
    [prediction] = build_predictions(preop, [make_booking(procedure="Lobectomie + Maze")], 0.5)

    assert prediction["codes"][0]["code"] == CODES["Lobectomie"]
    assert prediction["secondary_codes"][0]["code"] == "M1"


def test_predicted_codes_are_duration_features(preop):
    assert "predicted_codes" in preop.pipeline.feature_encoder.fields


def test_influences_report_signed_surgeon_effect(preop):
    bookings = [
        make_booking(procedure="Lobectomie", scheduled_minutes=130, surgeon=name) for name in ("de Vries", "Smit")
    ]

    fast_effects, slow_effects = (
        {influence["field"]: influence["minutes"] for influence in prediction["influences"]}
        for prediction in build_predictions(preop, bookings, 0.5)
    )

    assert fast_effects["surgeon"] < -15
    assert slow_effects["surgeon"] > 15


def test_loaded_model_gives_identical_estimates(model_directory, estimates):
    loaded = PreopModel.load(model_directory)

    assert np.array_equal(loaded.predict(BOOKINGS).quantiles, estimates.quantiles)


def test_saved_model_contains_no_identifying_text(model_directory):
    content = b"".join(path.read_bytes() for path in model_directory.iterdir()).lower()

    assert not [word for word in (b"geheim", b"controle", b"sleutel", b"x12y", b"bakker") if word in content]


def test_load_does_not_import_scikit_learn(model_directory):
    script = (
        "import sys, pathlib; from orcast.models.preop.pipeline import PreopModel; "
        "PreopModel.load(pathlib.Path(sys.argv[1])); assert 'sklearn' not in sys.modules"
    )

    subprocess.run([sys.executable, "-c", script, model_directory], check=True)


def test_load_rejects_truncated_weights(model_directory):
    (model_directory / "preop.safetensors").write_bytes(b"truncated")

    with pytest.raises(OrcastError, match=r"preop\.safetensors is missing or corrupt"):
        PreopModel.load(model_directory)


def test_same_seed_produces_identical_files(tmp_path):
    for name in ("first", "second"):
        fit_preop(TRAINING_CASES[:60])[0].save(tmp_path / name)

    for path in (tmp_path / "first").iterdir():
        assert path.read_bytes() == (tmp_path / "second" / path.name).read_bytes()


@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize(
    "transform_case",
    [
        lambda case: case,
        lambda case: replace(case, booking=make_booking()),
        lambda case: replace(case, booking=make_booking(site=" ")),
        lambda case: replace(case, stop=case.start + 3600, patient="unknown"),
    ],
    ids=["unchanged", "blank bookings", "blank site", "identical cases"],
)
def test_fit_succeeds_on_twenty_cases_without_phases(transform_case, quick):
    cases = [transform_case(case) for case in generate_cases(20, 4, with_phases=False)]

    model, out_of_fold = fit_preop(cases, quick=quick)

    assert np.isfinite(out_of_fold.log_minutes).all()
    assert compute_coverage(model.predict([case.booking for case in cases]), cases) >= 0.7
    assert not {"surgery", "emergence", "codes"} & set(next(build_predictions(model, BOOKINGS[:1], 0.5)))
    assert model.predict([]).quantiles.shape == (0, 19)


def test_reloaded_adapted_model_outperforms_base_and_local_models(preop, tmp_path):
    training_cases = generate_cases(25, 5, duration_factor=1.4)
    test_cases = generate_cases(400, 6, duration_factor=1.4)
    local_model, _ = fit_preop(training_cases)
    fit_preop(training_cases, base=preop)[0].save(tmp_path)

    adapted_error, base_error, local_error = (
        compute_mean_error(model.predict([case.booking for case in test_cases]), test_cases)
        for model in (PreopModel.load(tmp_path), preop, local_model)
    )

    assert adapted_error < min(base_error, local_error)
