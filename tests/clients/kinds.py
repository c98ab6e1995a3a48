"""Kinds of model, loss, optimiser and loader that people use, each small enough to train in milliseconds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations
from torch.utils.data import TensorDataset

SIZE, WORDS = 12, 11


def drawn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def tokens(*shape, seed=0):
    return torch.randint(1, WORDS, shape, generator=torch.Generator().manual_seed(seed))


def points(targets=None, dtype=torch.float32):
    return TensorDataset(drawn(SIZE, 4).to(dtype), torch.arange(SIZE) % 3 if targets is None else targets)


def sentences(targets=None):
    return TensorDataset(tokens(SIZE, 5), torch.arange(SIZE) % 3 if targets is None else targets)


def padded_words():
    return sentences(tokens(SIZE, 5, seed=1).masked_fill(torch.arange(5) > torch.arange(SIZE)[:, None] % 5, -100))


def mlp(wrap=lambda layer: layer, outputs=3):
    return nn.Sequential(wrap(nn.Linear(4, 6)), nn.Tanh(), nn.Linear(6, outputs))


def normed():
    return nn.Sequential(nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6)), nn.Tanh(), nn.Linear(6, 3))


def frozen_backbone():
    model = normed()
    model[0].requires_grad_(False).eval()
    return model


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(WORDS, 4), nn.Linear(4, 4), nn.Linear(4, WORDS, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, x):
        return self.out(self.mix(self.embed(x)).tanh())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(WORDS, 4, padding_idx=1), nn.LSTM(4, 4, batch_first=True)
        self.out = nn.Linear(4, 3)

    def forward(self, x):
        return self.out(self.lstm(self.embed(x))[0][:, -1])


def bag():
    return nn.Sequential(nn.EmbeddingBag(WORDS, 3, sparse=True))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    still = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, n_positions=8, n_embd=8, n_layer=1, n_head=2, **still, **ends))


def bert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    still = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    sizes = {"vocab_size": WORDS, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "max_position_embeddings": 8}
    return DistilBertForSequenceClassification(DistilBertConfig(num_labels=3, **sizes, **still))


def lora(**options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin"], init_lora_weights=False, **options)
    return get_peft_model(bert(), config)


def next_words(outputs, targets):
    return cross_entropy(getattr(outputs, "logits", outputs).flatten(0, 1), targets.flatten())


def clip(optimizer, *_):
    nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.01)


def hooked(parameters, lr):
    (optimizer := torch.optim.SGD(parameters, lr)).register_step_pre_hook(clip)
    return optimizer


class Clipping(torch.optim.SGD):
    def step(self, closure=None):
        clip(self)
        return super().step(closure)


class WithoutClosure(torch.optim.SGD):
    def step(self):
        super().step()


class Sharp(torch.optim.SGD):
    """Steps along the gradient at a point uphill, as SAM does."""

    @torch.no_grad()
    def step(self, closure=None):
        moves = [(p, 0.1 * p.grad) for p in self.param_groups[0]["params"] if p.grad is not None]
        for parameter, move in moves:
            parameter.add_(move)
        with torch.enable_grad():
            closure()
        for parameter, move in moves:
            parameter.sub_(move)
        super().step()


def two_groups(parameters, lr):
    return torch.optim.SGD([{"params": parameters[:2], "lr": lr / 4}, {"params": parameters[2:]}], lr, momentum=0.5)


@dataclass(frozen=True)
class Kind:
    """`loss` is for fedext, None being its default. `by_hand` is what a loop would say instead, if anything."""

    model: Callable = mlp
    data: Callable = points
    loss: Callable | None = None
    by_hand: Callable | None = None
    optimizer: Callable = torch.optim.SGD
    step: Callable = lambda optimizer, closure: (closure(), optimizer.step())
    mode: Callable = lambda model: model.train()
    tolerance: float = 1e-5


def _logits(outputs, targets):
    return cross_entropy(outputs.logits, targets)


def data_parallel():
    model = nn.DataParallel(mlp()).cpu()
    model.device_ids = []  # as on a machine without a GPU
    return model


KINDS = {
    "batch norm": Kind(normed),
    "DataParallel": Kind(data_parallel),
    "compiled": Kind(lambda: torch.compile(mlp(), backend="eager")),
    "tied weights": Kind(Tied, padded_words, by_hand=next_words),
    "weight norm": Kind(partial(mlp, parametrizations.weight_norm)),
    "weight norm by hook": Kind(partial(mlp, nn.utils.weight_norm)),
    "spectral norm": Kind(partial(mlp, parametrizations.spectral_norm)),
    "frozen backbone": Kind(frozen_backbone, mode=lambda model: model.train()[0].eval()),
    "left in evaluation mode": Kind(lambda: normed().eval()),
    "LSTM": Kind(Recurrent, sentences),
    "GPT-2": Kind(gpt2, padded_words, by_hand=next_words),
    "DistilBERT": Kind(bert, sentences, nn.CrossEntropyLoss(), _logits),
    "LoRA": Kind(lora, sentences, _logits),
    "bfloat16": Kind(lambda: mlp().bfloat16(), partial(points, dtype=torch.bfloat16), tolerance=0.03),
    "class weights": Kind(loss=nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2]), label_smoothing=0.1)),
    "ignored class": Kind(loss=nn.CrossEntropyLoss(ignore_index=2)),
    "summed loss": Kind(loss=nn.CrossEntropyLoss(reduction="sum")),
    "soft labels": Kind(data=lambda: points(drawn(SIZE, 3).softmax(1))),
    "labels as floats": Kind(
        data=lambda: points(torch.arange(SIZE) % 3.0), by_hand=lambda o, t: cross_entropy(o, t.long())
    ),
    "several labels": Kind(
        data=lambda: points((drawn(SIZE, 3) > 0).float()), loss=nn.BCEWithLogitsLoss(pos_weight=torch.ones(3) * 2)
    ),
    "regression": Kind(partial(mlp, outputs=1), lambda: points(drawn(SIZE, 1)), nn.HuberLoss(delta=0.5)),
    "AdamW": Kind(optimizer=torch.optim.AdamW, tolerance=1e-4),
    "two groups": Kind(optimizer=two_groups),
    "clipping hook": Kind(optimizer=hooked),
    "clipping step": Kind(optimizer=Clipping),
    "step without closure": Kind(optimizer=WithoutClosure),
    "L-BFGS": Kind(  # its line search magnifies rounding
        lambda: mlp().double(),
        partial(points, dtype=torch.float64),
        optimizer=partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
        step=lambda optimizer, closure: optimizer.step(closure),
    ),
    "SAM": Kind(optimizer=Sharp, step=lambda optimizer, closure: (closure(), optimizer.step(closure))),
    "sparse gradients": Kind(bag, sentences),
}
