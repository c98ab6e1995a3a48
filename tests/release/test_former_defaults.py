"""A run or a study that began before the defaults changed keeps those with which it began."""

import json
import shutil
from pathlib import Path

import pytest

from fedext.strategies import FedBuff, FedCompass
from tests.helpers import descending, play
from tests.release.conftest import SAMPLES
from tests.release.scenarios import COMMANDS, fedext

FORMER = SAMPLES.parent / "former-defaults"
STRATEGIES = {"fedbuff": FedBuff, "weighted": lambda: FedBuff(weight_by_examples=True), "compass": FedCompass}


def ending(strategy, seconds=200, **options):
    app = descending([1, 2, 4], lr=0.02, examples=[1, 2, 5])
    played = play(strategy, [1, 1.5, 4], app, config={"local-steps": 10}, max_seconds=seconds, **options)
    return [played.w.item(), *played.result.times.values()]


def rate_of(run):
    return json.loads(Path(run, "run.json").read_bytes())["settings"]["strategy_arguments"]["server_lr"]


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_checkpoint_ends_as_it_would_have_however_often_it_is_resumed(name, tmp_path, caplog):
    out, expected = shutil.copytree(FORMER / name, tmp_path / name), json.loads((FORMER / "ends.json").read_bytes())
    ending(STRATEGIES[name](), 120, out=out, resume=True)
    assert ending(STRATEGIES[name](), out=out, resume=True) == pytest.approx(expected[name])
    assert "keeps the defaults" in caplog.text
    assert ending(STRATEGIES[name]()) != pytest.approx(expected[name])


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_new_run_keeps_the_new_defaults(name, tmp_path, caplog):
    ending(STRATEGIES[name](), 55, out=tmp_path, resume=True)
    assert ending(STRATEGIES[name](), out=tmp_path, resume=True) == ending(STRATEGIES[name]())
    assert "keeps the defaults" not in caplog.text


def test_a_new_run_is_not_resumed_at_the_former_rate(tmp_path):
    ending(FedBuff(), 55, out=tmp_path)
    with pytest.raises(ValueError, match=r"server_lr was 0\.5, and is now 1"):
        ending(FedBuff(server_lr=1), out=tmp_path, resume=True)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("seeds", ["--seed 0 --seed 7", "--seed 7"])
def test_a_seed_that_is_added_to_a_stored_study_gets_its_defaults(seeds, enter):
    enter("commands/table")
    options, seconds, _ = COMMANDS["table"]
    for out, rate in (("out", 1), ("new", 0.5)):
        fedext(f"run {options} {seeds} --max-seconds {seconds} --out {out} --resume")
        assert rate_of(f"{out}/fedbuff-seed7") == rate
    assert not Path("out/superseded").exists()


@pytest.mark.usefixtures("no_page")
def test_a_run_that_starts_again_with_other_settings_gets_the_new_defaults(enter):
    enter("commands/table")
    options, seconds, _ = COMMANDS["table"]
    fedext(f"compare {options} --strategy fedavg --lr 0.0123 --max-seconds {seconds} --out out --resume")
    assert (rate_of("out/superseded/fedbuff-seed0-1"), rate_of("out/fedbuff-seed0")) == (1, 0.5)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize(("is_stored", "rate"), [(True, 1), (False, 0.5)])
def test_a_sweep_that_was_stopped_while_it_tuned_keeps_its_defaults(is_stored, rate, enter):
    enter("sweep")
    Path("e.toml").write_text('model = "linear"\nclients = 2\nfleet = "equal"\nmax-seconds = 2\nlr = [0.5, 0.01]')
    Path("stopped").mkdir()
    if is_stored:
        shutil.copy("out/concurrency=2/study.json", "stopped")
    for _ in range(2):
        fedext("run e.toml --out stopped --resume")
        assert rate_of("stopped/fedbuff-seed0") == rate
        shutil.rmtree("stopped/fedbuff-seed0")
