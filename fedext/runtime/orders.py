"""What an operator tells a run in real time. It goes through the environment, so any ServerApp obeys."""

import os
import time

STOP_VARIABLE = "FEDEXT_STOP_FILE"
RATES_VARIABLE = "FEDEXT_CHANGE_RATES"
HOLD_VARIABLE = "FEDEXT_HOLD_FILE"
_MAX_HOLD_SECONDS, _GLANCE_SECONDS = 120.0, 0.05


class StopOrdered(KeyboardInterrupt):
    """Unlike a signal, it comes only between events, where a checkpoint can be made."""


def heed_stop() -> None:
    if (path := os.getenv(STOP_VARIABLE)) and os.path.lexists(path):
        raise StopOrdered


def wait_while_held() -> None:
    give_up = time.monotonic() + _MAX_HOLD_SECONDS
    while os.path.lexists(os.getenv(HOLD_VARIABLE, "")) and time.monotonic() < give_up:
        time.sleep(_GLANCE_SECONDS)


def may_change_rates() -> bool:
    return os.getenv(RATES_VARIABLE) == "1"
