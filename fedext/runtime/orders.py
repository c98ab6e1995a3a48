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


def is_deployed() -> bool:
    """Only `fedext deploy` holds a run back."""
    return HOLD_VARIABLE in os.environ


def wait_while_held() -> None:
    give_up = time.monotonic() + _MAX_HOLD_SECONDS
    while os.path.lexists(os.getenv(HOLD_VARIABLE, "")) and time.monotonic() < give_up:
        time.sleep(_GLANCE_SECONDS)


def may_change_rates() -> bool:
    """A resume with other settings is usually a slip, but on real nodes you can change a learning rate on purpose.

    Give `fedext deploy` the option `--change-rates`, or on a SuperLink of your own set `FEDEXT_CHANGE_RATES=1` in the
    ServerApp's environment. These may then differ from the checkpoint's, and any other change is still refused:

    - The clients' rates: `--lr` and `--lr-schedule`; `lr`, `learning-rate` or `learning_rate` in an app's
      `train_config`; and the arguments `client_lr` and `personal_lr_scale`.
    - The server's rates: `server_lr`, the `lr` of a `server_optimizer`, and FedAsync's `alpha`.

    The log gets a `rates` event. From then on the new rates are the run's own, so keep giving them and leave out
    `--change-rates`. Tasks that were in flight keep the old rate, and the server's optimiser keeps its state. A
    simulation's rates cannot change.
    """
    return os.getenv(RATES_VARIABLE) == "1"
