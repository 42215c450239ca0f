"""Hamiltonian Monte Carlo, for gaps with more real cells than particles can cover."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastrbm._arguments import normal, uniform

# The acceptance that the steps' length is tuned to, the pace of that tuning, and the first length.
_ACCEPTANCE, _PACE, _FIRST_LENGTH = 0.75, 1.5, 0.1

# The leapfrog steps of successive trajectories. They differ, so that no period defeats them all.
_LEAPS = 3, 21, 8, 32, 13


def run(
    energy: Callable[[Tensor], tuple[Tensor, Tensor]],
    restart: Callable[[], None],
    x: Tensor,
    spread: Tensor,
    steps: int,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Return the ends of ``(chains, cells)`` and their mean, after a trajectory for every 2 steps.

    The first third of those tune the step along each cell, which starts as a part of ``spread``.
    ``restart`` is called before each, and energies are compared only within one. Beside its value,
    ``energy`` gives a term whose gradient is as large as the noise in its own. That noise would
    heat the chains, so friction takes out as much (Chen, Fox and Guestrin, 2014).
    """

    def evaluated(x: Tensor, n_terms: int = 1) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            terms = energy(x := x.clone().requires_grad_())
            slopes = (torch.autograd.grad(y.sum(), x, None, True)[0] for y in terms[:n_terms])
            return terms[0].detach()[:, None], *slopes

    x, length, n = x.double(), _FIRST_LENGTH, (steps + 1) // 2
    total, stiffness, heat = torch.zeros_like(x[0]), spread**-2, torch.zeros_like(x[0])
    for i in range(n):
        restart()
        value, slope, noise = evaluated(x, 2)
        heat = heat.lerp(noise.square().mean(0), max(0.1, 1 / (i + 1)))
        jitter = uniform(value.shape, x.device, generator)
        step = length * (0.5 + jitter) * stiffness.rsqrt()
        new, new_slope, momentum = x, slope, normal(x, generator)
        before = value + momentum.square().sum(1, True) / 2
        kept = 1 / (1 + step**2 * heat)
        for _ in range(_LEAPS[i % len(_LEAPS)]):
            before = before - ((1 - kept) * momentum**2).sum(1, True) / 2
            momentum = momentum * kept.sqrt()
            momentum = momentum - step * new_slope / 2
            new = new + step * momentum
            new_value, new_slope = evaluated(new.where(new.float().isfinite(), x))
            momentum = momentum - step * new_slope / 2
        after = new_value + momentum.square().sum(1, True) / 2
        chance = (before - after).clamp(max=0).exp().nan_to_num(0)
        taken = uniform(value.shape, x.device, generator) < chance
        x, slope = new.where(taken, x), new_slope.where(taken, slope)
        if i < n // 3:
            length *= math.exp(_PACE * (chance.mean().item() - _ACCEPTANCE))
            # The mean square of a slope is the mean curvature along its cell.
            stiffness = 0.7 * stiffness + 0.3 * slope.square().mean(0)
        else:
            total += x.mean(0)
    return x, total / (n - n // 3)
