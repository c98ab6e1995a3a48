import json
import logging

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from fedext.core.errors import SettingError
from fedext.tasks.data import REGRESSION
from fedext.tasks.table import read_device_table, read_table_data

HEADER = "site,age,smoker,outcome\n"
# No two ages are equal, so the age tells which row an example came from.
ROWS = [
    (("Zürich", "Malmö", "Zürich")[i % 3], 20 + 1.5 * i, ("no", "yes")[i % 2], ("well", "ill")[i % 5 == 0])
    for i in range(30)
]


def lines(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


TEXT = HEADER + lines(ROWS)


@pytest.fixture
def save(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return tmp_path / "t.csv"

    return write


@pytest.fixture
def warnings(caplog):
    logger = logging.getLogger("flwr.fedext")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def rows_of(dataset, encoding):
    age = encoding["columns"][0]
    return [ROWS[round((x * age["scale"] + age["mean"] - 20) / 1.5)] for x in dataset.tensors[0][:, 0].tolist()]


def test_every_row_becomes_one_example_of_its_client(save):
    data = read_table_data(save(TEXT), "outcome", "site")
    train, test = rows_of(data.train, data.encoding), rows_of(data.test, data.encoding)
    assert sorted(train + test) == sorted(ROWS)
    assert np.bincount(data.test_owners).tolist() == [2, 4]  # a fifth of Malmö's 10 and of Zürich's 20
    assert data.classes == 2
    for dataset, rows, owners in ((data.train, train, data.owners), (data.test, test, data.test_owners)):
        features, labels = dataset.tensors
        assert (features.dtype, labels.dtype) == (torch.float32, torch.int64)
        assert features[:, 1:].tolist() == [[row[2] == "no", row[2] == "yes"] for row in rows]
        assert labels.tolist() == [row[3] == "well" for row in rows]
        assert owners.tolist() == [row[0] == "Zürich" for row in rows]


def test_numbers_are_standardised_by_the_training_rows_alone(save):
    data = read_table_data(save(TEXT), "outcome", "site")
    train, test = ([[row[1]] for row in rows_of(part, data.encoding)] for part in (data.train, data.test))
    expected = StandardScaler().fit(train).transform(test)
    np.testing.assert_allclose(data.test.tensors[0][:, :1], expected, rtol=1e-6)


def test_a_constant_column_is_zero(save):
    data = read_table_data(save("x,y\n" + "0.1,a\n0.1,b\n" * 15), "y", None)
    assert data.train.tensors[0].abs().max() < 1e-12


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Our patients\r\n\r\n" + TEXT.replace(",", ";").replace(".", ",").replace("\n", "\r\n;;;\r\n"), "cp1252"),
        (" SITE\tAge \tSmoker\tOut come\n" + lines(ROWS).replace(",", "\t"), "utf-16"),
        ("," + HEADER + lines((index, *row) for index, row in enumerate(ROWS)), "utf-8-sig"),
        (TEXT.replace("Malmö", "Malmo\N{COMBINING DIAERESIS}", 3), "utf-8"),
    ],
)
def test_the_data_is_the_same_however_it_was_saved(save, text, encoding):
    plain = read_table_data(save(TEXT), "outcome", "site")
    other = read_table_data(save(text, encoding), "outcome", "site")
    assert (other.digest, other.encoding["clients"]) == (plain.digest, ["Malmö", "Zürich"])


def test_a_label_with_fractions_is_a_standardised_quantity(save):
    data = read_table_data(save(TEXT), "age", None, ["site"])
    targets, label = data.train.tensors[1], data.encoding["label"]
    assert (data.classes, targets.shape, targets.dtype) == (REGRESSION, (24, 1), torch.float32)
    assert [float(targets.mean()), float(targets.std(correction=0))] == pytest.approx([0, 1], abs=1e-6)
    ages = torch.cat([targets, data.test.tensors[1]]).flatten() * label["scale"] + label["mean"]
    assert sorted(ages.tolist()) == pytest.approx([row[1] for row in ROWS])


def test_whole_numbers_are_classes_in_their_order_unless_they_are_too_many(save, warnings):
    data = read_table_data(save("x,y\n" + "0,10\n1,-1\n2,2.0\n" * 5), "y", None)
    assert data.encoding["label"]["classes"] == [-1, 2, 10]
    assert not warnings.text
    assert read_table_data(save("x,y\n" + lines((i % 2, i * i) for i in range(30))), "y", None).classes == REGRESSION
    assert "too many for classes" in warnings.text


def test_a_gap_is_marked_and_reported(save, warnings):
    data = read_table_data(save(TEXT.replace(",21.5,", ",,").replace(",23.0,", ",NA,")), "outcome", "site")
    features = torch.cat([data.train.tensors[0], data.test.tensors[0]])
    assert features[features[:, 1] == 1, 0].tolist() == [0, 0]
    assert "line 3: age has no value, in 2 of 30 rows" in warnings.text


