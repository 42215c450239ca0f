"""Aligned sequences in FASTA files."""

import gzip
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastrbm.io import alphabets
from fastrbm.io.source import Source
from fastrbm.io.text import decoded
from fastrbm.storage import atomic
from fastrbm.storage.atomic import PathLike

SUFFIXES = ".fasta", ".fa", ".faa", ".fna", ".fas", ".afa"

# Comments, a header, and then a line that is no row of a table.
_START = re.compile(rb"\s*([;#].*\n\s*)*>.*\n\s*[^\d,;\s][^\d,;\n]*(\n|$)")


def is_named(path: str) -> bool:
    return Path(path.lower().removesuffix(".gz")).suffix in SUFFIXES


def is_fasta(path: str, raw: bytes) -> bool:
    start = raw[: 2**14].replace(b"\0", b"").replace(b"\r", b"\n").lstrip(b"\xef\xbb\xbf\xfe\xff")
    return is_named(path) or bool(_START.match(start))


class _Record(NamedTuple):
    header: str
    line: int
    sequence: str


def _records(text: str) -> Iterator[_Record]:
    header, first = "", 0
    parts: list[str] = []
    for number, whole in enumerate(io.StringIO(text, newline=None), 1):
        # Files that were joined end to end keep their byte-order marks.
        line = whole.strip().removeprefix("\ufeff")
        if line.startswith(">"):
            if first:
                yield _Record(header, first, "".join(parts))
            header, first, parts = line[1:].strip(), number, []
        elif line and not line.startswith((";", "#")):
            if not first:
                raise ValueError(
                    f"line {number} ({line[:30]!r}) comes before any line that starts with >."
                )
            parts.append("".join(line.split()))
    if not first:
        raise ValueError("it has no sequences.")
    yield _Record(header, first, "".join(parts))


class Fasta(Source):
    """Its ``array`` has the letters' bytes until `encode` turns them into categories."""

    def __init__(self, label: str, raw: bytes, encoding: str | None) -> None:
        try:
            records = [*_records(decoded(raw, encoding)[0])]
            self.headers, self._lines, sequences = zip(*records, strict=True)
            self._check(sequences)
        except ValueError as error:
            raise ValueError(f"Cannot read {label}: {error}") from None
        joined = "".join(sequences).encode()
        self.letters = np.frombuffer(joined, np.uint8).reshape(len(sequences), -1)
        super().__init__(label, self.letters)
        self.notes = [f"{label}: {len(self):,} aligned sequences of {self.width} sites"]

    def _check(self, sequences: tuple[str, ...]) -> None:
        usual = Counter(map(len, filter(None, sequences))).most_common(1)
        for row, sequence in enumerate(sequences):
            if not sequence:
                raise ValueError(f"{self._record(row)} is empty.")
            if odd := re.search(r"[^!-~]|>", sequence):
                raise ValueError(f"{self._record(row)} has {odd[0]!r} at site {odd.start() + 1}.")
            if len(sequence) != usual[0][0]:
                other = next(i for i, x in enumerate(sequences) if len(x) == usual[0][0])
                advice = "Align the sequences, so that gaps give them one length."
                if len({len(re.sub("[a-z.]", "", x)) for x in sequences} - {0}) == 1:
                    advice = "If lower case marks insertions, as in A3M, delete those letters."
                raise ValueError(
                    f"{self._record(row)} has {len(sequence)} sites, but {self._record(other)} has "
                    f"{usual[0][0]}. {advice}"
                )

    def _record(self, row: int) -> str:
        return f"sequence {row + 1} ({self.headers[row][:40]!r}, line {self._lines[row]})"

    def place(self, row: int, column: int) -> str:
        return f"{self.label}, {self._record(row)}, site {column + 1}"

    def quote(self, row: int, column: int) -> str:
        return repr(chr(self.letters[row, column]))

    def encode(self, alphabet: str, *, keep_unknown: bool = False) -> None:
        """A letter such as X becomes a gap, or with ``keep_unknown`` NaN."""
        self.alphabet, codes = alphabet, alphabets.codes(alphabet)[self.letters]
        unknown = codes == alphabets.UNKNOWN
        refused = codes == alphabets.FOREIGN
        if not keep_unknown and alphabets.GAP not in alphabet:
            refused |= unknown
        if refused.any():
            raise ValueError(
                f"{self._first(refused)}, which is not in the alphabet {alphabet}. Mend it, or "
                "name another alphabet."
            )
        if keep_unknown:
            self.array = np.where(unknown, np.float32("nan"), codes)
            return
        if unknown.any():
            warnings.warn(
                f"Letters that name no one category count as gaps ({unknown.sum():,} in all): "
                f"{self._first(unknown)}.",
                stacklevel=3,
            )
            codes[unknown] = alphabet.index(alphabets.GAP)
        self.array = codes

    def _first(self, mask: NDArray[np.bool_]) -> str:
        row, column = divmod(int(mask.argmax()), self.width)
        return f"{self.place(row, column)} is {self.quote(row, column)}"


def numbered(n: int) -> list[str]:
    return [f"sample_{i + 1}" for i in range(n)]


def spelled(rows: NDArray[Any], alphabet: str) -> NDArray[np.uint8]:
    return np.frombuffer(alphabet.encode(), np.uint8)[rows.astype(np.intp)]


def write(path: PathLike, headers: Iterable[str], blocks: Iterable[NDArray[np.uint8]]) -> None:
    """Write rows of letters, each on one line."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(atomic.replacing(path))
        if Path(path).suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile("", "wb", fileobj=file, mtime=0))
        for header, row in zip(headers, (x for block in blocks for x in block), strict=True):
            file.write(b">%b\n%b\n" % (header.encode(), row.tobytes()))
