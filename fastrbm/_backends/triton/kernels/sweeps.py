"""A half-sweep: one layer's fields on the tensor cores, and its draws straight from registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm._backends.operands import Operand, Parameters
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.annealing import (
    Annealing,
    beta_at,
    gain,
    in_slots,
    record_gains,
    tilted,
)
from fastrbm._backends.triton.kernels.digits import note_spoiled, store_bits
from fastrbm._backends.triton.kernels.fields import Sources, summed, terms_unless_held
from fastrbm._backends.triton.kernels.places import (
    Place,
    add_row_sums,
    inside,
    locate,
    read,
    row_sums,
    strip_at,
    strip_of,
    strips,
    write,
)
from fastrbm._backends.triton.kernels.terms import store_terms, tile_of


class Clamp(NamedTuple):
    held: Operand
    state: Operand


@triton.jit
def _held_or(clamp: Clamp, place: Place, drawn: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if clamp.held.data is not None:
        given = units.checked_state(read(clamp.state, place, 0.0), kind)
        drawn = tl.where(read(clamp.held, place, 0.0) != 0, given, drawn)
    return drawn


@triton.jit
def _anneal(
    field: tl.tensor,
    random: tl.tensor,
    own: units.Units,
    step: tl.tensor,
    place: Place,
    clamp: Clamp,
    annealing: Annealing,
    kind: tl.constexpr,
    odd: tl.constexpr,
) -> tl.tuple:
    """Return the draws, their scale in the next half-sweep, and each row's change of log-mass.

    Without ``random`` nothing is drawn. Without sums nothing is weighed, and β stays as it is.
    """
    base = units.read_units(annealing.base, place)
    old = tilted(own, base, beta_at(annealing, place, step, 0), field, kind, odd)
    new, x, change = old, 0.0, 0.0
    if annealing.sums is not None:
        new = tilted(own, base, beta_at(annealing, place, step, 1), field, kind, odd)
    if random is not None:
        now = old if odd else new
        x = units.draw(now.units, now.input, random, kind)
    x = _held_or(clamp, place, x, kind)
    if annealing.sums is not None:
        held = None if clamp.held.data is None else read(clamp.held, place, 0.0) != 0
        change = row_sums(place, gain(old, new, x, held, kind, odd))
    return x, new.units.scale, change


@triton.jit
def _report_parameters(
    faults: tl.tensor,
    index: tl.tensor,
    place: Place,
    layer: Parameters,
    clamp: Clamp,
    annealing: Annealing,
) -> None:
    kind: tl.constexpr = layer.kind
    units.report_units(faults, units.VARIANCE, index, units.read_units(layer, place), kind)
    if annealing.betas is not None:
        base = units.read_units(annealing.base, place)
        units.report_units(faults, units.BASE_VARIANCE, index, base, kind)
    if clamp.held.data is not None:
        units.report(faults, units.STATE, index, _held_or(clamp, place, 0.0, kind))


@triton.jit
def _write_result(
    out: tl.tensor, faults: tl.tensor, tile: Place, first_unit: tl.tensor, x: tl.tensor
) -> None:
    """Each value needs an address and a mask of its own, so a wide strip goes in parts."""
    part: tl.constexpr = 16 if x.shape[1] > 16 else x.shape[1]
    for start in tl.range(0, x.shape[1], part, num_stages=1, disable_licm=True):
        place, values = strip_at(tile, first_unit + start, part), strip_of(x, start, part)
        write(out, place, values)
        units.report(faults, units.RESULT, 0, tl.where(inside(place), values, 0.0))


@triton.jit(
    do_not_specialize=["step", "last_step", "n_rows", "n_units", "across", "index", "terms"]
)
def half_sweep(
    step: tl.int64,
    last_step: tl.int64,
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    index: tl.int32,
    terms: tl.int32,
    sources: Sources,
    layer: Parameters,
    clamp: Clamp,
    annealing: Annealing,
    key: tl.tensor,
    message: tl.tuple,
    out: tl.tensor,
    faults: tl.tensor,
    odd: tl.constexpr,
    count: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    """Draw layer ``index`` from the sum of ``sources``.

    Without a key it takes the means instead. It stores ``count`` terms of what the layer sends, or
    with a count of 0 its bits, and at the last step the layer itself.
    """
    tile = locate(n_rows, n_units, across, height, width)
    if key is None:
        terms = terms_unless_held(clamp.held, tile, terms)
    sums = summed(sources, tile, across, terms, depth, False)

    kind: tl.constexpr = layer.kind
    group: tl.constexpr = 16 if width == 16 else 64
    if key is not None:
        seed, position = tl.load(key), tl.load(key + 1) + step + (index.to(tl.int64) << 48)
    first_unit = tile_of(across)[1] * width
    groups = strips(sums, group)
    changes, drawn = tl.zeros((height, 1), tl.float64), tl.zeros((height, 1), tl.float32)
    for i in tl.static_range(len(groups)):
        if key is not None:
            # This is 0, which the compiler cannot know. Seeming to depend on the sums gives the
            # counters their layout. Otherwise Triton runs Philox in two others.
            zero = strips(groups[i], 16)[0].to(tl.int32, bitcast=True) & (n_rows >> 31)
            counters = in_slots(annealing, tile).rows + zero
            randoms = units.random_numbers(
                seed, position, counters, first_unit + i * group, group, kind
            )
        for start in tl.range(0, group, strip, num_stages=1, disable_licm=True):
            place = strip_at(tile, first_unit + i * group + start, strip)
            field = strip_of(groups[i], start, strip)
            if key is not None:
                random = strip_of(randoms, start, strip)
            if step == last_step:
                _report_parameters(faults, index, place, layer, clamp, annealing)
            own = units.read_units(layer, place)
            if annealing.betas is None:
                scale = own.scale
                if key is None:
                    x = units.mean(own, scale * field, kind)
                else:
                    x = units.draw(own, scale * field, random, kind)
                x = _held_or(clamp, place, x, kind)
            else:
                x, scale, change = _anneal(
                    field, random, own, step, place, clamp, annealing, kind, odd
                )
                changes += change
            if count == 0:
                store_bits(message, place, x, kind)
                drawn += tl.sum(x, 1, keep_dims=True)
            else:
                # The weights of the padding are 0, so a bit there does no harm.
                sent = x if count == 1 else tl.where(inside(place), scale * x, 0.0)
                store_terms(message, place.rows, place.units, sent, count)
            if step == last_step:
                _write_result(out, faults, tile, first_unit + i * group + start, x)

    if count == 0:
        note_spoiled(message, drawn)
    if annealing.sums is not None:
        record_gains(annealing, across, tile, changes, step, last_step, faults)


@triton.jit(do_not_specialize=["step", "n_rows", "n_units", "across", "terms"])
def weigh_fields(
    step: tl.int64,
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    terms: tl.int32,
    sources: Sources,
    fields: tl.tensor,
    layer: Parameters,
    clamp: Clamp,
    annealing: Annealing,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    """Store an even layer's fields, and its share of each replica's gain at its partner's β."""
    tile = locate(n_rows, n_units, across, height, width)
    sums = summed(sources, tile, across, terms, depth, False)
    kind: tl.constexpr = layer.kind
    changes = tl.zeros((height, 1), tl.float64)
    for start in tl.range(0, width, strip, num_stages=1, disable_licm=True):
        place = strip_at(tile, tile_of(across)[1] * width + start, strip)
        field, own = strip_of(sums, start, strip), units.read_units(layer, place)
        tl.store(fields + place.rows.to(tl.int64) * across * width + place.units, field)
        changes += _anneal(field, None, own, step, place, clamp, annealing, kind, False)[2]
    add_row_sums(annealing.sums, across, in_slots(annealing, tile), changes, None)
