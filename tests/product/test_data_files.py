import csv
import gzip
import io
import pickle
import struct
import zipfile

import numpy as np
import pytest
from numpy.lib import format as npy

from fastrbm.io import cells, reading, writing
from fastrbm.io.layout import Dialect, Hints
from fastrbm.io.rows import Rows

CLEAN = "site,Länge,mass\nnorth,1.25,1520.5\nSüd,-2.5,980\ncafé,0.125,12000.25\n"
NUMBERS = [[1.25, 1520.5], [-2.5, 980], [0.125, 12000.25]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
IMAGES = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)


@pytest.fixture
def read(tmp_path):
    def read(contents, name="data", **hints):
        path = tmp_path / name.partition(":")[0]
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return reading.read(str(tmp_path / name), Hints(**hints))

    return read


def numbers(source):
    rows = Rows(source, [i for i in range(source.width) if i not in source.left_out])
    rows.check()
    return rows[:].tolist()


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def idx(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


SAME = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1520", "1.520").replace("12000", "12.000"),
    "thousands commas": CLEAN.replace("1520.5", '"1,520.5"'),
    "thousands spaces": GERMAN.replace("12000", "12\N{NO-BREAK SPACE}000"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows": GERMAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\nS", "\n\n  \n,,\nS") + ",,\n\n",
    "title": "Survey, spring\n\n" + CLEAN,
    "padded title": "Survey 2024;;\nRows;3;\n;;\n" + GERMAN,
    "group names": ",size,\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "padding": CLEAN.replace(",", " , "),
    "padded quotes": CLEAN.replace("north", '"a, b"').replace("mass", ' "mass"'),
    "spaces": CLEAN.replace(",", "   "),
    "line break": CLEAN.replace("north", '"far\nnorth"'),
    "semicolons in text": CLEAN.replace("north", "a;b").replace("Süd", "c;d").replace("café", "e;"),
    "decomposed accent": CLEAN.replace("ä", "a\N{COMBINING DIAERESIS}"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, name):
    table = read(SAME[name])
    assert table.names[:3] == ("site", "Länge", "mass") and table.left_out[0] == "text"
    assert numbers(table) == NUMBERS


@pytest.mark.parametrize("above", ["", "Survey\n"])
@pytest.mark.parametrize("text", [CLEAN, GERMAN])
def test_a_table_needs_no_header(read, text, above):
    table = read(above + text.split("\n", 1)[1])
    assert table.names is None and numbers(table) == NUMBERS
    assert "no header" in table.notes[0] and len(table.notes) == 1 + bool(above)


def test_another_code_page_can_be_named(read):
    assert read("масса;b\n1,5;2\n".encode("cp1251"), encoding="cp1251").names == ("масса", "b")


def test_what_numpy_and_pandas_write_is_read(read):
    table = read(saved(lambda file: np.savetxt(file, NUMBERS, header="a b")))
    assert table.names == ("a", "b") and numbers(table) == NUMBERS
    table = read(",a,b\n0,True,0.5\n1,False,2\n")
    assert table.left_out == {0: "unnamed"} and numbers(table) == [[1, 0.5], [0, 2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("980", ""), r"row 2 \(line 3\), column mass is empty"),
        ("\n" + CLEAN.replace("980", "NA"), r"row 2 \(line 4\), column mass is 'NA'"),
        (CLEAN.replace("1.25", "about 1"), "line 2.*Länge is 'about 1'"),
        (CLEAN.replace("980", "9_80"), "mass is '9_80'"),
        (CLEAN.replace("980", "inf"), "mass is 'inf'"),
        (GERMAN.replace("980", "9.5"), "mass is '9.5'.*--decimal point"),
        ("a,b\n1.5,12%\n2.5,13%\n", "b is '12%'"),
        ("a,b\n1.5,NA\n2.5,NA\n3.5,1\n", "b is 'NA'"),
        (CLEAN.replace(",980", ""), "line 3 .* has 2 cells.* has 3"),
        (CLEAN.replace("980", "9,80"), "line 3 .* has 4 cells"),
        (CLEAN.replace("Süd", '"Süd'), "line 3 cannot be split"),
        (CLEAN + "Total,-1.125,14500.75\n", "line 5 .* totals"),
        ("a,b\n1,2\n3,5\n2,2\n4,1\n10,10\n", "line 6 .* totals"),
        ("a,b\n", "no row of numbers"),
        ("a,b\nx,y\nz,w\n", "no column of numbers"),
        ("\n", "it is empty"),
    ],
)
def test_a_faulty_table_gets_a_message_with_the_place(read, text, message):
    with pytest.raises(ValueError, match=message):
        numbers(read(text))


@pytest.mark.parametrize(
    ("text", "message", "hints", "first"),
    [
        ("a;b\n1,234;5\n", "'1,234' on line 2.*--decimal", {"decimal": ","}, [1.234, 5]),
        ("a;b\n1.234;5\n", "'1.234' on line 2.*--decimal", {"decimal": ","}, [1234, 5]),
        ('a,b\n"1,234",5\n', "--decimal", {"decimal": "."}, [1234, 5]),
        ("0,1,2\n5,3,4\n2,2,1\n", "line 1 .*--header 1", {"header": 1}, [5, 3, 4]),
        ("0,1,2\n5,3,4\n2,2,1\n", "--header 0", {"header": 0}, [0, 1, 2]),
        (",0,1\n0,0.5,3\n1,2,1\n", "--header 1", {"header": 1}, [0.5, 3]),
        ("id,2019,2021\n1,3,4\n2,2,1\n", "--header 1", {"header": 1}, [1, 3, 4]),
        ("site,2019,2020\na,3,7\nb,2,1\n", "--header 1", {"header": 1}, [3, 7]),
        ("1,2,3,4,5,6,7,8\n1,2,4,5,7,8,9,11\n", "--header 1", {"header": 0}, [*range(1, 9)]),
        ("a,b\nmm,kg\n1.5,2\n", "either line 1 .* or line 2", {"header": 1}, [1.5, 2]),
        ("a\n1,5\n2,25\n", "one column with decimal commas", {"delimiter": ";"}, [1.5]),
    ],
)
def test_an_ambiguous_table_asks_for_the_option_that_settles_it(read, text, message, hints, first):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert numbers(read(text, **hints))[0] == first


