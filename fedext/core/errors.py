"""The errors that fedext raises on purpose. Each says what to change."""


class FedextError(Exception):
    """The base class of every error that fedext raises on purpose. Its message says what to change.

    The error for a bad argument, option or input file is also a `ValueError`. The error for a run that cannot go on is
    also a `RuntimeError`.

    Examples
    --------
    >>> from fedext import FedextError, Target
    >>> try:
    ...     Target("accuracy")
    ... except FedextError as error:
    ...     print(isinstance(error, ValueError), error)
    True Give a Target either at_least or at_most.
    """


class SettingError(FedextError, ValueError):
    """An argument, option or input file cannot be used."""


class RunError(FedextError, RuntimeError):
    """A run cannot go on."""


class Diverged(RunError):
    """Training has left the finite numbers."""


def cause_in(error: object, longest: int = 600) -> str:
    """Return an error's whole text as one line, without the traceback that may follow it."""
    message, _, traceback = str(error).partition("Traceback (most recent call last):")
    line = " ".join(filter(None, map(str.strip, (message.strip() or traceback).splitlines())))
    # A wrapped error has its cause at the end.
    return line if len(line) <= longest else f"{line[: longest // 2]} ... {line[-longest // 2 :]}"
