"""The ServerApp that runs an experiment file on real devices, resuming the run in its folder."""

import dataclasses
from pathlib import Path

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedext.core.errors import SettingError
from fedext.deploy.brief import CONFIG_KEY, Task
from fedext.deploy.server.supervisor import SETTING_ERROR
from fedext.experiment.options.file import read_experiment
from fedext.experiment.options.spec import CONDITIONS, Spec, defaults_for
from fedext.experiment.setup import inputs
from fedext.experiment.setup.candidates import candidates
from fedext.experiment.setup.data_trial import Trial
from fedext.experiment.study import earlier, live
from fedext.runs import label
from fedext.tasks import references

_DEFAULT_TIMEOUT_SECONDS = 3600.0


class Deployment:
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
        if others or spec.lists.keys() & CONDITIONS:
            raise SettingError(
                "A deployment takes one value for each setting, not lists. Sweep them with 'fedext compare', and "
                "deploy the best.toml that it writes."
            )
        # The real devices take the place of these.
        spec = dataclasses.replace(spec, device="cpu", fleet="equal", availability=None, bandwidth=None)
        self._data = data = inputs.load_data(spec)
        if devices and not spec.clients:
            spec = dataclasses.replace(spec, clients=min(devices, inputs.natural_clients(spec, data) or devices))
        if not (spec.rounds or spec.max_seconds):
            spec = _open_ended(inputs.completed(spec, data), spec.clients or inputs.usual_clients(spec, data))
        self._trial = trial = Trial(spec, data, spec.seeds[0], is_deployed=True)
        self.task = Task(
            **{name: trial.description[name] for name in ("dataset", "partition", "clients", "model")},
            seed=trial.seed,
            input_shape=list(data.input_shape),
            classes=data.classes,
            training=trial.recipe(self._candidate).extras,
            columns={name: value for name in inputs.COLUMNS if (value := getattr(spec, name))},
            encoding={name: value for name, value in data.encoding.items() if name != "clients"},
        )

    def run(self, grid: Grid, out: Path) -> None:
        trial, described = self._trial, {CONFIG_KEY: self.task.to_json()}
        candidate = earlier.as_begun(self._candidate, out)
        arguments = trial.start_arguments(candidate, trial.rounds, trial.max_seconds)
        arguments["train_config"].update(described)
        arguments["timeout"] = arguments["timeout"] or _DEFAULT_TIMEOUT_SECONDS
        if schedule := candidate.training.get("lr_schedule"):
            arguments["train_config"]["lr-schedule"] = schedule  # for the checkpoint to compare
        naming = dataclasses.replace(trial.label(candidate), task={**trial.description, "fleet": "real devices"})
        inputs.warn_of_few_tests(trial.spec, self._data)
        label.write_encoding(out, trial.encoding)
        with live.following(trial.spec, out) as on_event:
            trial.strategy(candidate, trial.max_seconds).start(
                grid,
                **arguments,
                evaluate_config=ConfigRecord({**described}),
                out=out,
                resume=True,
                on_event=label.writing(out, naming, on_event),
            )


def _open_ended(spec: Spec, clients: int) -> Spec:
    """Without a limit, a run goes on for some tasks of each client, or until it meets its target."""
    rounds = defaults_for(spec.dataset).rounds * clients
    return dataclasses.replace(spec, rounds=rounds, stop_at_target=inputs.can_stop_at_target(spec))


app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        experiment, out = (Path(str(context.run_config[key])) for key in ("experiment", "out"))
        if not (experiment.is_absolute() and out.is_absolute()):
            raise SettingError("The run config needs experiment and out, as absolute paths on the server.")
        Deployment(Spec(**{"strategies": ("fedbuff",), **read_experiment(experiment)})).run(grid, out)
    except SettingError as error:
        raise SettingError(f"{SETTING_ERROR}{error}") from None
