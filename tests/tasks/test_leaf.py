"""Small files in each of LEAF's layouts."""

import json

import pytest
import torch

from fedext.core.errors import SettingError
from fedext.deploy.brief import Brief
from fedext.deploy.node.data import load_node_data
from fedext.tasks.datasets import load, share_out
from fedext.tasks.loaders.leaf import leaf
from fedext.tasks.tokens import Tokenizer
from tests.tasks.test_tokens import spelt
from tests.tasks.tiny import save_leaf, save_model


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(save_model(tmp_path_factory.mktemp("gpt2"), "gpt2"))


def test_femnist_is_images_and_a_user_in_two_files_is_one_node(tmp_path):
    dark, light = [0.0] * 784, [1] * 784
    save_leaf(tmp_path / "train" / "0.json", f2=([dark, light], [7, 61]), f1=([dark], [7]))
    save_leaf(tmp_path / "train" / "1.json", f1=([light], [61.0]))
    save_leaf(tmp_path / "test" / "0.json", f2=([light], [61]), stranger=([dark], [7]))
    save_leaf(tmp_path / "all_data" / "0.json", copy=([dark], [7]))
    data = load("leaf", tmp_path)
    assert (data.input_shape, data.encoding["classes"], data.encoding["clients"]) == (
        (1, 28, 28),
        [7, 61],
        ["f1", "f2"],
    )
    train, test = share_out(data, "natural", 2, seed=0)
    assert [[(float(x.mean()), int(y)) for x, y in own] for own in train] == [[(-1, 0), (1, 1)]] * 2
    assert [len(own) for own in test] == [0, 1]


def test_shakespeare_is_characters_and_its_last_fifth_is_held_out(tmp_path):
    line = "to be or not"
    windows = [line[start : start + 7] for start in range(5)], list(line[7:])
    data = load("leaf", save_leaf(tmp_path / "a.json", HAMLET=windows))
    ((x, y),) = data.test
    assert ["".join(data.encoding["characters"][token] for token in row) for row in (x, y)] == ["e or no", " or not"]


def test_sentiment140_is_labelled_text(tmp_path, tokenizer):
    tweets = [["1", "Mon", "NO_QUERY", "ann", text] for text in ("good day", "bad day \ud83d")]
    for part in ("train", "test"):
        save_leaf(tmp_path / part / "a.json", ann=(tweets, [1, 0]))
    assert [(spelt(x), int(y)) for x, y in leaf(tmp_path, tokenizer).train] == [("good day", 1), ("bad day [UNK]", 0)]


def test_reddits_pieces_are_joined_into_comments_without_their_marks(tmp_path, tokenizer):
    comment, empty = [["<BOS>", "the", "cats"], ["walk", "<EOS>", "<PAD>"]], [["<BOS>", "<EOS>", "<PAD>"]]
    for part in ("train", "val"):
        save_leaf(tmp_path / part / "a.json", mute=([empty], [{}]), zoe=([comment], [{"subreddit": "cats"}]))
    data = leaf(tmp_path, tokenizer)
    assert ([spelt(y) for _, y in data.train], data.tokens_per_word) == (["the cat ##s walk"], 4 / 3)
    assert data.encoding["clients"] == ["zoe"]


def test_a_device_with_one_class_gets_the_servers_numbers_and_scale(tmp_path):
    low, high = ([[n, 10.0 * n] for n in range(start, start + 5)] for start in (0, 5))
    whole = load("leaf", save_leaf(tmp_path / "all.json", a=(low, ["no"] * 5), b=(high, ["yes"] * 5)))
    brief = Brief("leaf", "natural", 2, 0, "mlp", [2], 2, encoding=whole.encoding)
    train, _ = load_node_data(brief, {"data": str(save_leaf(tmp_path / "own.json", b=(high, ["yes"] * 5)))})
    torch.testing.assert_close(train.tensors, [tensor[whole.owners == 1] for tensor in whole.train.tensors])


def one_user(x, y):
    return json.dumps({"user_data": {"u": {"x": x, "y": y}}})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"user_data": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[1]", "not in LEAF's layout"),
        ('{"user_data": {"u": {"x": []}, "u": {"x": []}}}', "'u' twice"),
        ('{"user_data": {}}', "no examples"),
        (one_user([[1]], []), "same length"),
        (one_user([[1]], [0]), "too few examples"),
        (one_user([[1]] * 4 + [[1, 2]], [0, 1] * 2 + [0]), "as many finite numbers"),
        (one_user([[1]] * 4 + [[1e60]], [0, 1] * 2 + [0]), "as many finite numbers"),
        (one_user([[1]] * 4 + [[10**400]], [0, 1] * 2 + [0]), "as many finite numbers"),
        (one_user([[1]] * 5, [0.5] * 5), "must be a class"),
        (one_user([[1]] * 5, [0, 1, "1", 0, 0]), "must be a class"),
        (one_user([[1]] * 5, [3] * 5), "1 different y"),
        (one_user(["some words"] * 5, [0] * 5), "add --model hf:NAME"),
        (one_user([[["<BOS>", "hi"]]] * 5, [{}] * 5), "add --model hf:NAME"),
    ],
    ids=range(15),
)
def test_unusable_files_are_refused(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(SettingError, match=message):
        load("leaf", tmp_path)


def test_numbers_are_refused_for_a_pretrained_model(tmp_path, tokenizer):
    with pytest.raises(SettingError, match="is not text"):
        leaf(save_leaf(tmp_path / "a.json", u=([[0.5]] * 5, [0] * 5)), tokenizer)
