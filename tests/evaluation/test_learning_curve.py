from pathlib import Path

import pytest

from orcast.evaluation.report.learning_curve import (
    REFERENCE_CRPS_BY_CASE_COUNT,
    build_learning_curve_section,
    format_learning_curve_summary,
)


def test_reference_curve_equals_published_table():
    page = (Path(__file__).parents[2] / "docs" / "benchmarks" / "accuracy.md").read_text(encoding="utf-8")

    assert all(f"| {count:,} | {crps} |" in page for count, crps in REFERENCE_CRPS_BY_CASE_COUNT.items())


def test_ratio_is_interpolated_between_measured_sizes():
    ratios = [build_learning_curve_section(count)["reference_ratio"] for count in (300, 450, 600)]

    assert ratios[0] > ratios[1] > ratios[2] > 1


@pytest.mark.parametrize(
    ("case_count", "expected_text"), [(40, "starts at 100"), (450, "% above"), (9_000, "past the end")]
)
def test_summary_does_not_extrapolate(case_count, expected_text):
    assert expected_text in format_learning_curve_summary(build_learning_curve_section(case_count))
