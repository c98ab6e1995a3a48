"""A Flower Grid in real time, with none of fedext's code in it."""

import threading
import time
from itertools import count

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid


def finish_tasks_of(app):
    """A run that ends leaves tasks going, which would show in a later test that watches the same app."""
    for thread in threading.enumerate():
        if thread.name == repr(app):
            thread.join(60)


class ThreadGrid(Grid):
    """Runs each message in a thread of its own, as Flower's simulation runtime would."""

    def __init__(self, app, nodes):
        self.app, self.nodes = app, list(nodes)
        self.contexts, self.replies, self.pushed, self.ids = {}, {}, [], count()
        self.lose = lambda message: False

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            if message.metadata.dst_node_id not in self.nodes:
                continue
            ids.append(f"real-{next(self.ids)}")
            message.metadata.__dict__["_message_id"] = ids[-1]
            self.pushed.append(message)
            if not self.lose(message):
                threading.Thread(target=self._handle, name=repr(self.app), args=(message,), daemon=True).start()
        return ids

    def _handle(self, message):
        node = message.metadata.dst_node_id
        context = self.contexts.setdefault(node, Context(1, node, {"partition-id": node % 100}, RecordDict(), {}))
        try:
            answer = self.app(message, context)
        except Exception as error:
            answer = Message(Error(2, repr(error)), reply_to=message)
        self.replies[message.metadata.message_id] = answer

    def pull_messages(self, message_ids):
        time.sleep(0.001)
        return [self.replies.pop(id_) for id_ in message_ids if id_ in self.replies]

    def _unused(self, *args, **kwargs):
        raise NotImplementedError

    set_run = create_message = send_and_receive = _unused
    run = property(_unused)
