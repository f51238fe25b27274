"""Runs a complete evaluation, and assembles the contents of report.json."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

from orcast.charts.chart import Chart
from orcast.charts.history import History, PastCase
from orcast.common.errors import OrcastError
from orcast.common.progress import track_progress
from orcast.common.time import is_undated, to_utc_datetime
from orcast.config.sites import Site
from orcast.evaluation.advice.savings import build_policy_simulations, compute_advice_metrics
from orcast.evaluation.backtest import BacktestDataset
from orcast.evaluation.comparison import ModelComparison
from orcast.evaluation.external import ExternalForecaster, QuantileTable, forecast_tick_rows
from orcast.evaluation.report import baselines
from orcast.evaluation.report.ablation import build_ablation_section
from orcast.evaluation.report.accuracy import (
    ERROR_BIN_EDGES_MINUTES,
    MODEL_KEY,
    build_accuracy_section,
    build_calibration_section,
    build_example_section,
)
from orcast.evaluation.report.before_surgery import build_before_surgery_section, format_before_surgery_summary
from orcast.evaluation.report.case_mix import summarize_case_mix
from orcast.evaluation.report.learning_curve import build_learning_curve_section, format_learning_curve_summary
from orcast.evaluation.report.overruns import build_overrun_section
from orcast.evaluation.report.rooms import submit_rooms_section
from orcast.evaluation.report.subprocesses import submit_section
from orcast.evaluation.report.verdicts import (
    NotScoredError,
    Verdict,
    build_case_verdict,
    build_room_verdict,
    build_verdict_section,
    format_model_recommendation,
)
from orcast.evaluation.settings import EvaluationSettings
from orcast.models.model import Model
from orcast.presentation.pages import to_json_value
from orcast.schemas.forecasts import MEDIAN_INDEX

REPORT_VERSION = 2


def build_report(
    charts: Iterable[Chart],
    model: Model,
    sites: Mapping[str, Site],
    settings: EvaluationSettings,
    *,
    name: str,
    challengers: Mapping[str, Model],
    external_forecasters: Mapping[str, QuantileTable | ExternalForecaster],
    surgeon_names: Mapping[str, str],
    training_charts: Iterable[Chart] | None = None,
    include_lightgbm: bool = True,
    seed: int = 0,
    section_pool: Executor | None = None,
    on_progress: Callable[[str], None] = lambda message: None,
) -> dict[str, Any]:
    """Score `model` on past cases against the baselines and `challengers`.

    Cases that any model was trained on are excluded, unless no others remain.

    Args:
        charts: The charts of the past cases.
        model: The model to evaluate.
        sites: Site settings, by name. Shift ends and rooms are scored only for these sites.
        settings: The report's assumptions and limits.
        name: The display name of `model`.
        challengers: Other models to compare, by display name.
        external_forecasters: The caller's tables and objects to compare, by name.
        surgeon_names: The names to display in place of surgeons' pseudonyms, by case id.
        training_charts: LightGBM's training data. Defaults to those of `charts` that `model` was trained on.
        include_lightgbm: Whether to fit the LightGBM baselines.
        seed: LightGBM's random seed.
        section_pool: The result of `open_section_pool`.
        on_progress: Receives progress messages.

    Returns:
        The contents of report.json.

    Raises:
        OrcastError: No case can be scored, a challenger forecasts a different span, or an external forecaster
            is invalid.
    """
    forecasters = {MODEL_KEY: model, **baselines.build_simple_baselines(model.fallback)}
    challenger_names = baselines.assign_challenger_keys(model, challengers)
    forecasters |= {key: challengers[challenger_name] for key, challenger_name in challenger_names.items()}
    reserved_names = {*forecasters, "lightgbm"} if include_lightgbm else set(forecasters)
    if duplicate_names := sorted(reserved_names & external_forecasters.keys()):
        raise OrcastError(f"compare: {duplicate_names[0]!r} is the name of a built-in forecaster; choose another")
    history = History.from_charts(charts, model.span)
    split = baselines.EvaluationSplit.from_history(history, model, challengers)
    # An undated export has synthetic times of day too, so shift ends do not apply to it.
    has_dates = not is_undated(split.test_cases[-1].start)
    dataset = BacktestDataset.from_cases(split.test_cases, model.span, sites if has_dates else {})
    if not len(dataset.tick_rows):
        raise OrcastError(f"no case can be scored: none was running at a tick with its {model.span.start} documented")

    external_predictions = {
        key: dataset.score_tick_quantiles(
            source.select_tick_rows(dataset)
            if isinstance(source, QuantileTable)
            else forecast_tick_rows(key, source, dataset)
        )
        for key, source in external_forecasters.items()
    }
    simulations = build_policy_simulations(history.cases, model, sites, settings.advice_days)
    # Two processes' progress bars would overwrite each other.
    steps = simulations if section_pool else track_progress(simulations, "Trying the advice")
    get_advice = submit_section(section_pool, partial(compute_advice_metrics, steps)) if simulations else None
    notes = split.format_notes()
    if not has_dates:
        notes.append("These records have no dates, so their patients were split at random and not by time.")
    training_history = None
    if include_lightgbm:
        training_history = (
            replace(history, cases=split.training_cases)
            if training_charts is None
            else History.from_charts(training_charts, model.span)
        )
        try:
            forecasters["lightgbm"] = baselines.fit_lightgbm_baseline(
                training_history, split.test_cases, seed, on_progress
            )
        except baselines.BaselineUnavailableError as error:
            notes.append(str(error))
    notes += _format_site_notes(split.test_cases, sites)

    on_progress(f"Scoring {len(forecasters)} forecasters on {len(split.test_cases):,} cases")
    finish_rooms = _submit_rooms(history, split, model, sites, settings, training_history, section_pool)
    predictions = {key: dataset.score_forecaster(forecaster) for key, forecaster in forecasters.items()}
    accuracy_section = build_accuracy_section(dataset, predictions | external_predictions)
    bookings = [case.booking for case in split.test_cases]
    expected_minutes = model.predict_durations(bookings)[:, MEDIAN_INDEX]
    baseline_minutes = forecasters["booking"].predict_durations(bookings)[:, MEDIAN_INDEX]
    before_surgery_section = build_before_surgery_section(
        split.test_cases, expected_minutes, baseline_minutes, history.cases, surgeon_names
    )
    calibration_section = build_calibration_section(
        dataset, predictions[MODEL_KEY], predictions["bayesian"], expected_minutes, model.fallback
    )

    booked_count = sum(bool(case.booking.scheduled_minutes) for case in split.test_cases)
    case_verdict = build_case_verdict(
        accuracy_section,
        calibration_section,
        is_in_sample=split.is_in_sample,
        has_booked_durations=booked_count > 0,
        external_names=external_forecasters,
    )
    learning_curve_section = build_learning_curve_section(len(model.case_identity_hashes))
    case_verdict.points.append(format_learning_curve_summary(learning_curve_section))
    comparisons = {
        challenger_name: ModelComparison.from_predictions(dataset, predictions[key], predictions[MODEL_KEY])
        for key, challenger_name in challenger_names.items()
    }
    recommendation = format_model_recommendation(
        name, comparisons, is_in_sample=split.is_in_sample or bool(split.models_with_leakage)
    )

    rooms_suffix = ", and the rooms' days" if sites else ""
    on_progress(f"Replaying with each kind of input withheld{rooms_suffix}")
    ablation_section = build_ablation_section(dataset, predictions[MODEL_KEY], model, settings.input_cases)
    rooms_section, room_verdict = finish_rooms()
    labels = baselines.FORECASTER_LABELS | challenger_names | {key: key for key in external_forecasters}
    if challenger_names:
        labels[MODEL_KEY] = f"{name} (this model)"
    if not booked_count:
        labels["booking"] = "Procedure's usual length"
    names = {key: name for key, name in challenger_names.items() if name not in accuracy_section}
    report: dict[str, Any] = to_json_value(
        {
            "version": REPORT_VERSION,
            "model": model.id,
            "name": name,
            "span": model.span.name,
            "verdict": build_verdict_section(case_verdict, room_verdict, recommendation)
            | {"before_surgery": format_before_surgery_summary(before_surgery_section)},
            "warnings": split.format_warnings(),
            "notes": notes,
            "cases": {
                "scored": len(split.test_cases),
                "booked": booked_count,
                "trained_on": len(split.training_cases),
                "in_sample": split.is_in_sample,
                "left_out": history.exclusion_counts,
                "first_start": _format_timestamp(split.test_cases[0].start),
                "last_start": _format_timestamp(split.test_cases[-1].start),
            },
            "before_surgery": before_surgery_section,
            "case_mix": {
                "training": summarize_case_mix(split.training_cases),
                "test": summarize_case_mix(split.test_cases),
            },
            "learning_curve": learning_curve_section,
            "settings": settings.model_dump(mode="json"),
            "error_bins": ERROR_BIN_EDGES_MINUTES,
            "forecasters": {
                key: {"name": names.get(key, key), "label": labels[key], **scores}
                for key, scores in accuracy_section.items()
            },
            "example": build_example_section(dataset, predictions),
            "calibration": calibration_section,
            "overruns": build_overrun_section(dataset, predictions, sites, settings) if has_dates else [],
            "inputs": ablation_section,
            "rooms": rooms_section,
            "advice": get_advice().model_dump() if get_advice else None,
        }
    )
    return report


def _submit_rooms(
    history: History,
    split: baselines.EvaluationSplit,
    model: Model,
    sites: Mapping[str, Site],
    settings: EvaluationSettings,
    training_history: History | None,
    pool: Executor | None,
) -> Callable[[], tuple[dict[str, Any] | None, Verdict]]:
    """Start the rooms' section, and return a function that finishes it and gives its verdict."""
    try:
        if is_undated(split.test_cases[-1].start):
            raise NotScoredError("the records have no dates")
        finish_section = submit_rooms_section(
            history,
            lambda case: split.is_in_sample or not model.is_trained_on(case),
            model,
            sites,
            settings,
            training_history,
            pool,
        )
    except NotScoredError as error:
        skip_verdict = Verdict.from_skip_reason(error)
        return lambda: (None, skip_verdict)

    def finish_rooms() -> tuple[dict[str, Any] | None, Verdict]:
        section = finish_section()
        if split.is_in_sample:
            return section, Verdict.from_skip_reason("the model was trained on these days")
        return section, build_room_verdict(section, settings.decision_hours)

    return finish_rooms


def _format_site_notes(cases: Sequence[PastCase], sites: Mapping[str, Site]) -> list[str]:
    unknown_sites = sorted({case.booking.site for case in cases} - set(sites))
    if sites and unknown_sites:
        return [f"Shift ends and rooms are not scored for sites that the settings lack: {', '.join(unknown_sites)}."]
    return []


def _format_timestamp(timestamp: float) -> str | None:
    return None if is_undated(timestamp) else to_utc_datetime(timestamp).isoformat()
