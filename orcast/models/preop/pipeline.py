"""The preoperative pipeline: note -> codes -> duration -> surgery -> emergence.

A step with no training data is omitted. In training, each step receives the out-of-fold output of the previous one.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray
from orcast.models.codes.model import CodeModel
from orcast.models.codes.ranker import Ranking
from orcast.models.preop.cross_fitting import CHUNK_ROWS, build_training_rows, drop_fields
from orcast.models.preop.derived_features import (
    ProcedureStatistics,
    StaffExperienceFeatures,
    build_code_features,
    fit_code_model,
    has_text,
    rank_primary_codes,
)
from orcast.models.preop.duration import DurationModel
from orcast.models.preop.estimates import AdjustedDistribution, PreopEstimates
from orcast.models.preop.feature_matrix import FeatureEncoder, FeatureMatrix
from orcast.models.preop.features import BASE_MODEL_FEATURE, STAFF_FIELDS, BookingFeatures, extract_features
from orcast.models.preop.network import InputProjection
from orcast.models.preop.out_of_distribution import NoveltyFeatures, OutOfDistributionAdjuster
from orcast.models.preop.phases import PhaseChain, compute_phase_minutes, rescale_phases, shrink_class_probabilities
from orcast.models.preop.sentence_encoder import SentenceEncoder
from orcast.models.storage.serialization import StoredComponent
from orcast.schemas.forecasts import MEDIAN_INDEX
from orcast.schemas.records import CaseRecord, Span

# Fields whose values identify a different person or room at another hospital.
SITE_SPECIFIC_FIELDS = (*STAFF_FIELDS, "room", "site")
MAX_BASE_EVALUATION_CASES = 2_000

_MAX_CACHED_ESTIMATES = 4_096


class PreopPipeline(StoredComponent):
    """The fitted steps of the pipeline, in their stored form."""

    staff_experience: Annotated[StaffExperienceFeatures, Field(alias="roster")]
    code_model: Annotated[CodeModel | None, Field(alias="codes")]
    feature_encoder: Annotated[FeatureEncoder, Field(alias="design")]
    input_projection: Annotated[InputProjection, Field(alias="reader")]
    duration_model: Annotated[DurationModel, Field(alias="duration")]
    phase_chain: Annotated[PhaseChain, Field(alias="timeline")]
    has_encoder: bool
    hidden_from_base: tuple[str, ...] | None  # None without a base
    # Both are None in a model of release 0.1.0.
    adjuster: Annotated[OutOfDistributionAdjuster | None, Field(alias="caution")] = None
    procedure_statistics: Annotated[ProcedureStatistics | None, Field(alias="precedents")] = None


@dataclass(frozen=True, slots=True)
class PipelineOutputs:
    """The intermediate and final outputs of the pipeline for a batch of bookings."""

    features: list[BookingFeatures]
    code_rankings: list[Ranking]
    matrix: FeatureMatrix
    estimates: PreopEstimates
    class_probabilities: dict[str, FloatArray]  # by name of each fitted phase


@dataclass(frozen=True)
class PreopModel:
    """Predicts the total and per-phase durations of a case from its booking.

    Attributes:
        pipeline: The fitted steps.
        encoder: An optional pretrained sentence encoder.
        base: An optional model from another site, whose median is an input feature.
    """

    pipeline: PreopPipeline
    encoder: SentenceEncoder | None = None
    base: "PreopModel | None" = None

    @classmethod
    def fit(
        cls,
        cases: Sequence[PastCase],
        span: Span,
        *,
        seed: int,
        quick: bool,
        base: "PreopModel | None",
        on_progress: Callable[[str], None],
        encoder: SentenceEncoder | None = None,
        relative_values: Mapping[str, float] | None = None,
    ) -> tuple["PreopModel", PreopEstimates]:
        """Fit the pipeline.

        Args:
            cases: The training cases.
            span: The milestones between which durations are measured.
            seed: The random seed.
            quick: Whether to use smaller models and fewer training steps.
            base: A model to adapt to `cases`.
            on_progress: Receives a summary message.
            encoder: An optional pretrained sentence encoder.
            relative_values: The relative value of each procedure code, for choosing the primary code.

        Returns:
            The model, and the out-of-fold estimate of each case.
        """
        rng = np.random.default_rng(seed)
        bookings, case_indices, folds = build_training_rows(cases, rng)
        minutes = np.array([case.minutes for case in cases]).clip(1)[case_indices]
        rows = [extract_features(booking) for booking in bookings]

        code_model, rankings = fit_code_model(cases, rows, folds, relative_values or {}, seed, quick)
        staff_experience, staff_statistics = StaffExperienceFeatures.fit(
            rows[: folds.case_count], [case.start for case in cases]
        )
        hidden_fields = base._select_hidden_fields(cases) if base else None
        base_features = _build_base_features(base, hidden_fields, bookings)
        for features, ranking, case_index, base_feature in zip(
            rows, rankings, case_indices, base_features, strict=True
        ):
            if has_text(features):
                features |= build_code_features(ranking)
            features |= staff_experience.build_features(features, staff_statistics[case_index])
            features |= base_feature

        variances = base.pipeline.duration_model.learners.linear[0].variances if base else {}
        feature_encoder = FeatureEncoder.fit(rows[: folds.case_count], [case.patient for case in cases], variances)
        matrix = feature_encoder.transform(rows)
        embeddings = encoder.embed_bookings(rows) if encoder else None
        novelty = NoveltyFeatures.from_matrix(feature_encoder, matrix, rows, folds)
        del bookings, rows, rankings, staff_statistics, base_features  # release memory before fitting
        input_projection = InputProjection.fit(feature_encoder, matrix, seed)
        inputs = input_projection.transform(matrix, embeddings)
        duration_model, distribution = DurationModel.fit(feature_encoder, matrix, inputs, minutes, folds, quick, rng)
        adjuster = OutOfDistributionAdjuster.fit(distribution, novelty, np.log(minutes), folds.case_count)
        phase_minutes = compute_phase_minutes(cases, span)[case_indices]
        phase_chain, log_minutes = PhaseChain.fit(inputs, distribution.log_median, phase_minutes, folds, quick, rng)
        procedure_statistics, procedure_features = ProcedureStatistics.fit(
            feature_encoder, matrix, np.log(minutes), distribution.log_median, folds
        )
        out_of_fold = _build_estimates(
            adjuster.adjust_distribution(distribution, novelty), log_minutes, procedure_features
        )[: folds.case_count]

        pipeline = PreopPipeline(
            staff_experience=staff_experience,
            code_model=code_model,
            feature_encoder=feature_encoder,
            input_projection=input_projection,
            duration_model=duration_model,
            phase_chain=phase_chain,
            has_encoder=encoder is not None,
            hidden_from_base=hidden_fields,
            adjuster=adjuster,
            procedure_statistics=procedure_statistics,
        )
        parts = ["duration", *phase_chain.phase_models]
        if code_model:
            parts.insert(0, "procedure codes")
        part_names = ", ".join(parts)
        error = np.abs(out_of_fold.quantiles[:, MEDIAN_INDEX] - minutes[: folds.case_count]).mean()
        on_progress(
            f"Preoperative model: {part_names}, from {len(feature_encoder.fields)} fields; "
            f"out-of-fold mean absolute error {error:.1f} minutes"
        )
        return cls(pipeline, encoder, base), out_of_fold

    def predict(self, bookings: Sequence[CaseRecord]) -> PreopEstimates:
        """Return one row of estimates for each of `bookings`. Any field may be missing."""
        return PreopEstimates.concatenate([outputs.estimates for outputs in self.iter_outputs(bookings)])

    def iter_outputs(self, bookings: Sequence[CaseRecord]) -> Iterator[PipelineOutputs]:
        """Yield the pipeline's outputs for `bookings` in order, in batches of `CHUNK_ROWS`."""
        for start in range(0, len(bookings), CHUNK_ROWS):
            yield self._run_pipeline(bookings[start : start + CHUNK_ROWS])

    def _run_pipeline(self, bookings: Sequence[CaseRecord]) -> PipelineOutputs:
        pipeline = self.pipeline
        rows = [extract_features(booking) for booking in bookings]
        rankings = rank_primary_codes(pipeline.code_model, rows)
        base_features = _build_base_features(self.base, pipeline.hidden_from_base, bookings)
        for features, ranking, base_feature in zip(rows, rankings, base_features, strict=True):
            features |= build_code_features(ranking)
            features |= pipeline.staff_experience.build_features(features)
            features |= base_feature
        matrix = pipeline.feature_encoder.transform(rows)
        embeddings = self.encoder.embed_bookings(rows) if self.encoder else None
        inputs = pipeline.input_projection.transform(matrix, embeddings)
        distribution = pipeline.duration_model.predict(pipeline.feature_encoder, matrix, inputs)
        log_minutes, class_probabilities = pipeline.phase_chain.predict(inputs, distribution.log_median)
        if pipeline.adjuster is None or pipeline.procedure_statistics is None:
            procedure_features = np.empty((len(rows), 0))
            adjusted = AdjustedDistribution(
                distribution.quantiles, distribution.sigma, np.zeros(len(rows)), np.zeros(len(rows), bool)
            )
        else:
            procedure_features = pipeline.procedure_statistics.build_features(matrix, distribution.log_median)
            adjusted = pipeline.adjuster.adjust_distribution(
                distribution, NoveltyFeatures.from_matrix(pipeline.feature_encoder, matrix, rows)
            )
        estimates = _build_estimates(adjusted, log_minutes, procedure_features)
        return PipelineOutputs(
            rows, rankings, matrix, estimates, shrink_class_probabilities(class_probabilities, estimates)
        )

    def _select_hidden_fields(self, cases: Sequence[PastCase]) -> tuple[str, ...]:
        """Return `SITE_SPECIFIC_FIELDS` if this base model predicts `cases` at least as well without them, else ()."""
        sample = cases[-MAX_BASE_EVALUATION_CASES:]
        log_minutes = np.log([case.minutes for case in sample])

        def compute_error(hidden_fields: tuple[str, ...]) -> float:
            estimates = self.predict([drop_fields(case.booking, hidden_fields) for case in sample])
            return float(np.std(np.log(estimates.quantiles[:, MEDIAN_INDEX]) - log_minutes))

        return min([SITE_SPECIFIC_FIELDS, ()], key=compute_error)

    def save(self, directory: Path) -> None:
        self.pipeline.save(directory / "preop")
        if self.encoder:
            self.encoder.save(directory / "encoder")
        if self.base:
            self.base.save(directory / "base")

    @classmethod
    def load(cls, directory: Path) -> "PreopModel":
        pipeline = PreopPipeline.load(directory / "preop")
        encoder = SentenceEncoder(str((directory / "encoder").resolve(strict=True))) if pipeline.has_encoder else None
        base = None if pipeline.hidden_from_base is None else cls.load(directory / "base")
        return cls(pipeline, encoder, base)


