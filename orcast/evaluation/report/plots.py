"""The report's plots, drawn from the contents of report.json."""

from collections.abc import Mapping, Sequence
from typing import Any

from orcast.presentation.svg import Axis, Plot

Metrics = Mapping[str, Any]

_MILESTONE_LABELS = {"procedure_start": "Incision", "procedure_finish": "Surgery ends"}
_HALF_BAR_WIDTH = 0.022


def plot_example_case(example: Metrics, names: Sequence[str]) -> Plot:
    """Plot the total duration that each forecaster in `names` predicted over the course of one case."""
    minutes = example["minutes"]
    elapsed = example["elapsed"]
    max_value = max(minutes * 1.1, *example["high"], *(max(example["medians"][name]) for name in names))
    x_axis = Axis("Minutes since the start", minutes)
    y_axis = Axis("Forecast of the whole case, minutes", max_value)
    plot = Plot("One case's forecast length over time, beside its true length", x_axis, y_axis)
    plot.add_band(elapsed, example["low"], example["high"], "range")
    for name, minute in example["milestones"].items():
        plot.add_marker(minute, _MILESTONE_LABELS[name])
    plot.add_line([0, minutes], [minutes, minutes], "truth")
    for name in reversed(names):
        plot.add_line(elapsed, example["medians"][name], name)
    return plot


def plot_error_by_progress(forecasters: Metrics, names: Sequence[str]) -> Plot:
    """Plot the CRPS of each forecaster in `names` against the elapsed fraction of a case."""
    max_value = max((row["crps"] for name in names for row in forecasters[name]["by_share"]), default=1)
    plot = Plot(
        "Error by the share of the case that had passed", _build_progress_axis(), Axis("Error, minutes", max_value)
    )
    for name in reversed(names):
        rows = forecasters[name]["by_share"]
        plot.add_line([row["share"] for row in rows], [row["crps"] for row in rows], name)
    return plot


def plot_error_bins(forecaster: Metrics) -> Plot:
    """Plot the distribution of the CRPS as stacked bars, against the elapsed fraction of a case."""
    y_axis = Axis("Share of cases", 1, percent=True)
    plot = Plot(f"{forecaster['label']}: cases by size of error", _build_progress_axis(), y_axis, width=300, height=250)
    for row in forecaster["by_share"]:
        bar_edges = [row["share"] - _HALF_BAR_WIDTH, row["share"] + _HALF_BAR_WIDTH]
        bar_bottom = 0.0
        for index, fraction in enumerate(row["binned"]):
            plot.add_band(bar_edges, [bar_bottom] * 2, [bar_bottom + fraction] * 2, f"bin{index}")
            bar_bottom += fraction
    return plot


def plot_reliability(predicted: Sequence[float], observed: Sequence[float], y_title: str) -> Plot:
    """Plot the `observed` frequencies against the `predicted` probabilities."""
    x_axis = Axis("The chance that the model gave", 1, percent=True)
    y_axis = Axis(y_title, 1, percent=True)
    plot = Plot(f"{y_title}, against the chance that the model gave", x_axis, y_axis)
    plot.add_line([0, 1], [0, 1], "truth")
    plot.add_line(predicted, observed, "model")
    plot.add_points(predicted, observed)
    return plot


def _build_progress_axis() -> Axis:
    return Axis("Share of the case that had passed", 1, percent=True)
