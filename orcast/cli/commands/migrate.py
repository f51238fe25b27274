from pathlib import Path

import click

from orcast.cli import options


@click.command("migrate")
@click.option("--data", type=options.DIRECTORY, required=True, help="The directory of a stopped `orcast serve`.")
def run_command(data: Path) -> None:
    """Move from `orcast serve` to Kafka, with the open day intact.

    Needs ORCAST_KAFKA. Run it before starting the workers.
    """
    from orcast.services.serve.data_directory import DataDirectory
    from orcast.services.serve.migration import migrate_to_log
    from orcast.streams.backends.kafka.log import KafkaLog

    message_count = migrate_to_log(DataDirectory(data), KafkaLog(), options.print_progress)
    options.print_progress(f"Sent {message_count:,} records, entries and alerts to Kafka")
