"""Writing results, a piece at a time, so that a file is either whole or as it was."""

import codecs
import csv
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from fastrbm.io import cells
from fastrbm.io.fasta import Fasta
from fastrbm.io.layout import Dialect
from fastrbm.io.source import Source
from fastrbm.io.tables import Table
from fastrbm.storage import atomic

_TABLES = ".csv", ".tsv", ".txt"
SUFFIXES = (*_TABLES, ".npy", ".npz")


def is_table(path: str, others: Sequence[str] = ()) -> bool:
    """Whether the name asks for a table and not an array. Any other name is an error.

    Args:
        others: Endings that the caller has dealt with, for the message.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"Cannot write {path}: end its name in {', '.join([*SUFFIXES, *others])}.")
    return suffix in _TABLES


def dialect_for(path: str, like: Dialect) -> Dialect:
    """Return the dialect that is nearest to ``like`` and suits the file's name."""
    suffix = Path(path).suffix.lower()
    if suffix == ".tsv":
        return replace(like, delimiter="\t")
    if suffix == ".csv" and like.delimiter.isspace():
        return replace(like, delimiter=";" if like.decimal == "," else ",")
    return like


def write_table(path: str, rows: Iterable[Sequence[str]], dialect: Dialect) -> None:
    """Write the cells as they are. Text must have been through `cells.escaped`."""
    encoder = codecs.getincrementalencoder(dialect.encoding)()
    with atomic.replacing(path) as file:

        def write(line: str) -> None:
            file.write(encoder.encode(line.removesuffix("\r\n") + dialect.newline))

        # With its own line end, the writer quotes cells that hold either kind.
        csv.writer(SimpleNamespace(write=write), delimiter=dialect.delimiter).writerows(rows)


def write_array(path: str, blocks: Iterable[NDArray[Any]], shape: tuple[int, ...]) -> None:
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(atomic.replacing(path))
        if path.lower().endswith(".npz"):
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            file = stack.enter_context(archive.open("data.npy", "w", force_zip64=True))
        for i, block in enumerate(blocks):
            if i == 0:
                header = {"descr": block.dtype.str, "fortran_order": False, "shape": shape}
                npy.write_array_header_1_0(file, header)
            file.write(block.tobytes())


def write(
    path: str,
    blocks: Iterable[NDArray[Any]],
    shape: tuple[int, ...],
    names: Sequence[str] | None,
    like: Dialect,
    kept: tuple[Source, Sequence[int]] | None = None,
) -> None:
    """Write matrices one below the other, as an array of ``shape`` or as a table.

    Args:
        kept: A source and those of its columns that a table starts with, after the names of
            any sequences.
    """
    if not is_table(path):
        return write_array(path, blocks, shape)
    dialect = dialect_for(path, like)
    starts: Iterable[list[str]] = repeat([])
    if kept and kept[1] and names:
        source, columns = kept
        starts = _kept_cells(source, columns)
        names = [
            *((source.names and source.names[i]) or f"column_{i + 1}" for i in columns),
            *names,
        ]
    if kept and isinstance(kept[0], Fasta) and names:
        named = zip(kept[0].headers, starts, strict=False)
        starts, names = ([cells.escaped(name), *rest] for name, rest in named), ["name", *names]
    numbers = (cells.spelled(row, dialect.decimal) for block in blocks for row in block)
    rows = (start + row for row, start in zip(numbers, starts, strict=False))
    write_table(path, chain([[*map(cells.escaped, names)]] if names else [], rows), dialect)


def _kept_cells(source: Source, columns: Sequence[int]) -> Iterator[list[str]]:
    if isinstance(source, Table):
        return ([cells.escaped(row.cells[i]) for i in columns] for row in source.rows())
    if isinstance(source, Fasta):
        return ([chr(row[i]) for i in columns] for row in source.letters)
    return (cells.spelled(row.reshape(-1)[[*columns]], ".") for row in source.array)
