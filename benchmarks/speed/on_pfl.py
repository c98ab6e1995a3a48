"""pfl-research in one process, on one thread."""

import sys
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

from benchmarks.speed.stopwatch import Stopwatch
from benchmarks.speed.work import BATCH, WORKS

work = WORKS[sys.argv[1]]


def shuffled(client: int) -> Any:
    """pfl takes a client's batches in order."""
    x, y, chosen = work.examples(client)
    return Dataset((work.varied(x[chosen]), y[chosen]), user_id=client)


if __name__ == "__main__":
    torch.set_num_threads(1)
    stopwatch = Stopwatch(work.cohort)
    module: Any = work.first_model()
    kind = work.data().example.dtype  # pfl makes floats of tokens too
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x.to(kind)), y.long())
    module.metrics = lambda x, y: {}

    class Timed(TrainingProcessCallback):  # type: ignore[misc]
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Any]:
            stopwatch.applied(work.cohort)
            return False, Metrics()

    clients = FederatedDataset(shuffled, get_user_sampler("random", list(range(work.clients))))
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(work.rounds, 10**9, work.cohort, 0),
        backend=SimulatedBackend(clients, None),
        model=PyTorchModel(
            module, work.optimizer, torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr=1.0)
        ),
        model_train_params=NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=work.rate, local_batch_size=BATCH
        ),
        model_eval_params=NNEvalHyperParams(local_batch_size=None),
        callbacks=[Timed()],
    )
    stopwatch.report(accuracy=work.accuracy(module))
