import click

from orcast.cli import importers
from orcast.cli.main import LazyCommandGroup


@click.group("import", cls=LazyCommandGroup, package=importers)
def run_command() -> None:
    """Turn what a hospital has into records."""
