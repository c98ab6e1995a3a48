import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import wavfile
from sklearn.datasets import load_digits

from fedext import load_run
from fedext.tasks.datasets import load
from fedext.tasks.loaders.speech import FEATURES
from tests.prediction.by_hand import RUN, assert_linear, predict, refusal, train
from tests.tasks.files import write_cifar, write_images, write_speech
from tests.tasks.tiny import save_leaf


def pixels(paths):
    return np.array([np.asarray(Image.open(path).convert("RGB")) for path in paths]).transpose(0, 3, 1, 2) / 255


def test_images_are_cut_coloured_and_scaled_as_in_training(capsys):
    known = pixels(sorted(write_images(Path("data/train")).glob("*/*")))
    write_images(Path("data/test"), each=1, seed=1)
    train("--dataset images --data-dir data --model linear")
    shutil.rmtree("data")
    paths = sorted(write_images(Path("new"), each=2, seed=2).glob("*/*"))
    wide = np.full((24, 64), 255, np.uint8)
    wide[:, 8:56] = 51  # the middle, which is all that is kept
    Image.fromarray(wide).save("new/=wide.PNG")
    Path("new/.hidden.png").touch()
    inputs = np.concatenate([np.full((1, 3, 12, 16), 0.2), pixels(paths)])
    mean, sd = known.mean((0, 2, 3), keepdims=True), known.std((0, 2, 3), keepdims=True)
    assert_linear(rows := predict("new"), (inputs - mean) / sd, ["dark", "light"])
    assert [row["file"] for row in rows[:3]] == ["'=wide.PNG", "dark/0.png", "dark/1.png"]
    assert_linear(predict("new/dark/0.png"), (inputs[1:2] - mean) / sd, ["dark", "light"])
    Path("new/broken.jpg").write_text("no")
    assert "broken.jpg: it is not an image" in refusal(capsys, "new")
    assert "takes images, and out holds none" in refusal(capsys, "out")
    assert "nowhere does not exist" in refusal(capsys, "nowhere")


def test_digits_come_as_images_rows_or_arrays(capsys):
    train("--model linear")
    digits = load_digits().images[:300]
    Image.fromarray(grey := np.uint8(digits[0] * 15)).save("one.png")
    assert_linear(predict("one.png"), grey[None] / 255, range(10))
    header = ",".join(f"pixel{n}" for n in range(64))
    np.savetxt("rows.csv", np.c_[range(300), digits.reshape(-1, 64)], "%d", ",", header=f"label,{header}", comments="")
    np.savez("arrays.npz", x=digits / 16)
    np.save("array.npy", digits / 16)
    for source in ("rows.csv", "arrays.npz", "array.npy"):
        assert_linear(predict(source), digits / 16, range(10))
    np.savetxt("scaled.csv", digits.reshape(-1, 64) / 16, "%g", ",", header=header, comments="")
    predict("scaled.csv")
    assert "those of digits go from 0 to 16" in capsys.readouterr().err
    np.savetxt("bare.csv", digits.reshape(-1, 64), delimiter=",")
    assert "Add a header" in refusal(capsys, "bare.csv")
    for array, words in ((digits[:, 1:], "shape [300, 7, 8]"), (np.uint8(digits), "floats"), ([{}], "damaged")):
        np.savez("wrong.npz", x=array)
        assert words in refusal(capsys, "wrong.npz")


def test_a_standard_set_has_its_published_names_and_statistics():
    write_cifar(Path("data"), 10)
    train("--dataset cifar10 --data-dir data --model linear --partition iid")
    paths = sorted(write_images(Path("new"), each=1, size=(32, 32)).glob("*/*"))
    mean, sd = np.reshape([[0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]], (2, 3, 1, 1))
    names = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
    assert_linear(predict("new"), (pixels(paths) - mean) / sd, names)


@pytest.mark.parametrize("dataset", FEATURES)
def test_sounds_get_the_features_and_the_scale_of_training(dataset):
    """tests/tasks/test_speech.py holds the features themselves to a reference."""
    paths = sorted(write_speech(Path("data"), speakers=2).glob("[hl]*/*"))
    Path("data/testing_list.txt").write_text("high/00000000_nohash_0.wav")
    train(f"--dataset {dataset} --data-dir data --model linear --lr 0.0001")
    features = np.array([FEATURES[dataset](wavfile.read(path)[1] / 2**15) for path in paths])
    mean, sd = features[1:].mean((0, 2), keepdims=True), features[1:].std((0, 2), keepdims=True)
    assert_linear(predict("data/high"), (features[:6] - mean) / sd, ["high", "low"])


def test_the_next_character_follows_from_the_end_of_a_text(capsys):
    Path("play.txt").write_text("abc " * 250)
    train("--dataset text --data-dir play.txt --partition iid --local-steps 1 --batch-size 2")
    Path("new.txt").write_bytes(b"ab \r\n\r\n" + b"x" + b"cab " * 20)
    weights, rows = dict(np.load(RUN / "model.npz")), predict("new.txt")
    for row, text in zip(rows, ["ab ", "cab " * 20], strict=True):
        states = torch.tensor(weights["0.weight"][[" abc".index(character) for character in text]])
        for prefix in ("1.cells.", "2.cells."):
            layer = torch.nn.LSTM(states.shape[1], 256)
            layer.load_state_dict({name: torch.tensor(weights[prefix + name]) for name in layer.state_dict()})
            states = layer(states)[0].detach()
        expected = (states[-1] @ torch.tensor(weights["3.weight"]).T + torch.tensor(weights["3.bias"])).softmax(0)
        given = {row[f"prediction{n}"]: float(row[f"probability{n}"]) for n in ("", "_2", "_3", "_4")}
        assert given == pytest.approx(dict(zip(" abc", expected.tolist(), strict=True)), abs=1e-6)
        assert row["prediction"] == " abc"[expected.argmax()]
    Path("new.csv").write_text("id,Text\n1,abc\n2,abéc\n", encoding="utf-8")
    assert "text 2 has 'é'" in refusal(capsys, "new.csv")
    plain, filled = predict("new.csv", "--fill-unknown")
    assert (filled["probability"], filled["note"]) == (plain["probability"], "'é' left out")


def test_the_data_of_a_function_comes_as_numbers(capsys):
    train("--dataset synthetic:iid")
    inputs = load("synthetic:iid", None).test.tensors[0][:3].numpy()
    np.savetxt("rows.csv", inputs, delimiter=",", header=",".join(map(str, range(60))), comments="")
    assert_linear(predict("rows.csv"), inputs, range(10))
    assert "takes inputs of shape [60]" in refusal(capsys, write_images(Path("new")))
    assert load_run("out").predict("rows.csv")["row"] == [1, 2, 3]


def test_leafs_numbers_come_as_json_or_as_images(capsys):
    known = np.random.default_rng(0).integers(0, 256, (12, 784))
    for name, part in (("train", known[:10]), ("test", known[10:])):
        save_leaf(Path(name, "all.json"), ann=((part / 255).tolist(), [3, 7] * (len(part) // 2)))
    train("--dataset leaf --data-dir . --model linear --partition iid")
    inputs = (known[10:] - known[:10].mean()) / known[:10].std()
    assert_linear(predict("test/all.json"), inputs, [3, 7])
    Image.fromarray(np.uint8(known[10].reshape(28, 28))).save("one.png")
    assert_linear(predict("one.png"), inputs[:1], [3, 7])
    assert "has 2 numbers" in refusal(capsys, save_leaf(Path("new/short.json"), ann=([[1, 2]], [3])))
