"""The Bayesian method of Dexter and Ledolter, with the live-duration paper's updates near the end of a case.

It is the baseline for the neural model, and the fallback for a case on which that model fails.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orcast.charts.chart import END_OF_TIME, Chart, ChartEntry
from orcast.charts.history import History, PastCase
from orcast.common.arrays import FloatArray
from orcast.common.errors import OrcastError, format_validation_error
from orcast.common.time import MINUTE
from orcast.models.distributions.log_t import LogT, NormalInverseGammaPrior
from orcast.models.forecaster import BaselineForecaster, ForecastRequest
from orcast.schemas.forecasts import QUANTILE_LEVELS
from orcast.schemas.records import SPANS, CaseRecord, Span, SpanName

SufficientStatistics = tuple[float, float, float]  # the count, sum and sum of squares of log minutes

_REVERSAL_PATTERN = re.compile("sugammadex|bridion|neostigmine|pyridostigmine|edrophonium|reversal")
_MIN_END_SIGNAL_CASES = 10
_GLOBAL_MEAN_PRIOR_CASES = 5  # the global mean's pseudo-count in each service's mean
_EMPTY_STATISTICS: SufficientStatistics = (0, 0, 0)
_ELAPSED_COLUMN = 3  # it follows the degrees of freedom, centre and scale


class BayesianForecaster(BaseModel, BaselineForecaster):
    """Sufficient statistics of log duration by surgeon and procedure, with conjugate priors."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    version: Literal[1] = 1
    span_name: SpanName
    global_mean: Annotated[float, Field(alias="overall")]
    service_means: Annotated[dict[str, float], Field(alias="services")]
    group_statistics: Annotated[dict[str, SufficientStatistics], Field(alias="tallies")]
    booked_prior: Annotated[NormalInverseGammaPrior, Field(alias="booked")] = NormalInverseGammaPrior()
    unbooked_prior: Annotated[NormalInverseGammaPrior, Field(alias="unbooked")] = NormalInverseGammaPrior()
    procedure_prior: Annotated[NormalInverseGammaPrior, Field(alias="any_surgeon")] = NormalInverseGammaPrior()
    # By end signal: the (degrees of freedom, centre, scale) of log remaining minutes.
    end_signal_parameters: Annotated[dict[str, tuple[float, float, float]], Field(alias="endings")] = {}

    @property
    def id(self) -> str:
        return "bayesian"

    @property
    def span(self) -> Span:
        return SPANS[self.span_name]

    @classmethod
    def fit(cls, history: History) -> "BayesianForecaster":
        """Fit the statistics and priors to `history`.

        Raises:
            OrcastError: `history` has no cases.
        """
        if not history.cases:
            raise OrcastError("history has no finished cases; the Bayesian forecaster requires at least 1")
        bookings = [case.booking for case in history.cases]
        log_minutes = np.log([case.minutes for case in history.cases])
        global_mean = float(log_minutes.mean())
        case_statistics = log_minutes[:, None] ** [0, 1, 2]
        group_statistics = defaultdict[str, FloatArray](lambda: np.zeros(3))
        service_statistics = defaultdict[str, FloatArray](lambda: np.zeros(3))
        for booking, statistics in zip(bookings, case_statistics, strict=True):
            service_statistics[booking.service or ""] += statistics
            for key in (*_build_group_keys(booking, by_surgeon=True), *_build_group_keys(booking, by_surgeon=False)):
                group_statistics[key] += statistics
        forecaster = cls(
            span_name=history.span.name,
            global_mean=global_mean,
            service_means={
                name: _compute_shrunk_mean(statistics, global_mean) for name, statistics in service_statistics.items()
            },
            group_statistics={key: tuple(statistics.round(6)) for key, statistics in group_statistics.items()},
            end_signal_parameters=_fit_end_signal_parameters(history.cases),
        )

        surgeon_statistics = _subtract_own_case(
            forecaster._get_group_statistics(bookings, by_surgeon=True), case_statistics
        )
        procedure_statistics = _subtract_own_case(
            forecaster._get_group_statistics(bookings, by_surgeon=False), case_statistics
        )
        service_means = forecaster._get_service_means(bookings)
        log_booked = _compute_log_scheduled_minutes(bookings)
        is_booked = np.isfinite(log_booked)
        forecaster.booked_prior = NormalInverseGammaPrior.fit(
            log_booked[is_booked], surgeon_statistics[is_booked], log_minutes[is_booked]
        )
        forecaster.unbooked_prior = NormalInverseGammaPrior.fit(service_means, surgeon_statistics, log_minutes)
        forecaster.procedure_prior = NormalInverseGammaPrior.fit(service_means, procedure_statistics, log_minutes)
        return forecaster

    def to_json(self) -> str:
        return self.model_dump_json()

    @classmethod
    def from_json(cls, text: str) -> "BayesianForecaster":
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise OrcastError(
                f"the saved Bayesian forecaster is corrupt or from a newer release: {format_validation_error(error)}"
            ) from None

    def forecast(self, requests: Sequence[ForecastRequest]) -> LogT:
        end_signal_parameters = self.predict_end_signal_parameters(requests)
        rows = np.where(
            np.isnan(end_signal_parameters),
            build_parameter_rows(requests, self.predict_duration_parameters),
            end_signal_parameters,
        )
        degrees_of_freedom, centre, scale, elapsed_minutes = np.hsplit(rows, 4)
        return LogT(degrees_of_freedom, centre, scale, elapsed_minutes)

    def predict_end_signal_parameters(self, requests: Sequence[ForecastRequest]) -> FloatArray:
        """Return, per timestamp, the latest end signal's log-t parameters and the minutes since it, or NaN."""
        blocks = [np.full((len(request.timestamps), 4), np.nan) for request in requests]
        for request, rows in zip(requests, blocks, strict=True):
            for name, end_signal in find_end_signals(request.chart, request.start, request.timestamps[-1]).items():
                if name in self.end_signal_parameters:
                    is_documented = request.timestamps >= end_signal.documented_time
                    rows[is_documented, :_ELAPSED_COLUMN] = self.end_signal_parameters[name]
                    rows[is_documented, _ELAPSED_COLUMN] = (
                        np.maximum(request.timestamps[is_documented] - end_signal.occurred_time, 0) / MINUTE
                    )
        return np.concatenate(blocks)

    def predict_durations(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        return compute_duration_quantiles(self.predict_duration_parameters(bookings))

    def predict_duration_parameters(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        """Return (degrees of freedom, centre, scale) of log minutes, from each booking and its surgeon's cases."""
        group_statistics = self._get_group_statistics(bookings, by_surgeon=True)
        log_booked = _compute_log_scheduled_minutes(bookings)
        unbooked_parameters = self.unbooked_prior.predict(self._get_service_means(bookings), group_statistics)
        return np.where(
            np.isfinite(log_booked)[:, None],
            self.booked_prior.predict(log_booked, group_statistics),
            unbooked_parameters,
        )

    def predict_procedure_parameters(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        """Return the log-t parameters from the procedure's cases only, ignoring the surgeon and scheduled minutes."""
        return self.procedure_prior.predict(
            self._get_service_means(bookings), self._get_group_statistics(bookings, by_surgeon=False)
        )

    def is_known_procedure(self, booking: CaseRecord) -> bool:
        """Return whether any training case had the procedure name of `booking`."""
        groups = _build_group_keys(booking, by_surgeon=False)
        return bool(booking.procedure and groups) and groups[-1] in self.group_statistics

    def _get_service_means(self, bookings: Sequence[CaseRecord]) -> FloatArray:
        return np.array([self.service_means.get(booking.service or "", self.global_mean) for booking in bookings])

    def _get_group_statistics(self, bookings: Sequence[CaseRecord], *, by_surgeon: bool) -> FloatArray:
        """Return the statistics of each booking's largest group."""
        groups = (_build_group_keys(booking, by_surgeon=by_surgeon) for booking in bookings)
        group_statistics = [
            max((self.group_statistics.get(key, _EMPTY_STATISTICS) for key in keys), default=_EMPTY_STATISTICS)
            for keys in groups
        ]
        return np.array(group_statistics, dtype=float).reshape(-1, 3)


def build_parameter_rows(
    requests: Sequence[ForecastRequest], predict_parameters: Callable[[list[CaseRecord]], FloatArray]
) -> FloatArray:
    """Return a row per timestamp: the case's three log-t parameters, then the elapsed minutes."""
    case_parameters = np.repeat(
        predict_parameters([request.booking for request in requests]),
        [len(request.timestamps) for request in requests],
        axis=0,
    )
    return np.column_stack([case_parameters, np.concatenate([request.elapsed_minutes for request in requests])])


def compute_duration_quantiles(parameters: FloatArray) -> FloatArray:
    """Return total minutes at `QUANTILE_LEVELS` for each row of log-t `parameters`."""
    degrees_of_freedom, centre, scale = parameters.T[..., None]
    return LogT(degrees_of_freedom, centre, scale, np.zeros_like(centre)).quantiles(np.array(QUANTILE_LEVELS))


def find_end_signals(chart: Chart, start: float, timestamp: float) -> dict[str, ChartEntry]:
    """Return the first neuromuscular reversal and the procedure finish, where documented by `timestamp`."""
    entries = [entry for entry in chart.get_valid_entries(-math.inf, timestamp) if entry.occurred_time > start]
    end_signals = {
        "reversal": next((entry for entry in entries if _REVERSAL_PATTERN.search(entry.name)), None),
        "procedure_finish": next((e for e in entries if e.is_milestone and e.name == "procedure_finish"), None),
    }
    return {name: entry for name, entry in end_signals.items() if entry}


def _fit_end_signal_parameters(cases: Sequence[PastCase]) -> dict[str, tuple[float, ...]]:
    minutes = defaultdict(list)
    for case in cases:
        for name, end_signal in find_end_signals(case.chart, case.start, END_OF_TIME).items():
            if end_signal.occurred_time < case.stop:
                minutes[name].append((case.stop - end_signal.occurred_time) / MINUTE)
    end_signal_parameters = {}
    for name, remaining_minutes in minutes.items():
        if len(remaining_minutes) >= _MIN_END_SIGNAL_CASES:
            log_median = np.full(len(remaining_minutes), np.log(np.median(remaining_minutes)))
            empty_statistics = np.tile(_EMPTY_STATISTICS, (len(remaining_minutes), 1))
            prior = NormalInverseGammaPrior.fit(log_median, empty_statistics, np.log(remaining_minutes))
            end_signal_parameters[name] = tuple(prior.predict(log_median, empty_statistics)[0])
    return end_signal_parameters


def _compute_shrunk_mean(statistics: FloatArray, global_mean: float) -> float:
    count, total, _squares = statistics
    return float((total + _GLOBAL_MEAN_PRIOR_CASES * global_mean) / (count + _GLOBAL_MEAN_PRIOR_CASES))


def _subtract_own_case(group_statistics: FloatArray, case_statistics: FloatArray) -> FloatArray:
    """Return leave-one-out statistics. The row of a case that belongs to no group is unchanged."""
    count, _total, _squares = group_statistics.T
    return np.where(count[:, None] > 0, group_statistics - case_statistics, group_statistics)


def _compute_log_scheduled_minutes(bookings: Sequence[CaseRecord]) -> FloatArray:
    return np.log([booking.scheduled_minutes or math.nan for booking in bookings])


def _build_group_keys(booking: CaseRecord, *, by_surgeon: bool) -> list[str]:
    """Return the group keys by procedure codes, then by name. They are hashed, since free text may be identifying."""
    surgeon = (booking.surgeon or "") if by_surgeon else None
    codes = sorted(booking.procedure_codes)
    words = re.findall(r"\w+", (booking.procedure or "").casefold())
    return [blake2b(repr((surgeon, name)).encode(), digest_size=6).hexdigest() for name in (codes, words) if name]
