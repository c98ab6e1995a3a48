"""What a task has produced, and the reply that carries it."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from torch import nn

from fedext.clients.models import frozen_in, to_record
from fedext.clients.names import Names
from fedext.core import checks, keys
from fedext.wire import records


class Trained:
    """What a task has produced.

    Attributes
    ----------
    metrics : dict[str, float]
        `num-examples`, `local-steps`, `train-loss`, `compute-seconds` and the confirmation of each instruction. Add
        metrics of your own to it before you reply.
    arrays : ArrayRecord
        The arrays to upload, under the model's names.
    """

    def __init__(
        self,
        model: nn.Module,
        metrics: dict[str, float],
        withheld: Collection[str],
        attachments: Mapping[str, Mapping[str, torch.Tensor]],
    ) -> None:
        self.metrics, self._attachments = metrics, list(attachments)
        state, frozen = model.state_dict(), frozen_in(model)
        self._names = Names(model, state)
        self._tensors = {name: tensor for name, tensor in state.items() if name not in withheld}
        uploaded = list(self._tensors)
        for attachment, given in attachments.items():
            for name in uploaded:
                if (like := state[name]).is_floating_point():
                    self._tensors[f"{attachment}/{name}"] = given.get(name, like.new_zeros(()).expand_as(like))
        # The caller may go on with the model. Frozen weights stay as they are, and may never be asked for.
        self._encoded = to_record({n: t for n, t in self._tensors.items() if n.rpartition("/")[2] not in frozen})

    @cached_property
    def arrays(self) -> ArrayRecord:
        return ArrayRecord({name: self._array(name) for name in self._tensors})

    def reply(self, request: Message) -> Message:
        """Return the reply of a train handler: the arrays that the request held, under the same names.

        Names are matched through wrappers such as `torch.compile` and `DataParallel`, and under the names that PEFT
        saves, so a server may send adapters alone. Where names differ, arrays are matched by position.
        """
        name, sent = records.model_of(request)
        arrays = self._renamed(self._names.by_name_or_position(sent))
        metrics = MetricRecord(checks.python_numbers(self.metrics))
        return Message(RecordDict({name: arrays, "metrics": metrics}), reply_to=request)

    def fit_result(self) -> tuple[list[Any], int, dict[str, Any]]:
        """Return what a `NumPyClient`'s `fit` must: the arrays, the number of examples and the metrics.

        The arrays are the whole state dict, less any that the strategy has frozen. A client that exchanges only
        adapters returns a list of its own beside `metrics`.
        """
        metrics = checks.python_numbers(self.metrics)
        return self.arrays.to_numpy_ndarrays(), int(metrics[keys.NUM_EXAMPLES]), metrics

    def _renamed(self, own: Mapping[str, str]) -> ArrayRecord:
        if len(own) == len(self._names.own) and all(mine == name for name, mine in own.items()):
            return self.arrays
        prefixes: Iterable[str] = ("", *(f"{attachment}/" for attachment in self._attachments))
        named = {prefix + name: prefix + mine for prefix in prefixes for name, mine in own.items()}
        return ArrayRecord({name: self._array(mine) for name, mine in named.items() if mine in self._tensors})

    def _array(self, name: str) -> Array:
        known = vars(self).get("arrays", self._encoded)  # the caller may have changed `arrays`
        array: Array = known[name] if name in known else to_record({name: self._tensors[name]})[name]
        return array
