"""Classification of running cases as overruns of a shift end, with the live-duration paper's overtime estimate."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import HOUR, MINUTE
from orcast.config.sites import Site
from orcast.evaluation import scores
from orcast.evaluation.backtest import HORIZON_HOURS, BacktestDataset, Predictions, list_decision_shift_ends
from orcast.evaluation.settings import EvaluationSettings

# A case is flagged when its overrun probability exceeds this.
_FLAG_PROBABILITY = 0.5


class _Shift(NamedTuple):
    site: str
    local_end_time: str  # HH:MM


def build_overrun_section(
    dataset: BacktestDataset,
    predictions_by_name: Mapping[str, Predictions],
    sites: Mapping[str, Site],
    settings: EvaluationSettings,
) -> list[dict[str, Any]]:
    """Return the classification metrics for each site and local shift end time."""
    sections = []
    for shift, rows_by_hours in sorted(_find_decision_rows(dataset, sites).items()):
        decisions = [
            _score_decision(dataset, predictions_by_name, np.array(rows), hours)
            for hours, rows in sorted(rows_by_hours.items())
        ]
        overtime = None
        if rows := rows_by_hours.get(settings.decision_hours):
            overtime = _estimate_avoided_overtime(dataset, predictions_by_name, np.array(rows), settings)
        sections.append(
            {"site": shift.site, "shift_end": shift.local_end_time, "decisions": decisions, "overtime": overtime}
        )
    return sections


def _find_decision_rows(dataset: BacktestDataset, sites: Mapping[str, Site]) -> dict[_Shift, dict[int, list[int]]]:
    """Return the rows of `dataset` at each of `HORIZON_HOURS` before each shift end."""
    rows_by_shift: dict[_Shift, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, case in enumerate(dataset.cases):
        case_rows = range(*dataset.case_indices.searchsorted([index, index + 1]))
        row_by_timestamp = {dataset.timestamps[row]: row for row in case_rows}
        for end in list_decision_shift_ends(case, sites):
            local_end = sites[case.booking.site].to_local_datetime(end)
            shift = _Shift(case.booking.site, f"{local_end:%H:%M}")
            for hours in HORIZON_HOURS:
                timestamp = end - hours * HOUR
                if timestamp in row_by_timestamp:
                    rows_by_shift[shift][hours].append(row_by_timestamp[timestamp])
    return rows_by_shift


def _score_decision(
    dataset: BacktestDataset, predictions_by_name: Mapping[str, Predictions], rows: IndexArray, hours: int
) -> dict[str, Any]:
    has_overrun = dataset.is_running_after(hours)[rows]
    return {
        "hours_before": hours,
        "running": len(rows),
        "ran_past": int(has_overrun.sum()),
        "forecasters": {
            name: _compute_classification_metrics(predictions.get_survival_probability(hours)[rows], has_overrun)
            for name, predictions in predictions_by_name.items()
        },
    }


def _compute_classification_metrics(probability: FloatArray, has_overrun: NDArray[np.bool_]) -> dict[str, Any]:
    is_flagged = probability > _FLAG_PROBABILITY
    true_positives = int(np.sum(is_flagged & has_overrun))
    false_negatives = int(np.sum(~is_flagged & has_overrun))
    false_positives = int(np.sum(is_flagged & ~has_overrun))
    true_negatives = int(np.sum(~is_flagged & ~has_overrun))
    return {
        "true_positive": true_positives,
        "true_negative": true_negatives,
        "false_positive": false_positives,
        "false_negative": false_negatives,
        "sensitivity": scores.estimate_proportion(true_positives, true_positives + false_negatives),
        "specificity": scores.estimate_proportion(true_negatives, true_negatives + false_positives),
        "precision": scores.estimate_proportion(true_positives, true_positives + false_positives),
        "accuracy": scores.estimate_proportion(true_positives + true_negatives, len(probability)),
        "brier": scores.compute_brier_score(probability, has_overrun),
    }


def _estimate_avoided_overtime(
    dataset: BacktestDataset,
    predictions_by_name: Mapping[str, Predictions],
    rows: IndexArray,
    settings: EvaluationSettings,
) -> dict[str, Any]:
    """Estimate the overtime that each forecaster avoids relative to the naive rule.

    The paper credits each additional true positive with the mean overtime of all overruns. The overruns that the naive
    rule misses tend to be short, so the hours are also summed case by case.
    """
    hours = settings.decision_hours
    overtime = np.maximum(dataset.remaining_minutes[rows] * MINUTE / HOUR - hours, 0)
    has_overrun = overtime > 0
    mean_overtime = overtime.sum() / max(has_overrun.sum(), 1)
    flags = {
        name: predictions.get_survival_probability(hours)[rows] > _FLAG_PROBABILITY
        for name, predictions in predictions_by_name.items()
    }
    # 1 where only this forecaster flags a case, and -1 where only the naive rule does.
    flag_differences = {name: is_flagged.astype(int) - flags["naive"] for name, is_flagged in flags.items()}
    return {
        "mean_overtime_minutes": 60 * mean_overtime,
        "forecasters": {
            name: {
                "extra_caught": difference[has_overrun].sum(),
                "hours_avoided": settings.relief_share * difference[has_overrun].sum() * mean_overtime,
                "hours_avoided_case_by_case": settings.relief_share * (difference @ overtime),
                "extra_false_alarms": difference[~has_overrun].sum(),
                "needless_handovers": settings.needless_share * flags[name][~has_overrun].sum(),
            }
            for name, difference in flag_differences.items()
        },
    }
