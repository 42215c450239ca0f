"""Telling modes apart, by where some chains stay.

The hidden units' inputs are divided into cells, each around a centre. Cells between which the
chains move within a few sweeps are merged, and what is left are the modes. Tensors have an axis for
the rows of a `Conditional`, each of which has modes of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fastrbm.views.protocol import Conditional, State, joined

_SNAPSHOTS, _MOST_CELLS, _LLOYD_STEPS = 8, 64, 2

# With the one that covers them all
MOST_MODES = _MOST_CELLS + 1

# Cells are merged until a chain stays in its mode, from one snapshot to the next, with this chance.
_STAYING = 0.8

# An input is measured in its typical change between snapshots, but in no less than this.
_LEAST_SPREAD = 0.05

# A chain lacks a cell if its squared distance from every centre is this much for each input.
_APART = 6.0


class Trace(NamedTuple):
    """What some chains did. The axes begin with the chains and the rows."""

    state: State  # At the end
    inputs: Tensor  # With a third axis for the snapshots, as have the others
    moments: Tensor
    hidden: Tensor

    def take(self, chains: Tensor) -> "Trace":
        state = tuple(x[chains] for x in self.state)
        return Trace(state, *(x[chains] for x in self[1:]))


class Modes(NamedTuple):
    """The modes of each row. The last covers them all, and some before it may be unused."""

    moments: Tensor  # (modes, rows, moments)
    sizes: Tensor  # (modes, rows): the share of the chains in each
    owners: Tensor  # (cells, rows): the mode of each
    centres: Tensor  # (cells, rows, inputs), in spreads from the origin
    origin: Tensor  # (1, rows, inputs)
    spread: Tensor  # (1, rows, inputs)

    def take(self, rows: Tensor | slice) -> "Modes":
        return Modes(*(x[:, rows] for x in self))

    @property
    def divided(self) -> Tensor:
        """The rows that have several modes."""
        return (self.sizes[1:-1] > 0).any(0).nonzero()[:, 0]

    def of(self, inputs: Tensor) -> Tensor:
        """Return the mode at each place: ``(..., rows, inputs) -> (..., rows)``."""
        cells = _nearest((inputs - self.origin[0]) / self.spread[0], self.centres)
        return self.owners.gather(0, cells.flatten(0, -2)).view(cells.shape)


def hidden_of(state: State) -> Tensor:
    """Return the odd layers side by side, or the spikes."""
    hidden = torch.cat(state[1::2], -1)
    return hidden if hidden.is_floating_point() else hidden.float()


def watch(
    conditional: Conditional, state: State, lag: int, generator: torch.Generator | None
) -> Trace:
    """Let the chains settle, and take snapshots that are ``lag`` sweeps apart."""
    state, seen = conditional.sweep(state, lag, generator), []
    for _ in range(_SNAPSHOTS):
        state = conditional.sweep(state, lag, generator)
        seen.append(state)
    every = joined(seen)
    found = *conditional.statistics(every), hidden_of(every)
    return Trace(state, *(x.unflatten(0, (_SNAPSHOTS, -1)).movedim(0, 2) for x in found))


def group(trace: Trace, weights: Tensor, merits: Tensor | None = None) -> Modes:
    """Give each chain a cell, and merge those.

    Args:
        weights: What each chain counts for in the moments.
        merits: Of many chains, those with high ones are sure to get cells. There is then one row.
    """
    inputs = trace.inputs.movedim(2, 0)
    origin = inputs.mean((0, 1))[None]
    spread = inputs.diff(dim=0).abs().flatten(0, 1).median(0).values.clamp(min=_LEAST_SPREAD)[None]
    points = (inputs - origin) / spread
    centres = _seeds(points, merits)
    n_cells = len(centres)
    for _ in range(_LLOYD_STEPS):
        members = one_hot(_nearest(points, centres), n_cells).to(points)
        sizes = members.sum((0, 1)).T[..., None]
        centres = (torch.einsum("tnrk,tnrf->krf", members, points) / sizes).where(
            sizes > 0, centres
        )

    cells = _nearest(points, centres)
    moves = (n_cells * cells[:-1] + cells[1:]).flatten(0, 1).T
    counts = centres.new_zeros(len(moves), n_cells**2)
    counts.scatter_add_(1, moves, torch.ones_like(moves, dtype=counts.dtype))
    by_row = centres.transpose(0, 1)
    nearness = (torch.cdist(by_row, by_row).square() + 1) ** -2
    owners = _merged(counts.unflatten(1, (n_cells, n_cells)), nearness).T

    labels = owners.gather(0, cells.flatten(0, 1)).view(cells.shape)
    members = one_hot(labels, int(owners.max()) + 2).to(trace.moments)
    members[..., -1] = 1
    members *= weights.to(members)[:, None, None]
    sizes = members.sum((0, 1)).T
    moments = torch.einsum("tnrk,nrts->krs", members, trace.moments) / sizes[..., None]
    moments = moments.where(sizes[..., None] > 0, moments[-1])
    return Modes(moments, (sizes / sizes[-1]).double(), owners, centres, origin, spread)


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    nearness = torch.einsum("...rf,krf->...rk", points, centres)
    return nearness.sub_(centres.square().sum(-1).T, alpha=0.5).argmax(-1)


def _seeds(points: Tensor, merits: Tensor | None) -> Tensor:
    """Pick centres among the first and the last snapshots, each the furthest from those before.

    With ``merits``, every other one is the best of those that lack a cell.
    """
    n_chains, n_rows, n_inputs = points.shape[1:]
    points = torch.cat([points[0], points[-1]]).transpose(0, 1)
    distances, rows = (
        torch.cdist(points, points).square(),
        torch.arange(n_rows, device=points.device),
    )
    gaps, seeds = torch.full_like(distances[:, 0], torch.inf), []
    # Any point that lacks a cell then ranks above all the others, which rank by their gaps.
    ranks = (
        None if merits is None else _APART * n_inputs * (2 + merits.argsort().argsort().repeat(2))
    )
    for i in range(min(_MOST_CELLS, n_chains)):
        wants = gaps if ranks is None or i % 2 else ranks.where(gaps > _APART * n_inputs, gaps)
        seeds.append(wants.argmax(1))
        gaps = gaps.minimum(distances[rows, seeds[-1]])
    return points[rows, torch.stack(seeds)]


def _merged(counts: Tensor, nearness: Tensor) -> Tensor:
    """Number the modes, and return that of each cell, from ``(rows, from, to)`` counts of moves."""
    # A small cell must not follow the one chain that happened to leave its mode from there.
    n_cells, ties = counts.shape[1], (counts + counts.mT) * nearness
    together = torch.eye(n_cells, dtype=counts.dtype, device=counts.device).expand_as(counts)
    while True:
        flows, apart = together @ counts, together == 0
        leaving, total = (flows * apart).sum(2, keepdim=True), flows.sum(2, keepdim=True)
        arrivals = together @ counts.sum(1)[..., None]
        leaks, is_empty = leaving > (1 - _STAYING) * total, total + arrivals == 0
        if not (leaks | is_empty).any():
            firsts = together.argmax(2)
            is_first = firsts == torch.arange(n_cells, device=firsts.device)
            return (is_first.cumsum(1) - 1).gather(1, firsts)
        targets = nearness.where(is_empty, together @ ties @ together).masked_fill(~apart, -1)
        links = one_hot(targets.argmax(2), n_cells) * (leaks | is_empty)
        together = together + links + links.mT
        for _ in range(n_cells.bit_length()):
            together = (together @ together).clamp_(max=1)
