"""What the discrete kinds share: an energy that is a bias times the state."""

from collections.abc import Callable, Sequence
from typing import Self

from torch import Tensor

from fastrbm.units.unit import Fused, Parameter

# A uniform number in (0, 1) is half a step above this many random bits.
BITS = 24


class Linear(Fused):
    bias: Parameter
    noise = "bits"

    def sample(self, input: Tensor, uniform: Tensor) -> Tensor:
        return self.draw(input, uniform * 2**BITS - 0.5)

    def tilted(self, input: Tensor) -> Self:
        return self.replace(scale=None).with_tensors([self.tensors()["bias"] + input])

    def slope(self, x: Tensor) -> Tensor:
        return -self.tensors()["bias"]

    def statistics(self, x: Tensor) -> Sequence[Tensor]:
        return [x]

    def mean_statistics(self, mean: Tensor, input: Callable[[], Tensor]) -> Sequence[Tensor]:
        return [mean]
