"""Evaluation of a model against baselines on past cases."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from orcast.charts.history import get_booking_at_start
from orcast.common.arguments import AnyPath, ProgressCallback, print_to_stderr
from orcast.common.errors import OrcastError
from orcast.config.settings_file import load_section
from orcast.evaluation.settings import EvaluationSettings
from orcast.sources.loading import (
    import_torch,
    load_model_expectations,
    load_optional_note_settings,
    load_required_sites,
    resolve_model,
    verify_model,
)
from orcast.sources.records import Records, RecordSource
from orcast.sources.rosters import build_past_rosters, load_roster
from orcast.sources.tables import DataFrame, TableOptions, to_arrow_table

if TYPE_CHECKING:
    import pyarrow as pa

    from orcast.evaluation.external import ExternalForecaster, QuantileTable
    from orcast.models.model import Model


class Report(dict[str, Any]):
    """The contents of report.json. `str` gives the verdict, and a notebook renders the HTML page."""

    @property
    def scores(self) -> pa.Table:
        """A row for each `forecaster`: its `crps`, and the model's paired `model_gain` and `model_ratio` against it."""
        from orcast.evaluation.report.tables import build_scores_table

        return build_scores_table(self)

    @property
    def tables(self) -> dict[str, pa.Table]:
        """The report's sections as flat tables, by name."""
        from orcast.evaluation.report.tables import build_report_tables

        return build_report_tables(self)

    def save(self, folder: AnyPath) -> None:
        """Write report.html and report.json to the directory `folder`."""
        from orcast.evaluation.report.page import write_report

        write_report(Path(folder), self)

    def __str__(self) -> str:
        verdict = self["verdict"]
        return "\n".join([verdict["before_surgery"], verdict["headline"], *verdict["points"]])

    def _repr_html_(self) -> str:
        from orcast.evaluation.report.page import render_report
        from orcast.presentation.pages import wrap_in_iframe

        return wrap_in_iframe("Report", render_report(self))


def evaluate(
    records: Records,
    model: Model | AnyPath,
    *,
    config: AnyPath | None = None,
    compare: Sequence[Model | AnyPath] | Mapping[str, Model | AnyPath | DataFrame | ExternalForecaster] = (),
    training: Records | None = None,
    roster: AnyPath | None = None,
    surgeons: bool = False,
    lightgbm: bool = True,
    seed: int = 0,
    say: ProgressCallback = print_to_stderr,
    **table: Unpack[TableOptions],
) -> Report:
    """Score a model against baselines on past cases, and give a verdict.

    Training cases are excluded, unless there are no others.

    Args:
        records: A file, a directory, an archive, a DataFrame, records, or a list of those.
        model: A model, or its directory.
        config: The settings file. With it, shift ends, rooms and alerts are scored too.
        compare: More models to score on the same cases, or a dictionary of forecasters by name. Its values can be
            models, tables with `case_id`, `as_of` and `q05` to `q95`, or objects with the `forecast` method of
            `Forecaster`, which are given only what had been documented by each time.
        training: Records to fit LightGBM on. Defaults to the model's training cases in `records`.
        roster: A spreadsheet of shifts. With it, the relief advice is compared with relieving at each shift end.
        surgeons: Whether to show a spreadsheet's surgeons by name, in place of their pseudonyms.
        lightgbm: Whether to fit the LightGBM baseline, if it is installed.
        seed: The seed for resampling and for LightGBM.
        say: Receives progress messages and warnings.
        **table: The options of `import_table`, for any spreadsheet in `records`.

    Returns:
        The report, as a dictionary with a `save` method, and flat `scores` and `tables`.

    Raises:
        OrcastError: The input, the settings, a model or a compared forecaster is invalid.

    Examples:
        >>> report = orcast.evaluate("records.jsonl", "model", config="sites.toml", lightgbm=False)
        >>> report["cases"]["in_sample"]
        False
        >>> report.save("report")
    """
    sites = load_required_sites(config)
    settings = EvaluationSettings() if config is None else load_section(Path(config), "evaluation", EvaluationSettings)
    roster_table = None if roster is None else load_roster(roster, sites, table)
    expectations = load_model_expectations(model)
    other_models, external_forecasters = _split_compared_forecasters(compare)
    name, *other_names = _build_model_names([model, *other_models.values()])
    if not isinstance(compare, Mapping):
        other_models = dict(zip(other_names, other_models.values(), strict=True))
    create_source = partial(
        RecordSource,
        sites=sites,
        on_progress=say,
        table=table,
        expectations=expectations,
        notes=load_optional_note_settings(config),
    )
    charts = create_source(records).read_charts(import_torch).values()
    training_charts = None if training is None else create_source(training).read_charts().values()

    from orcast.evaluation.report import builder
    from orcast.evaluation.report.subprocesses import open_section_pool

    model = resolve_model(model)
    surgeon_names = {}
    if surgeons:
        named_source = RecordSource(
            records,
            sites,
            lambda message: None,
            table,
            expectations=expectations,
            skip_measurements=True,
            keep_staff_names=True,
        )
        surgeon_names = {
            case_id: surgeon
            for case_id, chart in named_source.read_charts().items()
            if (surgeon := get_booking_at_start(chart, model.span).surgeon)
        }
    with open_section_pool(len(charts) if sites else 0) as section_pool:
        report = builder.build_report(
            charts,
            model,
            sites,
            settings,
            name=name,
            challengers={other_name: resolve_model(other_model) for other_name, other_model in other_models.items()},
            external_forecasters=external_forecasters,
            surgeon_names=surgeon_names,
            training_charts=training_charts,
            include_lightgbm=lightgbm,
            seed=seed,
            section_pool=section_pool,
            on_progress=say,
        )
    if roster_table:
        from orcast.evaluation.relief import build_relief_section, format_relief_summary

        say("Following the relief advice, at each cost of a handoff")
        rosters = build_past_rosters(roster_table, sites, (chart.last_documented_time for chart in charts))
        report["relief"] = build_relief_section(charts, model, sites, rosters, settings.relief_days)
        report["verdict"]["points"].append(format_relief_summary(report["relief"]))
    for note in report["notes"]:
        say(note)
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
    return Report(report)


