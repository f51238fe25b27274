"""Loads each site's block schedule."""

from collections.abc import Mapping
from pathlib import Path

from orcast.common.errors import OrcastError
from orcast.config.sites import Site, normalize_label
from orcast.schemas.blocks import Block


def load_block_schedules(sites: Mapping[str, Site], path: Path | None = None) -> dict[str, list[Block]]:
    """Return the blocks of each site that has a schedule, by site name.

    Args:
        sites: The site settings. Each may name a sheet as `capacity.block_schedule`.
        path: A sheet to use in place of those. It needs a `site` column if there are several sites.

    Raises:
        OrcastError: A sheet is invalid, or does not say which of `sites` its blocks belong to.
    """
    paths = {name: path or site.capacity.block_schedule for name, site in sites.items()}
    schedules: dict[str, list[Block]] = {}
    for sheet_path in set(filter(None, paths.values())):
        from orcast.connectors.block_schedule import read_block_schedule

        site_names = [name for name in sites if paths[name] == sheet_path]
        for stated_site, blocks in read_block_schedule(sheet_path).items():
            candidates = site_names if stated_site is None else sites
            matches = [name for name in candidates if normalize_label(stated_site or name) == normalize_label(name)]
            if len(matches) != 1:
                raise OrcastError(
                    f"{sheet_path}: a block's site is {stated_site!r}; expected one of {', '.join(sites)}"
                )
            if matches[0] in site_names:
                schedules.setdefault(matches[0], []).extend(blocks)
    return schedules
