"""A deployment runs one strategy of an [experiment](docs/reference/experiment-files.md), with its first seed.

- If the file has several strategies, pick one with `--strategy`. If it has none, the strategy is `fedbuff`.
- Lists of settings are refused. Sweep them in a simulation, and deploy the `best.toml` that it writes.
- Seconds are real, also those of `max-seconds`. The real devices take the place of `--fleet`.
- A run that is given no length stops at its target, or after 30 versions for each client. That is 25 on digits, and 5
  with a pretrained model.
- `fedavg` and `fedprox` run as `FedOpt` and `AdaptiveFedProx`, which do the same arithmetic and can resume.
- The server evaluates on the test set of the experiment's `dataset`, which also fixes the shape of an input and the
  number of classes.
- Evaluations run beside the training, and those that are left are finished after the last version. If that takes long,
  ask for fewer with `--evaluations`.
- The module of a `--model` or a `--client` is not sent to the devices. Put it into each bundle, or install it.

This is an ordinary Flower app, so it also runs on a SuperLink of your own. Give each SuperNode `data`, `partition-id`
and `state-dir` in its node config, and submit the app with absolute paths on the server:

    flwr run deploy/app -c "experiment='/full/path.toml' out='/full/path'"
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedext.core.errors import SettingError
from fedext.deploy.brief import CONFIG_KEY, SCHEDULE_KEY, Brief
from fedext.deploy.server.relay import SETTING_ERROR
from fedext.experiment.options.file import read_experiment
from fedext.experiment.options.names import YARDSTICKS
from fedext.experiment.options.spec import CONDITIONS, Spec
from fedext.experiment.setup import inputs
from fedext.experiment.setup.candidates import Candidate, candidates
from fedext.experiment.setup.data_trial import DataTrial
from fedext.experiment.study import earlier, live
from fedext.runs import label
from fedext.runtime import orders
from fedext.tasks import references

_DEFAULT_TIMEOUT_SECONDS = 3600.0


class Deployment(DataTrial):
    """An experiment's first seed, checked and ready for real devices.

    Without `clients`, the data has a partition for each of `devices`, or for each of its owners if those are fewer.
    """

    def __init__(self, spec: Spec, devices: int | None = None) -> None:
        if len(spec.strategies) != 1:
            raise SettingError(
                f"One strategy is deployed at a time. Choose with --strategy: {', '.join(spec.strategies)}."
            )
        if spec.code_dir:
            references.search_in(spec.code_dir)
        live.check(spec)
        self._candidate, *others = candidates(spec, spec.strategies[0])
        if self._candidate.kind in YARDSTICKS:
            raise SettingError(f"{self._candidate.name} is a reference for a simulated comparison. Deploy another.")
        if others or spec.lists.keys() & CONDITIONS or spec.conditions:
            raise SettingError(
                "A deployment takes one value for each setting, not lists. Sweep them with 'fedext compare', and "
                "deploy the best.toml that it writes."
            )
        # The real devices take the place of these.
        spec = dataclasses.replace(
            spec, device="cpu", fleet="equal", availability=None, bandwidth=None, step_time="given", faulty=None
        )
        data = inputs.load_data(spec)
        if devices and not spec.clients:
            spec = dataclasses.replace(spec, clients=min(devices, inputs.natural_clients(spec, data) or devices))
        if not (spec.rounds or spec.max_seconds):
            spec = _open_ended(inputs.completed(spec, data), spec.clients or inputs.usual_clients(spec, data))
        super().__init__(spec, data, spec.seeds[0], is_deployed=True)
        self.description = {**self.description, "fleet": "real devices"}
        strategy = self.strategy(self._candidate, None)
        self.nodes_needed: int = strategy.nodes_needed
        parts = [f"{part.__module__}:{part.__qualname__}" for part in strategy.client_parts]
        self.brief = Brief(
            **{name: self.description[name] for name in ("dataset", "partition", "clients", "model")},
            seed=self.seed,
            input_shape=list(data.input_shape),
            classes=data.classes,
            training=self.recipe(self._candidate).training | ({"parts": parts} if parts else {}),
            columns={name: value for name in inputs.COLUMNS if (value := getattr(spec, name))},
            encoding={name: value for name, value in data.encoding.items() if name != "clients"},
        )

    def ingredients(self, candidate: Candidate) -> tuple[ClientApp, Mapping[str, Any], dict[str, Any]]:
        client, run_config, settings = super().ingredients(candidate)
        settings["evaluate_config"] = ConfigRecord({CONFIG_KEY: self.brief.to_json()})
        settings["train_config"].update(settings["evaluate_config"])
        if schedule := candidate.training.get("lr_schedule"):
            settings["train_config"][SCHEDULE_KEY] = schedule
        return client, run_config, settings | {"timeout": self.spec.timeout or _DEFAULT_TIMEOUT_SECONDS}

    def start(self, grid: Grid, out: Path) -> None:
        inputs.warn_of_few_tests(self.spec, self._data)
        earlier.refuse_other_encoding(out, self.encoding)
        label.write_encoding(out, self.encoding)
        orders.wait_while_held()
        with live.following(self.spec, out) as on_event:
            candidate = earlier.as_begun(self._candidate, out)
            self.launch(candidate, self.rounds, self.max_seconds, out, True, on_event).start(grid)
        self.hand_over(candidate, out)


def _open_ended(spec: Spec, clients: int) -> Spec:
    """Without a limit, a run goes on for some tasks of each client, or until it meets its target."""
    rounds = inputs.defaults_of(spec).rounds * clients
    return dataclasses.replace(spec, rounds=rounds, stop_at_target=inputs.can_stop_at_target(spec))


app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        experiment, out = (Path(str(context.run_config[key])) for key in ("experiment", "out"))
        if not (experiment.is_absolute() and out.is_absolute()):
            raise SettingError("The run config needs experiment and out, as absolute paths on the server.")
        Deployment(Spec(**{"strategies": ("fedbuff",), **read_experiment(experiment)})).start(grid, out)
    except SettingError as error:
        raise SettingError(f"{SETTING_ERROR}{error}") from None
