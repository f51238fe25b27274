from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("evaluate")
@options.add_records_argument
@options.model
@options.config
@click.option("--out", type=options.OUTPUT, required=True, help="The directory for report.html and report.json.")
@click.option(
    "--compare", type=options.DIRECTORY, multiple=True, help="Another model, such as a --preset published one."
)
@click.option(
    "--train", type=options.FILE_OR_DIRECTORY, help="Records for LightGBM to learn from, if RECORDS lacks the model's."
)
@click.option("--lightgbm/--no-lightgbm", default=True, help="Fit LightGBM to compare with, where it is installed.")
@click.option("--roster", type=options.FILE, help="A spreadsheet of shifts, to score the relief advice with.")
@click.option("--surgeons", is_flag=True, help="Show a spreadsheet's surgeons by name, in place of pseudonyms.")
@options.seed
@options.add_table_options
def run_command(
    records: "Records",
    model: Path,
    config: Path | None,
    out: Path,
    compare: tuple[Path, ...],
    train: Path | None,
    lightgbm: bool,
    roster: Path | None,
    surgeons: bool,
    seed: int,
    **table: Unpack["TableOptions"],
) -> None:
    """Score a model against simpler methods on past cases, and say whether to trust it.

    Cases that the model was trained on are left out, unless there are no others. With --config, shift ends, rooms
    and alerts are scored too.
    """
    from orcast.api.evaluation import evaluate
    from orcast.common.files import validate_replaceable_directory

    validate_replaceable_directory(out, "report.json")
    report = evaluate(
        records,
        model,
        config=config,
        compare=compare,
        training=train,
        lightgbm=lightgbm,
        roster=roster,
        surgeons=surgeons,
        seed=seed,
        say=options.print_progress,
        **table,
    )
    report.save(out)
    click.echo(report)
    options.print_progress(f"Wrote {out / 'report.html'} and {out / 'report.json'}")