def test_a_late_number_settles_the_decimal_mark(read):
    assert numbers(read("a;b\n1,234;5\n" + "1;2\n" * 30_000 + "2,5;1\n"))[0] == [1.234, 5]


@pytest.mark.parametrize(
    ("contents", "name", "mapped"),
    [
        (saved(np.save, IMAGES), "a.npy", True),
        (saved(np.save, np.asfortranarray(IMAGES.astype(">f4"))), "a.npy", True),
        (gzip.compress(saved(np.save, IMAGES)), "a.npy.gz", False),
        (saved(np.savez_compressed, x=IMAGES, y=np.arange(4)), "a.npz", False),
        (saved(np.savez, x=0 * IMAGES, z=np.asfortranarray(IMAGES)), "a.npz:z", False),
        (idx(IMAGES), "images-idx3-ubyte", True),
        (gzip.compress(idx(IMAGES.astype(">f8"), 14)), "images.gz", False),
    ],
    ids=range(7),
)
def test_arrays_are_read_and_plain_ones_mapped(read, contents, name, mapped):
    source = read(contents, name)
    assert numbers(source) == IMAGES.reshape(4, 6).tolist()
    assert isinstance(source.array, np.memmap) == mapped


def zipped(name, contents):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, contents)
    return file.getvalue()


ABSURD = {"descr": "<f8", "fortran_order": False, "shape": (2**40, 2**40)}
ABSURD_NPY = saved(npy.write_array_header_1_0, ABSURD) + bytes(8)
ABSURD_IDX = struct.pack(">HBB3I", 0, 8, 3, *[2**32 - 1] * 3) + bytes(8)
BAD_ARRAYS = [
    *((x, "header claims") for x in (ABSURD_NPY, ABSURD_IDX, gzip.compress(ABSURD_IDX))),
    (zipped("x.npy", ABSURD_NPY), "header claims"),
    (saved(np.save, np.array([[{}]])), "pickled objects"),
    (pickle.dumps(IMAGES), "a pickle"),
    (saved(np.save, IMAGES + 1j), "complex128"),
    (saved(np.save, np.arange(3)), "rows and columns"),
    (saved(np.save, np.ones((0, 3))), "rows and columns"),
    (saved(np.savez, x=IMAGES, z=IMAGES), r"x \(4, 2, 3\), z .*:x"),
    (zipped("xl/workbook.xml", ""), "save it as CSV"),
    (saved(np.save, [[1, 2], [3, np.nan]]), r"row 2, column 2 \(counted from 1\) is nan"),
]


@pytest.mark.parametrize(("contents", "message"), BAD_ARRAYS, ids=range(len(BAD_ARRAYS)))
def test_a_bad_array_is_refused(read, contents, message):
    with pytest.raises(ValueError, match=message):
        numbers(read(contents))


@pytest.mark.parametrize(
    "whole",
    [saved(np.save, IMAGES), saved(np.savez, IMAGES), idx(IMAGES), gzip.compress(idx(IMAGES))],
    ids=["npy", "npz", "idx", "gzip"],
)
def test_an_array_cut_anywhere_is_refused(read, whole):
    for length in range(len(whole)):
        with pytest.raises(ValueError, match="Cannot read"):
            read(whole[:length], "data.npy")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_a_formula_is_written_as_text(tmp_path, text):
    writing.write(
        path := str(tmp_path / "a.csv"), [-np.ones((1, 2))], (1, 2), [text, "b"], Dialect()
    )
    with open(path, newline="") as file:
        assert list(csv.reader(file)) == [[f"'{text}", "b"], ["-1", "-1"]]
    assert cells.unescaped(f"'{text}") == text


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.npy", "a.npz"])
def test_what_is_written_reads_back_exactly(tmp_path, name):
    data = np.random.default_rng(0).normal(size=(5, 2)) * [1e-20, 1e3]
    path, dialect = str(tmp_path / name), Dialect(";", ",", "utf_16", "\r\n")
    writing.write(path, [data[:2], data[2:]], data.shape, ["=ä", "b;c"], dialect)
    source = reading.read(path, Hints())
    assert numbers(source) == data.tolist()
    if "np" in name:
        assert np.array_equal(np.load(path) if "y" in name else np.load(path)["data"], data)
    else:
        assert source.names == ("=ä", "b;c")


@pytest.mark.parametrize("name", ["a.csv", "a.npy", "a.npz"])
def test_a_failed_write_leaves_the_earlier_file(tmp_path, name):
    def blocks():
        yield np.ones((1, 2))
        raise KeyboardInterrupt

    (path := tmp_path / name).write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        writing.write(str(path), blocks(), (2, 2), None, Dialect())
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "earlier"
