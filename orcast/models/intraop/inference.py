"""Incremental inference: each case is advanced only through the minutes after its cached state."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from orcast.charts.vitals_frames import ceil_to_minute
from orcast.common.arrays import FloatArray, IndexArray
from orcast.common.time import MINUTE
from orcast.models.forecaster import ForecastCache, ForecastRequest, RemainingTimeDistribution
from orcast.models.intraop.batch import BookingContext, InputBatch
from orcast.models.intraop.ensemble import Ensemble
from orcast.models.intraop.features import build_initial_feature_state, compute_features
from orcast.models.intraop.tiles import TILE_CASE_COUNT, TILE_ROW_COUNT
from orcast.models.intraop.windows import ChartWindow, collect_windows, compute_window_origin
from orcast.models.threads import map_in_parallel
from orcast.schemas.records import CaseRecord, Span

_STEPS_PER_BATCH = 5_000
_MAX_CACHE_LAG_SECONDS = 10 * MINUTE


ContextBuilder = Callable[[list[CaseRecord]], list[BookingContext]]


@dataclass(frozen=True, slots=True)
class CaseCache:
    """A case's state after the whole minute `last_step_time`. It can always be rebuilt from the chart."""

    context: BookingContext
    last_step_time: float
    is_initial: bool  # no step has been run yet
    feature_state: FloatArray
    lstm_state: FloatArray  # (members, 2, width)


@dataclass(frozen=True, slots=True)
class _StepTask:
    """Advances a request from `cache` to `until`, writing the forecasts at `timestamps` to `rows` of the output."""

    request_index: int
    request: ForecastRequest
    cache: CaseCache
    until: float
    timestamps: FloatArray
    rows: IndexArray

    @property
    def window(self) -> ChartWindow:
        as_of = max(self.until, self.request.timestamps[0])
        return ChartWindow(
            self.request.chart, self.request.start, self.cache.last_step_time, self.until, as_of, self.cache.is_initial
        )


class EnsembleRunner:
    """Runs an ensemble on batches of cases."""

    def __init__(self, ensemble: Ensemble, span: Span) -> None:
        self._ensemble = ensemble
        self._vocabulary = ensemble.vocabulary
        self._span = span

    def forecast(
        self,
        requests: Sequence[ForecastRequest],
        previous_caches: Sequence[ForecastCache | None],
        build_contexts: ContextBuilder,
    ) -> tuple[RemainingTimeDistribution, list[CaseCache]]:
        """Return the distributions for `requests`, and each request's cache after its last whole minute."""
        first_rows = list(accumulate((len(request.timestamps) for request in requests), initial=0))
        parameters = np.empty((first_rows[-1], 3, self._ensemble.component_count))
        caches = self._initialize_caches(requests, previous_caches, build_contexts)

        catch_up_tasks = [
            task for index, request in enumerate(requests) for task in _plan_catch_up(index, request, caches[index])
        ]
        caches = self._run_tasks(catch_up_tasks, caches, parameters)
        tasks = [
            task
            for index, request in enumerate(requests)
            for task in _plan_tasks(index, request, caches[index], first_rows[index])
        ]
        caches = self._run_tasks(tasks, caches, parameters)

        elapsed = np.concatenate([request.elapsed_minutes for request in requests])
        return self._ensemble.build_distribution(parameters, elapsed), caches

    def _initialize_caches(
        self,
        requests: Sequence[ForecastRequest],
        previous_caches: Sequence[ForecastCache | None],
        build_contexts: ContextBuilder,
    ) -> list[CaseCache]:
        """Return `previous_caches`, with an initial cache in place of each None."""
        # A correction starts a new request, usually with the same booking object, which is encoded only once.
        uncached_bookings = {
            id(request.booking): request.booking
            for request, cache in zip(requests, previous_caches, strict=True)
            if cache is None
        }
        contexts = (
            dict(zip(uncached_bookings, build_contexts(list(uncached_bookings.values())), strict=True))
            if uncached_bookings
            else {}
        )
        feature_state = build_initial_feature_state(self._vocabulary)
        lstm_state = np.zeros((len(self._ensemble.members), 2, self._ensemble.architecture.width))

        def build_initial_cache(request: ForecastRequest) -> CaseCache:
            minute = compute_window_origin(request.chart, self._span, request.timestamps[0])
            return CaseCache(
                contexts[id(request.booking)],
                minute,
                is_initial=True,
                feature_state=feature_state,
                lstm_state=lstm_state,
            )

        return [
            cache if isinstance(cache, CaseCache) else build_initial_cache(request)
            for request, cache in zip(requests, previous_caches, strict=True)
        ]

    def _run_tasks(self, tasks: list[_StepTask], caches: list[CaseCache], parameters: FloatArray) -> list[CaseCache]:
        """Write the rows of `parameters` for `tasks`, and return every request's updated cache."""
        if not tasks:
            return caches
        updated_caches: dict[int, CaseCache] = {}
        for batch_caches in map_in_parallel(partial(self._run_batch, parameters=parameters), list(_batch_tasks(tasks))):
            updated_caches.update(batch_caches)
        return [updated_caches.get(index, cache) for index, cache in enumerate(caches)]

    @torch.inference_mode()
    def _run_batch(self, tasks: list[_StepTask], parameters: FloatArray) -> dict[int, CaseCache]:
        window_batch = collect_windows([task.window for task in tasks], self._vocabulary)
        features, feature_state = compute_features(
            window_batch, np.array([task.cache.feature_state for task in tasks]), self._vocabulary
        )
        case_indices, step_indices = _locate_forecasts(tasks)
        contexts = [task.cache.context for task in tasks]
        estimate = np.array([context.estimate for context in contexts])[case_indices]
        batch = InputBatch.from_features(
            features, contexts, case_indices, step_indices, estimate, self._vocabulary, torch.float64
        )
        initial_states = torch.from_numpy(np.stack([task.cache.lstm_state for task in tasks], axis=2))
        forecasts, states = self._ensemble.run_batch(batch, initial_states, window_batch.step_counts)

        rows = np.concatenate([task.rows for task in tasks])
        parameters[rows] = forecasts.numpy()[: len(rows)]
        final_states = states.numpy()
        # Copy the slices so that the batch's arrays can be freed.
        return {
            task.request_index: CaseCache(
                task.cache.context,
                task.until,
                is_initial=False,
                feature_state=feature_state[index].copy(),
                lstm_state=final_states[:, :, index].copy(),
            )
            for index, task in enumerate(tasks)
            if task.until % MINUTE == 0  # a provisional step is not cached
        }


