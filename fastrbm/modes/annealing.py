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
from fastrbm._transfers import send
from fastrbm.modes.grouping import Modes
from fastrbm.views.protocol import Conditional, Path, State

# The power in the schedule from the modes' own bases, and the most that a chain counts for in a
# sample or a mean, against the mean weight.
_HURRY, _MOST_WEIGHT = 0.7, 8


class Form(NamedTuple):
    """What the host must know of a `Plan`."""

    n_bases: int  # The most that any row uses
    is_broad: bool  # Whether the broad base has most of the chains
    is_only_broad: bool


class Plan(NamedTuple):
    """Which bases get the chains, and how they divide the modes."""

    modes: Modes
    shares: Tensor  # (bases, rows): of the chains, and 0 for a base that is unused
    claims: Tensor  # (bases, rows, modes): a chain's part of a mode is in proportion to these

    def take(self, rows: Tensor | slice) -> "Plan":
        return Plan(self.modes.take(rows), self.shares[:, rows], self.claims[:, rows])

    def labels(self, n_chains: int) -> Tensor:
        """Return the base of ``(n_chains, rows)``: one each, and the rest by their shares."""
        used, sums = (self.shares > 0).cumsum(0), self.shares.cumsum(0)
        ends = used + ((n_chains - used[-1]) * sums / sums[-1]).round().long()
        chains = torch.arange(n_chains, device=ends.device).expand(ends.shape[1], -1)
        return torch.searchsorted(ends.T.contiguous(), chains.contiguous(), right=True).T

    def factors(self, labels: Tensor) -> Tensor:
        """Return what the weight is multiplied by, as `claims`, if the chains have these bases."""
        fractions = totals(labels, torch.ones_like(labels), len(self.shares)) / len(labels)
        return self.claims / (fractions[..., None] * self.claims).sum(0)

    def form(self) -> Form:
        """It waits for the device, so ask once."""
        used, broad = self.shares > 0, (self.shares[-1] / self.shares.sum(0)).mean() > 0.5
        n_bases, is_broad, has_own = torch.stack(
            [used.sum(0).max(), broad, used[:-1].any()]
        ).tolist()
        return Form(n_bases, bool(is_broad), not has_own)

    def path(self, conditional: Conditional, labels: Tensor, form: Form) -> Path:
        labels = labels if form.n_bases > 1 else labels[:1]
        return conditional.path(
            self.modes.moments.take_along_dim(labels[..., None], 0), form.is_only_broad
        )


class Weighted(NamedTuple):
    """Chains whose mean weight estimates Z. The axes begin with rounds, chains and rows."""

    state: State
    log_weights: Tensor
    labels: Tensor  # Without the rounds
    factors: Tensor  # Which the weights include

    def resampled(self, n: int, generator: torch.Generator | None) -> State:
        weights = capped(self.log_weights).flatten(0, 1).T.contiguous().softmax(1)
        chains = picks(weights, n, generator).T
        return tuple(x.flatten(0, 1).take_along_dim(chains[..., None], 0) for x in self.state)


def totals(labels: Tensor, values: Tensor, n_bases: int) -> Tensor:
    """Sum ``(chains, rows)`` values by their labels, to ``(bases, rows)``."""
    sums = values.new_zeros(n_bases, labels.shape[1], dtype=torch.float64)
    return sums.scatter_add_(0, labels, values.double())


def schedule(n_steps: int, device: torch.device, *, lingering: bool = True) -> Tensor:
    """Return ``n_steps + 1`` inverse temperatures from 0 to 1.

    From the broad base they linger near 1, where a trained model's modes part and its chains slow
    down. From a mode's own they hurry there: a chain that leaves and returns gets a huge weight.
    """
    _memory.require(32 * n_steps, torch.device("cpu"), f"{n_steps:,} steps", "Lower n_steps.")
    left = torch.linspace(1, 0, n_steps + 1, dtype=torch.float64, device="cpu")
    return send(1 - left ** (2 if lingering else _HURRY), device)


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
    every, form = plan.labels(shape[1]), plan.form()
    labels = every[own]
    path, batch = plan.path(conditional, labels, form), (shape[0], *labels.shape)
    start = tuple(x[0].expand(*batch, -1) for x in like)
    betas = schedule(n_steps, conditional.device, lingering=form.is_broad)
    state, log_weights = path.anneal(start, betas, generator)
    factors = torch.ones_like(log_weights)
    if form.n_bases > 1:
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
