"""Float32 products on the bfloat16 tensor cores.

A float32 value is the sum of three bfloat16 terms, each about 2^-8 of the one before, and 0 or 1
needs only the first. A matrix is stored as one plane for each term, and a product is the sum of the
products of planes whose orders add up to less than ``terms``.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# The interpreter holds bfloat16 as integers, and gets its casts and products wrong.
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


class Planes(NamedTuple):
    """A matrix, padded with zeros to whole tiles. ``top`` holds the last plane that is not zero."""

    data: Tensor
    top: Tensor
    plane_stride: int
    row_stride: int
    column_stride: int

    def transposed(self) -> "Planes":
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)


class Product(NamedTuple):
    left: Planes
    right: Planes
    depth: int


@triton.jit
def tile_of(across: tl.tensor) -> tl.tuple:
    """Return this program's row and column of tiles, of which each row has ``across``.

    Programs go down bands of 8 rows, so that those which run together share their inputs in L2.
    """
    program = tl.program_id(0)
    top = program // across // 8 * 8
    band, within = tl.minimum(tl.num_programs(0) // across - top, 8), program - top * across
    return top + within % band, within // band


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        term = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        term = x.to(tl.bfloat16)
    return term


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(x) if dtype == tl.bfloat16 else x.to(dtype)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = widen(left), widen(right)
    return tl.dot(left, right, total)


@triton.jit
def add_product(left: tl.tensor, right: tl.tensor, sums: tl.tuple, terms: tl.constexpr) -> tl.tuple:
    """Multiply two tiles of one dtype, splitting float32 in registers.

    Tensor cores truncate their sums, so the small products go to a second one.
    """
    large, small = sums
    if left.dtype == tl.float32:
        left_0, right_0 = narrow(left), narrow(right)
        if terms > 1:
            left, right = left - widen(left_0), right - widen(right_0)
            left_1, right_1 = narrow(left), narrow(right)
            if terms > 2:
                small = dot(narrow(left - widen(left_1)), right_0, small)
                small = dot(left_0, narrow(right - widen(right_1)), small)
                small = dot(left_1, right_1, small)
            small = dot(left_0, right_1, dot(left_1, right_0, small))
        large = dot(left_0, right_0, large)
    else:
        large = dot(left, right, large)
    return large, small


@triton.jit
def total_of(sums: tl.tuple, terms: tl.constexpr) -> tl.tensor:
    large, small = sums
    if terms > 1:
        # The later terms of an infinite factor are NaN.
        large += tl.where(large - large == 0, small, 0.0)
    return large


@triton.jit
def store_terms(
    planes: Planes,
    rows: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    count: tl.constexpr,
    mask: tl.tensor = None,
) -> None:
    pointers = planes.data + rows.to(tl.int64) * planes.row_stride + columns
    for order in tl.static_range(count):
        term = narrow(x)
        tl.store(pointers, term, mask)
        if order + 1 < count:
            x -= widen(term)
            pointers += planes.plane_stride
            if order == 0:  # noqa: SIM102
                if tl.max((x != 0).to(tl.int32)) > 0:
                    tl.store(planes.top, count - 1)


@triton.jit
def _load_terms(pointers: tl.tensor, plane_stride: tl.tensor, top: tl.tensor) -> tl.tuple:
    zeros = tl.zeros(pointers.shape, tl.bfloat16)
    if INTERPRETED:  # It broadcasts a comparison of scalars as integers, which cannot be a mask.
        top += tl.zeros(pointers.shape, tl.int32)
    second = tl.load(pointers + plane_stride, top > 0, zeros)
    return (
        tl.load(pointers),
        second,
        tl.load(pointers + plane_stride + plane_stride, top > 1, zeros),
    )


@triton.jit
def _add_terms(sums: tl.tuple, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """Each product has its own sums, from the smallest, or it would wait for the one before."""
    small = (
        dot(left[2], right[0], sums[0]),
        dot(left[1], right[1], sums[1]),
        dot(left[0], right[2], sums[2]),
    )
    middle = dot(left[1], right[0], sums[3]), dot(left[0], right[1], sums[4])
    return small + middle + (dot(left[0], right[0], sums[5]),)


@triton.jit
def add_span(
    total: tl.tensor,
    product: Product,
    begin: tl.tensor,
    end: tl.tensor,
    across: tl.tensor,
    terms: tl.tensor,
    depth: tl.constexpr,
) -> tl.tensor:
    """Add this program's tile of a product, over the inputs from ``begin`` to ``end``.

    Both are multiples of ``depth``. Offsets within a tile are 32-bit.
    """
    height: tl.constexpr = total.shape[0]
    width: tl.constexpr = total.shape[1]
    left, right = product.left, product.right
    first_row = tile_of(across)[0].to(tl.int64) * height
    first_column = tile_of(across)[1].to(tl.int64) * width
    first_input = tl.zeros((), tl.int64) + begin
    rows, columns, inner = tl.arange(0, height), tl.arange(0, width), tl.arange(0, depth)
    in_left = rows[:, None] * left.row_stride + inner[None, :] * left.column_stride
    in_right = inner[:, None] * right.row_stride + columns[None, :] * right.column_stride
    a = left.data + first_row * left.row_stride + first_input * left.column_stride
    b = right.data + first_input * right.row_stride + first_column * right.column_stride
    a_step, b_step = depth * left.column_stride, depth * right.row_stride
    left_top = tl.minimum(tl.load(left.top), terms - 1)
    right_top = tl.minimum(tl.load(right.top), terms - 1)
    # Only a `for` is pipelined, and with NumPy 2.4 the interpreter of Triton 3.6 cannot run one to
    # a bound that is not constant.
    if width == 16:
        # So narrow a tile spends its time on the steps of the loop, and has room for all its terms.
        zeros = tl.zeros_like(total)
        sums, end = (zeros, zeros, zeros, zeros, zeros, total), tl.where(terms > 0, end, begin)
        if INTERPRETED:
            while first_input < end:
                x = _load_terms(a + in_left, left.plane_stride, left_top)
                sums = _add_terms(sums, x, _load_terms(b + in_right, right.plane_stride, right_top))
                a, b, first_input = a + a_step, b + b_step, first_input + depth
        else:
            for _ in range(begin, end, depth):
                x = _load_terms(a + in_left, left.plane_stride, left_top)
                sums = _add_terms(sums, x, _load_terms(b + in_right, right.plane_stride, right_top))
                a, b = a + a_step, b + b_step
        total = sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5]
    else:
        # Tensor cores truncate their sums, so the small terms go first.
        while left_top >= 0:
            right_order = tl.minimum(right_top, terms - 1 - left_top)
            while right_order >= 0:
                x = a + left_top.to(tl.int64) * left.plane_stride
                y = b + right_order.to(tl.int64) * right.plane_stride
                if INTERPRETED:
                    done = first_input
                    while done < end:
                        total = dot(tl.load(x + in_left), tl.load(y + in_right), total)
                        x, y, done = x + a_step, y + b_step, done + depth
                else:
                    for _ in range(begin, end, depth):
                        total = dot(tl.load(x + in_left), tl.load(y + in_right), total)
                        x, y = x + a_step, y + b_step
                right_order -= 1
            left_top -= 1
    return total


@triton.jit
def multiply(
    products: tl.tuple,
    across: tl.tensor,
    terms: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> tl.tensor:
    """Return this program's tile of the sum of ``products``."""
    total = tl.zeros((height, width), tl.float32)
    for index in tl.static_range(len(products)):
        total = add_span(total, products[index], 0, products[index].depth, across, terms, depth)
    return total
