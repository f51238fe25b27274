from pathlib import Path

import click

from orcast.cli import options


@click.command("schemas")
@click.option("--out", type=options.OUTPUT, required=True, help="The directory for the .avsc files.")
def run_command(out: Path) -> None:
    """Write the Avro schema of every message, for clients in other languages."""
    from orcast.schemas.wire.avro_schemas import export_schemas

    options.print_progress(f"Wrote {len(export_schemas(out))} schemas to {out}")
