"""A saved model whose intraoperative networks are loaded on first use.

Importing PyTorch takes seconds and about 500 MiB, and the plan of a day with no running case does not need it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from orcast.common.arrays import BoolArray, FloatArray
from orcast.models.forecaster import ForecastCache, Forecaster, ForecastRequest, RemainingTimeDistribution
from orcast.models.preop.pipeline import EstimateCache, PreopModel
from orcast.models.rooms.room_model import RoomModel
from orcast.models.storage.manifest import verify_model
from orcast.schemas.records import SPANS, CaseRecord

if TYPE_CHECKING:
    from orcast.models.model import Model


class DeferredModel:
    """A `Forecaster` with the same results as `Model.load(directory)`. Preoperative estimates do not import PyTorch.

    Raises:
        OrcastError: The model in `directory` is missing, corrupt or in a newer format.
    """

    def __init__(self, directory: Path) -> None:
        manifest = verify_model(directory)
        self.id = manifest.id
        self.span = SPANS[manifest.span]
        self.habits = RoomModel.model_validate_json((directory / "turnovers.json").read_bytes())
        self._directory = directory
        self._estimate_cache = EstimateCache(PreopModel.load(directory / "preop"))

    @cached_property
    def _model(self) -> Model:
        from orcast.models.model import Model

        return Model.load(self._directory)

    @property
    def fallback(self) -> Forecaster:
        return self._model.fallback

    def is_input_ignored(self, kind: str, name: str) -> bool:
        return self._model.is_input_ignored(kind, name)

    def find_unusable_inputs(self, request: ForecastRequest) -> dict[str, BoolArray]:
        return self._model.find_unusable_inputs(request)

    def forecast(self, requests: Sequence[ForecastRequest]) -> RemainingTimeDistribution:
        return self._model.forecast(requests)

    def forecast_incrementally(
        self, requests: Sequence[ForecastRequest], caches: Sequence[ForecastCache | None]
    ) -> tuple[RemainingTimeDistribution, Sequence[ForecastCache | None]]:
        return self._model.forecast_incrementally(requests, caches)

    def predict_durations(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        return self._estimate_cache.get_estimates(bookings).quantiles

    def detect_out_of_distribution(
        self, bookings: Sequence[CaseRecord], caches: Sequence[ForecastCache | None] | None = None
    ) -> BoolArray:
        if caches is not None:
            return self._model.detect_out_of_distribution(bookings, caches)
        return self._estimate_cache.get_estimates(bookings).is_out_of_distribution
