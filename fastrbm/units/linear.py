"""What the discrete kinds share: an energy that is a bias times the state."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from fastrbm.units.unit import Fused, Parameter

# A uniform number in (0, 1) is half a step above this many random bits.
BITS = 24


class Linear(Fused):
    bias: Parameter
    noise = "bits"
    lowest: ClassVar[int] = 0  # Of a unit's two values

    def sample(self, input: Tensor, uniform: Tensor) -> Tensor:
        return self.draw(input, uniform * 2**BITS - 0.5)

    def tilted(self, input: Tensor) -> Self:
        return self.replace(scale=None).with_tensors([self.tensors()["bias"] + input])

    @abstractmethod
    def entropy(self, mean: Tensor) -> Tensor:
        """Return each unit's part of the entropy of independent units with these means."""

    @abstractmethod
    def with_mean(self, mean: Tensor, least: float) -> "Linear":
        """Return a layer with these means, but with chances that are ``least`` from certainty."""

    def extremes(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return torch.full_like(like, self.lowest), torch.ones_like(like)

    def tail_variance(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like)

    def slope(self, x: Tensor) -> Tensor:
        return -self.tensors()["bias"]

    def statistics(self, x: Tensor) -> Sequence[Tensor]:
        return [x]

    def mean_statistics(self, mean: Tensor, input: Callable[[], Tensor]) -> Sequence[Tensor]:
        return [mean]


def surprise(chance: Tensor) -> Tensor:
    """Return ``-p log p``. One that has been rounded to 0 would have an infinite derivative."""
    return -chance * chance.clamp(min=torch.finfo(chance.dtype).tiny).log()
