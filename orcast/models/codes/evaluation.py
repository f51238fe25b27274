"""Compares the code model with baselines on held-out hospitals, patients or texts, under the published filters.

The published baseline is a random forest whose top three codes are re-ranked. Its formula is reconstructed from the
paper's description: a code's weight is its probability times the sum, over the text's words, of similarity * frequency
* importance for the most similar word in that code's training texts.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein
from scipy.sparse import csr_array, hstack
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer

from orcast.charts.history import assign_fold
from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.errors import OrcastError
from orcast.common.progress import track_progress
from orcast.models.codes.model import CodedCase, CodeModel, build_coding_examples
from orcast.models.codes.queries import CodeQuery
from orcast.models.codes.ranker import Ranking
from orcast.models.codes.terms import tokenize_text

TREE_COUNT = 100
MIN_SIMILARITY = 0.7

# With more hospitals than this, several share a test split.
_MAX_SPLITS = 5


def rank_by_forest(
    training_cases: Sequence[CodedCase], queries: Sequence[CodeQuery], seed: int
) -> tuple[list[list[str]], list[list[str]]]:
    """Return each query's top three codes by the random forest, and the same three re-ranked."""
    tfidf = TfidfVectorizer(analyzer=tokenize_text).fit([case.query.text for case in training_cases])
    training_features, query_features = _build_forest_features([case.query for case in training_cases], queries, tfidf)
    codes, labels = np.unique([case.codes[0] for case in training_cases], return_inverse=True)
    probabilities, importances = _fit_and_predict_forest(training_features, labels, query_features, seed)

    # Divide by document frequency: forest importances favour common words, which discriminate least.
    importance = {word: importances[index] * np.exp(tfidf.idf_[index]) for word, index in tfidf.vocabulary_.items()}
    frequencies = defaultdict[int, Counter[str]](Counter)
    for case, label, size in zip(training_cases, labels, np.bincount(labels)[labels], strict=True):
        frequencies[label].update(dict.fromkeys(tokenize_text(case.query.text), 1 / size))
    top_codes = np.argsort(-probabilities, axis=1, kind="stable")[:, :3]
    weights = [
        [
            query_probabilities[code] * compute_class_weight(tokenize_text(query.text), frequencies[code], importance)
            for code in query_top_codes
        ]
        for query, query_probabilities, query_top_codes in zip(queries, probabilities, top_codes, strict=True)
    ]
    reranked = np.take_along_axis(top_codes, np.argsort(-np.array(weights), axis=1, kind="stable"), axis=1)
    return codes[top_codes].tolist(), codes[reranked].tolist()


def _build_forest_features(
    training_queries: Sequence[CodeQuery], test_queries: Sequence[CodeQuery], tfidf: TfidfVectorizer
) -> tuple[csr_array, csr_array]:
    all_queries = [*training_queries, *test_queries]
    fields = [{"": 1, **query.context, "note": 0} for query in all_queries]
    vectorizer = DictVectorizer().fit(fields[: len(training_queries)])
    parts = [tfidf.transform([query.text for query in all_queries]), vectorizer.transform(fields)]
    features = hstack(parts, format="csr", dtype=np.float32)
    # scikit-learn's trees take only 32-bit indices.
    features.indices = features.indices.astype(np.int32)
    features.indptr = features.indptr.astype(np.int32)
    return features[: len(training_queries)], features[len(training_queries) :]


def _fit_and_predict_forest(
    training_features: csr_array, labels: IndexArray, query_features: csr_array, seed: int
) -> tuple[FloatArray, FloatArray]:
    """Return the probability of each code for each query, and each feature's importance."""
    probabilities = np.zeros((query_features.shape[0], labels.max() + 1))
    importances = np.zeros(training_features.shape[1])
    # Fit one tree at a time to bound memory: each stores a (nodes, codes) array.
    for tree_seed in np.random.default_rng(seed).integers(2**31, size=TREE_COUNT):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            tree = RandomForestClassifier(1, random_state=tree_seed).fit(training_features, labels)
        probabilities += tree.predict_proba(query_features) / TREE_COUNT
        importances += tree.feature_importances_ / TREE_COUNT
    return probabilities, importances


