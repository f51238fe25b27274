"""Training rows and their folds.

Every component has one member per fold, trained without that fold's patients. The cases are followed by augmented rows:
copies of bookings with fields dropped, from which the model learns the effect of missing data.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orcast.charts.history import PastCase
from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.preop.features import ATTRIBUTE_PREFIX, BOOKED_FEATURE, CATEGORICAL_FIELDS, TEXT_FIELDS
from orcast.schemas.records import CaseRecord

FOLD_COUNT = 5
CHUNK_ROWS = 1_000
NONLINEAR_AUGMENTED_WEIGHT = 0.15  # the total weight of augmented rows relative to cases, for networks and forests

MIN_AUGMENTED_ROWS = 600
MAX_AUGMENTED_ROWS = 10_000
FIELD_DROPOUT_RATES = (0, 0, 0, 0.1, 0.3, 0.6, 0.9, 1)  # each augmented row samples one rate
KEEP_PROCEDURE_PROBABILITY = 0.15  # overrides every other dropout of the procedure
OPTIONAL_FIELDS = (*TEXT_FIELDS, *CATEGORICAL_FIELDS, BOOKED_FEATURE, "scheduled_start", "last_case", "procedure_codes")
BLANK_VALUES: dict[str, Any] = dict.fromkeys(OPTIONAL_FIELDS) | {"procedure_codes": []}


@dataclass(frozen=True, slots=True)
class FoldAssignment:
    """The fold of each training row. The first `case_count` rows are cases, and the rest are augmented rows."""

    row_folds: IndexArray
    case_count: int

    def build_row_weights(self, augmented_row_weight: float) -> FloatArray:
        """Return 1 for each case and `augmented_row_weight` for each augmented row."""
        weights = np.full(len(self.row_folds), augmented_row_weight, dtype=float)
        weights[: self.case_count] = 1
        return weights

    def build_fold_weights(self, augmented_weight: float) -> FloatArray:
        """Return (rows, folds) weights, with zero where a row is held out.

        The augmented rows together weigh `augmented_weight` times as much as the cases.
        """
        augmented_count = len(self.row_folds) - self.case_count
        weights = self.build_row_weights(augmented_weight * self.case_count / augmented_count)
        fold_numbers = np.arange(self.row_folds.max() + 1)
        is_held_out = self.row_folds[:, None] == fold_numbers
        return np.where(is_held_out, 0.0, weights[:, None])

    def split_chunks(self) -> list[tuple[slice, IndexArray]]:
        """Return (row slice, row folds) for each chunk of `CHUNK_ROWS` rows."""
        return [
            (slice(start, start + CHUNK_ROWS), self.row_folds[start : start + CHUNK_ROWS])
            for start in range(0, len(self.row_folds), CHUNK_ROWS)
        ]


def combine_fold_predictions(predictions: FloatArray, row_folds: IndexArray | None) -> FloatArray:
    """Reduce (rows, members, ...) to the out-of-fold member, or to the members' mean if `row_folds` is None."""
    return predictions.mean(axis=1) if row_folds is None else predictions[np.arange(len(row_folds)), row_folds]


def drop_fields(booking: CaseRecord, fields: Collection[str]) -> CaseRecord:
    """Return a copy of `booking` in which `fields` are blank."""
    attributes = {name: value for name, value in booking.attributes.items() if ATTRIBUTE_PREFIX + name not in fields}
    blanks = {name: blank for name, blank in BLANK_VALUES.items() if name in fields}
    return booking.model_copy(update={**blanks, "attributes": attributes})


def build_training_rows(
    cases: Sequence[PastCase], rng: np.random.Generator
) -> tuple[list[CaseRecord], IndexArray, FoldAssignment]:
    """Return the bookings followed by augmented copies, each row's case index, and the folds by patient."""
    case_folds = _assign_patient_folds(cases, rng)
    augmented_count = np.clip(len(cases) // 2, MIN_AUGMENTED_ROWS, MAX_AUGMENTED_ROWS)
    augmented_sources = np.resize(rng.permutation(len(cases)), augmented_count)
    bookings = [case.booking for case in cases]
    bookings += [_drop_random_fields(cases[row].booking, rng) for row in augmented_sources]
    case_indices = np.concatenate([np.arange(len(cases)), augmented_sources])
    return bookings, case_indices, FoldAssignment(case_folds[case_indices], len(cases))


def _assign_patient_folds(cases: Sequence[PastCase], rng: np.random.Generator) -> IndexArray:
    patients, groups = np.unique([case.patient for case in cases], return_inverse=True)
    if len(patients) < FOLD_COUNT:
        # A constant patient key, such as "unknown", carries no grouping information.
        groups = np.arange(len(cases))
    group_folds: IndexArray = rng.permutation(groups.max() + 1) % FOLD_COUNT
    return group_folds[groups]


def _drop_random_fields(booking: CaseRecord, rng: np.random.Generator) -> CaseRecord:
    """Drop a random subset of the fields of `booking`, ranging from none to all."""
    dropout_rate = rng.choice(FIELD_DROPOUT_RATES)
    attributes = [ATTRIBUTE_PREFIX + name for name in sorted(booking.attributes)]
    fields = [*OPTIONAL_FIELDS, *attributes]
    dropped_fields = {name for name, draw in zip(fields, rng.random(len(fields)), strict=True) if draw < dropout_rate}
    # Related fields also go missing together.
    for block, probability in (([BOOKED_FEATURE], 0.5), (attributes, 0.3), (["procedure"], 0.2), (TEXT_FIELDS, 0.1)):
        if rng.random() < probability:
            dropped_fields.update(block)
    if rng.random() < KEEP_PROCEDURE_PROBABILITY:
        dropped_fields.discard("procedure")
    return drop_fields(booking, dropped_fields)
