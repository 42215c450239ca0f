"""A standard normal beyond a cut, by the method and the fit of csrc/common/units/normal_tail.h.

Its excess over the cut is never found as a difference, so it is accurate however far out that is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_ROOT_TWO_PI = tl.constexpr(2.5066282746)


class Tail(NamedTuple):
    """The integral of ``exp(-cut * e - e² / 2)`` over the excess is ``mass * exp(exponent)``.

    The last three are those of `_upper_tail` beyond ``|cut|``.
    """

    cut: tl.tensor
    mass: tl.tensor
    exponent: tl.tensor
    density: tl.tensor  # exp(-cut² / 2)
    hazard: tl.tensor
    excess: tl.tensor
    rest: tl.tensor


@triton.jit
def at_least(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    """Pass NaN on."""
    return tl.where(x < limit, limit, x)


@triton.jit
def _upper_tail(cut: tl.tensor) -> tl.tuple:
    """Return the density over the mass, the mean excess, and its mean square over its mean."""
    t = tl.minimum(cut, 1e6)
    above = tl.fma(tl.fma(t, 0.00422517059, 0.0462237788), t, 0.25427163)
    above = tl.fma(tl.fma(above, t, 0.7916223), t, 1.25331428)
    below = tl.fma(tl.fma(t, 0.00211258505, 0.0231120364), t, 0.133459801)
    below = tl.fma(tl.fma(tl.fma(below, t, 0.465631548), t, 0.974082944), t, 1.0)
    excess = below / tl.fma(cut, below, above)
    return cut + excess, excess, above / below


@triton.jit
def tail_of(cut: tl.tensor) -> Tail:
    hazard, excess, rest = _upper_tail(tl.abs(cut))
    square, ratio = 0.5 * cut * cut, 1 / hazard
    density = tl.exp(-square)
    mass = tl.where(cut < 0, _ROOT_TWO_PI - density * ratio, ratio)
    return Tail(cut, mass, tl.where(cut < 0, square, 0.0), density, hazard, excess, rest)


@triton.jit
def either(first: tl.tensor, a: Tail, b: Tail) -> Tail:
    each: tl.tuple = ()
    for i in tl.static_range(len(a)):
        each += (tl.where(first, a[i], b[i]),)
    return Tail(*each)


@triton.jit
def moments(tail: Tail) -> tl.tuple:
    """Return the mean excess, and its mean square."""
    has_peak = tail.cut < 0
    mean = tl.where(has_peak, tail.density / tail.mass - tail.cut, tail.excess)
    return mean, tl.where(has_peak, 1 - tail.cut * mean, tail.excess * tail.rest)


@triton.jit
def _excess_at(cut: tl.tensor, hazard: tl.tensor, excess: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """Return the excess that has the share ``exp(-depth)`` of an upper tail beyond it."""
    first, twice_risen = hazard * excess, tl.minimum(tl.fma(depth, 0.04, 0.5), 1.3)
    twice_slope = tl.fma(twice_risen, 1 - first, first + first)
    guess = 2 * depth / (hazard + tl.sqrt(tl.fma(twice_slope, depth, hazard * hazard)))
    new_hazard, new_excess, _ = _upper_tail(cut + guess)
    error = tl.fma(guess, cut + 0.5 * guess, tl.log(new_hazard / hazard)) - depth
    return guess - error / (new_hazard - 0.5 * error * new_excess)


@triton.jit
def quantile(tail: Tail, before: tl.tensor, beyond: tl.tensor) -> tl.tensor:
    """Return the excess with these shares on its two sides. Either can be tiny.

    Under a negative cut, the search starts from the normal's peak and goes to the lighter end.
    """
    has_peak, at_peak = tail.cut < 0, 2 / _ROOT_TWO_PI
    lower, upper = tl.fma(before, tail.mass, tail.density / tail.hazard), beyond * tail.mass
    share = tl.where(has_peak, tl.where(lower < upper, lower, upper) * at_peak, beyond)
    way = _excess_at(
        at_least(tail.cut, 0.0),
        tl.where(has_peak, at_peak, tail.hazard),
        tl.where(has_peak, at_peak, tail.excess),
        -tl.log(at_least(share, 1e-18)),
    )
    return at_least(tl.where(has_peak, tl.where(lower < upper, -way, way) - tail.cut, way), 0.0)
