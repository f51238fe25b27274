"""Queries to the code model, and their encoding as bags of terms. A view is one way of extracting terms."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.codes.terms import (
    MIN_PATIENTS,
    TEXT_CACHE_SIZE,
    build_incidence_matrix,
    extract_ngrams,
    hash_term,
    index_term_hashes,
    normalize_text,
    tokenize_text,
)
from orcast.models.storage.serialization import StoredArray, StoredComponent

# Views of the procedure text. `stem` and `outline` match a word with its abbreviations.
TEXT_VIEWS = ("gram", "word", "stem", "start", "outline", "pair", "number", "whole")
# Views of the other fields, whose terms are treated as independent evidence.
CONTEXT_VIEWS = ("note", "diagnosis", "surgeon", "case_type", "age", "scheduled_minutes", "primary")

MAX_TERMS = 50_000  # per view

QueryField = tuple[str, str | float]


@dataclass(frozen=True, slots=True)
class CodeQuery:
    """A procedure's text, and context values keyed by the names in `CONTEXT_VIEWS`."""

    text: str
    context: Mapping[str, str | float] = field(default_factory=dict)


def extract_text_terms(text: str) -> dict[str, list[str]]:
    tokens = tokenize_text(text)
    alphabetic_tokens = [token for token in tokens if token.isalpha()]
    return {
        "gram": extract_ngrams(tokens, 3, 4),
        "word": tokens,
        "stem": [word[:4] for word in alphabetic_tokens],
        "start": [word[:3] for word in alphabetic_tokens],
        "outline": list(chain.from_iterable(map(_extract_skip_grams, alphabetic_tokens))),
        "pair": [f"{first[:3]} {second[:3]}" for first, second in pairwise(tokens)],
        "number": [token.removesuffix(".0") for token in tokens if not token.isalpha()],
        "whole": [" ".join(tokens)] if tokens else [],
        # Used only by models of release 0.1.0: the source's style, from the first word and the letter case.
        "opening": [*tokens[:1], str(text.isupper())] if tokens else [],
    }


def extract_context_terms(name: str, value: str | float) -> list[str]:
    if isinstance(value, str):
        return tokenize_text(value) if name in ("note", "diagnosis") else [normalize_text(value)]
    # Overlapping bins, so that close values share a term.
    scale = math.sqrt(max(value, 0)) if name == "age" else 2 * math.log2(max(value, 1))
    return [f"{shift} {math.floor(scale + shift)}" for shift in (0, 0.5)]


@lru_cache(maxsize=TEXT_CACHE_SIZE)
def _extract_skip_grams(word: str) -> list[str]:
    """Return trigrams of the first letter of `word` and each pair of later letters at most three apart."""
    letters = word[1:9]
    return [
        word[0] + first + second for index, first in enumerate(letters) for second in letters[index + 1 : index + 4]
    ]


def sort_primary_first(codes: Iterable[str], relative_values: Mapping[str, float]) -> list[str]:
    """Deduplicate `codes` and sort them by descending relative value. Ties keep their input order."""
    distinct = dict.fromkeys(code.strip() for code in codes if code.strip())
    return sorted(distinct, key=lambda code: -relative_values.get(code, -math.inf))


@dataclass(frozen=True, slots=True)
class TermBags:
    """For each view: a matrix of each query's known terms, and its term count including unknown terms."""

    terms: dict[str, csr_array]
    sizes: dict[str, FloatArray]

    def __len__(self) -> int:
        return len(self.sizes["word"])

    def __getitem__(self, rows: IndexArray) -> "TermBags":
        return TermBags(
            {view: bag[rows] for view, bag in self.terms.items()},
            {view: size[rows] for view, size in self.sizes.items()},
        )


class Lexicon(StoredComponent):
    """The hashes of the known terms in each view. A note term must occur for at least `MIN_PATIENTS` patients."""

    term_hashes: Annotated[dict[str, StoredArray], Field(alias="keys")]

    @classmethod
    def fit(cls, queries: Sequence[CodeQuery], patients: Sequence[str]) -> "Lexicon":
        # Count each distinct field value once per patient.
        patient_fields = dict.fromkeys(
            (patient, query_field)
            for query, patient in zip(queries, patients, strict=True)
            for query_field in _list_query_fields(query)
        )
        counts = defaultdict[str, Counter[int]](Counter)
        for query_field, count in Counter(query_field for _, query_field in patient_fields).items():
            for view, hashes in _hash_field_terms(query_field).items():
                counts[view].update(dict.fromkeys(hashes, count))
        hashes_by_view = {}
        for view in TEXT_VIEWS + CONTEXT_VIEWS:
            min_count = MIN_PATIENTS if view == "note" else 1
            hashes_by_view[view] = [
                term_hash for term_hash, count in counts[view].most_common(MAX_TERMS) if count >= min_count
            ]
        return cls(
            term_hashes={
                view: np.array(hashes, np.int64)
                for view, hashes in hashes_by_view.items()
                if hashes or view in TEXT_VIEWS
            }
        )

    @cached_property
    def _field_encoder(self) -> Callable[[QueryField], list[tuple[str, list[int], int]]]:
        """A cached function from a query field to (view, known term columns, term count) for each of its views."""
        columns = {view: index_term_hashes(hashes) for view, hashes in self.term_hashes.items()}

        @lru_cache(maxsize=TEXT_CACHE_SIZE)
        def encode_field(query_field: QueryField) -> list[tuple[str, list[int], int]]:
            return [
                (view, [column for column in map(columns[view].get, hashes) if column is not None], len(hashes))
                for view, hashes in _hash_field_terms(query_field).items()
                if view in columns
            ]

        return encode_field

    def encode_queries(self, queries: Sequence[CodeQuery]) -> TermBags:
        rows: dict[str, list[Sequence[int]]] = {view: [()] * len(queries) for view in self.term_hashes}
        sizes = {view: np.zeros(len(queries)) for view in self.term_hashes}
        for row, query in enumerate(queries):
            for query_field in _list_query_fields(query):
                for view, columns, size in self._field_encoder(query_field):
                    rows[view][row], sizes[view][row] = columns, size
        return TermBags(
            {view: build_incidence_matrix(rows[view], len(hashes)) for view, hashes in self.term_hashes.items()}, sizes
        )


def _list_query_fields(query: CodeQuery) -> list[QueryField]:
    return [("text", query.text), *query.context.items()]


@lru_cache(maxsize=TEXT_CACHE_SIZE // 2)
def _hash_field_terms(query_field: QueryField) -> dict[str, list[int]]:
    name, value = query_field
    terms = extract_text_terms(str(value)) if name == "text" else {name: extract_context_terms(name, value)}
    return {view: list(map(hash_term, dict.fromkeys(view_terms))) for view, view_terms in terms.items()}
