"""What a simulated faulty node sends in the place of its update."""

import numpy as np
from flwr.app import Message

from fedext.core import keys
from fedext.core.arrays import Layout, difference, norm
from fedext.grids.jobs import Job, is_training
from fedext.wire import records

_LENGTH = 10  # times that of the honest update


def spoil(reply: Message, request: Message, job: Job) -> None:
    """With "flip" it changes the weights the opposite way, and with "noise" a random way. Others are left alone."""
    fault = job.context.node_config.get(keys.FAULT)
    if not (fault and is_training(request) and reply.has_content()):
        return
    base, rng = records.decode(records.model_of(request)[1]), np.random.default_rng(job.seed)
    layout = Layout.of(base)
    for record in records.array_records(reply.content).values():
        trained = {name: a for name, a in records.decode(record).items() if name in base and layout.is_weight(name)}
        deltas = {name: difference(base[name], a) for name, a in trained.items() if a.shape == base[name].shape}
        share = float(_LENGTH)
        if fault == "noise":
            length, deltas = norm(deltas.values()), {name: rng.normal(size=np.shape(d)) for name, d in deltas.items()}
            share *= length / (norm(deltas.values()) or 1)
        record.update(records.encode_like({n: np.asarray(base[n] + share * d) for n, d in deltas.items()}, base))
