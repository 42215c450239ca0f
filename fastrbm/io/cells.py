"""What a table's cell holds: a number, a gap or text."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["number", "gap", "text"]

_GAPS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?"})
_TRUTHS = {"true": 1.0, "false": 0.0}
_MINUS = "\N{MINUS SIGN}"
_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_EXPONENT = r"(?:[eE][-+]?\d+)?"


def _number(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACERS}]\d{{3}})+)"
    return re.compile(rf"[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}")


_NUMBERS = {".": _number(".", ","), ",": _number(",", ".")}
_PLAIN = {
    mark: str.maketrans(mark, ".", group + _SPACERS) for mark, group in ((".", ","), (",", "."))
}
# Wider than what is read, so that a column of "(1.5)" or "12%" is reported and not taken for text.
_ORNAMENTS = rf"[-+{_MINUS}()<>%$€£¥\s]*"
_NUMERAL = re.compile(
    rf"{_ORNAMENTS}(?:{_number('.,', '.,').pattern}|inf|infinity){_ORNAMENTS}", re.IGNORECASE
)
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")


def kind(cell: str) -> Kind:
    """Return what the cell was meant to be, with either decimal mark."""
    cell = cell.strip().lower()
    if cell in _GAPS:
        return "gap"
    return "number" if cell in _TRUTHS or _NUMERAL.fullmatch(cell) else "text"


def value(cell: str, decimal: str) -> float:
    """Return the cell's number, NaN for a gap, and inf for anything else."""
    cell = cell.strip().lower().replace(_MINUS, "-")
    if _NUMBERS[decimal].fullmatch(cell):
        return float(cell.translate(_PLAIN[decimal]))
    return math.nan if cell in _GAPS else _TRUTHS.get(cell, math.inf)


def values(column: Sequence[str], decimal: str) -> NDArray[np.float64]:
    """As `value`, and quick for plain numbers."""
    joined = "".join(column)
    # Python reads 1_2 as 12.
    if "_" not in joined and (decimal == "." or "." not in joined):
        with suppress(ValueError):
            return np.array(
                column if decimal == "." else [x.replace(",", ".") for x in column], float
            )
    known = {cell: value(cell, decimal) for cell in set(column)}
    return np.array([known[cell] for cell in column])


def spelled(numbers: NDArray[Any], decimal: str) -> list[str]:
    """Return the shortest text that reads back as each number of a vector."""
    texts = (numbers.astype(np.uint8) if numbers.dtype == bool else numbers).astype(str).tolist()
    return [
        "" if text == "nan" else text.removesuffix(".0").replace(".", decimal) for text in texts
    ]


def escaped(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    runs = _FORMULA.match(cell) and len(cell.strip()) > 1 and kind(cell) == "text"
    return f"'{cell}" if runs else cell


def unescaped(cell: str) -> str:
    return cell[1:] if escaped(cell[1:]) == cell else cell
