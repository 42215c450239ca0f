"""The kernels of a model with a categorical layer: see fastrbm/_backends/stepwise.py."""

import triton
import triton.language as tl

from fastrbm._backends.operands import Operand
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.noise import noise
from fastrbm._backends.triton.kernels.places import inside, locate, write

SIZES = ["n_rows", "n_units", "across", "categories"]


@triton.jit(do_not_specialize=[*SIZES, "sites"])
def gather_rows(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    categories: tl.int32,
    sites: tl.int32,
    indices: tl.tensor,
    weight: Operand,
    out: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    place = locate(n_rows, n_units, across, height, width)
    columns = weight.data + place.units.to(tl.int64) * weight.unit_stride
    total, site = tl.zeros((height, width), tl.float32), tl.zeros((), tl.int64)
    while site < sites:
        index = tl.load(indices + place.rows.to(tl.int64) * sites + site, place.rows < n_rows, 0)
        good = (index >= 0) & (index < categories)
        row = site * categories + tl.where(good, index, 0)
        total += units.require(good, tl.load(columns + row * weight.row_stride, inside(place), 0.0))
        site += 1
    write(out, place, total)


@triton.jit
def _pick(logits: tl.tensor, mask: tl.tensor, categories: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """The sums run in order, so that a category without mass cannot be picked by their rounding."""
    most, category = tl.load(logits, mask, 0.0), tl.zeros((), tl.int32)
    while category < categories:
        most = tl.maximum(most, tl.load(logits + category, mask, 0.0))
        category += 1
    total, category = tl.zeros(most.shape, tl.float32), tl.zeros((), tl.int32)
    while category < categories:
        total += tl.exp(tl.load(logits + category, mask, 0.0) - most)
        category += 1
    share = (bits + 0.5) * 2.0**-24 * total
    total, category = tl.zeros(most.shape, tl.float32), tl.zeros((), tl.int32)
    index = tl.zeros(most.shape, tl.int32)
    while category < categories:
        total += tl.exp(tl.load(logits + category, mask, 0.0) - most)
        index += (total < share).to(tl.int32)
        category += 1
    return tl.where(share == share, index, -1).to(tl.int64)


@triton.jit(do_not_specialize=[*SIZES, "offset"])
def draw(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    categories: tl.int32,
    offset: tl.int64,
    logits: tl.tensor,
    key: tl.tensor,
    out: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """``n_units`` counts the columns of ``out``."""
    place = locate(n_rows, n_units, across, height, width)
    first_unit = tl.program_id(0) % across * width
    bits = noise(tl.load(key), tl.load(key + 1) + offset, place.rows, first_unit, width, False)
    own = logits + (place.rows.to(tl.int64) * n_units + place.units) * categories
    if out.dtype.element_ty == tl.int64:
        write(out, place, _pick(own, inside(place), categories, bits))
    else:
        write(out, place, units.fire(tl.load(own, inside(place), 0.0), bits))
