"""The report's first section: the error of the estimate before surgery and of the booking, counting each case once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray
from orcast.evaluation import scores

TOLERANCE_MINUTES = 15
MISSING_GROUP_LABEL = "Not given"


def build_before_surgery_section(
    test_cases: Sequence[PastCase],
    model_minutes: FloatArray,
    baseline_minutes: FloatArray,
    all_cases: Sequence[PastCase],
    surgeon_names: Mapping[str, str],
) -> dict[str, Any]:
    """Score both estimates on the test cases that have a booked duration, or on all of them if none has.

    Args:
        test_cases: The scored cases.
        model_minutes: The model's median duration for each of `test_cases`.
        baseline_minutes: The booked duration of each, or else the procedure's median.
        all_cases: Every finished case, including training cases. Only their bookings are scored.
        surgeon_names: Display names by case id, which replace `booking.surgeon`.
    """
    booked_rows = [row for row, case in enumerate(test_cases) if case.booking.scheduled_minutes]
    rows = booked_rows or list(range(len(test_cases)))
    actual_minutes = np.array([case.minutes for case in test_cases])
    # The rounding is that of `median_minutes` from `predict`.
    model_errors = np.abs(model_minutes.round(2) - actual_minutes)
    baseline_errors = np.abs(baseline_minutes - actual_minutes)

    def score_rows(group_rows: list[int]) -> dict[str, Any]:
        return {
            "cases": len(group_rows),
            "model": _summarize_errors(model_errors[group_rows]),
            "booking": _summarize_errors(baseline_errors[group_rows]),
        }

    def score_groups(labels: Iterable[str | None]) -> list[dict[str, Any]]:
        rows_by_label = defaultdict(list)
        for row, label in zip(rows, labels, strict=True):
            rows_by_label[label or MISSING_GROUP_LABEL].append(row)
        if rows_by_label.keys() == {MISSING_GROUP_LABEL}:
            return []
        labels_by_size = sorted(rows_by_label, key=lambda label: (-len(rows_by_label[label]), label))
        return [{"group": label, **score_rows(rows_by_label[label])} for label in labels_by_size]

    cases = [test_cases[row] for row in rows]
    all_errors = np.array(
        [abs(case.minutes - booked) for case in all_cases if (booked := case.booking.scheduled_minutes)]
    )
    return {
        "has_bookings": bool(booked_rows),
        **score_rows(rows),
        "model_gain": scores.bootstrap_mean((baseline_errors - model_errors)[rows], np.array(rows)),
        "by_service": score_groups(case.booking.service for case in cases),
        "by_surgeon": score_groups(surgeon_names.get(case.chart.case_id, case.booking.surgeon) for case in cases),
        "all_estimates": {"cases": len(test_cases), **_summarize_errors(model_errors)},
        "all_bookings": {"cases": len(all_errors), **_summarize_errors(all_errors)} if len(all_errors) else None,
    }


def _summarize_errors(absolute_errors: FloatArray) -> dict[str, float]:
    return {
        "mean_absolute_error": float(absolute_errors.mean()),
        "within_15_minutes": float((absolute_errors.round(6) <= TOLERANCE_MINUTES).mean()),
    }


def format_before_surgery_summary(section: Mapping[str, Any]) -> str:
    """Return the report's opening sentences from `section`, the result of `build_before_surgery_section`."""
    model = section["model"]
    booking = section["booking"]
    baseline_label = "the booking" if section["has_bookings"] else "the procedure's usual length"
    return (
        f"Before surgery, orcast was off by {model['mean_absolute_error']:.0f} minutes a case,"
        f" and {baseline_label} by {booking['mean_absolute_error']:.0f}."
        f" orcast was within {TOLERANCE_MINUTES} minutes for {model['within_15_minutes']:.0%} of cases,"
        f" and {baseline_label} for {booking['within_15_minutes']:.0%}."
    )
