"""Encodes booking features as matrices, with columns learned from the training bookings."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.sparse import csr_array
from scipy.special import ndtri

from orcast.common.arrays import FloatArray
from orcast.models.codes.terms import MIN_PATIENTS, TEXT_CACHE_SIZE, hash_term, index_term_hashes
from orcast.models.preop.features import (
    BASE_MODEL_FEATURE,
    BOOKED_FEATURE,
    BookingFeatures,
    FeatureValue,
    ProcedurePair,
    extract_terms,
    iter_categorical_features,
)
from orcast.models.storage.serialization import StoredArray, StoredComponent

MAX_TERMS = 60_000
MAX_NUMERIC_FEATURES = 120
ANCHOR_FEATURES = (BOOKED_FEATURE, BASE_MODEL_FEATURE)  # features that are duration estimates
TYPICAL_MINUTES = 120  # the reference duration by which minutes are normalized
KNOT_LEVELS = np.linspace(0.01, 0.99, 50)  # the quantile levels at which normal scores are stored

TermName = tuple[str, str, str]  # field, view and term


@dataclass(frozen=True, slots=True)
class FeatureMatrix:
    """Encoded bookings. `numbers` are normal scores, which bound outliers. Missing numbers and anchors are NaN."""

    terms: csr_array
    numbers: FloatArray
    anchors: FloatArray
    coverage: FloatArray  # per field: the fraction of its content that the model recognises

    @property
    def is_unbooked(self) -> NDArray[np.bool_]:
        """A mask of the rows that have no scheduled minutes."""
        return np.isnan(self.anchors[:, ANCHOR_FEATURES.index(BOOKED_FEATURE)])

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> "FeatureMatrix":
        return FeatureMatrix(self.terms[rows], self.numbers[rows], self.anchors[rows], self.coverage[rows])


class FeatureEncoder(StoredComponent):
    """Maps terms and numeric features to the columns of a `FeatureMatrix`."""

    fields: list[str]  # numeric fields first
    knots: list[StoredArray]  # per numeric feature: quantiles and their normal scores
    blocks: list[tuple[str, str]]  # field and view
    term_hashes: Annotated[StoredArray, Field(alias="keys")]
    block_indices: Annotated[StoredArray, Field(alias="block_of")]  # per term: its index in `blocks`
    patient_counts: Annotated[StoredArray, Field(alias="patients")]  # per term
    # The base model's fitted variance of each block.
    base_variances: Annotated[dict[str, float], Field(alias="inherited")] = Field(default_factory=dict)

    @classmethod
    def fit(
        cls, rows: Sequence[BookingFeatures], patients: Sequence[str], base_variances: dict[str, float]
    ) -> "FeatureEncoder":
        numbers = _collect_common_numbers(rows)
        terms = _count_common_terms(rows, patients)
        blocks = sorted({(name, view) for name, view, _ in terms})
        block_indices = {block: index for index, block in enumerate(blocks)}
        term_fields = [name for name, _ in blocks]
        return cls(
            fields=list(dict.fromkeys([*numbers, *term_fields])),
            knots=[_compute_knots(values) for values in numbers.values()],
            blocks=blocks,
            term_hashes=np.array([hash_term("\n".join(term)) for term in terms], np.int64),
            block_indices=np.array([block_indices[name, view] for name, view, _ in terms], np.int32),
            patient_counts=np.array(list(terms.values()), np.int32),
            base_variances=base_variances,
        )

    @cached_property
    def _value_encoder(self) -> Callable[[str, FeatureValue | ProcedurePair], tuple[list[int], list[float], float]]:
        return lru_cache(maxsize=4 * TEXT_CACHE_SIZE)(partial(_encode_value, index_term_hashes(self.term_hashes)))

    @cached_property
    def field_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.fields)}

    def mask_views(self, *views: str) -> NDArray[np.bool_]:
        """Return a mask of the term columns that belong to any of `views`."""
        return np.array([view in views for _, view in self.blocks], bool)[self.block_indices]

    def mask_block(self, field: str, view: str) -> NDArray[np.bool_]:
        """Return a mask of the term columns that belong to `view` of `field`."""
        return np.array([block == (field, view) for block in self.blocks], bool)[self.block_indices]

    def transform(self, rows: Sequence[BookingFeatures]) -> FeatureMatrix:
        terms, coverage = self._encode_terms(rows)
        numbers, anchors = self._encode_numbers(rows)
        numeric_coverage = coverage[:, : len(self.knots)]
        numeric_coverage[~np.isnan(numbers)] = 1
        return FeatureMatrix(terms, numbers, anchors, coverage)

    def _encode_terms(self, rows: Sequence[BookingFeatures]) -> tuple[csr_array, FloatArray]:
        """Return the term weights, and the fraction of each field's terms that occurred in training."""
        coverage = np.zeros((len(rows), len(self.fields)))
        columns = array("i")
        weights = array("d")
        row_ends = [0]
        for row, features in enumerate(rows):
            for name, value in iter_categorical_features(features):
                term_columns, term_weights, known_fraction = self._value_encoder(name, value)
                columns.fromlist(term_columns)
                weights.fromlist(term_weights)
                if known_fraction:
                    coverage[row, self.field_indices[name]] = known_fraction
            row_ends.append(len(columns))
        parts = np.asarray(weights), np.asarray(columns), np.array(row_ends, np.int32)
        return csr_array(parts, shape=(len(rows), len(self.term_hashes))), coverage

    def _encode_numbers(self, rows: Sequence[BookingFeatures]) -> tuple[FloatArray, FloatArray]:
        """Return the numeric features as normal scores, and the anchors in minutes."""
        raw_values = np.full((len(rows), len(self.fields)), np.nan)
        for row, features in enumerate(rows):
            for name, value in features.items():
                if isinstance(value, float) and name in self.field_indices:
                    raw_values[row, self.field_indices[name]] = value
        numbers = np.empty((len(rows), len(self.knots)))
        anchors = np.full((len(rows), len(ANCHOR_FEATURES)), np.nan)
        for index, (values, scores) in enumerate(self.knots):
            name = self.fields[index]
            column_values = raw_values[:, index]
            numbers[:, index] = np.where(np.isnan(column_values), np.nan, np.interp(column_values, values, scores))
            if name in ANCHOR_FEATURES:
                anchors[:, ANCHOR_FEATURES.index(name)] = column_values.clip(values[0] / 2, values[-1] * 2)
        return numbers, anchors


