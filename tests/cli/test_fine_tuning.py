"""Pretrained models on the command line, against transformers and PEFT used by hand."""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict

from fedext.cli import main
from fedext.deploy.client_app import app as client_app
from fedext.deploy.server_app import app as server_app
from fedext.tasks.data import hold_out
from fedext.tasks.pretrained import Pretrained
from tests.fake_grid import ThreadGrid
from tests.release.logs import written
from tests.tasks.tiny import VOCABULARY, WIDTH, save_leaf, save_model, save_reviews

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_page")

TABLE = "--dataset reviews.csv --text-column review --client-column site"
LEARN = "--lora-rank 2 --lr 0.01 --local-steps 15 --batch-size 20 --rounds 4 --concurrency 1"
RUN = Path("out/fedbuff-seed0")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def fedext(options, command="run", out="out"):
    assert main([command, *options.split(), "--out", out]) == 0


def scores(run):
    return [event["metrics"] for event in written(run) if event["kind"] == "evaluate"]


def held_out(rows):
    """Each site has the same 24."""
    return [rows[row] for row in hold_out(24)[1]]


def trained_weights(run):
    with np.load(run / "model.npz") as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


@pytest.mark.parametrize("kind", ["distilbert", "gpt2", "bert"])
def test_pefts_loader_gives_the_runs_classifier(kind):
    rows = held_out(save_reviews(Path("reviews.csv")))
    save_model("base", kind)
    fedext(f"{TABLE} --label mood --model hf:base {LEARN} --clip-norm 1")
    Path("elsewhere").mkdir()
    folder = shutil.move(RUN / "adapter", Path("elsewhere").resolve())
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = [torch.tensor([tokenizer(text)["input_ids"]]) for _, text, _, _ in rows]
    own = Pretrained(f"hf:{Path('base').resolve()}", 2, tokenizer.pad_token_id, 2).with_weights(trained_weights(RUN))
    logits, own_logits = (torch.cat([one(input_ids=tokens).logits for tokens in inputs]) for one in (model, own))
    assert torch.equal(logits, own_logits)
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor([int(mood == "good") for _, _, mood, _ in rows]))
    first, *_, last = scores(RUN)
    assert last["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert last["loss"] < first["loss"] / 2


def test_a_number_is_predicted_in_deviations_from_its_mean():
    save_reviews(Path("reviews.csv"))
    fedext(f"{TABLE} --label stars --model {save_model('base', 'distilbert')} {LEARN}")
    assert scores(RUN)[-1]["loss"] < 0.5  # guessing the mean gives 1


@pytest.mark.parametrize(("lora", "folder"), [("--lora-rank 2", "adapter"), ("", "model")])
def test_a_decoders_word_perplexity_follows_from_transformers_own_loss(lora, folder):
    texts = [text for _, text, _, _ in held_out(save_reviews(Path("reviews.csv")))]
    fedext(f"{TABLE} --model {save_model('base', 'gpt2')} {lora} --lr 0.01 --rounds 4")
    loader = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    model, tokenizer = loader.from_pretrained(RUN / folder).eval(), transformers.AutoTokenizer.from_pretrained("base")
    rows = [torch.tensor([tokenizer(f"[CLS] {text}")["input_ids"]]) for text in texts]
    surprise = sum(model(input_ids=row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    first, *_, last = scores(RUN)
    assert last["word-perplexity"] == pytest.approx(math.exp(surprise / len(" ".join(texts).split())), rel=1e-4)
    assert last["word-perplexity"] < first["word-perplexity"]


@pytest.mark.parametrize(("lora", "folder"), [("--lora-rank 2", "adapter"), ("", "model")])
def test_albert_learns_reddits_next_words_under_timelyfl(lora, folder):
    save_model("base", "albert", initializer_range=1e-6 if not lora else 0.2)
    comment = [["<BOS>", "the", "cats"], ["walking", "<EOS>", "<PAD>"]]  # five tokens in three words
    save_leaf(Path("reddit/a.json"), **dict.fromkeys(("ann", "bo", "cy"), ([comment] * 5, [{}] * 5)))
    fedext(f"--dataset leaf --data-dir reddit --model hf:base {lora} --strategy timelyfl --lr 0.01 --rounds 3")
    first, *_, last = scores(run := Path("out/timelyfl-seed0"))
    if not lora:  # with weights near zero, all tokens are alike
        assert first["word-perplexity"] == pytest.approx(len(VOCABULARY) ** (5 / 3), rel=1e-3)
    assert json.loads((run / "label.json").read_text())["sites"] == ["ann", "bo", "cy"]
    model = (peft.AutoPeftModel if lora else transformers.AutoModelForMaskedLM).from_pretrained(run / folder).eval()
    tokens = [VOCABULARY.index(token) for token in ("the", "cat", "##s", "walk", "##ing")]
    asked = (model(input_ids=torch.tensor([[2, *tokens[:known], 4, 3]])).logits[0, -2] for known in range(5))
    surprise = -sum(logits.log_softmax(0)[token].item() for logits, token in zip(asked, tokens, strict=True))
    assert last["word-perplexity"] == pytest.approx(math.exp(surprise / 3), rel=1e-4)
    assert last["word-perplexity"] < first["word-perplexity"]


def test_only_the_adapters_travel_and_all_runs_and_nodes_share_one_base(monkeypatch):
    save_reviews(Path("reviews.csv"))
    model, bases = save_model("base", "gpt2"), set()

    def note_base(module, _):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == len(VOCABULARY):
            bases.add(module.weight.untyped_storage())

    monkeypatch.setattr(Pretrained, "_refuse_foresight", lambda *_: None)  # which runs a model that is then dropped
    options = "--partition iid --clients 6 --strategy fedbuff --strategy fedavg --seed 0 --seed 1 --rounds 2"
    with torch.nn.modules.module.register_module_forward_pre_hook(note_base):
        fedext(f"{TABLE} --model {model} --lora-rank 3 --lora-target c_attn --lora-target c_fc {options}", "compare")
    assert len({storage.data_ptr() for storage in bases}) == 1
    # Each of two blocks has a layer to three times its width, and one to four times.
    weights = 2 * 3 * ((WIDTH + 3 * WIDTH) + (WIDTH + 4 * WIDTH))
    assert sum(tensor.numel() for tensor in trained_weights(RUN).values()) == weights
    sizes = [event["bytes"] for event in written(RUN) if event["kind"] in ("dispatch", "arrival")]
    assert 4 * weights <= min(sizes) <= max(sizes) < 4 * weights + 2500


def test_a_files_run_resumes_from_elsewhere_to_the_same_adapter_but_not_on_another_base(monkeypatch, capsys):
    Path("study").mkdir()
    save_reviews(Path("study/reviews.csv"))
    save_model("study/base", "distilbert")
    settings = 'dataset = "reviews.csv"\ntext-column = "review"\nlabel = "mood"\nmodel = "hf:base"\nclients = 3\n'
    Path("study/e.toml").write_text(settings + 'lora-rank = 2\nlora-targets = ["q_lin"]\nlora-alpha = 1')
    fedext("study/e.toml --rounds 4", out="study/whole")
    fedext("study/e.toml --rounds 2", out="study/out")
    monkeypatch.chdir("study")
    fedext("e.toml --rounds 4 --resume")
    whole, resumed = (Path(out, RUN.name, "adapter/adapter_model.safetensors").read_bytes() for out in ("whole", "out"))
    assert resumed == whole
    config = peft.LoraConfig.from_pretrained(RUN / "adapter")
    assert (config.r, config.lora_alpha, config.target_modules) == (2, 1, {"q_lin"})
    save_model("base", "distilbert", seed=1)
    assert main(["run", "e.toml", "--rounds", "5", "--resume", "--out", "out"]) == 2
    assert "digest" in capsys.readouterr().err


def test_each_model_of_a_study_reads_the_text_in_its_own_way():
    save_reviews(Path("reviews.csv"))
    Path("e.toml").write_text(f"model = {[save_model(kind, kind) for kind in ('gpt2', 'albert')]}\nlora-rank = 1")
    fedext(f"e.toml {TABLE} --rounds 1")
    for kind in ("gpt2", "albert"):
        fedext(f"{TABLE} --model hf:{kind} --lora-rank 1 --rounds 1", out=f"alone-{kind}")
        (run,) = Path("out").glob(f"*{kind}/{RUN.name}")
        assert scores(run) == scores(Path(f"alone-{kind}", RUN.name))


@pytest.mark.usefixtures("assemble_at_once")
@pytest.mark.parametrize("label", ['label = "mood"', ""])
def test_devices_train_on_their_own_rows_and_one_with_another_base_is_turned_away(tmp_path, label):
    save_reviews(Path("reviews.csv")), save_reviews(Path("own.csv"), ["south"])
    save_model("base", "distilbert"), save_model("other", "distilbert", seed=1), shutil.copytree("base", "copy")
    settings = 'dataset = "reviews.csv"\ntext-column = "review"\nclient-column = "site"\nmodel = "hf:base"\n'
    settings += "lora-rank = 2\n"
    Path("e.toml").write_text(f'{settings}{label}\nstrategy = "fedavg"\nrounds = 2\ncompression = "float16"')
    configs = [
        {"data": "partition", "data-dir": ".", "partition-id": 0},
        {"data": "own.csv", "model-dir": "copy"},
        {"data": "own.csv", "model-dir": "other"},
    ]
    grid = ThreadGrid(client_app, range(3))
    for node, config in enumerate(configs):
        grid.contexts[node] = Context(1, node, config | {"device": "cpu", "state-dir": f"{node}"}, RecordDict(), {})
    run_config = {"experiment": str(tmp_path / "e.toml"), "out": str(out := tmp_path / "out")}
    server_app(grid, Context(1, 0, {}, RecordDict(), run_config))
    arrivals, failures = ([event for event in written(out) if event["kind"] == k] for k in ("arrival", "failure"))
    assert {event["node"] for event in arrivals} == {0, 1}
    assert {(event["node"], "frozen weights" in event["detail"]) for event in failures} == {(2, True)}
    adapters = peft.load_peft_weights(str(out / "adapter"))
    assert {bool(tensor.any()) for name, tensor in adapters.items() if "lora_B" in name} == {True}  # they start at 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (TABLE, "--text-column needs a pretrained model, such as --model hf:"),
        ("--lora-rank 2", "--lora-rank needs a pretrained model"),
        ("--model hf:base", "reads text: give --dataset FILE.csv with --text-column"),
        ("--model hf:base --text-column a", "--text-column is for a table"),
        ("--dataset all.json", "--dataset leaf --data-dir all.json"),
        (f"{TABLE} --model hf:./absent", "no such folder"),
        (f"{TABLE} --model hf:.", "could not be loaded"),
        (f"{TABLE} --model hf:base --lora-alpha 2", "add --lora-rank"),
        (f"{TABLE} --model hf:base --lora-rank 2 --lora-target query", "Choose from c_attn, c_proj, c_fc"),
        (f"{TABLE} --model hf:base --lora-rank 2 --lora-target attn", "Name others with --lora-target"),
        (f"{TABLE} --model hf:base --momentum 0.9", "add --optimizer sgd"),
        (f"{TABLE} --model hf:base --label review", "a column of its own"),
        (f"{TABLE} --model hf:base --ignore-column mood", "no use beside --text-column"),
        (f"{TABLE} --model hf:base --label mood --metric word-perplexity", "--metric, for this data"),
    ],
    ids=range(14),
)
def test_a_bad_combination_is_refused_in_one_line(options, words, capsys):
    save_reviews(Path("reviews.csv")), save_model("base", "gpt2")
    capsys.readouterr()
    assert main(["run", *options.split(), "--rounds", "1", "--out", "out"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("lacking", "words"),
    [
        ("peft", "pip install '.[huggingface]'"),
        ("transformers", "pip install '.[huggingface]'"),
        ("tokenizer", "has no tokenizer"),
        ("safetensors", "as safetensors"),
        ("head", "Choose a language model, or add a --label"),
    ],
)
def test_what_is_lacking_is_named(lacking, words, monkeypatch, capsys):
    save_reviews(Path("reviews.csv")), save_model("base", "distilbert")
    if lacking == "tokenizer":
        for file in Path("base").glob("tokenizer*"):
            file.unlink()
    elif lacking == "safetensors":
        torch.save(transformers.AutoModelForMaskedLM.from_pretrained("base").state_dict(), "base/pytorch_model.bin")
        Path("base/model.safetensors").unlink()
    elif lacking == "head":
        transformers.AutoModel.from_pretrained("base").save_pretrained("base")
    else:
        monkeypatch.setitem(sys.modules, lacking, None)
    assert main(f"run {TABLE} --model hf:base --lora-rank 2 --rounds 1".split()) == 2
    assert words in capsys.readouterr().err
