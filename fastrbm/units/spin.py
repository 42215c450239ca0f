"""Ising spins."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.linear import Linear, surprise
from fastrbm.units.unit import Parameter


@dataclass(frozen=True, eq=False)
class Spin(Linear, kind=2):
    """Units in {-1, 1} with the energy ``-bias * x``. Parameters are as for `Bernoulli`."""

    bias: Parameter
    _: KW_ONLY
    scale: Parameter | None = None
    lowest = -1

    def energy(self, x: Tensor) -> Tensor:
        return -self.bias * x

    def log_partition(self, input: Tensor) -> Tensor:
        return Bernoulli(2 * self.bias).log_partition(2 * input) - (self.bias + input)

    def mean(self, input: Tensor) -> Tensor:
        return torch.tanh(self.bias + input)

    def draw(self, input: Tensor, noise: Tensor) -> Tensor:
        return 2 * Bernoulli(2 * self.bias).draw(2 * input, noise) - 1

    def entropy(self, mean: Tensor) -> Tensor:
        return surprise((1 + mean) / 2) + surprise((1 - mean) / 2)

    def with_mean(self, mean: Tensor, least: float) -> "Spin":
        return Spin(((1 + mean) / 2).logit(least) / 2)
