"""No row of a table vanishes, and no header becomes a row."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import small_files
from small_files import BIRDS, HEADER, QUICK

import fastrbm
from fastrbm.io import reading
from fastrbm.io.layout import Hints, stands_apart

run, base = small_files.run, small_files.base  # Fixtures


def read(text, **hints):
    Path("table.csv").write_text(text, newline="")
    return reading.read("table.csv", Hints(**hints))


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(("width", "mark"), [(3, ","), (3, "\t"), (3, " "), (1, ",")])
@pytest.mark.parametrize("row", [0, 10, 63])
@pytest.mark.filterwarnings("always:.*empty rows")
def test_an_empty_row_keeps_its_place_in_every_result(run, row, width, mark, header, monkeypatch):
    monkeypatch.setattr("fastrbm.io.rows._CHUNK_ROWS", 10)
    frame = pd.DataFrame(BIRDS, columns=HEADER[1:4]).iloc[:, :width]
    fastrbm.save(fastrbm.GaussianRBM(width, 2), "plain")
    np.save("whole.npy", frame)
    frame.iloc[row] = np.nan
    frame.to_csv("gaps.txt", index=False, header=header, sep=mark)
    for name in ("filled.npy", "filled.txt"):
        run(f"impute plain gaps.txt -o {name} --steps 2")
    table = np.loadtxt("filled.txt", delimiter=mark, skiprows=int(header), ndmin=2)
    assert np.array_equal(table, np.load("filled.npy")) and np.isfinite(table).all()
    assert np.array_equal(np.delete(table, row, 0), frame.dropna())
    for command in ("transform", "score"):
        run(f"{command} plain whole.npy -o out.npy")
        (expected := np.load("out.npy"))[row] = np.nan
        assert f"empty too: row {row + 1}." in run(f"{command} plain gaps.txt -o out.npy -q").err
        np.testing.assert_allclose(np.load("out.npy"), expected, rtol=1e-5)
    run("transform plain gaps.txt -o out.npy --skip-empty-rows")
    assert len(np.load("out.npy")) == 63


@pytest.mark.filterwarnings("always:.*empty rows")
def test_kept_columns_stay_beside_their_results(run):
    Path("gaps.csv").write_text("id,wing,tail,mass\nx,99,-5,2000\n,,,\ny,101,-5,1900\n")
    run("score model gaps.csv --keep id -o out.csv")
    _, first, empty, last = small_files.table("out.csv")
    assert (first[0], empty, last[0]) == ("x", ["", ""], "y") and float(last[1]) < 0


def test_training_says_which_empty_rows_it_skips(run):
    Path("gaps.csv").write_text("a,b\n1.5,2\n,\n\n3,1\n,\n")
    said = run(f"train gaps.csv -o new {QUICK}").err
    assert "skipped the empty cells of lines 3, 6" in said and "on 2 rows" in said


@pytest.mark.parametrize(
    ("text", "last_column"),
    [
        ("a\n1\n\n3\n\n\n", [1, np.nan, 3]),
        ("a\r\r\n1\r\r\n3\r\r\n", [1, 3]),
        ("a,b\n\n1,2\n\n  \n3,4\n\n", [2, 4]),
        ("x,,\ny,5,2\nz,3,4\n", [np.nan, 2, 4]),
    ],
)
def test_spacing_is_told_from_a_row_without_values(text, last_column):
    np.testing.assert_array_equal(read(text, keep_empty_rows=True).array[:, -1], last_column)


def test_totals_are_noticed_above_empty_rows():
    with pytest.raises(ValueError, match=r"line 4 .* totals"):
        read("n,a\nx,1\ny,2\ntotal,3\n,\n", keep_empty_rows=True)


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ([412.3, 555.1, 690.2], BIRDS / 1e4),
        ([690.2, 412.3, 555.1], BIRDS[:5] / 1e4),
        ([532.5], BIRDS[:, :1]),
        ([101, -5, 1900], BIRDS),
        ([100.5, -5.5, 2000.5], BIRDS.round()),
    ],
)
def test_a_header_of_numbers_is_not_taken_for_data(names, values):
    text = "\n".join(",".join(map(str, row)) for row in [names, *values.tolist()])
    with pytest.raises(ValueError, match=r"line 1 .*--header 1"):
        read(text)
    assert np.array_equal(read(text, header=1).array, values)
    assert len(read(text, header=0)) == len(values) + 1


def test_ordinary_first_rows_are_seldom_doubted():
    rng = np.random.default_rng(0)
    draws = rng.normal, rng.lognormal, lambda size: rng.poisson(0.5, size).astype(float)
    shapes = [(n, width) for n in (3, 10, 100) for width in (1, 2, 5)] * 40
    tables = [draw(size=shape) for draw in draws for shape in shapes]
    assert np.mean([stands_apart(x[0], x[1:]) for x in tables]) < 0.01


def test_a_first_row_with_the_models_names_is_not_scored(run):
    fastrbm.save(fastrbm.Scaled(fastrbm.GaussianRBM(2, 2), columns=["2.5", "1"]), "numbered")
    Path("rows.csv").write_text("2.5,1\n3,2\n0.5,1\n")
    assert "--header 1" in run("transform numbered rows.csv -o out.npy", 1).err
    run("transform numbered rows.csv -o out.npy --header 1")
    assert len(np.load("out.npy")) == 2


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('n,a,b\nx,1,2\n"y,3,4\nz,5,6\nw",7,8\nv,9,1\n', "3 to 5"),
        ('n;a;b\nx;1,5;2\n";3;4\n";;6\nv;9;1\n', "3 to 4"),
        ('a,b,n\n1,2,"x\n3,4,5 in"\n5,6,z\n7,1,w\n', "2 to 3"),
        ('a,b,"n\n3,4,y"\n5,6,z\n7,1,w\n', "1 to 2"),
    ],
)
def test_stray_quotes_that_join_rows_are_refused(text, lines):
    with pytest.raises(ValueError, match=f"quotes join lines {lines}"):
        read(text)


def test_a_cell_may_have_line_breaks_and_delimiters():
    text = 'n,a,b\n"12 Main St, Flat 4, Leeds\n\nEngland",1,2\n"say ""a""\n1, 2",3,4\n'
    assert read(text).array[:, 1:].tolist() == [[1, 2], [3, 4]]
