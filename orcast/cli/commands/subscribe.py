import click


@click.command("subscribe")
@click.argument("topic")
@click.option("--from-start", is_flag=True, help="Begin with the oldest message that Kafka has, not with new ones.")
@click.option("--until-idle", type=click.FloatRange(0), metavar="SECONDS", help="Exit after this long with no message.")
def run_command(topic: str, from_start: bool, until_idle: float | None) -> None:
    """Print a topic as JSON Lines: forecasts, rooms, alerts, rejected, or an input.

    Needs ORCAST_KAFKA.
    """
    import logging

    from orcast.schemas.forecasts import Message
    from orcast.schemas.records import serialize_record
    from orcast.streams.client import subscribe

    logging.getLogger("orcast").addHandler(logging.StreamHandler())
    for message in subscribe(topic, from_start=from_start, until_idle=until_idle):
        click.echo(message.model_dump_json() if isinstance(message, Message) else serialize_record(message))
