import csv
import io
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedext.core.errors import SettingError
from fedext.tables import Table, layout

PLAIN = "town,rain fall,days\nZürich,1.125,200\nMalmö,-0.5,1e2\n"


def table_of(folder, text, encoding="utf-8", expected="rain_fall"):
    (folder / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
    return Table(folder / "t.csv", [expected])


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", ",,\n"),
        PLAIN.replace(",", "|"),
        PLAIN.replace(",", "\t").replace(".", ","),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", " , "),
        PLAIN.replace("rain fall", "rainfall").replace(",", "   "),
        PLAIN.replace("rain fall", '"RAIN\nFALL"'),
        PLAIN.replace("1.125", '"1,125"').replace("-0.5", '"-0,5"'),
        PLAIN.replace("\nM", "\n\n , ,\ntown,rain fall,days\nM"),
        "Rain fall\n\n" + PLAIN,
        "Rain fall,,\n,,\n" + PLAIN,
        "Rain fall, by town\n" + PLAIN,
        "Measured in May, June, July, August, and September\n" + PLAIN.replace(",", ";"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    table = table_of(tmp_path, text, encoding)
    assert table.cells(table.require("Town")) == ["Zürich", "Malmö"]
    assert table.numbers(table.require("rain_fall")).tolist() == [1.125, -0.5]
    assert table.numbers(table.require("days")).tolist() == [200, 100]


@given(
    rows=st.lists(st.tuples(st.text('ab ,;|\t"\né', max_size=6), st.floats(-1e9, 1e9)), min_size=1, max_size=8),
    separator=st.sampled_from(",;|\t"),
    mark=st.sampled_from(".,"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, separator, mark):
    rows = [("proof of the mark", 0.5), *rows]
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows(
        [("text", "x"), *((t, repr(x).replace(".", mark)) for t, x in rows)]
    )
    table = table_of(tmp_path_factory.mktemp("table"), file.getvalue(), expected="x")
    assert list(zip(table.cells(0), table.numbers(1), strict=True)) == [(text.strip(), x) for text, x in rows]


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("x,y\n1.234,1\n", [1.234]),
        ("x;y\n1,234;0,5\n", [1.234]),
        ("x;y\n1.234;0.5\n", [1.234]),
        ("x;y\n1,234;1\n2,345.5;1\n", [1234, 2345.5]),
        ("x;y\n1.234;1\n2.345.678;1\n", [1234, 2345678]),
        ("x;y\n1 234,5;1\n2'345;1\n\N{MINUS SIGN}3;1\n", [1234.5, 2345, -3]),
    ],
)
def test_other_cells_settle_what_a_mark_means(tmp_path, text, numbers):
    assert table_of(tmp_path, text, expected="x").numbers(0).tolist() == numbers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1;1\n1,234;1\n", "line 3: x is '1,234', which may mean thousands or decimals"),
        ("x;y\n-1.234;1\n", "line 2: x is '-1.234', which may mean"),
        ("x;y\n1.234;0,5\n", "line 2: x is '1.234', which may mean"),
        ("x;y\n1.234;1\n0,5;1\n0.5;1\n", "line 2: x is '1.234', which may mean"),
        ("x;y\n1,23,4;1\n", "line 2: x is '1,23,4', which is not a plain number"),
        ("x;y\n1-2;1\n", "line 2: x is '1-2'"),
        ("x;y\n1_000;1\n", "line 2: x is '1_000'"),
        ('Title\n\nx,y\n1,"two\nlines"\n\n12%,a\n', "line 7: x is '12%'"),
        ('x,y\n1,a\n2,"open\n3,b\n', "line 3: a quote is not closed"),
        ("x,y\n1,a\n2,\0\n", "line 3: this is not text"),
        (b"PK\x03\x04", "is a workbook"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, text, message):
    with pytest.raises(SettingError, match=rf"t\.csv,? {message}"):
        table_of(tmp_path, text, expected="x").numbers(0)


def test_lines_are_counted_through_a_long_file(tmp_path):
    table = table_of(tmp_path, "x,y\r\n" + "1.5,a\r\n\r\n" * 30_000 + "?,b\r\n", expected="x")
    assert len(table) == 30_001
    assert math.isnan(table.numbers(0, allow_gaps=True)[-1])
    with pytest.raises(SettingError, match="line 60002: x is"):
        table.numbers(0)


def test_names_in_another_code_page_stay_apart(tmp_path):
    table = table_of(tmp_path, "x,y\nЃ,1\nЌ,1\n", "cp1251", expected="x")  # Windows-1252 has neither byte
    assert len(table.categories(0)[0]) == 2


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(SettingError, match="larger than 1 GiB"):
        Table(tmp_path / "t.csv", ["x"])


@pytest.mark.parametrize(
    ("limit", "unit"),
    [("MAX_LINES", "lines"), ("MAX_COLUMNS", "columns"), ("MAX_CELLS", "cells")],
)
def test_each_limit_is_named(tmp_path, monkeypatch, limit, unit):
    monkeypatch.setattr(layout, limit, 2)
    with pytest.raises(SettingError, match=f"more than 2 {unit}"):
        table_of(tmp_path, PLAIN)


def test_an_endless_line_is_refused(tmp_path):
    with pytest.raises(SettingError, match="line 4: this is longer than 4,194,304 characters"):
        table_of(tmp_path, PLAIN + "," * (2**22 + 1))
