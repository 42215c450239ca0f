"""Turning weights and given states into planes."""

import triton
import triton.language as tl

from fastrbm._backends.operands import Operand, Parameters
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.annealing import Annealing, beta_at
from fastrbm._backends.triton.kernels.digits import Bits, note_spoiled, store_bits
from fastrbm._backends.triton.kernels.places import add_row_sums, inside, locate, read, row_sums
from fastrbm._backends.triton.kernels.terms import Planes, store_terms

SIZES = ["n_rows", "n_units", "across"]


@triton.jit(do_not_specialize=SIZES)
def pack_matrix(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    matrix: Operand,
    unit_factor: Operand,
    grad: Operand,
    planes: Planes,
    count: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Store ``count`` terms of a matrix, times ``unit_factor`` and ``-grad`` if present."""
    place = locate(n_rows, n_units, across, height, width)
    x = read(matrix, place, 0.0)
    if unit_factor.data is not None:
        x = x * read(unit_factor, place, 0.0)
    if grad.data is not None:
        x = x * -read(grad, place, 0.0)
    store_terms(planes, place.rows, place.units, tl.where(inside(place), x, 0.0), count)


@triton.jit(do_not_specialize=[*SIZES, "index"])
def pack_start(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    index: tl.int32,
    state: Operand,
    layer: Parameters,
    annealing: Annealing,
    planes: Planes,
    faults: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Check an even layer's start, and store what it sends at the first β, if there is a base."""
    place = locate(n_rows, n_units, across, height, width)
    kind: tl.constexpr = layer.kind
    x = units.checked_state(read(state, place, 0.0), kind)
    units.report(faults, units.STATE, index, x)
    own = units.read_units(layer, place)
    if annealing.betas is not None:
        base, beta = units.read_units(annealing.base, place), beta_at(annealing, place, 0, 0)
        own = units.tempered(own, base, beta, kind, False)
    store_terms(planes, place.rows, place.units, tl.where(inside(place), own.scale * x, 0.0), 3)


@triton.jit(do_not_specialize=[*SIZES, "index"])
def pack_bits(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    index: tl.int32,
    state: Operand,
    kind: tl.constexpr,
    bits: Bits,
    fractional: tl.tensor,
    faults: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Do the same for a layer that sends bits, and note if its start holds other values."""
    place = locate(n_rows, n_units, across, height, width)
    x = units.checked_state(read(state, place, 1.0), kind)
    units.report(faults, units.STATE, index, x)
    off: tl.constexpr = -1 if kind == units.SPIN else 0
    if tl.min(((x == 1) | (x == off)).to(tl.int32)) == 0:
        tl.store(fractional, 1)
    store_bits(bits, place, x, kind)
    note_spoiled(bits, x)


@triton.jit(do_not_specialize=SIZES)
def pack_visible(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    state: Operand,
    layer: Parameters,
    planes: Planes,
    sums: tl.tensor,
    faults: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Store what the lowest layer sends, and its share of an energy."""
    place = locate(n_rows, n_units, across, height, width)
    kind: tl.constexpr = layer.kind
    x, own = read(state, place, 0.0), units.read_units(layer, place)
    units.report_units(faults, units.VARIANCE, 0, own, kind)
    store_terms(planes, place.rows, place.units, tl.where(inside(place), own.scale * x, 0.0), 3)
    add_row_sums(sums, across, place, row_sums(place, units.energy(own, x, kind)), None)
