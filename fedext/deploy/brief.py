"""What the server tells a device of the experiment, in each request."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fedext.core.errors import SettingError
from fedext.experiment.options.names import is_pretrained
from fedext.experiment.setup.recipe import Recipe

CONFIG_KEY = "task"
SCHEDULE_KEY = "lr-schedule"  # in a request only for the checkpoint to compare: the server has applied it


@dataclass(frozen=True)
class Brief:
    """`training` is the recipe's. Of a table, `columns` are the options that name some."""

    dataset: str
    partition: str
    clients: int
    seed: int
    model: str
    input_shape: list[int]
    classes: int
    training: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    encoding: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        """What is empty is left out, so that an older device understands a brief that needs nothing new."""
        return json.dumps({name: value for name, value in vars(self).items() if value != {}})

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            brief = cls(**json.loads(text))
            _ = brief.recipe().options
        except (TypeError, ValueError):
            raise SettingError("The server's experiment is not understood. Install its version of fedext.") from None
        return brief

    def on_device(self, node_config: Mapping[str, Any]) -> Self:
        """A device may have a pretrained model in a folder of its own."""
        if not (is_pretrained(self.model) and "model-dir" in node_config):
            return self
        return replace(self, model=f"hf:{Path(str(node_config['model-dir'])).expanduser().resolve()}")

    def recipe(self) -> Recipe:
        return Recipe(self.model, tuple(self.input_shape), self.classes, dict(self.training))
