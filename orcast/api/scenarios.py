"""What-if scenarios over a past period, computed from records without a model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from orcast.analytics.review.cases import group_cases_by_site
from orcast.analytics.scenarios.definition import load_scenario, parse_scenario
from orcast.common.arguments import AnyPath, ProgressCallback, print_to_stderr
from orcast.presentation.text import format_count
from orcast.sources.loading import load_required_sites
from orcast.sources.records import Records, RecordSource
from orcast.sources.tables import TableOptions


class ScenarioReport(dict[str, Any]):
    """The contents of scenario.json. `str` gives each site's conclusion, and a notebook renders the HTML page."""

    def save(self, folder: AnyPath) -> None:
        """Write scenario.html, scenario.xlsx and scenario.json to the directory `folder`."""
        from orcast.analytics.scenarios.output import write_scenario

        write_scenario(Path(folder), self)

    def __str__(self) -> str:
        from orcast.analytics.scenarios.output import format_verdict

        return "\n".join(f"{name}: {format_verdict(site)}" for name, site in self["sites"].items())

    def _repr_html_(self) -> str:
        from orcast.analytics.scenarios.output import render_scenario
        from orcast.presentation.pages import wrap_in_iframe

        return wrap_in_iframe("Scenario", render_scenario(self))


def scenario(
    records: Records,
    *,
    config: AnyPath,
    scenario: AnyPath | Mapping[str, Any],
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> ScenarioReport:
    """Simulate a past period with some changes, and compare it with the same simulation without them.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        config: The settings file, with the sites' time zones and shift ends.
        scenario: The changes, as a TOML file or as a dictionary with the same keys.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        The comparison, as a dictionary with a `save` method.

    Raises:
        OrcastError: An input is invalid, or `scenario` names a room or service that the records lack.

    Examples:
        >>> result = orcast.scenario("records.jsonl", config="sites.toml", scenario={"turnover_reduction_minutes": 10})
        >>> site = result["sites"]["main"]
        >>> site["scenario"]["overtime_hours"] <= site["baseline"]["overtime_hours"]
        True
        >>> result.save("scenario")
    """
    changes = parse_scenario(scenario, "scenario") if isinstance(scenario, Mapping) else load_scenario(Path(scenario))
    sites = load_required_sites(config)
    source = RecordSource(records, sites, say, table, skip_measurements=True)
    cases, unknown_site_counts = group_cases_by_site(source.read_charts().values(), sites)
    for name, count in unknown_site_counts.items():
        say(f"The scenario omits {format_count(count, 'case')}, as the settings have no site {name!r}.")

    from orcast.analytics.scenarios.summary import build_scenario_report

    return ScenarioReport(build_scenario_report(cases, sites, changes))
