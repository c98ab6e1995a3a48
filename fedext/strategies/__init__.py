"""Flower strategies, the values that configure them, and the parts for writing one's own.

Importing this package imports neither PyTorch nor Ray.
"""

from fedext.core.buffer import Aggregator, Buffer
from fedext.core.events import Drop, Send, Stop, Task, Timer, Update, Version
from fedext.core.machine import Run
from fedext.core.optimizers import Adagrad, Adam, Momentum, Yogi
from fedext.core.selection import Selector
from fedext.core.staleness import Constant, Hinge, Polynomial
from fedext.strategies.adaptive_fedprox import AdaptiveFedProx
from fedext.strategies.asypfl import AsyPFL
from fedext.strategies.base import EventStrategy
from fedext.strategies.compass import FedCompass
from fedext.strategies.fedadm import FedADM
from fedext.strategies.fedadm_budget import Resource
from fedext.strategies.fedasync import FedAsync
from fedext.strategies.fedbuff import FedBuff
from fedext.strategies.fedopt import FedOpt
from fedext.strategies.timelyfl import TimelyFL

__all__ = [
    "Adagrad",
    "Adam",
    "AdaptiveFedProx",
    "Aggregator",
    "AsyPFL",
    "Buffer",
    "Constant",
    "Drop",
    "EventStrategy",
    "FedADM",
    "FedAsync",
    "FedBuff",
    "FedCompass",
    "FedOpt",
    "Hinge",
    "Momentum",
    "Polynomial",
    "Resource",
    "Run",
    "Selector",
    "Send",
    "Stop",
    "Task",
    "TimelyFL",
    "Timer",
    "Update",
    "Version",
    "Yogi",
]
