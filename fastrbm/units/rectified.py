"""Units whose distribution is a part of a Gaussian on each side of zero that they can take.

A side with the bias θ and the precision γ has the energy ``γ x² / 2 - θ x``. There ``√γ |x|`` is
the excess of a standard normal over the cut ``a = ∓(input + θ) / √γ``, given that it has one. All
is computed in float64, as the excess is a small difference where the cut is large.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastrbm.units.unit import Fused, Parameter, as_tensor

# Beyond the first cut the mean excess is a short continued fraction. Beyond the second, a draw is
# by Newton's method, where a normal's tail would soon underflow.
_FRACTION, _NEWTON, _NEWTON_STEPS = 50.0, 8.0, 3


class Side(NamedTuple):
    sign: int
    bias: Parameter
    precision: Parameter


def _log_mills(cut: Tensor) -> Tensor:
    """Return the log of a normal's tail beyond the cut, over its density there (Mills' ratio)."""
    is_low, low = cut < 0, cut.clamp(max=0)
    scaled = 0.5 * torch.special.erfcx(cut.where(~is_low, -cut) * 0.5**0.5)
    square = 0.5 * low.square()
    tail = torch.where(is_low, 1 - scaled * torch.exp(-square), scaled)
    return tail.log() + square.where(is_low, 0) + 0.5 * math.log(2 * math.pi)


def _excess_moments(cut: Tensor, log_mills: Tensor) -> tuple[Tensor, Tensor]:
    """Return the excess's mean and its mean square."""
    far, near = cut.clamp(min=_FRACTION), torch.exp(-log_mills) - cut
    rest = 2 / (far + 3 / (far + 4 / (far + 5 / far)))
    mean = torch.where(cut > _FRACTION, 1 / (far + rest), near)
    return mean, torch.where(cut > _FRACTION, rest * mean, 1 - cut * near)


def _excess(cut: Tensor, log_mills: Tensor, beyond: Tensor) -> Tensor:
    """Return the excess that has this share of the side beyond it."""
    beyond = beyond.clamp(max=1 - 2**-53)
    near = -torch.special.ndtri(beyond * 0.5 * torch.erfc(cut * 0.5**0.5)) - cut
    target, hazard = -beyond.log(), torch.exp(-log_mills)
    far = 2 * target / (hazard + (hazard.square() + 2 * target).sqrt())
    for _ in range(_NEWTON_STEPS):
        there = _log_mills(cut + far)
        far = far - (far * (cut + far / 2) + log_mills - there - target) * there.exp()
    return torch.where(cut > _NEWTON, far, near).clamp(min=0)


class _Parts(NamedTuple):
    """The sides given an input, along a new first axis."""

    steps: Tensor  # The value of x for each unit of excess
    cuts: Tensor
    log_mills: Tensor
    log_masses: Tensor


class Rectified(Fused):
    """Its parameters are each side's bias, and then each side's precision."""

    @abstractmethod
    def sides(self) -> Sequence[Side]:
        """Return the positive side, and then any negative one."""

    def _parts(self, input: Tensor) -> _Parts:
        wide, sides = input.double(), self.sides()
        steps = [x.sign * as_tensor(x.precision, wide).double().rsqrt() for x in sides]
        cuts = [-(wide + x.bias) * step for x, step in zip(sides, steps, strict=True)]
        every = torch.broadcast_tensors(*steps, *cuts)
        step, cut = torch.stack(every[: len(sides)]), torch.stack(every[len(sides) :])
        log_mills = _log_mills(cut)
        return _Parts(step, cut, log_mills, log_mills + step.abs().log())

    def energy(self, x: Tensor) -> Tensor:
        plus, *minus = (x * (0.5 * side.precision * x - side.bias) for side in self.sides())
        return torch.where(x < 0, minus[0] if minus else math.inf, plus)

    def log_partition(self, input: Tensor) -> Tensor:
        return self._parts(input).log_masses.logsumexp(0).to(input)

    def _moments(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Return what each side adds to the mean and to the mean square."""
        steps, cuts, log_mills, log_masses = self._parts(input)
        (excess, square), weighed = _excess_moments(cuts, log_mills), log_masses.softmax(0) * steps
        return (weighed * excess).to(input), (weighed * steps * square).to(input)

    def mean(self, input: Tensor) -> Tensor:
        return self._moments(input)[0].sum(0)

    def sample(self, input: Tensor, uniform: Tensor) -> Tensor:
        """This is the inverse of the distribution function."""
        *parts, log_masses = self._parts(input)
        shares, uniform = log_masses.softmax(0), uniform.double()
        is_low = uniform < shares[1:].sum(0)
        step, cut, log_mills = (torch.where(is_low, x[-1], x[0]) for x in parts)
        beyond = torch.where(is_low, uniform / shares[-1], (1 - uniform) / shares[0])
        return (step * _excess(cut, log_mills, beyond)).to(input)

    def extremes(self, like: Tensor) -> tuple[Tensor, Tensor]:
        far = torch.full_like(like, math.inf)
        return -far if len(self.sides()) > 1 else torch.zeros_like(like), far

    def tilted(self, input: Tensor) -> Self:
        sides = self.sides()
        return type(self)(*(x.bias + input for x in sides), *(x.precision for x in sides))

    def slope(self, x: Tensor) -> Tensor:
        slopes = [side.precision * x - side.bias for side in self.sides()]
        return torch.where(x < 0, slopes[-1], slopes[0])

    def statistics(self, x: Tensor) -> Sequence[Tensor]:
        parts = [side.sign * (side.sign * x).relu() for side in self.sides()]
        return *parts, *(-0.5 * part.square() for part in parts)

    def mean_statistics(self, mean: Tensor, input: Callable[[], Tensor]) -> Sequence[Tensor]:
        means, squares = self._moments(input())
        return *means, *(-0.5 * squares)
