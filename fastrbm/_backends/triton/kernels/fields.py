"""A layer's fields: products with what its neighbours send, and the rows that indices pick."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastrbm._backends.operands import ABSENT, Operand
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.digits import BitProduct, bit_fields
from fastrbm._backends.triton.kernels.places import Place, locate, read, write
from fastrbm._backends.triton.kernels.terms import INTERPRETED, Product, add_span, widen


class Ends(NamedTuple):
    """`operands.held_ends` of a layer with so many columns, and so many units to a column."""

    counts: tl.tensor = None
    columns: int | None = None
    categories: int | None = None


class Part(NamedTuple):
    """A product. With ``ends``, it has a held part, and a free one between them."""

    product: Product
    ends: Ends = Ends()


class Gather(NamedTuple):
    """Contiguous int64 (rows, sites) indices, and a table with a row for each unit of the sites.

    With ``held``, it has a held part and a free one.
    """

    indices: Tensor
    table: Operand
    sites: int
    categories: int
    held: Operand = ABSENT


class Sources(NamedTuple):
    """What a layer's fields are the sum of. ``fields`` is padded to whole tiles.

    Triton 3.6 cannot call `len` on a tuple with None inside it, so kernels call `__len__`.
    """

    fields: Tensor | None = None
    parts: tuple[Part, ...] = ()
    gathers: tuple[Gather, ...] = ()
    bit_parts: tuple[BitProduct, ...] = ()


@triton.jit
def _picked_row(gather: Gather, place: Place, site: tl.tensor, held: tl.constexpr) -> tl.tensor:
    own = gather.indices + place.rows.to(tl.int64) * gather.sites
    index = tl.load(own + site, place.rows < place.n_rows, 0)
    good = (index >= 0) & (index < gather.categories)
    unit = site * gather.categories + tl.where(good, index, 0)
    table, real = gather.table, place.units < place.n_units
    pointers = table.data + unit * table.row_stride + place.units.to(tl.int64) * table.unit_stride
    row = units.require(good, tl.where(real, widen(tl.load(pointers, real)), 0.0))
    if gather.held.data is not None:
        column = Place(place.rows, site + tl.zeros((1,), tl.int32), place.n_rows, gather.sites)
        row = tl.where((read(gather.held, column, 0.0) != 0) == held, row, 0.0)
    return row


@triton.jit
def gathered(gathers: tl.tuple, place: Place, held: tl.constexpr) -> tl.tensor:
    """Sum the rows that the free sites pick, or else the held ones. A bad index gives NaN."""
    total = tl.zeros_like(place.rows + place.units).to(tl.float32)
    # A small tile has the registers to wait for several rows at once.
    at_once: tl.constexpr = 4 if total.numel <= 512 else 1
    for i in tl.static_range(tl.constexpr(gathers.__len__())):
        if INTERPRETED:
            site = tl.zeros((), tl.int32)
            while site < gathers[i].sites:
                total += _picked_row(gathers[i], place, site, held)
                site += 1
        else:
            for site in tl.range(0, gathers[i].sites, num_stages=1, loop_unroll_factor=at_once):
                total += _picked_row(gathers[i], place, site, held)
    return total


@triton.jit
def _free_span(ends: Ends, depth: tl.constexpr) -> tl.tuple:
    """Return the units from the first tile that has a free one to the last such tile."""
    front, back = tl.load(ends.counts).to(tl.int32), tl.load(ends.counts + 1).to(tl.int32)
    begin = front * ends.categories // depth
    end = ((ends.columns - back) * ends.categories + (depth - 1)) // depth
    return begin * depth, tl.maximum(begin, end) * depth


@triton.jit
def summed(
    sources: Sources,
    tile: Place,
    across: tl.tensor,
    terms: tl.tensor,
    depth: tl.constexpr,
    held: tl.constexpr,
) -> tl.tensor:
    """Return this program's tile of the free parts of ``sources``, or else of the held parts."""
    width: tl.constexpr = tile.units.shape[1]
    total = tl.zeros((tile.rows.shape[0], width), tl.float32)
    for i in tl.static_range(tl.constexpr(sources.bit_parts.__len__())):
        total += bit_fields(sources.bit_parts[i], tile, across)
    for i in tl.static_range(tl.constexpr(sources.parts.__len__())):
        product = sources.parts[i].product
        if sources.parts[i].ends.counts is None:
            total = add_span(total, product, 0, product.depth, across, terms, depth)
        else:
            begin, end = _free_span(sources.parts[i].ends, depth)
            if held:
                total = add_span(total, product, 0, begin, across, terms, depth)
                total = add_span(total, product, end, product.depth, across, terms, depth)
            else:
                total = add_span(total, product, begin, end, across, terms, depth)
    if sources.gathers.__len__() > 0:
        # The tables are padded to whole tiles, so their rows are read in vectors.
        padded = Place(tile.rows, tile.units, tile.n_rows, across * width)
        total += gathered(sources.gathers, padded, held)
    if sources.fields is not None:
        total += tl.load(sources.fields + tile.rows.to(tl.int64) * (across * width) + tile.units)
    return total


@triton.jit
def terms_unless_held(held: Operand, tile: Place, terms: tl.tensor) -> tl.tensor:
    """Inference often holds all the visibles, and a tile that is held needs no product."""
    if held.data is not None:
        terms = tl.where(tl.min(read(held, tile, 1.0)) == 0, terms, 0)
    return terms


@triton.jit(do_not_specialize=["step", "n_rows", "n_columns", "across", "categories", "terms"])
def form_fields(
    step: tl.int64,
    n_rows: tl.int32,
    n_columns: tl.int32,
    across: tl.int32,
    categories: tl.int32,
    terms: tl.int32,
    sources: Sources,
    unwanted: Operand,
    fields: tl.tensor,
    held: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Store `summed` fields. Those of the columns that are ``unwanted`` may lack their products."""
    tile = locate(n_rows, n_columns * categories, across, height, width)
    columns = Place(tile.rows, tile.units // categories, n_rows, n_columns)
    sums = summed(sources, tile, across, terms_unless_held(unwanted, columns, terms), depth, held)
    tl.store(fields + tile.rows.to(tl.int64) * (across * width) + tile.units, sums)


@triton.jit(do_not_specialize=["n_rows", "n_units", "across"])
def gather_rows(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    gathers: tl.tuple,
    out: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    place = locate(n_rows, n_units, across, height, width)
    write(out, place, gathered(gathers, place, False))
