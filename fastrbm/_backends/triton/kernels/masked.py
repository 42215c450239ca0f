"""A masked layer and its gradients, straight from the caller's tensors.

The mask is made from the degrees in registers. Triton can load whole vectors only if it knows the
alignment of a layer's sizes, so it may specialise on those, and on nothing else that varies.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastrbm._backends.operands import Operand
from fastrbm._backends.triton.kernels.functions import activate, slope
from fastrbm._backends.triton.kernels.terms import (
    INTERPRETED,
    add_product,
    rounded,
    total_of,
    widen,
)

# A program looks through this many degrees at a time.
_SCAN = tl.constexpr(1024)


class Side(NamedTuple):
    """The inputs of a layer, or its outputs."""

    degrees: Tensor
    size: int


class Rows(NamedTuple):
    """A (rows, units) matrix, to be multiplied by the slope at ``output`` if that is present."""

    given: Operand
    output: Operand


@triton.jit
def _load(matrix: Operand, rows: tl.tensor, units: tl.tensor, mask: tl.tensor) -> tl.tensor:
    offsets = rows.to(tl.int64) * matrix.row_stride + units.to(tl.int64) * matrix.unit_stride
    pointers = matrix.data + offsets
    return tl.load(pointers, mask, tl.zeros((1, 1), pointers.dtype.element_ty))


@triton.jit
def _load_rows(
    matrix: Rows, rows: tl.tensor, units: tl.tensor, mask: tl.tensor, activation: tl.tensor
) -> tl.tensor:
    x = _load(matrix.given, rows, units, mask)
    if matrix.output.data is not None:
        y = widen(
            _load(matrix.output, rows, units, mask & (tl.full((1, 1), activation, tl.int32) != 0))
        )
        x = rounded(widen(x) * slope(y, activation), x.dtype)
    return x


@triton.jit
def _degrees(side: Side, units: tl.tensor, backward: tl.constexpr) -> tl.tensor:
    """Padding repeats the last degree. Going backward, the order of degrees is reversed."""
    degrees = tl.load(side.degrees + tl.minimum(units, side.size - 1))
    return -1 - degrees if backward else degrees


@triton.jit
def _sees(own: tl.tensor, other: tl.tensor, strict: tl.tensor) -> tl.tensor:
    # The second test fails where the least int64 has wrapped.
    return (own - strict >= other) & (own - strict <= own)


@triton.jit
def _span(
    highest: tl.tensor, inner: Side, strict: tl.tensor, backward: tl.constexpr, depth: tl.constexpr
) -> tl.tuple:
    """Return the range of tiles outside which a unit of degree ``highest`` sees nothing."""
    start = tl.zeros((), tl.int32)
    first, last = start + inner.size, start
    while start < inner.size:
        units = start + tl.arange(0, _SCAN)
        seen = _sees(highest, _degrees(inner, units, backward), strict) & (units < inner.size)
        first = tl.minimum(first, tl.min(tl.where(seen, units, inner.size)))
        last = tl.maximum(last, tl.max(tl.where(seen, units + 1, 0)))
        start += _SCAN
    return first // depth, (last + depth - 1) // depth


@triton.jit
def _add_units(
    sums: tl.tuple,
    tile: tl.tensor,
    place: tl.tuple,
    matrix: Rows,
    weight: Operand,
    outer: Side,
    inner: Side,
    terms: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tuple:
    rows, n_rows, units, own, strict, activation = place
    along = tile * depth + tl.arange(0, depth)
    across, down = along[None, :], along[:, None]
    weights = _load(weight, units, across, (units < outer.size) & (across < inner.size))
    seen = _sees(own, _degrees(inner, across, matrix.output.data is not None), strict)
    x = _load_rows(matrix, rows, down, (rows < n_rows) & (down < inner.size), activation)
    # Hopper takes only a left factor from registers, and that is where the weights are masked.
    return add_product(tl.where(seen, weights, tl.zeros_like(weights)), x, sums, terms)


@triton.jit(do_not_specialize=["n_rows", "strict", "activation"])
def masked_product(
    n_rows: tl.int32,
    strict: tl.int32,
    activation: tl.int32,
    matrix: Rows,
    weight: Operand,
    bias: Operand,
    outer: Side,
    inner: Side,
    out: tl.tensor,
    terms: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Store the layer's result, or if ``matrix`` has an output, the gradient in its input.

    ``weight`` is (outer, inner), ``matrix`` is (rows, inner), and ``out`` is (rows, outer).
    """
    backward: tl.constexpr = matrix.output.data is not None
    across = (outer.size + width - 1) // width
    rows = tl.program_id(0) // across * height + tl.arange(0, height)[None, :]
    units = tl.program_id(0) % across * width + tl.arange(0, width)[:, None]
    own = _degrees(outer, units, backward)
    first, last = _span(tl.max(own), inner, strict, backward, depth)
    place = rows, n_rows, units, own, strict, activation
    sums = tl.zeros((width, height), tl.float32), tl.zeros((width, height), tl.float32)
    # Only `for` is pipelined, and only `while` runs in every interpreter.
    if INTERPRETED:
        while first < last:
            sums = _add_units(sums, first, place, matrix, weight, outer, inner, terms, depth)
            first += 1
    else:
        for tile in range(first, last):
            sums = _add_units(sums, tile, place, matrix, weight, outer, inner, terms, depth)
    total = total_of(sums, terms)
    if bias.data is not None:
        pointers = bias.data + units.to(tl.int64) * bias.unit_stride
        total += widen(tl.load(pointers, units < outer.size))
    if not backward:
        total = activate(total, activation)
    mask = (rows < n_rows) & (units < outer.size)
    tl.store(
        out + rows.to(tl.int64) * outer.size + units, rounded(total, out.dtype.element_ty), mask
    )


