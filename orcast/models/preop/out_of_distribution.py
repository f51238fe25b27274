"""Shrinks and widens the estimates of bookings that differ from the training data.

Rare procedures and surgeons occur in training, so their effect on the error is learned out of fold. The error far
outside the training distribution cannot be learned. There, the estimate is shrunk towards a fallback estimate that uses
only the booked minutes.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import ndtri

from orcast.common.arrays import BoolArray, FloatArray, IndexArray
from orcast.common.limits import MAX_CASE_MINUTES
from orcast.models.preop.cross_fitting import FoldAssignment
from orcast.models.preop.estimates import AdjustedDistribution, DurationDistribution
from orcast.models.preop.feature_matrix import TYPICAL_MINUTES, FeatureEncoder, FeatureMatrix
from orcast.models.preop.features import BASE_MODEL_FEATURE, BOOKED_FEATURE, BookingFeatures
from orcast.models.preop.regression import fit_median_regression, fit_scale_regression
from orcast.models.storage.serialization import StoredArray, StoredComponent
from orcast.schemas.forecasts import P10_INDEX, P90_INDEX, QUANTILE_LEVELS

# Booked minutes outside this range are a placeholder, such as 1 or 1,440.
MIN_BOOKED_MINUTES = 5
MAX_BOOKED_MINUTES = 1_400
NGRAM_WEIGHT = 2 / 3  # relative to whole words, so that a misspelt name is still mostly known

NORMAL_SCORES = ndtri(QUANTILE_LEVELS)
LOCATION_PENALTY = 300.0
NOVELTY_WIDENING = 0.12  # future procedures and surgeons are more novel than those missing from one fold
NEW_PROCEDURE_COVERAGE = 0.8  # the out-of-fold coverage to which the 80% interval of new procedures is narrowed
NARROWING_GRID = np.linspace(0, 0.4, 21)  # candidate reductions of the log spread
NARROWING_PRIOR_CASES = 20  # the pseudo-count of no narrowing

# Each cause has a score from 0 to 1. A booking is out of distribution if any score reaches this threshold.
OUT_OF_DISTRIBUTION_THRESHOLD = 0.5
TAIL_FRACTION = 0.01  # this fraction of the longest bookings is outside the training range
MAX_TAIL_CASES = 10  # a cap on the size of that tail
MIN_IN_RANGE_FRACTION = 0.93  # at least this fraction of training bookings is below the upper bound
RANGE_RAMP_WIDTH = math.log(1.4)  # the distance outside the training range at which the score reaches 1
MIN_CONFLICT_THRESHOLD = math.log(2)  # on the discrepancy between the booking and the estimate
CONFLICT_RAMP_WIDTH = math.log(3)  # the excess discrepancy at which the score reaches 1
TEXT_THRESHOLD_BOUNDS = (0.4, 0.8)  # of the threshold on the unseen text fraction
TEXT_MARGIN = 0.2
MAX_NEW_SERVICE_RATE = 0.05  # above this rate in training, a new service is not out of distribution

# The shrinkage weight of each cause at a score of 1.
RANGE_SHRINKAGE = 0.98
CONFLICT_SHRINKAGE = 0.5
TEXT_SHRINKAGE = 0.7
KNOWN_PROCEDURE_SHRINKAGE = 0.5  # for a new service or a very short booking, if the procedure is common
# These two decay as training includes more new procedures and surgeons, whose effect is then learned.
NEW_PROCEDURE_SHRINKAGE = 0.5
NEW_SURGEON_SHRINKAGE = 0.2

# The parameters of the fallback estimate's standard deviation, in log minutes.
PRIOR_BOOKING_SIGMA = 0.45  # its pseudo-count is `PRIOR_CASES`
PRIOR_CASES = 20
MIN_BOOKING_SIGMA = 0.33
SIGMA_DECAY_EXPONENT = 0.2  # the relative error falls as this power of the booked duration
UNBOOKED_SIGMA = 0.55  # added in quadrature to the estimate's sigma
BOOKING_SIGMA_INFLATION = 1.15  # relative to the booking error in training


@dataclass(frozen=True, slots=True)
class NoveltyFeatures:
    """How novel each booking's procedure, surgeon and service are. A rarity is 1 / sqrt(1 + training cases).

    A blank field is not novel: `StackingModel` accounts for missing fields.
    """

    unseen_text_fraction: FloatArray  # of the procedure's words and n-grams
    procedure_rarity: FloatArray
    surgeon_rarity: FloatArray
    has_procedure: BoolArray
    has_surgeon: BoolArray
    is_new_service: BoolArray
    log_booked: FloatArray  # NaN if absent or a placeholder
    log_prior_minutes: FloatArray  # from the base model, or else `TYPICAL_MINUTES`

    @property
    def is_new_procedure(self) -> BoolArray:
        return np.asarray(self.procedure_rarity == 1)

    @property
    def is_new_surgeon(self) -> BoolArray:
        return np.asarray(self.surgeon_rarity == 1)

    @classmethod
    def from_matrix(
        cls,
        feature_encoder: FeatureEncoder,
        matrix: FeatureMatrix,
        rows: Sequence[BookingFeatures],
        folds: FoldAssignment | None = None,
    ) -> "NoveltyFeatures":
        """Compute the features. If `folds` is given, each training row is compared with the other folds only."""
        support = _TermSupport(feature_encoder, matrix, folds)

        def has_feature(name: str) -> BoolArray:
            return np.array([name in features for features in rows], bool)

        def compute_rarity(name: str) -> FloatArray:
            if name not in feature_encoder.field_indices:
                return np.zeros(len(rows))
            return np.where(has_feature(name), 1 / np.sqrt(1 + support.count_cases(name, "whole")), 0)

        known_text_fraction = NGRAM_WEIGHT * support.compute_known_fraction("procedure", "gram")
        known_text_fraction += (1 - NGRAM_WEIGHT) * support.compute_known_fraction("procedure", "word")
        # A known procedure code identifies the procedure regardless of its text.
        is_recognised = (support.count_cases("procedure", "whole") > 0) | (
            support.count_cases("procedure_codes", "label") > 0
        )
        is_unrecognised = has_feature("procedure") & ~is_recognised & ("procedure" in feature_encoder.field_indices)

        booked_minutes = np.array([features.get(BOOKED_FEATURE, np.nan) for features in rows], float)
        is_plausible = (booked_minutes >= MIN_BOOKED_MINUTES) & (booked_minutes <= MAX_BOOKED_MINUTES)
        return cls(
            unseen_text_fraction=np.where(is_unrecognised, 1 - known_text_fraction, 0).clip(0, 1),
            procedure_rarity=compute_rarity("procedure"),
            surgeon_rarity=compute_rarity("surgeon"),
            has_procedure=has_feature("procedure"),
            has_surgeon=has_feature("surgeon"),
            is_new_service=compute_rarity("service") == 1,
            log_booked=np.log(np.where(is_plausible, booked_minutes, np.nan)),
            log_prior_minutes=np.log(
                np.array([features.get(BASE_MODEL_FEATURE, TYPICAL_MINUTES) for features in rows], float)
            ),
        )


class _TermSupport:
    """The number of training cases that had each term of each row."""

    def __init__(self, feature_encoder: FeatureEncoder, matrix: FeatureMatrix, folds: FoldAssignment | None) -> None:
        self._feature_encoder = feature_encoder
        self._row_count = len(matrix)
        terms = matrix.terms
        self._term_rows: IndexArray = np.arange(len(matrix)).repeat(np.diff(terms.indptr))
        self._term_blocks = feature_encoder.block_indices[terms.indices]
        self._term_weights = terms.data
        if folds is None:
            self._term_case_counts = feature_encoder.patient_counts[terms.indices]
            return
        case_terms = terms[: folds.case_count].astype(bool).astype(float)
        other_fold_counts = case_terms.T @ (folds.build_fold_weights(augmented_weight=0)[: folds.case_count])
        self._term_case_counts = other_fold_counts[terms.indices, folds.row_folds[self._term_rows]]

    def count_cases(self, field: str, view: str) -> FloatArray:
        """Return, per row, the training case count summed over its terms in `view` of `field`."""
        in_block = self._mask_block(field, view)
        return np.bincount(self._term_rows[in_block], self._term_case_counts[in_block], self._row_count).astype(float)

    def compute_known_fraction(self, field: str, view: str) -> FloatArray:
        """Return, per row, the fraction of its terms that occurred in training. A text's squared weights sum to 1."""
        is_known = self._mask_block(field, view) & (self._term_case_counts > 0)
        return np.bincount(self._term_rows[is_known], self._term_weights[is_known] ** 2, self._row_count).astype(float)

    def _mask_block(self, field: str, view: str) -> BoolArray:
        is_target_block = np.array([block == (field, view) for block in self._feature_encoder.blocks], bool)
        return np.asarray(is_target_block[self._term_blocks])


