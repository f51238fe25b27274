"""Turns a roster file into the messages that the site engines take."""

from collections.abc import Iterable, Mapping
from datetime import time, timedelta
from pathlib import Path

from orcast.common.arguments import AnyPath
from orcast.config.sites import Site
from orcast.connectors.roster import RosterTable, read_roster
from orcast.schemas.staff import Roster
from orcast.sources.tables import TableOptions

# A case lasts at most two days, and a shift that covers it can start a day earlier.
_DAY_OFFSETS = range(-3, 3)


def load_roster(path: AnyPath, sites: Mapping[str, Site], table: TableOptions) -> RosterTable:
    """Read the roster at `path`, with the `dates` and `site` options of `table`."""
    return read_roster(Path(path), sites, dates=table.get("dates"), default_site=table.get("site"))


def build_past_rosters(table: RosterTable, sites: Mapping[str, Site], timestamps: Iterable[float]) -> list[Roster]:
    """Return the rosters of the days around `timestamps`. Each takes effect at the start of the day before its own."""
    rosters = []
    timestamps = list(timestamps)
    for name in table.site_names:
        site = sites[name]
        case_days = {site.to_local_datetime(timestamp).date() for timestamp in timestamps}
        for day in sorted({day + timedelta(days=offset) for day in case_days for offset in _DAY_OFFSETS}):
            if roster := table.build_roster(name, day, site.to_timestamp(day - timedelta(days=1), time(0))):
                rosters.append(roster)
    return rosters
