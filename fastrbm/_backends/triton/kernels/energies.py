"""The energy and the free energy, and their first derivatives."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastrbm._backends.operands import Operand, Parameters
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.places import (
    Place,
    add_row_sums,
    inside,
    locate,
    read,
    row_sums,
    strip_at,
    strip_of,
    write,
)
from fastrbm._backends.triton.kernels.terms import multiply, tile_of

SIZES = ["n_rows", "n_units", "across", "terms"]


class Derivative(NamedTuple):
    """Goes to (rows, units), or if all rows share the tensor, to a sum for each tile of rows."""

    by_row: Tensor | None
    by_tile: Tensor | None


@triton.jit(do_not_specialize=[*SIZES, "index"])
def layer_energy(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    terms: tl.int32,
    index: tl.int32,
    products: tl.tuple,
    layer: Parameters,
    state: Operand,
    means: tl.tensor,
    sums: tl.tensor,
    faults: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    """Sum a layer's own energy and its coupling to the one below. Without a state, sum it out."""
    tile = locate(n_rows, n_units, across, height, width)
    fields = multiply(products, across, terms, height, width, depth)
    kind: tl.constexpr = layer.kind
    energies = tl.zeros((height, 1), tl.float64)
    for start in tl.range(0, width, strip, num_stages=1, disable_licm=True):
        place = strip_at(tile, tile_of(across)[1] * width + start, strip)
        own = units.read_units(layer, place)
        input = own.scale * strip_of(fields, start, strip)
        if state.data is None:
            energy = -units.log_partition(own, input, kind)
            if means is not None:
                write(means, place, units.mean(own, input, kind))
        else:
            x = read(state, place, 0.0)
            energy = units.energy(own, x, kind) - input * x
        energies += row_sums(place, energy)
        units.report_units(faults, units.VARIANCE, index, own, kind)
    add_row_sums(sums, across, tile, energies, None)


@triton.jit(do_not_specialize=["n_rows", "parts"])
def add_parts(
    n_rows: tl.int32, parts: tl.int32, sums: tl.tensor, out: tl.tensor, height: tl.constexpr
) -> None:
    """Add up float64 (parts, rows) sums, and round them to float32."""
    rows = tl.program_id(0) * height + tl.arange(0, height)
    total, pointers = tl.zeros((height,), tl.float64), sums + rows
    while parts > 0:
        total += tl.load(pointers, rows < n_rows, 0.0)
        pointers += n_rows
        parts -= 1
    tl.store(out + rows, total.to(tl.float32), rows < n_rows)


@triton.jit
def _give(derivative: Derivative, place: Place, row_tile: tl.tensor, x: tl.tensor) -> None:
    if derivative.by_row is not None:
        write(derivative.by_row, place, x)
    if derivative.by_tile is not None:
        total = tl.sum(tl.where(inside(place), x, 0.0), 0, keep_dims=True)
        pointers = derivative.by_tile + row_tile.to(tl.int64) * place.n_units + place.units
        tl.store(pointers, total, place.units < place.n_units)


@triton.jit(do_not_specialize=SIZES)
def layer_gradients(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    terms: tl.int32,
    products: tl.tuple,
    layer: Parameters,
    state: Operand,
    grad: Operand,
    of_state: Derivative,
    of_own: tl.tuple,
    of_scale: Derivative,
    odd: tl.constexpr,
    summed_out: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    """Give the derivatives of Σ grad * E in a layer. Odd layers have sent ``-grad`` along."""
    tile = locate(n_rows, n_units, across, height, width)
    row_tile = tile_of(across)[0]
    kind: tl.constexpr = layer.kind
    if products is not None:
        fields = multiply(products, across, terms, height, width, depth)
    for start in tl.range(0, width, strip, num_stages=1, disable_licm=True):
        place = strip_at(tile, tile_of(across)[1] * width + start, strip)
        field = 0.0 if products is None else strip_of(fields, start, strip)
        own, x, outer = (
            units.read_units(layer, place),
            read(state, place, 0.0),
            -read(grad, place, 0.0),
        )
        statistics = units.statistics(own, x, own.scale * field, kind, summed_out)
        for i in tl.static_range(len(statistics)):
            _give(of_own[i], place, row_tile, outer * statistics[i])
        if odd:
            field = outer * field
        _give(of_state, place, row_tile, own.scale * field - outer * units.slope(own, x, kind))
        _give(of_scale, place, row_tile, x * field)


@triton.jit(do_not_specialize=SIZES)
def weight_gradient(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    terms: tl.int32,
    products: tl.tuple,
    out: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    place = locate(n_rows, n_units, across, height, width)
    total = multiply(products, across, terms, height, width, depth)
    # Each value needs an address and a mask of its own, so the tile goes in strips.
    for start in tl.range(0, width, 16, num_stages=1, disable_licm=True):
        strip = strip_at(place, tile_of(across)[1] * width + start, 16)
        write(out, strip, strip_of(total, start, 16))
