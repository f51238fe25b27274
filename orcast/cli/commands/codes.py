from pathlib import Path

import click

from orcast.cli import options

_table_argument = click.argument("table", metavar="CSV", type=options.FILE)
_encoding_option = click.option("--encoding", help="The encoding of the table, such as cp1250.")


@click.group("codes")
def run_command() -> None:
    """Suggest procedure codes from a booking's words, in any code system."""


@run_command.command("train")
@_table_argument
@click.option("--out", type=options.OUTPUT, required=True, help="The directory for the model.")
@options.relative_values
@_encoding_option
@options.seed
def run_train(table: Path, out: Path, relative_values: Path | None, encoding: str | None, seed: int) -> None:
    """Learn from a table with the columns procedure and code."""
    from orcast.api.codes import train_codes

    train_codes(
        table, out, relative_values=relative_values, encoding=encoding, seed=seed, on_progress=options.print_progress
    )


@run_command.command("predict")
@_table_argument
@click.option("--model", type=options.DIRECTORY, required=True, help="A directory written by `orcast codes train`.")
@click.option("--out", type=options.OUTPUT, required=True, help=options.OUTPUT_FORMAT_HELP)
@click.option("--top", type=click.IntRange(1, 10), default=5, help="How many codes to give for each row.")
@_encoding_option
def run_predict(table: Path, model: Path, out: Path, top: int, encoding: str | None) -> None:
    """Rank codes for each row of a table with the column procedure."""
    from orcast.api.codes import predict_codes

    options.check_outputs_are_not_inputs([table], [out])
    count = predict_codes(table, model, out, code_count=top, encoding=encoding)
    options.print_progress(f"Wrote {count:,} rows to {out}")


@run_command.command("evaluate")
@_table_argument
@click.option("--out", type=options.OUTPUT, help="Also save the figures as JSON.")
@options.relative_values
@_encoding_option
@options.seed
def run_evaluate(table: Path, out: Path | None, relative_values: Path | None, encoding: str | None, seed: int) -> None:
    """Score the model, the published forest and nearest-text search on cases that they have not seen.

    With a column `hospital`, each hospital is tried after training on the others. Otherwise a quarter of the patients
    or texts is held out.
    """
    from orcast.api.codes import evaluate_codes

    if out and out.suffix.lower() not in ("", ".json"):
        raise click.BadParameter("the figures are written only as JSON; end the name with .json", param_hint="--out")
    options.check_outputs_are_not_inputs([table, relative_values], [out])
    click.echo(
        evaluate_codes(
            table,
            out,
            relative_values=relative_values,
            encoding=encoding,
            seed=seed,
            on_progress=options.print_progress,
        )
    )
