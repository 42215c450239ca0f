"""Functions of one float32 value. The interpreter lacks the library's."""

import triton
import triton.language as tl

from fastrbm._backends.flows import ACTIVATION_NAMES

RELU, TANH, SIGMOID, ELU = (
    tl.constexpr(ACTIVATION_NAMES.index(name)) for name in ("relu", "tanh", "sigmoid", "elu")
)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small) by the series of 2 atanh(ratio), which is good to 2 ulp.
    ratio = small / (2 + small)
    square = ratio * ratio
    series = tl.fma(square, 2 / 13, 2 / 11)
    for power in tl.static_range(9, 0, -2):
        series = tl.fma(series, square, 2 / power)
    return tl.where(x < 0, 0.0, x) + ratio * series


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """Return exp(x) - 1 for x up to 0, with a small relative error near 0 too."""
    series = tl.fma(x, 1 / 5040, 1 / 720)
    series = tl.fma(series, x, 1 / 120)
    series = tl.fma(series, x, 1 / 24)
    series = tl.fma(series, x, 1 / 6)
    series = tl.fma(series, x, 1 / 2)
    return tl.where(x > -0.375, tl.fma(series * x, x, x), tl.exp(x) - 1)


@triton.jit
def activate(x: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """Apply one of `flows.ACTIVATIONS`, which is chosen at run time. All pass NaN on."""
    if activation == RELU:
        x = tl.where(x < 0, 0.0, x)
    elif activation == TANH:
        less = _expm1(-2 * tl.abs(x))
        x = tl.where(x < 0, less, -less) / (2 + less)
    elif activation == SIGMOID:
        x = sigmoid(x)
    elif activation == ELU:
        x = tl.where(x < 0, _expm1(x), x)
    return x


@triton.jit
def slope(y: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """Return an activation's slope at its result ``y``, which must be 0 if there is none.

    It has no branch, as one would break up a product's pipeline.
    """
    smooth = (1 - y) * (y + (activation != SIGMOID).to(tl.float32))
    negative = tl.where(activation == ELU, y + 1, 0.0)
    kinked = (activation == RELU) | (activation == ELU)
    return tl.where(kinked, tl.where(y > 0, 1.0, negative), smooth)
