from pathlib import Path

import click

from orcast.cli import options


@click.command("restore")
@click.argument("file", type=options.FILE)
@click.option(
    "--data", type=click.Path(file_okay=False, path_type=Path), required=True, help="A new or empty directory."
)
def run_command(file: Path, data: Path) -> None:
    """Make a directory for `orcast serve` from a backup."""
    from orcast.services.serve.backup import restore_backup
    from orcast.services.serve.data_directory import DataDirectory

    restore_backup(file, DataDirectory(data))
    options.print_progress(f"Restored {file} to {data}")
