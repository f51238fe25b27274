from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options
from orcast.common.limits import MAX_MOVES

if TYPE_CHECKING:
    from orcast.sources.tables import TableOptions


@click.command("plan")
@click.argument("bookings", nargs=-1, required=True, type=options.FILE_OR_DIRECTORY)
@options.model
@click.option("--config", type=options.FILE, required=True, help="The settings file: time zone, shift ends and rooms.")
@click.option("--out", type=options.OUTPUT, required=True, help="A directory for plan.html, plan.xlsx and plan.json.")
@click.option(
    "--date", "day", type=options.DateType(), help="As 2027-03-02.  [default: the next day with cases to come]"
)
@click.option("--at", metavar="TIME", help="Plan from what was known then, as 2027-03-02T13:00, or 13:00 with --date.")
@click.option("--max-moves", type=click.IntRange(0, MAX_MOVES), help="A swap counts as one.  [default: the site's, 4]")
@click.option("--pin", "pinned", metavar="CASE", multiple=True, help="Keep this case in its room. May be repeated.")
@click.option("--close", "closed", metavar="ROOM", multiple=True, help="This room cannot be used. May be repeated.")
@options.add_table_options
def run_command(
    bookings: tuple[Path, ...],
    model: Path,
    config: Path,
    out: Path,
    day: date | None,
    at: str | None,
    max_moves: int | None,
    pinned: tuple[str, ...],
    closed: tuple[str, ...],
    **table: Unpack["TableOptions"],
) -> None:
    """Plan a day: which cases to move, when patients should be ready, and how many rooms to staff late.

    BOOKINGS is a records file, or a list of bookings in a .csv, .tsv, .xlsx, .xls or .parquet file. Nothing is booked.
    """
    from orcast.api.planning import PLAN_FILE_NAME, build_day_plan
    from orcast.common.files import validate_replaceable_directory
    from orcast.sources.loading import load_optional_note_settings, load_required_sites
    from orcast.sources.scheduling import read_scheduling_problem

    validate_replaceable_directory(out, PLAN_FILE_NAME)
    options.check_outputs_are_not_inputs([bookings], [out / "plan.xlsx"])
    problem = read_scheduling_problem(
        bookings,
        model,
        load_required_sites(config),
        day,
        at,
        options.print_progress,
        table,
        load_optional_note_settings(config),
    )
    day_plan = build_day_plan(problem.apply_constraints(pinned, closed), max_moves)
    day_plan.save(out)
    click.echo(str(day_plan))
    options.print_progress(f"Wrote plan.html, plan.xlsx and plan.json to {out}")
