"""Annealed importance sampling in which no chain has to leave its mode.

Each chain starts from independent units with the moments of one mode, its base. The bases divide
each mode among them, and a chain's weight is multiplied by its base's part of the mode in which it
ends. So the mean weight is an unbiased estimate of Z, whatever the modes and the parts may be.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastrbm import _memory
from fastrbm._arguments import uniform
from fastrbm.modes.grouping import Modes
from fastrbm.views.protocol import Conditional, Path, State

# The power in the schedule from the modes' own bases, and the most that a chain counts for in a
# sample or a mean, against the mean weight.
_HURRY, _MOST_WEIGHT = 0.7, 8


class Plan(NamedTuple):
    """Which bases get the chains, and how they divide the modes."""

    modes: Modes
    shares: Tensor  # (bases, rows): of the chains, and 0 for a base that is unused
    claims: Tensor  # (bases, rows, modes): a chain's part of a mode is in proportion to these

    def take(self, rows: Tensor | slice) -> "Plan":
        return Plan(self.modes.take(rows), self.shares[:, rows], self.claims[:, rows])

    @property
    def n_bases(self) -> int:
        """The most that any row uses."""
        return int((self.shares > 0).sum(0).max())

    def labels(self, n_chains: int) -> Tensor:
        """Return the base of ``(n_chains, rows)``: one each, and the rest by their shares."""
        used, sums = (self.shares > 0).cumsum(0), self.shares.cumsum(0)
        ends = used + ((n_chains - used[-1]) * sums / sums[-1]).round().long()
        chains = torch.arange(n_chains, device=ends.device).expand(ends.shape[1], -1)
        return torch.searchsorted(ends.T.contiguous(), chains.contiguous(), right=True).T

    def totals(self, labels: Tensor, values: Tensor) -> Tensor:
        """Sum ``(..., rows)`` values by their labels, to ``(bases, rows)``."""
        labels, values = (x.flatten(0, -2) for x in torch.broadcast_tensors(labels, values))
        return torch.zeros_like(self.shares).scatter_add_(0, labels, values.double())

    def factors(self, labels: Tensor) -> Tensor:
        """Return what the weight is multiplied by, as `claims`, if the chains have these bases."""
        fractions = self.totals(labels, torch.ones_like(labels)) / len(labels)
        return self.claims / (fractions[..., None] * self.claims).sum(0)

    @property
    def is_broad(self) -> bool:
        """Whether the broad base has most of the chains."""
        return bool((self.shares[-1] / self.shares.sum(0)).mean() > 0.5)

    def schedule(self, n_steps: int) -> Tensor:
        return schedule(n_steps, lingering=self.is_broad)

    def path(self, conditional: Conditional, labels: Tensor) -> Path:
        labels = labels if self.n_bases > 1 else labels[:1]
        return conditional.path(
            self.modes.moments.take_along_dim(labels[..., None], 0), not self.shares[:-1].any()
        )


class Weighted(NamedTuple):
    """Chains whose mean weight estimates Z. The axes begin with rounds, chains and rows."""

    state: State
    log_weights: Tensor
    labels: Tensor  # Without the rounds
    factors: Tensor  # Which the weights include


def schedule(n_steps: int, *, lingering: bool = True) -> Tensor:
    """Return ``n_steps + 1`` inverse temperatures from 0 to 1.

    From the broad base they linger near 1, where a trained model's modes part and its chains slow
    down. From a mode's own they hurry there: a chain that leaves and returns gets a huge weight.
    """
    _memory.require(32 * n_steps, torch.device("cpu"), f"{n_steps:,} steps", "Lower n_steps.")
    left = torch.linspace(1, 0, n_steps + 1, dtype=torch.float64, device="cpu")
    return 1 - left ** (2 if lingering else _HURRY)


def run(
    conditional: Conditional,
    plan: Plan,
    like: State,
    shape: tuple[int, int],
    n_steps: int,
    generator: torch.Generator | None,
    own: slice = slice(None),
) -> Weighted:
    """Anneal this many rounds of this many chains, or their ``own`` ones. ``like`` is any state."""
    every = plan.labels(shape[1])
    labels = every[own]
    path, batch = plan.path(conditional, labels), (shape[0], *labels.shape)
    start = tuple(x[0].expand(*batch, -1) for x in like)
    state, log_weights = path.anneal(start, plan.schedule(n_steps), generator)
    factors = torch.ones_like(log_weights)
    if plan.n_bases > 1:
        rows = torch.arange(labels.shape[1], device=labels.device)
        factors = plan.factors(every)[labels, rows, plan.modes.of(conditional.inputs(state))]
    return Weighted(state, log_weights + path.base_log_z + factors.log(), labels, factors)


def capped(log_weights: Tensor) -> Tensor:
    """Cut each row's largest weights down to some multiple of the mean that is left.

    The bases have chains in proportion to their shares, so such a weight is mostly luck, at a
    temperature that the chain has forgotten.
    """
    excess = math.log(_MOST_WEIGHT / math.prod(log_weights.shape[:2]))
    for _ in range(20):
        log_weights = log_weights.minimum(log_weights.logsumexp((0, 1)) + excess)
    return log_weights


def picks(weights: Tensor, n: int, generator: torch.Generator | None) -> Tensor:
    """Resample systematically along the last axis, and return ``n`` indices in a random order."""
    edges = weights.cumsum(-1)
    offsets = uniform((*edges.shape[:-1], 1), edges.device, generator)
    points = (uniform((n,), edges.device, generator).argsort() + offsets) * (edges[..., -1:] / n)
    return torch.searchsorted(edges, points, right=True).clamp_(max=edges.shape[-1] - 1)
