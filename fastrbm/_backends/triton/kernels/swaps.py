"""Swaps between neighbouring rungs, as in fastrbm/_backends/swaps.py."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastrbm._backends import swaps
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.noise import philox

UP, DOWN = tl.constexpr(swaps.UP), tl.constexpr(swaps.DOWN)

# The partial sums of a gain that are read at once.
PARTS = tl.constexpr(16)


class Replicas(NamedTuple):
    """For the replica in each row: its slot, its own and its partner's β, and its heading."""

    slots: Tensor
    betas: Tensor
    headings: Tensor


class Records(NamedTuple):
    """By slot: the results of tempering, and the row whose replica stands there."""

    accepted: Tensor
    headings: Tensor
    round_trips: Tensor
    rows: Tensor


@triton.jit
def _is_tried(rung: tl.tensor, parity: tl.tensor) -> tl.tensor:
    return ((rung + parity) & 1) == 0


@triton.jit
def _partner(
    slot: tl.tensor, parity: tl.tensor, n_rows: tl.tensor, n_chains: tl.tensor
) -> tl.tensor:
    above = tl.where(slot < n_rows - n_chains, n_chains, 0)
    below = tl.where(slot < n_chains, 0, n_chains)
    return slot + tl.where(_is_tried(slot // n_chains, parity), above, -below)


@triton.jit
def _accepts(
    log_ratio: tl.tensor, seed: tl.tensor, position: tl.tensor, lower: tl.tensor
) -> tl.tensor:
    """Apply Metropolis's rule to the pairs whose lower rungs have these rows."""
    word = philox(seed, position, tl.zeros_like(lower), lower)[0]
    return tl.log((word.to(tl.float64) + 0.5) * 2.0**-32) < log_ratio


@triton.jit
def _beta(betas: tl.tensor, slot: tl.tensor, n_rows: tl.tensor, n_chains: tl.tensor) -> tl.tuple:
    """Return a slot's β, and that again. Bad values are NaN: one out of range, or of order too."""
    top = slot >= n_rows - n_chains
    beta = tl.load(betas + slot // n_chains)
    beta = units.require((beta >= 0) & (beta <= 1), beta)
    ascends = tl.where(top, beta == 1, beta <= tl.load(betas + slot // n_chains + 1, ~top, 1.0))
    return beta, units.require(ascends, beta)


@triton.jit
def _seat(
    replicas: Replicas,
    rows: tl.tensor,
    slot: tl.tensor,
    heading: tl.tensor,
    betas: tl.tensor,
    parity: tl.tensor,
    n_rows: tl.tensor,
    n_chains: tl.tensor,
) -> None:
    """Put replicas in their slots, ready for a round of this parity."""
    real, partner = rows < n_rows, _partner(slot, parity, n_rows, n_chains)
    tl.store(replicas.slots + rows, slot, real)
    tl.store(replicas.headings + rows, heading, real)
    pair = replicas.betas + 2 * rows.to(tl.int64)
    tl.store(pair, _beta(betas, slot, n_rows, n_chains)[1], real)
    tl.store(pair + 1, _beta(betas, partner, n_rows, n_chains)[1], real)


@triton.jit(do_not_specialize=["n_rows", "n_chains"])
def start_swaps(
    n_rows: tl.int32,
    n_chains: tl.int32,
    betas: tl.tensor,
    parity: tl.tensor,
    headings: tl.tensor,
    replicas: Replicas,
    records: Records,
    faults: tl.tensor,
    height: tl.constexpr,
) -> None:
    """Check the ladder, put each replica in the slot of its own row, and clear the tallies."""
    rows = tl.program_id(0) * height + tl.arange(0, height)
    slot = tl.minimum(rows, n_rows - 1)
    in_range, in_order = _beta(betas, slot, n_rows, n_chains)
    units.report(faults, units.BETAS, 0, in_range)
    units.report(faults, units.LADDER, 0, in_order)
    _seat(replicas, rows, slot, tl.load(headings + slot), betas, tl.load(parity), n_rows, n_chains)
    tl.store(records.accepted + rows, 0, rows < n_rows - n_chains)
    tl.store(records.round_trips + rows, 0, rows < n_chains)


@triton.jit(do_not_specialize=["step", "n_rows", "n_chains", "n_layers", "n_parts"])
def swap_slots(
    step: tl.int64,
    n_rows: tl.int32,
    n_chains: tl.int32,
    n_layers: tl.int32,
    n_parts: tl.int32,
    gains: tl.tensor,
    key: tl.tensor,
    betas: tl.tensor,
    parity: tl.tensor,
    replicas: Replicas,
    records: Records,
    faults: tl.tensor,
    height: tl.constexpr,
) -> None:
    """Make a round's swaps, from (parts, slots) partial sums of the gains.

    Both replicas of a pair add the same numbers in the same order, and so decide alike.
    """
    rows = tl.program_id(0) * height + tl.arange(0, height)
    real, now = rows < n_rows, tl.load(parity) + step
    slot, heading = tl.load(replicas.slots + rows, real, 0), tl.load(replicas.headings + rows, real)
    partner = _partner(slot, now, n_rows, n_chains)
    sums, first = tl.zeros((height, PARTS), tl.float64), 0
    while first < n_parts:
        parts = first + tl.arange(0, PARTS)[None, :]
        pointers, wanted = gains + parts.to(tl.int64) * n_rows, real[:, None] & (parts < n_parts)
        own = tl.load(pointers + slot[:, None], wanted, 0.0)
        sums += own + tl.load(pointers + partner[:, None], wanted, 0.0)
        first += PARTS
    log_ratio = tl.sum(sums, 1)
    units.report(faults, units.RESULT, 0, log_ratio)
    position = tl.load(key + 1) + step + (n_layers.to(tl.int64) << 48)
    swapped = _accepts(log_ratio, tl.load(key), position, tl.minimum(slot, partner))
    new = tl.where(swapped, partner, slot)

    rose, arrived = real & (new > slot), real & (new < n_chains) & (heading == DOWN)
    accepted = tl.load(records.accepted + slot, rose)
    round_trips = tl.load(records.round_trips + new, arrived)
    heading = tl.where((new >= n_rows - n_chains) & (heading == UP), DOWN, heading)
    heading = tl.where(new < n_chains, UP, heading)
    # Several threads may hold one row, and all must have read it before one overwrites it.
    tl.debug_barrier()
    tl.store(records.accepted + slot, accepted + 1, rose)
    tl.store(records.round_trips + new, round_trips + 1, arrived)
    tl.store(records.headings + new, heading, real)
    tl.store(records.rows + new, rows, real)
    _seat(replicas, rows, new, heading, betas, now + 1, n_rows, n_chains)


@triton.jit(do_not_specialize=["n_pairs", "n_chains"])
def decide_swaps(
    n_pairs: tl.int32,
    n_chains: tl.int32,
    log_ratios: tl.tensor,
    parity: tl.tensor,
    key: tl.tensor,
    swapped: tl.tensor,
    faults: tl.tensor,
    height: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * height + tl.arange(0, height)
    tried = (pairs < n_pairs) & _is_tried(pairs // n_chains, tl.load(parity))
    log_ratio = tl.load(log_ratios + pairs, tried, 0.0)
    units.report(faults, units.LOG_RATIO, 0, tl.where(log_ratio == log_ratio, 0.0, log_ratio))
    accepted = _accepts(log_ratio, tl.load(key), tl.load(key + 1), pairs)
    tl.store(swapped + pairs, (tried & accepted).to(tl.uint8), pairs < n_pairs)


@triton.jit(do_not_specialize=["n_pairs", "n_chains", "n_words"])
def move_rows(
    n_pairs: tl.int64,
    n_chains: tl.int64,
    n_words: tl.int64,
    swapped: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    length: tl.constexpr,
) -> None:
    """Copy rows of ``n_words``, each from its partner's place if they have been swapped."""
    words = tl.program_id(0).to(tl.int64) * length + tl.arange(0, length)
    rows = words // n_words
    real = rows < n_pairs + n_chains
    up = tl.load(swapped + rows, rows < n_pairs, 0).to(tl.int64)
    down = tl.load(swapped + (rows - n_chains), real & (rows >= n_chains), 0).to(tl.int64)
    moved = tl.load(source + (words + (up - down) * n_chains * n_words), real)
    tl.store(target + words, moved, real)
