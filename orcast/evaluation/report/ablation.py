"""Input ablation: scores the same model at the same times, with each kind of input removed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from orcast.charts.chart import Chart, ChartEntry
from orcast.common.arrays import FloatArray, IndexArray
from orcast.evaluation import scores
from orcast.evaluation.backtest import BacktestDataset, Predictions
from orcast.models.forecaster import Forecaster
from orcast.schemas.records import CaseRecord, Span

FEED_BY_RECORD_KIND = {"event": "events", "medication": "medications", "vitals": "vitals"}
BOOKING_FIELD_GROUPS = {
    "booked_minutes": ("scheduled_minutes",),
    "procedure": ("procedure", "procedure_codes", "diagnosis"),
    "staff": ("surgeon", "anaesthetist"),
    "patient": ("attributes", "note"),
}
_BOOKING_DEFAULTS = {
    name: field.get_default(call_default_factory=True) for name, field in CaseRecord.model_fields.items()
}


def build_ablation_section(
    full_dataset: BacktestDataset, predictions: Predictions, model: Forecaster, max_cases: int
) -> dict[str, Any] | None:
    """Measure the CRPS added by removing each kind of input, and the CRPS saved by each live feed alone.

    Args:
        full_dataset: The test set.
        predictions: The predictions of `model` on `full_dataset`, with every input.
        model: The evaluated model.
        max_cases: The number of evenly spaced cases to use. The result is None if it is 0.
    """
    sampled_indices = _sample_case_indices(full_dataset, max_cases)
    if not len(sampled_indices):
        return None
    sampled_cases = [full_dataset.cases[index] for index in sampled_indices]
    rows = full_dataset.tick_rows[np.isin(full_dataset.case_indices[full_dataset.tick_rows], sampled_indices)]
    case_indices = full_dataset.case_indices[rows]
    full_crps = predictions.crps[rows]
    present_kinds = {kind for case in sampled_cases for kind in _find_input_kinds(case.chart, model.span)}
    feeds = [feed for feed in FEED_BY_RECORD_KIND.values() if feed in present_kinds]
    booking_groups = [group for group in BOOKING_FIELD_GROUPS if group in present_kinds]

    @cache
    def compute_ablated_crps(*removed_inputs: str) -> FloatArray:
        if not removed_inputs:
            return full_crps
        cases = [replace(case, chart=_ablate_chart(case.chart, removed_inputs, model.span)) for case in sampled_cases]
        dataset = BacktestDataset.from_cases(cases, model.span, {}, include_progress_rows=False)
        return scores.compute_crps(dataset.predict_quantiles(model), dataset.remaining_minutes)

    no_feed_crps = compute_ablated_crps(*feeds)
    results_by_kind = {}
    for kind in feeds + booking_groups:
        removal_loss = scores.bootstrap_mean(compute_ablated_crps(kind) - full_crps, case_indices)
        single_feed_gain = None
        if kind in feeds:
            other_feeds = [feed for feed in feeds if feed != kind]
            single_feed_gain = scores.bootstrap_mean(no_feed_crps - compute_ablated_crps(*other_feeds), case_indices)
        results_by_kind[kind] = {"lost_without": removal_loss, "gained_alone": single_feed_gain}
    return {
        "cases": len(sampled_cases),
        "crps": full_crps.mean(),
        "crps_without_feeds": no_feed_crps.mean(),
        "kinds": results_by_kind,
    }


def _sample_case_indices(dataset: BacktestDataset, max_cases: int) -> IndexArray:
    scored_indices = np.unique(dataset.case_indices[dataset.tick_rows])
    positions = np.linspace(0, len(scored_indices) - 1, min(max_cases, len(scored_indices))).astype(int)
    return np.asarray(scored_indices[positions])


def _find_input_kinds(chart: Chart, span: Span) -> set[str]:
    """Return the feeds and booking field groups in `chart`. The start and stop events do not count as a feed."""
    boundary_events = {("event", span.start), ("event", span.stop)}
    kinds = {
        FEED_BY_RECORD_KIND[kind]
        for kind, name in chart.get_first_times_by_name()
        if (kind, name) not in boundary_events
    }
    bookings = [entry.booking for entry in chart.get_state_entries() if entry.booking]
    for group, fields in BOOKING_FIELD_GROUPS.items():
        if any(getattr(booking, field) for booking in bookings for field in fields):
            kinds.add(group)
    return kinds


def _ablate_chart(original: Chart, removed_inputs: Sequence[str], span: Span) -> Chart:
    """Copy `original` without the feeds and booking field groups in `removed_inputs`."""

    def should_keep(versions: list[ChartEntry]) -> bool:
        kind = versions[0].kind
        # An entry that was ever the start or stop keeps all its versions, so that the same times are scored.
        is_span_boundary = kind == "event" and any(version.name in (span.start, span.stop) for version in versions)
        return is_span_boundary or (kind != "case" and FEED_BY_RECORD_KIND[kind] not in removed_inputs)

    chart = Chart(original.case_id)
    chart.copy_entries(original, should_keep)
    if "vitals" not in removed_inputs:
        chart.vitals_frames = original.vitals_frames
    default_fields = {
        name: _BOOKING_DEFAULTS[name] for group in removed_inputs for name in BOOKING_FIELD_GROUPS.get(group, ())
    }
    for entry in original.get_state_entries():
        if entry.booking:
            chart.add_record(entry.booking.model_copy(update=default_fields))
    return chart
