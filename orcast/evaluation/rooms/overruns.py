"""Scores the detection of rooms that run past a shift end, and estimates the overtime avoided."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import time
from typing import Annotated, NamedTuple

from pydantic import Field

from orcast.evaluation.scores import ReportModel
from orcast.evaluation.settings import EvaluationSettings

_MIN_OVERRUN_COUNT = 20


class ShiftEndOutcome(NamedTuple):
    """One room at one shift end. `is_flagged_by_schedule` is None if the room had an unscheduled case."""

    site: str
    shift_end: time
    overtime_minutes: float
    is_flagged_by_model: bool
    is_flagged_by_schedule: bool | None


class OverrunDetectionScores(ReportModel):
    """One forecaster's confusion counts, and their value.

    Attributes:
        detected_overtime_hours: The total overtime of the true positives.
        hours_avoided: `detected_overtime_hours` times the setting `relief_share`.
        needless_handovers: `false_positives` times the setting `needless_share`.
    """

    true_positives: Annotated[int, Field(alias="caught")]
    false_negatives: Annotated[int, Field(alias="missed")]
    false_positives: Annotated[int, Field(alias="false_alarms")]
    detected_overtime_hours: Annotated[float, Field(alias="hours_foreseen")]
    hours_avoided: float
    needless_handovers: float


class ShiftOverrunScores(ReportModel):
    """One site's shift end, over all days. `room_day_count` counts the rooms with work at the decision time."""

    site: str
    shift_end: time
    room_day_count: Annotated[int, Field(alias="rooms")]
    overrun_count: Annotated[int, Field(alias="ran_past")]
    overtime_hours: float
    has_too_few_overruns: Annotated[bool, Field(alias="too_few")]
    model: OverrunDetectionScores
    shifted_schedule: OverrunDetectionScores | None


def score_shift_overruns(
    outcomes: Iterable[ShiftEndOutcome], settings: EvaluationSettings
) -> Iterator[ShiftOverrunScores]:
    """Yield the scores of `outcomes` for each site and shift end, in sorted order."""
    outcomes_by_shift = defaultdict(list)
    for outcome in outcomes:
        outcomes_by_shift[outcome.site, outcome.shift_end].append(outcome)
    for (site, shift_end), shift_outcomes in sorted(outcomes_by_shift.items()):
        overtime_hours = [shift_outcome.overtime_minutes / 60 for shift_outcome in shift_outcomes]
        overrun_count = sum(hours > 0 for hours in overtime_hours)
        schedule_scores = None
        if any(shift_outcome.is_flagged_by_schedule is not None for shift_outcome in shift_outcomes):
            schedule_scores = _score_detections(
                [bool(shift_outcome.is_flagged_by_schedule) for shift_outcome in shift_outcomes],
                overtime_hours,
                settings,
            )
        yield ShiftOverrunScores(
            site=site,
            shift_end=shift_end,
            room_day_count=len(shift_outcomes),
            overrun_count=overrun_count,
            overtime_hours=round(sum(overtime_hours), 1),
            has_too_few_overruns=overrun_count < _MIN_OVERRUN_COUNT,
            model=_score_detections(
                [shift_outcome.is_flagged_by_model for shift_outcome in shift_outcomes], overtime_hours, settings
            ),
            shifted_schedule=schedule_scores,
        )


def _score_detections(
    flags: Sequence[bool], overtime_hours: Sequence[float], settings: EvaluationSettings
) -> OverrunDetectionScores:
    flagged_hours = [hours for flag, hours in zip(flags, overtime_hours, strict=True) if flag]
    true_positives = sum(hours > 0 for hours in flagged_hours)
    false_positives = len(flagged_hours) - true_positives
    return OverrunDetectionScores(
        true_positives=true_positives,
        false_negatives=sum(hours > 0 for hours in overtime_hours) - true_positives,
        false_positives=false_positives,
        detected_overtime_hours=round(sum(flagged_hours), 1),
        hours_avoided=round(sum(flagged_hours) * settings.relief_share, 1),
        needless_handovers=round(false_positives * settings.needless_share, 1),
    )
