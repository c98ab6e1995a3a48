"""Devices drawn from published models. docs/fleets.md gives the sources of the figures."""

import dataclasses
import math

from fedext.core import draws
from fedext.fleet.device import Device, Variation

# Phones: inference time per example from AI Benchmark and bandwidth from MobiPerf, as FedScale publishes them.
_FASTEST_MS, _SLOWEST_MS = 15.0, 199.0
TRAINING_OVER_INFERENCE = 3
MBPS_PER_KBPS = 1024 / 1e6  # FedScale's kilobit has 1,024 bits
_MEDIAN_KBPS, _LOWEST_KBPS, _HIGHEST_KBPS = math.exp(8.78), 1_000, 200_000
_PHONE_MBPS = _MEDIAN_KBPS * 1024 / 1e6  # MBPS_PER_KBPS rounds otherwise, and stored runs must still match
_PHONE_LINK = Variation(1.16, low=_LOWEST_KBPS / _MEDIAN_KBPS, high=_HIGHEST_KBPS / _MEDIAN_KBPS, log=True)
_PHONE_DISTURBANCE = Variation(0.3, low=1.0, high=1.3)
_PHONE = Device(1, _PHONE_MBPS, _PHONE_MBPS, batch_size=1, disturbance=_PHONE_DISTURBANCE, link_variation=_PHONE_LINK)

# Silos: the defaults of FedCompass's experiment scripts.
_SILO_SECONDS, _SILO_BATCH = 0.15, 64
_SILO = Device(1, batch_size=_SILO_BATCH, disturbance=Variation(0.05))

_FIELDS = [field.name for field in dataclasses.fields(Device)]
SPREADS = ("exponential", "normal", "equal")


def equal_device() -> Device:
    return Device(0.1, batch_size=32)


def phone(seed: int, index: int) -> Device:
    ms = _FASTEST_MS * (_SLOWEST_MS / _FASTEST_MS) ** draws.uniform(seed, index, "phone")
    return _at_speed(_PHONE, TRAINING_OVER_INFERENCE * ms / 1000)


def silo(seed: int, index: int, spread: str) -> Device:
    factor = 1.0
    if spread == "exponential":
        factor = -math.log(draws.uniform(seed, index, "silo"))
    elif spread == "normal":
        factor = 1 + 0.3 * draws.normal(seed, index, "silo")
    return _at_speed(_SILO, _SILO_SECONDS * max(factor, 0.1))


def _at_speed(model: Device, seconds_per_step: float) -> Device:
    """Copy a device without checking its arguments again, which a million devices would notice."""
    device = object.__new__(Device)
    for name in _FIELDS:
        object.__setattr__(device, name, getattr(model, name))
    object.__setattr__(device, "seconds_per_step", seconds_per_step)
    return device
