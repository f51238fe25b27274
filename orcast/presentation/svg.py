"""Small inline SVG plots. Colours and dash patterns come from CSS classes in the page's style sheet."""

import math
from collections.abc import Mapping, Sequence

from markupsafe import Markup

Numbers = Sequence[float]

# The margins around the plot area, in view box units.
_LEFT_MARGIN = 46
_RIGHT_MARGIN = 28
_TOP_MARGIN = 28
_BOTTOM_MARGIN = 44
_MAX_TICK_STEPS = 6


class Axis:
    """A linear axis from zero to a round number that is at least `max_value`."""

    def __init__(self, title: str, max_value: float, *, percent: bool = False) -> None:
        max_value = max(max_value, 1e-3)
        step = _choose_tick_step(max_value)
        step_count = math.ceil(max_value / step - 1e-9)  # a rounding error must not add a step
        self.title = title
        self.ticks = [step * index for index in range(step_count + 1)]
        self.start = 0.0
        self.end = self.ticks[-1]
        self._is_percent = percent

    def format_tick(self, tick: float) -> str:
        return f"{tick:.0%}" if self._is_percent else f"{tick:g}"


class LabelledAxis:
    """An axis from the lowest key of `labels` to `end`, with explicit tick labels, such as dates or times of day."""

    def __init__(self, title: str, labels: Mapping[float, str], end: float) -> None:
        self.title = title
        self.ticks = sorted(labels)
        self.start = self.ticks[0]
        self.end = end
        self._labels = labels

    def format_tick(self, tick: float) -> str:
        return self._labels[tick]


def _choose_tick_step(max_value: float) -> float:
    """Return the smallest step of 1, 2 or 5 times a power of ten that reaches `max_value` in `_MAX_TICK_STEPS`."""
    unit = math.pow(10, math.floor(math.log10(max_value / _MAX_TICK_STEPS)))
    steps = (unit * size for size in (1, 2, 5, 10))
    return next(step for step in steps if max_value / step <= _MAX_TICK_STEPS)


class Plot:
    """A plot with two axes and a grid. Coordinates are in axis units. A Jinja template renders it as SVG.

    Args:
        description: The accessible name of the image.
        x_axis: The horizontal axis.
        y_axis: The vertical axis.
        width: The width of the view box.
        height: The height of the view box.
    """

    def __init__(
        self,
        description: str,
        x_axis: Axis | LabelledAxis,
        y_axis: Axis | LabelledAxis,
        *,
        width: int = 440,
        height: int = 300,
    ) -> None:
        self._description = description
        self._x_axis = x_axis
        self._y_axis = y_axis
        self._width = width
        self._height = height
        self._elements: list[Markup] = []
        for tick in y_axis.ticks:
            self.add_line([x_axis.start, x_axis.end], [tick, tick], "grid")
            self._add_text(_LEFT_MARGIN - 6, self._to_pixel_y(tick) + 4, y_axis.format_tick(tick), "end")
        for tick in x_axis.ticks:
            self._add_text(self._to_pixel_x(tick), height - _BOTTOM_MARGIN + 17, x_axis.format_tick(tick), "middle")
        self._add_text(self._to_pixel_x((x_axis.start + x_axis.end) / 2), height - 6, x_axis.title, "middle")
        self._add_text(2, 13, y_axis.title, "start")

    def add_line(self, xs: Numbers, ys: Numbers, css_class: str) -> None:
        """Draw a polyline through the points (`xs`, `ys`)."""
        self._elements.append(
            Markup('<polyline class="{}" points="{}"/>').format(css_class, self._format_points(xs, ys))
        )

    def add_band(self, xs: Numbers, lows: Numbers, highs: Numbers, css_class: str) -> None:
        """Fill the area between `lows` and `highs`."""
        outline = self._format_points([*xs, *reversed(xs)], [*lows, *reversed(highs)])
        self._elements.append(Markup('<polygon class="{}" points="{}"/>').format(css_class, outline))

    def add_points(self, xs: Numbers, ys: Numbers) -> None:
        """Draw a circle at each of the points (`xs`, `ys`)."""
        dot = Markup('<circle cx="{:.1f}" cy="{:.1f}" r="3.5"/>')
        self._elements += [dot.format(self._to_pixel_x(x), self._to_pixel_y(y)) for x, y in zip(xs, ys, strict=True)]

    def add_marker(self, x: float, label: str) -> None:
        """Draw a vertical line at `x`, with `label` on the side that has more space."""
        self.add_line([x, x], [0, self._y_axis.end], "marker")
        label_y = self._to_pixel_y(0) - 7
        if x < self._x_axis.end / 2:
            self._add_text(self._to_pixel_x(x) + 5, label_y, label, "start")
        else:
            self._add_text(self._to_pixel_x(x) - 5, label_y, label, "end")

    def __html__(self) -> Markup:
        svg = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>')
        return svg.format(self._width, self._height, self._description, Markup().join(self._elements))

    def _to_pixel_x(self, x: float) -> float:
        return _LEFT_MARGIN + (self._width - _LEFT_MARGIN - _RIGHT_MARGIN) * _normalize_position(self._x_axis, x)

    def _to_pixel_y(self, y: float) -> float:
        return _TOP_MARGIN + (self._height - _TOP_MARGIN - _BOTTOM_MARGIN) * (
            1 - min(_normalize_position(self._y_axis, y), 1)
        )

    def _format_points(self, xs: Numbers, ys: Numbers) -> str:
        return " ".join(f"{self._to_pixel_x(x):.1f},{self._to_pixel_y(y):.1f}" for x, y in zip(xs, ys, strict=True))

    def _add_text(self, x: float, y: float, text: str, anchor: str) -> None:
        self._elements.append(
            Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>').format(x, y, anchor, text)
        )


def _normalize_position(axis: Axis | LabelledAxis, value: float) -> float:
    return (value - axis.start) / (axis.end - axis.start)
