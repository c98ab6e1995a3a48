import shutil
from pathlib import Path

import numpy as np
import pytest

from fedext import load_run
from fedext.cli import main
from tests.prediction.by_hand import RUN, assert_linear, predict, refusal, scores, train

SIZE = 40
_rng = np.random.default_rng(0)
AGES, DOSES, WARDS = _rng.integers(20, 80, SIZE), _rng.integers(1, 90, SIZE) / 10, _rng.choice(["east", "west"], SIZE)
KEPT = np.random.RandomState(0).permutation(SIZE)[SIZE // 5 :]  # the rows that are not held out
GAP = KEPT[0]


def train_on(labels, options="--model linear"):
    """The dose has a gap, coded as -9, and the age has none. Neither the table nor its study is there afterwards."""
    doses = np.where(np.arange(SIZE) == GAP, -9, DOSES)
    lines = [",".join(map(str, row)) for row in zip(AGES, WARDS, labels, doses, strict=True)]
    Path("train.csv").write_text("\n".join(["age,ward,outcome,dose", *lines]))
    train(f"--dataset train.csv --label outcome --partition iid --missing-value dose=-9 {options}")
    Path("train.csv").unlink()
    Path("out/encoding.json").unlink()


def encoded(age, ward, dose):
    ages, doses = AGES[KEPT], DOSES[KEPT[1:]]
    scaled = [0 if x is None else (x - known.mean()) / known.std() for x, known in ((age, ages), (dose, doses))]
    return [scaled[0], ward == "east", ward == "west", scaled[1], dose is None]


@pytest.mark.parametrize("names", [["ill", "well"], [-1, 3, 10]])
def test_rows_get_the_labels_own_classes_however_they_are_saved(names):
    train_on([names[age * len(names) // 80] for age in AGES])
    expected = [encoded(30, "west", 2.5), encoded(71, "west", None), encoded(55, "east", None)]
    for text, encoding in (
        ("age,ward,dose\n30,west,2.5\n71,west,\n55,east,-9\n", "utf-8"),
        ("outcome,dose,ward,age\n,2.5,west,30\n?,NA,west,71\nnew,-9.0,east,55\n", "utf-8-sig"),
        ("New patients\r\n\r\nWard;Id;DOSE;Age\r\nwest;1;2,5;30\r\nwest;2;;71\r\neast;3;-9;55\r\n", "utf-16"),
    ):
        Path("new.csv").write_bytes(text.encode(encoding))
        assert_linear(rows := predict("new.csv"), expected, names)
    assert list(rows[2].items())[:4] == [("Ward", "east"), ("Id", "3"), ("DOSE", "-9"), ("Age", "55")]


def test_a_quantity_comes_back_in_its_own_unit():
    train_on(prices := 1000.25 * AGES + 5e6)
    Path("new.csv").write_text("age,ward,dose\n30,west,2.5\n")
    expected = scores([encoded(30, "west", 2.5)])[0, 0] * prices[KEPT].std() + prices[KEPT].mean()
    (row,) = predict("new.csv")
    assert list(row) == ["age", "ward", "dose", "prediction"]
    assert float(row["prediction"]) == pytest.approx(expected, abs=0.05)
    assert load_run("out").predict("new.csv")["prediction"] == [float(row["prediction"])]


def test_what_training_never_had_is_refused_or_else_noted(capsys):
    train_on(np.where(AGES > 50, "ill", "well"))
    for text, words in (
        ("age,ward,dose\n30,west,1\n30,north,1", "line 3: ward is 'north', and the training data had 'east', 'west'"),
        ("age,ward,dose\n,west,1", "line 2: age is empty"),
        ("age,ward,dose\nold,west,1", "line 2: age is 'old'"),
        ("age,wart,dose\n30,west,1", "no column 'ward', which the model needs. Did you mean 'wart'?"),
        ("age,ward,dose,age\n30,west,1,31", "not clear which column is 'age'"),
        ("age,ward,dose\n30,west", "line 2: there are fewer values"),
        ("age,ward,dose\n", "no rows"),
    ):
        Path("new.csv").write_text(text)
        assert words in refusal(capsys, "new.csv")
    Path("new.csv").write_text("age,ward,dose\n30,west,1\nNA,north,1")
    rows = predict("new.csv", "--fill-unknown")
    assert_linear(rows, [encoded(30, "west", 1), encoded(None, None, 1)], ["ill", "well"])
    assert [row["note"] for row in rows] == ["", "age is 'NA'; ward is 'north'"]
    assert "1 of 2 examples" in capsys.readouterr().err


def test_text_stays_text_and_no_file_is_replaced(capsys):
    train_on(np.where(AGES > 50, "=ill()", "@well"))
    Path("new.csv").write_text(before := 'age,ward,dose,=sum,prediction\n79,west,-0.5,-2+3,"a, ""b""\nc"\n')
    (row,) = predict("new.csv")
    assert list(row.items())[2:5] == [("dose", "-0.5"), ("'=sum", "'-2+3"), ("input_prediction", 'a, "b"\nc')]
    assert row["prediction"] == ["'=ill()", "'@well"][scores([encoded(79, "west", -0.5)]).argmax()]
    assert main(["predict", "out", "new.csv", "--out", "new.csv"]) == 2
    assert "exists already" in capsys.readouterr().err
    assert Path("new.csv").read_text() == before


def test_an_svms_probabilities_are_those_at_which_its_loss_is_least():
    """Where 3 in 4 are a, the loss 3/4 (1 - s)^2 + 1/4 (1 + s)^2 is least at s = 1/2."""
    train_on(np.where(AGES > 50, "a", "b"), "--model svm")
    np.savez(RUN / "model.npz", **{"1.weight": np.zeros((2, 5), "f4"), "1.bias": np.array([0.5, -0.5], "f4")})
    Path("new.csv").write_text("age,ward,dose\n30,west,2.5\n")
    assert list(predict("new.csv")[0].values())[3:] == ["a", "0.75", "0.25"]


def test_a_model_that_has_diverged_gives_no_predictions(capsys):
    train_on(np.where(AGES > 50, "a", "b"))
    shutil.move(RUN, "moved")
    np.savez("moved/model.npz", **{"1.weight": np.full((2, 5), np.nan, "f4"), "1.bias": np.zeros(2, "f4")})
    Path("new.csv").write_text("age,ward,dose\n30,west,2.5\n")
    assert main(["predict", "moved", "new.csv", "--out", "answers.csv"]) == 1
    assert "diverged" in capsys.readouterr().err


def test_columns_of_a_hugging_face_set_are_found_by_name():
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"age": AGES, "dose": DOSES, "label": WARDS.tolist()}).save_to_disk("set")
    train("--dataset hf:set --model linear")
    Path("new.csv").write_text("dose,who,age\n2.5,Ann,30\n")
    known = np.c_[AGES, DOSES][KEPT]
    assert_linear(predict("new.csv"), ([[30, 2.5]] - known.mean(0)) / known.std(0), ["east", "west"])
