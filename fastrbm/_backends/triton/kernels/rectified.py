"""Rectified units, as in fastrbm/units/rectified.py.

``own`` has each side's bias, and then each side's precision. The first side is the positive one.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastrbm._backends.triton.kernels.normal_tail import (
    Tail,
    at_least,
    either,
    moments,
    quantile,
    tail_of,
)

_INF = tl.constexpr(float("inf"))


class Side(NamedTuple):
    step: tl.tensor  # The value of x for each unit of excess
    tail: Tail
    share: tl.tensor


@triton.jit
def _sides(own: tl.tuple, input: tl.tensor) -> tl.tuple:
    """Return the sides given an input, and the log of their whole mass."""
    up = tl.rsqrt(own[len(own) // 2])
    plus = tail_of(-(input + own[0]) * up)
    if len(own) == 2:
        sides: tl.tuple = (Side(up, plus, tl.full((1, 1), 1.0, tl.float32)),)
        log_mass = plus.exponent + tl.log(up * plus.mass)
    else:
        down = -tl.rsqrt(own[3])
        minus = tail_of(-(input + own[1]) * down)
        lead = plus.exponent - minus.exponent
        odds = tl.exp(-tl.abs(lead))
        high = up * plus.mass * tl.where(lead < 0, odds, 1.0)
        low = -down * minus.mass * tl.where(lead < 0, 1.0, odds)
        inverse = 1 / (high + low)
        sides = Side(up, plus, high * inverse), Side(down, minus, low * inverse)
        log_mass = tl.where(lead < 0, minus.exponent, plus.exponent) + tl.log(high + low)
    return sides, log_mass


@triton.jit
def _side_of(own: tl.tuple, x: tl.tensor) -> tl.tuple:
    """Return the bias and the precision that hold at ``x``."""
    n: tl.constexpr = len(own) // 2
    return tl.where(x < 0, own[n - 1], own[0]), tl.where(x < 0, own[2 * n - 1], own[n])


@triton.jit
def energy(own: tl.tuple, x: tl.tensor) -> tl.tensor:
    bias, precision = _side_of(own, x)
    value = x * (0.5 * precision * x - bias)
    if len(own) == 2:
        value = tl.where(x < 0, _INF, value)
    return value


@triton.jit
def slope(own: tl.tuple, x: tl.tensor) -> tl.tensor:
    bias, precision = _side_of(own, x)
    return precision * x - bias


@triton.jit
def statistics(own: tl.tuple, x: tl.tensor) -> tl.tuple:
    parts: tl.tuple = ()
    squares: tl.tuple = ()
    for i in tl.static_range(len(own) // 2):
        part = at_least(x, 0.0) if i == 0 else -at_least(-x, 0.0)
        parts += (part,)
        squares += (-0.5 * part * part,)
    return parts + squares


@triton.jit
def mean_statistics(own: tl.tuple, input: tl.tensor) -> tl.tuple:
    sides = _sides(own, input)[0]
    parts: tl.tuple = ()
    squares: tl.tuple = ()
    for i in tl.static_range(len(sides)):
        excess, square = moments(sides[i].tail)
        weighed = sides[i].share * sides[i].step
        parts += (weighed * excess,)
        squares += (-0.5 * weighed * sides[i].step * square,)
    return parts + squares


@triton.jit
def log_partition(own: tl.tuple, input: tl.tensor) -> tl.tensor:
    return _sides(own, input)[1]


@triton.jit
def mean(own: tl.tuple, input: tl.tensor) -> tl.tensor:
    parts = mean_statistics(own, input)
    total = parts[0]
    for i in tl.static_range(1, len(own) // 2):
        total += parts[i]
    return total


@triton.jit
def draw(own: tl.tuple, input: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """This is the inverse of the distribution function."""
    sides, rest = _sides(own, input)[0], 1 - uniform
    if len(sides) == 1:
        x = sides[0].step * quantile(sides[0].tail, uniform, rest)
    else:
        plus, minus = sides
        # How far the number is from the one that gives 0, as measured from the nearer end.
        gap = tl.where(uniform < 0.5, uniform - minus.share, plus.share - rest)
        low = gap < 0
        inverse = 1 / tl.where(low, minus.share, plus.share)
        before, beyond = tl.abs(gap) * inverse, tl.where(low, uniform, rest) * inverse
        excess = quantile(either(low, minus.tail, plus.tail), before, beyond)
        x = tl.where(low, minus.step, plus.step) * excess
    return x
