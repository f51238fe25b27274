"""Champion/challenger comparison of two models on the same held-out cases."""

from typing import NamedTuple

from orcast.evaluation import scores
from orcast.evaluation.backtest import BacktestDataset, Predictions
from orcast.evaluation.scores import ConfidenceInterval

NOMINAL_COVERAGE = 0.8
_MIN_COVERAGE = 0.76
_MAX_COVERAGE = 0.84


class ModelComparison(NamedTuple):
    """A challenger's scores relative to those of the model in use.

    Attributes:
        case_count: The number of cases scored.
        error_ratio: The challenger's CRPS divided by the champion's.
        challenger_coverage: The coverage of the challenger's 80% interval.
        champion_coverage: The coverage of the champion's 80% interval.
    """

    case_count: int
    error_ratio: ConfidenceInterval
    challenger_coverage: ConfidenceInterval
    champion_coverage: ConfidenceInterval

    @classmethod
    def from_predictions(
        cls, dataset: BacktestDataset, challenger: Predictions, champion: Predictions
    ) -> "ModelComparison":
        """Compare `challenger` with `champion` on the tick rows of `dataset`."""
        rows = dataset.tick_rows
        ratio = scores.bootstrap_ratio(challenger.crps[rows], champion.crps[rows], dataset.case_indices[rows])
        return cls(
            len(dataset.cases),
            ratio,
            dataset.estimate_coverage(challenger, rows),
            dataset.estimate_coverage(champion, rows),
        )

    @property
    def has_worse_coverage(self) -> bool:
        """Whether the challenger is overconfident and covers less than the champion, whatever its CRPS."""
        return (
            is_overconfident(self.challenger_coverage) and self.challenger_coverage.value < self.champion_coverage.value
        )

    @property
    def is_non_inferior(self) -> bool:
        """Whether the challenger's CRPS is no higher, without worse coverage."""
        return self.error_ratio.value <= 1 and not self.has_worse_coverage

    def format_evidence(self, challenger_name: str, champion_name: str) -> str:
        """Return a clause for a report that gives the deciding result, using the two names."""
        sample_clause = f"on {self.case_count:,} cases that neither has seen"
        if self.has_worse_coverage:
            return (
                f"{sample_clause}, the 80% range of {challenger_name} held the true end only"
                f" {self.challenger_coverage.value:.0%} of the time,"
                f" against {self.champion_coverage.value:.0%} for {champion_name}"
            )
        return (
            f"{sample_clause}, the error of {challenger_name} was {format_error_ratio(self.error_ratio, champion_name)}"
        )


def format_error_ratio(ratio: ConfidenceInterval, reference_name: str) -> str:
    """Describe `ratio` and its interval, as in "12% below that of the booking (8% to 16%)"."""
    direction = "below" if ratio.value <= 1 else "above"
    clause = f"{abs(1 - ratio.value):.0%} {direction} that of {reference_name}"
    if ratio.low <= 1 <= ratio.high:
        return f"{clause}, which could be chance (from {1 - ratio.low:.0%} below to {ratio.high - 1:.0%} above)"
    min_difference, max_difference = sorted((abs(1 - ratio.low), abs(1 - ratio.high)))
    return f"{clause} ({min_difference:.0%} to {max_difference:.0%})"


def is_overconfident(coverage: ConfidenceInterval) -> bool:
    """Return whether `coverage` is both significantly and materially below `NOMINAL_COVERAGE`."""
    return coverage.high < NOMINAL_COVERAGE and coverage.value < _MIN_COVERAGE


def is_underconfident(coverage: ConfidenceInterval) -> bool:
    """Return whether `coverage` is both significantly and materially above `NOMINAL_COVERAGE`."""
    return coverage.low > NOMINAL_COVERAGE and coverage.value > _MAX_COVERAGE
