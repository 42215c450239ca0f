"""The two halves of a spike-and-slab sweep, as in fastrbm/_backends/slabs.py.

Each has a product with the weight and, in a model that has one, a second with the modulation.
``annealing`` is 0 or 1 at run time, so Gibbs sweeps and annealing share their compiled code.
"""

import triton
import triton.language as tl

from fastrbm._backends import slabs
from fastrbm._backends.operands import Operand
from fastrbm._backends.triton.kernels import units
from fastrbm._backends.triton.kernels.functions import softplus
from fastrbm._backends.triton.kernels.noise import BITS, NORMAL, noise
from fastrbm._backends.triton.kernels.packing import SIZES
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
from fastrbm._backends.triton.kernels.sweeps import Clamp
from fastrbm._backends.triton.kernels.terms import Planes, multiply, store_terms, tile_of

VISIBLE, SPIKE, SLAB = (tl.constexpr(x) for x in (slabs.VISIBLE, slabs.SPIKE, slabs.SLAB))
COUNTS = ["step", "last_step", "annealing", *SIZES, "terms"]


@triton.jit
def _send(planes: Planes, place: Place, x: tl.tensor, count: tl.constexpr) -> None:
    store_terms(planes, place.rows, place.units, tl.where(inside(place), x, 0.0), count)


@triton.jit
def _give(out: tl.tensor, place: Place, x: tl.tensor, faults: tl.tensor) -> None:
    write(out, place, x)
    units.report(faults, units.RESULT, 0, tl.where(inside(place), x, 0.0))


@triton.jit
def _beta(betas: Operand, tile: Place, index: tl.tensor) -> tl.tensor:
    """Return a column of (rows, steps) inverse temperatures."""
    column = Place(tile.rows, index + tl.zeros((1, 1), tl.int64), tile.n_rows, index + 1)
    beta = read(betas, column, 0.0)
    return units.require((beta >= 0) & (beta <= 1), beta)


