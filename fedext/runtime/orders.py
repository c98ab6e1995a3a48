"""What an operator tells a run in real time. It goes through the environment, so any ServerApp obeys."""

import os

STOP_VARIABLE = "FEDEXT_STOP_FILE"
RATES_VARIABLE = "FEDEXT_CHANGE_RATES"


class StopOrdered(KeyboardInterrupt):
    """Unlike a signal, it comes only between events, where a checkpoint can be made."""


def heed_stop() -> None:
    if (path := os.getenv(STOP_VARIABLE)) and os.path.lexists(path):
        raise StopOrdered


def may_change_rates() -> bool:
    return os.getenv(RATES_VARIABLE) == "1"
