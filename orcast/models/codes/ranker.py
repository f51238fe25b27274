"""Ranks codes: an index retrieves candidates, and a small network trained out of fold assigns probabilities."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.sparse import csr_array

from orcast.common.arrays import FloatArray, IndexArray
from orcast.models.codes.index import CodeIndex
from orcast.models.codes.queries import CodeQuery, Lexicon, TermBags
from orcast.models.codes.terms import build_incidence_matrix
from orcast.models.storage.serialization import StoredArray, StoredComponent

_HIDDEN_SIZE = 32
_BATCH_SIZE = 64
_LEARNING_RATE = 0.02

Ranking = list[tuple[str, float]]

MAX_TRAINING_QUERIES = 8_000
MIN_REPEATED_QUERIES = 150
MAX_CELLS_PER_CHUNK = 200_000  # queries times codes
MAX_RANKED_CODES = 10
_QUICK_STEPS = 150
_MIN_STEPS = 200
_MAX_STEPS = 1_500


def _compute_log_odds(weights: Mapping[str, Any], features: Any) -> Any:
    """Score `features`, as torch tensors or NumPy arrays. At initialization, the retrieval score dominates."""
    hidden = (features @ weights["in"] + weights["bias"]).clip(min=0)
    return 10 * features[..., 0] - 5 + hidden @ weights["out"] + features @ weights["straight"]


class CandidateScorer(StoredComponent):
    """A one-hidden-layer network from a candidate's features to its log odds."""

    is_exclusive: Annotated[bool, Field(alias="exclusive")]  # at most one candidate is correct
    weights: dict[str, StoredArray]

    @classmethod
    def fit(
        cls, features: FloatArray, is_correct: NDArray[np.bool_], *, is_exclusive: bool, step_count: int, seed: int
    ) -> "CandidateScorer":
        import torch

        from orcast.models.optimizer import minimize_loss

        rng, feature_count = np.random.default_rng(seed), features.shape[-1]
        initial_weights = {
            "in": rng.normal(0, 2 / np.sqrt(feature_count), (feature_count, _HIDDEN_SIZE)),
            "bias": np.zeros(_HIDDEN_SIZE),
            "out": rng.normal(0, 0.05, _HIDDEN_SIZE),
            "straight": np.zeros(feature_count),
        }
        weights = {
            name: torch.tensor(value, dtype=torch.float32, requires_grad=True)
            for name, value in initial_weights.items()
        }
        inputs = torch.as_tensor(features, dtype=torch.float32)
        labels = torch.tensor(is_correct, dtype=torch.float32)
        softplus = torch.nn.functional.softplus

        def compute_loss(rows: torch.Tensor) -> torch.Tensor:
            log_odds: torch.Tensor = _compute_log_odds(weights, inputs[rows])
            log_normalizer = softplus(log_odds.logsumexp(dim=1)) if is_exclusive else softplus(log_odds).sum(dim=1)
            return (log_normalizer - (log_odds * labels[rows]).sum(dim=1)).mean()

        optimizer = torch.optim.Adam(weights.values(), _LEARNING_RATE, weight_decay=0.3 / len(features), fused=True)
        batches = (torch.from_numpy(rng.integers(len(features), size=_BATCH_SIZE)) for _ in range(step_count))
        minimize_loss(optimizer, batches, compute_loss, step_count=step_count, warm_up_steps=1)
        fitted_weights = {name: weight.detach().double().numpy() for name, weight in weights.items()}
        return cls(is_exclusive=is_exclusive, weights=fitted_weights)

    def predict_probabilities(self, features: FloatArray) -> FloatArray:
        """Return each candidate's probability. If `is_exclusive`, the remainder to 1 is that of all other codes."""
        odds: FloatArray = np.exp(_compute_log_odds(self.weights, features).clip(-50, 50))
        return odds / (1 + (odds.sum(axis=1, keepdims=True) if self.is_exclusive else odds))


@dataclass(frozen=True, slots=True)
class CodingExample:
    """A training example. If `codes` is None, it is not trained on but still gets an out-of-fold ranking."""

    query: CodeQuery
    codes: Sequence[str] | None
    patient: str
    fold: int


class _Fold(NamedTuple):
    rows: IndexArray
    out_of_fold_index: CodeIndex


class _TrainingQueries(NamedTuple):
    """Encoded queries, the index to run them against, and their rows in the label matrix."""

    code_index: CodeIndex
    bags: TermBags
    rows: IndexArray


