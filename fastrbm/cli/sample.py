"""Draw rows from a model, in the units of its data."""

import argparse
from typing import Any

import fastrbm
from fastrbm.cli import options as shared
from fastrbm.cli.options import positive
from fastrbm.cli.saved import MOST_STARTS, Saved
from fastrbm.io import fasta, writing
from fastrbm.io.rows import spans


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=shared.MODEL)
    add("-n", type=positive, default=100, metavar="N", help="the number of rows (default: 100)")
    add("-o", "--output", required=True, metavar="OUT", help=shared.ROWS)
    meaning = (
        "further sweeps (default: none; 1000 with --start or --temperatures, 100 on a trajectory)"
    )
    add("--steps", type=positive, metavar="N", help=meaning)
    either = parser.add_mutually_exclusive_group().add_argument
    either("--temperatures", type=positive, metavar="N", help="use parallel tempering")
    either(
        "--trajectory", metavar="FILE", help="temper over the ladder from train --save-trajectory"
    )
    add(
        "--start",
        metavar="DATA",
        help="start chains at rows of this file, not at the model's samples",
    )
    shared.add_shared(parser)


def run(options: argparse.Namespace) -> None:
    shared.check_result_file(options, may_be_fasta=True)
    saved, start = Saved.load(options), None
    alphabet = fasta.is_named(options.output) and saved.letters(options)
    if options.start:
        start = saved.rows(options, shared.read(options, options.start))
    sampler: Any = options.temperatures and fastrbm.ParallelTempering(options.temperatures)
    if options.trajectory:
        sampler = fastrbm.TrajectoryTempering(saved.trajectory(options.trajectory))
    data = start and start.spread(min(options.n, MOST_STARTS))
    steps = options.steps or (100 if options.trajectory else None)
    rows = saved.model.sample(options.n, steps=steps, sampler=sampler, data=data)
    blocks = (rows[span].cpu().numpy() for span in spans(*rows.shape))
    if alphabet:
        letters = (fasta.spelled(block, alphabet) for block in blocks)
        fasta.write(options.output, fasta.numbered(options.n), letters)
    else:
        shape = (options.n, *saved.row_shape)
        writing.write(options.output, blocks, shape, saved.model.columns, saved.dialect)
    shared.note(options, f"wrote {options.n:,} rows to {options.output}")
