"""Binary units."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from fastrbm.units.linear import BITS, Linear, surprise
from fastrbm.units.unit import Parameter, as_tensor

# From here on, softplus is its argument even in float64.
_LINEAR = 40


@dataclass(frozen=True, eq=False)
class Bernoulli(Linear, kind=0):
    """Units in {0, 1} with the energy ``-bias * x``.

    Each parameter is a number, or a tensor that broadcasts against ``(..., units)``. ``scale``
    multiplies the units in their couplings only, and defaults to 1.
    """

    bias: Parameter
    _: KW_ONLY
    scale: Parameter | None = None

    def energy(self, x: Tensor) -> Tensor:
        # A unit that is off costs nothing, even at a bias of -inf.
        bias = as_tensor(self.bias, x)
        return -torch.where((x == 0) & (bias == -math.inf), 0.0, bias) * x

    def log_partition(self, input: Tensor) -> Tensor:
        return torch.nn.functional.softplus(self.bias + input, threshold=_LINEAR)

    def mean(self, input: Tensor) -> Tensor:
        return (self.bias + input).sigmoid_()

    def draw(self, input: Tensor, noise: Tensor) -> Tensor:
        logit = self.bias + input
        fired = (noise + 0.5) * torch.exp(-logit) < 2**BITS - noise
        return torch.where(logit.isnan(), logit, fired)

    def entropy(self, mean: Tensor) -> Tensor:
        return surprise(mean) + surprise(1 - mean)

    def with_mean(self, mean: Tensor, least: float) -> "Bernoulli":
        return Bernoulli(mean.logit(least))
