"""Texts as examples: what a model is shown, and what it is asked."""

import pytest
import torch

from fedext.core.errors import SettingError
from fedext.tasks.datasets import TEXTS
from fedext.tasks.pretrained import Pretrained
from fedext.tasks.text_table import read_device_texts, read_text_table
from fedext.tasks.tokens import Tokenizer, collate
from tests.tasks.tiny import POSITIONS, VOCABULARY, WORDS, save_model, save_reviews


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: save_model(tmp_path_factory.mktemp(kind), kind) for kind in ("gpt2", "albert", "distilbert")}


def spelt(row):
    return " ".join(VOCABULARY[token] for token in row if token >= 0)


def for_words(model, texts, max_tokens=None):
    return Tokenizer(model, max_tokens).data([texts, texts], None, None, {})


def test_a_decoder_predicts_each_token_once_in_windows(models):
    data = for_words(models["gpt2"], ["the cats sees a dog", "good"], max_tokens=4)
    assert [(spelt(x), spelt(y)) for x, y in data.train] == [
        ("[CLS] the cat ##s", "the cat ##s sees"),
        ("sees a", "a dog"),
        ("[CLS]", "good"),
    ]
    assert data.tokens_per_word == 7 / 6


def test_an_encoder_is_asked_for_each_token_by_a_mask_that_nothing_follows(models):
    data = for_words(models["albert"], ["the cats sees"], max_tokens=5)
    assert [(spelt(x), spelt(y), int(y.argmax())) for x, y in data.train] == [
        ("[CLS] [MASK] [SEP]", "the", 1),
        ("[CLS] the [MASK] [SEP]", "cat", 2),
        ("[CLS] the cat [MASK] [SEP]", "##s", 3),
        ("[CLS] cat ##s [MASK] [SEP]", "sees", 3),
    ]


@pytest.mark.parametrize("kind", ["gpt2", "albert"])
def test_the_model_sees_neither_the_word_that_it_predicts_nor_later_ones(models, kind):
    def logits_by_word(text):
        data = for_words(models[kind], [text])
        padding = data.encoding["text"]["padding"]
        inputs, targets = collate(list(data.train), padding)
        return Pretrained(models[kind], None, padding)().eval()(**inputs).logits[targets >= 0]

    one, other = logits_by_word("the cat sees a dog"), logits_by_word("the cat likes good day")
    assert torch.equal(one[:3], other[:3])  # the third word differs, and the third prediction does not
    assert not torch.allclose(one[3], other[3], atol=1e-3)


def test_a_causal_head_on_a_model_that_reads_both_ways_is_refused(tmp_path):
    with pytest.raises(SettingError, match="sees the words that it is to predict"):
        Pretrained(save_model(tmp_path, "bert-generation"), None, 0)()


@pytest.mark.parametrize("kind", ["gpt2", "albert", "distilbert"])
def test_padding_changes_no_score(models, kind):
    from transformers import AutoTokenizer

    texts, tokenizer = ["good", "a dog , walking , likes the bird", "bad day"], Tokenizer(models[kind])
    model = Pretrained(models[kind], 3, padding=3 if kind == "gpt2" else 0)().eval()
    plain = AutoTokenizer.from_pretrained(models[kind].removeprefix("hf:"))
    alone = torch.cat([model(input_ids=torch.tensor([plain(text)["input_ids"]])).logits for text in texts])
    torch.testing.assert_close(tokenizer.scores(model, texts), alone)


def test_a_special_token_in_a_text_stays_text(models):
    assert [spelt(y) for _, y in for_words(models["gpt2"], ["a [SEP] cat"]).train] == ["a [UNK] [UNK] [UNK] cat"]


@pytest.mark.parametrize("kind", ["gpt2", "albert"])
def test_the_next_word_is_all_its_tokens(models, kind):
    follows = {"dog": "walk", "walk": "##ing", "##ing": "the"}

    class Chain(torch.nn.Module):
        """The token that follows has odds of 3 to 1 against all the others together."""

        def forward(self, input_ids, attention_mask):
            tokens = [VOCABULARY[token] for token in input_ids[0]]
            before = ["", *tokens[:-1]] if kind == "albert" else tokens
            self.logits = torch.zeros(1, len(tokens), len(VOCABULARY))
            for row, token in zip(self.logits[0], before, strict=True):
                row[VOCABULARY.index(follows.get(token, "a"))] = torch.tensor(3.0 * (len(VOCABULARY) - 1)).log()
            return self

    assert Tokenizer(models[kind]).next_word(Chain(), "the dog") == ("walking", pytest.approx(0.75**2))


