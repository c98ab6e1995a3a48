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


TEXTS = [("ab"[i % 2], ("red", "blue", "green")[i % 3], ("well", "ill")[i % 5 == 0]) for i in range(30)]


def joined(header, order, first="site,colour,outcome\n"):
    return first + lines(TEXTS[:12]) + header + "\n" + lines([row[c] for c in order] for row in TEXTS[12:])


@pytest.mark.parametrize(
    "text",
    [
        joined("outcome,site,colour", (2, 0, 1)),
        joined("colour,site,outcome", (1, 0, 2)),
        joined("SITE,Colour ,OUTCOME,,", (0, 1, 2)),
        joined('\ufeff"Outcome","Colour","Site"', (2, 1, 0)) + "\x1a",
        "".join(",site,colour,outcome\n" + lines((i + 1, *r) for i, r in enumerate(p)) for p in (TEXTS[:9], TEXTS[9:])),
    ],
    ids=["rotated", "swapped", "case", "marks", "row numbers"],
)
def test_joined_tables_are_aligned_by_name(save, text):
    plain = read_table_data(save("site,colour,outcome\n" + lines(TEXTS)), "outcome", "site")
    data = read_table_data(save(text), "outcome", "site")
    assert (data.digest, data.encoding) == (plain.digest, plain.encoding)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (joined("site,color,outcome", (0, 1, 2)), "line 14: this looks like a header"),
        (joined("result,site,colour", (2, 0, 1)), "line 14: this looks like a header"),
        (joined("outcome,site", (2, 0)), "line 14: this looks like a header"),
        (joined("site,colour,size,outcome", (0, 1, 1, 2)), "line 14: this looks like a header"),
        (joined("Total,x,ill\nsite,colour,outcome", (0, 1, 2)), "line 14: this looks like a total"),
        ('"site" "colour" "outcome"\n"1" "a" "red" "ill"\n', "line 2: .* R's row names"),
    ],
    ids=["renamed", "renamed and moved", "fewer", "more", "total", "write.table"],
)
def test_tables_that_do_not_join_are_refused(save, text, message):
    with pytest.raises(SettingError, match=message):
        read_table_data(save(text), "outcome", "site")


def test_a_value_may_be_its_columns_name(save):
    rows = [("smoker" * (i % 2), "cough" * (i % 3 == 0), "ab"[i % 5 == 0]) for i in range(60)]
    data = read_table_data(save("smoker,cough,y\n" + lines(rows)), "y", None)
    assert len(data.train) + len(data.test) == 60


def test_a_row_that_may_be_the_header_is_refused(save):
    with pytest.raises(SettingError, match="a row may be this header again"):
        read_table_data(save("a,y\n" + "a,a\ny,y\n" * 5 + "y,a\n"), "y", None)


def column_of(values, name="x"):
    return f"{name},y\n" + lines((values[i % len(values)], "ab"[i % 2]) for i in range(100))


@pytest.mark.parametrize(
    "values",
    [
        ["52 kg", "61 kg"],
        ["52kg", "115 lb", "NA"],
        ["37.5°C", "38°C"],
        ["USD 5", "USD 7"],
        ["5\u00a0mg/dL", "7\u00a0mg/dL"],
        [f"{i} visits" for i in range(11)],
        [f"\u200e{i}" for i in range(11)],
        [*range(11), *["not asked"] * 14],
    ],
)
def test_quantities_do_not_become_categories(save, values):
    with pytest.raises(SettingError, match=r"line \d+: x is .*, in a column of quantities"):
        read_table_data(save(column_of(values)), "y", None)
    with pytest.raises(SettingError, match="x is "):
        read_table_data(save(column_of(values)), "x", None)


@pytest.mark.parametrize(
    ("values", "is_doubtful"),
    [(["36 months", "60 months"], True), (["1st", "2nd"], False), (["20-29", "30-39"], False), (["c1", "c2"], False)],
)
def test_a_few_texts_with_numbers_are_categories(save, warnings, values, is_doubtful):
    assert read_table_data(save(column_of(values)), "y", None).encoding["columns"][0]["categories"] == values
    assert bool(warnings.text) == is_doubtful


@pytest.mark.parametrize(
    "values",
    [
        ["New York", "New\u00a0York"],
        ["Oslo", "Oslo\u200b"],
        ["Zürich", "ZÃ¼rich"],
        ["\N{FULLWIDTH LATIN CAPITAL LETTER A}", "A"],
    ],
)
def test_values_that_look_alike_are_reported(save, warnings, values):
    read_table_data(save(column_of(values)), "y", None)
    assert all(repr(value) in warnings.text for value in values)