def _collect_common_numbers(rows: Sequence[BookingFeatures]) -> dict[str, list[float]]:
    """Return the values of each sufficiently frequent numeric feature: anchors first, then by frequency."""
    values = defaultdict[str, list[float]](list)
    for features in rows:
        for name, value in features.items():
            if isinstance(value, float):
                values[name].append(value)
    names = [name for name in values if len(values[name]) >= MIN_PATIENTS]
    names.sort(key=lambda name: (name not in ANCHOR_FEATURES, -len(values[name]), name))
    return {name: values[name] for name in names[:MAX_NUMERIC_FEATURES]}


def _count_common_terms(rows: Sequence[BookingFeatures], patients: Sequence[str]) -> dict[TermName, int]:
    """Return the patient count of each sufficiently frequent term, in descending order."""
    by_patient = defaultdict[str, list[BookingFeatures]](list)
    for features, patient in zip(rows, patients, strict=True):
        by_patient[patient].append(features)
    value_counts = Counter[tuple[str, FeatureValue | ProcedurePair]]()
    for bookings in by_patient.values():
        distinct = dict.fromkeys(
            named_value for features in bookings for named_value in iter_categorical_features(features)
        )
        value_counts.update(distinct.keys())
    term_counts = Counter[TermName]()
    for (name, value), count in value_counts.items():
        for view, term in extract_terms(name, value):
            term_counts[name, view, term] += count
    common_terms = []
    for (name, view, term), count in term_counts.most_common():
        if count >= _get_min_patients(name, view):
            common_terms.append(((name, view, term), count))
    return dict(common_terms[:MAX_TERMS])


def _encode_value(
    columns: dict[int, int], name: str, value: FeatureValue | ProcedurePair
) -> tuple[list[int], list[float], float]:
    """Return the columns and weights of the known terms of `value`, and the fraction of its terms that are known."""
    terms = extract_terms(name, value)
    weighted_columns = [
        (columns.get(hash_term(f"{name}\n{view}\n{term}")), weight) for (view, term), weight in terms.items()
    ]
    weights_by_column = {column: weight for column, weight in weighted_columns if column is not None}
    return list(weights_by_column), list(weights_by_column.values()), len(weights_by_column) / max(len(terms), 1)


def _get_min_patients(name: str, view: str) -> int:
    """Return how many patients must share a term. This excludes names and record numbers in attributes."""
    if name == "note":
        return MIN_PATIENTS
    if name in ("procedure", "diagnosis") and view != "paired":
        return 1
    return 2


def _compute_knots(values: list[float]) -> FloatArray:
    """Return two rows: the distinct quantiles of `values`, and the mean normal score of each."""
    distinct, inverse = np.unique(np.quantile(values, KNOT_LEVELS), return_inverse=True)
    scores = np.bincount(inverse, ndtri(KNOT_LEVELS)) / np.bincount(inverse)
    return np.array([distinct, scores])
