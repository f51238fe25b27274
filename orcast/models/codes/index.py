"""A term-by-code count index, which retrieves a query's candidate codes and computes their features."""

from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array, diags_array

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.codes.queries import CONTEXT_VIEWS, TEXT_VIEWS, TermBags
from orcast.models.storage.serialization import StoredArray, StoredComponent, StoredSparseArray

CANDIDATE_COUNT = 32
# Code systems list similar procedures together, so scores are also averaged over neighbours in sorted order.
NEIGHBOURHOOD_RADII = (2, 8, 40)
_RETRIEVAL_RADIUS = 8
SMOOTHING = 2.0


def scale_matrix(matrix: csr_array, *, rows: FloatArray | None = None, columns: FloatArray | None = None) -> csr_array:
    data = matrix.data if rows is None else matrix.data * rows.repeat(np.diff(matrix.indptr))
    data = data if columns is None else data * columns[matrix.indices]
    return csr_array((data, matrix.indices, matrix.indptr), shape=matrix.shape)


def _compute_reciprocal(totals: FloatArray) -> FloatArray:
    return 1 / np.maximum(totals, 1e-9)


class ViewWeights:
    """One view's counts under several weightings. Each matrix is (terms, codes)."""

    def __init__(self, counts: csr_array, case_counts: FloatArray) -> None:
        self.max_idf = np.log(len(case_counts) + 2.0)
        self.idf = np.log((len(case_counts) + 2) / (np.diff(counts.indptr) + 1))
        self.presence = counts.sign()
        weighted = scale_matrix(counts, rows=self.idf)
        self.centroid = scale_matrix(weighted, columns=_compute_reciprocal(np.sqrt(weighted.power(2).sum(axis=0))))
        self.term_fractions = scale_matrix(weighted, columns=_compute_reciprocal(weighted.sum(axis=0)))
        self.code_probabilities = scale_matrix(counts, rows=1 / (counts.sum(axis=1) + 1))

    def weight_terms(self, bag: csr_array, sizes: FloatArray, power: int) -> csr_array:
        """Return IDF-weighted rows with unit `power`-norm. Unknown terms count towards the norm."""
        norm = bag @ self.idf**power + (sizes - np.diff(bag.indptr)) * self.max_idf**power
        return scale_matrix(bag, rows=_compute_reciprocal(norm ** (1 / power)), columns=self.idf)


