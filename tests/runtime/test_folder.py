import json
import sys
from contextlib import closing

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from fedext.store.folder import RunFolder, read_events
from fedext.strategies import FedBuff
from tests.helpers import client, play


def test_a_run_folder_holds_settings_events_and_the_model(tmp_path):
    model = {"w": np.float16([0]), "file": np.int64(3), "block/0.bias": np.zeros(2)}
    app = client(lambda call: call.reply(call.arrays | {"w": call.w + 1}))
    played = play(FedBuff(2), [1, 2], app, model, num_rounds=2, seed=7, out=tmp_path / "a" / "b")
    folder = tmp_path / "a" / "b"
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint.zip", "events.jsonl", "model.npz", "run.json"]
    header = json.loads((folder / "run.json").read_text())
    assert (header["format"], header["settings"]["strategy"], header["settings"]["seed"]) == (1, "FedBuff", 7)
    assert header["settings"]["strategy_arguments"]["staleness_weight"] == {"type": "Polynomial", "exponent": 0.5}
    assert "flwr" in header["versions"]
    assert list(read_events(folder)) == played.events
    with np.load(folder / "model.npz", allow_pickle=False) as saved:
        assert list(saved) == list(model)
        for name, array in played.arrays.items():
            np.testing.assert_array_equal(saved[name], array, strict=True)


@pytest.mark.parametrize("strategy", [FedBuff(), FedAvg(fraction_evaluate=0)], ids=type)
def test_a_run_is_never_overwritten(tmp_path, strategy):
    play(strategy, [1, 1], num_rounds=1, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="already holds a run"):
        play(strategy, [1, 1], num_rounds=2, out=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("strategy", [FedBuff(2, redispatch="after_step"), FedAvg(fraction_evaluate=0)], ids=type)
def test_an_interrupted_run_keeps_its_log_and_its_latest_model(tmp_path, strategy):
    def train(call):
        if call.task == 2:
            raise KeyboardInterrupt
        return call.w + 1

    with pytest.raises(KeyboardInterrupt):
        play(strategy, [1, 1], client(train), num_rounds=9, out=tmp_path)
    assert list(read_events(tmp_path))[-1].items() >= {"kind": "end", "reason": "interrupted", "version": 2}.items()
    assert np.load(tmp_path / "model.npz")["w"] == 2


def test_a_metric_that_is_not_finite_leaves_strict_json(tmp_path):
    play(FedBuff(), [1], num_rounds=1, out=tmp_path, evaluate_fn=lambda *_: {"loss": float("nan")})
    assert '"metrics": {"loss": null}' in (tmp_path / "events.jsonl").read_text()


def test_a_last_line_cut_short_is_left_out_and_other_damage_is_named(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"kind": "start", "time": 0}\n{"kind": "disp')
    assert len(list(read_events(tmp_path))) == 1
    (tmp_path / "events.jsonl").write_text('{"kind": "disp\n{"kind": "end", "time": 0}\n')
    with pytest.raises(ValueError, match="line 1"):
        list(read_events(tmp_path))


def test_blank_lines_are_passed_over_and_json_that_is_no_event_is_damage(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"kind": "start", "time": 0}\n\n{"kind": "end", "time": 0}\n')
    assert [event["kind"] for event in read_events(tmp_path)] == ["start", "end"]
    (tmp_path / "events.jsonl").write_text('{"kind": "start"}\n')
    with pytest.raises(ValueError, match="line 1"):
        list(read_events(tmp_path))


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"Cannot write a run to .*file"):
        play(FedBuff(), [1], num_rounds=1, out=tmp_path / "file" / "run")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_an_event_that_does_not_fit_on_the_disk_is_an_error_and_leaves_no_half_line(tmp_path):
    import resource

    first, last = {"kind": "start", "time": 0}, {"kind": "end", "time": 2}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(RunFolder(tmp_path, {})) as folder:
        folder.open(resume=False)
        folder.append(first)
        resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "events.jsonl").stat().st_size + 5, limits[1]))
        try:
            with pytest.raises(RuntimeError, match="Cannot write to"):
                folder.append({"kind": "join", "time": 1})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        folder.append(last)
    assert list(read_events(tmp_path)) == [first, last]
