"""Errors that are reported to users."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pydantic import ValidationError

_MAX_REPORTED_FIELDS = 3
_MAX_FIELD_NAME_LENGTH = 40


class OrcastError(Exception):
    """Invalid input or configuration.

    The message names the location and the cause. It never contains a value from a patient's record, because it is
    written to logs and to the `rejected` topic.
    """

    def format_for_command_line(self) -> str:
        """Return the message as a command prints it."""
        return str(self)


class Option(NamedTuple):
    """An option that exists both as a command-line option and as a Python keyword argument.

    Attributes:
        name: The keyword argument's name, such as `repeated_hour`.
        values: The alternative values to suggest, if any.
    """

    name: str
    values: tuple[str, ...] = ()

    def format_for_command_line(self) -> str:
        """Return text such as `--repeated-hour first, second or skip`."""
        return f"--{self.name.replace('_', '-')} {_join_alternatives(self.values)}".rstrip()

    def __str__(self) -> str:
        if not self.values:
            return f"the argument `{self.name}`"
        return f"{self.name}=" + _join_alternatives(tuple(f'"{value}"' for value in self.values))


class OptionError(OrcastError):
    """An error that the user resolves by passing an option.

    `str(error)` names keyword arguments, and `format_for_command_line` names command-line options.

    Args:
        *parts: The message's text and options, which are concatenated in order. To add a location to an existing
            error, raise `OptionError(f"{location}: ", *error.parts)`.
    """

    def __init__(self, *parts: str | Option) -> None:
        super().__init__(*parts)
        self.parts = parts

    def format_for_command_line(self) -> str:
        return "".join(part if isinstance(part, str) else part.format_for_command_line() for part in self.parts)

    def __str__(self) -> str:
        return "".join(map(str, self.parts))


def format_validation_error(error: ValidationError) -> str:
    """Return the path and cause of the first invalid fields in `error`, without their values."""
    descriptions = []
    for detail in error.errors(include_url=False, include_input=False)[:_MAX_REPORTED_FIELDS]:
        field_path = ".".join(str(part)[:_MAX_FIELD_NAME_LENGTH] for part in detail["loc"])
        descriptions.append(f"{field_path}: {detail['msg']}".removeprefix(": "))
    return "; ".join(descriptions).replace("Value error, ", "")


def _join_alternatives(values: tuple[str, ...]) -> str:
    return " or ".join(filter(None, [", ".join(values[:-1]), *values[-1:]]))
