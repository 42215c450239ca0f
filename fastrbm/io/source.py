"""The contents of a data file."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastrbm.io.layout import Dialect


def listed(items: Iterable[object], most: int = 8) -> str:
    texts = [*map(str, items)]
    return ", ".join(texts[:most]) + f" and {len(texts) - most} more" * (len(texts) > most)


def _folded(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


class Source:
    """An array whose first axis counts the rows. A row's other axes are flattened into columns."""

    names: tuple[str, ...] | None = None
    dialect = Dialect()
    empty_rows: Sequence[int] = ()  # Those of a table that have no text in any cell
    notes: Sequence[str] = ()  # What the user should know of how it was read

    def __init__(self, label: str, array: NDArray[Any]) -> None:
        self.label, self.array, self.width = label, array, math.prod(array.shape[1:])
        self.left_out: dict[int, str] = {}  # Why a column is no candidate for a visible unit

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: slice | NDArray[np.intp]) -> NDArray[Any]:
        return np.asarray(self.array[rows]).reshape(-1, self.width)

    def name(self, column: int) -> str:
        """Return the column's name, or else its number from 1."""
        return (self.names and self.names[column]) or str(column + 1)

    def place(self, row: int, column: int) -> str:
        return f"{self.label}, row {row + 1}, column {column + 1} (counted from 1)"

    def quote(self, row: int, column: int) -> str:
        return str(self.take(slice(row, row + 1))[0, column])

    def named(self, names: Sequence[str]) -> list[int | None]:
        """Return the column of each name. Case and spaces count only where they must."""
        exact: dict[str, list[int]] = {}
        loose: dict[str, list[int]] = {}
        for i, own in enumerate(self.names or ()):
            exact.setdefault(own, []).append(i)
            # "x" cannot stand in for a missing "X" if it is wanted as itself.
            if own not in names:
                loose.setdefault(_folded(own), []).append(i)
        found = [exact.get(name) or loose.get(_folded(name), []) for name in names]
        for name, columns in zip(names, found, strict=True):
            if len(columns) > 1:
                raise ValueError(
                    f"Columns {listed(i + 1 for i in columns)} of {self.label} are all called "
                    f"{name!r}. Rename them."
                )
        return [columns[0] if columns else None for columns in found]

    def find(self, flag: str, words: Sequence[str]) -> list[int]:
        """Return the columns of names or numbers from 1, which commas may separate."""
        columns = []
        for word in words:
            if (column := self.named([word])[0]) is not None:
                columns.append(column)
            elif word.strip().isdecimal() and 1 <= int(word) <= self.width:
                columns.append(int(word) - 1)
            elif "," in word:
                columns += self.find(flag, word.split(","))
            else:
                known = listed(self.names, 40) if self.names else f"numbered from 1 to {self.width}"
                raise ValueError(
                    f"{flag} names {word!r}, but the columns of {self.label} are {known}."
                )
        return [*dict.fromkeys(columns)]
