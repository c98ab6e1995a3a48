import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet, Target
from fedext.core.errors import RunError, SettingError
from fedext.store.folder import read_events
from fedext.strategies import Adam, EventStrategy, FedAsync, FedBuff, Send, TimelyFL, Version
from tests.helpers import client, descending, play

ROOT = Path(__file__).parents[2]
FLEET = Fleet.scripted([1, 1.3, 2.9, 7]).replace(up_mbps=0.001)


def fedbuff(out, strategy=None, fleet=FLEET, **options):
    strategy = strategy or FedBuff(3, server_optimizer=Adam(0.1))
    return play(strategy, fleet, descending([1, 2, 3, 4]), out=out, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def outcome(folder):
    return (folder / "events.jsonl").read_text(), (folder / "model.npz").read_bytes()


def test_fedbuff_with_adam_stopped_with_a_part_filled_buffer_and_tasks_in_flight(tmp_path):
    unbroken = fedbuff(tmp_path / "unbroken", num_rounds=20)
    stopped = fedbuff(tmp_path / "run", num_rounds=20, max_seconds=unbroken.result.times[8] - 1e-6)
    assert (max(stopped.result.times), stopped.result.unapplied) == (7, 2)
    assert len(stopped.of("dispatch")) - len(stopped.of("arrival")) == 4
    resumed = fedbuff(tmp_path / "run", num_rounds=20, resume=True)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    assert resumed.of("aggregate", "version") == list(range(8, 21))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.broad
def test_a_counter_in_the_clients_state_goes_on_across_a_resume(tmp_path, workers):
    app = client(lambda call: call.reply(call.w, count=call.task + 1))
    for rounds in (1, 2, 3):
        played = play(
            FedAsync(), [1], app, num_rounds=rounds, out=tmp_path, resume=True, workers=workers * (rounds % 2)
        )
    assert [metrics["count"] for metrics in played.result.train_metrics_clientapp.values()] == [1, 2, 3]


def test_a_finished_run_is_not_trained_again(tmp_path):
    first = fedbuff(tmp_path, num_rounds=5)
    before = outcome(tmp_path)
    again = fedbuff(tmp_path, num_rounds=5, resume=True)
    assert (again.result, outcome(tmp_path), again.of("dispatch")) == (first.result, before, [])


def test_a_new_target_is_checked_against_the_whole_run(tmp_path):
    def run(level):
        score = lambda version, arrays: {"score": version}  # noqa: E731
        target = Target("score", at_least=level)
        return play(FedAsync(), [2], num_rounds=9, out=tmp_path, resume=True, evaluate_fn=score, target=target).result

    assert [run(level).time_to_target for level in (2, 5, 1)] == [4, 10, 2]


KILLED_WHILE_SAVING = """
import os, signal, sys, zipfile
from pathlib import Path
from tests.runtime.test_checkpoint import fedbuff

write, saves = zipfile.ZipFile.writestr, []
def write_then_die(archive, member, data):
    write(archive, member, data)
    archive.fp.flush()
    saves.extend([1] * (member.filename == "state.json"))
    if len(saves) == 12:
        os.kill(os.getpid(), signal.SIGKILL)
zipfile.ZipFile.writestr = write_then_die
fedbuff(Path(sys.argv[1]), num_rounds=20, checkpoint_seconds=0)
"""


def test_killed_while_saving_the_previous_checkpoint_loads(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path / "run"], cwd=ROOT, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert list((tmp_path / "run").glob(".checkpoint.zip.*"))
    resumed = fedbuff(tmp_path / "run", num_rounds=20, resume=True)
    fedbuff(tmp_path / "unbroken", num_rounds=20)
    assert resumed.of("aggregate", "version")[0] == 4  # the 11th checkpoint came after 10 updates
    assert contents(tmp_path / "run").keys() == contents(tmp_path / "unbroken").keys()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"strategy": FedBuff(2, server_optimizer=Adam(0.1))}, "buffer_size was 3, and is now 2"),
        ({"strategy": FedBuff(3, server_optimizer=Adam(0.2))}, "server_optimizer.lr was 0.1, and is now 0.2"),
        ({"strategy": FedAsync()}, "strategy was 'FedBuff', and is now 'FedAsync'"),
        ({"strategy": FedAvg()}, "FedAvg .* cannot resume"),
        ({"seed": 1}, "seed was 0"),
        ({"fleet": FLEET.replace([1], latency=1)}, "fleet"),
        ({"config": {"local-steps": 2}}, "train_config.local-steps was 1"),
        ({"run_config": {"lr": 1}}, "run_config.lr was None"),
        ({"model": [0, 0]}, r"model.w was \['float64', 1\]"),
        ({"timeout": 50}, "timeout was None"),
        ({"num_rounds": 4}, "num_rounds is 4, but .* is at 5 already"),
        ({"max_seconds": 1}, "max_seconds is 1"),
    ],
)
def test_a_checkpoint_from_other_settings_is_refused_and_left_alone(tmp_path, change, reason):
    fedbuff(tmp_path, num_rounds=5)
    before = contents(tmp_path)
    with pytest.raises(SettingError, match=reason):
        fedbuff(tmp_path, **{"num_rounds": 9, "resume": True} | change)
    assert contents(tmp_path) == before


