"""Builders of training histories and model inputs for the model tests."""

import numpy as np

from orcast.charts.chart import build_charts
from orcast.charts.history import History
from tests.builders import make_event


def build_history(records):
    return History.from_charts(build_charts(records).values())


def generate_unbooked_cases(count, start="anaesthesia_start", stop="anaesthesia_stop", end_signal="custom_a", seed=0):
    """Yield the records of cases with no booking, whose `end_signal` event occurs 10 minutes before `stop`."""
    for index, minutes in enumerate(np.random.default_rng(seed).uniform(20, 90, count)):
        case_id = f"{seed}-{index}"
        start_minute = index * 100.0
        yield make_event(start, start_minute, case_id=case_id)
        yield make_event(end_signal, start_minute + minutes - 10, case_id=case_id)
        yield make_event(stop, start_minute + minutes, case_id=case_id)
