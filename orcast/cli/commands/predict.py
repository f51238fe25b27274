from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options
from orcast.cli.process import disable_gc

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("predict")
@options.add_records_argument
@options.model
@click.option("--out", type=options.OUTPUT, required=True, help=options.OUTPUT_FORMAT_HELP)
@click.option(
    "--quantile",
    type=click.FloatRange(0.05, 0.95),
    default=0.6,
    help="The share of cases that should fit in the suggested booking.",
)
@click.option(
    "--config", type=options.FILE, help="The settings file, for the sites' time zones, and for its [notes] section."
)
@options.add_table_options
def run_command(
    records: "Records", model: Path, out: Path, quantile: float, config: Path | None, **table: Unpack["TableOptions"]
) -> None:
    """Before surgery: how long each case will take.

    RECORDS is a records file, or a list of bookings in a .csv, .tsv, .xlsx, .xls or .parquet file. A list is
    read as the model's training table was, unless an option says otherwise.
    """
    from orcast.api.prediction import estimate_bookings
    from orcast.common.file_formats import get_table_format
    from orcast.presentation.results import write_results

    get_table_format(out)
    options.check_outputs_are_not_inputs([records, config, table.get("mapping")], [out])
    with disable_gc():
        estimates = estimate_bookings(records, model, quantile, config, options.print_progress, table)
        write_results(out, estimates.lines, estimates.to_table, sheet="Estimates")
    options.print_progress(f"Wrote {len(estimates.bookings):,} cases to {out}")