class BookingStatistics(StoredComponent):
    """The range and accuracy of the booked durations in training. All but `bias_minutes` are in log minutes."""

    lower_bound: Annotated[float, Field(alias="shortest")]
    median: Annotated[float, Field(alias="usual")]
    upper_bound: Annotated[float, Field(alias="longest")]
    log_bias: Annotated[float, Field(alias="offset")]  # the median of actual minus booked
    bias_minutes: Annotated[float, Field(alias="overrun")]  # the same median in minutes
    sigma: float
    # The 99th percentile of the absolute discrepancy.
    conflict_threshold: Annotated[float, Field(alias="conflict")]

    @classmethod
    def fit(cls, log_booked: FloatArray, log_minutes: FloatArray, log_median: FloatArray) -> "BookingStatistics":
        tail_fraction = min(TAIL_FRACTION, MAX_TAIL_CASES / len(log_minutes))
        lower_bound, median, upper_bound = np.quantile(log_minutes, [tail_fraction / 2, 0.5, 1 - tail_fraction / 2])
        is_booked = np.isfinite(log_booked)
        if is_booked.sum() < PRIOR_CASES // 2:
            return cls(
                lower_bound=lower_bound,
                median=median,
                upper_bound=upper_bound,
                log_bias=0,
                bias_minutes=0,
                sigma=PRIOR_BOOKING_SIGMA,
                conflict_threshold=MIN_CONFLICT_THRESHOLD,
            )
        log_booked = log_booked[is_booked]
        low, log_bias, high = np.quantile(log_minutes[is_booked] - log_booked, [0.1, 0.5, 0.9])
        variance = (BOOKING_SIGMA_INFLATION * (high - low) / (2 * ndtri(0.9))) ** 2
        variance = (len(log_booked) * variance + PRIOR_CASES * PRIOR_BOOKING_SIGMA**2) / (len(log_booked) + PRIOR_CASES)
        # Lower the bound if long bookings ended early, as aborted cases do: they are not evidence about long cases.
        upper_bound = np.clip(
            upper_bound - min(log_bias, 0), *np.quantile(log_booked, [MIN_IN_RANGE_FRACTION, 1 - tail_fraction])
        )
        conflict_threshold = np.quantile(np.abs(log_booked + log_bias - log_median[is_booked]), 0.99)
        return cls(
            lower_bound=np.quantile(log_booked, tail_fraction / 2),
            median=np.median(log_booked),
            upper_bound=upper_bound,
            log_bias=log_bias,
            bias_minutes=np.median(np.exp(log_minutes[is_booked]) - np.exp(log_booked)),
            sigma=math.sqrt(variance),
            conflict_threshold=max(conflict_threshold, MIN_CONFLICT_THRESHOLD),
        )

    def compute_discrepancy(self, novelty: NoveltyFeatures, log_median: FloatArray) -> FloatArray:
        """Return the bias-corrected log booked minutes minus `log_median`, or 0 without booked minutes."""
        return np.nan_to_num(novelty.log_booked + self.log_bias - log_median)

    def estimate_from_booking(self, log_booked: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the log median and sigma implied by `log_booked` alone.

        The training bias may not apply to another type of case, so half of it shifts the median and half widens sigma.
        For a long booking, the bias is additive in minutes instead of proportional.
        """
        bias = np.minimum(abs(self.log_bias), abs(self.bias_minutes) / np.exp(log_booked))
        sigma = self.sigma * np.exp(-SIGMA_DECAY_EXPONENT * np.maximum(log_booked - self.median, 0))
        return log_booked + math.copysign(0.5, self.log_bias) * bias, np.hypot(sigma.clip(MIN_BOOKING_SIGMA), bias / 2)


class OutOfDistributionAdjuster(StoredComponent):
    """Adjusts estimates for novelty, and flags bookings outside the training distribution."""

    booking_statistics: Annotated[BookingStatistics, Field(alias="bookings")]
    centre: float  # mean log minutes
    location: StoredArray  # coefficients of the correction to the log median
    scale_feature_means: Annotated[StoredArray, Field(alias="usual")]
    scale: StoredArray  # coefficients of the log widening factor
    unseen_text_threshold: Annotated[float, Field(alias="strange_text")]
    has_fixed_services: Annotated[bool, Field(alias="services_are_fixed")]
    new_procedure_shrinkage: Annotated[float, Field(alias="name_doubt")]
    new_surgeon_shrinkage: Annotated[float, Field(alias="surgeon_doubt")]
    new_procedure_narrowing: float = 0.0  # the reduction of the log spread; 0 in models before release 0.3.0

    @classmethod
    def fit(
        cls, distribution: DurationDistribution, novelty: NoveltyFeatures, log_minutes: FloatArray, case_count: int
    ) -> "OutOfDistributionAdjuster":
        """Fit to the out-of-fold `distribution`. Only the first `case_count` rows, the real cases, are used."""
        case_rows = slice(case_count)
        median = distribution.log_median
        booking_statistics = BookingStatistics.fit(
            novelty.log_booked[case_rows], log_minutes[case_rows], median[case_rows]
        )
        centre = float(log_minutes[case_rows].mean())
        discrepancy = booking_statistics.compute_discrepancy(novelty, median)

        errors = (log_minutes - median)[case_rows]
        mean_error = float(np.abs(errors).mean()) + 1e-6
        features = _build_location_features(novelty, discrepancy, median - centre)[case_rows]
        location = fit_median_regression(
            features,
            errors,
            np.full(case_count, 1 / mean_error),
            penalties=np.full(features.shape[1], LOCATION_PENALTY),
            initial_errors=errors,
            min_error=mean_error / 5,
            round_count=25,
        )
        absolute_errors = np.abs(errors - features @ location) / distribution.sigma[case_rows]
        scale_features = _build_scale_features(novelty, discrepancy)[case_rows]
        scale_feature_means = np.nansum(scale_features, axis=0) / np.maximum(np.isfinite(scale_features).sum(axis=0), 1)
        adjuster = cls(
            booking_statistics=booking_statistics,
            centre=centre,
            location=location,
            scale_feature_means=scale_feature_means,
            scale=_fit_widening(
                np.where(np.isnan(scale_features), scale_feature_means, scale_features), absolute_errors
            ),
            unseen_text_threshold=np.quantile(novelty.unseen_text_fraction[case_rows], 0.97).clip(
                *TEXT_THRESHOLD_BOUNDS
            ),
            has_fixed_services=bool(novelty.is_new_service[case_rows].mean() < MAX_NEW_SERVICE_RATE),
            new_procedure_shrinkage=NEW_PROCEDURE_SHRINKAGE
            * PRIOR_CASES
            / (PRIOR_CASES + novelty.is_new_procedure[case_rows].sum()),
            new_surgeon_shrinkage=NEW_SURGEON_SHRINKAGE
            * PRIOR_CASES
            / (PRIOR_CASES + novelty.is_new_surgeon[case_rows].sum()),
        )
        return adjuster._calibrate_new_procedures(distribution, novelty, log_minutes, case_count)

    def _calibrate_new_procedures(
        self, distribution: DurationDistribution, novelty: NoveltyFeatures, log_minutes: FloatArray, case_count: int
    ) -> "OutOfDistributionAdjuster":
        """Return a copy that narrows new procedures' intervals if they cover too much, out of fold.

        The widening is fitted without the shrinkage, which adds variance to the same rows.
        """
        rows = np.flatnonzero(novelty.is_new_procedure[:case_count])
        if not len(rows):
            return self
        minutes = np.exp(log_minutes[rows])

        def narrow_new_procedures(narrowing: float) -> "OutOfDistributionAdjuster":
            return self.model_copy(update={"new_procedure_narrowing": float(narrowing)})

        def is_covering_too_little(narrowing: float) -> bool:
            quantiles = narrow_new_procedures(narrowing).adjust_distribution(distribution, novelty).quantiles[rows]
            is_covered = (quantiles[:, P10_INDEX] <= minutes) & (minutes <= quantiles[:, P90_INDEX])
            return bool(is_covered.mean() < NEW_PROCEDURE_COVERAGE)

        index = bisect_left(NARROWING_GRID.tolist(), True, lo=1, key=is_covering_too_little) - 1
        return narrow_new_procedures(NARROWING_GRID[index] * len(rows) / (len(rows) + NARROWING_PRIOR_CASES))

    def adjust_distribution(self, distribution: DurationDistribution, novelty: NoveltyFeatures) -> AdjustedDistribution:
        """Return a distribution with the mean and variance of the mixture of `distribution` and the fallback."""
        discrepancy = self.booking_statistics.compute_discrepancy(novelty, distribution.log_median)
        correction = (
            _build_location_features(novelty, discrepancy, distribution.log_median - self.centre) @ self.location
        )
        median = distribution.log_median + correction
        # Centring leaves the width unchanged on average over the training cases, and for a blank field.
        widening = np.exp(
            np.nan_to_num(_build_scale_features(novelty, discrepancy) - self.scale_feature_means) @ self.scale
        )
        sigma = widening * distribution.sigma
        deviations = widening[:, None] * (np.log(distribution.quantiles) - distribution.log_median[:, None])

        shrinkage_weight, is_out_of_distribution, extrapolation_score = self._compute_shrinkage(novelty, discrepancy)
        fallback_median, fallback_sigma = self._estimate_fallback(novelty, median, distribution.sigma)
        median_difference = fallback_median - median
        added_variance = (
            shrinkage_weight * fallback_sigma**2 + shrinkage_weight * (1 - shrinkage_weight) * median_difference**2
        )
        variances = (1 - shrinkage_weight[:, None]) * deviations**2 + added_variance[:, None] * NORMAL_SCORES**2
        # The narrowing was measured on training cases, so it fades for a booking outside their range or services.
        spread_factor = np.exp(-self.new_procedure_narrowing * novelty.is_new_procedure * (1 - extrapolation_score))
        variances *= spread_factor[:, None] ** 2
        log_quantiles = (median + shrinkage_weight * median_difference)[:, None] + np.sign(NORMAL_SCORES) * np.sqrt(
            variances
        )
        return AdjustedDistribution(
            quantiles=np.exp(log_quantiles).clip(max=MAX_CASE_MINUTES),
            sigma=spread_factor * np.sqrt((1 - shrinkage_weight) * sigma**2 + added_variance),
            shrinkage_weight=shrinkage_weight,
            is_out_of_distribution=is_out_of_distribution,
        )

    def _compute_shrinkage(
        self, novelty: NoveltyFeatures, discrepancy: FloatArray
    ) -> tuple[FloatArray, BoolArray, FloatArray]:
        """Return the shrinkage weight, the flag, and the highest score of the causes other than unseen text."""
        too_long_score = _clip_score((novelty.log_booked - self.booking_statistics.upper_bound) / RANGE_RAMP_WIDTH)
        too_short_score = _clip_score((self.booking_statistics.lower_bound - novelty.log_booked) / RANGE_RAMP_WIDTH)
        conflict_score = _clip_score(
            (np.abs(discrepancy) - self.booking_statistics.conflict_threshold) / CONFLICT_RAMP_WIDTH
        )
        text_score = _clip_score(
            OUT_OF_DISTRIBUTION_THRESHOLD
            + (novelty.unseen_text_fraction - self.unseen_text_threshold) / (2 * TEXT_MARGIN)
        )
        service_score = novelty.is_new_service & self.has_fixed_services

        rarity_shrinkage = (
            KNOWN_PROCEDURE_SHRINKAGE + (RANGE_SHRINKAGE - KNOWN_PROCEDURE_SHRINKAGE) * novelty.procedure_rarity
        )
        shrinkage_weights = [
            RANGE_SHRINKAGE * too_long_score,
            rarity_shrinkage * too_short_score,
            CONFLICT_SHRINKAGE * conflict_score,
            TEXT_SHRINKAGE * text_score,
            rarity_shrinkage * service_score,
            self.new_procedure_shrinkage * novelty.is_new_procedure,
            self.new_surgeon_shrinkage * novelty.is_new_surgeon,
        ]
        extrapolation_score = np.max([too_long_score, too_short_score, conflict_score, service_score], axis=0)
        is_out_of_distribution = np.maximum(extrapolation_score, text_score) >= OUT_OF_DISTRIBUTION_THRESHOLD
        return 1 - np.prod(1 - np.array(shrinkage_weights), axis=0), is_out_of_distribution, extrapolation_score

    def _estimate_fallback(
        self, novelty: NoveltyFeatures, median: FloatArray, sigma: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the fallback's log median and sigma. Without booked minutes, unseen text shifts it up to halfway to
        the prior.
        """
        booking_median, booking_sigma = self.booking_statistics.estimate_from_booking(novelty.log_booked)
        prior_shift = novelty.unseen_text_fraction**2 * (novelty.log_prior_minutes - median) / 2
        unbooked_sigma = np.sqrt(sigma**2 + UNBOOKED_SIGMA**2 + prior_shift**2)
        is_booked = np.isfinite(novelty.log_booked)
        return (
            np.where(is_booked, booking_median, median + prior_shift),
            np.where(is_booked, np.maximum(booking_sigma, sigma), unbooked_sigma),
        )


def _clip_score(values: FloatArray) -> FloatArray:
    return np.nan_to_num(values).clip(0, 1)


def _build_location_features(
    novelty: NoveltyFeatures, discrepancy: FloatArray, centred_median: FloatArray
) -> FloatArray:
    """Return, for each rarity, its products with a constant, the booking discrepancy and the centred median."""
    directions = np.column_stack([np.ones(len(discrepancy)), discrepancy.clip(-1, 1), centred_median.clip(-1.5, 1.5)])
    rarities = (novelty.unseen_text_fraction, novelty.procedure_rarity**2, novelty.surgeon_rarity**2)
    return np.hstack([directions * rarity[:, None] for rarity in rarities])


def _build_scale_features(novelty: NoveltyFeatures, discrepancy: FloatArray) -> FloatArray:
    """Return the two novelty flags followed by the other widening features. Those of a blank field are NaN."""

    def mask_blank_procedure(values: FloatArray | BoolArray) -> FloatArray:
        return np.where(novelty.has_procedure, values, np.nan)

    def mask_blank_surgeon(values: FloatArray | BoolArray) -> FloatArray:
        return np.where(novelty.has_surgeon, values, np.nan)

    return np.column_stack(
        [
            mask_blank_procedure(novelty.is_new_procedure),
            mask_blank_surgeon(novelty.is_new_surgeon),
            mask_blank_procedure(novelty.unseen_text_fraction),
            mask_blank_procedure(novelty.procedure_rarity),
            mask_blank_surgeon(novelty.surgeon_rarity),
            np.where(np.isfinite(novelty.log_booked), np.abs(discrepancy).clip(max=1), np.nan),
        ]
    )


def _fit_widening(features: FloatArray, absolute_errors: FloatArray) -> FloatArray:
    """Fit the widening coefficients, clipped at zero so that novelty never narrows an estimate."""
    ones = np.ones(len(absolute_errors))
    with_constant = fit_scale_regression(np.column_stack([ones, features]), absolute_errors + 1e-3, ones)
    scale = with_constant[1:].clip(min=0)
    novelty_columns = slice(2)
    scale[novelty_columns] += NOVELTY_WIDENING
    return scale
