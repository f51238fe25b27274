import pytest

from orcast.evaluation.comparison import ModelComparison
from orcast.evaluation.report.verdicts import (
    Verdict,
    build_case_verdict,
    build_verdict_section,
    format_model_recommendation,
)
from orcast.evaluation.scores import ConfidenceInterval


def make_interval(value, margin):
    return ConfidenceInterval(value, value - margin, value + margin)


def make_comparison(ratio, coverage=0.8, cases=500):
    return ModelComparison(cases, make_interval(ratio, 0.03), make_interval(coverage, 0.02), make_interval(0.8, 0.02))


@pytest.mark.parametrize(
    ("gain", "coverage", "cases", "grade"),
    [
        (3, 0.8, 500, "good"),
        (0.5, 0.8, 500, "fair"),
        (3, 0.9, 500, "fair"),
        (-3, 0.8, 500, "poor"),
        (3, 0.7, 500, "poor"),
        (3, 0.8, 99, "unproven"),
    ],
)
def test_case_grade_follows_confidence_intervals(gain, coverage, cases, grade):
    tick_scores = {
        "cases": cases,
        "median_error": 30,
        "median_miss": make_interval(30, 2),
        "model_ratio": make_interval(0.9, 0.05),
    }
    tick_scores |= {"model_gain": make_interval(gain, 1), "coverage": make_interval(coverage, 0.02)}
    forecasters = {name: {"clock": tick_scores} for name in ("model", "booking", "bayesian")}
    assert build_case_verdict(forecasters, {"groups": {}}, is_in_sample=False, has_booked_durations=True).grade == grade


@pytest.mark.parametrize(
    ("rooms", "grade", "headline"),
    [
        ("good", "good", "You can rely on its forecasts for cases and rooms."),
        ("fair", "fair", "You can rely on its forecasts for cases. Use those for rooms with care."),
        ("poor", "poor", "You can rely on its forecasts for cases. Do not rely on those for rooms."),
        ("unproven", "fair", "You can rely on its forecasts for cases. There is no verdict on those for rooms."),
    ],
)
def test_overall_grade_is_good_only_if_room_grade_is_good(rooms, grade, headline):
    section = build_verdict_section(Verdict("good", "", []), Verdict(rooms, "", []), recommendation=None)
    assert (section["grade"], section["headline"]) == (grade, headline)


@pytest.mark.parametrize(
    ("challengers", "expected_text"),
    [
        ({"march": make_comparison(0.9), "april": make_comparison(0.8)}, "Keep “april”"),
        ({"march": make_comparison(0.9)}, "10% below that of “live” (7% to 13%)"),
        ({"march": make_comparison(1.1)}, "Keep “live”"),
        ({"march": make_comparison(0.99)}, "could be chance (from 4% below to 2% above)"),
        (
            {"march": make_comparison(0.9, coverage=0.6)},
            "Keep “live”: on 500 cases that neither has seen, the 80% range",
        ),
        ({"march": make_comparison(0.9), "april": make_comparison(0.8, coverage=0.6)}, "Keep “march”"),
        ({"march": make_comparison(0.5, cases=20)}, "too few"),
    ],
)
def test_recommendation_is_lowest_error_model_with_adequate_coverage(challengers, expected_text):
    assert expected_text in format_model_recommendation("live", challengers, is_in_sample=False)
