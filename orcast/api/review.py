"""The review of how the rooms ran, computed from records without a model."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from orcast.analytics.daily_review.day_log import CaseTimes, DayLog
from orcast.analytics.review.cases import SiteCases, select_reviewed_cases
from orcast.archive.reader import ArchiveDataset, is_archive, list_files_in_range, read_messages
from orcast.common.arguments import AnyPath, ProgressCallback, parse_date, print_to_stderr, to_optional_path
from orcast.config.sites import Site
from orcast.connectors.site_blocks import load_block_schedules
from orcast.schemas.rooms import Alert, Room, RoomAction
from orcast.sources.date_range import DateRange
from orcast.sources.loading import load_required_sites
from orcast.sources.records import Records, RecordSource, between, list_input_paths
from orcast.sources.tables import TableOptions

if TYPE_CHECKING:
    import pyarrow as pa

_ARCHIVED_MESSAGE_TYPES: dict[ArchiveDataset, type[Room | Alert | RoomAction]] = {
    "rooms": Room,
    "alerts": Alert,
    "entries": RoomAction,
}


class Review(dict[str, Any]):
    """The contents of review.json. `str` gives the main findings, and a notebook renders the HTML page."""

    @property
    def tables(self) -> dict[str, pa.Table]:
        """The worksheets of review.xlsx as flat tables, by title."""
        from orcast.analytics.review.output import build_worksheets

        return build_worksheets(self)

    def save(self, folder: AnyPath) -> None:
        """Write review.html, review.xlsx and review.json to the directory `folder`."""
        from orcast.analytics.review.output import write_review

        write_review(Path(folder), self)

    def __str__(self) -> str:
        if "day" in self:
            return "\n".join(_format_day_summary(name, site) for name, site in self["day"]["sites"].items())
        lines = [
            f"{rank}. {finding['action']} at {finding['site']}: up to {finding['hours_a_week']:.1f} hours a week."
            for rank, finding in enumerate(self["worth_changing"], 1)
        ]
        for name, site in self["sites"].items():
            lines += [f"At {name}: {change['action']}." for change in site["block_allocation"]["changes"]]
            lines += [f"At {name}, {sentence}" for sentence in site["late_rooms"]]
            if not site["room_days"] and (booking_error := site["overall"]["booking_error"]):
                lines.append(f"At {name}, booked lengths were off by {booking_error['value']:.0f} minutes on average.")
        return "\n".join(lines) or "These records are too few, or too bare, to show anything worth changing."

    def _repr_html_(self) -> str:
        from orcast.analytics.review.output import render_review_page
        from orcast.presentation.pages import wrap_in_iframe

        return wrap_in_iframe("Review", render_review_page(self))


def review(
    records: Records,
    *,
    config: AnyPath,
    day: str | date | None = None,
    surgeons: bool = False,
    blocks: AnyPath | None = None,
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> Review:
    """Measure utilisation, on-time first cases, turnovers, overtime, idle time, cancellations and booking error.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        config: The settings file, with the sites' time zones and shift ends.
        day: Review this one day, room by room. From an archive, the forecasts that were sent are included.
        surgeons: Whether to list each surgeon's figures.
        blocks: A sheet with the block schedule. By default it is the settings' `block_schedule`, or else is inferred.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        The review, as a dictionary with a `save` method.

    Raises:
        OrcastError: The input or the settings are invalid, or no case began at a configured site.

    Examples:
        >>> review = orcast.review("last-year.xlsx", config="sites.toml")
        >>> review["sites"]["main"]["turnover_median_minutes"] > 0
        True
        >>> review.save("review")
    """
    sites = load_required_sites(config)
    block_schedules = load_block_schedules(sites, to_optional_path(blocks))
    review_date = None if day is None else parse_date(day)
    source = RecordSource(
        between(records, review_date, review_date),
        sites,
        say,
        table,
        skip_measurements=True,
        keep_staff_names=surgeons,
    )
    cases, notes = select_reviewed_cases(source.read_charts().values(), sites, source.name)
    import_notes = source.import_summary.format_notes("review") if source.import_summary else []

    from orcast.analytics.review.summary import build_review

    result = Review(
        build_review(cases, sites, include_surgeons=surgeons, block_schedules=block_schedules),
        notes=[*notes, *import_notes],
    )
    if review_date:
        result["day"] = _build_daily_review(
            review_date, cases, sites, [path for path in list_input_paths(records) if is_archive(path)]
        )
    for note in notes:
        say(note)
    return result


def _build_daily_review(
    day: date, cases: Mapping[str, SiteCases], sites: Mapping[str, Site], archives: list[Path]
) -> dict[str, Any]:
    from orcast.analytics.daily_review.summary import build_daily_review, format_day_title

    logs = {name: DayLog(name, sites[name], day) for name in cases}
    # A working day can overlap the previous and the next UTC date.
    date_range = DateRange(day, day).expand_bounds(1)
    for archive in archives:
        for dataset, message_type in _ARCHIVED_MESSAGE_TYPES.items():
            for path in list_files_in_range(archive, dataset, date_range.first, date_range.last):
                for message in read_messages(path, message_type):
                    if message.site in logs:
                        logs[message.site].add_message(message)

    by_site = {}
    for name, log in logs.items():
        case_times = [
            CaseTimes(visit.room, visit.room_in_time, visit.room_out_time)
            for visit in cases[name].performed
            if visit.room
        ]
        by_site[name] = build_daily_review(log, case_times)
    return {"date": day.isoformat(), "title": format_day_title(day), "sites": by_site}


def _format_day_summary(name: str, site: Mapping[str, Any]) -> str:
    if site["mean_error_minutes"] is None:
        return f"{name}: these records do not have what orcast said that day."
    return f"{name}: the rooms' expected ends were off by {site['mean_error_minutes']:.0f} minutes on average."
