"""The errors that fedext raises on purpose. Each says what to change."""

_LONGEST_CAUSE = 600


class FedextError(Exception):
    """Base class of the errors below."""


class SettingError(FedextError, ValueError):
    """An argument, option or input file cannot be used."""


class RunError(FedextError, RuntimeError):
    """A run cannot go on."""


def cause_in(error: object) -> str:
    """Return an error's whole text as one line, without the traceback that may follow it."""
    message, _, traceback = str(error).partition("Traceback (most recent call last):")
    line = " ".join((message.strip() or traceback).split())
    half = _LONGEST_CAUSE // 2  # a wrapped error has its cause at the end
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:half]} ... {line[-half:]}"
