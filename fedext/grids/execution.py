"""Runs jobs through a ClientApp."""

import copy
import traceback
from collections.abc import Sequence

from flwr.app import Message
from flwr.clientapp import ClientApp

from fedext.grids.jobs import Job, Outcome, Stacker, StackMember, inside_simulate
from fedext.grids.seeding import seeded
from fedext.wire import flower, legacy, records


def execute(app: ClientApp, job: Job) -> Outcome:
    """Run a job, in a NumPyClient's layout if the app is one or asks for it."""
    if not (flower.has_client_fn(app) and legacy.is_translatable(job.request)):
        outcome = _call(app, job.request, job)
        if not legacy.asks_for_translation(outcome.reply, job.request):
            return outcome
    outcome = _call(app, legacy.translate_request(job.request), job)
    return Outcome(legacy.translate_reply(outcome.reply, job.request), outcome.state)


def execute_stack(stacker: Stacker, members: Sequence[StackMember | None]) -> list[Outcome] | None:
    """Return None if that fails. The jobs must then run one by one, so that the fault falls on the right one."""
    try:
        return [Outcome(reply, None) for reply in stacker.train(members)]
    except Exception:
        flower.log.debug("A stack of %d tasks failed.", len(members), exc_info=True)
        return None


def _call(app: ClientApp, request: Message, job: Job) -> Outcome:
    context = copy.copy(job.context)
    context.state = records.detach(job.context.state)  # the committed state stays as it is
    try:
        with seeded(job.seed), inside_simulate():
            reply = app(request, context)
        if not isinstance(reply, Message):
            raise TypeError(f"the ClientApp returned {type(reply).__name__}, not Message(content, reply_to=message)")
    except (Exception, SystemExit) as error:
        reason = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        return Outcome(flower.error_reply(job.request, flower.CLIENT_RAISED, reason), None)
    if reply.has_content():  # the client may go on using its records
        reply.content = records.detach(reply.content)
    return Outcome(reply, context.state)
