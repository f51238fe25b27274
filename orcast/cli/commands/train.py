from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("train")
@options.add_records_argument
@click.option("--out", type=options.OUTPUT, required=True, help="The directory for the model.")
@click.option("--from", "base", type=options.DIRECTORY, help="Adapt this model, as a small hospital should.")
@click.option(
    "--preset",
    type=click.Choice(["default", "quick", "published"]),
    default="default",
    help="quick: a small model in seconds. published: the paper's network, to compare with.",
)
@click.option(
    "--hold-out",
    type=click.FloatRange(0, 0.9),
    default=0.0,
    metavar="SHARE",
    help="Leave this share of the latest cases for `orcast evaluate`, such as 0.2.",
)
@click.option("--encoder", metavar="NAME", help="A pretrained text encoder's name or directory. Needs orcast[encoder].")
@options.relative_values
@click.option("--config", type=options.FILE, help="The settings file, if its [notes] section should be used.")
@options.seed
@options.add_table_options
def run_command(
    records: "Records",
    out: Path,
    base: Path | None,
    preset: Any,
    hold_out: float,
    encoder: str | None,
    relative_values: Path | None,
    config: Path | None,
    seed: int,
    **table: Unpack["TableOptions"],
) -> None:
    """Train a model on finished cases."""
    from orcast.api.training import train
    from orcast.common.files import validate_replaceable_directory
    from orcast.models.storage.manifest import MANIFEST_FILE_NAME

    if base and preset != "default":
        raise click.UsageError("--from keeps the design of the model that it adapts, so it takes no --preset")
    validate_replaceable_directory(out, MANIFEST_FILE_NAME)
    model = train(
        records,
        hold_out=hold_out,
        preset=preset,
        base=base,
        encoder=encoder,
        relative_values=relative_values,
        config=config,
        seed=seed,
        say=options.print_progress,
        **table,
    )
    model.save(out)
    options.print_progress(f"Wrote model {model.id} to {out}")
