from datetime import datetime

import click

from orcast.cli import options


@click.command("resend")
@click.option("--since", type=options.TimestampType(), help="Only what was rejected from this time on.")
@click.option("--reason", default="", metavar="TEXT", help="Only what was rejected for a reason with this text.")
def run_command(since: datetime | None, reason: str) -> None:
    """Send rejected records again, as they were.

    `orcast subscribe rejected --from-start` lists them. Needs ORCAST_KAFKA.
    """
    from orcast.streams.backends.kafka.log import KafkaLog
    from orcast.streams.maintenance import resend_rejected

    message_log = KafkaLog()
    with message_log.open_producer() as producer:
        sent_count, expired_count = resend_rejected(message_log, producer, since=since, reason=reason)
    options.print_progress(f"Sent {sent_count:,} messages again.")
    if expired_count:
        options.print_progress(f"Kafka no longer holds {expired_count:,}.")
