"""Distributions represented only by their quantiles."""

from collections.abc import Sequence
from typing import TypeVar

from orcast.common.arrays import FloatArray

Quantile = TypeVar("Quantile", float, FloatArray)


def extrapolate_tails(
    quantiles: Sequence[Quantile], *, stride_offset: int, lower_strides: float, upper_strides: float
) -> tuple[Quantile, Quantile]:
    """Extrapolate the outermost quantiles linearly, and return the lower and upper end points.

    Args:
        quantiles: Ascending quantiles. Each is a number, or an array for many distributions.
        stride_offset: A tail's stride is the gap from its outermost quantile to the one this many indices inward.
        lower_strides: The length of the lower tail, in strides.
        upper_strides: The length of the upper tail, in strides.

    >>> extrapolate_tails([10.0, 12.0, 15.0, 20.0], stride_offset=1, lower_strides=3, upper_strides=8)
    (4.0, 60.0)
    """
    lower_stride = quantiles[stride_offset] - quantiles[0]
    upper_stride = quantiles[-1] - quantiles[-1 - stride_offset]
    return quantiles[0] - lower_strides * lower_stride, quantiles[-1] + upper_strides * upper_stride
