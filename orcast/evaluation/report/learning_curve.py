"""Locates a model's training set size on the learning curve measured on VitalDB."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# The output of `benchmarks.learning_curve`, as published in docs/benchmarks/accuracy.md.
REFERENCE_CRPS_BY_CASE_COUNT = {100: 49.3, 300: 40.0, 600: 38.1, 1_200: 35.2, 3_573: 32.9}
_MIN_CASE_COUNT = min(REFERENCE_CRPS_BY_CASE_COUNT)
_MAX_CASE_COUNT = max(REFERENCE_CRPS_BY_CASE_COUNT)


def build_learning_curve_section(training_case_count: int) -> dict[str, Any]:
    """Return the reference CRPS at `training_case_count`, relative to the largest size. It is never extrapolated."""
    reference_ratio = None
    if _MIN_CASE_COUNT <= training_case_count <= _MAX_CASE_COUNT:
        case_counts, crps = zip(*REFERENCE_CRPS_BY_CASE_COUNT.items(), strict=True)
        reference_ratio = float(np.interp(np.log(training_case_count), np.log(case_counts), crps)) / crps[-1]
    return {"training_cases": training_case_count, "reference_ratio": reference_ratio}


def format_learning_curve_summary(section: Mapping[str, Any]) -> str:
    """Return the verdict's sentences on `section`, the result of `build_learning_curve_section`."""
    case_count = section["training_cases"]
    opening = f"It was trained on {case_count:,} cases."
    if section["reference_ratio"] is not None:
        return (
            f"{opening} On one hospital's learning curve, the error during a case at that size was about"
            f" {section['reference_ratio'] - 1:.0%} above the error with {_MAX_CASE_COUNT:,} cases."
        )
    if case_count < _MIN_CASE_COUNT:
        return f"{opening} The learning curve starts at {_MIN_CASE_COUNT} and falls steeply, so retrain often."
    return f"{opening} That is past the end of the learning curve, which was measured up to {_MAX_CASE_COUNT:,} cases."
