"""The kinds of hidden units that ``hidden_units`` names, and the parameters that each takes."""

from collections.abc import Callable
from typing import NamedTuple

from fastrbm import ops
from fastrbm.units.unit import Unit


class Hidden(NamedTuple):
    """``layer`` takes the bias, then any split, and then the precision of each side."""

    layer: Callable[..., Unit]
    sides: int = 0  # Of an unbounded unit. With two, their biases are the bias ± the split.


HIDDEN_UNITS = {
    "bernoulli": Hidden(ops.Bernoulli),
    "spin": Hidden(ops.Spin),
    "gaussian": Hidden(lambda bias, precision: ops.Gaussian(bias / precision, 1 / precision), 1),
    "relu": Hidden(ops.ReLU, 1),
    "drelu": Hidden(lambda bias, split, *sides: ops.DReLU(bias + split, bias - split, *sides), 2),
}
