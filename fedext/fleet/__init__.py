"""How fast devices compute and transfer, and when they are online."""

from fedext.fleet.device import Availability, Device, Slowdown, Variation
from fedext.fleet.fleet import Fleet

__all__ = ["Availability", "Device", "Fleet", "Slowdown", "Variation"]