def _locate_forecasts(tasks: list[_StepTask]) -> tuple[IndexArray, IndexArray]:
    """Return the task index and the step index of each forecast in a batch, repeated to fill the last tile."""
    case_indices = np.repeat(np.arange(len(tasks)), [len(task.timestamps) for task in tasks])
    timestamps = np.concatenate([task.timestamps for task in tasks])
    cached_times = np.array([task.cache.last_step_time for task in tasks])[case_indices]
    step_counts = np.ceil((timestamps - cached_times) / MINUTE).astype(np.intp)
    row_count = math.ceil(len(timestamps) / TILE_ROW_COUNT) * TILE_ROW_COUNT
    return np.resize(case_indices, row_count), np.resize(step_counts - 1, row_count)


def _plan_catch_up(request_index: int, request: ForecastRequest, cache: CaseCache) -> Iterator[_StepTask]:
    """Yield a task that advances a lagging `cache`, since every provisional forecast starts from it."""
    minute = ceil_to_minute(request.timestamps[0]) - MINUTE
    if minute - cache.last_step_time > _MAX_CACHE_LAG_SECONDS and (request.timestamps % MINUTE).any():
        yield _StepTask(request_index, request, cache, minute, timestamps=np.empty(0), rows=np.empty(0, np.intp))


def _plan_tasks(request_index: int, request: ForecastRequest, cache: CaseCache, first_row: int) -> Iterator[_StepTask]:
    """Yield one task for the whole minutes of `request`, and a provisional task for each time between minutes."""
    is_whole_minute = request.timestamps % MINUTE == 0
    last_minute = math.floor(request.timestamps[-1] / MINUTE) * MINUTE
    if last_minute > cache.last_step_time:
        yield _StepTask(
            request_index,
            request,
            cache,
            last_minute,
            request.timestamps[is_whole_minute],
            first_row + np.flatnonzero(is_whole_minute),
        )
    for index in np.flatnonzero(~is_whole_minute):
        timestamp = float(request.timestamps[index])
        yield _StepTask(request_index, request, cache, timestamp, np.array([timestamp]), np.array([first_row + index]))


def _batch_tasks(tasks: list[_StepTask]) -> Iterator[list[_StepTask]]:
    """Yield batches of `tasks`, longest first to minimize padding."""
    tasks = sorted(tasks, key=lambda task: task.until - task.cache.last_step_time, reverse=True)
    start = 0
    while start < len(tasks):
        batch_size = max(1, _STEPS_PER_BATCH // tasks[start].window.step_count // TILE_CASE_COUNT) * TILE_CASE_COUNT
        yield tasks[start : start + batch_size]
        start += batch_size
