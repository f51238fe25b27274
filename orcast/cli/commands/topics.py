import click

from orcast.cli import options


@click.command("topics")
@click.option("--apply", is_flag=True, help="Give existing topics the retention that new ones get.")
def run_command(apply: bool) -> None:
    """Create the topics that are missing, and show how long each keeps its messages.

    Needs ORCAST_KAFKA. The retention of new topics is ORCAST_RETENTION_DAYS, or unlimited.
    """
    from orcast.streams.backends.connection import Connection
    from orcast.streams.backends.kafka import retention
    from orcast.streams.backends.kafka.admin import apply_retention, ensure_topics, fetch_topic_settings

    connection = Connection.from_environment()
    ensure_topics(connection, for_writing=False)
    if apply:
        apply_retention(connection)
    settings = fetch_topic_settings(connection)
    for name, configs in settings:
        click.echo(f"{connection.get_topic_name(name)} keeps: {retention.format_retention(configs)}")
    if short_retention_topics := [
        name
        for name, configs in settings
        if retention.has_insufficient_retention(name, configs, connection.retention_days)
    ]:
        options.print_progress(
            f"These have shorter retention than new topics: {', '.join(short_retention_topics)}. --apply extends it."
        )
