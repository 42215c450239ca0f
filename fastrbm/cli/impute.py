"""Fill in the empty cells of a table, the NaNs of an array, or the X and ? of sequences."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastrbm.cli import options as shared
from fastrbm.cli.saved import Saved
from fastrbm.io import cells, fasta, writing
from fastrbm.io.layout import Dialect
from fastrbm.io.rows import Rows, spans
from fastrbm.io.tables import Table
from fastrbm.models.machine import BoltzmannMachine


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=shared.MODEL)
    add("data", metavar="DATA", help=shared.DATA)
    add("-o", "--output", required=True, metavar="OUT", help=shared.ROWS)
    add("--sample", action="store_true", help="draw the values, instead of giving their means")
    meaning = "give the means of one mode, by mean field: far quicker, and sharper for images"
    add("--mean-field", action="store_true", help=meaning)
    meaning = "sweeps of each chain (default: 100, or 500 with a flow)"
    add("--steps", type=shared.positive, metavar="N", help=meaning)
    shared.add_shared(parser)


def _filled(options: argparse.Namespace, saved: Saved, rows: Rows) -> Iterator[NDArray[Any]]:
    """Give every column of the source, in its own dtype."""
    given = {name: x for name in ("steps", "mean_field") if (x := getattr(options, name))}
    for span in spans(len(rows), rows.source.width):
        block, visible = rows.source.take(span).copy(), rows[span]
        if len(gappy := np.flatnonzero(np.isnan(visible).any(1))):
            x = torch.from_numpy(visible[gappy]).to(saved.model.scale)
            x = saved.model.impute(x, sample=options.sample, **given)
            where = np.ix_(gappy, np.array(rows.columns))
            block[where] = np.where(np.isnan(visible[gappy]), x.cpu().numpy(), block[where])
        yield block


def _records(table: Table, blocks: Iterator[NDArray[Any]], dialect: Dialect) -> Iterator[list[str]]:
    pairs = zip(table.array, (row for block in blocks for row in block), strict=True)
    for record in table.records():
        if record.line == 1 and record.cells[:1] and record.cells[0].startswith("sep="):
            record = record._replace(cells=["sep=", ""])  # Joined, these name the new delimiter.
        row = [*map(cells.escaped, record.cells)]
        if table.holds_data(record):
            before, after = next(pairs)
            gaps = np.flatnonzero(np.isnan(before) & ~np.isnan(after))
            row += [""] * (gaps.max(initial=0) + 1 - len(row))
            for i, text in zip(gaps, cells.spelled(after[gaps], dialect.decimal), strict=True):
                row[i] = text
        yield row


def _letters(source: fasta.Fasta, blocks: Iterator[NDArray[Any]]) -> Iterator[NDArray[np.uint8]]:
    for span, block in zip(spans(len(source), source.width), blocks, strict=True):
        letters, filled = source.letters[span].copy(), np.isnan(source.array[span]) & (block >= 0)
        letters[filled] = fasta.spelled(block[filled], source.alphabet)
        yield letters


def run(options: argparse.Namespace) -> None:
    shared.check_result_file(options, may_be_fasta=True)
    saved, source = Saved.load(options), shared.read(options, options.data, aligned=True)
    if options.mean_field and not isinstance(saved.model.base, BoltzmannMachine):
        raise ValueError("--mean-field applies only to an RBM or a DBM of plain layers.")
    rows = saved.rows(options, source, gaps=True)
    blocks = _filled(options, saved, rows)
    if fasta.is_named(options.output):
        if not isinstance(source, fasta.Fasta):
            raise ValueError(f"{source.label} is no FASTA file, so write a table or an array.")
        fasta.write(options.output, source.headers, _letters(source, blocks))
    elif isinstance(source, Table) and writing.is_table(options.output):
        dialect = writing.dialect_for(options.output, source.dialect)
        writing.write_table(options.output, _records(source, blocks, dialect), dialect)
    else:
        everything = Rows(source, range(source.width))
        if isinstance(source, Table) and (cell := everything.first(np.isinf)):
            raise ValueError(
                f"{everything.describe(*cell)}, which no array can hold. Write a .csv."
            )
        names = kept = None
        if isinstance(source, fasta.Fasta):
            names, kept = [f"site_{i + 1}" for i in range(source.width)], (source, ())
        writing.write(options.output, blocks, source.array.shape, names, source.dialect, kept)
    count = sum(int(np.isnan(block).sum()) for block in rows.blocks())
    best = "likeliest categories" if saved.model.base.domain.categories else "means"
    kind = "draws" if options.sample else best
    shared.note(options, f"wrote {options.output}; cells filled with the model's {kind}: {count:,}")
