"""The output records of `orcast predict`. They name the influential fields, never those fields' values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from orcast.common.arrays import FloatArray
from orcast.models.codes.model import flatten_code_suggestion
from orcast.models.preop.derived_features import build_code_query
from orcast.models.preop.features import ATTRIBUTE_PREFIX
from orcast.models.preop.phases import PHASES, PhaseDefinition
from orcast.models.preop.pipeline import PipelineOutputs, PreopModel
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS
from orcast.schemas.records import CaseRecord

SLOT_MINUTES = 5
SUGGESTED_QUANTILE = 0.6
TOP_COUNT = 3  # of codes and of influences

Prediction = dict[str, Any]


def build_predictions(preop: PreopModel, bookings: Sequence[CaseRecord], quantile: float) -> Iterator[Prediction]:
    """Yield one output record per booking, with a suggested duration at the probability `quantile`."""
    booking_iterator = iter(bookings)
    for outputs in preop.iter_outputs(bookings):
        details = [_describe_phases(outputs), _describe_influences(preop, outputs)]
        if code_model := preop.pipeline.code_model:
            details.append(
                code_model.suggest_codes(
                    [build_code_query(features) for features in outputs.features], outputs.code_rankings, TOP_COUNT
                )
            )
        for row, quantiles in enumerate(outputs.estimates.quantiles):
            booking = next(booking_iterator)
            prediction = {
                "case_id": booking.case_id,
                "duration_quantiles": quantiles.round(2).tolist(),
                "median_minutes": round(float(quantiles[MEDIAN_INDEX]), 2),
                "suggested_minutes": suggest_booking_minutes(quantiles, quantile),
                "suggested_quantile": quantile,
                "scheduled_minutes": booking.scheduled_minutes or None,
                "cancelled": booking.cancelled,
                "unfamiliar": bool(outputs.estimates.is_out_of_distribution[row]),
            }
            for detail in details:
                prediction |= detail[row]
            yield prediction


def suggest_booking_minutes(quantiles: Sequence[float] | FloatArray, quantile: float = SUGGESTED_QUANTILE) -> int:
    """Return the duration at the probability `quantile`, rounded up to a multiple of `SLOT_MINUTES`."""
    return SLOT_MINUTES * math.ceil(np.interp(quantile, QUANTILE_LEVELS, quantiles) / SLOT_MINUTES)


def _describe_phases(outputs: PipelineOutputs) -> list[Prediction]:
    predictions: list[Prediction] = [{} for _ in outputs.features]
    for column, phase in enumerate(PHASES, start=1):
        if phase.name not in outputs.class_probabilities:
            continue
        minutes = np.exp(outputs.estimates.log_minutes[:, column]).round(1).tolist()
        probabilities = outputs.class_probabilities[phase.name].round(4).tolist()
        for row, prediction in enumerate(predictions):
            prediction[phase.name] = {"minutes": minutes[row]}
            if phase.edges:
                prediction[phase.name]["classes"] = _describe_classes(phase, probabilities[row])
    return predictions


def _describe_classes(phase: PhaseDefinition, probabilities: list[float]) -> list[Prediction]:
    lower = (0, *phase.edges)
    upper = (*phase.edges, None)
    return [
        {"over": over, "up_to": up_to, "probability": probability}
        for over, up_to, probability in zip(lower, upper, probabilities, strict=True)
    ]


def _describe_influences(preop: PreopModel, outputs: PipelineOutputs) -> list[Prediction]:
    sources = [_get_source_field(name) for name in preop.pipeline.feature_encoder.fields]
    names = sorted(set(sources))
    membership = np.array(sources, str)[:, None] == np.array(names, str)
    effects: FloatArray = preop.pipeline.duration_model.compute_influences(outputs.matrix) @ membership
    # The median minus the median without the field's effect.
    medians = outputs.estimates.quantiles[:, MEDIAN_INDEX, None]
    minutes = (-medians * np.expm1(-effects)).round()
    largest = np.argsort(-np.abs(minutes), axis=1, kind="stable")[:, :TOP_COUNT]
    return [
        {
            "influences": [
                {"field": names[index], "minutes": int(row_minutes[index])} for index in order if row_minutes[index]
            ]
        }
        for row_minutes, order in zip(minutes.tolist(), largest.tolist(), strict=True)
    ]


def _get_source_field(field: str) -> str:
    """Return the booking field from which the feature `field` is derived."""
    if field.startswith(ATTRIBUTE_PREFIX):
        return field
    if field == "predicted_codes":
        return "procedure"
    return field.partition(".")[0]


def flatten_prediction(prediction: Prediction) -> Prediction:
    """Convert one result of `build_predictions` to the cells of a table row."""
    row = {name: value for name, value in prediction.items() if not isinstance(value, list | dict)}
    for level, minutes in zip(QUANTILE_LEVELS, prediction["duration_quantiles"], strict=True):
        row[f"q{100 * level:02.0f}"] = minutes
    for phase in PHASES:
        if phase.name not in prediction:
            continue
        row[f"{phase.name}_minutes"] = prediction[phase.name]["minutes"]
        for item in prediction[phase.name].get("classes", ()):
            band = f"{item['over']}_to_{item['up_to']}" if item["up_to"] else f"over_{item['over']}"
            row[f"{phase.name}_{band}"] = item["probability"]
    row["influences"] = ", ".join(f"{item['field']} {item['minutes']:+} min" for item in prediction["influences"])
    if "codes" in prediction:
        row |= flatten_code_suggestion(prediction, TOP_COUNT)
    return row
