"""Each figure is on the page, and in `report-figures/` under one of these names.

| Name | Shows |
|---|---|
| `metric-by-time`, `-updates`, `-bytes` | The median of the runs, and for up to eight strategies their range |
| `ranking` | Each run's time to the target, or its final metric |
| `participation` | A device's updates in the model, as a multiple of an equal share, against its speed |
| `client-scores` | The metric on a device's own test data, against its speed. It needs `--fraction-evaluate` |
| `staleness` | The quartiles and the range of the staleness of all updates |
| `timeline-STRATEGY` | Who worked when, for the first seed: up to 30 devices, and up to 60 tasks on each |
| `state-STRATEGY-KEY` | What the algorithm chose, such as mu or steps, for the first seed |

In a curve, a run that has ended keeps its last value. A strategy of your own gets `state` figures for up to four of the
numbers in its `note`s.

A device's speed is the time that a task of the configured number of steps takes on it, links included. It is measured
from the logs of all runs on the same devices, so it is unknown for a device that finished no task in any of them. The
page counts those. Devices are shown in up to ten groups by speed. A table gives the share of the updates that came from
the slower half of them and, for up to ten devices, from the slowest.
"""
