"""Which share of the experiment's data is a device's. A node asks before it joins, so this loads no PyTorch."""

from collections.abc import Mapping
from typing import Any

from fedext.core.errors import SettingError
from fedext.experiment.options.names import is_table


def share_of(node_config: Mapping[str, Any], dataset: str, clients: int) -> int:
    if is_table(dataset) and "data-dir" not in node_config:
        raise SettingError('The experiment is on a table. Give this device its rows, in node.toml: data = "own.csv".')
    if not isinstance(index := node_config.get("partition-id"), int) or not 0 <= index < clients:
        raise SettingError(
            f"The experiment has {clients} partitions, and this device's partition-id is {index}. Give it data "
            "of its own, or start a run with more --clients."
        )
    return index
