"""The report's section on rooms, from a replay of the latest complete days."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from datetime import date
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from orcast.charts.chart import END_OF_TIME, Chart
from orcast.charts.history import History, PastCase
from orcast.common.arrays import FloatArray
from orcast.config.sites import Site
from orcast.evaluation.report.subprocesses import submit_section
from orcast.evaluation.report.verdicts import NotScoredError
from orcast.evaluation.rooms.hourly_scores import compute_hourly_scores
from orcast.evaluation.rooms.overruns import score_shift_overruns
from orcast.evaluation.rooms.queries import RoomQuery, build_room_queries
from orcast.evaluation.rooms.scorer import RoomForecastSample, RoomScorer
from orcast.evaluation.settings import EvaluationSettings
from orcast.models.model import Model
from orcast.models.rooms.room_model import RoomModel
from orcast.simulator.case_statuses import CompactStatus, build_compact_statuses, expand_statuses
from orcast.simulator.replay import replay_cases


class _SiteDay(NamedTuple):
    day: date
    site: str


def submit_rooms_section(
    history: History,
    is_scored: Callable[[PastCase], bool],
    model: Model,
    sites: Mapping[str, Site],
    settings: EvaluationSettings,
    lightgbm_history: History | None = None,
    pool: Executor | None = None,
) -> Callable[[], dict[str, Any]]:
    """Start to score the room forecasts and alerts, and return a function that finishes the section.

    Args:
        history: All past cases.
        is_scored: Whether a case is in the test set. A day is replayed only if all its finished cases are.
        model: The model to evaluate.
        sites: Site settings, by name.
        settings: The report's assumptions and limits.
        lightgbm_history: LightGBM's training data. It is compared only if it is installed and this has enough days.
        pool: The result of `open_section_pool`.

    Raises:
        NotScoredError: There is no day to replay.
    """
    if not sites:
        raise NotScoredError("there are no settings to give the shift ends (--config)")
    if not settings.room_days:
        raise NotScoredError("the settings have room_days = 0")
    if not any(case.booking.room for case in history.cases):
        raise NotScoredError("the records name no rooms")
    complete_days = _group_complete_days(history, is_scored, sites)
    dates = sorted({key.day for key in complete_days}, reverse=True)[: settings.room_days]
    selected_charts = [chart for key, charts in complete_days.items() if key.day in dates for chart in charts]
    if not selected_charts:
        raise NotScoredError("no site in the settings has a whole day that the model was not trained on")
    interval_minutes = settings.room_every_minutes
    end = max(chart.last_documented_time for chart in selected_charts)
    batches = replay_cases(selected_charts, model, sites, every_minutes=interval_minutes, until=end)
    cases = [case for batch in batches for case in build_compact_statuses(batch.compact_updates, sites)]
    get_scores = submit_section(pool, partial(_score_rooms, cases, model.habits, sites, settings))

    def finish_section() -> dict[str, Any]:
        queries = build_room_queries(History.from_charts(selected_charts, history.span), sites)
        lightgbm_quantiles = _predict_with_lightgbm(queries, lightgbm_history, sites) if queries else None
        scores, shifts, samples = get_scores()
        hourly = (
            compute_hourly_scores(queries, samples, lightgbm_quantiles).model_dump(mode="json") if queries else None
        )
        return {"days": len(dates), "every_minutes": interval_minutes, **scores, "hourly": hourly, "shifts": shifts}

    return finish_section


def _score_rooms(
    cases: list[CompactStatus], room_model: RoomModel, sites: Mapping[str, Site], settings: EvaluationSettings
) -> tuple[dict[str, Any], list[dict[str, Any]], list[RoomForecastSample]]:
    """Run the site engines on `cases`. Return the rooms' scores, each shift end's scores, and the sampled rooms."""
    scorer = RoomScorer(
        sites,
        room_model,
        every_minutes=settings.room_every_minutes,
        hour=settings.room_hour,
        decision_hours=settings.decision_hours,
    )
    scorer.add_cases(expand_statuses(cases))
    scores = scorer.compute_scores().model_dump(mode="json")
    shifts = score_shift_overruns(scorer.iter_shift_end_outcomes(), settings)
    return scores, [shift_scores.model_dump(mode="json") for shift_scores in shifts], scorer.samples


def _predict_with_lightgbm(
    queries: Sequence[RoomQuery], training_history: History | None, sites: Mapping[str, Site]
) -> FloatArray | None:
    if training_history is None or find_spec("lightgbm") is None:
        return None
    from orcast.evaluation.baselines.lightgbm_rooms import LightGbmRoomForecaster

    query_days = {(query.room_day.site, query.room_day.day) for query in queries}

    def is_on_another_day(case: PastCase) -> bool:
        site = sites.get(case.booking.site)
        return site is not None and (case.booking.site, site.get_working_day(case.start)) not in query_days

    forecaster = LightGbmRoomForecaster.fit(
        replace(training_history, cases=list(filter(is_on_another_day, training_history.cases))), sites
    )
    return forecaster.predict(queries) if forecaster else None


def _group_complete_days(
    history: History, is_scored: Callable[[PastCase], bool], sites: Mapping[str, Site]
) -> dict[_SiteDay, list[Chart]]:
    """Return the charts of each site-day whose finished cases are all scored, since a partial schedule is invalid."""
    finished_by_day: dict[_SiteDay, list[PastCase]] = defaultdict(list)
    for case in history.cases:
        if site := sites.get(case.booking.site):
            finished_by_day[_SiteDay(site.get_working_day(case.start), case.booking.site)].append(case)
    charts_by_day = {
        key: [case.chart for case in cases] for key, cases in finished_by_day.items() if all(map(is_scored, cases))
    }

    # Cases that never finished were on their day's schedule too.
    for chart in (*history.unstarted_charts, *history.unfinished_charts):
        booking = chart.get_booking(END_OF_TIME)
        if booking is None or booking.site not in sites:
            continue
        scheduled_start = booking.scheduled_start.timestamp() if booking.scheduled_start else chart.last_documented_time
        key = _SiteDay(sites[booking.site].get_working_day(scheduled_start), booking.site)
        if key in charts_by_day:
            charts_by_day[key].append(chart)
    return charts_by_day
