"""Draw rows from a model, in the units of its data."""

import argparse
from typing import Any

import fastrbm
from fastrbm.cli import options as shared
from fastrbm.cli.options import positive
from fastrbm.cli.saved import MOST_STARTS, Saved
from fastrbm.io import writing
from fastrbm.io.rows import spans


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=shared.MODEL)
    add("-n", type=positive, default=100, metavar="N", help="the number of rows (default: 100)")
    add("-o", "--output", required=True, metavar="OUT", help=shared.OUTPUT)
    meaning = "the sweeps of each row's chain (default: 1000)"
    add("--steps", type=positive, default=1000, metavar="N", help=meaning)
    add("--temperatures", type=positive, metavar="N", help="use parallel tempering")
    add("--start", metavar="DATA", help="start the chains at rows of this file, not at random")
    shared.add_shared(parser)


def run(options: argparse.Namespace) -> None:
    shared.check_result_file(options)
    saved, start = Saved.load(options), None
    if options.start:
        start = saved.rows(options, shared.read(options, options.start))
    sampler: Any = options.temperatures and fastrbm.ParallelTempering(options.temperatures)
    data = start and start.spread(min(options.n, MOST_STARTS))
    rows = saved.model.sample(options.n, steps=options.steps, sampler=sampler, data=data)
    blocks = (rows[span].cpu().numpy() for span in spans(*rows.shape))
    shape = (options.n, *saved.row_shape)
    writing.write(options.output, blocks, shape, saved.model.columns, saved.dialect)
    shared.note(options, f"wrote {options.n:,} rows to {options.output}")
