import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesRegressor

from orcast.common.time import DAY
from orcast.models.preop.derived_features import MAX_EXPERIENCE_CASES, StaffExperienceFeatures
from orcast.models.preop.duration import TreeEnsemble
from orcast.models.preop.features import extract_features, parse_attribute, split_procedures
from tests.models.preop.synthetic_clinic import make_booking


@pytest.mark.parametrize(
    ("text", "years"),
    [
        ("3 years 4 months", 3 + 4 / 12),
        ("3y4m", 3 + 4 / 12),
        ("3岁4个月", 3 + 4 / 12),
        ("3 jaar en 4 maanden", 3 + 4 / 12),
        ("63-year-old", 63),
        ("18 Months", 1.5),
        ("10 days", 10 / 365.25),
        (">89", 89),
        ("2,5", 2.5),
        ("0,125", 0.125),
    ],
)
def test_parse_attribute_converts_age_text_to_years(text, years):
    assert parse_attribute(text) == pytest.approx(years)


@pytest.mark.parametrize(
    "text", ["3 vessel disease", "ii", "nan", "1e999", "2 days of pain at rest", "1,200", ">1,200", "1,200 days"]
)
def test_parse_attribute_keeps_non_numeric_text(text):
    assert parse_attribute(text) == text


@given(st.text(max_size=40) | st.text("0123456789 .,ym>", max_size=40))
def test_parse_attribute_returns_finite_number_or_text(text):
    assert isinstance(value := parse_attribute(text), str) or np.isfinite(value)


def test_split_procedures_ignores_separator_word_order_and_side():
    assert split_procedures("Left orchidopexy + circumcision") == split_procedures("orchidopexy (RIGHT); Circumcision")


def test_split_procedures_distinguishes_bilateral_from_unilateral():
    bilateral = split_procedures("Bilateral orchidopexy")

    assert split_procedures("bilat orchidopexy") == bilateral != split_procedures("left orchidopexy")


def test_features_are_independent_of_utc_offset():
    local_booking = make_booking(scheduled_start="2027-03-02T18:00:00-06:00")
    utc_booking = make_booking(scheduled_start="2027-03-03T00:00:00Z")

    assert extract_features(local_booking) == extract_features(utc_booking)


@pytest.fixture
def staff_fit_result():
    rows = [{"surgeon": "senior"}] * 10 + [{"surgeon": "junior"}] * 5
    return StaffExperienceFeatures.fit(rows, [DAY * day for day in (*range(10), *range(500, 505))])


def test_training_experience_counts_only_earlier_cases(staff_fit_result):
    _, statistics_by_case = staff_fit_result

    assert [statistics["surgeon"][0] for statistics in statistics_by_case[9:12]] == [MAX_EXPERIENCE_CASES, 0, 1]


@pytest.mark.parametrize(
    ("surgeon", "expected"), [("senior", (MAX_EXPERIENCE_CASES, 0)), ("junior", (5, 1)), ("unknown", (0, 0))]
)
def test_staff_features_reflect_end_of_training_data(staff_fit_result, surgeon, expected):
    staff_experience, _ = staff_fit_result

    assert tuple(staff_experience.build_features({"surgeon": surgeon}).values()) == expected


def test_tree_ensemble_matches_scikit_learn_predictions():
    features = np.random.default_rng(0).normal(size=(300, 4))
    forest = ExtraTreesRegressor(5, min_samples_leaf=3, random_state=0).fit(features[:200], features[:200].prod(axis=1))

    predictions = TreeEnsemble.from_estimators(forest.estimators_).predict(features).mean(axis=1)

    assert predictions == pytest.approx(forest.predict(features), abs=1e-6)
