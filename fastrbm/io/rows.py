"""The part of a data file that a model sees."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastrbm.io import cells
from fastrbm.io.source import Source
from fastrbm.io.tables import Table

Block = NDArray[np.float64]

_CHUNK_CELLS, _CHUNK_ROWS = 2**20, 4096


def spans(n_rows: int, width: int) -> Iterator[slice]:
    """Divide rows so that a piece, and its features, take little memory."""
    size = max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // width))
    return (slice(first, min(first + size, n_rows)) for first in range(0, n_rows, size))


@dataclass(frozen=True, eq=False)
class Rows:
    """Some columns of a source, in float64."""

    source: Source
    columns: Sequence[int]
    subset: NDArray[np.intp] | None = None

    def __len__(self) -> int:
        return len(self.source if self.subset is None else self.subset)

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> Block:
        taken = self.source.take(rows if self.subset is None else self.subset[rows])
        return taken.take(self.columns, 1).astype(np.float64, copy=False)

    def blocks(self) -> Iterator[Block]:
        return (self[span] for span in spans(len(self), self.source.width))

    def only(self, subset: NDArray[np.intp]) -> "Rows":
        return replace(self, subset=subset)

    def place(self, row: int) -> int:
        """Return a row's index in the source."""
        return row if self.subset is None else int(self.subset[row])

    def lined_up(self, results: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        """Give blocks of these rows' results again, with NaN for the source's other rows."""
        if self.subset is None:
            yield from results
            return
        done = start = 0
        for block in results:
            places, done = self.subset[done : done + len(block)], done + len(block)
            end = self.subset[done] if done < len(self) else len(self.source)
            spaced = np.full((end - start, *block.shape[1:]), np.nan, block.dtype)
            spaced[places - start], start = block, end
            yield spaced

    def spread(self, most: int) -> Block:
        """Return up to ``most`` rows, from all over the file."""
        picks = np.random.default_rng(0).choice(len(self), min(most, len(self)), replace=False)
        return self[np.sort(picks)]

    def first(self, test: Callable[[Block], NDArray[np.bool_]]) -> tuple[int, int] | None:
        """Return the source's row and column of the first value for which ``test`` is true."""
        for span in spans(len(self), self.source.width):
            if (found := test(self[span])).any():
                row, column = np.argwhere(found)[0].tolist()
                return self.place(span.start + row), self.columns[column]
        return None

    def describe(self, row: int, column: int) -> str:
        return f"{self.source.place(row, column)} is {self.source.quote(row, column)}"

    def check(self, *, gaps: bool = False) -> None:
        """Raise unless every value is a finite number or, with ``gaps``, missing."""
        source = self.source
        if source.array.dtype.kind != "f":
            return
        if cell := self.first(np.isinf):
            advice = "Mend it, or empty it for fastrbm impute to fill."
            if isinstance(source, Table):
                text = source.quote(*cell)[1:-1]
                for mark, word in ((".", "point"), (",", "comma")):
                    if np.isfinite(cells.value(text, mark)):
                        advice = f"Mend it, or pass --decimal {word} if every number has one."
            raise ValueError(
                f"{self.describe(*cell)}, which is not a plain, finite number. {advice}"
            )
        if not gaps and (cell := self.first(np.isnan)):
            raise ValueError(
                f"{self.describe(*cell)}. Only fastrbm impute takes missing values: fill it in, or "
                "delete the row."
            )

    def check_categories(self, n: int) -> None:
        if cell := self.first(lambda x: (x < 0) | (x >= n) | (x % 1 > 0)):
            raise ValueError(
                f"{self.describe(*cell)}, but a category is a whole number from 0 to {n - 1}."
            )
