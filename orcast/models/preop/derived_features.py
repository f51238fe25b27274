"""Features derived from training data: predicted codes, staff experience and per-procedure duration statistics."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from orcast.charts.chart import END_OF_TIME
from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray
from orcast.common.time import DAY
from orcast.models.codes.model import CodeModel
from orcast.models.codes.queries import CodeQuery, sort_primary_first
from orcast.models.codes.ranker import CodingExample, Ranking
from orcast.models.codes.terms import hash_term
from orcast.models.preop.cross_fitting import FoldAssignment
from orcast.models.preop.feature_matrix import FeatureEncoder, FeatureMatrix
from orcast.models.preop.features import (
    ATTRIBUTE_PREFIX,
    BOOKED_FEATURE,
    NOTE_ATTRIBUTE_PREFIX,
    STAFF_FIELDS,
    BookingFeatures,
)
from orcast.models.storage.serialization import StoredArray, StoredComponent

MIN_CODED_CASES = 20
MAX_PREDICTED_CODES = 3
MIN_CODE_PROBABILITY = 0.05
AGE_FEATURES = [ATTRIBUTE_PREFIX + name for name in ("age", "patient_age", "leeftijd", "alter", "edad", "note_age")]

PROCEDURE_FEATURE_COUNT = 4
# Pseudo-counts that shrink a procedure's mean, variance and skew towards their pooled values.
MEAN_PRIOR_CASES = 2
VARIANCE_PRIOR_CASES = 5
SKEW_PRIOR_CASES = 15

MAX_EXPERIENCE_CASES = 200
VOLUME_WINDOW_SECONDS = 365 * DAY
_STAFF_FEATURE_NAMES = {role: (f"{role}.experience", f"{role}.recent_volume") for role in STAFF_FIELDS}

StaffStatistics = dict[str, tuple[float, float]]  # by role: experience and recent volume


def build_code_query(features: BookingFeatures) -> CodeQuery:
    context = {name: features.get(name) for name in ("note", "diagnosis", "surgeon", BOOKED_FEATURE)}
    context["case_type"] = " ".join(str(features[name]) for name in ("service", "urgency") if name in features)
    context["age"] = next((value for name, value in features.items() if name.lower() in AGE_FEATURES), None)
    text = str(features.get("procedure") or features.get(NOTE_ATTRIBUTE_PREFIX + "plan") or "")
    nonempty_context = {
        name: value for name, value in context.items() if value != "" and isinstance(value, str | float)
    }
    return CodeQuery(text, nonempty_context)


def fit_code_model(
    cases: Sequence[PastCase],
    rows: Sequence[BookingFeatures],
    folds: FoldAssignment,
    relative_values: Mapping[str, float],
    seed: int,
    quick: bool,
) -> tuple[CodeModel | None, list[Ranking]]:
    """Return the code model, or None with too few coded cases, and the out-of-fold ranking of each of `rows`.

    Codes are often assigned after surgery, so the labels come from each case's final booking.
    """
    labels = []
    for case in cases:
        final_booking = case.chart.get_booking(END_OF_TIME) or case.booking
        labels.append(sort_primary_first(final_booking.procedure_codes, relative_values))
    if sum(1 for codes in labels if codes) < MIN_CODED_CASES:
        return None, [[] for _ in rows]
    examples = []
    for row, (features, fold) in enumerate(zip(rows, folds.row_folds.tolist(), strict=True)):
        if row < folds.case_count:
            examples.append(CodingExample(build_code_query(features), labels[row] or None, cases[row].patient, fold))
        else:  # an augmented row is ranked but not trained on
            examples.append(CodingExample(build_code_query(features), None, "", fold))
    return CodeModel.fit(examples, seed=seed, quick=quick)


def rank_primary_codes(model: CodeModel | None, rows: Sequence[BookingFeatures]) -> list[Ranking]:
    """Return each booking's ranking of primary codes, which is empty for a booking with no text."""
    if model is None:
        return [[] for _ in rows]
    rankings = model.primary.rank_codes([build_code_query(features) for features in rows])
    return [ranking if has_text(features) else [] for features, ranking in zip(rows, rankings, strict=True)]


def has_text(features: BookingFeatures) -> bool:
    return any(name in features for name in ("procedure", "diagnosis", "note", NOTE_ATTRIBUTE_PREFIX + "plan"))


def build_code_features(ranking: Ranking) -> BookingFeatures:
    top_codes = tuple(
        (code, round(probability, 3))
        for code, probability in ranking[:MAX_PREDICTED_CODES]
        if probability >= MIN_CODE_PROBABILITY
    )
    return {"predicted_codes": top_codes} if top_codes else {}


