"""A CSV as people save it gives the clean table, or a message that names the cause."""

import io
import itertools

import numpy as np
import pytest

from epflow.balance.formats.loads import read_loads
from epflow.errors import ArgumentError

TABLE = np.random.default_rng(0).integers(0, 5000, size=(4, 12))


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "loads.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_loads([path]).table.tolist()

    return read


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", ", "  "])
@pytest.mark.parametrize("header", [None, "expert_{}", '"Expert {}"', "{}"])
@pytest.mark.parametrize("label", [None, "{}", "L{}", "model.layers.{}.mlp"])
def test_every_way_of_saving(read, delimiter, header, label):
    rows = [[str(load) for load in row] for row in TABLE]
    if label:
        rows = [[label.format(layer), *row] for layer, row in enumerate(rows)]
    if header:
        rows.insert(0, ["layer"] * bool(label) + [header.format(at) for at in range(12)])
    padding = delimiter * (len(rows[0]) - 1)
    titles = [[], ["Expert loads, run 7; 2025-03-01"], ["Loads é" + padding, padding]]
    endings = [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16"), ("\r", "cp1252")]
    for title, (end, encoding), blank, tail in itertools.product(
        titles, endings, ([], ["", padding]), ("", delimiter)
    ):
        lines = [delimiter.join(row) + tail for row in rows]
        text = end.join(title + lines[:2] + blank + lines[2:] + blank)
        assert read(text.encode(encoding)) == TABLE.tolist(), text


@pytest.mark.parametrize("options", [{}, {"delimiter": ",", "header": "loads\nof run 3"}])
@pytest.mark.parametrize("numbered", [False, True])
def test_numpy_savetxt(read, options, numbered):
    text = io.StringIO()
    np.savetxt(text, np.c_[np.arange(4), TABLE] if numbered else TABLE, **options)
    assert read(text.getvalue()) == TABLE.tolist()


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("10,10,1,1", [[10, 10, 1, 1]]),
        ("1,2,3,4\n8,7,6,5", [[1, 2, 3, 4], [8, 7, 6, 5]]),
        ("1,5,3\n2,4,3\n3,3,3", [[1, 5, 3], [2, 4, 3], [3, 3, 3]]),  # equal totals: all are loads
        ("0,50,60\n2,70,80", [[50, 60], [0, 0], [70, 80]]),
        ("1,50,60\n2,70,80", [[0, 0], [50, 60], [70, 80]]),
        ("layer,e0,e1\n1,5,6\n0,7,8", [[7, 8], [5, 6]]),
        ("e0,e1,e2\n0,5,6\n1,7,8", [[0, 5, 6], [1, 7, 8]]),
        ("Schicht;E1;E2\n0;1,5;2,25", [[1.5, 2.25]]),
        ("sep=;\nlayer;e0;e1\n0;1.234,5;7", [[1234.5, 7]]),
        ("e0;e1\n1.234.567;890", [[1234567, 890]]),
        ("e0;e1\n1\u202f234;5'678", [[1234, 5678]]),
        ('e0,e1\n"1,234",567', [[1234, 567]]),
        ("e0,e1\n1.234,567", [[1.234, 567]]),
        ("e0;e1\n1,250;2,500", [[1.25, 2.5]]),
        (",0,1\n0,5,6\n1,7,8", [[5, 6], [7, 8]]),
        (",layer,e0,e1\n0,1,5,6", [[0, 0], [5, 6]]),
        ('"V1" "V2"\n"0" 5 6\n"1" 7 8', [[5, 6], [7, 8]]),
        (",,layer,e0,e1\n,,0,5,6", [[5, 6]]),
        ("e1,e0,e2\n5,6,7", [[6, 5, 7]]),
        ("layer,e0,e1,Total\n0,5,6,11\nTotal,5,6,11", [[5, 6]]),
        ("layer,a,b\n0,5,6", [[5, 6]]),
        ("# run 1\n5,6\n# then\n4,3", [[5, 6], [4, 3]]),
        ("5,6\n#TODO,ask\n### run 2\n#7,8\n4,3", [[5, 6], [4, 3]]),
        ("#LAYER,0,1\n0,5,6", [[5, 6]]),
        ("[run 1] loads\n5,6\n4,3", [[5, 6], [4, 3]]),
        ("Tokens,4096\n5,6,7,8\n4,3,2,1", [[5, 6, 7, 8], [4, 3, 2, 1]]),
        ("2025-01-02 10:11, GPUs 0,1,2\n5;6;7;8\n4;3;2;1", [[5, 6, 7, 8], [4, 3, 2, 1]]),
        ("Layer,Expert,Expert\n0,5,6", [[5, 6]]),
        ("2025 loads\n5,6,7,8\n4,3,2,1", [[5, 6, 7, 8], [4, 3, 2, 1]]),
    ],
)
def test_particular_tables(read, text, table):
    assert read(text) == table


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\ufeff\r\n", "empty"),
        (";;;\n;;;", "no row of numbers"),
        ("layer,e0,e1\n", "no row of numbers"),
        ("layer,0,1,2,3\n", "header and no loads"),
        ("9,6,7,8\n5,x,7,8", "line 2, column 2: 'x' is not a number"),
        ("9,x,7,8\n5,6,7,8", "line 1, column 2: 'x' is not a number"),
        ("x,6,7,8\n5,6,7,8", "line 1, column 1: 'x' is not a number"),
        ("layer,e0,e1\n0,n/a,n/a\n1,5,6", "line 2, column 2: 'n/a'"),
        ("layer,e0,e1\nL0,n/a,n/a\nL1,5,6", "line 2, column 2: 'n/a'"),
        ("9,,7,8\n5,6,7,8", "line 1, column 2: the cell is empty"),
        ("e0,e1\n\n5,-6", "line 3, column 2: the load is -6"),
        ("e0,e1\n5,NaN", "line 2, column 2: the load is nan"),
        ("e0,e1\n5,1e999", "line 2, column 2: the load is inf"),
        ("9,6\n5,6,7,8\n5,6,7,8", "line 1 has 2 cells"),
        ("9,6,7,8\n5,6,7,8\n5,6", "line 3 has 2 cells"),
        ("e0,e1,e2,e3\n9,6,7,8\n5,6", "line 3 has 2 cells"),
        ("e0,e1,e2,e3\n9,6,7\n5,6,7", "the header has 4 cells"),
        ("layer,e0,e1\n3,5,6\n3,7,8", "lines 2 and 3 are both layer 3"),
        ("layer,e0,e1\n0.5,5,6", "line 2, column 1: '0.5' is not a layer number"),
        ("layer,e0,e1\n-1,5,6", "'-1' is not a layer number"),
        ("layer,e0,e1\n99999,5,6", "past the limit of 1024 layers"),
        ("layer,e0,e2\n0,5,6", "skips expert 1"),
        ("layer,e0,e1,mean\n0,5,6,5.5", "column 4, 'mean', is neither"),
        ("layer,expert,count\n0,0,5\n0,1,6", "one row a layer"),
        ("id,layer_0,layer_1\n0,5,6", "transpose"),
        ('"Loads\n5,6\n7,8\n', "line 1 opens a quote"),
        ("e0,e1\n5%,6%", "line 2 ends with '6%'"),
        ("5\n6\n7\n9", "one column of loads"),
        ("3,50,60\n7,70,80", "cannot tell whether the first column"),
        ("e0;e1\n1.234;567", "decimal mark or a thousands separator"),
        ("e0;e1\n1.5;2,5", "another decimal mark"),
        pytest.param("5,6\n" * 2000, "limits are 1024 layers", id="many rows"),
        pytest.param("5," * 4097, "limits are 1024 and 4096", id="many columns"),
        pytest.param("\n" * 200_000 + "5,6", "100,000 lines", id="many lines"),
        (b"\xd0\xcf\x11\xe0\0\0", "neither text nor"),
    ],
)
def test_refusals(read, text, words):
    with pytest.raises(ArgumentError, match=words):
        read(text)


