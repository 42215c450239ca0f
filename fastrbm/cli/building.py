"""A fresh model for a data file: its kind, its visible units and their scaling."""

import argparse
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

import fastrbm
from fastrbm import _memory
from fastrbm.cli.options import finite, note, positive, sizes
from fastrbm.io import alphabets
from fastrbm.io.rows import Block, Rows
from fastrbm.io.source import listed
from fastrbm.models.hidden import HIDDEN_UNITS

# A weight, its gradient, Adam's two moments and the last good copy, in float32.
_BYTES_PER_WEIGHT = 20

# Up to this many are taken from the greatest value, however small the file is.
_MANY_CATEGORIES = 2**12

_MACHINES: dict[str, tuple[Any, Any]] = {
    "bernoulli": (fastrbm.RBM, fastrbm.DBM),
    "gaussian": (fastrbm.GaussianRBM, fastrbm.GaussianDBM),
    "spin": (fastrbm.SpinRBM, fastrbm.SpinDBM),
    "categorical": (fastrbm.CategoricalRBM, fastrbm.CategoricalDBM),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    meaning = "hidden units; several sizes, as in 500,500, make a deep model (default: 64)"
    add("--hidden", type=sizes, metavar="SIZES", help=meaning)
    add("--hidden-units", choices=HIDDEN_UNITS, help="their kind, in an RBM (default: bernoulli)")
    meaning = "default: categorical for FASTA; bernoulli for two values, or values from 0 to 1"
    add("--visible", choices=_MACHINES, help=meaning)
    meaning = "take the values as categories from 0 to N - 1 (default: up to the greatest)"
    add("--categories", type=positive, metavar="N", help=meaning)
    meaning = "use Bernoulli visibles, with these values as 0 and 1, as in --range 0 255"
    add("--range", type=finite, nargs=2, metavar=("LOW", "HIGH"), help=meaning)
    add("--spike-slab", action="store_true", help="make a spike-and-slab RBM")
    meaning = "add a flow whose networks have these layers, as in 64,64"
    add("--flow", type=sizes, metavar="SIZES", help=meaning)
    add("--flow-steps", type=positive, metavar="N", help="the flow's steps (default: 1)")


def check_options(options: argparse.Namespace) -> None:
    shaping = (
        "hidden",
        "visible",
        "categories",
        "range",
        "spike_slab",
        "flow",
        "flow_steps",
        "hidden_units",
    )
    if options.init and (extra := [name for name in shaping if getattr(options, name)]):
        raise ValueError(f"--init sets the model, so leave out --{extra[0].replace('_', '-')}.")
    options.hidden = options.hidden or [64]
    is_plain = len(options.hidden) == 1 and not (options.flow or options.spike_slab)
    if options.hidden_units not in (None, "bernoulli") and not is_plain:
        raise ValueError(
            f"--hidden-units {options.hidden_units} needs an RBM: one hidden layer, and neither "
            "--flow nor --spike-slab."
        )
    if options.flow_steps and not options.flow:
        raise ValueError("--flow-steps needs --flow.")
    if options.range and not options.range[0] < options.range[1]:
        raise ValueError("--range needs the lower value first.")
    _check_visibles(options, options.visible or ("categorical" if options.categories else None))


def _check_visibles(options: argparse.Namespace, kind: str | None) -> None:
    if options.range and kind not in (None, "bernoulli"):
        raise ValueError(f"--range is for Bernoulli visibles, not {kind} ones.")
    if options.categories and kind != "categorical":
        raise ValueError(f"--categories is for categorical visibles, not {kind} ones.")
    kind = "bernoulli" if options.range else kind
    for flag, given in (("--spike-slab", options.spike_slab), ("--flow", options.flow)):
        if given and len(options.hidden) > 1:
            raise ValueError(f"{flag} needs one hidden layer, not {len(options.hidden)}.")
        if given and kind not in (None, "gaussian"):
            raise ValueError(f"{flag} needs Gaussian visibles, not {kind} ones.")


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


class _Visibles(NamedTuple):
    kind: str
    remark: str
    scaling: dict[str, Any]
    n_categories: int = 0


def _letters(options: argparse.Namespace, alphabet: str) -> _Visibles:
    if options.visible not in (None, "categorical") or options.categories:
        raise ValueError("The alphabet sets the visibles, so leave out --visible and --categories.")
    _check_visibles(options, "categorical")
    remark = f"categorical, with the {alphabets.name(alphabet) or 'given'} alphabet {alphabet}"
    return _Visibles("categorical", remark, {}, len(alphabet))


def _categories(options: argparse.Namespace, rows: Rows, data: Summary) -> _Visibles:
    n = options.categories or max(2, int(data.high) + 1)
    if not options.categories and n > max(_MANY_CATEGORIES, len(rows) * len(rows.columns)):
        cell = rows.first(lambda block: block == data.high)
        assert cell is not None
        raise ValueError(
            f"{rows.describe(*cell)}, which makes more categories than there are values. Mend it, "
            "or pass --categories."
        )
    rows.check_categories(n)
    return _Visibles("categorical", f"categorical, from 0 to {n - 1}", {}, n)


def _spins(rows: Rows, data: Summary) -> _Visibles:
    low = -1 if data.low < 0 else 0
    if cell := rows.first(lambda block: (block != low) & (block != 1)):
        raise ValueError(f"{rows.describe(*cell)}, but spins must be all -1 and 1, or all 0 and 1.")
    scaling = {"location": (low + 1) / 2, "scale": (1 - low) / 2}
    return _Visibles("spin", f"spins, with {low} as down and 1 as up", scaling)


def _numbers(options: argparse.Namespace, rows: Rows) -> _Visibles:
    source, data = rows.source, Summary.of(rows)
    if options.visible == "categorical" or options.categories:
        return _categories(options, rows, data)
    if options.visible == "spin":
        return _spins(rows, data)
    if bounds := _binary_range(options, source.label, data):
        low, high = bounds
        remark = f"Bernoulli, with {low:g} as off and {high:g} as on"
        if not (data.two_values and (data.low, data.high) == (low, high)):
            remark += "; values between are probabilities (or pass --visible gaussian)"
        return _Visibles("bernoulli", remark, {"location": low, "scale": high - low})
    remark = f"Gaussian, standardised; the data runs from {data.low:g} to {data.high:g}"
    if source.array.dtype == np.uint8 and not (
        options.visible or options.flow or options.spike_slab
    ):
        remark += " (for Bernoulli pixels, pass --range 0 255; for indices, --visible categorical)"
    return _Visibles("gaussian", remark, _standardising(options, rows, data))


def build(
    options: argparse.Namespace, rows: Rows, alphabet: str | None, device: torch.device
) -> fastrbm.Scaled:
    source = rows.source
    visibles = _letters(options, alphabet) if alphabet else _numbers(options, rows)
    note(options, f"visibles: {visibles.remark}")
    names = [*map(source.name, rows.columns)] if source.names else None
    if names:
        source.named(names)  # This refuses a name that two columns share.
    base = _model(options, len(rows.columns), visibles, device)
    return fastrbm.Scaled(base, columns=names, **visibles.scaling)


def _model(
    options: argparse.Namespace, n_visible: int, visibles: _Visibles, device: torch.device
) -> Any:
    layers, steps = [n_visible, *options.hidden], options.flow_steps or 1
    units = [n_visible * (visibles.n_categories or 1), *options.hidden]
    weights = sum(a * b for a, b in pairwise(units))
    if options.flow:
        widths = [n_visible, *options.flow, 2 * n_visible]
        weights += 2 * steps * sum(a * b for a, b in pairwise(widths))
    what, advice = f"Training {weights:,} weights", "Make --hidden or --flow smaller."
    _memory.require(_BYTES_PER_WEIGHT * weights, device, what, advice)
    restricted, deep = _MACHINES[visibles.kind]
    if options.spike_slab:
        restricted = fastrbm.SpikeSlabRBM
    kinds: dict[str, Any] = {"n_categories": visibles.n_categories} if visibles.n_categories else {}
    if options.hidden_units not in (None, "bernoulli"):
        kinds["hidden_units"] = options.hidden_units
    model = deep(layers, **kinds) if len(layers) > 2 else restricted(*layers, **kinds)
    if options.flow:
        model = fastrbm.PIAF(model, steps=steps, hidden=options.flow)
    return model.to(device)
