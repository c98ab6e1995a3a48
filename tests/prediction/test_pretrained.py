"""Fine-tuned transformers, against transformers and PEFT on their own, one text at a time."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from fedext import load_run
from fedext.cli import main
from tests.prediction.by_hand import RUN, predict, refusal, train
from tests.tasks.tiny import VOCABULARY, save_leaf, save_model, save_reviews

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

TEXTS = ["good", "a dog , walking , likes the bad day", "the cats"]
TABLE = "id;Review\n" + "".join(f"{number};{text}\n" for number, text in enumerate(TEXTS))


def fine_tune(kind, options):
    rows = save_reviews(Path("reviews.csv"))
    train(f"--dataset reviews.csv --text-column review --model {save_model(Path('base'), kind)} --lr 0.02 {options}")
    Path("reviews.csv").unlink()
    Path("new.csv").write_text(TABLE)
    return rows


def opened(head, folder, **options):
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained("base", **options)
    return peft.PeftModel.from_pretrained(model, folder).eval()


@torch.no_grad()
def logits_of(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    return torch.cat([model(input_ids=torch.tensor([tokenizer(text)["input_ids"]])).logits for text in TEXTS])


@pytest.mark.parametrize("kind", ["distilbert", "gpt2"])
def test_an_adapter_classifies_as_it_does_in_peft(kind):
    fine_tune(kind, "--label mood --lora-rank 2")
    shutil.rmtree(RUN / "adapter")  # as for a run that has not ended
    assert main(["export", "out", "--out", "exported"]) == 0
    expected = logits_of(opened("SequenceClassification", "exported", num_labels=2))
    torch.testing.assert_close(logits_of(load_run("out").model()), expected)
    Path("new.txt").write_text("\n".join(TEXTS))
    for source in ("new.csv", "new.txt", save_leaf(Path("leaf/new.json"), ann=(TEXTS, [None] * 3))):
        rows = predict(source)
        given = [[float(row[f"probability_{mood}"]) for mood in ("bad", "good")] for row in rows]
        np.testing.assert_allclose(given, expected.softmax(1), atol=1e-5)
        assert [row["prediction"] for row in rows] == [("bad", "good")[best] for best in expected.argmax(1)]


def test_a_whole_fine_tuned_model_gives_a_quantity_in_its_unit():
    stars = np.array([row[3] for row in fine_tune("distilbert", "--label stars --partition iid")])
    kept = stars[np.random.RandomState(0).permutation(len(stars))[len(stars) // 5 :]]
    expected = logits_of(transformers.AutoModelForSequenceClassification.from_pretrained(RUN / "model"))[:, 0]
    given = [float(row["prediction"]) for row in predict("new.csv")]
    np.testing.assert_allclose(given, expected.numpy() * kept.std() + kept.mean(), atol=1e-5)


@pytest.mark.parametrize(("kind", "head", "after"), [("gpt2", "CausalLM", []), ("albert", "MaskedLM", [4, 3])])
def test_an_adapter_gives_the_next_word(kind, head, after):
    """Both begin with [CLS], which is token 2. ALBERT is asked by [MASK] [SEP]."""
    fine_tune(kind, "--lora-rank 2 --local-steps 5")
    Path("new.txt").write_text("the cat \n")
    model, tokens, word, chance = opened(head, RUN / "adapter"), [2, 5, 7], "", 1.0
    while True:
        with torch.no_grad():
            chances = model(input_ids=torch.tensor([tokens + after])).logits[0, len(tokens) - (not after)].softmax(0)
        tokens.append(5 + int(chances[5:].argmax()))
        if (word and not VOCABULARY[tokens[-1]].startswith("##")) or len(tokens) > 3 + 16:
            break
        word, chance = word + VOCABULARY[tokens[-1]].removeprefix("##"), chance * float(chances[tokens[-1]])
    (row,) = predict("new.txt")
    assert (row["prediction"], float(row["probability"])) == (word, pytest.approx(chance, abs=1e-6))


def test_the_base_may_move_but_not_change(capsys):
    fine_tune("distilbert", "--label mood --lora-rank 2")
    expected = predict("new.csv")
    Path("gap.csv").write_text("id,review\n1,good\n2,\n")
    assert "line 3: review is empty" in refusal(capsys, "gap.csv")
    Path("base").rename("moved")
    assert "--model-dir" in refusal(capsys, "new.csv")
    assert predict("new.csv", "--model-dir moved") == expected
    save_model(Path("base"), "distilbert", seed=1)
    assert "other weights" in refusal(capsys, "new.csv")
    assert main(["export", "out", "--out", "exported"]) == 2
    assert not Path("exported").exists()
