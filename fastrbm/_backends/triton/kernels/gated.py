"""The gated affine step, its gradients, and the inverse of a whole autoregressive step."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastrbm._backends.operands import Operand
from fastrbm._backends.triton.kernels.functions import activate, sigmoid, softplus
from fastrbm._backends.triton.kernels.places import Place, locate, read, row_sums, write


class SortedLayer(NamedTuple):
    """A layer of a MADE with its units, and those below, in the order of their degrees."""

    weight: Tensor  # Contiguous (units, units below)
    bias: Tensor
    reach: Tensor  # For each unit, how many of those below it sees
    ready: Tensor  # For each column d, how many of the units have a degree below d
    found: Tensor  # Room for (rows, units)
    size: int


@triton.jit
def _gate(x: tl.tensor, shift: tl.tensor, logit: tl.tensor) -> tl.tensor:
    return x * sigmoid(logit) + shift * sigmoid(-logit)


@triton.jit(do_not_specialize=["n_rows", "n_units", "inverse"])
def gated_step(
    n_rows: tl.int32,
    n_units: tl.int32,
    inverse: tl.int32,
    step: tl.tuple,
    y: tl.tensor,
    log_det: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A program takes whole rows, so their sums need no second launch."""
    rows = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    start, total = tl.zeros((), tl.int32), tl.zeros((height, 1), tl.float64)
    while start < n_units:
        place = Place(rows, start + tl.arange(0, width)[None, :], n_rows, n_units)
        x, shift = read(step[0], place, 0.0), read(step[1], place, 0.0)
        logit = read(step[2], place, 0.0)
        write(y, place, x + (x - shift) * tl.exp(-logit) if inverse else _gate(x, shift, logit))
        total += row_sums(place, softplus(-logit))
        start += width
    tl.store(log_det + rows, tl.where(inverse != 0, total, -total).to(tl.float32), rows < n_rows)


@triton.jit(do_not_specialize=["n_rows", "n_units", "across", "inverse"])
def gated_gradients(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    inverse: tl.int32,
    step: tl.tuple,
    grad_y: Operand,
    grad_log_det: Operand,
    outs: tl.tuple,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    place = locate(n_rows, n_units, across, height, width)
    x, shift = read(step[0], place, 0.0), read(step[1], place, 0.0)
    logit, grad = read(step[2], place, 0.0), read(grad_y, place, 0.0)
    shut = sigmoid(-logit)
    of_log_det = read(grad_log_det, place, 0.0) * shut
    if inverse:
        pull = grad * tl.exp(-logit)
        of_x, of_shift, of_logit = grad + pull, -pull, pull * (shift - x) - of_log_det
    else:
        of_x, of_shift = grad * sigmoid(logit), grad * shut
        of_logit = of_x * shut * (x - shift) + of_log_det
    write(outs[0], place, of_x)
    write(outs[1], place, of_shift)
    write(outs[2], place, of_logit)


@triton.jit
def _fields(
    place: Place,
    reach: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    below: tl.tensor,
    n_below: tl.tensor,
    depth: tl.constexpr,
) -> tl.tensor:
    """Return the fields of some units, each of which sees the first ``reach`` of those below."""
    rows, units = place.rows.to(tl.int64)[:, :, None], place.units.to(tl.int64)[:, :, None]
    start, furthest = tl.zeros((), tl.int32), tl.max(reach)
    products = tl.zeros((rows.shape[0], units.shape[1], depth), tl.float32)
    while start < furthest:
        inner = start + tl.arange(0, depth)[None, None, :]
        x = tl.load(below + rows * n_below + inner, (rows < place.n_rows) & (inner < furthest), 0.0)
        products += x * tl.load(weight + units * n_below + inner, inner < reach[:, :, None], 0.0)
        start += depth
    return tl.sum(products, 2) + tl.load(bias + place.units, place.units < place.n_units, 0.0)


@triton.jit(do_not_specialize=["n_rows", "n_columns", "activation"])
def invert_made(
    n_rows: tl.int32,
    n_columns: tl.int32,
    activation: tl.int32,
    y: Operand,
    held: Operand,
    hidden: tl.tuple,
    last_weight: tl.tensor,
    last_bias: tl.tensor,
    x: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Before column ``d``, find each layer's units of degree ``d - 1``, or at first all below 0.

    A program owns its rows, so a barrier among its own threads orders what it stores and loads.
    """
    rows = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    d = tl.zeros((), tl.int32)
    while d < n_columns:
        below, n_below, known = x, n_columns, d
        for i in tl.static_range(len(hidden)):
            layer = hidden[i]
            first = tl.where(d > 0, tl.load(layer.ready + tl.maximum(d - 1, 0)), 0)
            known = tl.load(layer.ready + d)
            while first < known:
                units = first + tl.arange(0, width)[None, :]
                place = Place(rows, units, n_rows, known)
                reach = tl.load(layer.reach + units, units < known, 0)
                fields = _fields(place, reach, layer.weight, layer.bias, below, n_below, depth)
                pointers = layer.found + rows.to(tl.int64) * layer.size + units
                tl.store(pointers, activate(fields, activation), (rows < n_rows) & (units < known))
                first += width
            tl.debug_barrier()
            below, n_below = layer.found, tl.zeros((), tl.int32) + layer.size
        pair = Place(rows, 2 * d + tl.arange(0, 2)[None, :], n_rows, 2 * n_columns)
        both = known + tl.zeros((1, 2), tl.int32)
        shift, logit = _fields(pair, both, last_weight, last_bias, below, n_below, depth).split()
        column = Place(rows, d + tl.zeros((1, 1), tl.int32), n_rows, n_columns)
        given = read(y, column, 0.0)
        found = _gate(given, shift[:, None], logit[:, None])
        if held.data is not None:
            found = tl.where(read(held, column, 0.0) != 0, given, found)
        write(x, column, found)
        tl.debug_barrier()
        d += 1
