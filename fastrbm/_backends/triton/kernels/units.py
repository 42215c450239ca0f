"""The arithmetic of each kind of unit, as in fastrbm/units, and checks of values.

No kernel outside this module asks what kind a real unit is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm._backends.operands import Parameters
from fastrbm._backends.triton.kernels import rectified
from fastrbm._backends.triton.kernels.functions import sigmoid, softplus
from fastrbm._backends.triton.kernels.noise import BITS, NORMAL, UNIFORM, noise
from fastrbm._backends.triton.kernels.places import Place, read
from fastrbm._backends.values import Fault
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.categorical import Categorical
from fastrbm.units.gaussian import Gaussian
from fastrbm.units.rectified import Rectified
from fastrbm.units.spin import Spin
from fastrbm.units.unit import Unit

_FAULTS = [tl.constexpr(int(fault)) for fault in Fault]
BETAS, VARIANCE, BASE_VARIANCE, STATE, RESULT, LADDER, LOG_RATIO = _FAULTS[: Fault.BETA]
BETA, PRECISION, MODULATION, VISIBLE = _FAULTS[Fault.BETA : Fault.VISIBLE + 1]
INF, NAN = tl.constexpr(float("inf")), tl.constexpr(0x7FC00000)
TINY = tl.constexpr(2.0**-126)


class Units(NamedTuple):
    """A tile of each of a layer's own parameters, and of its scale."""

    own: tl.tuple
    scale: tl.tensor


# The kinds from `GAUSSIAN` on are real. A site's categories have a bias each, as bits do.
BERNOULLI, SPIN, GAUSSIAN, RECTIFIED = map(tl.constexpr, range(4))
_KINDS = {
    Bernoulli: BERNOULLI,
    Categorical: BERNOULLI,
    Spin: SPIN,
    Gaussian: GAUSSIAN,
    Rectified: RECTIFIED,
}


def kind_of(layer: Unit) -> tl.constexpr | None:
    """Return None if there are no formulas for it here."""
    for known, kind in _KINDS.items():
        if isinstance(layer, known):
            return kind
    return None


def has_closed_form(layer: Parameters) -> bool:
    """Whether a unit takes few registers, and its mean alone gives its mean `statistics`."""
    return layer.kind is not RECTIFIED


