"""The trained model and its directory format: JSON and safetensors only, so that loading executes no code."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field

from orcast.charts.history import PastCase
from orcast.common.arrays import BoolArray, FloatArray
from orcast.models.bayesian import BayesianForecaster
from orcast.models.data_profile import TrainingDataProfile
from orcast.models.estimate_pooling import fit_estimate_reliability, pool_room_estimates
from orcast.models.forecaster import ForecastCache, ForecastRequest, RemainingTimeDistribution
from orcast.models.intraop.batch import BookingContext, build_booking_contexts
from orcast.models.intraop.ensemble import Ensemble, LinearPool
from orcast.models.intraop.inference import CaseCache, EnsembleRunner
from orcast.models.intraop.lstm import Architecture, build_lstm_networks
from orcast.models.intraop.signal_validation import find_implausible_signals
from orcast.models.intraop.vocabulary import Vocabulary
from orcast.models.preop.pipeline import EstimateCache, PreopModel
from orcast.models.rooms.room_model import RoomModel
from orcast.models.storage.manifest import TrainingDates, stage_model_directory, verify_model, write_manifest
from orcast.schemas.records import SPANS, CaseRecord, Span, SpanName


class _IntraopConfig(BaseModel):
    """The schema of live.json."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    span: SpanName
    architecture: Annotated[Architecture, Field(alias="design")]
    vocabulary: Vocabulary


def hash_case_identity(case: PastCase) -> int:
    """Hash the id and start of `case`, to recognise a training case without storing its id."""
    return _hash_text(f"{case.chart.case_id}@{case.start}")


def hash_case_content(case: PastCase) -> int:
    """Hash the procedure and times of `case`, to recognise it when a new import generates a different id."""
    return _hash_text(f"{case.booking.procedure}@{case.start}-{case.stop}")


def _hash_text(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=7).digest())


