from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

from orcast.cli import options

if TYPE_CHECKING:
    from orcast.sources.records import Records
    from orcast.sources.tables import TableOptions


@click.command("publish")
@options.add_records_argument
@click.option(
    "--speed",
    type=click.FloatRange(0, 1e9, min_open=True),
    metavar="N",
    help="Send at N times real time.  [default: as fast as possible]",
)
@click.option("--skip-quiet", is_flag=True, help="With --speed, skip any half hour that has only bookings, or nothing.")
@click.option("--config", type=options.FILE, help="The settings file, for a table's time zone.")
@options.add_table_options
def run_command(
    records: "Records", speed: float | None, skip_quiet: bool, config: Path | None, **table: Unpack["TableOptions"]
) -> None:
    """Send a records file to Kafka, in order of documentation, with watermarks.

    The whole file is checked before anything is sent. Needs ORCAST_KAFKA.
    """
    from orcast.api.records import read_records
    from orcast.streams.client import Producer
    from orcast.streams.publish import publish_records

    with Producer() as producer:
        count = publish_records(
            read_records(records, config=config, say=options.print_progress, **table),
            producer,
            speed=speed,
            skip_idle=skip_quiet,
        )
    options.print_progress(f"Sent {count:,} records to {producer.connection.get_topic_name('*')}")
