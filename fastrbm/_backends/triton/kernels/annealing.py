"""Units between the base and the model, and the change of log-mass from one β to another."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastrbm._backends.operands import Parameters
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.places import Place, add_row_sums


class Annealing(NamedTuple):
    """``betas`` has one for each step, or with ``slots`` each row's own and then its partner's.

    A replica stays in its row. Its slot is the row of the rung that it stands on.
    """

    base: Parameters = Parameters()
    betas: Tensor | None = None
    sums: Tensor | None = None
    slots: Tensor | None = None


class Tilted(NamedTuple):
    units: units.Units
    input: tl.tensor


@triton.jit
def in_slots(annealing: Annealing, place: Place) -> Place:
    """Return the place that numbers these rows' random draws and their sums."""
    rows = place.rows
    if annealing.slots is not None:
        real = rows < place.n_rows
        rows = tl.where(real, tl.load(annealing.slots + rows, real), rows)
    return Place(rows, place.units, place.n_rows, place.n_units)


@triton.jit
def beta_at(annealing: Annealing, place: Place, step: tl.tensor, after: tl.constexpr) -> tl.tensor:
    """Return the β that a step starts from, or else the one that it weighs."""
    if annealing.slots is None:
        beta = tl.load(annealing.betas + (step + after) + tl.zeros((1, 1), tl.int32))
        beta = units.require((beta >= 0) & (beta <= 1), beta)
    else:
        pointers = annealing.betas + (2 * place.rows.to(tl.int64) + after)
        beta = tl.load(pointers, place.rows < place.n_rows, 0.0)
    return beta


@triton.jit
def tilted(
    own: units.Units,
    base: units.Units,
    beta: tl.tensor,
    field: tl.tensor,
    kind: tl.constexpr,
    odd: tl.constexpr,
) -> Tilted:
    now = units.tempered(own, base, beta, kind, odd)
    return Tilted(now, beta * (now.scale * field))


@triton.jit
def gain(
    old: Tilted,
    new: Tilted,
    x: tl.tensor,
    held: tl.tensor,
    kind: tl.constexpr,
    odd: tl.constexpr,
) -> tl.tensor:
    """A free unit of an even layer is summed out, and its ``x`` is not used."""
    if odd or held is not None:
        kept = units.energy(old.units, x, kind) - units.energy(new.units, x, kind)
    if odd:
        change = kept
    else:
        change = units.log_partition(new.units, new.input, kind)
        change -= units.log_partition(old.units, old.input, kind)
        if held is not None:
            change = tl.where(held, kept + (new.input - old.input) * x, change)
    return change


@triton.jit
def record_gains(
    annealing: Annealing,
    across: tl.tensor,
    tile: Place,
    changes: tl.tensor,
    step: tl.tensor,
    last_step: tl.tensor,
    faults: tl.tensor,
) -> None:
    """Store a tile's share of each replica's gain, or else add that of each chain to its sum."""
    if annealing.slots is not None:
        add_row_sums(annealing.sums, across, in_slots(annealing, tile), changes, None)
    else:
        total = add_row_sums(annealing.sums, across, tile, changes, step)
        if step == last_step:
            units.report(faults, units.RESULT, 0, total)
        both = beta_at(annealing, tile, step, 0) + beta_at(annealing, tile, step, 1)
        units.report(faults, units.BETAS, 0, both)
