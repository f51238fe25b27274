"""Represents a distribution as a fixed set of equally weighted samples.

Every schedule is simulated once per sample. No random numbers are drawn at run time, so a forecast depends only on the
schedule and the time.
"""

import zlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import MINUTE
from orcast.models.distributions.quantiles import extrapolate_tails
from orcast.schemas.forecasts import QUANTILE_LEVELS

SAMPLE_COUNT = 1000
MEDIAN_SAMPLE_INDEX = SAMPLE_COUNT // 2
SAMPLE_LEVELS = (np.arange(SAMPLE_COUNT) + 0.5) / SAMPLE_COUNT
# The number of cases in one schedule that get independent samples.
SLOT_COUNT = 24

_Z_SCORES = np.array([NormalDist().inv_cdf(level) for level in SAMPLE_LEVELS])
_TAIL_Z = 3.5
_KNOTS = np.array([-_TAIL_Z, *(NormalDist().inv_cdf(level) for level in QUANTILE_LEVELS), _TAIL_Z])
# The number of samples between each knot and the next, and each sample's fraction of the way between them.
_INTERVAL_SAMPLE_COUNTS = np.diff(_Z_SCORES.searchsorted(_KNOTS))
_INTERVAL_FRACTIONS = np.interp(_Z_SCORES, _KNOTS, np.arange(len(_KNOTS))) % 1


class SamplePermutations(NamedTuple):
    """For each random variable, one permutation of the samples per schedule slot."""

    durations: IndexArray
    turnovers: IndexArray
    delays: IndexArray
    uniforms: IndexArray


@lru_cache(maxsize=16)
def build_permutations(correlation: float) -> SamplePermutations:
    """Build a Latin hypercube whose rows are uncorrelated, except that durations have `correlation`.

    Durations share a factor because a team that is slow in one case tends to be slow all day.
    """
    variable_count = len(SamplePermutations._fields)
    # RandomState, unlike Generator, guarantees the same stream in every NumPy release.
    noise = np.random.RandomState(0).standard_normal((SAMPLE_COUNT, variable_count * SLOT_COUNT + 1))
    orthogonal, _ = np.linalg.qr(noise)
    shared, *rows = orthogonal.T
    durations, turnovers, delays, uniforms = np.reshape(rows, (variable_count, SLOT_COUNT, SAMPLE_COUNT))
    durations = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * durations
    return SamplePermutations(
        _compute_ranks(durations), _compute_ranks(turnovers), _compute_ranks(delays), _compute_ranks(uniforms)
    )


def expand_quantiles(quantiles: Sequence[float]) -> FloatArray:
    """Convert minutes at `QUANTILE_LEVELS` to `SAMPLE_COUNT` sorted samples in seconds."""
    seconds: FloatArray = expand_quantile_rows([quantiles])[0]
    return seconds


def expand_quantile_rows(rows: Iterable[Sequence[float]]) -> FloatArray:
    """Return `expand_quantiles` of each of `rows`. Samples are interpolated linearly in the normal score."""
    knots = []
    for quantiles in rows:
        low, high = extrapolate_tails(quantiles, stride_offset=1, lower_strides=3, upper_strides=8)
        knots.append((max(low, 0.0) if quantiles[0] >= 0 else low, *quantiles, high))
    knot_seconds = np.array(knots) * MINUTE
    seconds: FloatArray = (knot_seconds[:, 1:] - knot_seconds[:, :-1]).repeat(_INTERVAL_SAMPLE_COUNTS, axis=1)
    seconds *= _INTERVAL_FRACTIONS
    seconds += knot_seconds[:, :-1].repeat(_INTERVAL_SAMPLE_COUNTS, axis=1)
    return seconds


def compute_median(samples: FloatArray) -> float:
    return compute_quantile(samples, 0.5)


def compute_quantile(samples: FloatArray, level: float) -> float:
    index = round(level * SAMPLE_COUNT)
    partitioned = samples.copy()
    partitioned.partition(index)
    return float(partitioned.item(index))


def decorrelate_samples(samples: FloatArray, from_room: str, to_room: str) -> FloatArray:
    """Rotate the `samples` of `from_room` so that they are independent of those of `to_room`.

    All rooms use the same permutations. Rotating back restores the correlation within `from_room`.
    """
    # This equals `np.roll`, which is several times slower.
    offset = (zlib.crc32(to_room.encode()) - zlib.crc32(from_room.encode())) % len(samples)
    return np.concatenate((samples[offset:], samples[:offset]))


def _compute_ranks(rows: FloatArray) -> IndexArray:
    return rows.argsort(axis=1).argsort(axis=1)