class CodeRanker(StoredComponent):
    """Ranks either primary or secondary codes."""

    codes: list[str]
    lexicon: Lexicon
    index: CodeIndex
    scorer: CandidateScorer

    @classmethod
    def fit(
        cls, examples: Sequence[CodingExample], *, is_exclusive: bool, seed: int, quick: bool
    ) -> tuple["CodeRanker", list[Ranking]]:
        """Return a ranker fitted to `examples`, and the out-of-fold ranking of each example."""
        labelled_examples = [example for example in examples if example.codes is not None]
        codes = sorted({code for example in labelled_examples for code in example.codes or ()})
        labels = _build_label_matrix(examples, codes)
        lexicon = Lexicon.fit(
            [example.query for example in labelled_examples], [example.patient for example in labelled_examples]
        )
        bags = lexicon.encode_queries([example.query for example in examples])
        index = CodeIndex.fit(bags, labels)
        folds = _build_folds(examples, bags, labels)

        # Train the scorer on features from out-of-fold indexes.
        rng = np.random.default_rng(seed)
        labelled_rows = [row for row, example in enumerate(examples) if example.codes is not None]
        sampled_rows = rng.permutation(labelled_rows)[:MAX_TRAINING_QUERIES]
        query_sets = []
        for fold in folds:
            rows = fold.rows[np.isin(fold.rows, sampled_rows)]
            query_sets.append(_TrainingQueries(fold.out_of_fold_index, bags[rows], rows))
        # Unique texts, as in a price list, give no example of a known text keeping its code, so add repeats.
        if has_mostly_unique_texts([example.query for example in labelled_examples]):
            repeated_rows = sampled_rows[: max(MIN_REPEATED_QUERIES, len(sampled_rows) // 5)]
            query_sets.append(
                _TrainingQueries(
                    index,
                    lexicon.encode_queries([_perturb_query(examples[row].query, rng) for row in repeated_rows]),
                    repeated_rows,
                )
            )
        features, is_correct = _build_training_features(query_sets, labels)
        step_count = _QUICK_STEPS if quick else int(np.clip(len(sampled_rows) // 3, _MIN_STEPS, _MAX_STEPS))
        scorer = CandidateScorer.fit(features, is_correct, is_exclusive=is_exclusive, step_count=step_count, seed=seed)

        ranker = cls(codes=codes, lexicon=lexicon, index=index, scorer=scorer)
        rankings: dict[int, Ranking] = {}
        for fold in folds:
            rankings |= dict(
                zip(fold.rows.tolist(), ranker._iter_rankings(fold.out_of_fold_index, bags[fold.rows]), strict=True)
            )
        return ranker, [rankings[row] for row in range(len(examples))]

    def rank_codes(self, queries: Sequence[CodeQuery]) -> list[Ranking]:
        return list(self._iter_rankings(self.index, self.lexicon.encode_queries(queries)))

    def _iter_rankings(self, index: CodeIndex, bags: TermBags) -> Iterator[Ranking]:
        for _, candidates, candidate_features in _iter_candidate_chunks(index, bags):
            probabilities = self.scorer.predict_probabilities(candidate_features) * (index.case_counts[candidates] > 0)
            order = np.argsort(-probabilities.round(12), axis=1, kind="stable")[:, :MAX_RANKED_CODES]
            top_columns = (np.take_along_axis(matrix, order, axis=1).tolist() for matrix in (candidates, probabilities))
            for codes, code_probabilities in zip(*top_columns, strict=True):
                yield [
                    (self.codes[code], probability)
                    for code, probability in zip(codes, code_probabilities, strict=True)
                    if probability
                ]


def has_mostly_unique_texts(queries: Sequence[CodeQuery]) -> bool:
    duplicate_count = len(queries) - len({query.text for query in queries})
    return duplicate_count < len(queries) / 10


def _build_label_matrix(examples: Sequence[CodingExample], codes: list[str]) -> csr_array:
    """Return an (examples, codes) indicator matrix, as floats because counts are computed from it."""
    column_by_code = {code: index for index, code in enumerate(codes)}
    columns = [[column_by_code[code] for code in example.codes or ()] for example in examples]
    return build_incidence_matrix(columns, len(codes)).astype(float)


def _build_folds(examples: Sequence[CodingExample], bags: TermBags, labels: csr_array) -> list[_Fold]:
    fold_of_row = np.array([example.fold for example in examples])
    folds = []
    for fold in np.unique(fold_of_row):
        training_rows = np.flatnonzero(fold_of_row != fold)
        folds.append(
            _Fold(np.flatnonzero(fold_of_row == fold), CodeIndex.fit(bags[training_rows], labels[training_rows]))
        )
    return folds


def _build_training_features(
    query_sets: Sequence[_TrainingQueries], labels: csr_array
) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return the features of each query's candidates, and a mask of the correct candidates."""
    features = []
    is_correct = []
    for query_set in query_sets:
        for chunk_rows, candidates, candidate_features in _iter_candidate_chunks(query_set.code_index, query_set.bags):
            features.append(candidate_features.astype(np.float32))
            is_true_code = labels[query_set.rows[chunk_rows]].toarray() > 0
            is_correct.append(np.take_along_axis(is_true_code, candidates, axis=1))
    return np.concatenate(features), np.concatenate(is_correct)


def _iter_candidate_chunks(index: CodeIndex, bags: TermBags) -> Iterator[tuple[IndexArray, IndexArray, FloatArray]]:
    size = min(1 + MAX_CELLS_PER_CHUNK // len(index.case_counts), 1_000)
    for start in range(0, len(bags), size):
        rows = np.arange(start, min(start + size, len(bags)))
        yield rows, *index.retrieve_candidates(bags[rows] if len(rows) < len(bags) else bags)


def _perturb_query(query: CodeQuery, rng: np.random.Generator) -> CodeQuery:
    """Return a copy of `query`, with one word removed at random in a fifth of calls."""
    tokens = query.text.split()
    if len(tokens) > 1 and rng.random() < 0.2:
        del tokens[rng.integers(len(tokens))]
    return CodeQuery(" ".join(tokens), query.context)