@triton.jit
def require(good: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Turn bad values into NaN, which then spreads to the results."""
    return tl.where(good, x, tl.full((), NAN, tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def report(faults: tl.tensor, fault: tl.constexpr, layer: tl.tensor, x: tl.tensor) -> None:
    """Tell the host if any of a tile of values is not finite."""
    if tl.min((tl.abs(x) < INF).to(tl.int32)) == 0:
        tl.store(faults + fault, layer + 1)


@triton.jit
def read_units(layer: Parameters, place: Place) -> Units:
    """The later half of a real kind's parameters, its variances or precisions, must be positive."""
    own: tl.tuple = ()
    scale = tl.full((1, 1), 1.0, tl.float32)
    for i in tl.static_range(tl.constexpr(layer.own.__len__())):
        if layer.kind >= GAUSSIAN and 2 * i >= layer.own.__len__():
            x = read(layer.own[i], place, 1.0)
            own += (require((x >= TINY) & (x < INF), x),)
        else:
            own += (read(layer.own[i], place, 0.0),)
    if layer.scale.data is not None:
        scale = read(layer.scale, place, 1.0)
    return Units(own, scale)


@triton.jit
def report_units(
    faults: tl.tensor, fault: tl.constexpr, index: tl.tensor, units: Units, kind: tl.constexpr
) -> None:
    """Tell the host if `read_units` has met a parameter that is not positive and must be."""
    if kind >= GAUSSIAN:
        for i in tl.static_range(len(units.own) // 2, len(units.own)):
            report(faults, fault, index, units.own[i])


@triton.jit
def checked_state(x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    low: tl.constexpr = -1 if kind == SPIN else 0
    return require(tl.abs(x) < INF if kind >= GAUSSIAN else (x >= low) & (x <= 1), x)


@triton.jit
def energy(units: Units, x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == GAUSSIAN:
        location, variance = units.own
        value = 0.5 * (x - location) * (x - location) / variance
    elif kind == RECTIFIED:
        value = rectified.energy(units.own, x)
    else:
        value = -tl.where((x == 0) & (units.own[0] == -INF), 0.0, units.own[0]) * x
    return value


@triton.jit
def slope(units: Units, x: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == GAUSSIAN:
        value = (x - units.own[0]) / units.own[1]
    elif kind == RECTIFIED:
        value = rectified.slope(units.own, x)
    else:
        value = -units.own[0]
    return value


@triton.jit
def statistics(
    units: Units, x: tl.tensor, input: tl.tensor, kind: tl.constexpr, summed_out: tl.constexpr
) -> tl.tuple:
    """Return the derivative of minus the energy in each parameter, or else its mean.

    The ``x`` of a layer that is summed out is its mean. Only without `has_closed_form` does that
    need the input.
    """
    if kind == GAUSSIAN:
        first = slope(units, x, kind)
        square = first * first
        if summed_out:
            square += 1 / units.own[1]
        values: tl.tuple = first, 0.5 * square
    elif kind == RECTIFIED and summed_out:
        values = rectified.mean_statistics(units.own, input)
    elif kind == RECTIFIED:
        values = rectified.statistics(units.own, x)
    else:
        values = (x,)
    return values


@triton.jit
def log_partition(units: Units, input: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == GAUSSIAN:
        location, variance = units.own
        normaliser = 0.5 * tl.log(variance) + 0.9189385332046727
        value = input * (location + 0.5 * variance * input) + normaliser
    elif kind == RECTIFIED:
        value = rectified.log_partition(units.own, input)
    elif kind == SPIN:
        value = softplus(2 * (units.own[0] + input)) - (units.own[0] + input)
    else:
        value = softplus(units.own[0] + input)
    return value


@triton.jit
def mean(units: Units, input: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == GAUSSIAN:
        value = units.own[0] + units.own[1] * input
    elif kind == RECTIFIED:
        value = rectified.mean(units.own, input)
    elif kind == SPIN:
        value = 2 * sigmoid(2 * (units.own[0] + input)) - 1
    else:
        value = sigmoid(units.own[0] + input)
    return value


@triton.jit
def fire(logit: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Draw 0 or 1 with 24 random bits, and pass NaN on."""
    fired = (bits + 0.5) * tl.exp(-logit) < 16777216.0 - bits
    return tl.where(logit == logit, fired.to(tl.float32), logit)


@triton.jit
def random_numbers(
    seed: tl.tensor,
    position: tl.tensor,
    rows: tl.tensor,
    first_unit: tl.tensor,
    width: tl.constexpr,
    kind: tl.constexpr,
) -> tl.tensor:
    """Return the `noise` that `draw` takes."""
    form: tl.constexpr = NORMAL if kind == GAUSSIAN else UNIFORM if kind == RECTIFIED else BITS
    return noise(seed, position, rows, first_unit, width, form)


@triton.jit
def draw(units: Units, input: tl.tensor, random: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    if kind == GAUSSIAN:
        x = mean(units, input, kind) + tl.sqrt(units.own[1]) * random
    elif kind == RECTIFIED:
        x = rectified.draw(units.own, input, random)
    elif kind == SPIN:
        x = 2 * fire(2 * (units.own[0] + input), random) - 1
    else:
        x = fire(units.own[0] + input, random)
    return x


@triton.jit
def tempered(
    units: Units, base: Units, beta: tl.tensor, kind: tl.constexpr, odd: tl.constexpr
) -> Units:
    own: tl.tuple = ()
    scale = units.scale
    if kind == GAUSSIAN:
        location = beta * units.own[0] + (1 - beta) * base.own[0]
        if odd:
            variance = 1 / (beta / units.own[1] + (1 - beta) / base.own[1])
        else:
            variance = beta * units.own[1] + (1 - beta) * base.own[1]
            scale = units.scale * units.own[1] / variance
        own = location, variance
    else:
        for i in tl.static_range(len(units.own)):
            own += (base.own[i] + beta * (units.own[i] - base.own[i]),)
    return Units(own, scale)