def _build_estimates(
    adjusted: AdjustedDistribution, unadjusted_log_minutes: FloatArray, procedure_features: FloatArray
) -> PreopEstimates:
    log_minutes = rescale_phases(unadjusted_log_minutes, adjusted.log_median)
    return PreopEstimates(
        log_minutes,
        adjusted.sigma,
        adjusted.quantiles,
        adjusted.shrinkage_weight,
        adjusted.is_out_of_distribution,
        procedure_features,
    )


def _build_base_features(
    base: PreopModel | None, hidden_fields: tuple[str, ...] | None, bookings: Sequence[CaseRecord]
) -> list[BookingFeatures]:
    """Return the median of `base` as one feature per booking, which a small training set can rescale and correct."""
    if base is None:
        return [{} for _ in bookings]
    medians = base.predict([drop_fields(booking, hidden_fields or ()) for booking in bookings]).quantiles[
        :, MEDIAN_INDEX
    ]
    return [{BASE_MODEL_FEATURE: median} for median in medians.tolist()]


class EstimateCache:
    """A bounded FIFO cache of estimates, since the engine requests each booking while waiting and again at its start.

    Keys are digests, so the cache holds no booking text.
    """

    def __init__(self, preop: PreopModel) -> None:
        self._preop = preop
        self._estimates_by_digest = OrderedDict[bytes, PreopEstimates]()  # one row each

    def get_estimates(self, bookings: Sequence[CaseRecord]) -> PreopEstimates:
        digests = [blake2b(booking.model_dump_json().encode(), digest_size=16).digest() for booking in bookings]
        estimates_by_digest = {
            digest: estimate for digest in digests if (estimate := self._estimates_by_digest.get(digest)) is not None
        }
        uncached_bookings = {
            digest: booking
            for digest, booking in zip(digests, bookings, strict=True)
            if digest not in estimates_by_digest
        }
        estimates = self._preop.predict(list(uncached_bookings.values()))
        for row, digest in enumerate(uncached_bookings):
            estimates_by_digest[digest] = self._estimates_by_digest[digest] = estimates[row : row + 1]
        while len(self._estimates_by_digest) > _MAX_CACHED_ESTIMATES:
            self._estimates_by_digest.popitem(last=False)
        return PreopEstimates.concatenate([estimates_by_digest[digest] for digest in digests])
