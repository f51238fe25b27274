"""The code model, which predicts the primary code and then secondary codes, and its training examples."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orcast.charts.history import assign_fold
from orcast.models.codes.queries import CodeQuery
from orcast.models.codes.ranker import CodeRanker, CodingExample, Ranking, has_mostly_unique_texts
from orcast.models.codes.terms import tokenize_text
from orcast.models.storage.serialization import StoredComponent

FOLD_COUNT = 10
_MAX_CATALOGUE_ROWS_PER_CODE = 4
_MIN_SHARED_ROWS = 100
# A first word that starts at least this fraction of a catalogue's texts is treated as a source-specific prefix.
_MIN_PREFIX_FRACTION = 0.05

MIN_SECONDARY_CASES = 5
MIN_SECONDARY_PROBABILITY = 0.05


class CodedCase(NamedTuple):
    """One row of a table of coded cases."""

    row: int
    case_id: str | None
    patient: str | None
    query: CodeQuery
    codes: list[str]  # the primary code first
    minutes: float | None
    hospital: str | None = None


def build_coding_examples(cases: Sequence[CodedCase], seed: int) -> list[CodingExample]:
    patients = [f"patient {case.patient}" if case.patient else str(index) for index, case in enumerate(cases)]
    folds = _assign_folds_by_source(cases) or [assign_fold(patient, FOLD_COUNT, seed) for patient in patients]
    return [
        CodingExample(case.query, case.codes, patient, fold)
        for case, patient, fold in zip(cases, patients, folds, strict=True)
    ]


def _assign_folds_by_source(cases: Sequence[CodedCase]) -> list[int] | None:
    """Assign folds by source if `cases` are catalogues, such as price lists, from several sources; else return None.

    A source lists each code once. Splitting its rows across folds would train the model that similar texts have
    different codes, which is false for texts from other sources.
    """
    codes = {case.codes[0] for case in cases}
    if len(cases) > _MAX_CATALOGUE_ROWS_PER_CODE * len(codes) or not has_mostly_unique_texts(
        [case.query for case in cases]
    ):
        return None
    sources = _identify_sources(cases)
    sources_by_code = defaultdict(set)
    for case, source in zip(cases, sources, strict=True):
        sources_by_code[case.codes[0]].add(source)
    if sum(len(sources_by_code[case.codes[0]]) > 1 for case in cases) < _MIN_SHARED_ROWS:
        return None
    fold_by_source = {source: index % FOLD_COUNT for index, (source, _) in enumerate(Counter(sources).most_common())}
    return [fold_by_source[source] for source in sources]


def _identify_sources(cases: Sequence[CodedCase]) -> list[tuple[str | None, str, bool]]:
    """Identify each row's source by its hospital, if given, its text prefix and its letter case."""
    first_words = ["".join(tokenize_text(case.query.text)[:1]) for case in cases]
    prefixes = {word for word, count in Counter(first_words).items() if count >= _MIN_PREFIX_FRACTION * len(cases)}
    return [
        (case.hospital, first_word if first_word in prefixes else "", case.query.text.isupper())
        for case, first_word in zip(cases, first_words, strict=True)
    ]


class CodeModel(StoredComponent):
    """Ranks procedure codes for a booking's text.

    Attributes:
        primary: Ranks primary codes.
        secondary: Ranks secondary codes. It is None if fewer than `MIN_SECONDARY_CASES` cases had any.
    """

    primary: CodeRanker
    secondary: CodeRanker | None

    @classmethod
    def fit(
        cls, examples: Sequence[CodingExample], *, seed: int, quick: bool = False
    ) -> tuple["CodeModel", list[Ranking]]:
        """Fit both rankers.

        Args:
            examples: The training examples, each with its primary code first.
            seed: The random seed.
            quick: Whether to use fewer training steps.

        Returns:
            The model, and each example's out-of-fold ranking of primary codes.
        """
        primary_examples = [replace(example, codes=example.codes and example.codes[:1]) for example in examples]
        primary, rankings = CodeRanker.fit(primary_examples, is_exclusive=True, seed=seed, quick=quick)
        secondary_examples = [
            replace(example, query=_condition_on_primary(example.query, ranking), codes=example.codes[1:])
            for example, ranking in zip(examples, rankings, strict=True)
            if example.codes
        ]
        secondary = None
        if sum(bool(example.codes) for example in secondary_examples) >= MIN_SECONDARY_CASES:
            secondary, _ = CodeRanker.fit(secondary_examples, is_exclusive=False, seed=seed, quick=quick)
        return cls(primary=primary, secondary=secondary), rankings

    def suggest_codes(
        self, queries: Sequence[CodeQuery], primary_rankings: Sequence[Ranking], top_count: int
    ) -> list[dict[str, Any]]:
        """Return each query's output record: `top_count` primary codes, and secondary codes given the best one."""
        conditioned_queries = [
            _condition_on_primary(query, primary) for query, primary in zip(queries, primary_rankings, strict=True)
        ]
        secondary_rankings = self.secondary.rank_codes(conditioned_queries) if self.secondary else [[] for _ in queries]
        return [
            {
                "codes": _serialize_ranking(primary[:top_count]),
                "secondary_codes": _serialize_ranking(_select_secondary_codes(primary, secondary)),
            }
            for primary, secondary in zip(primary_rankings, secondary_rankings, strict=True)
        ]


def flatten_code_suggestion(suggestion: dict[str, Any], top_count: int) -> dict[str, Any]:
    """Convert one result of `CodeModel.suggest_codes` to the cells of a table row."""
    cells: dict[str, Any] = {}
    codes = suggestion["codes"]
    for rank in range(1, top_count + 1):
        candidate = codes[rank - 1] if rank <= len(codes) else {}
        cells |= {f"code_{rank}": candidate.get("code"), f"probability_{rank}": candidate.get("probability")}
    secondary_labels = (
        f"{candidate['code']} ({candidate['probability']:.0%})" for candidate in suggestion["secondary_codes"]
    )
    return cells | {"secondary_codes": ", ".join(secondary_labels)}


def _select_secondary_codes(primary: Ranking, secondary: Ranking) -> Ranking:
    if not primary:
        return []
    top_code, _ = primary[0]
    return [
        (code, probability)
        for code, probability in secondary
        if probability >= MIN_SECONDARY_PROBABILITY and code != top_code
    ]


def _serialize_ranking(ranking: Ranking) -> list[dict[str, Any]]:
    # Round down so that the probabilities never sum to more than 1.
    return [{"code": code, "probability": int(probability * 1e6) / 1e6} for code, probability in ranking]


def _condition_on_primary(query: CodeQuery, primary: Ranking) -> CodeQuery:
    return CodeQuery(query.text, {**query.context, "primary": primary[0][0]}) if primary else query
