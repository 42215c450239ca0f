"""Tables in text files, as people and spreadsheets save them."""

import io
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice

import numpy as np

from fastrbm.io import cells, layout
from fastrbm.io.layout import Dialect, Hints, Record
from fastrbm.io.source import Source, listed
from fastrbm.io.text import decoded

_CHUNK_CELLS = 2**18
_TOTAL = re.compile(r"((grand )?totals?|sum|summe):?", re.IGNORECASE)
_MEAN = re.compile(r"(mean|average|avg|mittelwert)[.:]?", re.IGNORECASE)


class Table(Source):
    """Its ``array`` has NaN for an empty cell, and inf for one that is no number."""

    def __init__(self, label: str, raw: bytes, hints: Hints) -> None:
        try:
            self._parse(label, raw, hints)
        except ValueError as error:
            raise ValueError(f"Cannot read {label}: {error}") from None

    def _parse(self, label: str, raw: bytes, hints: Hints) -> None:
        text, encoding = decoded(raw, hints.encoding)
        if not text.strip():
            raise ValueError("it is empty.")
        self._lines, start = io.StringIO(text, newline="").readlines(), hints.header or 0
        self._delimiter = hints.delimiter or layout.find_delimiter(self._lines, start)
        first_rows = layout.sample(self._lines, self._delimiter, start)
        self.layout = layout.find_layout(first_rows, hints.header)
        if header := self.layout.header:
            self.names = tuple(
                unicodedata.normalize("NFC", cells.unescaped(name.strip())) for name in header.cells
            )
        decimal = hints.decimal or layout.find_decimal(
            self.rows(), self._delimiter, self.layout.text_columns
        )
        newline = "\r\n" if self._lines[0].endswith("\r\n") else "\n"
        self.dialect = Dialect(self._delimiter, decimal, encoding, newline)
        self._refuse_totals(self._read_numbers(label))
        found = (
            f"the header on {header}" if header else f"no header, and starts with {self._row(0)}"
        )
        self.notes = [f"{label}: {len(self):,} rows of {self.width} cells; it has {found}"]
        if skipped := [
            x.line
            for x in first_rows
            if x.line < self.layout.first_line and not (header and x.line == header.line)
        ]:
            self.notes += [f"{label}: skipped line{'s' * (len(skipped) > 1)} {listed(skipped)}"]

    def records(self) -> Iterator[Record]:
        """Give all the file, with its titles and blank rows."""
        return layout.records(self._lines, self._delimiter)

    def holds_data(self, record: Record) -> bool:
        return record.line >= self.layout.first_line and not record.blank

    def rows(self) -> Iterator[Record]:
        """Give the rows of data, each with a cell for every column."""
        width, header = self.layout.width, self.layout.header
        named = [i + 1 for i, name in enumerate(header.cells) if name.strip()] if header else []
        least = max(named, default=width)  # A header may end in separators that the rows lack.
        for row in filter(self.holds_data, self.records()):
            if len(row.cells) < least or "".join(row.cells[width:]).strip():
                raise ValueError(
                    f"{row} has {len(row.cells)} cell{'s' * (len(row.cells) > 1)}, but "
                    f"{f'the header on {header}' if header else 'the table'} has {width}. Mend or "
                    "delete that line, or pass --header or --delimiter."
                )
            yield (
                row
                if len(row.cells) == width
                else Record(row.line, (row.cells + [""] * width)[:width])
            )

    def _read_numbers(self, label: str) -> Record:
        """Fill in ``array`` and ``left_out``, and return the last row."""
        width, rows = self.layout.width, self.rows()
        blocks, words, last = [], np.zeros(width, int), None
        while chunk := list(islice(rows, max(64, _CHUNK_CELLS // width))):
            block, last = np.empty((len(chunk), width)), chunk[-1]
            for i, column in enumerate(zip(*(row.cells for row in chunk), strict=True)):
                block[:, i] = cells.values(column, self.dialect.decimal)
                unread = np.flatnonzero(np.isinf(block[:, i]))
                words[i] += sum(cells.kind(column[j]) == "text" for j in unread)
            blocks.append(block)
        if last is None:
            raise ValueError("it has no row of numbers.")
        super().__init__(label, np.concatenate(blocks))
        for i, filled in enumerate((~np.isnan(self.array)).sum(0)):
            if not filled:
                self.left_out[i] = "empty"
            elif words[i] == filled:
                self.left_out[i] = "text"
            elif 2 * words[i] > filled:
                self.left_out[i] = "mostly text"
            elif self.names and not self.names[i]:
                self.left_out[i] = "unnamed"
        return last

    def _refuse_totals(self, row: Record) -> None:
        known = [i for i in np.flatnonzero(np.isfinite(self.array[-1])) if i not in self.left_out]
        if len(self) < 3 or not known:
            return
        last, others = self.array[-1], self.array[:-1]
        with np.errstate(all="ignore"):
            sums = np.isclose(others.sum(0, where=np.isfinite(others)), last, 1e-3, 0)[known]
        # Small counts can add up by chance, but hardly in every column of a longer table.
        telling = ((last != 0) & ((others != 0).sum(0) >= 4))[known]
        labelled = any(_TOTAL.fullmatch(cell.strip()) for cell in row.cells)
        if (labelled and sums.any()) or (sums.all() and telling.sum() >= 2):
            raise ValueError(f"{row} holds the totals of the rows above. Delete it.")
        if any(_MEAN.fullmatch(cell.strip()) for cell in row.cells):
            with np.errstate(all="ignore"):
                means = others.sum(0, where=np.isfinite(others)) / np.isfinite(others).sum(0)
            if np.isclose(means, last, 1e-2, 0)[known].any():
                raise ValueError(f"{row} holds the means of the rows above. Delete it.")

    def _row(self, row: int) -> Record:
        return next(islice(self.rows(), row, None))

    def place(self, row: int, column: int) -> str:
        return (
            f"{self.label}, row {row + 1} (line {self._row(row).line}), column {self.name(column)}"
        )

    def quote(self, row: int, column: int) -> str:
        cell = self._row(row).cells[column].strip()
        return repr(cell[:60]) if cell else "empty"
