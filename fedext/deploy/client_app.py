"""The ClientApp of `fedext deploy` keeps its data and its model from task to task.

It reads a data file again when that has changed. To make it read a folder or a `module:function` again before the next
run, restart the node.
"""

# It trains an experiment's model on a device's data.

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedext.clients.mods import CallNext, DurableState, compression_mod
from fedext.core import keys
from fedext.deploy.brief import CONFIG_KEY, SCHEDULE_KEY, Brief
from fedext.deploy.node.data import load_node_data
from fedext.deploy.node.introduction import introduction_mod
from fedext.wire import records


def _end_if_hung(message: Message, context: Context, call_next: CallNext) -> Message:
    """Flower cannot cancel a task, so one that hangs would keep Flower's own node for good."""
    timer = threading.Timer(message.metadata.ttl, os._exit, [1])
    timer.daemon = True
    timer.start()
    try:
        return call_next(message, context)
    finally:
        timer.cancel()


app = ClientApp(mods=[_end_if_hung, introduction_mod, DurableState(), compression_mod])


@app.train()
@app.evaluate()
def handle(message: Message, context: Context) -> Message:
    config = records.config_of(message.content)
    node_config = tuple(sorted(context.node_config.items()))
    client = _client(config[CONFIG_KEY], node_config, config.get(keys.RUN_KEY), _changed_at(context.node_config))
    for record in records.config_records(message.content).values():
        record.pop(SCHEDULE_KEY, None)
    return client(message, context)


@lru_cache(maxsize=1)
def _client(brief_text: str, settings: tuple[tuple[str, Any], ...], *_loaded_anew_for: object) -> ClientApp:
    """On a warm node, the data and the model outlive the task."""
    node_config = dict(settings)
    brief = Brief.from_json(brief_text).on_device(node_config)
    train, test = load_node_data(brief, node_config)
    device = str(node_config.get("device", "auto"))
    return brief.recipe().client_app(lambda _: train, lambda _: test, device, reuses_model=True)


def _changed_at(node_config: Mapping[str, Any]) -> tuple[int, int] | None:
    """Tell when a device has added to its data file."""
    with suppress(OSError, ValueError):
        status = Path(str(node_config.get("data"))).expanduser().stat()
        return status.st_mtime_ns, status.st_size
    return None
