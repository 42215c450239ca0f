"""A stack of layers with its even ones summed out, as jumps between modes need it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm._backends.formulas import sent
from fastrbm._backends.units import scaled
from fastrbm.views.stack import Partial, Stack


class OddSide:
    """A model as a law of its odd layers alone, which lie side by side in one float64 row."""

    def __init__(self, view: Stack) -> None:
        with torch.no_grad():
            self.sides, self.sizes = view.sides(torch.float64), view.sizes

    def log_marginal(self, odd: Tensor) -> Tensor:
        """Return ``log Σ exp(-E)`` over the even layers: ``(..., odd units) -> (...)``."""
        return self.sides.log_mass(1, apart(odd, self.sizes))

    def posterior(self, state: Partial) -> Tensor:
        """Return the odd units' means, given the even layers of ``state``."""
        given: Sequence[Tensor] = state  # type: ignore[assignment]
        even = [None if i % 2 else _widened(given[i]) for i in range(len(self.sizes))]
        return torch.cat(self.sides.means(1, even)[1::2], dim=-1)

    def settled(self, odd: Tensor) -> Tensor:
        """Return the odd units' means, with the even layers at their means given ``odd``."""
        return self.posterior(self.sides.means(0, apart(odd, self.sizes)))


class HiddenSide:
    """The same for a single hidden layer, in fewer steps. Its rows come as a matrix."""

    def __init__(self, view: Stack) -> None:
        with torch.no_grad():
            self.weight, (self.lowest, hidden) = view.weights[0].double(), view.units(torch.float64)
        self.down, self.bias = self.weight.T, hidden.parameters()["bias"]

    def _tilt(self, odd: Tensor) -> Tensor:
        return scaled(self.lowest, odd.mm(self.down))

    def log_marginal(self, odd: Tensor) -> Tensor:
        # A unit that is off adds nothing, even at a bias of -inf.
        bias = self.bias.clamp(min=-1e300)
        return self.lowest.log_partition(self._tilt(odd)).sum(1).addmv_(odd, bias)

    def posterior(self, state: Partial) -> Tensor:
        assert state[0] is not None
        return sent(self.lowest, _widened(state[0]), self.weight).add_(self.bias).sigmoid_()

    def settled(self, odd: Tensor) -> Tensor:
        return self.posterior([self.lowest.expectation(self._tilt(odd))])


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def apart(odd: Tensor, sizes: list[int]) -> Partial:
    """Return the state whose odd layers lie side by side in ``odd``."""
    parts = odd.split_with_sizes(sizes[1::2], -1)
    return [parts[i // 2] if i % 2 else None for i in range(len(sizes))]
