"""Assembles the contents of review.json."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from datetime import date
from functools import partial
from typing import Any, TypeVar

from orcast.analytics.blocks.allocation import recommend_allocation
from orcast.analytics.blocks.usage import RoomHistory, infer_blocks, match_blocks, summarize_blocks
from orcast.analytics.review.cases import BookedCase, SiteCases
from orcast.analytics.review.findings import describe_late_rooms, find_booking_biases, rank_findings
from orcast.analytics.review.metrics import Observation, collect_observations, compute_metrics, group_observations
from orcast.analytics.review.staffing import get_week_start, recommend_staffing
from orcast.config.sites import WEEKDAYS, Site
from orcast.presentation.pages import to_json_value
from orcast.presentation.text import build_natural_sort_key
from orcast.schemas.blocks import Block

REVIEW_VERSION = 1

_MAX_WEEKLY_PERIODS = 26
_TOP_FINDING_COUNT = 3
_MISSING_GROUP_LABEL = "Not given"

KeyT = TypeVar("KeyT", bound=Hashable)


def build_review(
    cases: Mapping[str, SiteCases],
    sites: Mapping[str, Site],
    *,
    include_surgeons: bool,
    block_schedules: Mapping[str, Sequence[Block]] | None = None,
) -> dict[str, Any]:
    """Compute the review of every site.

    Args:
        cases: The cases by site name. Each site must have at least one performed case.
        sites: The site settings.
        include_surgeons: Whether to add metrics grouped by surgeon.
        block_schedules: The blocks by site name. A site with none has its blocks inferred.

    Returns:
        The contents of review.json, in JSON-compatible types.
    """
    by_site = {
        name: to_json_value(
            _summarize_site(
                site_data, sites[name], (block_schedules or {}).get(name), include_surgeons=include_surgeons
            )
        )
        for name, site_data in cases.items()
    }
    all_findings = [
        {"site": name, **finding} for name, site_data in by_site.items() for finding in site_data["findings"]
    ]
    return {
        "version": REVIEW_VERSION,
        "first_day": min(filter(None, (site_data["first_day"] for site_data in by_site.values())), default=None),
        "last_day": max(filter(None, (site_data["last_day"] for site_data in by_site.values())), default=None),
        "worth_changing": _select_top_findings(all_findings),
        "sites": by_site,
    }


def _select_top_findings(all_findings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the largest findings, with each action only once, at the site where it saves most."""
    findings_by_action: dict[str, dict[str, Any]] = {}
    for finding in sorted(all_findings, key=lambda finding: -finding["hours_a_week"]):
        findings_by_action.setdefault(finding["action"], finding)
    return list(findings_by_action.values())[:_TOP_FINDING_COUNT]


def _summarize_site(
    cases: SiteCases, site: Site, block_schedule: Sequence[Block] | None, *, include_surgeons: bool
) -> dict[str, Any]:
    history = RoomHistory.from_cases(cases.performed, site)
    opening, days = history.opening, history.room_days
    observations = collect_observations(cases, days)
    compute_group_metrics = partial(
        compute_metrics, has_cancellations=bool(cases.cancelled), has_shifts=any(day.shift_end for day in days)
    )
    dated_observations = [observation for observation in observations if observation.case.has_date]

    def summarize_groups(
        key: Callable[[BookedCase], KeyT],
        label: Callable[[KeyT], str],
        order: Callable[[KeyT], Any],
        selected_observations: list[Observation] = dated_observations,
    ) -> list[Any]:
        groups = group_observations(selected_observations, key)
        return [
            {"name": label(group_key), **compute_group_metrics(groups[group_key])}
            for group_key in sorted(groups, key=order)
        ]

    def summarize_by_name(get_name: Callable[[BookedCase], str]) -> list[Any]:
        return summarize_groups(
            get_name, lambda name: name or _MISSING_GROUP_LABEL, build_natural_sort_key, observations
        )

    dates = {case.day for case in cases.performed if case.has_date}
    week_count = len({get_week_start(day) for day in dates})
    period = "week" if week_count <= _MAX_WEEKLY_PERIODS else "month"
    groups = {
        "room": summarize_by_name(lambda case: case.room),
        "service": summarize_by_name(lambda case: case.service),
        "weekday": summarize_groups(
            lambda case: case.day.weekday(), lambda weekday_index: WEEKDAYS[weekday_index].capitalize(), int
        ),
        period: summarize_groups(lambda case: _get_period_start(case.day, period), date.isoformat, date.toordinal),
    }
    if include_surgeons:
        groups["surgeon"] = summarize_by_name(lambda case: case.surgeon)

    overall = compute_group_metrics(observations)
    booking_biases = find_booking_biases(cases.performed)
    late_staffing = recommend_staffing(days, site, opening)
    blocks = match_blocks(block_schedule, history) if block_schedule else infer_blocks(history)
    return {
        "first_day": min(dates, default=None),
        "last_day": max(dates, default=None),
        "cases": len(cases.performed),
        "room_days": len(days),
        "opening": opening,
        "first_case_on_time": overall["first_cases_on_time"] and overall["first_cases_on_time"].value,
        "turnover_median_minutes": overall["turnover"] and overall["turnover"].value,
        "overtime_hours": overall["overtime_hours"],
        "out_of_hours_hours": overall["out_of_hours_hours"],
        "late_rooms": describe_late_rooms(observations),
        "overall": overall,
        "by": groups,
        "worst_booked": booking_biases,
        "staffing": late_staffing,
        "blocks_inferred": not block_schedule,
        "blocks": summarize_blocks(blocks, history, include_surgeons=include_surgeons),
        "block_allocation": recommend_allocation(blocks, history),
        "findings": rank_findings(dated_observations, days, booking_biases, late_staffing, week_count) if dates else [],
        "remarks": dict(cases.caveat_counts),
    }


def _get_period_start(day: date, period: str) -> date:
    return get_week_start(day) if period == "week" else day.replace(day=1)
