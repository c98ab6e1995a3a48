"""The small parts of the training loop, one for each instruction."""

import math
from collections.abc import Collection, Iterable
from functools import cache

import torch
from flwr.app import ArrayRecord, RecordDict

from fedext.clients.batches import Batch
from fedext.clients.losses import Loss, loss_on, measure
from fedext.clients.models import copy_of, frozen_in, keeping_modes, load_weights, to_record
from fedext.clients.scoring import scores_on
from fedext.clients.stepping import is_private
from fedext.clients.training import Part, Training
from fedext.core import keys
from fedext.core.errors import SettingError
from fedext.wire.flower import log

PERSONAL_KEY = "personal-model"  # where a node's `context.state` keeps AsyPFL's own model, which is never sent
_FORWARD_SHARE = 1 / 3  # of a gradient's work, since a backward pass costs about two forward ones


class ScaledRate(Part):
    key = keys.LR_SCALE

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        for group in training.optimizer.param_groups:
            if group.get("lr") is None:
                raise SettingError(
                    f"{self.key} needs an optimiser with a rate. Give {type(training.optimizer).__name__} an lr."
                )
            group["lr"] = group["lr"] * training.follow(self.key)


class Probe(Part):
    """Train the whole model to be timed, and upload none of it."""

    key = keys.PROBE

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        if training.follow(self.key):
            training.metrics[keys.EPOCH_STEPS] = training.epoch_steps
            training.withheld.update(training.model.state_dict())


class Frozen(Part):
    """Autograd stops at the first layer that needs no gradient, so frozen ones cost no backward pass."""

    key = keys.FROZEN_ARRAYS

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        model, frozen = training.model, set(training.follow(self.key))
        if unknown := frozen - model.state_dict().keys():
            raise SettingError(f"{self.key} names {min(unknown)!r}, which this client's model lacks.")
        if frozen and "FastGradientClipping" in type(training.optimizer).__name__:
            raise SettingError("Opacus's ghost clipping cannot freeze layers later. Leave out its grad_sample_mode.")
        training.withheld |= frozen
        freeze(model, training.withheld)


def freeze(model: torch.nn.Module, frozen: Collection[str]) -> None:
    # A tied weight has several names, and trains if any of them does.
    trained = {id(p) for name, p in model.named_parameters(remove_duplicate=False) if name not in frozen}
    for parameter in model.parameters():
        if id(parameter) not in trained:
            parameter.requires_grad_(False)
    for prefix, module in model.named_modules():
        if getattr(module, "track_running_stats", False) and f"{prefix}.running_mean" in frozen:
            module.eval()


class Proximal(Part):
    """FedProx's term (mu / 2) * |x - w|^2. Its gradient mu * (x - w) is added directly, without a backward pass."""

    key = keys.PROXIMAL_MU

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._mu = training.follow(self.key)
        trained = training.trainable().values() if self._mu else ()
        self._anchored = [(parameter, parameter.detach().clone()) for parameter in trained]

    @torch.no_grad()
    def after_backward(self) -> None:
        for parameter, anchor in self._anchored:
            pull = (parameter - anchor).mul_(self._mu)
            if isinstance(self.training.optimizer, torch.optim.SparseAdam):
                pull = pull.to_sparse(1)  # rows that have not moved feel no pull
            parameter.grad = pull if parameter.grad is None else pull.add_(parameter.grad)

    @torch.no_grad()
    def penalty(self) -> torch.Tensor | float:
        squares: torch.Tensor | float = sum((p - anchor).square().sum() for p, anchor in self._anchored)
        return squares * float(self._mu / 2)


class MeasuredStart(Part):
    """The loss of the model received, on all of the node's data."""

    key = keys.MEASURE_START

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        training.follow(self.key)
        with torch.random.fork_rng(devices=[]):  # leave the training's draws as they would have been
            torch.default_generator.manual_seed(0)  # a random sample must be the same in each task
            training.metrics |= start_metrics(training.model, training.everything(), training.loss, training.examples)


def start_metrics(
    model: torch.nn.Module, batches: Iterable[tuple[Batch, int]], loss: Loss, examples: int
) -> dict[str, float]:
    try:
        with keeping_modes(model):
            value = scores_on(model, batches, loss)["loss"]
    except Exception as error:  # the server can do without, and a model that trains must not fail for this
        _warn_once(f"The model has no loss in evaluation mode, so mu follows the loss in training: {error!r}")
        return {}
    return {keys.START_LOSS: value, keys.EXTRA_EXAMPLES: examples * _FORWARD_SHARE}


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _refuse_if_private(training: Training, strategy: str) -> None:
    if is_private(training.optimizer):
        raise SettingError(
            f"{strategy} takes gradients of its own, which Opacus would neither clip nor count. Use another strategy."
        )