def _split_compared_forecasters(
    compare: Sequence[Any] | Mapping[str, Any],
) -> tuple[dict[str, Model | AnyPath], dict[str, QuantileTable | ExternalForecaster]]:
    """Validate `compare`, and return its models and its other forecasters. A sequence is keyed by index."""
    if isinstance(compare, str | PathLike) or not isinstance(compare, Sequence | Mapping):
        raise OrcastError(f'compare must be a list of models, or {{"name": forecaster}}; got {type(compare).__name__}')
    models: dict[str, Model | AnyPath] = {}
    external_forecasters: dict[str, QuantileTable | ExternalForecaster] = {}
    for key, forecaster in compare.items() if isinstance(compare, Mapping) else enumerate(compare):
        from orcast.evaluation.external import ExternalForecaster, QuantileTable
        from orcast.models.model import Model

        name = str(key)
        if isinstance(forecaster, Model | str | PathLike):
            verify_model(forecaster)
            models[name] = forecaster
        elif not isinstance(compare, Mapping):
            raise OrcastError(f'compare[{key}] is not a model, so it needs a name: pass compare={{"name": forecaster}}')
        elif isinstance(forecaster, DataFrame):
            external_forecasters[name] = QuantileTable(name, to_arrow_table(forecaster))
        elif isinstance(forecaster, ExternalForecaster):
            external_forecasters[name] = forecaster
        else:
            raise OrcastError(
                f"compare[{key!r}] must be a model, a table or an object with a forecast method;"
                f" got {type(forecaster).__name__}"
            )
    return models, external_forecasters


def _build_model_names(models: Sequence[Model | AnyPath]) -> list[str]:
    """Return each model's display name: its directory name if unique, otherwise its path, or its id if unsaved."""
    directory_names = [Path(model).absolute().name if isinstance(model, str | PathLike) else None for model in models]
    names = []
    for model, directory_name in zip(models, directory_names, strict=True):
        if directory_name is None:
            names.append(f"model {resolve_model(model).id}")
        else:
            names.append(directory_name if directory_names.count(directory_name) == 1 else str(model))
    return names