def compute_class_weight(
    tokens: Sequence[str], frequency: Mapping[str, float], importance: Mapping[str, float]
) -> float:
    """Sum similarity * frequency * importance over `tokens`. Similarity is 1 - normalized Levenshtein distance."""
    weight = 0.0
    for word in dict.fromkeys(tokens):
        nearest = process.extractOne(
            word, list(frequency), scorer=Levenshtein.normalized_similarity, score_cutoff=MIN_SIMILARITY
        )
        if nearest:
            match, similarity, _ = nearest
            weight += similarity * frequency[match] * importance[match]
    return weight


def rank_by_nearest_text(training_cases: Sequence[CodedCase], queries: Sequence[CodeQuery]) -> list[list[str]]:
    """Return the codes of each query's nearest training texts, by character n-grams."""
    tfidf = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    # Among identical texts, the most frequent code ranks first.
    pairs = [pair for pair, _ in Counter((case.query.text, case.codes[0]) for case in training_cases).most_common()]
    training_features = tfidf.fit_transform([text for text, _ in pairs]).T.tocsr()
    nearest = (
        np.argsort(-(row @ training_features).toarray()[0], kind="stable")[:50]
        for row in tfidf.transform([query.text for query in queries])
    )
    return [list(dict.fromkeys(pairs[index][1] for index in order)) for order in nearest]


class EvaluationFilter(NamedTuple):
    """The numeric distance at which a code still matches, and the minimum training count of the true code."""

    title: str
    code_tolerance: int
    min_training_count: int


EVALUATION_FILTERS = {
    "all": EvaluationFilter("all rows", 0, 0),
    "seen": EvaluationFilter("code seen", 0, 1),
    "F1": EvaluationFilter("within 10", 10, 0),
    "F2": EvaluationFilter("seen 4 times", 0, 4),
    "F1F2": EvaluationFilter("both of those", 10, 4),
}


class HeldOutCase(NamedTuple):
    """A test case, its code's count in the training split, and each code's median minutes in that split."""

    case: CodedCase
    training_count: int
    median_minutes_by_code: dict[str, float]


class CodingSplit(NamedTuple):
    training: list[CodedCase]
    test: list[CodedCase]

    def build_held_out_cases(self) -> list[HeldOutCase]:
        counts = Counter(case.codes[0] for case in self.training)
        minutes_by_code = defaultdict[str, list[float]](list)
        for case in self.training:
            if case.minutes:
                minutes_by_code[case.codes[0]].append(case.minutes)
        median_minutes = {code: median(minutes) for code, minutes in minutes_by_code.items()}
        return [HeldOutCase(case, counts[case.codes[0]], median_minutes) for case in self.test]


def build_splits(cases: Sequence[CodedCase], seed: int) -> tuple[str, list[CodingSplit]]:
    """Return the name of the key by which `cases` are split, and the train/test splits."""
    hospitals = [name for name, _ in Counter(case.hospital for case in cases).most_common()]
    if len(hospitals) > 1:
        split_key = "hospital"
        folds = [hospitals.index(case.hospital) % _MAX_SPLITS for case in cases]
        test_folds = sorted(set(folds))
    else:
        split_key = "patient or text"
        folds = [assign_fold(case.patient or " ".join(tokenize_text(case.query.text)), 4, seed) for case in cases]
        test_folds = [0]
    splits = []
    for test_fold in test_folds:
        training = [case for case, fold in zip(cases, folds, strict=True) if fold != test_fold]
        test = [case for case, fold in zip(cases, folds, strict=True) if fold == test_fold]
        if not test or not any(tokenize_text(case.query.text) for case in training):
            raise OrcastError("too few distinct patients or procedure texts for a train/test split")
        splits.append(CodingSplit(training, test))
    return split_key, splits


