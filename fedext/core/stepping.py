"""A buffer's last use: the server's step, made in the memory of its sums.

The bits are those of `optimizer.step(model, buffer.mean_delta(), moments)`, which needs three times that memory. A
buffer or an optimiser of a user's own is called in just that way, as it may keep its arrays or look at them whole.
"""

from typing import Any

import numpy as np

from fedext.core.arrays import BLOCK_SIZE, Arrays, Tensor, blocks
from fedext.core.buffer import Buffer
from fedext.core.optimizers import Adagrad, Adam, Moments, Momentum, ServerOptimizer, Yogi

_ELEMENTWISE = (Momentum, Adagrad, Adam, Yogi)


def along_mean(
    buffer: Buffer, model: Arrays, optimizer: ServerOptimizer, moments: Moments, scale: float = 1.0
) -> dict[str, Tensor]:
    """Return the arrays of the next version. The buffer gives up its deltas."""
    if type(buffer) is not Buffer:
        return optimizer.step(model, buffer.mean_delta(scale), moments) | buffer.unstepped()
    for name, total in buffer.deltas.items():
        total *= scale / buffer.weights[name]
    return along_sum(buffer, model, optimizer, moments)


def along_sum(buffer: Buffer, model: Arrays, optimizer: ServerOptimizer, moments: Moments) -> dict[str, Tensor]:
    """Do the same without dividing by the weights."""
    gradient, buffer.deltas = buffer.deltas, {}
    if type(optimizer) not in _ELEMENTWISE:
        return optimizer.step(model, gradient, moments) | buffer.unstepped()
    for name, g in gradient.items():
        if g.size > BLOCK_SIZE:
            _overwrite_with_step(g, name, model[name], optimizer, moments)
        else:
            gradient[name] = optimizer.step(model, {name: g}, moments)[name]
    return gradient | buffer.unstepped()


def _overwrite_with_step(g: Tensor, name: str, weights: Tensor, optimizer: ServerOptimizer, moments: Moments) -> None:
    before: dict[str, Any] = {kind: kept[name] for kind, kept in vars(moments).items() if name in kept}
    for block in blocks(g.shape):
        own = Moments(**{kind: {name: value[block] if np.ndim(value) else value} for kind, value in before.items()})
        g[block] = optimizer.step({name: weights[block]}, {name: g[block]}, own)[name]
        for whole, part in ((moments.first, own.first), (moments.second, own.second)):
            if part:
                if name not in whole:
                    whole[name] = np.empty_like(g, part[name].dtype)
                whole[name][block] = part[name]
        moments.steps |= own.steps