@triton.jit
def _add_rows(
    sums: tl.tuple,
    tile: tl.tensor,
    place: tl.tuple,
    grad: Rows,
    x: Operand,
    outputs: Side,
    inputs: Side,
    terms: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tuple:
    n_rows, above, below, activation = place
    along = tile * depth + tl.arange(0, depth)
    across, down = along[None, :], along[:, None]
    left = _load_rows(grad, across, above, (across < n_rows) & (above < outputs.size), activation)
    right = _load(x, down, below, (down < n_rows) & (below < inputs.size))
    large, small = add_product(left, right, (sums[0], sums[1]), terms)
    return large, small, sums[2] + widen(left)


@triton.jit(do_not_specialize=["n_rows", "part_tiles", "strict", "activation"])
def masked_weight_gradient(
    n_rows: tl.int32,
    part_tiles: tl.int32,
    strict: tl.int32,
    activation: tl.int32,
    grad: Rows,
    x: Operand,
    outputs: Side,
    inputs: Side,
    of_weight: tl.tensor,
    of_bias: tl.tensor,
    terms: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Store (parts, out, in) and (parts, out) sums, each over ``part_tiles`` tiles of rows."""
    across, down = (inputs.size + width - 1) // width, (outputs.size + width - 1) // width
    column, part = tl.program_id(0) % across, tl.program_id(0) // across // down
    upper = tl.program_id(0) // across % down * width + tl.arange(0, width)
    lower = column * width + tl.arange(0, width)
    above, below = upper[:, None], lower[None, :]
    highest, lowest = (
        tl.max(_degrees(outputs, upper, False)),
        tl.min(_degrees(inputs, lower, False)),
    )
    first = part * part_tiles
    last = tl.minimum(first + part_tiles, (n_rows + depth - 1) // depth)
    # The first column also sums for the bias, so it is never skipped.
    last = tl.where(_sees(highest, lowest, strict) | (column == 0), last, first)
    place, zeros = (n_rows, above, below, activation), tl.zeros((width, width), tl.float32)
    sums = zeros, zeros, tl.zeros((width, depth), tl.float32)
    if INTERPRETED:
        while first < last:
            sums = _add_rows(sums, first, place, grad, x, outputs, inputs, terms, depth)
            first += 1
    else:
        for tile in range(first, last):
            sums = _add_rows(sums, tile, place, grad, x, outputs, inputs, terms, depth)
    dtype: tl.constexpr = of_weight.dtype.element_ty
    # The degrees are read again, as the loop has no registers to keep them in.
    seen = _sees(_degrees(outputs, above, False), _degrees(inputs, below, False), strict)
    total = tl.where(seen, total_of((sums[0], sums[1]), terms), 0.0)
    lines, real = part.to(tl.int64) * outputs.size + above, above < outputs.size
    pointers = of_weight + lines * inputs.size + below
    tl.store(pointers, rounded(total, dtype), real & (below < inputs.size))
    if column == 0:
        tl.store(of_bias + lines, rounded(tl.sum(sums[2], 1, keep_dims=True), dtype), real)
