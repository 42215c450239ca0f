"""Updating a categorical layer from its fields.

A program has rows on its first axis and sites on its second, and goes through their categories in
chunks, on the third. One pass finds each site's total mass, and another draws or normalises.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastrbm._backends.operands import Operand, Parameters
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.annealing import Annealing, beta_at, in_slots, record_gains
from fastrbm._backends.triton.kernels.fields import gathered
from fastrbm._backends.triton.kernels.noise import bits_at
from fastrbm._backends.triton.kernels.places import Place, inside, load, read, row_sums, write
from fastrbm._backends.triton.kernels.sweeps import Clamp
from fastrbm._backends.triton.kernels.terms import Planes, store_terms, tile_of

SIZES = ["n_rows", "n_sites", "across", "categories", "index"]


class Logits(NamedTuple):
    """A layer's bias and fields. With ``gathers``, the first pass stores their sum there."""

    # After a loop, Triton 3.6 has lost the constants of an `Operand` that is next to a tensor.
    layer: Parameters
    fields: Tensor
    row_stride: int
    gathers: tl.tuple


class Mass(NamedTuple):
    """The sum of ``exp(logit)`` over a site's categories so far is ``total * exp(most)``."""

    most: tl.tensor
    total: tl.tensor


@triton.jit
def _locate(
    n_rows: tl.tensor,
    n_sites: tl.tensor,
    across: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> Place:
    row, column = tile_of(across)
    rows = row * height + tl.arange(0, height)[:, None, None]
    sites = column * width + tl.arange(0, width)[None, :, None]
    return Place(rows, sites, n_rows, n_sites)


@triton.jit
def _units_of(sites: Place, category: tl.tensor, categories: tl.tensor) -> Place:
    """Return the place of these categories. To each site, all beyond its own are padding."""
    first = sites.units * categories
    end = tl.where(sites.units < sites.n_units, first + categories, 0)
    return Place(sites.rows, first + category, sites.n_rows, end)


@triton.jit
def _field(logits: Logits, place: Place, first_pass: tl.constexpr) -> tl.tensor:
    pointers = logits.fields + place.rows.to(tl.int64) * logits.row_stride + place.units
    if first_pass and logits.gathers.__len__() > 0:
        field = gathered(logits.gathers, place, False)
        tl.store(pointers, field, inside(place))
    else:
        field = tl.load(pointers, inside(place), 0.0)
    return field


@triton.jit
def _bias(logits: Logits, base: Parameters, place: Place, beta: tl.tensor) -> tl.tensor:
    bias = read(logits.layer.own[0], place, 0.0)
    if base.own.__len__() > 0:
        origin = read(base.own[0], place, 0.0)
        bias = origin + beta * (bias - origin)
    return bias


@triton.jit
def _logit(
    logits: Logits, base: Parameters, place: Place, beta: tl.tensor, field: tl.tensor
) -> tl.tensor:
    logit = _bias(logits, base, place, beta) + beta * field
    return tl.where(place.units < place.n_units, logit, -units.INF)


@triton.jit
def _no_mass(sites: Place) -> Mass:
    zeros = tl.zeros_like(sites.rows + sites.units).to(tl.float32)
    return Mass(zeros - units.INF, zeros)


@triton.jit
def _with(mass: Mass, logit: tl.tensor) -> Mass:
    most = tl.maximum(mass.most, tl.max(logit, 2, keep_dims=True))
    shift = tl.where(most == -units.INF, 0.0, most)
    added = tl.sum(tl.exp(logit - shift), 2, keep_dims=True)
    return Mass(most, mass.total * tl.exp(mass.most - shift) + added)


@triton.jit
def _pick(
    logits: Logits,
    base: Parameters,
    sites: Place,
    categories: tl.tensor,
    beta: tl.tensor,
    mass: Mass,
    bits: tl.tensor,
    chunk: tl.constexpr,
) -> tl.tensor:
    """Return the first category at which the running sum reaches its share, or -1 for NaN.

    The sums are not made in order, so they may rise at a category without mass, or end short of
    the share. Only one with mass is picked, and the last of those at the latest.
    """
    share = (bits + 0.5) * 2.0**-24 * mass.total
    before, start = tl.zeros_like(share), tl.zeros((), tl.int32)
    first, last = tl.zeros(share.shape, tl.int32) + categories, tl.full(share.shape, -1, tl.int32)
    while start < categories:
        category = start + tl.arange(0, chunk)[None, None, :]
        place = _units_of(sites, category, categories)
        own = tl.exp(_logit(logits, base, place, beta, _field(logits, place, False)) - mass.most)
        reached = (before + tl.cumsum(own, 2) >= share) & (own > 0)
        first = tl.minimum(first, tl.min(tl.where(reached, category, first), 2, keep_dims=True))
        last = tl.max(tl.where(own > 0, category, last), 2, keep_dims=True)
        before += tl.sum(own, 2, keep_dims=True)
        start += chunk
    return tl.where(share > 0, tl.minimum(first, last), -1)


@triton.jit
def _indices_at(indices: tl.tensor, sites: Place, wanted: tl.tensor) -> tl.tensor:
    pointers = indices + sites.rows.to(tl.int64) * sites.n_units + sites.units
    return tl.load(pointers, inside(sites) & wanted, 0).to(tl.int32)


@triton.jit(do_not_specialize=SIZES)
def start_sites(
    n_rows: tl.int32,
    n_sites: tl.int32,
    across: tl.int32,
    categories: tl.int32,
    index: tl.int32,
    state: Operand,
    held: Operand,
    indices: tl.tensor,
    faults: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Copy the given indices, or else those that are ``held``. One out of range becomes -1."""
    sites = _locate(n_rows, n_sites, across, height, width)
    given = tl.where(inside(sites), load(state, sites)[0], 0)
    if held.data is not None:
        given = tl.where(read(held, sites, 0.0) != 0, given, 0)
    good = (given >= 0) & (given < categories)
    units.report(faults, units.STATE, index, units.require(good, 0.0))
    write(indices, sites, tl.where(good, given, -1))


@triton.jit(do_not_specialize=["step", "last_step", *SIZES])
def draw_sites(
    step: tl.int64,
    last_step: tl.int64,
    n_rows: tl.int32,
    n_sites: tl.int32,
    across: tl.int32,
    categories: tl.int32,
    index: tl.int32,
    logits: Logits,
    held: Operand,
    annealing: Annealing,
    key: tl.tensor,
    indices: tl.tensor,
    faults: tl.tensor,
    odd: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Draw the free sites of ``indices`` if there is a key, and weigh all if there are sums."""
    sites, base = _locate(n_rows, n_sites, across, height, width), annealing.base
    summed_out: tl.constexpr = annealing.sums is not None and not odd
    before = 1.0
    if annealing.betas is not None:
        before = beta_at(annealing, sites, step, 0)
    if annealing.sums is not None:
        after = beta_at(annealing, sites, step, 1)

    old, new, start = _no_mass(sites), _no_mass(sites), tl.zeros((), tl.int32)
    while start < categories:
        place = _units_of(sites, start + tl.arange(0, chunk)[None, None, :], categories)
        field = _field(logits, place, True)
        old = _with(old, _logit(logits, base, place, before, field))
        if summed_out:
            new = _with(new, _logit(logits, base, place, after, field))
        start += chunk
    if logits.gathers.__len__() > 0:
        tl.debug_barrier()

    x = tl.zeros(old.total.shape, tl.int32)
    if key is not None:
        position = tl.load(key + 1) + step + (index.to(tl.int64) << 48)
        bits = bits_at(tl.load(key), position, in_slots(annealing, sites).rows, sites.units)
        if summed_out:
            x = _pick(logits, base, sites, categories, after, new, bits, chunk)
        else:
            x = _pick(logits, base, sites, categories, before, old, bits, chunk)
    free = inside(sites)
    if held.data is not None:
        free &= read(held, sites, 0.0) == 0
        x = tl.where(free, x, _indices_at(indices, sites, ~free))
    if key is not None:
        tl.store(indices + sites.rows.to(tl.int64) * n_sites + sites.units, x, free)
        if step == last_step:
            units.report(faults, units.RESULT, 0, units.require((x >= 0) | ~free, 0.0))

    if annealing.sums is not None:
        if odd or held.data is not None:
            at = _units_of(sites, tl.maximum(x, 0), categories)
            kept = _bias(logits, base, at, after) - _bias(logits, base, at, before)
            kept = units.require(x >= 0, kept)
        if odd:
            change = kept
        else:
            change = (new.most - old.most) + tl.log(new.total / old.total)
            if held.data is not None:
                own = _field(logits, at, False)
                change = tl.where(free, change, kept + (after * own - before * own))
        record_gains(annealing, across, sites, row_sums(sites, change), step, last_step, faults)


@triton.jit(do_not_specialize=["step", "last_step", *SIZES])
def average_sites(
    step: tl.int64,
    last_step: tl.int64,
    n_rows: tl.int32,
    n_sites: tl.int32,
    across: tl.int32,
    categories: tl.int32,
    index: tl.int32,
    logits: Logits,
    clamp: Clamp,
    indices: tl.tensor,
    message: Planes,
    out: tl.tensor,
    faults: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Send the probabilities, and at the last step store them.

    A site is held at the clamp's probabilities, or else at ``indices``. It then sends zeros, as its
    neighbours have gathered its row.
    """
    sites, end = _locate(n_rows, n_sites, across, height, width), categories
    if clamp.held.data is not None:
        held = read(clamp.held, sites, 1.0) != 0
        idle = (tl.min(held.to(tl.int32)) == 1) & (step != 0) & (step != last_step)
        end = tl.where(idle, 0, end)
        if indices is not None:
            given = _indices_at(indices, sites, held)

    mass, start = _no_mass(sites), tl.zeros((), tl.int32)
    while start < end:
        place = _units_of(sites, start + tl.arange(0, chunk)[None, None, :], categories)
        bias = read(logits.layer.own[0], place, -units.INF)
        mass = _with(mass, bias + _field(logits, place, True))
        start += chunk
    if logits.gathers.__len__() > 0:
        tl.debug_barrier()

    start = tl.zeros((), tl.int32)
    while start < end:
        category = start + tl.arange(0, chunk)[None, None, :]
        place = _units_of(sites, category, categories)
        real, bias = inside(place), read(logits.layer.own[0], place, 0.0)
        x = tl.where(
            real, tl.exp(bias + _field(logits, place, False) - mass.most) / mass.total, 0.0
        )
        sent = x
        if clamp.held.data is not None:
            if indices is None:
                kept = units.checked_state(read(clamp.state, place, 0.0), units.BERNOULLI)
                if step == last_step:
                    units.report(faults, units.STATE, index, tl.where(held, kept, 0.0))
                x = tl.where(held & real, kept, x)
                sent = x
            else:
                sent = tl.where(held, 0.0, x)
                kept = units.require(given >= 0, (category == given).to(tl.float32))
                x = tl.where(held & real, kept, x)
        if step == last_step:
            tl.store(out + place.rows.to(tl.int64) * (n_sites * categories) + place.units, x, real)
            units.report(faults, units.RESULT, 0, x)
        if (step != last_step) | (index % 2 == 1):
            store_terms(message, place.rows, place.units, sent, 3, real)
        start += chunk