def rewritten(edit):
    def rewrite(path):
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        members["state.json"] = edit(members["state.json"].decode())
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)

    return rewrite


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.rindex(b"\x93NUMPY") + 130] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("checkpoint.zip", lambda path: os.truncate(path, path.stat().st_size // 2), "damaged"),
        ("checkpoint.zip", lambda path: path.write_bytes(b""), "damaged"),
        ("checkpoint.zip", flip_a_weight, "damaged .*CRC"),
        ("checkpoint.zip", Path.unlink, "no checkpoint.zip"),
        ("checkpoint.zip", rewritten(lambda text: text.replace('"format":1', '"format":2')), "newer fedext"),
        ("checkpoint.zip", rewritten(lambda text: text.replace('"Moments"', '"Popen"')), "damaged .*Popen"),
        ("checkpoint.zip", rewritten(lambda text: text.replace('"weight"', '"__class__"')), "other fields"),
        ("events.jsonl", lambda path: os.truncate(path, 200), "cut short"),
        ("events.jsonl", lambda path: path.write_text(path.read_text().replace('"node": 1', '"node": 2')), "changed"),
        ("events.jsonl", Path.unlink, "lacks events.jsonl"),
    ],
)
def test_damage_is_refused_and_left_alone(tmp_path, name, damage, reason):
    fedbuff(tmp_path, num_rounds=5)
    damage(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(SettingError, match=reason):
        fedbuff(tmp_path, num_rounds=9, resume=True)
    assert contents(tmp_path) == before


def test_a_run_that_is_going_cannot_be_resumed_beside_itself(tmp_path):
    def resume_too(version, arrays):
        with pytest.raises(RunError, match="still going"):
            play(FedAsync(), [1], num_rounds=2, out=tmp_path, resume=True)
        refused.append(version)

    refused = []
    play(FedAsync(), [1], num_rounds=2, out=tmp_path, evaluate_fn=resume_too)
    assert refused == [0, 1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("every", [0, 1e9], ids=["checkpoint", "log"])
def test_a_full_disk_stops_the_run_with_the_last_checkpoint_intact(tmp_path, every):
    import resource

    def fill_the_disk(event):
        if event["kind"] == "aggregate" and event["version"] == 6:
            room = (tmp_path / "run" / "events.jsonl").stat().st_size + 700
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(RunError, match=f"{os.strerror(errno.EFBIG)}.* last checkpoint is intact"):
            fedbuff(tmp_path / "run", num_rounds=20, checkpoint_seconds=every, watch=fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(read_events(tmp_path / "run"))) > 40
    fedbuff(tmp_path / "run", num_rounds=20, resume=True)
    fedbuff(tmp_path / "unbroken", num_rounds=20)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


@dataclass
class Tally:
    seen: list = field(default_factory=list)


class Counting(EventStrategy):
    def initial_state(self, run):
        return Tally()

    def on_update(self, run, update):
        self.state.seen.append(update.node)
        return Version({"w": np.array([len(self.state.seen)])}, [update.receipt])


def test_a_strategy_of_ones_own_resumes_with_no_code_for_it(tmp_path):
    play(Counting(), [1], num_rounds=2, out=tmp_path)
    assert play(Counting(), [1], num_rounds=5, out=tmp_path, resume=True).w == 5


def test_state_that_is_not_plain_data_costs_the_checkpoints_and_not_the_run(tmp_path, caplog):
    class Opaque(Counting):
        def initial_state(self, run):
            return Tally([len])

    assert play(Opaque(), [1], num_rounds=2, out=tmp_path / "a").w == 3
    assert "holds a builtin_function_or_method" in caplog.text
    with pytest.raises(SettingError, match="a checkpoint cannot"):
        play(Opaque(), [1], num_rounds=2, out=tmp_path / "b", resume=True)


def test_a_run_that_never_began_starts_afresh(tmp_path):
    with pytest.raises(RunError, match="Too few nodes"):
        play(FedBuff(1, min_available_nodes=2), [1], num_rounds=1, out=tmp_path)
    played = play(FedBuff(1), [1], num_rounds=1, out=tmp_path, resume=True)
    assert list(read_events(tmp_path)) == played.events


def test_the_checkpoint_is_json_and_npy_files(tmp_path):
    fedbuff(tmp_path, num_rounds=3)
    with zipfile.ZipFile(shutil.copy(tmp_path / "checkpoint.zip", tmp_path / "copy")) as archive:
        assert json.loads(archive.read("state.json"))["format"] == 1
        for name in set(archive.namelist()) - {"state.json"}:
            assert np.load(archive.open(name), allow_pickle=False).shape == (1,)


def test_an_optimiser_that_is_left_out_is_named_as_a_change(tmp_path):
    fedbuff(tmp_path, num_rounds=1)
    with pytest.raises(SettingError, match=r"other settings: .*server_optimizer was \{.*\}, and is now None"):
        fedbuff(tmp_path, FedBuff(3), num_rounds=2, resume=True)


def test_a_checkpoint_with_even_one_compressed_member_is_refused(tmp_path):
    fedbuff(tmp_path, num_rounds=1)
    with zipfile.ZipFile(tmp_path / "checkpoint.zip", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", bytes(100))
    with pytest.raises(SettingError, match="packed again"):
        fedbuff(tmp_path, num_rounds=2, resume=True)


def test_a_new_limit_may_be_just_where_the_run_stands(tmp_path):
    play(FedAsync(), [1], max_seconds=3.5, out=tmp_path)
    result = play(FedAsync(), [1], num_rounds=3, out=tmp_path, resume=True).result
    assert (max(result.times), result.stop_reason) == (3, "num_rounds")


@pytest.mark.parametrize(
    ("saving_seconds", "checkpoint_seconds", "versions"),
    [(0, None, [0, 10, 20, 30, 35]), (1, None, [0, 30, 35]), (1, 16, [0, 16, 32, 35])],
    ids=["at most every 10 s", "3% of the time", "as given"],
)
def test_how_often_checkpoints_are_written(tmp_path, monkeypatch, saving_seconds, checkpoint_seconds, versions):
    host, saved = SimpleNamespace(now=100), []

    def train(call):
        host.now += 1

    def write_archive(path, document, encoder):
        host.now += saving_seconds
        saved.append(document["version"])

    monkeypatch.setattr("fedext.store.checkpoint.time", SimpleNamespace(monotonic=lambda: host.now))
    monkeypatch.setattr("fedext.store.checkpoint.write_archive", write_archive)
    play(FedAsync(), [1], client(train), num_rounds=35, out=tmp_path, checkpoint_seconds=checkpoint_seconds)
    assert saved == versions


class Decaying(FedAsync):
    def configure_train(self, server_round, arrays, config, grid):
        config["local-steps"] = max(1, config["local-steps"] - 1)
        return super().configure_train(server_round, arrays, config, grid)


class OneMoreAfterEachEvent(FedAsync):
    def assign(self, run):
        return [Send(node=node) for node in run.draw(1)]


def fails_on_node_0(call):
    return 1 / call.node


def fails_after_two_versions(call):
    return 1 / 0 if call.config["server-round"] > 2 else call.reply(local_steps=3)


def node_0_is_empty(call):
    return call.reply(num_examples=call.node)


def probed(call):
    return call.reply({} if "probe" in call.config else None, probe=1, local_steps=1, compute_seconds=1.0)


def score(version, arrays):
    return {"score": version}


SITUATIONS = {
    "a paused node": (FedAsync(), [1, 4], {"app": client(fails_on_node_0)}),
    "a node without examples": (FedAsync(), [1, 1.5], {"app": client(node_0_is_empty)}),
    "a task that was given up": (FedAsync(), [[6, 1]], {"timeout": 2}),
    "a config that changes": (Decaying(), [1], {"config": {"local-steps": 5}}),
    "work known from earlier replies": (FedAsync(), [1], {"app": client(fails_after_two_versions), "config": {}}),
    "that it has dispatched": (OneMoreAfterEachEvent(), [1, 1], {}),
    "an error on its way back": (
        FedAsync(),
        Fleet.scripted([1, 1]).replace(latency=2),
        {"app": client(fails_on_node_0)},
    ),
    "a probe": (TimelyFL(), [[1, 3, 2]], {"app": client(probed)}),
    "a gap between evaluations": (FedAsync(), [1], {"evaluate_fn": score, "evaluate_gap": 5}),
    "a last version that has been evaluated": (FedAsync(), [7], {"evaluate_fn": score, "evaluate_last": True}),
}


@pytest.mark.parametrize(("strategy", "speeds", "options"), SITUATIONS.values(), ids=list(SITUATIONS))
def test_a_resume_remembers(tmp_path, strategy, speeds, options):
    play(strategy, speeds, max_seconds=13, out=tmp_path / "unbroken", **options)
    for seconds in (0.5, 3.5, 8.5, 13):
        play(strategy, speeds, max_seconds=seconds, out=tmp_path / "run", resume=True, **options)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")


def test_failures_in_a_row_are_counted_across_a_resume(tmp_path):
    def run(seconds):
        return play(FedAsync(), [1], client(fails_after_two_versions), max_seconds=seconds, out=tmp_path, resume=True)

    run(20)
    with pytest.raises(RunError, match="30 tasks in a row"):
        run(2 + 30)


def test_nodes_that_contributed_before_a_resume_still_count(tmp_path, caplog):
    for rounds in (4, 5):
        play(FedAsync(), [1] * 4, num_rounds=rounds, out=tmp_path, resume=True)
    assert "contributed" not in caplog.text
