"""Selects the test cases, and the forecasters that the model is compared with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

from orcast.charts.history import History, PastCase
from orcast.common.errors import OrcastError
from orcast.evaluation.baselines.simple import BookingBaseline, LogNormalBaseline, NaiveBaseline
from orcast.models.bayesian import BayesianForecaster
from orcast.models.forecaster import Forecaster
from orcast.models.model import Model

FORECASTER_LABELS = {
    "model": "This model",
    "booking": "Booking",
    "naive": "Naive rule",
    "lognormal": "Log-normal by procedure",
    "bayesian": "Bayesian method",
    "lightgbm": "LightGBM",
}
_MIN_CASES_FOR_LIGHTGBM = 100


class BaselineUnavailableError(Exception):
    """A baseline cannot be fitted. The report omits it, and shows the message as a note."""


@dataclass(frozen=True)
class EvaluationSplit:
    """The test cases: those that no compared model was trained on or, if there are none, the best available.

    Attributes:
        test_cases: The cases to score.
        training_cases: The cases that the evaluated model was trained on.
        excluded_count: The number of finished cases that are not scored.
        is_in_sample: Whether the evaluated model was trained on `test_cases`.
        models_with_leakage: The names of the challengers that were trained on any of `test_cases`.
    """

    test_cases: list[PastCase]
    training_cases: list[PastCase]
    excluded_count: int
    is_in_sample: bool
    models_with_leakage: list[str]

    @classmethod
    def from_history(cls, history: History, model: Model, challengers: Mapping[str, Model]) -> "EvaluationSplit":
        if not history.cases:
            span = history.span
            raise OrcastError(f"there is no finished case to score: this model needs {span.start} and {span.stop}")
        training_cases = [case for case in history.cases if model.is_trained_on(case)]
        held_out_cases = [case for case in history.cases if not model.is_trained_on(case)]
        commonly_held_out_cases = [
            case
            for case in held_out_cases
            if not any(challenger.is_trained_on(case) for challenger in challengers.values())
        ]
        test_cases = commonly_held_out_cases or held_out_cases or training_cases
        models_with_leakage = [
            name for name, challenger in challengers.items() if any(map(challenger.is_trained_on, test_cases))
        ]
        return cls(
            test_cases,
            training_cases,
            len(history.cases) - len(test_cases),
            is_in_sample=not held_out_cases,
            models_with_leakage=models_with_leakage,
        )

    def format_warnings(self) -> list[str]:
        warnings = [
            f"“{name}” was trained on some of the scored cases, which flatters it." for name in self.models_with_leakage
        ]
        if self.is_in_sample:
            in_sample_warning = "The model was trained on all of these cases, so every figure flatters it."
            return [f"{in_sample_warning} Evaluate on later records, or train with --hold-out 0.2.", *warnings]
        return warnings

    def format_notes(self) -> list[str]:
        if not self.excluded_count:
            return []
        test_count = len(self.test_cases)
        return [f"{self.excluded_count:,} cases were used in training, so only the other {test_count:,} are scored."]


def build_simple_baselines(bayesian: BayesianForecaster) -> dict[str, Forecaster]:
    """Return the baselines that `bayesian` supports, including itself, by id."""
    baselines: list[Forecaster] = [
        BookingBaseline(bayesian),
        NaiveBaseline(bayesian),
        LogNormalBaseline(bayesian),
        bayesian,
    ]
    return {baseline.id: baseline for baseline in baselines}


def assign_challenger_keys(model: Model, challengers: Mapping[str, Model]) -> dict[str, str]:
    """Return each challenger's name by its key in report.json.

    Raises:
        OrcastError: A challenger forecasts a different span from `model`.
    """
    names: dict[str, str] = {}
    for name, challenger in challengers.items():
        if challenger.span != model.span:
            raise OrcastError(f"{name} forecasts {challenger.span.name} time; expected {model.span.name} time")
        is_published_architecture = challenger.architecture.is_published and "published" not in names
        names["published" if is_published_architecture else f"model {challenger.id}"] = name
    return names


def fit_lightgbm_baseline(
    training_history: History, test_cases: Sequence[PastCase], seed: int, on_progress: Callable[[str], None]
) -> Forecaster:
    """Fit LightGBM on the cases of `training_history` whose patients are not in `test_cases`.

    Raises:
        BaselineUnavailableError: LightGBM is not installed, or there are too few training cases.
    """
    if find_spec("lightgbm") is None:
        raise BaselineUnavailableError("LightGBM is not compared: install orcast with its lightgbm extra.")
    test_patients = {case.patient for case in test_cases}
    cases = [case for case in training_history.cases if case.patient not in test_patients]
    if len(cases) < _MIN_CASES_FOR_LIGHTGBM:
        raise BaselineUnavailableError(
            f"LightGBM is not compared: it needs {_MIN_CASES_FOR_LIGHTGBM} or more cases of other patients"
            " to learn from. Give the model's training records with --train."
        )
    from orcast.evaluation.baselines.lightgbm_cases import LightGbmForecaster

    on_progress(f"Fitting LightGBM on {len(cases):,} cases; --no-lightgbm skips this")
    return LightGbmForecaster.fit(replace(training_history, cases=cases), seed=seed, on_progress=on_progress)
