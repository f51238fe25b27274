"""Helpers for standalone HTML pages: the Jinja environment, notebook display, and conversion to JSON types."""

from datetime import date, time
from functools import cache
from html import escape
from typing import Any

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from orcast.presentation.text import format_count, format_room_label


@cache
def get_template_environment(*packages: str) -> Environment:
    """Return an autoescaping environment for the `templates` directories of `packages`, then the shared one."""
    loader = ChoiceLoader([PackageLoader(package) for package in (*packages, "orcast.presentation")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "percent": "{:.0%}".format,
        "commas": "{:,}".format,
        "tenths": "{:z,.1f}".format,
        "whole": "{:z,.0f}".format,
        "counted": format_count,
        "room_label": format_room_label,
    }
    return environment


def wrap_in_iframe(title: str, page: str) -> str:
    """Embed the HTML `page` in a sandboxed iframe, so that its style sheet does not affect a notebook."""
    return f'<iframe sandbox title="{title}" width="100%" height="700" srcdoc="{escape(page)}"></iframe>'


def to_json_value(value: Any) -> Any:
    """Convert `value` recursively to JSON types. Floats are rounded to six decimals; named tuples become objects."""
    match value:
        case tuple() if hasattr(value, "_asdict"):
            return to_json_value(value._asdict())
        case dict():
            return {key: to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return [to_json_value(item) for item in value]
        case np.ndarray() | np.generic():
            return to_json_value(value.tolist())
        case float():
            return round(value, 6) + 0.0  # adding zero turns -0.0 into 0.0
        case date() | time():
            return value.isoformat()
    return value
