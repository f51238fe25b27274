from pathlib import Path

import click

from orcast.cli import options

TERMS = (
    "VitalDB belongs to Seoul National University Hospital, and its web API has its own data use agreement:"
    " read it at https://vitaldb.net/dataset. Cite Lee HC et al., Scientific Data 9, 279 (2022)."
)


@click.command("vitaldb")
@click.argument("directory", metavar="[DIR]", type=options.DIRECTORY, required=False)
@click.option("--out", type=options.OUTPUT, required=True, help="The records file to write.")
@click.option("--cases", type=click.IntRange(1), help="Only this many cases, the earliest.")
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    default="~/.cache/orcast/vitaldb",
    help="Where a download is kept, and resumes from.",
)
@click.option("--api", help="Where to download from, without DIR.  [default: ORCAST_VITALDB_API, or api.vitaldb.net]")
def run_command(directory: Path | None, out: Path, cases: int | None, cache: Path, api: str | None) -> None:
    """Real cases from VitalDB.

    DIR holds cases.csv and, optionally, tracks.parquet. Without DIR, the database is downloaded from its owners,
    with its gases and under their terms.
    """
    from orcast.connectors.vitaldb.reader import read_vitaldb_records
    from orcast.schemas.record_files import write_records

    if directory is None:
        from orcast.config.environment import ConnectorEnvironment
        from orcast.connectors.vitaldb.download import download_dataset

        directory = cache.expanduser()
        options.print_progress(f"{TERMS}\nDownloading to {directory}")
        download_dataset(api or ConnectorEnvironment.load().vitaldb_api, directory, cases)
    count = write_records(out, read_vitaldb_records(directory, options.print_progress, cases))
    options.print_progress(f"Wrote {count:,} records to {out}")
