"""Metropolis-adjusted Langevin steps, which anneal from independent logistic variables."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastrbm._arguments import normal, uniform

# The acceptance that the steps' length is tuned to, and the pace of that tuning. All the chains of
# a row share it, so that no chain's own past biases it.
_ACCEPTANCE, _PACE = 0.85, 1.0

# A step keeps this much of the last one's momentum, which carries it along narrow ridges
# (Horowitz, 1991). A refusal turns the chain back, so those must be rare.
_PERSISTENCE = 0.9


def sloped(function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return an energy as ``(..., 1)``, and its gradient."""
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        energy = function(x)
        return energy.detach()[..., None], torch.autograd.grad(energy.sum(), x)[0]


class Chains:
    """Chains at ``(..., rows, n)``, of which the ``free`` values move."""

    def __init__(self, function: Callable[[Tensor], Tensor], z: Tensor, free: Tensor) -> None:
        self.function, self.z, self.free = function, z, free
        self.energy, self.slope = sloped(function, z)
        self.length = z.new_ones(z.shape[-2], 1)
        self.momentum: Tensor | None = None

    def base_energy(self, z: Tensor) -> Tensor:
        """Return minus the log of the logistic density."""
        return ((2 * softplus(z) - z) * self.free).sum(-1, keepdim=True)

    def step(self, generator: torch.Generator | None, beta: float = 1.0) -> None:
        """Leave ``β function + (1 - β) base_energy`` in equilibrium."""

        def drift(z: Tensor, slope: Tensor) -> Tensor:
            return 0.5 * length * (slope if beta == 1 else (z / 2).tanh().lerp(slope, beta))

        # A random length serves the narrow parts of a density as well as the wide ones.
        length = (2 * uniform(self.energy.shape, self.z.device, generator) - 1.5).exp().to(self.z)
        length = length * self.length * self.free
        noise, forth = normal(self.z, generator), drift(self.z, self.slope)
        if self.momentum is not None:
            noise = _PERSISTENCE * self.momentum + math.sqrt(1 - _PERSISTENCE**2) * noise
        z = self.z + length * (noise - forth)
        energy, slope = sloped(self.function, z)
        back = forth + drift(z, slope) - noise
        log_ratio = 0.5 * (noise.square() - back.square()).sum(-1, keepdim=True)
        log_ratio += beta * (self.energy - energy)
        if beta < 1:
            log_ratio += (1 - beta) * (self.base_energy(self.z) - self.base_energy(z))
        chance = log_ratio.clamp(max=0).exp().nan_to_num(0)
        accepted = uniform(chance.shape, chance.device, generator) < chance
        self.z, self.slope = z.where(accepted, self.z), slope.where(accepted, self.slope)
        self.energy = energy.where(accepted, self.energy)
        self.momentum = -back.where(accepted, noise)
        self.length = self.length * (_PACE * (chance.flatten(0, -3).mean(0) - _ACCEPTANCE)).exp()
