"""Draws the timelines of the concepts page from the logs of real simulations. `make tutorials` runs it."""

from collections.abc import Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from matplotlib.axes import Axes

from docs.links import DOCS
from fedext import Fleet, simulate
from fedext.fleet import Availability, Device
from fedext.strategies import EventStrategy, FedBuff, FedOpt

_SECONDS = 14.5
_WORK, _LINK, _LOST, _VERSION = "#56b4e9", "#e69f00", "#bbbbbb", "#d55e00"
_app = ClientApp()


@_app.train()
def _echo(message: Message, context: Context) -> Message:
    metrics = MetricRecord({"num-examples": 1, "compute-seconds": 0})  # the clock puts in the true time
    reply = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
    return Message(reply, reply_to=message)


def _draw(axes: Axes, title: str, strategy: EventStrategy[Any], fleet: Fleet, shows_staleness: bool = False) -> None:
    log: list[Mapping[str, Any]] = []
    model, config = ArrayRecord([np.zeros(125_000)]), ConfigRecord({"local-steps": 1})  # of 8 Mbit
    simulate(strategy, _app, model, fleet, max_seconds=2 * _SECONDS, train_config=config, on_event=log.append)
    sent = {event["task"]: event["time"] for event in log if event["kind"] == "dispatch"}
    versions = [event for event in log if event["kind"] == "aggregate"]
    staleness = {task: age for one in versions for task, age in zip(one["tasks"], one["staleness"], strict=True)}
    for event in (event for event in log if event["kind"] in ("arrival", "failure")):
        row, start = event["node"], sent[event["task"]]
        length, is_lost = event["time"] - start, event["kind"] == "failure"
        work = length if is_lost else event["compute_seconds"]
        axes.barh(row, length, 0.6, start, color=_LINK, edgecolor="white")
        axes.barh(row, work, 0.6, start + (length - work) / 2, color=_LOST if is_lost else _WORK, edgecolor="white")
        words = "lost" if is_lost else staleness.get(event["task"], "") if shows_staleness else ""
        axes.text(start + length / 2, row, str(words), ha="center", va="center", clip_on=True)
    for one in (one for one in versions if one["time"] < _SECONDS):
        axes.axvline(one["time"], color=_VERSION, linewidth=1, zorder=0)
        axes.text(one["time"], -0.6, f"v{one['version']}", color=_VERSION, ha="center", va="bottom", fontsize=8)
    axes.set(xlim=(0, _SECONDS), ylim=(2.5, -0.55), yticks=range(3), yticklabels=["fast", "medium", "slow"])
    axes.set_title(title, loc="left", pad=16, fontsize=10)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)


def _save(name: str, *panels: tuple[Any, ...]) -> None:
    figure, rows = plt.subplots(len(panels), squeeze=False, figsize=(5.4, 0.3 + 1.6 * len(panels)), layout="tight")
    for (axes,), panel in zip(rows, panels, strict=True):
        _draw(axes, *panel)
    axes.set_xlabel("seconds")
    figure.savefig(DOCS / "images" / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    plt.rcParams.update({"svg.hashsalt": "fedext", "svg.fonttype": "none", "font.size": 9})
    three = Fleet.scripted([2, 3, 7])
    _save("versions", ("FedAvg waits for all three", FedOpt(), three), ("FedBuff takes any two", FedBuff(2), three))
    _save("staleness", ("Each update, with its staleness", FedBuff(2), three, True))
    devices = [
        Device(2, down_mbps=16, up_mbps=16),
        Device(3, down_mbps=16, up_mbps=16, availability=Availability([(0, 6), (10, 99)])),
        Device(5, down_mbps=4, up_mbps=4),
    ]
    _save("fleet", ("Transfers (orange), computing (blue) and an outage", FedBuff(2), Fleet(devices)))
