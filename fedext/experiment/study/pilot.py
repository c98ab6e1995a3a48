"""On an app, `--tune` searches each strategy's own ranges, and the numbers of the app's config that you name.

`--tune-key KEY` names a number in `[tool.flwr.app.config]`, which is then tried from a tenth of its value to ten times
that. `--tune-key KEY=LOW:HIGH` gives another range. The last line of the output has the strategy to paste, and the
`--run-config` to go with it. In an experiment file, a strategy's table takes `app_config = { learning-rate = 0.1 }`,
with values or lists.

One more run comes first, of the first strategy with the app's own settings. It gives the tuning its time and its
target. An app has no validation data, so a search uses the app's own scores, on other seeds. If those scores come from
your test set, the reported figures flatter every strategy a little.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedext.core.target import Target
from fedext.experiment.options.names import NO_TARGET
from fedext.experiment.setup.app_trial import AppTrial
from fedext.experiment.setup.trial import Trial
from fedext.experiment.study.scores import Score, Scores
from fedext.runs.history import History
from fedext.runs.reading import Reader
from fedext.wire.flower import silenced


def set_goal(trials: Sequence[Trial], known: Scores) -> None:
    """Run the first strategy once at its first setting, unless that is known. Then give every trial its result."""
    first = trials[0]
    assert isinstance(first, AppTrial)
    candidate = next(iter(first.candidates.values()))[0]
    label = first.label(candidate)
    prefix = f"pilot-{label.digest}-{first.rounds}-{first.max_seconds}-"
    if not any(key.startswith(prefix) for key in known.by_key):
        run = History(Path(), label, {}, {})
        with silenced():
            launch = first.launch(candidate, first.rounds, first.max_seconds, None, False, Reader(run).read)
            seconds = first.simulate(launch, candidate).seconds
        best = first.choose_target(run)
        known.add({prefix + best.metric: Score(final=best.level, seconds=seconds)})
    key, score = next(entry for entry in known.by_key.items() if entry[0].startswith(prefix))
    target = Target.best_of(key.removeprefix(prefix), [score.final or 0], first.spec.better)
    for trial in trials:
        trial.target = None if first.spec.target == NO_TARGET else target
        trial.spec, trial.max_seconds = replace(trial.spec, metric=target.metric), first.max_seconds or score.seconds
