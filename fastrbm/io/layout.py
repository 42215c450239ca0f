"""How a text file holds its table: the delimiter, the header and the decimal mark."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastrbm.io import cells

# In order of preference, as "1,5;2,5" holds two numbers whichever way it is split.
DELIMITERS = "\t;,|"

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 100, 100_000


@dataclass(frozen=True)
class Dialect:
    delimiter: str = ","
    decimal: str = "."
    encoding: str = "utf-8"
    newline: str = "\n"


@dataclass(frozen=True)
class Hints:
    """What the user has said about a table. ``header`` is a line's number, or 0 for none."""

    header: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    keep_empty_rows: bool = False


class Record(NamedTuple):
    line: int  # Where it starts, counted from 1
    cells: list[str]
    n_lines: int = 1  # More if a quoted cell has line breaks

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def blank(self) -> bool:
        return not "".join(self.cells).strip()

    def __str__(self) -> str:
        shown = " | ".join(self.cells)
        return f"line {self.line} ({shown[:40]!r}{'...' * (len(shown) > 40)})"


class Layout(NamedTuple):
    header: Record | None
    first_line: int  # Rows of data start here
    width: int
    text_columns: set[int]  # As far as the first rows show


def records(lines: Sequence[str], delimiter: str, *, strict: bool = True) -> Iterator[Record]:
    padded = delimiter == " " or any(f'{delimiter} "' in line for line in lines[:_SAMPLE_LINES])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=strict)
    line = 1
    try:
        for row in reader:
            yield Record(line, row, reader.line_num + 1 - line)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {line} cannot be split: {error}. Check its quotes.") from None


