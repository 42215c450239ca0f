"""Adam's steps in a stream, in coordinates that suit the machine as it now is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrbm import Phases
from fastrbm.models.layered import LayeredModel
from fastrbm.models.model import Model
from fastrbm.training import trust

# The layers' running means move at this pace.
_PACE = 0.1

# Adam would otherwise give full steps to the weights of a column that hardly ever changes, which
# grow a mode far from the data.
_EPSILON = 1e-3


class MachineSteps:
    """Adam acts on ``moves``, which start each step at zero, and `_moved` says what they do."""

    def __init__(self, machine: Model) -> None:
        self.machine, self.means = machine, list[Tensor]()
        self.moves = [torch.zeros_like(x, requires_grad=True) for x in self._parameters()]
        self.adam = torch.optim.Adam(self.moves, betas=(0.9, 0.99), eps=_EPSILON, fused=True)
        self.limit = trust.default_limit(machine)

    def step(self, phases: Phases, rate: float) -> None:
        """Take a step from the gradients that the machine's parameters hold."""
        parameters = self._parameters()
        before = [x.detach().clone() for x in parameters]
        if isinstance(self.machine, LayeredModel):
            self._follow(phases)
        torch.autograd.backward(self._moved(before), [x.grad for x in parameters])
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        self.adam.zero_grad()
        with torch.no_grad():
            energies = self._energies(phases)
            torch._foreach_copy_(parameters, self._moved(before))
            if (length := (self._energies(phases) - energies).std().item()) > self.limit:
                torch._foreach_mul_(self.moves, self.limit / length)
                torch._foreach_copy_(parameters, self._moved(before))
            torch._foreach_zero_(self.moves)

    def _parameters(self) -> list[Tensor]:
        if not isinstance(self.machine, LayeredModel):
            return [*self.machine.parameters()]
        weights, biases, log_variance = self.machine.tensors()
        return [*weights, *biases, *([] if log_variance is None else [log_variance])]

    def _energies(self, phases: Phases) -> Tensor:
        return torch.cat([self.machine.state_energy(x) for x in (phases.data, phases.model)])

    @torch.no_grad()
    def _follow(self, phases: Phases) -> None:
        visible, *hidden = (x for x in phases.data if x is not None)
        means = [x.mean(0) for x in (visible, *(hidden or [self.machine(visible)]))]
        self.means = [x.lerp(y, _PACE) for x, y in zip(self.means or means, means, strict=True)]

    def _moved(self, before: Sequence[Tensor]) -> list[Tensor]:
        """Return the parameters after the moves.

        Layers are measured from their means, and Gaussian visibles in their standard deviations.
        A spike-and-slab RBM's parameters are free of scale as they stand.
        """
        after = [x + move for x, move in zip(before, self.moves, strict=True)]
        if not self.means:
            return after
        depth = len(self.means) - 1
        inputs = self.means[0], self.means[0]
        if not self.machine.binary:
            old, new = (torch.exp(0.5 * x[-1]) for x in (before, after))
            after[0] = (before[0] / old[:, None] + self.moves[0]) * new[:, None]
            after[depth] = before[depth] + old * self.moves[depth]
            inputs = self.means[0] / old**2, self.means[0] / new**2
        for i in range(depth):
            below = inputs if i == 0 else (self.means[i], self.means[i])
            lower, upper = depth + i, depth + i + 1
            after[lower] = after[lower] - (after[i] - before[i]) @ self.means[i + 1]
            after[upper] = after[upper] - (below[1] @ after[i] - below[0] @ before[i])
        return after