def evaluate_coding(cases: Sequence[CodedCase], seed: int) -> dict[str, Any]:
    """Train and score every method on each split of `cases`, and return the metrics in JSON-compatible form."""
    split_key, splits = build_splits(cases, seed)
    held_out_cases: list[HeldOutCase] = []
    model_rankings: list[Ranking] = []
    rankings: dict[str, list[list[str]]] = defaultdict(list)
    for split in track_progress(splits, "Splits"):
        queries = [case.query for case in split.test]
        model, _ = CodeModel.fit(build_coding_examples(split.training, seed), seed=seed)
        method_rankings = model.primary.rank_codes(queries)
        forest, reranked = rank_by_forest(split.training, queries, seed)
        held_out_cases += split.build_held_out_cases()
        model_rankings += method_rankings
        rankings["orcast"] += [[code for code, _ in ranking] for ranking in method_rankings]
        rankings["forest"] += forest
        rankings["re-ranked forest"] += reranked
        rankings["nearest text"] += rank_by_nearest_text(split.training, queries)
    return {
        "version": 1,
        "split": split_key,
        "training_rows": round(fmean(len(split.training) for split in splits)),
        "test_rows": {
            name: sum(
                held_out_case.training_count >= evaluation_filter.min_training_count for held_out_case in held_out_cases
            )
            for name, evaluation_filter in EVALUATION_FILTERS.items()
        },
        "calibration_error": _compute_calibration_error(model_rankings, held_out_cases),
        "methods": {
            name: score_rankings(method_rankings, held_out_cases) for name, method_rankings in rankings.items()
        },
    }


def score_rankings(rankings: Sequence[Sequence[str]], held_out_cases: Sequence[HeldOutCase]) -> dict[str, Any]:
    """Return top-1 and top-2 accuracy against the primary code and any code, and the minutes per wrong code."""
    ranked_cases = list(zip(rankings, held_out_cases, strict=True))
    metrics: dict[str, Any] = {"primary": {}, "any": {}}
    for name, (_, code_tolerance, min_training_count) in EVALUATION_FILTERS.items():
        selected = [
            (ranking, held_out_case.case)
            for ranking, held_out_case in ranked_cases
            if held_out_case.training_count >= min_training_count
        ]
        for target, code_count in (("primary", 1), ("any", None)):
            metrics[target][name] = [
                fmean(
                    _has_match(ranking[:top_count], case.codes[:code_count], code_tolerance)
                    for ranking, case in selected
                )
                if selected
                else None
                for top_count in (1, 2)
            ]

    costs = []
    for (predicted, *_), (case, _, median_minutes) in ranked_cases:
        actual = case.codes[0]
        if predicted != actual and predicted in median_minutes and actual in median_minutes:
            costs.append(abs(median_minutes[predicted] - median_minutes[actual]))
    return metrics | {"minutes_per_wrong_code": fmean(costs) if costs else None}


def _compute_calibration_error(rankings: Sequence[Ranking], held_out_cases: Sequence[HeldOutCase]) -> float:
    """Return the expected calibration error of the top code, over ten probability bins."""
    top_predictions = [ranking[0] for ranking in rankings]
    probabilities = np.array([probability for _, probability in top_predictions])
    is_correct = [
        code == held_out_case.case.codes[0]
        for (code, _), held_out_case in zip(top_predictions, held_out_cases, strict=True)
    ]
    error_by_bin = np.bincount((10 * probabilities).astype(int), probabilities - is_correct)
    return float(np.abs(error_by_bin).sum() / len(held_out_cases))


def _has_match(predicted: Sequence[str], actual: Sequence[str], code_tolerance: int) -> bool:
    return any(_is_within_tolerance(first, second, code_tolerance) for first in predicted for second in actual)


def _is_within_tolerance(first: str, second: str, code_tolerance: int) -> bool:
    if code_tolerance and first.isdecimal() and second.isdecimal():
        return abs(float(first) - float(second)) <= code_tolerance
    return first == second


def format_evaluation(metrics: dict[str, Any]) -> str:
    lines = [
        f"Split by {metrics['split']}. Top-1 / top-2 accuracy, in percent:",
        _format_row(
            "", [evaluation_filter.title for evaluation_filter in EVALUATION_FILTERS.values()], "minutes per wrong code"
        ),
        _format_row("rows", [f"{count:,}" for count in metrics["test_rows"].values()], ""),
    ]
    for name, method_metrics in metrics["methods"].items():
        cells = [
            "-" if top_1 is None else f"{100 * top_1:.1f} / {100 * top_2:.1f}"
            for top_1, top_2 in method_metrics["primary"].values()
        ]
        cost = method_metrics["minutes_per_wrong_code"]
        lines.append(_format_row(name, cells, "-" if cost is None else f"{cost:.1f}"))
    lines.append(f"Expected calibration error of orcast's top code: {metrics['calibration_error']:.3f}")
    return "\n".join(lines)


def _format_row(name: str, cells: Sequence[str], last_cell: str) -> str:
    return (name.ljust(18) + "".join(cell.rjust(15) for cell in cells) + f"  {last_cell}").rstrip()
