"""A fresh model for a data file: its kind, its visible units and their scaling."""

import argparse
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

import fastrbm
from fastrbm import _memory
from fastrbm.cli.options import finite, note, positive, sizes
from fastrbm.io.rows import Block, Rows
from fastrbm.io.source import listed

# A weight, its gradient, Adam's two moments and the last good copy, in float32.
_BYTES_PER_WEIGHT = 20


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    meaning = "hidden units; several sizes, as in 500,500, make a deep model (default: 64)"
    add("--hidden", type=sizes, metavar="SIZES", help=meaning)
    meaning = "default: bernoulli if the data has two values, or only values from 0 to 1"
    add("--visible", choices=("bernoulli", "gaussian"), help=meaning)
    meaning = "use Bernoulli visibles, with these values as 0 and 1, as in --range 0 255"
    add("--range", type=finite, nargs=2, metavar=("LOW", "HIGH"), help=meaning)
    add("--spike-slab", action="store_true", help="make a spike-and-slab RBM")
    meaning = "add a flow whose networks have these layers, as in 64,64"
    add("--flow", type=sizes, metavar="SIZES", help=meaning)
    add("--flow-steps", type=positive, metavar="N", help="the flow's steps (default: 1)")


def check_options(options: argparse.Namespace) -> None:
    shaping = "hidden", "visible", "range", "spike_slab", "flow", "flow_steps"
    if options.init and (extra := [name for name in shaping if getattr(options, name)]):
        raise ValueError(f"--init sets the model, so leave out --{extra[0].replace('_', '-')}.")
    options.hidden = options.hidden or [64]
    if options.flow_steps and not options.flow:
        raise ValueError("--flow-steps needs --flow.")
    if options.range and not options.range[0] < options.range[1]:
        raise ValueError("--range needs the lower value first.")
    if options.range and options.visible == "gaussian":
        raise ValueError("--range is for Bernoulli visibles. Gaussian ones are standardised.")
    for flag, given in (("--spike-slab", options.spike_slab), ("--flow", options.flow)):
        if given and len(options.hidden) > 1:
            raise ValueError(f"{flag} needs one hidden layer, not {len(options.hidden)}.")
        if given and (options.range or options.visible == "bernoulli"):
            raise ValueError(f"{flag} needs Gaussian visibles, not Bernoulli ones.")


class Summary(NamedTuple):
    low: float
    high: float
    two_values: bool
    mean: Block
    spread: Block

    @classmethod
    def of(cls, rows: Rows) -> "Summary":
        # Measured from the first row, a constant column's mean is exact.
        origin, low, high, total = rows[:1][0], np.inf, -np.inf, np.zeros(len(rows.columns))
        squares, two_values = np.zeros_like(total), True
        with np.errstate(over="ignore", invalid="ignore"):
            for block in rows.blocks():
                low, high = min(low, block.min()), max(high, block.max())
                total += (block - origin).sum(0)
            mean = origin + total / len(rows)
            for block in rows.blocks():
                squares += np.square(block - mean).sum(0)
                two_values = two_values and bool(((block == low) | (block == high)).all())
        if not (usable := np.isfinite(squares)).all():
            name = rows.source.name(rows.columns[int(usable.argmin())])
            raise ValueError(f"Column {name} of {rows.source.label} is too large. Rescale it.")
        return cls(
            float(low), float(high), two_values and low < high, mean, np.sqrt(squares / len(rows))
        )


def _binary_range(options: argparse.Namespace, label: str, data: Summary) -> Any:
    """Return the values that stand for 0 and 1, or None for real visibles."""
    if options.visible == "gaussian" or options.spike_slab or options.flow:
        return None
    unit = data.low >= 0 and data.high <= 1
    low, high = options.range or ((data.low, data.high) if data.two_values else (0, 1))
    if low <= data.low and data.high <= high:
        return (0, 1) if unit and not options.range else (low, high)
    if options.visible or options.range:
        raise ValueError(
            f"Bernoulli visibles need values from {low:g} to {high:g}, but {label} runs from "
            f"{data.low:g} to {data.high:g}. Pass --range LOW HIGH with values that span that, "
            "binarise the data, or pass --visible gaussian."
        )
    return None


def _standardising(options: argparse.Namespace, rows: Rows, data: Summary) -> dict[str, Block]:
    # A column that varies by no more than rounding has no scale, so it borrows the others'.
    varies = data.spread > 1e-12 * abs(data.mean)
    if not varies.all():
        constant = listed(rows.source.name(rows.columns[int(i)]) for i in np.flatnonzero(~varies))
        note(options, f"constant columns, which raise any density (see --exclude): {constant}")
    flags = varies.copy()
    for block in rows.blocks():
        flags &= ((block == 0) | (block == 1)).all(0)
    if flags.any():
        names = listed(rows.source.name(rows.columns[int(i)]) for i in np.flatnonzero(flags))
        note(options, f"columns of 0 and 1, which samples will fill with real numbers: {names}")
    typical = np.median(data.spread[varies]) if varies.any() else 1.0
    borrowed = np.maximum(typical, 1e-6 * abs(data.mean))
    return {"location": data.mean, "scale": np.where(varies, data.spread, borrowed)}


def build(options: argparse.Namespace, rows: Rows, device: torch.device) -> fastrbm.Scaled:
    source, data = rows.source, Summary.of(rows)
    if bounds := _binary_range(options, source.label, data):
        low, high = bounds
        scaling: dict[str, Any] = {"location": low, "scale": high - low}
        visibles = f"Bernoulli, with {low:g} as off and {high:g} as on"
        if not (data.two_values and (data.low, data.high) == (low, high)):
            visibles += "; values between are probabilities (or pass --visible gaussian)"
    else:
        scaling = _standardising(options, rows, data)
        visibles = f"Gaussian, standardised; the data runs from {data.low:g} to {data.high:g}"
        if source.array.dtype == np.uint8 and not (
            options.visible or options.flow or options.spike_slab
        ):
            visibles += " (for Bernoulli pixels, pass --range 0 255)"
    note(options, f"visibles: {visibles}")
    names = [*map(source.name, rows.columns)] if source.names else None
    if names:
        source.named(names)  # This refuses a name that two columns share.
    base = _model(options, len(rows.columns), bool(bounds), device)
    return fastrbm.Scaled(base, columns=names, **scaling)


def _model(options: argparse.Namespace, n_visible: int, binary: bool, device: torch.device) -> Any:
    layers, steps = [n_visible, *options.hidden], options.flow_steps or 1
    weights = sum(a * b for a, b in pairwise(layers))
    if options.flow:
        widths = [n_visible, *options.flow, 2 * n_visible]
        weights += 2 * steps * sum(a * b for a, b in pairwise(widths))
    what, advice = f"Training {weights:,} weights", "Make --hidden or --flow smaller."
    _memory.require(_BYTES_PER_WEIGHT * weights, device, what, advice)
    model: Any
    if len(layers) > 2:
        model = (fastrbm.DBM if binary else fastrbm.GaussianDBM)(layers)
    elif options.spike_slab:
        model = fastrbm.SpikeSlabRBM(n_visible, layers[1])
    else:
        model = (fastrbm.RBM if binary else fastrbm.GaussianRBM)(n_visible, layers[1])
    if options.flow:
        model = fastrbm.PIAF(model, steps=steps, hidden=options.flow)
    return model.to(device)
