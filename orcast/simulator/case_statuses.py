"""Conversion of a replay's case updates to the site engine's statuses, without building a message for each."""

from collections.abc import Iterable, Iterator, Mapping

from orcast.common.time import MINUTE
from orcast.config.sites import Site
from orcast.engine.cases.compact_updates import CompactUpdate
from orcast.engine.rooms.case_status import CaseStatus, StatusTick, convert_overruns

# A site's name, a status, and any later tick to advance it to. Plain tuples are fast to send to a subprocess.
CompactStatus = tuple[str, CaseStatus, StatusTick | None]


def build_compact_statuses(updates: Iterable[CompactUpdate], sites: Mapping[str, Site]) -> list[CompactStatus]:
    compact_statuses: list[CompactStatus] = []
    status_by_update_id: dict[int, CaseStatus] = {}
    for compact_update in updates:
        timestamp, _, update, changes = compact_update
        if update.booked_at is None:  # its status then has `as_of` as its booking time, which no tick would advance
            message = compact_update.to_message()
            compact_statuses.append((update.site, CaseStatus.from_update(message, sites.get(update.site)), None))
            continue
        if (status := status_by_update_id.get(id(update))) is None:
            status = status_by_update_id[id(update)] = CaseStatus.from_update(update, sites.get(update.site))
        tick = None
        if changes:
            forecast, last_vitals_at, gap_minutes = changes
            quantiles, overruns = tuple(forecast.remaining_quantiles), convert_overruns(forecast.overruns)
            tick = (timestamp, quantiles, overruns, last_vitals_at, gap_minutes and gap_minutes * MINUTE)
        compact_statuses.append((update.site, status, tick))
    return compact_statuses


def expand_statuses(compact_statuses: Iterable[CompactStatus]) -> Iterator[tuple[str, CaseStatus]]:
    """Yield each site's name and status."""
    return ((site, status.advance_to_tick(tick) if tick else status) for site, status, tick in compact_statuses)
