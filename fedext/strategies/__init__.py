"""Flower strategies, the values that configure them, and the parts for writing one's own.

Importing this package imports neither PyTorch nor Ray.
"""

from fedext.core.buffer import Aggregator, Buffer
from fedext.core.events import Drop, Send, Stop, Task, Timer, Update, Version
from fedext.core.machine import Run
from fedext.core.oort import Oort
from fedext.core.optimizers import Adagrad, Adam, Momentum, Yogi
from fedext.core.privacy import Privacy
from fedext.core.robust import Median, TrimmedMean
from fedext.core.selection import Selector
from fedext.core.staleness import Constant, Hinge, Polynomial
from fedext.strategies.adaptive_fedprox import AdaptiveFedProx
from fedext.strategies.asypfl import AsyPFL
from fedext.strategies.base import EventStrategy
from fedext.strategies.ca2fl import CA2FL
from fedext.strategies.compass import FedCompass
from fedext.strategies.delayed_nesterov import DelayedNesterov
from fedext.strategies.fadas import FADAS
from fedext.strategies.fedadm import FedADM
from fedext.strategies.fedadm_budget import Resource
from fedext.strategies.fedasync import FedAsync
from fedext.strategies.fedbuff import FedBuff
from fedext.strategies.fednova import FedNova
from fedext.strategies.fedopt import FedOpt
from fedext.strategies.scaffold import Scaffold
from fedext.strategies.timelyfl import TimelyFL

__all__ = [
    "CA2FL",
    "FADAS",
    "Adagrad",
    "Adam",
    "AdaptiveFedProx",
    "Aggregator",
    "AsyPFL",
    "Buffer",
    "Constant",
    "DelayedNesterov",
    "Drop",
    "EventStrategy",
    "FedADM",
    "FedAsync",
    "FedBuff",
    "FedCompass",
    "FedNova",
    "FedOpt",
    "Hinge",
    "Median",
    "Momentum",
    "Oort",
    "Polynomial",
    "Privacy",
    "Resource",
    "Run",
    "Scaffold",
    "Selector",
    "Send",
    "Stop",
    "Task",
    "TimelyFL",
    "Timer",
    "TrimmedMean",
    "Update",
    "Version",
    "Yogi",
]