@pytest.mark.parametrize(
    ("new", "warning"), [("Yes", "smoker has both 'Yes' and 'yes'"), ("", "line 3: smoker is empty, which counts")]
)
def test_a_doubtful_category_is_kept_and_reported(save, warnings, new, warning):
    data = read_table_data(save(TEXT.replace("yes", new, 1)), "outcome", "site")
    assert data.encoding["columns"][1]["categories"] == [new, "no", "yes"]
    assert warning in warnings.text


def test_average_may_be_a_category(save):
    assert read_table_data(save(TEXT.replace("well", "average")), "outcome", "site").classes == 2


def test_columns_that_differ_only_in_case_are_both_read(save):
    data = read_table_data(save("x,X,y\n" + "1,2,a\n3,5,b\n" * 5), "y", None, ["X"])
    assert [column["name"] for column in data.encoding["columns"]] == ["x"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((None, None), "needs --label COLUMN.* site, age, smoker, outcome"),
        (("outcom", None), "no column 'outcom', which --label names. Did you mean 'outcome'"),
        (("outcome", "sites"), "--client-column names. Did you mean 'site'"),
        (("outcome", None, ["zip"]), "--ignore-column names. The columns on line 2 are site,"),
        (("site", "Site"), "--label and --client-column both name site"),
        (("outcome", "site", ["age", "smoker"]), "no column left"),
    ],
)
def test_a_wrong_option_is_named(save, options, message):
    with pytest.raises(SettingError, match=message):
        read_table_data(save("Patients, by site\n" + TEXT), *options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace(",21.5,", ",2l.5,"), "line 3: age is '2l.5'.* --ignore-column age"),
        (TEXT.replace(",21.5,", ",1e99,"), "line 3: age is 1e.99, which is too large"),
        (TEXT.replace("21.5,yes,well", "21.5,yes,"), "line 3: outcome is empty"),
        (TEXT.replace("21.5,yes,well", "21.5,well"), "line 3: there are fewer values"),
        (TEXT.replace("Malmö", "", 1), "line 3: site is empty"),
        (TEXT + "Total,1252.5,,\n", "line 32: this looks like a total"),
        (TEXT.replace("ill", "well"), "outcome is the same in every row"),
        (TEXT.replace("smoker", "age"), "line 1: the column age appears twice"),
        (TEXT.replace("smoker", ""), "line 1: column 3 has values but no name"),
        (HEADER + lines(ROWS[:6]), "too few rows .* 5 of one client"),
        ("full name," + HEADER + lines((f"p{i}", *r) for i, r in enumerate(ROWS)), "--ignore-column 'full name'"),
        ("PatientID," + HEADER + lines((7 * i, *r) for i, r in enumerate(ROWS)), "--ignore-column PatientID"),
    ],
)
def test_a_fault_in_the_table_is_named(save, text, message):
    with pytest.raises(SettingError, match=message):
        read_table_data(save(text), "outcome", "site")


@pytest.mark.parametrize("label", ["outcome", "age"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1)], ids=["as on the server", "reordered, without the site"])
def test_a_device_gets_its_share_of_the_servers_two_parts(save, label, order):
    data = read_table_data(save(TEXT), label, "site")
    own = [HEADER.upper().strip().split(","), *(row for row in ROWS if row[0] == "Zürich")]
    path = save(lines([row[column] for column in order] for row in own), "cp1252")
    train, test = read_device_table(path, json.loads(json.dumps(data.encoding, allow_nan=False)))
    assert all(map(torch.equal, train.tensors, data.train[data.owners == 1]))
    assert all(map(torch.equal, test.tensors, data.test[data.test_owners == 1]))


OWN = HEADER + lines(row for row in ROWS if row[0] == "Malmö")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT, "line 3: site names several clients, 'Zürich' and here 'Malmö'"),
        (OWN.replace("26.0,no", "26.0,never"), "line 3: smoker is 'never', which the server's .* 'no', 'yes'"),
        (OWN.replace("26.0,no,well", "26.0,no,cured"), "line 3: outcome is 'cured'"),
        (OWN.replace("26.0", ""), "line 3: age has no value, and the server's table has no gap"),
        (OWN.replace("smoker", "smokes"), "no column 'smoker'.* Did you mean 'smokes'"),
    ],
)
def test_a_device_refuses_what_the_server_has_not_seen(save, text, message):
    encoding = read_table_data(save(TEXT), "outcome", "site").encoding
    with pytest.raises(SettingError, match=message):
        read_device_table(save(text), encoding)


def test_a_device_refuses_a_newer_encoding(save):
    encoding = read_table_data(save(TEXT), "outcome", "site").encoding
    with pytest.raises(SettingError, match="another release"):
        read_device_table(save(OWN), {**encoding, "version": 2})


def test_a_device_warns_of_a_column_in_another_unit(save, warnings):
    encoding = read_table_data(save(TEXT), "outcome", "site").encoding
    in_months = [[row[0], str(12 * float(row[1])), *row[2:]] for row in ROWS if row[0] == "Malmö"]
    read_device_table(save(HEADER + lines(in_months)), encoding)
    assert "age lies" in warnings.text
