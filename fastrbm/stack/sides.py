"""The odd layers of a stack and the even ones, each of which are independent given the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm._backends import formulas
from fastrbm.units.states import scaled
from fastrbm.units.unit import Unit
from fastrbm.views.protocol import Partial, State


@dataclass(frozen=True)
class Sides:
    """Checked layers in plain torch. A parity is 0 for the even layers, and 1 for the odd ones."""

    weights: Sequence[Tensor]
    units: Sequence[Unit]

    def input(self, index: int, state: Partial) -> Tensor:
        given: Sequence[Tensor] = state  # type: ignore[assignment]
        return scaled(self.units[index], formulas.field(index, given, self.weights, self.units))

    def inputs(self, parity: int, state: Partial) -> dict[int, Tensor]:
        return {i: self.input(i, state) for i in range(parity, len(self.units), 2)}

    def log_mass(self, parity: int, state: Partial) -> Tensor:
        """Return ``log Σ exp(-E)`` over the layers of the other parity, in float64.

        Only the layers of this parity are read. They must have the weights' dtype.
        """
        inputs = self.inputs(1 - parity, state)
        terms = [
            layer.log_partition(inputs[i]) if i in inputs else -layer.energy(x)  # type: ignore[arg-type]
            for i, (layer, x) in enumerate(zip(self.units, state, strict=True))
        ]
        return torch.stack([term.sum(-1, dtype=torch.float64) for term in terms]).sum(0)

    def means(self, parity: int, state: Partial) -> State:
        """Return the state with the layers of this parity at their means, given the others."""
        means = {i: self.units[i].mean(x) for i, x in self.inputs(parity, state).items()}
        return tuple(means.get(i, x) for i, x in enumerate(state))  # type: ignore[misc]

    def zeros(self, index: int) -> Tensor:
        """Return no input, for each unit of a layer."""
        weight = self.weights[max(index - 1, 0)]
        return weight.new_zeros(weight.shape[min(index, 1)])

    def undecided(self, index: int) -> Tensor:
        """Return a layer's means with no input and no bias: one half, for bits."""
        return self.units[index].unbiased().mean(self.zeros(index))
