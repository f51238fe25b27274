"""The per-minute input features of the networks.

Every feature is a recurrence over minutes whose only memory is `FeatureState`. A one-step window in the worker and a
whole case in training therefore share this code and give the same result.
"""

import math
from dataclasses import dataclass

import numpy as np

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.intraop.vocabulary import Vocabulary
from orcast.models.intraop.windows import Observations, WindowBatch

FEATURES_PER_SIGNAL = 10
PRESENCE_FEATURE_COUNT = 2  # a signal's first features: whether it was ever read, and how recently
LEVEL_FEATURES = slice(3, 5)  # the features of a signal that give its level
FEATURES_PER_TIMER = 3
RECENCY_FEATURE = 2  # the feature of a timer that peaks just after its token
UNOBSERVED_TIME = -1e9
MAX_GAP_MINUTES = 600.0  # gaps are capped so that inputs stay within the training range
_TIME_CONSTANTS_MINUTES = (5.0, 30.0, 240.0)  # of the running averages
_ACTIVE_LEVEL_FRACTION = 0.3  # a pump or gas is active above this fraction of the case's baseline
_STALE_MINUTES = 6  # a reading of this age has half its weight

# The state of each signal. A decayed sum and count follow for each of `_TIME_CONSTANTS_MINUTES`.
_LAST_READ_TIME, _LAST_ACTIVE_TIME, _LAST_VALUE, _FIRST_SUM = range(4)
_STATE_SIZE_PER_SIGNAL = _FIRST_SUM + 2 * len(_TIME_CONSTANTS_MINUTES)

FeatureState = FloatArray  # (cases, state size)


@dataclass(slots=True)
class StepFeatures:
    """The features of a window batch. Steps are the last axis, along which NumPy is fastest."""

    elapsed_minutes: FloatArray  # (cases, steps)
    inputs: FloatArray  # (inputs, cases, steps): elapsed time, then signal features, then timer features
    presence: FloatArray  # (PRESENCE_FEATURE_COUNT, cases, steps): the maximum over signals
    timer_minutes: FloatArray  # (timers, cases, steps): minutes since each timer's token, or -1 before it
    # Per token event: its (case, step, token) indices, and (1, scaled amount, documentation delay).
    token_indices: IndexArray
    token_values: FloatArray


def build_initial_feature_state(vocabulary: Vocabulary) -> FloatArray:
    signal_state = np.zeros((_STATE_SIZE_PER_SIGNAL, len(vocabulary.signals)))
    signal_state[[_LAST_READ_TIME, _LAST_ACTIVE_TIME]] = UNOBSERVED_TIME
    return np.concatenate([signal_state.ravel(), np.full(len(vocabulary.timers), UNOBSERVED_TIME)])


def compute_features(
    window_batch: WindowBatch, feature_state: FeatureState, vocabulary: Vocabulary
) -> tuple[StepFeatures, FeatureState]:
    """Return the features of each step, and the feature state after each case's last step."""
    step_minutes = window_batch.step_minutes
    signal_count = len(vocabulary.signals)
    timer_count = len(vocabulary.timers)
    elapsed = np.maximum(step_minutes, 0.0)
    signal_state, timer_state = np.split(feature_state.T[..., None], [signal_count * _STATE_SIZE_PER_SIGNAL])

    # Features are written in place into views of `inputs`, which is large.
    inputs = np.empty((1 + signal_count * FEATURES_PER_SIGNAL + timer_count * FEATURES_PER_TIMER, *step_minutes.shape))
    inputs[0] = np.log1p(np.minimum(elapsed, 900)) / 2 - 2
    signal_inputs, timer_inputs = np.split(inputs[1:], [signal_count * FEATURES_PER_SIGNAL])
    signal_inputs = signal_inputs.reshape(signal_count, FEATURES_PER_SIGNAL, *step_minutes.shape)
    timer_inputs = timer_inputs.reshape(timer_count, FEATURES_PER_TIMER, *step_minutes.shape)

    signal_features, running_series = _compute_signal_features(
        window_batch, np.split(signal_state, _STATE_SIZE_PER_SIGNAL), vocabulary
    )
    np.stack(signal_features, axis=1, out=signal_inputs)

    latest_times = _compute_running_max(_find_latest_token_times(window_batch, vocabulary), timer_state)
    is_observed = latest_times > UNOBSERVED_TIME
    timer_minutes = step_minutes - latest_times
    recency = 8 / (8 + np.minimum(timer_minutes, MAX_GAP_MINUTES))
    np.stack(
        [is_observed.astype(float), is_observed * _log_scale_minutes(timer_minutes), is_observed * recency],
        axis=1,
        out=timer_inputs,
    )

    token_events = window_batch.token_events
    documentation_delay = _log_scale_minutes(
        step_minutes[token_events.case_indices, token_events.step_indices] - token_events.occurred_minutes
    )
    features = StepFeatures(
        elapsed_minutes=elapsed,
        inputs=inputs,
        presence=signal_inputs[:, :PRESENCE_FEATURE_COUNT].max(axis=0, initial=0),
        timer_minutes=np.where(is_observed, timer_minutes, -1.0),
        token_indices=np.column_stack(
            [token_events.case_indices, token_events.step_indices, token_events.name_indices]
        ),
        token_values=np.column_stack([np.ones_like(documentation_delay), token_events.values, documentation_delay]),
    )
    final_state = [
        series[:, np.arange(len(step_minutes)), window_batch.step_counts - 1]
        for series in (*running_series, latest_times)
    ]
    return features, np.concatenate(final_state).T


