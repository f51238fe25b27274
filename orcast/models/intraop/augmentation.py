"""Data augmentation that simulates feed outages, late or omitted documentation, and sensor gain errors."""

from dataclasses import replace

import numpy as np

from orcast.common.arrays import BoolArray, IndexArray
from orcast.models.intraop.windows import Observations, WindowBatch

_MEAN_MINUTES_TO_OUTAGE = 1500.0  # of all monitors together
_INITIAL_OUTAGE_PROBABILITY = 0.03
_PARTIAL_OUTAGE_RARITY = 3  # a single signal, or event documentation, fails this many times less often
_PERMANENT_OUTAGE_PROBABILITY = 0.5
_MEAN_OUTAGE_MINUTES = 20
_DELAY_PROBABILITY = 0.1
_MEAN_DELAY_MINUTES = 10.0
_OMISSION_PROBABILITY = 0.02
_GAIN_SIGMA = 0.08


def augment_batch(window_batch: WindowBatch, signal_count: int, rng: np.random.Generator) -> WindowBatch:
    readings = _augment_readings(window_batch.readings, len(window_batch.step_counts), signal_count, rng)
    token_events = _augment_token_events(window_batch.token_events, window_batch.step_counts, rng)
    return WindowBatch(window_batch.step_counts, window_batch.step_minutes, readings, token_events)


def _augment_readings(
    readings: Observations, case_count: int, signal_count: int, rng: np.random.Generator
) -> Observations:
    in_monitor_outage = _sample_outage_mask(readings, np.zeros_like(readings.name_indices), (case_count, 1), 1, rng)
    in_signal_outage = _sample_outage_mask(
        readings, readings.name_indices, (case_count, signal_count), _PARTIAL_OUTAGE_RARITY, rng
    )
    retained = readings.select_rows(~(in_monitor_outage | in_signal_outage))
    # Random gains keep a patient's baseline pulse or pressure from identifying the case.
    gains = rng.lognormal(0, _GAIN_SIGMA, (case_count, signal_count))
    return replace(retained, values=retained.values * gains[retained.case_indices, retained.name_indices])


def _augment_token_events(
    token_events: Observations, step_counts: IndexArray, rng: np.random.Generator
) -> Observations:
    case_count = len(step_counts)
    event_count = len(token_events.case_indices)
    # The two tokens of one drug entry share an occurred time, and are delayed or dropped together.
    _, entry_indices = np.unique(
        np.column_stack([token_events.case_indices, token_events.occurred_minutes]), axis=0, return_inverse=True
    )
    entry_indices = entry_indices.ravel()
    delays = rng.exponential(_MEAN_DELAY_MINUTES, event_count).astype(np.intp)
    is_case_delayed = rng.random(case_count) < _DELAY_PROBABILITY
    token_events = replace(
        token_events,
        step_indices=token_events.step_indices
        + np.where(is_case_delayed[token_events.case_indices], delays[entry_indices], 0),
    )

    in_outage = _sample_outage_mask(
        token_events, np.zeros_like(token_events.name_indices), (case_count, 1), _PARTIAL_OUTAGE_RARITY, rng
    )
    is_omitted = (rng.random(event_count) < _OMISSION_PROBABILITY)[entry_indices]
    is_past_window = token_events.step_indices >= step_counts[token_events.case_indices]
    return token_events.select_rows(~(in_outage | is_omitted | is_past_window))


def _sample_outage_mask(
    observations: Observations,
    feed_indices: IndexArray,
    shape: tuple[int, int],
    rarity: float,
    rng: np.random.Generator,
) -> BoolArray:
    """Sample one outage per case and feed, and return which `observations` fall within it.

    Outage times are independent of case duration, so they do not leak the target.
    """
    outage_starts = rng.exponential(_MEAN_MINUTES_TO_OUTAGE * rarity, shape)
    outage_starts[rng.random(shape) < _INITIAL_OUTAGE_PROBABILITY / rarity] = 0
    is_permanent = rng.random(shape) < _PERMANENT_OUTAGE_PROBABILITY
    outage_ends = outage_starts + np.where(is_permanent, np.inf, rng.exponential(_MEAN_OUTAGE_MINUTES, shape))
    return np.asarray(
        (outage_starts[observations.case_indices, feed_indices] <= observations.step_indices)
        & (observations.step_indices < outage_ends[observations.case_indices, feed_indices])
    )
