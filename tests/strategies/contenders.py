"""Every strategy, and a NumPy client that follows all their instructions. The contract suite runs on these."""

import numpy as np

from fedext.strategies import (
    CA2FL,
    FADAS,
    Adam,
    AdaptiveFedProx,
    AsyPFL,
    DelayedNesterov,
    FedADM,
    FedAsync,
    FedBuff,
    FedCompass,
    FedNova,
    FedOpt,
    Median,
    Momentum,
    Oort,
    Scaffold,
    TimelyFL,
    TrimmedMean,
    Yogi,
)
from tests.helpers import client

STRATEGIES = {
    "fedbuff": lambda **shared: FedBuff(2, **shared),
    "fedbuff-adam": lambda **shared: FedBuff(3, server_optimizer=Adam(0.1), max_staleness=5, flush=True, **shared),
    "fedbuff-after-step": lambda **shared: FedBuff(redispatch="after_step", weight_by_examples=True, **shared),
    "fedasync": FedAsync,
    "fedopt": lambda **shared: FedOpt(Yogi(0.1), over_selection=0.4, **shared),
    "adaptive-fedprox": lambda **shared: AdaptiveFedProx(server_optimizer=Momentum(beta=0.5), **shared),
    "fedadm": lambda **shared: FedADM(2.0**40, max_steps=6, **shared),
    "asypfl": AsyPFL,
    "asypfl-free": lambda **shared: AsyPFL(mode="free", balance=True, decay=0.01, **shared),
    "timelyfl": TimelyFL,
    "timelyfl-history": lambda **shared: TimelyFL(estimate="history", server_optimizer=Adam(0.1), **shared),
    "compass": lambda **shared: FedCompass(flush=True, weight_by_examples=True, **shared),
    "ca2fl": lambda **shared: CA2FL(server_lr=0.5, **shared),
    "fadas": lambda **shared: FADAS(2, server_lr=0.1, beta1=0.5, delay_threshold=3, **shared),
    "delayed-nesterov": lambda **shared: DelayedNesterov(beta=0.5, spread=0.2, **shared),
    "scaffold": Scaffold,
    "fednova": FedNova,
    "oort": lambda **shared: FedOpt(selector=Oort(), **shared),
    "fedbuff-oort": lambda **shared: FedBuff(2, selector=Oort(), **shared),
    "fedopt-trimmed": lambda **shared: FedOpt(aggregator=TrimmedMean(3, 0.4), **shared),
    "fedbuff-median": lambda **shared: FedBuff(2, aggregator=Median(), **shared),
}

MODEL = {
    "body.weight": np.zeros((2, 3), np.float32),
    "body.half": np.zeros(2, np.float16),
    "norm.running_mean": np.zeros(2, np.float32),
    "norm.running_var": np.full(2, 0.02, np.float32),
    "norm.num_batches_tracked": np.array(0, np.int64),
    "norm.flag": np.array([True, False]),
    "norm.mask": np.array([0, -np.inf], np.float32),
    "w": np.zeros(3, np.float32),
}
CONFIG = {"local-steps": 5, "batch-size": 4, "lr": 0.1}
INSTRUCTIONS = [
    "proximal-mu",
    "probe",
    "measure-ends",
    "lr-scale",
    "personal-lambda",
    "personal-lr-scale",
    "fisher-examples",
    "add-correction",
]
REPORTS = {"compute-seconds": 1e-6, "train-loss": 1.0, "start-loss": 1.0, "loss-change": 0.1, "gradient-change": 0.1}
REPORTS |= {"step-rate": 0.1}


def train(call, examples=8):
    """Descend towards 1, and report statistics of mean 0.5 and variance 0.01."""
    arrays, steps = call.arrays, call.config["local-steps"]
    for name in ("body.weight", "body.half", "w"):
        arrays[name] = 1 + (arrays[name] - 1) * 0.9**steps
    arrays["norm.running_mean"][:], arrays["norm.running_var"][:] = 0.5, 0.01
    arrays["norm.num_batches_tracked"] += steps
    metrics = {key: value for key, value in call.config.items() if key in INSTRUCTIONS} | REPORTS
    if frozen := call.config.get("frozen-arrays"):
        metrics["frozen-arrays"] = len(frozen)
    upload = {name: array for name, array in arrays.items() if name not in (frozen or ()) and "probe" not in metrics}
    return call.reply(upload, num_examples=examples, local_steps=steps, **metrics)


def evaluate(call):
    return {"error": float(abs(call.w - 1).max()) + np.random.random() * 1e-9}


def obedient(train=train):
    return client(train, evaluate)
