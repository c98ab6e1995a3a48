"""One process loads a run's ClientApp, and then serves all of that run's messages.

- What your modules load or cache stays until the run ends, and so do PyTorch, the GPU's context and the state of random
  generators. A seed that is set at import is set once, so tasks do not repeat each other's draws.
- Do not count on a global. The process can be replaced at any time, so keep what must last in `context.state`.
- `@app.lifespan()` still runs around each message.
- The process holds its memory between tasks. It ends within five minutes of its run's end, or sooner if the next run
  sends work.
"""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import NoReturn

from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedext.core.errors import SettingError
from fedext.deploy.warm import pipe
from fedext.wire import fleet_api, flower, records


def serve(node: BufferedIOBase, installs_dependencies: bool) -> None:
    """Return when the node closes the pipe."""
    run, fab = fleet_api.run_pb2.Run.FromString(pipe.receive(node)), pipe.receive(node)
    with ExitStack() as loaded, suppress(EOFError, ConnectionError):
        app: Callable[[Message, Context], Message]
        try:
            app = loaded.enter_context(fleet_api.client_app_of(fab, run, installs_dependencies))
            code = flower.CLIENT_RAISED
        except Exception as error:
            app, code = partial(_raise, error), flower.NOT_LOADED
        while True:
            pipe.send(node, *_answer(app, code, *pipe.receive_task(node)))


def _answer(app: Callable[[Message, Context], Message], code: int, request: Message, context: Context) -> list[bytes]:
    fleet_api.act_as(context)
    before = flower.shallow_copy(context, state=records.detach(context.state))
    try:
        reply = app(request, context)
        if not isinstance(reply, Message):
            raise TypeError(f"The ClientApp must return a Message, not {type(reply).__name__}.")
        if reply.has_content():
            reply.content = RecordDict({**reply.content, pipe.DEVICE: ConfigRecord({"device": _device_in_use()})})
    except Exception as error:
        # A refusal of ours says what to change, and the node logs that line.
        if not isinstance(error, SettingError) or os.getenv("FEDEXT_TRACEBACK"):
            flower.log.error("The ClientApp has raised an exception.", exc_info=error)
        reply = _error_reply(request, code, error)
    try:
        return pipe.frames_of(reply, context)
    except Exception as error:
        return pipe.frames_of(_error_reply(request, code, error), before)


def _device_in_use() -> str:
    """Of an app without PyTorch, it is not known."""
    if (torch := sys.modules.get("torch")) is None:
        return ""
    return str(torch.cuda.get_device_name()) if torch.cuda.is_initialized() else "cpu"


def _error_reply(request: Message, code: int, error: Exception) -> Message:
    """In the words of Flower's node, which servers know."""
    return flower.error_reply(request, code, f"{type(error)}:<'{error}'>".encode(errors="replace").decode())


def _raise(error: Exception, *_: object) -> NoReturn:
    raise error


if __name__ == "__main__":
    with suppress(OSError):  # when memory runs out, Linux is to kill this process and not the node
        Path("/proc/self/oom_score_adj").write_text("500")
    descriptor, installs = map(int, sys.argv[1:])
    del sys.argv[1:]  # they are not the app's
    os.set_inheritable(descriptor, False)
    serve(socket.socket(fileno=descriptor).makefile("rwb"), bool(installs))
