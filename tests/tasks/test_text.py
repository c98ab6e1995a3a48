import unicodedata

import pytest
import torch

from fedext.core.errors import SettingError
from fedext.tasks.datasets import load

PROSE = "".join(f"Line {number}: a naïve café, “déjà vu” for €{number * 7}.\n" for number in range(40))


def spelt(data, tokens):
    return "".join(data.encoding["characters"][token] for token in tokens)


def test_windows_tile_each_file_and_its_last_fifth_is_for_testing(tmp_path):
    texts = [PROSE[: 10 * 81 + 50], PROSE.upper()[: 5 * 81]]
    (tmp_path / "more").mkdir()
    for name, text in zip(("a.txt", "more/b.TXT"), texts, strict=True):
        (tmp_path / name).write_text(text, "utf-8")
    data = load("text", tmp_path)
    assert (data.owners.tolist(), data.test_owners.tolist()) == ([0] * 8 + [1] * 4, [0, 0, 1])
    assert (data.input_shape, data.example.dtype, data.labels) == ((80,), torch.long, None)
    assert data.classes == len(set(texts[0][:810] + texts[1]))
    train, test = texts[0][:648] + texts[1][:324], texts[0][648:810] + texts[1][324:]
    for dataset, expected in ((data.train, train), (data.test, test)):
        assert "".join(spelt(data, [*x, y[-1]]) for x, y in dataset) == expected
        assert all(torch.equal(x[1:], y[:-1]) for x, y in dataset)


@pytest.mark.parametrize(
    "saved",
    [
        PROSE.encode("utf-8-sig"),
        PROSE.encode("utf-16"),
        ("\ufeff" + PROSE).encode("utf-16-be"),
        PROSE.replace("\n", "\r\n").encode("cp1252"),
        PROSE.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", PROSE).encode(),
    ],
    ids=["bom", "utf-16", "utf-16-be", "windows", "cr", "decomposed"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    (tmp_path / "._a.txt").write_bytes(b"\0\5\x16\7")
    (tmp_path / "empty.txt").touch()
    for data in (load("text", tmp_path), load("text", tmp_path / "a.txt")):
        assert spelt(data, data.train[1][0]) == PROSE[81:161]
        assert set(data.owners) == {0}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.doc", b"x", "no .txt files"),
        ("a.txt", b"ab" * 200, "405 characters"),
        ("a.txt", b"a" * 500, "nothing to predict"),
        ("a.txt", b"PK\3\4\0\0", "a.txt is not text"),
        ("a.txt", PROSE.encode("utf-16")[:-1], "a.txt is damaged"),
    ],
    ids=range(5),
)
def test_unusable_text_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SettingError, match=message):
        load("text", tmp_path)


def test_too_much_text_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(5 * 2**30)  # sparse
    with pytest.raises(SettingError, match="would take 40 GiB"):
        load("text", tmp_path)