def test_a_long_text_is_cut_with_a_warning_and_keeps_its_end_mark(models, caplog):
    labels = [torch.tensor([0, 1])] * 2
    data = Tokenizer(models["albert"], 4).data([["a", "the cat sees"]] * 2, labels, None, {"label": {"classes": "ab"}})
    assert [spelt(x) for x, _ in data.train] == ["[CLS] a [SEP]", "[CLS] the cat [SEP]"]
    assert "1 of 2 texts fill --max-tokens 4" in caplog.text


def test_the_length_is_what_the_model_takes(models):
    assert for_words(models["gpt2"], ["a"]).input_shape == (POSITIONS,)
    with pytest.raises(SettingError, match=f"takes at most {POSITIONS}"):
        Tokenizer(models["gpt2"], POSITIONS + 1)


def test_a_device_holds_out_the_rows_that_the_server_tests_on(models, tmp_path):
    save_reviews(tmp_path / "all.csv"), save_reviews(tmp_path / "own.csv", ["south"])
    whole = read_text_table(tmp_path / "all.csv", "Review", "mood", "site", Tokenizer(models["albert"]))
    assert (whole.encoding["clients"], whole.encoding["label"]["classes"]) == (
        ["north", "south", "west"],
        ["bad", "good"],
    )
    assert all(spelt(x).split()[-2] == ("bad", "good")[y] for x, y in whole.train)
    own = read_device_texts(tmp_path / "own.csv", whole.encoding, Tokenizer.of(models["albert"], whole.encoding))
    assert torch.equal(own.test.tensors[0], whole.test.tensors[0][whole.test_owners == 1])
    with pytest.raises(SettingError, match="its own rows only"):
        read_device_texts(tmp_path / "all.csv", whole.encoding, Tokenizer(models["albert"]))


def test_texts_that_look_alike_have_the_same_tokens(tmp_path):
    from tokenizers import Tokenizer as Inner
    from tokenizers import models

    model, inner = save_model(tmp_path, "gpt2"), Inner(models.BPE({c: n for n, c in enumerate("aeé \xa0\u0301")}, []))
    inner.save(str(tmp_path / "tokenizer.json"))
    data = for_words(model, ["é a", " e\u0301\xa0a "])
    assert [y[y >= 0].tolist() for _, y in data.train] == [[2, 3, 0]] * 2


def test_another_vocabulary_is_refused(models):
    encoding = for_words(models["gpt2"], ["a"]).encoding
    encoding["text"]["vocabulary"] += 1
    with pytest.raises(SettingError, match="another vocabulary"):
        Tokenizer.of(models["gpt2"], encoding)


def test_quoted_text_keeps_its_commas_and_lines_and_an_empty_one_names_its_line(models, tmp_path):
    (path := tmp_path / "a.csv").write_text("id;text\r\n" + '1;"a cat,\r\na dog"\r\n' * 5, "utf-16")
    data = read_text_table(path, "text", None, None, Tokenizer(models["gpt2"]))
    assert {spelt(y) for _, y in data.train} == {"a cat , a dog"}
    path.write_text("id,text\n" + "1,a\n" * 5 + "2,\n", "utf-8")
    with pytest.raises(SettingError, match="line 7: text is empty"):
        read_text_table(path, "text", None, None, Tokenizer(models["gpt2"]))


def test_each_line_of_a_text_file_is_a_text(models, tmp_path):
    (tmp_path / "a.txt").write_text("\n\n".join(WORDS[:5]))
    (tmp_path / "b.txt").write_text("good day")
    data = TEXTS["text"](tmp_path, Tokenizer(models["gpt2"]))
    assert [spelt(y) for _, y in data.train] == [*WORDS[:4], "good day"]
    assert ([spelt(y) for _, y in data.test], data.owners.tolist()) == (["bird"], [0, 0, 0, 0, 1])