def test_clients_and_columns_that_look_alike_are_reported(save, warnings):
    read_table_data(save("site,Y\u200b,y\n" + "1,1,a\n01,2,b\n" * 5), "y", "site")
    assert "site has both '01' and '1'" in warnings.text
    assert r"the columns 'y' and 'Y\u200b'" in warnings.text


def test_row_numbers_that_r_has_named_are_reported(save, warnings):
    read_table_data(save(column_of(range(1, 51), "X")), "y", None)
    assert "--ignore-column X" in warnings.text


CELLS = "CD4+,CD4-,y\n" + "1,2,a\n3,5,b\n" * 5


@pytest.mark.parametrize(("ignored", "kept"), [("cd4+", "CD4-"), ("Cd4 -", "CD4+"), ("CD4+", "CD4-")])
def test_a_sign_tells_columns_apart(save, ignored, kept):
    data = read_table_data(save(CELLS), "y", None, [ignored])
    assert [column["name"] for column in data.encoding["columns"]] == [kept]


def test_a_name_that_fits_two_columns_or_the_wrong_one_is_refused(save):
    with pytest.raises(SettingError, match=r"may be 'CD4\+' or 'CD4-'"):
        read_table_data(save(CELLS), "y", None, ["cd4"])
    encoding = read_table_data(save(CELLS), "y", None).encoding
    for name, message in (("CD4-", r"no column 'CD4\+'"), ("CD4", r"may be the server's 'CD4\+' or 'CD4-'")):
        with pytest.raises(SettingError, match=message):
            read_device_table(save(CELLS.replace("CD4+,CD4-", f"{name},other")), encoding)


CODED = [-9 if i % 5 == 0 else 200 + i for i in range(100)]


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (CODED, "-9"),
        ([*range(18, 90), -1, -1], "-1"),
        ([*range(18, 90), 999], "999"),
        ([1, 2, 3, 4, 5, 98, 99], "98"),
        ([0, 1, 9], "9"),
        ([*range(80, 150), 0, 0], "0"),
        ([*range(20), 65535], "65535"),
    ],
)
def test_a_code_for_a_missing_value_is_reported(save, warnings, values, code):
    read_table_data(save(column_of(values)), "y", None)
    assert f"--missing-value x={code}" in warnings.text


@pytest.mark.parametrize("values", [range(100), range(-9, 10), [-1, 0, 1], [0, 50, 100], [1, 2, 4, 8], [0, 1]])
def test_plain_numbers_are_no_code(save, warnings, values):
    read_table_data(save(column_of(values)), "y", None)
    assert not warnings.text


@pytest.mark.parametrize(
    ("written", "declared"), [("-9", "-9"), ("-9.0", "X = -9"), ("Not asked", "not asked"), ("#DIV/0!", "x=#DIV/0!")]
)
def test_a_declared_code_is_a_gap_on_the_server_and_on_a_device(save, written, declared):
    plain = read_table_data(save(column_of(CODED).replace("-9", "NA")), "y", None)
    path = save(column_of(CODED).replace("-9", written))
    data = read_table_data(path, "y", None, missing_values=(declared,))
    assert data.digest == plain.digest
    train, _ = read_device_table(path, json.loads(json.dumps(data.encoding)))
    assert torch.equal(train.tensors[0], plain.train.tensors[0])
    assert (plain.encoding["version"], data.encoding["version"]) == (1, 2)
    assert list(plain.encoding["columns"][0]) == ["name", "mean", "scale", "gaps"]


def test_a_code_for_one_column_leaves_the_others(save):
    data = read_table_data(save("a,b,y\n" + "9,9,u\n1,1,v\n2,2,v\n" * 5), "y", None, missing_values=("a=9",))
    assert [column["gaps"] for column in data.encoding["columns"]] == [True, False]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ("-99", "--missing-value -99 is in no cell"),
        ("y=-9", "--missing-value y=-9 is in no cell"),
        ("z=-9", "no column 'z', which --missing-value names"),
        ("b", "line 3: y is b, a --missing-value"),
    ],
)
def test_a_code_that_cannot_be_followed_is_refused(save, declared, message):
    with pytest.raises(SettingError, match=message):
        read_table_data(save(column_of(CODED)), "y", None, missing_values=(declared,))


def test_a_table_that_encodes_to_more_than_the_memory_is_refused(save, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 60)  # 60 pages of 60 bytes, for 100 rows of 10 floats
    with pytest.raises(SettingError, match=r"10 of them from x, would take .* this machine has"):
        read_table_data(save(column_of("abcdefghij")), "y", None)
