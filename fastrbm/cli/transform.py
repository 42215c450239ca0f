"""Write a model's features for each row of a data file."""

import argparse
from itertools import chain

from fastrbm.cli import options as shared
from fastrbm.cli.saved import Saved
from fastrbm.io import writing


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=shared.MODEL)
    add("data", metavar="DATA", help=shared.DATA)
    add("-o", "--output", required=True, metavar="OUT", help=shared.OUTPUT)
    meaning = "a deep model's hidden layer, from 1 (default: the top one)"
    add("--layer", type=shared.positive, metavar="N", help=meaning)
    shared.add_keep(parser)
    shared.add_shared(parser, random=False)


def run(options: argparse.Namespace) -> None:
    shared.check_result_file(options)
    saved = Saved.load(options)
    depth = len(getattr(saved.model.base, "sizes", (0, 0))) - 1
    if (options.layer or 1) > depth:
        raise ValueError(f"--layer is {options.layer}, but the model's top layer is {depth}.")
    choice = {"layer": options.layer or depth} if depth > 1 else {}
    source = shared.read(options, options.data, aligned=True)
    kept, rows = source.find("--keep", options.keep), saved.rows(options, source)
    blocks = rows.lined_up(saved.model(x, **choice).cpu().numpy() for x in saved.tensors(rows))
    first = next(blocks)
    shape = len(source), first.shape[1]
    names = [f"feature_{i + 1}" for i in range(shape[1])]
    writing.write(
        options.output, chain([first], blocks), shape, names, source.dialect, (source, kept)
    )
    shared.note(options, f"wrote {shape[0]:,} rows of {shape[1]:,} features to {options.output}")
