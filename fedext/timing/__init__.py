"""A strategy's real scheduling on a fleet, with no training: how long, how stale, and how much traffic."""

from fedext.timing.schedule import Timing, simulate_timing

__all__ = ["Timing", "simulate_timing"]
