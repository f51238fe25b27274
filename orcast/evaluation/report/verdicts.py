"""The report's grades and their plain-language summaries. A claim is made only if its interval supports it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from orcast.evaluation.comparison import ModelComparison, format_error_ratio, is_overconfident, is_underconfident
from orcast.evaluation.report.accuracy import MODEL_KEY
from orcast.evaluation.scores import ConfidenceInterval
from orcast.presentation.text import format_count

Metrics = Mapping[str, Any]
Grade = Literal["good", "fair", "poor", "unproven"]

MIN_CASES = 100
# The plain-language names of the baselines, for the report's summary.
_LIGHTGBM_LABEL = "standard machine learning"
_BAYESIAN_LABEL = "going by similar past cases"
_GRADE_PHRASES: dict[Grade, str] = {
    "good": "you can rely on",
    "fair": "use",
    "poor": "do not rely on",
    "unproven": "there is no verdict on",
}
_GRADE_QUALIFIERS: dict[Grade, str] = {"good": "", "fair": " with care", "poor": "", "unproven": ""}

MIN_ROOM_DAYS = 30
_SCHEDULE_LABEL = "the schedule, shifted by the current delay"


class NotScoredError(Exception):
    """A section of the report cannot be computed. The message completes "Not scored, because ..."."""


class Verdict(NamedTuple):
    """A grade, its one-sentence summary, and the sentences that support it."""

    grade: Grade
    headline: str
    points: list[str]

    @classmethod
    def from_skip_reason(cls, reason: object) -> "Verdict":
        return cls("unproven", f"Not scored, because {reason}.", [])


def build_verdict_section(case_verdict: Verdict, room_verdict: Verdict, recommendation: str | None) -> dict[str, Any]:
    """Combine the two verdicts. The overall grade is good only if both are, and poor if either is."""
    grade, headline = _combine_grades(case_verdict.grade, room_verdict.grade)
    points = [
        f"Cases: {case_verdict.headline}",
        *case_verdict.points,
        f"Rooms: {room_verdict.headline}",
        *room_verdict.points,
    ]
    return {
        "grade": grade,
        "headline": headline,
        "points": [recommendation, *points] if recommendation else points,
        "cases": case_verdict._asdict(),
        "rooms": room_verdict._asdict(),
        "keep": recommendation,
    }


def _combine_grades(case_grade: Grade, room_grade: Grade) -> tuple[Grade, str]:
    case_phrase = _GRADE_PHRASES[case_grade].capitalize()
    if case_grade == room_grade:
        return case_grade, f"{case_phrase} its forecasts for cases and rooms{_GRADE_QUALIFIERS[case_grade]}."
    worse_grade: Grade = "poor" if "poor" in (case_grade, room_grade) else "fair"
    case_sentence = f"{case_phrase} its forecasts for cases{_GRADE_QUALIFIERS[case_grade]}."
    room_sentence = f"{_GRADE_PHRASES[room_grade].capitalize()} those for rooms{_GRADE_QUALIFIERS[room_grade]}."
    return worse_grade, f"{case_sentence} {room_sentence}"


def _format_coverage(coverage: ConfidenceInterval) -> str:
    sentence = (
        "Its range should hold the true end 80% of the time."
        f" It did {coverage.value:.0%} of the time ({coverage.low:.0%} to {coverage.high:.0%})"
    )
    if is_overconfident(coverage):
        return f"{sentence}, which is too seldom."
    if is_underconfident(coverage):
        return f"{sentence}, so the ranges are wider than they need be."
    return f"{sentence}."


def format_model_recommendation(
    champion_name: str, challengers: Mapping[str, ModelComparison], *, is_in_sample: bool
) -> str | None:
    """Recommend the champion or one of `challengers`, or return None if there are no challengers."""
    if not challengers:
        return None
    if is_in_sample:
        return "No verdict on which model to keep, because there are no cases that none of them was trained on."
    eligible = {
        challenger_name: candidate
        for challenger_name, candidate in challengers.items()
        if not candidate.has_worse_coverage
    } or challengers
    best_name = min(eligible, key=lambda challenger_name: eligible[challenger_name].error_ratio.value)
    comparison = eligible[best_name]
    if comparison.case_count < MIN_CASES:
        return f"No verdict on which model to keep, because {comparison.case_count} cases are too few to judge by."
    recommended_name = best_name if comparison.is_non_inferior and comparison.error_ratio.value < 1 else champion_name
    return f"Keep “{recommended_name}”: {comparison.format_evidence(f'“{best_name}”', f'“{champion_name}”')}."


def build_case_verdict(
    forecasters: Metrics,
    calibration: Metrics,
    *,
    is_in_sample: bool,
    has_booked_durations: bool,
    external_names: Iterable[str] = (),
) -> Verdict:
    """Grade the forecasts of running cases.

    Args:
        forecasters: The result of `build_accuracy_section`.
        calibration: The result of `build_calibration_section`.
        is_in_sample: Whether the model was trained on the scored cases.
        has_booked_durations: Whether any scored case has a booked duration.
        external_names: The keys in `forecasters` of the caller's tables and objects.
    """
    if is_in_sample:
        return Verdict.from_skip_reason("the model was trained on these cases")
    model_scores = forecasters[MODEL_KEY]["clock"]
    booking_label = "the booking" if has_booked_durations else "the procedure's usual length"
    baseline_labels = {"bayesian": _BAYESIAN_LABEL, "lightgbm": _LIGHTGBM_LABEL}
    gains = {name: scores["clock"]["model_gain"] for name, scores in forecasters.items()}
    overconfident_groups = [
        row["group"] for rows in calibration["groups"].values() for row in rows if row["overconfident"]
    ]

    points = [
        "Asked every five minutes during a case, so that long cases count for more,"
        f" it was off by {model_scores['median_error']:.0f} minutes,"
        f" and {booking_label} by {forecasters['booking']['clock']['median_error']:.0f}."
    ]
    compared_labels = {name: f"“{name}”" for name in external_names}
    for name, label in (baseline_labels | compared_labels).items():
        if name in forecasters:
            points.append(f"Its error was {format_error_ratio(forecasters[name]['clock']['model_ratio'], label)}.")
    points.append(_format_coverage(model_scores["coverage"]))
    if overconfident_groups:
        points.append(f"Its ranges are too narrow for: {'; '.join(overconfident_groups)}.")

    if model_scores["cases"] < MIN_CASES:
        headline = (
            f"No verdict yet: it takes {MIN_CASES} cases to judge by, and these records have {model_scores['cases']}."
        )
        return Verdict("unproven", headline, points)
    grade, headline = _grade_case_forecasts(
        gains, model_scores["coverage"], booking_label, has_narrow_group=bool(overconfident_groups)
    )
    return Verdict(grade, headline, points)


def _grade_case_forecasts(
    gains: Mapping[str, ConfidenceInterval], coverage: ConfidenceInterval, booking_label: str, *, has_narrow_group: bool
) -> tuple[Grade, str]:
    simple_baseline_gains = (gains["booking"], gains["bayesian"])
    if any(gain.high < 0 for gain in simple_baseline_gains):
        return "poor", "A simpler method does better."
    if is_overconfident(coverage):
        return "poor", "It is surer of itself than it should be."
    if any(gain.low <= 0 for gain in simple_baseline_gains):
        return "fair", "It is not clearly better than a simpler method."
    opening = f"It beats {booking_label} and {_BAYESIAN_LABEL}"
    if "lightgbm" in gains and gains["lightgbm"].high < 0:
        return "fair", f"{opening}, but {_LIGHTGBM_LABEL} does better."
    if is_underconfident(coverage) or has_narrow_group:
        return "fair", f"{opening}, but read its ranges with care."
    return "good", f"{opening}, and its ranges hold."


def build_room_verdict(room_metrics: Metrics, decision_hours: int = 1) -> Verdict:
    """Grade the room end-time forecasts from `room_metrics`, the result of `submit_rooms_section`."""
    hourly = room_metrics["hourly"]
    if hourly is None:
        return Verdict.from_skip_reason("no room had work between 09:00 and 15:00")
    coverage = ConfidenceInterval(**hourly["model"]["coverage"])
    schedule_comparison = hourly["against_schedule"]
    schedule_ratio = ConfidenceInterval(**schedule_comparison["ratio"]) if schedule_comparison else None
    lightgbm_ratio = ConfidenceInterval(**hourly["model_over_lightgbm"]) if hourly["model_over_lightgbm"] else None

    errors = f"{hourly['model']['error']:.0f} minutes. There is no schedule to compare with"
    if schedule_comparison:
        errors = (
            f"{schedule_comparison['model']:.0f} minutes,"
            f" and {_SCHEDULE_LABEL}, by {schedule_comparison['shifted_schedule']:.0f}"
        )
    points = [f"Asked each hour from 09:00 to 15:00, it was off by {errors}."]
    # The report also shows the error at one fixed hour, and the grade must not be good if that one loses.
    end_of_day = room_metrics["end_of_day"]
    is_worse_at_fixed_hour = end_of_day is not None and end_of_day["error"] > end_of_day["shifted_schedule_error"]
    if is_worse_at_fixed_hour:
        points.append(
            f"At {end_of_day['hour'][: len('HH:MM')]} alone it was off by {end_of_day['error']:.0f} minutes,"
            f" and the shifted schedule by {end_of_day['shifted_schedule_error']:.0f}."
        )
    if lightgbm_ratio:
        points.append(f"Its error was {format_error_ratio(lightgbm_ratio, _LIGHTGBM_LABEL)}.")
    points.append(_format_coverage(coverage))
    points += [
        _format_overrun_detection(shift, decision_hours) for shift in _select_most_overrun_shift(room_metrics["shifts"])
    ]

    if hourly["room_days"] < MIN_ROOM_DAYS:
        requirement = f"it takes {MIN_ROOM_DAYS} room-days to judge by, and these records have {hourly['room_days']}"
        return Verdict("unproven", f"No verdict yet: {requirement}.", points)
    grade, headline = _grade_room_forecasts(
        coverage, schedule_ratio, lightgbm_ratio, is_worse_at_fixed_hour=is_worse_at_fixed_hour
    )
    return Verdict(grade, headline, points)


def _select_most_overrun_shift(shifts: list[Metrics]) -> list[Metrics]:
    """Return a list of the shift end with the most overruns, or an empty list if none has enough."""
    eligible_shifts = [shift for shift in shifts if not shift["too_few"]]
    return sorted(eligible_shifts, key=lambda shift: shift["ran_past"])[-1:]


def _format_overrun_detection(shift: Metrics, decision_hours: int) -> str:
    model_scores = shift["model"]
    baseline_sentence = "There is no schedule to compare with."
    if schedule_scores := shift["shifted_schedule"]:
        baseline_sentence = (
            f"The shifted schedule foresaw {schedule_scores['caught']:,}, with {schedule_scores['false_alarms']:,}."
        )
    return (
        f"Asked {format_count(decision_hours, 'hour')} ahead, it foresaw {model_scores['caught']:,} of the"
        f" {shift['ran_past']:,} times that a room ran past {shift['shift_end'][: len('HH:MM')]},"
        f" with {format_count(model_scores['false_alarms'], 'false alarm')}. {baseline_sentence}"
    )


def _grade_room_forecasts(
    coverage: ConfidenceInterval,
    schedule_ratio: ConfidenceInterval | None,
    lightgbm_ratio: ConfidenceInterval | None,
    *,
    is_worse_at_fixed_hour: bool,
) -> tuple[Grade, str]:
    if schedule_ratio and schedule_ratio.low > 1:
        return "poor", f"{_SCHEDULE_LABEL.capitalize()}, does better."
    if is_overconfident(coverage):
        return "poor", "It is surer of itself than it should be."
    if is_worse_at_fixed_hour or (schedule_ratio and schedule_ratio.high >= 1):
        return "fair", f"It is not clearly better than {_SCHEDULE_LABEL}."
    if lightgbm_ratio and lightgbm_ratio.low > 1:
        return "fair", f"{_LIGHTGBM_LABEL.capitalize()} does better."
    if is_underconfident(coverage):
        return "fair", "Its ranges are wider than they need be."
    if schedule_ratio:
        return "good", f"It beats {_SCHEDULE_LABEL}, and its ranges hold."
    if lightgbm_ratio:
        return "good", f"It does as well as {_LIGHTGBM_LABEL} or better, and its ranges hold."
    return "fair", "Its ranges hold, but there is no schedule to compare it with."