class CodeIndex(StoredComponent):
    """Training statistics of each code: its case count, its term counts in each view, and stem synonyms."""

    counts: dict[str, StoredSparseArray]  # (terms, codes) per view
    case_counts: Annotated[StoredArray, Field(alias="cases")]
    synonyms: StoredSparseArray  # (stems, stems)

    @classmethod
    def fit(cls, bags: TermBags, labels: csr_array) -> "CodeIndex":
        counts = {view: csr_array(bag.T @ labels) for view, bag in bags.terms.items()}
        return cls(counts=counts, case_counts=labels.sum(axis=0), synonyms=_learn_synonyms(bags.terms["stem"], labels))

    @cached_property
    def _views(self) -> dict[str, ViewWeights]:
        return {view: ViewWeights(self.counts[view], self.case_counts) for view in TEXT_VIEWS}

    @cached_property
    def _lifts(self) -> dict[str, tuple[csr_array, FloatArray, FloatArray]]:
        """Naive Bayes terms by context view: the log lift per term and code, known terms, and the per-term penalty."""
        lifts = {}
        for view, counts in self.counts.items():
            if view not in TEXT_VIEWS:
                totals = counts.sum(axis=1)
                lift = scale_matrix(
                    counts, rows=self.case_counts.sum() * _compute_reciprocal(totals) / SMOOTHING
                ).log1p()
                lifts[view] = lift, np.sign(totals), np.log1p(self.case_counts / SMOOTHING)
        return lifts

    @cached_property
    def _synonym_presence(self) -> csr_array:
        return (self.synonyms @ self._views["stem"].presence).minimum(1)

    def retrieve_candidates(self, bags: TermBags) -> tuple[IndexArray, FloatArray]:
        """Return candidate code indices, shaped (queries, candidates), and their features.

        The first feature is the retrieval score. Saved scorers depend on the order of the features.
        """
        cosines = {name: self._compute_cosines(name, bags) for name in TEXT_VIEWS}
        query_coverage, code_coverage = self._compute_synonym_coverage(bags)
        lifts = self._compute_mean_lifts(bags)
        text_scores = (
            cosines["gram"] + cosines["start"] + cosines["outline"] + (query_coverage + code_coverage) / 2
        ) / 4
        neighbour_scores = {radius: _average_neighbours(text_scores, radius) for radius in NEIGHBOURHOOD_RADII}
        context_scores = sum(lift for name, lift in lifts.items() if name in CONTEXT_VIEWS)
        prior = np.log(self.case_counts + 1e-9) + context_scores
        retrieval_scores = text_scores + neighbour_scores[_RETRIEVAL_RADIUS] / 2 + 0.01 * prior + cosines["whole"] / 10
        retrieval_scores[:, self.case_counts == 0] = -1
        candidate_count = min(CANDIDATE_COUNT, len(self.case_counts))
        codes = np.sort(np.argpartition(-retrieval_scores, candidate_count - 1, axis=1)[:, :candidate_count])

        score_matrices = [
            retrieval_scores,
            *cosines.values(),
            query_coverage,
            code_coverage,
            *neighbour_scores.values(),
        ]
        score_matrices += [lift / 4 for lift in lifts.values()]
        features = [np.take_along_axis(scores, codes, axis=1) for scores in score_matrices]
        features += self._compute_overlaps(bags, codes)
        margins = [feature - feature.max(axis=1, keepdims=True) for feature in features]
        return codes, np.stack(features + margins + self._compute_size_features(bags, codes), axis=-1)

    def _compute_cosines(self, name: str, bags: TermBags) -> FloatArray:
        view = self._views[name]
        return np.asarray((view.weight_terms(bags.terms[name], bags.sizes[name], 2) @ view.centroid).toarray())

    def _compute_synonym_coverage(self, bags: TermBags) -> tuple[FloatArray, FloatArray]:
        """Return the fraction of the query that each code covers, and the reverse, counting synonyms as matches."""
        view = self._views["stem"]
        stems = bags.terms["stem"]
        query_values = view.weight_terms(stems, bags.sizes["stem"], 1) @ self._synonym_presence
        code_values = (stems @ self.synonyms).minimum(1) @ view.term_fractions
        return query_values.toarray(), code_values.toarray()

    def _compute_mean_lifts(self, bags: TermBags) -> dict[str, FloatArray]:
        means = {}
        for name, (lift, is_known, penalty) in self._lifts.items():
            terms = (bags.terms[name] @ is_known)[:, None]
            means[name] = ((bags.terms[name] @ lift).toarray() - terms * penalty) / np.maximum(terms, 1)
        return means

    def _compute_overlaps(self, bags: TermBags, codes: IndexArray) -> list[FloatArray]:
        def select_candidates(scores: csr_array) -> FloatArray:
            return np.take_along_axis(scores.toarray(), codes, axis=1)

        overlaps = []
        for name, view in self._views.items():
            bag = bags.terms[name]
            query_weights = view.weight_terms(bag, bags.sizes[name], 1)
            if name in ("word", "stem", "start", "number"):
                overlaps += [
                    select_candidates(query_weights @ view.presence),
                    select_candidates(bag @ view.term_fractions),
                ]
            if name in ("word", "pair", "whole"):
                overlaps.append(np.sqrt(select_candidates(query_weights @ view.code_probabilities)))
        return overlaps

    def _compute_size_features(self, bags: TermBags, codes: IndexArray) -> list[FloatArray]:
        """Return scaled counts: each candidate's cases and numeric terms, and the query's words and numeric terms."""
        number_counts = self._views["number"].presence.sum(axis=0).clip(max=2)
        code_values = [np.log1p(self.case_counts[codes]) / 3, number_counts[codes] / 2]
        query_values = [
            np.log1p(bags.sizes[name])[:, None].repeat(codes.shape[1], 1) / 3 for name in ("word", "number")
        ]
        return code_values + query_values


def _average_neighbours(scores: FloatArray, radius: int) -> FloatArray:
    """Return the mean score of the codes within `radius` of each code in sorted order, excluding itself."""
    totals: FloatArray = np.pad(scores, ((0, 0), (radius + 1, radius))).cumsum(axis=1)
    return (totals[:, 2 * radius + 1 :] - totals[:, : -2 * radius - 1] - scores) / (2 * radius)


def _learn_synonyms(stems: csr_array, labels: csr_array) -> csr_array:
    """Return stem similarities, from substitutions between texts of the same code or of adjacent codes."""
    cases, codes = labels.nonzero()
    cases = cases[np.argsort(codes, kind="stable")]
    codes = np.sort(codes)
    substitution_counts = csr_array((stems.shape[1],) * 2)
    unmatched_counts = np.zeros(stems.shape[1])
    for step in (1, 2, 3):
        first = stems[cases[:-step]]
        second = stems[cases[step:]]
        shared = first * second
        weight = np.where(codes[:-step] == codes[step:], 1.0, 0.3)
        only_first = scale_matrix(first - shared, rows=weight)
        only_second = second - shared
        substitution_counts += only_first.T @ only_second
        unmatched_counts += only_first.sum(axis=0) + only_second.T @ weight
    scale = 1 / np.sqrt(unmatched_counts + 3)
    similarity = scale_matrix(csr_array(substitution_counts + substitution_counts.T), rows=scale, columns=scale)
    return csr_array(2 * similarity * (similarity > 0.08) + diags_array(np.ones(len(unmatched_counts))))
