"""Attributes a forecast's change to newly documented records, by forecasting again without each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orcast.charts.chart import ChartEntry
from orcast.engine.cases.forecasts import forecast_requests
from orcast.models.forecaster import ForecastCache, Forecaster, ForecastRequest
from orcast.schemas.forecasts import MEDIAN_INDEX, CaseUpdate, EntryEffect
from orcast.schemas.records import ROOM_ESTIMATE

_MAX_NAMES_PER_UPDATE = 8


class UpdateInputs(NamedTuple):
    """A running case's update, with the request and the cache from which it was forecast."""

    update: CaseUpdate
    request: ForecastRequest
    cache: ForecastCache | None


def explain_updates(forecaster: Forecaster, inputs: Sequence[UpdateInputs], tick_seconds: float) -> list[CaseUpdate]:
    """Return the update of each of `inputs` with its `entry_effects`. All reruns are one batch.

    Records of the same name in one tick are withheld together. The start is never withheld.
    """
    input_indices = []
    names = []
    requests = []
    for index, (update, request, _) in enumerate(inputs):
        timestamp = update.as_of.timestamp()
        for name, entries in _group_new_entries(forecaster, request, timestamp - tick_seconds, timestamp).items():
            input_indices.append(index)
            names.append(name)
            requests.append(_withhold_entries(request, entries, timestamp))
    results = forecast_requests(forecaster, requests, [inputs[index].cache for index in input_indices], {})
    effects_by_input: list[list[EntryEffect]] = [[] for _ in inputs]
    for index, name, result in zip(input_indices, names, results, strict=True):
        update = inputs[index].update
        [forecast] = result.forecasts
        if forecast.fallback == update.fallback:
            minutes = update.quantiles[MEDIAN_INDEX] - forecast.remaining_quantiles[MEDIAN_INDEX]
            effects_by_input[index].append(EntryEffect(name=name, minutes=round(minutes, 1)))
    return [
        item.update.model_copy(update={"entry_effects": effects})
        for item, effects in zip(inputs, effects_by_input, strict=True)
    ]


def _group_new_entries(
    forecaster: Forecaster, request: ForecastRequest, after: float, until: float
) -> dict[str, list[ChartEntry]]:
    """Return the events and medications documented in (`after`, `until`] that can affect the forecast, by name."""
    entries_by_name: dict[str, list[ChartEntry]] = {}
    for entry in request.chart.get_valid_entries(after, until):
        if entry.kind == "vitals" or entry.name == forecaster.span.start:
            continue
        if entry.name == ROOM_ESTIMATE or not forecaster.is_input_ignored(entry.kind, entry.name):
            entries_by_name.setdefault(entry.name, []).append(entry)
    return dict(list(entries_by_name.items())[:_MAX_NAMES_PER_UPDATE])


def _withhold_entries(request: ForecastRequest, entries: list[ChartEntry], timestamp: float) -> ForecastRequest:
    chart = request.chart.filter_entries(lambda entry: entry not in entries)
    return replace(request, chart=chart, timestamps=np.array([timestamp]))