@triton.jit
def _noise(
    key: tl.tensor,
    step: tl.tensor,
    layer: tl.constexpr,
    tile: Place,
    across: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    """Return 24 random bits for each spike of a tile, or for another layer standard normals."""
    # This is 0. Seeming to depend on the sums gives the counters their layout.
    zero = strips(sums, 16)[0].to(tl.int32, bitcast=True) & (tile.n_rows >> 31)
    width: tl.constexpr = sums.shape[1]
    position, first_unit = (
        tl.load(key + 1) + step + (layer << 48),
        tile_of(across)[1] * width,
    )
    form: tl.constexpr = BITS if layer == SPIKE else NORMAL
    return noise(tl.load(key), position, tile.rows + zero, first_unit, width, form)


@triton.jit
def _tilt(
    linear: tl.tensor, quadratic: tl.tensor, slab_mean: tl.tensor, beta: tl.tensor
) -> tl.tensor:
    linear = beta * linear
    return linear * (0.5 * linear + slab_mean) - 0.5 * beta * quadratic


@triton.jit(do_not_specialize=SIZES)
def pack_modulation(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    modulation: Operand,
    planes: Planes,
    faults: tl.tensor,
    count: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    place = locate(n_rows, n_units, across, height, width)
    x = read(modulation, place, 0.0)
    x = units.require((x >= 0) & (x < units.INF), x)
    units.report(faults, units.MODULATION, 0, x)
    _send(planes, place, x, count)


@triton.jit(do_not_specialize=SIZES)
def pack_slab_start(
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    visible: Operand,
    message: Planes,
    squares: Planes,
    faults: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    place = locate(n_rows, n_units, across, height, width)
    x = units.checked_state(read(visible, place, 0.0), units.GAUSSIAN)
    units.report(faults, units.VISIBLE, 0, x)
    _send(message, place, x, 3)
    if squares is not None:
        _send(squares, place, x * x, 3)


@triton.jit(do_not_specialize=COUNTS)
def sweep_spikes(
    step: tl.int64,
    last_step: tl.int64,
    annealing: tl.int32,
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    terms: tl.int32,
    weighted: tl.tuple,
    modulated: tl.tuple,
    betas: Operand,
    key: tl.tensor,
    faults: tl.tensor,
    message: Planes,
    spikes: Planes,
    spike_bias: Operand,
    slab_mean: Operand,
    spike_out: tl.tensor,
    slab_out: tl.tensor,
    sums: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    """Weigh the visibles if annealing, and draw the spikes and the slabs. Send their product."""
    tile = locate(n_rows, n_units, across, height, width)
    linears = multiply(weighted, across, terms, height, width, depth)
    if modulated is not None:
        quadratics = multiply(modulated, across, terms, height, width, depth)
    before, beta = _beta(betas, tile, step * annealing), _beta(betas, tile, (step + 1) * annealing)
    units.report(faults + tl.where(annealing != 0, units.BETAS, units.BETA), 0, 0, before + beta)
    bits = _noise(key, step, SPIKE, tile, across, linears)
    normals = _noise(key, step, SLAB, tile, across, linears)
    changes = tl.zeros((height, 1), tl.float64)
    for start in tl.range(0, width, strip, num_stages=1, disable_licm=True):
        place = strip_at(tile, tile_of(across)[1] * width + start, strip)
        linear = strip_of(linears, start, strip)
        quadratic = 0.0 if modulated is None else strip_of(quadratics, start, strip)
        bias, mean = read(spike_bias, place, 0.0), read(slab_mean, place, 0.0)
        logit = bias + _tilt(linear, quadratic, mean, beta)
        if annealing:
            old = bias + _tilt(linear, quadratic, mean, before)
            changes += row_sums(place, softplus(logit) - softplus(old))
        spike = units.fire(logit, strip_of(bits, start, strip))
        slab = spike * (beta * linear + mean) + strip_of(normals, start, strip)
        if step == last_step:
            write(spike_out, place, spike)
            _give(slab_out, place, slab, faults)  # A spike that is NaN spoils its slab.
        _send(message, place, spike * slab, 3)
        if modulated is not None:
            _send(spikes, place, spike, 1)
    if annealing:
        total = add_row_sums(sums, across, tile, changes, step)
        if step == last_step:
            units.report(faults, units.RESULT, 0, total)


@triton.jit(do_not_specialize=COUNTS)
def sweep_visibles(
    step: tl.int64,
    last_step: tl.int64,
    annealing: tl.int32,
    n_rows: tl.int32,
    n_units: tl.int32,
    across: tl.int32,
    terms: tl.int32,
    weighted: tl.tuple,
    modulated: tl.tuple,
    betas: Operand,
    key: tl.tensor,
    faults: tl.tensor,
    message: Planes,
    squares: Planes,
    precision: Operand,
    clamp: Clamp,
    out: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    strip: tl.constexpr,
) -> None:
    """Draw the visibles, and send them and their squares."""
    tile = locate(n_rows, n_units, across, height, width)
    fields = multiply(weighted, across, terms, height, width, depth)
    if modulated is not None:
        added = multiply(modulated, across, terms, height, width, depth)
    beta = _beta(betas, tile, (step + 1) * annealing)
    normals = _noise(key, step, VISIBLE, tile, across, fields)
    for start in tl.range(0, width, strip, num_stages=1, disable_licm=True):
        place = strip_at(tile, tile_of(across)[1] * width + start, strip)
        own = read(precision, place, 1.0)
        own = units.require((own >= units.TINY) & (own < units.INF), own)
        total = own if modulated is None else own + beta * strip_of(added, start, strip)
        mean = beta * strip_of(fields, start, strip) / total
        x = mean + strip_of(normals, start, strip) * tl.rsqrt(total)
        if clamp.held.data is not None:
            x = tl.where(read(clamp.held, place, 0.0) != 0, read(clamp.state, place, 0.0), x)
        if step == last_step:
            units.report(faults, units.PRECISION, 0, own)
            _give(out, place, x, faults)
        else:
            _send(message, place, x, 3)
            if modulated is not None:
                _send(squares, place, x * x, 3)
