"""Real units with a quadratic energy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm.units.unit import Fused, Parameter, Unit, as_tensor


@dataclass(frozen=True, eq=False, init=False)
class Gaussian(Fused, kind=1):
    """Real units with the energy ``(x - mean)² / (2 variance)``.

    Parameters are as for `Bernoulli`. The first is kept as ``location``, as `mean` is a method. A
    Gaussian RBM has ``scale = 1 / variance``.
    """

    location: Parameter
    variance: Parameter
    scale: Parameter | None
    noise, positive = "normal", ("variance",)

    def __init__(
        self, mean: Parameter, variance: Parameter, *, scale: Parameter | None = None
    ) -> None:
        object.__setattr__(self, "location", mean)
        object.__setattr__(self, "variance", variance)
        object.__setattr__(self, "scale", scale)

    def energy(self, x: Tensor) -> Tensor:
        return 0.5 * (x - self.location).square() / self.variance

    def log_partition(self, input: Tensor) -> Tensor:
        normaliser = 0.5 * torch.log(2 * math.pi * as_tensor(self.variance, input))
        return input * (self.location + 0.5 * self.variance * input) + normaliser

    def mean(self, input: Tensor) -> Tensor:
        return self.location + self.variance * input

    def sample(self, input: Tensor, uniform: Tensor) -> Tensor:
        return self.draw(input, torch.special.ndtri(uniform))

    def draw(self, input: Tensor, noise: Tensor) -> Tensor:
        return self.mean(input) + as_tensor(self.variance, input).sqrt() * noise

    def tempered(self, base: Unit, beta: Tensor, odd: bool) -> "Gaussian":
        assert isinstance(base, Gaussian)
        mean = beta * self.location + (1 - beta) * base.location
        if odd:
            precision = beta / self.variance + (1 - beta) / base.variance
            return Gaussian(mean, 1 / precision, scale=self.scale)
        variance = beta * self.variance + (1 - beta) * base.variance
        gain = self.variance if self.scale is None else self.scale * self.variance
        return Gaussian(mean, variance, scale=gain / variance)

    def tilted(self, input: Tensor) -> "Gaussian":
        return Gaussian(self.mean(input), self.variance)

    def slope(self, x: Tensor) -> Tensor:
        return (x - self.location) / self.variance

    def statistics(self, x: Tensor) -> Sequence[Tensor]:
        slope = self.slope(x)
        return slope, 0.5 * slope.square()

    def mean_statistics(self, mean: Tensor, input: Callable[[], Tensor]) -> Sequence[Tensor]:
        slope, square = self.statistics(mean)
        return slope, square + 0.5 / self.variance
