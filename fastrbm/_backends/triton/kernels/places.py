"""Where a program works, and reading and writing there."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm._backends.operands import Operand
from fastrbm._backends.triton.kernels.terms import tile_of, widen


class Place(NamedTuple):
    """A column of rows and a row of units, and the sizes beyond which they are padding."""

    rows: tl.tensor
    units: tl.tensor
    n_rows: tl.tensor
    n_units: tl.tensor


@triton.jit
def locate(
    n_rows: tl.tensor,
    n_units: tl.tensor,
    across: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> Place:
    row, column = tile_of(across)
    rows = row * height + tl.arange(0, height)[:, None]
    units = column * width + tl.arange(0, width)[None, :]
    return Place(rows, units, n_rows, n_units)


@triton.jit
def inside(place: Place) -> tl.tensor:
    return (place.rows < place.n_rows) & (place.units < place.n_units)


@triton.jit
def load(operand: Operand, place: Place) -> tl.tuple:
    """Return values in their own dtype, and the mask outside which they are undefined."""
    pointers = operand.data + place.units.to(tl.int64) * operand.unit_stride
    mask = place.units < place.n_units
    if operand.row_stride is not None:
        if operand.period is None:
            pointers += place.rows.to(tl.int64) * operand.row_stride
        else:
            outer = (place.rows // operand.period).to(tl.int64) * operand.outer_stride
            pointers += outer + (place.rows % operand.period).to(tl.int64) * operand.row_stride
        mask &= place.rows < place.n_rows
    return tl.load(pointers, mask), mask


@triton.jit
def read(operand: Operand, place: Place, padding: tl.constexpr) -> tl.tensor:
    """Return float32 values: a single row of them, if all rows share it."""
    values, mask = load(operand, place)
    return tl.where(mask, widen(values), padding)


@triton.jit
def write(out: tl.tensor, place: Place, x: tl.tensor) -> None:
    """Store to a contiguous (rows, units) tensor."""
    tl.store(out + place.rows.to(tl.int64) * place.n_units + place.units, x, inside(place))


@triton.jit
def row_sums(place: Place, x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(inside(place), x, 0.0).to(tl.float64), 1, keep_dims=True)


@triton.jit
def add_row_sums(
    sums: tl.tensor, across: tl.tensor, place: Place, total: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """Add to this program's own part of float64 (across, rows) sums, and return the new totals.

    The first step, or a call without steps, overwrites them. Atomic additions would need no parts,
    but their order would change the last bits.
    """
    pointers = sums + tile_of(across)[1].to(tl.int64) * place.n_rows + place.rows
    if step is not None:
        total += tl.load(pointers, place.rows < tl.where(step == 0, 0, place.n_rows), 0.0)
    tl.store(pointers, total, place.rows < place.n_rows)
    return total


@triton.jit
def strips(x: tl.tensor, width: tl.constexpr) -> tl.tuple:
    """Cut a tile into strips of ``width`` columns. This only renames registers."""
    if x.shape[1] > width:
        left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        parts = strips(left, width) + strips(right, width)
    else:
        parts = (x,)
    return parts


@triton.jit
def strip_of(x: tl.tensor, start: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Return the strip of a tile from a column that is known only at run time.

    A loop over such strips needs far fewer registers, and less code, than a whole tile at once.
    """
    parts = strips(x, width)
    strip = parts[0]
    for i in tl.static_range(1, len(parts)):
        strip = tl.where(start == i * width, parts[i], strip)
    return strip


@triton.jit
def strip_at(tile: Place, first_unit: tl.tensor, width: tl.constexpr) -> Place:
    return Place(tile.rows, first_unit + tl.arange(0, width)[None, :], tile.n_rows, tile.n_units)
