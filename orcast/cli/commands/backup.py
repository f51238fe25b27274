from pathlib import Path

import click

from orcast.cli import options


@click.command("backup")
@click.option("--data", type=options.DIRECTORY, required=True, help="The directory of `orcast serve`.")
@click.option("--out", type=options.OUTPUT, required=True, help="The file to write, such as backup.zip.")
def run_command(data: Path, out: Path) -> None:
    """Save everything that `orcast serve` keeps in one file, while it runs.

    The file holds patients' records and the pseudonym key, and is not encrypted.
    """
    from orcast.services.serve.backup import create_backup
    from orcast.services.serve.data_directory import DataDirectory

    create_backup(DataDirectory(data), out)
    options.print_progress(f"Wrote {out}")
