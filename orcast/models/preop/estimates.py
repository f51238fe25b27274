"""The outputs of the preoperative model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from orcast.common.arrays import BoolArray, FloatArray
from orcast.schemas.forecasts import MEDIAN_INDEX, QUANTILE_LEVELS


@dataclass(frozen=True, slots=True)
class DurationDistribution:
    """Total minutes at `QUANTILE_LEVELS`, and the standard deviation of log minutes."""

    quantiles: FloatArray
    sigma: FloatArray

    @property
    def log_median(self) -> FloatArray:
        return np.log(self.quantiles[:, MEDIAN_INDEX])


@dataclass(frozen=True, slots=True)
class AdjustedDistribution(DurationDistribution):
    """A distribution after shrinkage. `shrinkage_weight` is the weight of the fallback estimate, from 0 to 1."""

    shrinkage_weight: FloatArray
    is_out_of_distribution: BoolArray


@dataclass(frozen=True, slots=True)
class PreopEstimates:
    """Preoperative estimates, with one row per booking."""

    log_minutes: FloatArray  # (rows, 4): log medians of the total, induction, surgery and emergence
    log_sigma: FloatArray  # the standard deviation of log total minutes
    quantiles: FloatArray  # (rows, 19): total minutes at `QUANTILE_LEVELS`
    shrinkage_weight: FloatArray  # the weight of the fallback estimate, from 0 to 1
    is_out_of_distribution: BoolArray
    procedure_features: FloatArray  # from `ProcedureStatistics`; no columns in a model of release 0.1.0

    def __getitem__(self, rows: Any) -> "PreopEstimates":
        return PreopEstimates(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: Sequence["PreopEstimates"]) -> "PreopEstimates":
        if not parts:
            return cls(
                log_minutes=np.empty((0, 4)),
                log_sigma=np.empty(0),
                quantiles=np.empty((0, len(QUANTILE_LEVELS))),
                shrinkage_weight=np.empty(0),
                is_out_of_distribution=np.empty(0, bool),
                procedure_features=np.empty((0, 0)),
            )
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))
