"""The entry point, which discovers the commands and prints user errors without a traceback."""

import errno
import importlib
import pkgutil
from types import ModuleType
from typing import Any

import click

from orcast.cli import commands
from orcast.cli.process import limit_blas_threads, raise_exit_on_sigterm, skip_teardown_on_success
from orcast.common.errors import OrcastError
from orcast.common.garbage_collection import tune_for_batches

# The sections of `orcast --help`. A command that is not listed goes in the last.
_COMMAND_SECTIONS = {
    "Start here": ("demo", "serve"),
    "Analysis and planning": ("review", "scenario", "plan", "train", "evaluate", "predict", "replay", "codes"),
    "Preparing records": ("import", "simulate", "notes"),
    "Maintenance": ("backup", "restore", "refresh", "migrate"),
    "Deployment on Kafka": (
        *("worker", "board", "listen", "archive", "notify"),
        *("topics", "schemas", "publish", "subscribe", "export", "resend"),
    ),
    "Other commands": (),
}


class LazyCommandGroup(click.Group):
    """A click group whose commands are the modules of `package`, each imported on first use."""

    def __init__(self, *args: Any, package: ModuleType, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.package = package

    def list_commands(self, ctx: click.Context) -> list[str]:
        # `import` is a keyword, so its module is `import_`.
        return sorted(module.name.rstrip("_") for module in pkgutil.iter_modules(self.package.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module in pkgutil.iter_modules(self.package.__path__):
            if module.name.rstrip("_") == cmd_name:
                command: click.Command = importlib.import_module(f"{self.package.__name__}.{module.name}").run_command
                return command
        return None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except OrcastError as error:
            raise click.ClickException(error.format_for_command_line()) from None
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            raise click.ClickException(message) from None


class _SectionedCommandGroup(LazyCommandGroup):
    """Lists its commands under the headings of `_COMMAND_SECTIONS`."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        names = self.list_commands(ctx)
        name_width = max(map(len, names))
        unlisted_names = [name for name in names if not any(name in section for section in _COMMAND_SECTIONS.values())]
        for heading, section in _COMMAND_SECTIONS.items():
            rows = [
                (name.ljust(name_width), command.get_short_help_str(formatter.width - name_width - 6))
                for name in section or unlisted_names
                if (command := self.get_command(ctx, name))
            ]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


@click.group(
    cls=_SectionedCommandGroup,
    package=commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="orcast")
def main() -> None:
    """Live forecasts of when operating rooms will finish. For staffing and scheduling, not clinical decisions."""
    tune_for_batches()
    click.get_current_context().with_resource(raise_exit_on_sigterm())


def run_program() -> None:
    """Run `orcast` as its own process, with process-wide tuning."""
    limit_blas_threads()
    with skip_teardown_on_success():
        main(prog_name="orcast")