class ProcedureStatistics(StoredComponent):
    """The moments of each procedure's log minutes.

    They inform the intraoperative forecast once a case exceeds its preoperative estimate.
    """

    centre: float
    columns: StoredArray  # the procedures' term columns in a `FeatureMatrix`
    # Per procedure: the sums of centred log minutes to the powers 0 to 3.
    power_sums: Annotated[StoredArray, Field(alias="sums")]
    pooled_variance: Annotated[float, Field(alias="usual_variance")]  # within procedures

    @classmethod
    def fit(
        cls,
        feature_encoder: FeatureEncoder,
        matrix: FeatureMatrix,
        log_minutes: FloatArray,
        log_median: FloatArray,
        folds: FoldAssignment,
    ) -> tuple["ProcedureStatistics", FloatArray]:
        """Return the statistics, and the out-of-fold features of the training rows."""
        centre = float(log_minutes[: folds.case_count].mean())
        powers = (log_minutes[:, None] - centre) ** np.arange(4)
        powers[folds.case_count :] = 0  # exclude augmented rows
        columns = np.flatnonzero(feature_encoder.mask_block("procedure", "whole"))
        procedures = matrix.terms[:, columns]
        sums = procedures.T @ powers
        count, _, squares, _ = _compute_central_moments(sums)
        pooled_variance = (squares.sum() + 0.1) / (np.maximum(count - 1, 0).sum() + 1)
        statistics = cls(centre=centre, columns=columns, power_sums=sums, pooled_variance=pooled_variance)

        out_of_fold_sums = np.empty_like(powers)
        for fold in np.unique(folds.row_folds):
            in_fold = folds.row_folds == fold
            out_of_fold_sums[in_fold] = procedures[in_fold] @ (procedures[~in_fold].T @ powers[~in_fold])
        return statistics, statistics._build_features_from_sums(out_of_fold_sums, log_median)

    def build_features(self, matrix: FeatureMatrix, log_median: FloatArray) -> FloatArray:
        """Return `PROCEDURE_FEATURE_COUNT` columns, which are constant for a new or missing procedure."""
        return self._build_features_from_sums(matrix.terms[:, self.columns] @ self.power_sums, log_median)

    def _build_features_from_sums(self, sums: FloatArray, log_median: FloatArray) -> FloatArray:
        count, mean, squares, cubes = _compute_central_moments(sums)
        degrees_of_freedom = np.maximum(count - 1, 0)
        variance = (squares + VARIANCE_PRIOR_CASES * self.pooled_variance) / (degrees_of_freedom + VARIANCE_PRIOR_CASES)
        skew = cubes / variance**1.5 / (count + SKEW_PRIOR_CASES)
        mean_difference = (self.centre + mean - log_median) * count / (count + MEAN_PRIOR_CASES)
        # The factors scale the features to similar magnitudes.
        features = [np.log1p(count) / 3 - 1, 3 * mean_difference, np.log(variance / self.pooled_variance), skew]
        return np.column_stack(features).clip(-2, 2)


def _compute_central_moments(sums: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Convert power `sums` to the count, the mean, and the sums of squared and cubed deviations."""
    count, total, squares, cubes = sums.T
    mean = total / np.maximum(count, 1)
    return count, mean, np.maximum(squares - mean * total, 0), cubes - 3 * mean * squares + 2 * mean**2 * total


class StaffExperienceFeatures(StoredComponent):
    """Each person's case count and fraction of the last year's cases, at the end of the training data.

    These features also describe a surgeon or anaesthetist whose id is unknown to the model.
    """

    people: dict[int, tuple[float, float]]

    @classmethod
    def fit(
        cls, rows: Sequence[BookingFeatures], start_times: Sequence[float]
    ) -> tuple["StaffExperienceFeatures", list[StaffStatistics]]:
        """Return the final statistics, and those of each case's staff as of its start time."""
        order = sorted(range(len(rows)), key=start_times.__getitem__)
        # Staff who appear in the first tenth of the data are assumed to be experienced.
        first_tenth = order[: len(rows) // 10]
        total_counts = Counter(
            {person: MAX_EXPERIENCE_CASES for row in first_tenth for person in _hash_staff(rows[row]).values()}
        )
        window = deque[int]()  # the rows of the last year
        recent_counts = Counter[int]()  # each person's cases in `window`

        def get_statistics(person: int) -> tuple[float, float]:
            return min(total_counts[person], MAX_EXPERIENCE_CASES), recent_counts[person] / max(len(window), 1)

        statistics_by_case: list[StaffStatistics] = [{} for _ in rows]
        for row in order:
            while window and start_times[window[0]] < start_times[row] - VOLUME_WINDOW_SECONDS:
                recent_counts.subtract(_hash_staff(rows[window.popleft()]).values())
            people = _hash_staff(rows[row])
            statistics_by_case[row] = {role: get_statistics(person) for role, person in people.items()}
            total_counts.update(people.values())
            recent_counts.update(people.values())
            window.append(row)
        return cls(people={person: get_statistics(person) for person in sorted(total_counts)}), statistics_by_case

    def has_person(self, role: str, person: str) -> bool:
        return _hash_staff({role: person})[role] in self.people

    def build_features(self, features: BookingFeatures, statistics: StaffStatistics | None = None) -> BookingFeatures:
        """Return the booking's staff features, from `statistics` or else as of the end of the training data."""
        staff_features: BookingFeatures = {}
        for role, person in _hash_staff(features).items():
            experience, volume = statistics[role] if statistics else self.people.get(person, (0.0, 0.0))
            experience_name, volume_name = _STAFF_FEATURE_NAMES[role]
            staff_features[experience_name] = float(experience)
            staff_features[volume_name] = volume
        return staff_features


def _hash_staff(features: BookingFeatures) -> dict[str, int]:
    return {role: hash_term(f"{role} {features[role]}") for role in STAFF_FIELDS if role in features}