@pytest.mark.parametrize(
    "error", ["#DIV/0!", "#N/A", "#NAME?", "#WERT!", "#NV", "#ДЕЛ/0!", "####", "Err:502"]
)
@pytest.mark.parametrize("header", ["", "e0,e1,e2,e3\n", "layer,e0,e1,e2\n"])
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("row", range(3))
def test_a_failed_formula_is_not_a_comment(read, error, header, width, row):
    rows = [["0", "60", "70", "80"], ["1", "30", "20", "10"], ["2", "90", "50", "40"]]
    rows[row][:width] = [error] * width
    with pytest.raises(ArgumentError) as caught:
        read(header + "\n".join(map(",".join, rows)))
    assert f"line {row + 1 + bool(header)}, column 1: {error!r}" in str(caught.value)


@pytest.mark.parametrize(
    "comment", ["#STEP 100", "#EP 8 16", "### 2024", "### ### ###", "#N/A means idle"]
)
@pytest.mark.parametrize("delimiter", ", ")
def test_comments_that_resemble_a_failed_formula(read, comment, delimiter):
    header, first, second = "e0 e1 e2 e3", "60 70 80 90", "30 20 10 40"
    for lines in ([comment, header, first, second], [header, first, comment, second]):
        table = read("\n".join(lines).replace(" ", delimiter))
        np.testing.assert_array_equal(table, [[60, 70, 80, 90], [30, 20, 10, 40]])


@pytest.mark.parametrize("row", ["#7,8", "#OLD,8"])
def test_a_row_that_is_commented_out_is_noted(tmp_path, row):
    (tmp_path / "a.csv").write_text(f"5,6\n{row}\n4,3")
    assert "line 2 starts with #" in read_loads([tmp_path / "a.csv"]).notes[0]