def sample(lines: Sequence[str], delimiter: str, start: int = 0) -> list[Record]:
    """Return the first records that are not blank."""
    typical = max(map(len, lines[start : start + _SAMPLE_LINES]), default=1)
    end = start + max(_SAMPLE_LINES, _SAMPLE_CHARACTERS // typical)
    return [x for x in records(lines[:end], delimiter, strict=False) if not x.blank]


def _width(rows: Iterable[Record]) -> tuple[int, int]:
    """Return the length of the records that hold the most numbers, and how many they hold."""
    numbers: Counter[int] = Counter()
    for row in rows:
        numbers[len(row.cells)] += sum(cells.kind(cell) == "number" for cell in row.cells)
    return numbers.most_common(1)[0] if numbers else (0, 0)


def find_delimiter(lines: Sequence[str], start: int) -> str:
    """Return the delimiter that lays bare the most numbers."""
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        return declared[1]
    found = {mark: _width(sample(lines, mark, start)) for mark in f"{DELIMITERS} "}
    splitting = [mark for mark in DELIMITERS if found[mark][0] > 1]
    if not splitting and found[" "][0] > 1:
        return " "
    return max(splitting, key=lambda mark: found[mark][1], default=",")


def find_layout(rows: Sequence[Record], hints: Hints) -> Layout:
    """Tell the header from titles above it and data below it, by the columns that hold numbers."""
    header_line = hints.header
    width, _ = _width(row for row in rows if row.line > (header_line or 0))
    kinds = {row.line: [cells.kind(cell) for cell in row.cells] for row in rows}
    body = [x for x in kinds.values() if len(x) == width and "number" in x]
    columns = [Counter(column) for column in zip(*body, strict=True)]
    text = {i for i, seen in enumerate(columns) if seen["text"] > seen["number"]}
    numeric = [i for i, seen in enumerate(columns) if seen["number"] and i not in text]

    def count(row: Record, kind: cells.Kind) -> int:
        return sum(kinds[row.line][i] == kind for i in numeric if i < len(row.cells))

    def is_title(row: Record) -> bool:
        alone = width > 1 and row.filled == 1 and kinds[row.line][0] == "text"
        return alone or row.cells[0].startswith("sep=")

    if header_line:
        header = next((row for row in rows if row.line == header_line), None)
        if header is None:
            raise ValueError(f"no row starts on line {header_line}, which --header names.")
        below = (row for row in rows if row.line > header_line)
        units = takewhile(lambda row: count(row, "text") > 1 and not count(row, "number"), below)
        return _headed(header, [header, *units][-1].line + 1, width, text)
    if not numeric:
        raise ValueError(
            "it has no row of numbers." if len(rows) < 2 else
            "it has no column of numbers. If that is wrong, pass --delimiter or --encoding."
        )  # fmt: skip

    above = takewhile(
        lambda row: len(row.cells) != width or 2 * count(row, "number") <= len(numeric), rows
    )
    labels = [x for x in above if count(x, "text") > count(x, "number") and not is_title(x)]
    if labels and header_line is None:
        header = labels[-1]
        if rivals := [row for row in labels[:-1] if row.filled >= header.filled]:
            raise ValueError(
                f"either {rivals[-1]} or {header} could be the header. Pass --header "
                f"{rivals[-1].line} or --header {header.line}."
            )
        return _headed(header, header.line + 1, width, text)

    start = next((i for i, row in enumerate(rows) if not is_title(row)), 0)
    first, following = rows[start], rows[start + 1 : start + 2]
    if header_line is None:
        ordered = following and _order(first, numeric) > _order(following[0], numeric)
        if count(first, "text") or ordered:
            raise ValueError(
                f"{first} could be the header or a row of data. Pass --header {first.line}, or "
                "--header 0 if there is none."
            )
        if start and width == 2 and all(x.cells[-1].isdecimal() for x in rows[start:]):
            raise ValueError(
                f"{rows[start - 1]} could be a title, or name one column with decimal commas. "
                "Pass --header 0, or --delimiter ';'."
            )
    # A name with no values beside it looks like a title.
    while hints.keep_empty_rows and start and 0 in text and len(rows[start - 1].cells) == width:
        start -= 1
    first_line = rows[start - 1].line + rows[start - 1].n_lines if start else 1
    return Layout(None, first_line, width, text)


def _headed(header: Record, first_line: int, width: int, text_columns: set[int]) -> Layout:
    # numpy.savetxt puts "# " before the names.
    first, *others = header.cells
    names = (
        others if first == "#" and len(others) == width > 0 else [first.removeprefix("# "), *others]
    )
    return Layout(Record(header.line, names), first_line, len(names), text_columns)


def _order(row: Record, columns: Sequence[int]) -> int:
    """Return 2 if the numbers step evenly, as years do, and 1 if many rise or fall. Else 0."""
    every = [
        cells.value(row.cells[i].replace(",", "."), ".") for i in columns if i < len(row.cells)
    ]
    steps = [after - before for before, after in pairwise(filter(math.isfinite, every))]
    if not steps or every == [0, 1] or not (min(steps) > 0 or max(steps) < 0):
        return 0
    if all(math.isclose(step, steps[0]) for step in steps) and (steps[0] == 1 or len(steps) > 1):
        return 2
    return int(len(steps) >= 7)


def stands_apart(first: NDArray[np.float64], others: NDArray[np.float64]) -> bool:
    """Whether a row's numbers differ from each other, as names do, and most from those below."""
    known = np.isfinite(others)
    n = known.sum(0)
    used = np.isfinite(first) & (n > 1)
    if len(set(first[used])) < used.sum() or np.isin(first[used], (-1, 0, 1)).all():
        return False
    low = others.min(0, where=known, initial=np.inf)
    high = others.max(0, where=known, initial=-np.inf)
    with np.errstate(all="ignore"):
        # A few rows say little of a column's range.
        margin = (high - low) * np.maximum(1, 200 / n**2)
        odd = ((first < low - margin) | (first > high + margin)) & ((high > low) | (n >= 10))
        if used.sum() > 1:
            alike = (others == others.round()) == (first == first.round())
            odd |= (n >= 20) & ~(alike & known).any(0)
    return bool(2 * odd[used].sum() > used.sum())


def swallows_rows(record: Record, lines: Sequence[str], delimiter: str, layout: Layout) -> bool:
    """Whether a record's lines would be rows of their own, but for their quotes."""
    own = lines[record.line - 1 : record.line - 1 + record.n_lines]
    plain = (next(records([x.replace('"', "")], delimiter), Record(0, [])) for x in own)
    first, *others = ([*map(cells.kind, x.cells)] for x in plain)

    def is_row(kinds: list[cells.Kind]) -> bool:
        values = len(kinds) - kinds.count("text")
        return len(kinds) >= layout.width and values >= layout.width - len(layout.text_columns)

    heads = record.line < layout.first_line and len(first) >= layout.width
    return (heads or is_row(first)) + sum(map(is_row, others)) > 1


def find_decimal(rows: Iterable[Record], delimiter: str, text_columns: set[int]) -> str:
    """Return the decimal mark that the first telling number has."""
    doubt = None
    # Points are the rule, except where semicolons show that commas may be.
    marks = re.compile("[.,]" if delimiter == ";" else ",")
    for row in rows:
        if not re.search("[.,]", "".join(row.cells)):
            continue
        for i, cell in enumerate(row.cells):
            if i in text_columns or ("." not in cell and "," not in cell):
                continue
            readings = [mark for mark in ".," if math.isfinite(cells.value(cell, mark))]
            if len(readings) == 1:
                return readings[0]
            if readings and not doubt and marks.search(cell):
                doubt = row.line, cell.strip()
    if doubt:
        line, cell = doubt
        raise ValueError(
            f"{cell!r} on line {line} could be {cells.value(cell, '.'):g} or "
            f"{cells.value(cell, ','):g}. Pass --decimal point or --decimal comma."
        )
    return "."
