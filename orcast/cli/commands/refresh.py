from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("refresh")
@partial(options.add_records_argument, required=False)
@click.option("--model", type=options.OUTPUT, required=True, help="The directory of the live model.")
@options.config
@click.option("--replace", is_flag=True, help="Make the new model live if it is no worse.")
@click.option("--go-back", is_flag=True, help="Only make the previous model live again. It takes no RECORDS.")
@click.option("--preset", type=click.Choice(["default", "quick"]), default="default", help="As in `orcast train`.")
@options.relative_values
@options.seed
@options.add_table_options
def run_command(
    records: "Records | None",
    model: Path,
    config: Path | None,
    replace: bool,
    go_back: bool,
    preset: Literal["default", "quick"],
    relative_values: Path | None,
    seed: int,
    **table: Unpack["TableOptions"],
) -> None:
    """Train a new model, and say whether it should replace the live one.

    RECORDS is usually the archive. The new model is saved as MODEL.candidate, and one that it replaces as
    MODEL.previous. Running workers load the change automatically.
    """
    from orcast.api import retraining

    if go_back and (records or replace):
        raise click.UsageError("--go-back takes no RECORDS and no --replace")
    if go_back:
        click.echo(retraining.restore_previous_model(model))
    elif records:
        outcome = retraining.refresh(
            records,
            model,
            replace=replace,
            preset=preset,
            relative_values=relative_values,
            config=config,
            seed=seed,
            say=options.print_progress,
            **table,
        )
        click.echo(outcome)
    else:
        raise click.UsageError("name the RECORDS to train on, such as the archive's directory")