class Model:
    """A trained model. It implements `Forecaster`; `train_model` and `Model.load` create one.

    Attributes:
        span: The milestones between which durations are measured.
        preop: Predicts durations from a booking.
        ensemble: The intraoperative networks.
        habits: The site parameters and calibrators for room forecasts.
        fallback: The forecaster for a case on which the networks fail.
        case_identity_hashes: `hash_case_identity` of each training case.
        case_content_hashes: `hash_case_content` of each training case.
        dates: When the model was trained, and when its latest training case ended.
        data_profile: The training data's import settings and fill rates.
    """

    def __init__(
        self,
        span: Span,
        ensemble: Ensemble,
        preop: PreopModel,
        habits: RoomModel,
        fallback: BayesianForecaster,
        case_identity_hashes: set[int],
        dates: TrainingDates,
        case_content_hashes: Iterable[int] = (),
    ) -> None:
        self.span = span
        self.ensemble = ensemble
        self.vocabulary = ensemble.vocabulary
        self.architecture = ensemble.architecture
        self.members = ensemble.members
        self.preop = preop
        self.habits = habits
        self.fallback = fallback
        self.case_identity_hashes = case_identity_hashes
        self.case_content_hashes = set(case_content_hashes)
        self.dates = dates
        self.data_profile = TrainingDataProfile()
        self._runner = EnsembleRunner(ensemble, span)
        self._estimate_cache = EstimateCache(preop)

    @cached_property
    def id(self) -> str:
        """A short hash of the intraoperative configuration and weights."""
        pool = self.ensemble.pool
        pool_bytes = b"".join(pool.serialize()) if pool else b""
        return blake2b(
            self._serialize_config().encode() + self._serialize_weights() + pool_bytes, digest_size=4
        ).hexdigest()

    def forecast(self, requests: Sequence[ForecastRequest]) -> RemainingTimeDistribution:
        distribution, _ = self.forecast_incrementally(requests, [None] * len(requests))
        return distribution

    def forecast_incrementally(
        self, requests: Sequence[ForecastRequest], caches: Sequence[ForecastCache | None]
    ) -> tuple[RemainingTimeDistribution, Sequence[ForecastCache | None]]:
        distribution, new_caches = self._runner.forecast(requests, caches, self.build_contexts)
        return pool_room_estimates(distribution, requests, self.habits), new_caches

    def fit_estimate_weights(self, cases: Sequence[PastCase]) -> None:
        """Learn from `cases` how much weight each site's room estimates get, and store it in `habits`."""

        def forecast_without_estimates(requests: Sequence[ForecastRequest]) -> RemainingTimeDistribution:
            distribution, _ = self._runner.forecast(requests, [None] * len(requests), self.build_contexts)
            return distribution

        sites = dict(self.habits.sites)
        for site, reliability in fit_estimate_reliability(cases, forecast_without_estimates).items():
            sites[site] = self.habits.get_site_parameters(site).model_copy(update={"estimate_reliability": reliability})
        self.habits = self.habits.model_copy(update={"sites": sites})

    def build_contexts(self, bookings: list[CaseRecord]) -> list[BookingContext]:
        """Encode `bookings` and their preoperative estimates as inputs to the intraoperative networks."""
        return build_booking_contexts(bookings, self._estimate_cache.get_estimates(bookings), self.vocabulary)

    def predict_durations(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        return self._estimate_cache.get_estimates(bookings).quantiles

    def detect_out_of_distribution(
        self, bookings: Sequence[CaseRecord], caches: Sequence[ForecastCache | None] | None = None
    ) -> BoolArray:
        is_out_of_distribution = np.zeros(len(bookings), bool)
        uncached_rows = []
        for row, cache in enumerate(caches or [None] * len(bookings)):
            if isinstance(cache, CaseCache):
                is_out_of_distribution[row] = cache.context.is_out_of_distribution
            else:
                uncached_rows.append(row)
        is_out_of_distribution[uncached_rows] = self._estimate_cache.get_estimates(
            [bookings[row] for row in uncached_rows]
        ).is_out_of_distribution
        return is_out_of_distribution

    def is_input_ignored(self, kind: str, name: str) -> bool:
        return not self.vocabulary.has_name(kind, name) and name not in (self.span.start, self.span.stop)

    def find_unusable_inputs(self, request: ForecastRequest) -> dict[str, BoolArray]:
        unusable_inputs = find_implausible_signals(request.chart, request.timestamps, self.vocabulary.reference_ranges)
        for (drug, action, unit), first_documented_time in request.chart.dose_units.items():
            if self.vocabulary.is_dose_ignored(drug, action, unit):
                name = f"{drug} doses in {unit}"
                unusable_inputs[name] = (request.timestamps >= first_documented_time) | unusable_inputs.get(name, False)
        return unusable_inputs

    def is_trained_on(self, case: PastCase) -> bool:
        """Return whether `case` was in the training data, under its own id or another."""
        return (
            hash_case_identity(case) in self.case_identity_hashes or hash_case_content(case) in self.case_content_hashes
        )

    def save(self, folder: str | Path) -> None:
        """Write the model atomically.

        Args:
            folder: The output directory. An existing model there is replaced.
        """
        with stage_model_directory(Path(folder)) as staging_directory:
            (staging_directory / "live.json").write_text(self._serialize_config(), encoding="utf-8")
            (staging_directory / "live.safetensors").write_bytes(self._serialize_weights())
            if self.ensemble.pool:
                self.ensemble.pool.save(staging_directory / "pool")
            (staging_directory / "turnovers.json").write_text(self.habits.model_dump_json(), encoding="utf-8")
            (staging_directory / "bayesian.json").write_text(self.fallback.to_json(), encoding="utf-8")
            self.data_profile.save(staging_directory)
            (staging_directory / "preop").mkdir()
            self.preop.save(staging_directory / "preop")
            write_manifest(staging_directory, self.id, self.span.name, self.dates)

    @classmethod
    def load(cls, directory: str | Path) -> "Model":
        """Load the model saved in `directory`.

        Raises:
            OrcastError: The model is missing, corrupt or in a newer format.
        """
        directory = Path(directory)
        manifest = verify_model(directory)
        config = _IntraopConfig.model_validate_json((directory / "live.json").read_bytes())
        weights = safetensors.torch.load_file(directory / "live.safetensors")
        case_identity_hashes = set(weights.pop("fingerprints").tolist())
        case_content_hashes = weights.pop("likenesses", torch.empty(0)).tolist()
        members = build_lstm_networks(config.architecture, config.vocabulary)
        torch.nn.ModuleList(members).load_state_dict(weights)
        pool = LinearPool.load(directory / "pool") if "pool.json" in manifest.sha256 else None
        ensemble = Ensemble(config.architecture, config.vocabulary, members, pool)
        habits = RoomModel.model_validate_json((directory / "turnovers.json").read_bytes())
        fallback = BayesianForecaster.from_json((directory / "bayesian.json").read_text(encoding="utf-8"))
        preop = PreopModel.load(directory / "preop")
        model = cls(
            SPANS[config.span],
            ensemble,
            preop,
            habits,
            fallback,
            case_identity_hashes,
            manifest.dates,
            case_content_hashes,
        )
        model.data_profile = TrainingDataProfile.load(directory)
        return model

    def _serialize_config(self) -> str:
        return _IntraopConfig(
            span=self.span.name, architecture=self.architecture, vocabulary=self.vocabulary
        ).model_dump_json()

    def _serialize_weights(self) -> bytes:
        weights = {name: tensor.float() for name, tensor in torch.nn.ModuleList(self.members).state_dict().items()}
        if self.case_content_hashes:  # absent in models of release 0.1.0, whose ids must not change
            weights["likenesses"] = torch.tensor(sorted(self.case_content_hashes))
        return safetensors.torch.save({**weights, "fingerprints": torch.tensor(sorted(self.case_identity_hashes))})
