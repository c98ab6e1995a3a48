"""The ClientApp that trains an experiment's model on a device's data."""

import os
import threading

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedext.clients.mods import CallNext, DurableState, compression_mod
from fedext.deploy.brief import CONFIG_KEY, SCHEDULE_KEY, Brief
from fedext.deploy.node.data import load_node_data
from fedext.deploy.node.introduction import introduction_mod
from fedext.wire import records


def _end_if_hung(message: Message, context: Context, call_next: CallNext) -> Message:
    """Flower cannot cancel a task, so one that hangs would keep its node for good. It has a process to itself."""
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
    brief = Brief.from_json(records.config_of(message.content)[CONFIG_KEY]).on_device(context.node_config)
    train, test = load_node_data(brief, context.node_config)
    device = str(context.node_config.get("device", "auto"))
    for config in records.config_records(message.content).values():
        config.pop(SCHEDULE_KEY, None)
    return brief.recipe().client_app(lambda _: train, lambda _: test, device)(message, context)
