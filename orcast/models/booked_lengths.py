"""The forecaster that serves until a model has been trained, and the interface that it shares with a trained one."""

import math
from collections.abc import Sequence
from typing import ClassVar, Protocol

import numpy as np

from orcast.common.arrays import BoolArray
from orcast.models.bayesian import BayesianForecaster
from orcast.models.distributions.log_t import NormalInverseGammaPrior
from orcast.models.forecaster import ForecastCache, Forecaster
from orcast.models.rooms.room_model import RoomModel
from orcast.schemas.records import CaseRecord, SpanName

# With no booked length, the 80% interval is about 40 minutes to 6 hours.
_UNBOOKED_MEDIAN_MINUTES = 120
_UNBOOKED_PRIOR = NormalInverseGammaPrior(beta=0.9)
# The 80% interval is about half to twice the booked length.
_BOOKED_PRIOR = NormalInverseGammaPrior(beta=0.35)


class ServedModel(Forecaster, Protocol):
    """A forecaster of cases, with the parameters for forecasting rooms."""

    @property
    def habits(self) -> RoomModel: ...


class BookedLengthModel(BayesianForecaster):
    """The Bayesian method's prior alone: a wide log-t around the booked length. It flags every case as unfamiliar."""

    MODEL_ID: ClassVar[str] = "booked-lengths"

    habits: RoomModel = RoomModel()

    @classmethod
    def create(cls, span_name: SpanName = "anaesthesia") -> "BookedLengthModel":
        return cls(
            span_name=span_name,
            global_mean=math.log(_UNBOOKED_MEDIAN_MINUTES),
            service_means={},
            group_statistics={},
            booked_prior=_BOOKED_PRIOR,
            unbooked_prior=_UNBOOKED_PRIOR,
        )

    @property
    def id(self) -> str:
        return self.MODEL_ID

    def detect_out_of_distribution(
        self, bookings: Sequence[CaseRecord], caches: Sequence[ForecastCache | None] | None = None
    ) -> BoolArray:
        return np.ones(len(bookings), bool)
