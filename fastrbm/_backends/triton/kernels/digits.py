"""Products of bits or spins on the int8 tensor cores, with the grids of _backends/grids.py."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastrbm._backends import grids
from fastrbm._backends.operands import Operand
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.places import Place, read
from fastrbm._backends.triton.kernels.terms import INTERPRETED, add_product, tile_of, total_of

STEP, LEAST_PEAK = tl.constexpr(1 / grids.MOST_STEPS), tl.constexpr(grids.LEAST_PEAK)


class Bits(NamedTuple):
    """A layer's int8 (rows, length) values. Its padding may hold anything.

    The word at ``spoiled`` is 0 until the layer draws NaN, which a bit cannot carry.
    """

    data: Tensor
    spoiled: Tensor
    length: int


class Grid(NamedTuple):
    """Int8 (3, units, length) digits from the highest, 0 beyond the ``inputs``, and the steps."""

    digits: Tensor
    steps: Tensor
    plane_stride: int
    inputs: int


class BitProduct(NamedTuple):
    """``weight`` is the caller's, with a row for each input.

    If the word at ``fractional`` is not 0, the ``given`` state stands in for the bits.
    """

    bits: Bits
    grid: Grid
    weight: Operand
    given: Operand
    fractional: Tensor
    depth: tl.constexpr
    stages: tl.constexpr


@triton.jit
def store_bits(bits: Bits, place: Place, x: tl.tensor, kind: tl.constexpr) -> None:
    values = tl.where(x > 0, 1, -1 if kind == units.SPIN else 0).to(tl.int8)
    tl.store(bits.data + place.rows.to(tl.int64) * bits.length + place.units, values)


@triton.jit
def note_spoiled(bits: Bits, sums: tl.tensor) -> None:
    total = tl.sum(sums)
    tl.store(bits.spoiled, 1, total != total)


@triton.jit(do_not_specialize=["n_units"])
def pack_digits(
    n_units: tl.int32,
    length: tl.int32,
    reach: tl.float32,
    safe_peak: tl.float32,
    matrix: Operand,
    grid: Grid,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Fill a grid for ``width`` units, ``depth`` of their weights at a time."""
    own = tl.program_id(0) * width + tl.arange(0, width)[:, None]
    inner, first = tl.arange(0, depth)[None, :], tl.zeros((), tl.int32)
    # As integers, magnitudes keep their order, and NaN is the largest.
    peaks = tl.zeros((width, depth), tl.int32)
    while first < length:
        weight = read(matrix, Place(first + inner, own, grid.inputs, n_units), 0.0)
        peaks = tl.maximum(peaks, weight.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        first += depth
    peak = tl.max(peaks, 1, keep_dims=True).to(tl.float32, bitcast=True)
    step, usable = peak * STEP, (peak >= LEAST_PEAK) & (peak - peak == 0)
    density = tl.where(usable, 1 / step.to(tl.float64), 0.0)
    surplus, first = tl.zeros((width, depth), tl.int32), tl.zeros((), tl.int32)
    while first < length:
        weight = read(matrix, Place(first + inner, own, grid.inputs, n_units), 0.0)
        surplus += tl.where(weight == 0, 0, tl.where(tl.abs(weight) * reach >= peak, 1, -1))
        # The first offset rounds to an integer, and the second makes each byte its digit plus 128.
        level = weight.to(tl.float64) * density + tl.full((), 3 * 2**51 + 0x808080, tl.float64)
        digits = level.to(tl.int64, bitcast=True).to(tl.int32) ^ 0x808080
        pointers = grid.digits + own.to(tl.int64) * length + (first + inner)
        for plane in tl.static_range(3):
            tl.store(pointers, (digits >> 16 - 8 * plane).to(tl.int8), first + inner < length)
            pointers += grid.plane_stride
        first += depth
    is_fine = (tl.sum(surplus, 1, keep_dims=True) >= 0) | (peak <= safe_peak)
    fits = (usable & is_fine) | (peak == 0)
    tl.store(grid.steps + own, tl.where(fits, step, -1.0))


@triton.jit
def _add_digits(sums: tl.tuple, left: tl.tensor, right: tl.tensor, stride: tl.tensor) -> tl.tuple:
    high, middle, low = sums
    values = tl.load(left)
    high = tl.dot(values, tl.load(right), high, out_dtype=tl.int32)
    middle = tl.dot(values, tl.load(right + stride), middle, out_dtype=tl.int32)
    return high, middle, tl.dot(values, tl.load(right + stride + stride), low, out_dtype=tl.int32)


@triton.jit
def _on_grid(product: BitProduct, tile: Place, across: tl.tensor) -> tl.tensor:
    """Return the fields in steps. Offsets within a tile are 32-bit."""
    height: tl.constexpr = tile.rows.shape[0]
    width: tl.constexpr = tile.units.shape[1]
    row, column = tile_of(across)
    inputs = product.grid.inputs
    length, stride = product.bits.length, product.grid.plane_stride
    left = product.bits.data + row.to(tl.int64) * height * length
    right = product.grid.digits + column.to(tl.int64) * width * length
    inner = tl.arange(0, product.depth)
    in_left = tl.arange(0, height)[:, None] * length + inner[None, :]
    in_right = tl.arange(0, width)[None, :] * length + inner[:, None]
    zeros = tl.zeros((height, width), tl.int32)
    sums = zeros, zeros, zeros
    if INTERPRETED:
        done = tl.zeros((), tl.int32)
        while done < inputs:
            sums = _add_digits(sums, left + done + in_left, right + done + in_right, stride)
            done += product.depth
    else:
        for done in tl.range(0, inputs, product.depth, num_stages=product.stages):
            sums = _add_digits(sums, left + done + in_left, right + done + in_right, stride)
    high, middle, low = sums
    return tl.fma(
        high.to(tl.float32), 65536.0, tl.fma(middle.to(tl.float32), 256.0, low.to(tl.float32))
    )


@triton.jit
def _off_grid(
    bits: Bits, grid: Grid, weight: Operand, given: Operand, is_given: tl.tensor, tile: Place
) -> tl.tensor:
    """Split the caller's weights in registers."""
    zeros = tl.zeros((tile.rows.shape[0], tile.units.shape[1]), tl.float32)
    sums, first = (zeros, zeros), tl.zeros((), tl.int32)
    while first < grid.inputs:
        inputs = first + tl.arange(0, 16)
        left = tl.load(bits.data + tile.rows.to(tl.int64) * bits.length + inputs[None, :])
        left = left.to(tl.float32)
        if given.data is not None:
            place = Place(tile.rows, inputs[None, :], tile.n_rows, grid.inputs)
            left = tl.where(is_given, read(given, place, 0.0), left)
        right = read(weight, Place(inputs[:, None], tile.units, grid.inputs, tile.n_units), 0.0)
        sums = add_product(left, right, sums, 3)
        first += 16
    return total_of(sums, 3)


@triton.jit
def bit_fields(product: BitProduct, tile: Place, across: tl.tensor) -> tl.tensor:
    """Return this program's tile of a product."""
    # Past a branch, Triton 3.6 forgets the constants in a tuple within a tuple.
    bits, grid, weight, given = product.bits, product.grid, product.weight, product.given
    steps, is_given = tl.load(grid.steps + tile.units), tl.load(product.fractional) != 0
    is_sound = tl.load(bits.spoiled) == 0
    if is_given | (tl.min(steps) < 0):
        fields = units.require(is_sound, _off_grid(bits, grid, weight, given, is_given, tile))
    else:
        fields = _on_grid(product, tile, across) * units.require(is_sound, steps)
    return fields
