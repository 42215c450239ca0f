"""Tables in text files, as people and spreadsheets save them."""

import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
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
        text = text.replace("\r\r\n", "\r\n")  # Python's csv writes this on Windows.
        self._lines, start = io.StringIO(text, newline="").readlines(), hints.header or 0
        self._delimiter = hints.delimiter or layout.find_delimiter(self._lines, start)
        first_rows = layout.sample(self._lines, self._delimiter, start)
        self.layout = layout.find_layout(first_rows, hints)
        self._keeps_empty_rows = hints.keep_empty_rows
        self._header_is_known = hints.header is not None or self.layout.header is not None
        self._last_line = next(
            n for n in range(len(self._lines), 0, -1) if self._lines[n - 1].strip("\r\n")
        )
        empty_lines = self._survey()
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
        if not self._header_is_known and layout.stands_apart(self.array[0], self.array[1:]):
            first = self._row(0)
            raise ValueError(
                f"{first} is unlike the rows below, and could be the header. Pass --header "
                f"{first.line}, or --header 0 if there is none."
            )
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
        if empty_lines:
            fate = "kept" if self._keeps_empty_rows else "skipped"
            lines = f"line{'s' * (len(empty_lines) > 1)} {listed(empty_lines)}"
            self.notes += [f"{label}: {fate} the empty cells of {lines}"]

    def _survey(self) -> list[int]:
        """Refuse stray quotes, and return the lines of the empty rows."""
        empty_lines = []
        for record in self.records():
            if record.n_lines > 1 and layout.swallows_rows(
                record, self._lines, self._delimiter, self.layout
            ):
                raise ValueError(
                    f"quotes join lines {record.line} to {record.line + record.n_lines - 1}, which "
                    "look like rows of their own. Delete the stray quotes, or if that is one "
                    "cell, its line breaks."
                )
            if record.blank and self._is_row(record):
                empty_lines.append(record.line)
        return empty_lines

    def _is_row(self, record: Record) -> bool:
        """A line with no delimiter is only spacing, unless the table has one column."""
        if not self.layout.first_line <= record.line <= self._last_line:
            return False
        delimited = len(record.cells) > (self._delimiter != " ")
        return delimited or self.layout.width == 1 or not record.blank

    def records(self) -> Iterator[Record]:
        """Give all the file, with its titles and blank rows."""
        return layout.records(self._lines, self._delimiter)

    def holds_data(self, record: Record) -> bool:
        return self._is_row(record) and (self._keeps_empty_rows or not record.blank)

    def rows(self) -> Iterator[Record]:
        """Give the rows of data, each with a cell for every column."""
        width, header = self.layout.width, self.layout.header
        named = [i + 1 for i, name in enumerate(header.cells) if name.strip()] if header else []
        least = max(named, default=width)  # A header may end in separators that the rows lack.
        for row in filter(self.holds_data, self.records()):
            if (len(row.cells) < least and not row.blank) or "".join(row.cells[width:]).strip():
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
        """Fill in ``array``, ``left_out`` and ``empty_rows``, and return the last other row."""
        width, rows = self.layout.width, self.rows()
        blocks, words, last, blank = [], np.zeros(width, int), None, []
        while chunk := list(islice(rows, max(64, _CHUNK_CELLS // width))):
            block = np.empty((len(chunk), width))
            blank += [row.blank for row in chunk]
            last = next((row for row in reversed(chunk) if not row.blank), last)
            for i, column in enumerate(zip(*(row.cells for row in chunk), strict=True)):
                block[:, i] = cells.values(column, self.dialect.decimal)
                unread = np.flatnonzero(np.isinf(block[:, i]))
                words[i] += sum(cells.kind(column[j]) == "text" for j in unread)
            blocks.append(block)
        if last is None:
            raise ValueError("it has no row of numbers.")
        super().__init__(label, np.concatenate(blocks))
        self.empty_rows = np.flatnonzero(blank).tolist()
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
        empty = {*self.empty_rows}
        index = next(i for i in reversed(range(len(self))) if i not in empty)
        last, others = self.array[index], self.array[:index]
        known = [i for i in np.flatnonzero(np.isfinite(last)) if i not in self.left_out]
        if index < 2 or not known:
            return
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

    def refuse_names_as_data(self, names: Sequence[str]) -> None:
        """Raise if the first row holds these names, as it may if they are numbers."""
        first = self._row(0)
        if not self._header_is_known and {*names} <= {cell.strip() for cell in first.cells}:
            raise ValueError(
                f"In {self.label}, {first} has the names of the model's columns. Pass --header "
                f"{first.line}, or --header 0 if it is a row of data."
            )

    def _row(self, row: int) -> Record:
        return next(islice(self.rows(), row, None))

    def place(self, row: int, column: int) -> str:
        return (
            f"{self.label}, row {row + 1} (line {self._row(row).line}), column {self.name(column)}"
        )

    def quote(self, row: int, column: int) -> str:
        cell = self._row(row).cells[column].strip()
        return repr(cell[:60]) if cell else "empty"