def _find_latest_token_times(window_batch: WindowBatch, vocabulary: Vocabulary) -> FloatArray:
    """Return, per timer, case and step, the latest occurred time among the tokens documented in that step."""
    token_events = window_batch.token_events.select_rows(
        vocabulary.timer_index_by_token[window_batch.token_events.name_indices] >= 0
    )
    latest_times = np.full((len(vocabulary.timers), *window_batch.step_minutes.shape), UNOBSERVED_TIME)
    np.maximum.at(
        latest_times,
        (
            vocabulary.timer_index_by_token[token_events.name_indices],
            token_events.case_indices,
            token_events.step_indices,
        ),
        token_events.occurred_minutes,
    )
    return latest_times


def _compute_signal_features(
    window_batch: WindowBatch, feature_state: list[FloatArray], vocabulary: Vocabulary
) -> tuple[list[FloatArray], list[FloatArray]]:
    """Return the features and the running series, each with shape (signals, cases, steps)."""
    scales = [(scale.centre, scale.spread, scale.low, scale.high) for scale in vocabulary.signals.values()]
    centre, spread, low, high = np.reshape(scales, (-1, 4)).T[..., None, None]
    occurred_minutes, value = _select_newest_readings(
        window_batch.readings, (len(scales), *window_batch.step_minutes.shape)
    )

    # Only a reading newer than all previous ones is used, so a late or repeated frame has no effect.
    last_read_time = _compute_running_max(occurred_minutes, feature_state[_LAST_READ_TIME])
    is_new_reading = last_read_time > np.concatenate(
        [feature_state[_LAST_READ_TIME], last_read_time[..., :-1]], axis=-1
    )
    value = np.where(is_new_reading, np.clip(value, low, high), 0.0)
    last_read_step = np.maximum.accumulate(is_new_reading * np.arange(1, is_new_reading.shape[-1] + 1), axis=-1)
    last_value = np.take_along_axis(
        np.concatenate([feature_state[_LAST_VALUE], value], axis=-1), last_read_step, axis=-1
    )

    sums = []
    averages = []
    previous_sums = iter(feature_state[_FIRST_SUM:])
    for time_constant in _TIME_CONSTANTS_MINUTES:
        total = _compute_decayed_sums(value, next(previous_sums), time_constant)
        count = _compute_decayed_sums(is_new_reading.astype(float), next(previous_sums), time_constant)
        sums += [total, count]
        # The epsilon makes an average converge to the last value when readings stop.
        averages.append((total + 1e-6 * last_value) / (count + 1e-6))
    fast_average, slow_average, baseline_average = averages
    is_active = is_new_reading & (np.abs(value) > _ACTIVE_LEVEL_FRACTION * np.abs(baseline_average))
    last_active_time = _compute_running_max(
        np.where(is_active, occurred_minutes, UNOBSERVED_TIME), feature_state[_LAST_ACTIVE_TIME]
    )

    is_observed = last_read_time > UNOBSERVED_TIME
    age = np.minimum(window_batch.step_minutes - last_read_time, MAX_GAP_MINUTES)
    freshness = is_observed / (1 + (age / _STALE_MINUTES) ** 2)
    features: list[FloatArray] = [
        is_observed.astype(float),
        freshness,
        is_observed * _log_scale_minutes(age),
        freshness * _soft_clip_change(last_value - centre, spread),
        freshness * _soft_clip_change(fast_average - centre, spread),
        freshness * _soft_clip_change(last_value - fast_average, spread),
        freshness * _soft_clip_change(fast_average - slow_average, spread),
        freshness * _soft_clip_change(fast_average - baseline_average, np.abs(baseline_average) / 2 + 0.05 * spread),
        np.where(np.abs(last_value) <= 0.01 * spread, freshness, 0),
        np.where(last_active_time > UNOBSERVED_TIME, _log_scale_minutes(last_read_time - last_active_time), 0),
    ]
    return features, [last_read_time, last_active_time, last_value, *sums]


def _select_newest_readings(readings: Observations, shape: tuple[int, ...]) -> tuple[FloatArray, FloatArray]:
    """Return the time and value of the newest reading per signal, case and step. Ties go to the larger value."""
    cell = np.ravel_multi_index((readings.name_indices, readings.case_indices, readings.step_indices), shape)
    occurred_minutes = np.full(math.prod(shape), UNOBSERVED_TIME)
    np.maximum.at(occurred_minutes, cell, readings.occurred_minutes)
    is_newest = readings.occurred_minutes == occurred_minutes[cell]
    value = np.full(math.prod(shape), -np.inf)
    np.maximum.at(value, cell[is_newest], readings.values[is_newest])
    return occurred_minutes.reshape(shape), value.reshape(shape)


def _compute_running_max(series: FloatArray, initial: FloatArray) -> FloatArray:
    return np.maximum(np.maximum.accumulate(series, axis=-1), initial)


def _compute_decayed_sums(series: FloatArray, initial: FloatArray, time_constant: float) -> FloatArray:
    """Return running sums that decay by 1 / `time_constant` a step. The case length limit keeps `growth` < 1e280."""
    growth = (1 - 1 / time_constant) ** -np.arange(1.0, series.shape[-1] + 1)
    return (initial + np.cumsum(series * growth, axis=-1)) / growth


def _log_scale_minutes(minutes: FloatArray) -> FloatArray:
    return np.log(1 + np.clip(minutes, 0, MAX_GAP_MINUTES)) / 3


def _soft_clip_change(change: FloatArray, scale: FloatArray) -> FloatArray:
    """Return `change` / `scale`, saturating smoothly at 4 in absolute value."""
    return change / (scale + np.abs(change) / 4)