class MeasuredEnds(Part):
    """The plain loss and its gradient on one batch, before the task and after it."""

    key = keys.MEASURE_ENDS

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        _refuse_if_private(training, "FedADM")
        training.follow(self.key)
        self._batch = next(training.sample(1, training.batch_size))
        self._loss, self._gradient = measure(training.model, self._batch, training.loss, batch_statistics=True)
        if keys.SEND_GRADIENT in training.config and training.follow(keys.SEND_GRADIENT):
            training.attach(keys.GRADIENT, self._gradient)

    def finish(self) -> None:
        loss, gradient = measure(self.training.model, self._batch, self.training.loss, batch_statistics=True)
        turn = math.hypot(*(float((g.float() - self._gradient[name].float()).norm()) for name, g in gradient.items()))
        self.training.metrics[keys.START_LOSS] = self._loss
        for key, change in ((keys.LOSS_CHANGE, abs(loss - self._loss)), (keys.GRADIENT_CHANGE, turn)):
            self.training.metrics[key] = change if math.isfinite(change) else 0.0


def personal_arrays(state: RecordDict) -> ArrayRecord | None:
    stored = state.get(PERSONAL_KEY)
    return stored if isinstance(stored, ArrayRecord) else None


def restore_personal(model: torch.nn.Module, state: RecordDict) -> bool:
    if stored := personal_arrays(state):
        load_weights(model, stored, strict=False)
    return bool(stored)


def keep_personal(model: torch.nn.Module, state: RecordDict) -> None:
    frozen = frozen_in(model)
    arrays = {name: tensor for name, tensor in model.state_dict().items() if name not in frozen}
    # No server checks this model, and a NaN in it would stay for good.
    if not any(tensor.isnan().any() for tensor in arrays.values()):
        state[PERSONAL_KEY] = to_record(arrays)


def personal_step(
    v: torch.Tensor, gradient: torch.Tensor, w: torch.Tensor, tie: torch.Tensor | float, rate: float
) -> torch.Tensor:
    """Descend F(v) + (tie / 2) * (v - w)^2, implicitly in the second term, so that no `tie` can make it diverge."""
    return w + (v - rate * gradient - w) / (1 + rate * tie)


class Personal(Part):
    """Takes a plain gradient step on the personal model beside each step of the shared one, on the same batch."""

    key = keys.PERSONAL_LAMBDA

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        _refuse_if_private(training, "AsyPFL")
        strength = training.follow(self.key)
        scale, groups = training.follow(keys.PERSONAL_LR_SCALE), training.optimizer.param_groups
        rates = {id(parameter): group["lr"] for group in groups for parameter in group["params"]}
        self._shared = training.trainable()
        self._rates = {name: rates.get(id(p), groups[0]["lr"]) * scale for name, p in self._shared.items()}
        fisher = fisher_diagonal(training, min(training.follow(keys.FISHER_EXAMPLES), training.examples))
        self._ties = {name: strength * fisher.get(name, 1.0) for name in self._shared}
        self._model = copy_of(training.model, shares_frozen=True)  # it starts as the first model received
        restore_personal(self._model, training.state)
        self._own = {name: p for name, p in self._model.named_parameters() if name in self._shared}

    def after_step(self, batch: Batch) -> None:
        loss = loss_on(self._model, batch, self.training.loss)
        gradients = torch.autograd.grad(loss, list(self._own.values()), materialize_grads=True)
        with torch.no_grad():
            for (name, v), gradient in zip(self._own.items(), gradients, strict=True):
                v.copy_(personal_step(v, gradient.to_dense(), self._shared[name], self._ties[name], self._rates[name]))

    def finish(self) -> None:
        keep_personal(self._model, self.training.state)


def fisher_diagonal(training: Training, examples: int) -> dict[str, torch.Tensor]:
    """Return the mean squared per-example gradient, scaled to a mean of 1. Empty stands for 1 everywhere."""
    squares: dict[str, torch.Tensor] = {}
    for batch in training.sample(examples, 1):
        for name, gradient in measure(training.model, batch, training.loss)[1].items():
            squares[name] = gradient.float().square() + squares.get(name, 0)
    size = sum(square.numel() for square in squares.values())
    mean = sum(float(square.sum()) for square in squares.values()) / size if size else 0.0
    return {name: square / mean for name, square in squares.items()} if 0 < mean < math.inf else {}
