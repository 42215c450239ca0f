"""Sums over one frame's missing cells, for many particles that differ only in their biases.

All the particles sum over the same points: every hidden state of a small model, and otherwise the
ends of chains that were annealed under a few biases which span theirs, or a pool around those. So
where the particles are alike their errors are too, and cancel in the weights. Behind a flow the
missing cells have no closed form, so a partly observed frame's points are whole frames.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastrbm._arguments import uniform
from fastrbm.models.model import Model
from fastrbm.models.piaf import PIAF
from fastrbm.modes import annealing, enumeration, pool, search
from fastrbm.modes.grouping import hidden_of
from fastrbm.modes.sums import Cover
from fastrbm.stack.stack import Stack
from fastrbm.views.protocol import Enumerable

# A sum has at most this many points.
_POINTS = 256

# A pool of this many draws is refitted this often, if it takes at most this many multiplications.
_DRAWS, _REFITS, _POOL_EFFORT = 2048, 3, 2**26

# Chains are annealed under at most this many biases, or until all are within this many nats of one.
_CENTRES, _NEAR = 8, 1.0

# Each has rounds of this many chains, as many as this many multiplications a sweep allow. A flow
# needs more, as its points have nothing summed out.
_CHAINS, _MOST_ROUNDS, _EFFORT, _FLOW_EFFORT = 32, 64, 2**22, 2**27

# A particle that picks a flow's frame takes this many Langevin steps from it.
_SWEEPS = 30

# Work is divided so that its largest tensor has about this many elements.
_ELEMENTS = 2**19

Shifts = Sequence[Tensor]  # The arguments of `Model.shifted`, with a row for each particle


class Sum(NamedTuple):
    points: Tensor
    log_weights: Tensor  # What each point counts for


def every_state(model: Model) -> Tensor | None:
    """Return all the hidden states, if they are few enough to be a sum's points."""
    conditional = model.machine.view().given()
    if not (enumeration.suits_rows(conditional) and 2**conditional.n_enumerated <= _POINTS):
        return None
    return next(enumeration.every_state(conditional.n_enumerated, _POINTS)).to(conditional.device)


def particle_cost(model: Model, observed: Tensor) -> int:
    """Return about the multiplications of one particle's terms, in a frame of this sequence."""
    n_hidden, states = model.shift_sizes[0], every_state(model)
    n_points = _POINTS if states is None else len(states)
    flow = sum(x.numel() for x in model.flow.parameters()) if isinstance(model, PIAF) else 0
    passes = _SWEEPS if (observed.any(1) & ~observed.all(1)).any() else 1
    return int(n_points * (100 + n_hidden + 8 * model.n_visible * model.binary) + passes * flow)


def _chances(shares: Tensor) -> Tensor:
    """Return each point's chance to be one of `_POINTS`. Later frames may favour unlikely ones."""
    roots = shares.sqrt().sort(descending=True).values
    room = _POINTS - torch.arange(_POINTS, device=roots.device)
    tails = roots.flip(0).cumsum(0).flip(0)[:_POINTS]
    # The likeliest are sure, and the rest share the room that is left (Fearnhead and Clifford).
    return (shares.sqrt() * (room / tails).max()).nan_to_num(0).clamp(max=1)


@dataclass(frozen=True)
class Frame:
    """``base`` remembers its landmarks. With nothing observed, a particle's terms sum to its Z."""

    base: Model
    visible: Tensor
    observed: Tensor

    @cached_property
    def _model(self) -> Model:
        """The flow if its points are frames, and else the machine."""
        return self.base if self.observed.any() else self.base.machine

    def _given(self, shifts: Shifts) -> Enumerable:
        rows = (x.expand(len(shifts[0]), -1) for x in (self.visible, self.observed))
        return cast(Enumerable, self._model.shifted(*shifts).given(*rows))

    def log_masses(self, shifts: Shifts, points: Tensor) -> Tensor:
        """Return ``(particles, points)`` in float64, less a constant that they all share."""
        if isinstance(self._model, PIAF):
            encoded, log_det = self._model.encode(points)
            machine, size = self._model.base.shifted(*shifts), _ELEMENTS // points.numel() + 1
            parts = (machine.of_rows(slice(i, i + size)) for i in range(0, len(shifts[0]), size))
            energies = torch.cat([x.free_energy(encoded[:, None]) for x in parts], 1)
            return (log_det[:, None] - energies).T.double()
        unshifted = self._model.given(self.visible[None], (seen := self.observed)[None])
        own, means = (x[:, 0] for x in cast(Enumerable, unshifted).given_hidden(points))
        result = torch.addmm(own, shifts[0].double(), points.double().T)
        if len(shifts) == 1:
            return result
        held, moves = self.visible[seen].double(), shifts[1][:, seen].double()
        view = cast(Stack, self._model.view())
        if not self.base.binary:
            precision = view.units(torch.float64)[0].tensors()["variance"].reciprocal()
            pulls = moves * precision.expand_as(seen)[seen]
            return result + pulls @ (held - means[:, seen]).T - (pulls * moves).sum(1, True) / 2
        fields = (
            points.float() @ view.weights[0].float().T + view.layers[0].tensors()["bias"].float()
        )[:, ~seen]
        parts = shifts[1][:, None, ~seen].float().split(_ELEMENTS // fields.numel() + 1)
        free = torch.cat([softplus(x + fields).sum(2) for x in parts]) - softplus(fields).sum(1)
        return result + (moves @ held)[:, None] + free

    def sum(self, shifts: Shifts, steps: int, generator: torch.Generator | None) -> Sum:
        """Return points that serve all these particles."""
        is_flow = isinstance(self._model, PIAF)
        if not is_flow and (states := every_state(self.base)) is not None:
            return Sum(states, torch.zeros_like(states[:, 0]))
        conditional = self._given(centres := self._centres(shifts))
        starts = search.starts(conditional, cast(Tensor, self.base.view().modes), generator)
        found = search.of_rows(conditional, starts, steps, _CHAINS // 2, generator, _CHAINS)
        rounds = min(
            (_FLOW_EFFORT if is_flow else _EFFORT) // (_CHAINS * conditional.cost) + 1, _MOST_ROUNDS
        )
        run = annealing.run(*found[:3], (rounds, _CHAINS), found.n_steps, generator)
        state = conditional.sweep(run.state, steps // 8 + 1, generator)
        ends = state[0] if is_flow else hidden_of(state).byte()
        log_weights = annealing.capped(run.log_weights).flatten(0, 1)
        points, places = ends.flatten(0, -2).unique(True, True, dim=0)
        each = log_weights.softmax(0).flatten() / log_weights.shape[1]
        shares = each.new_zeros(len(points)).index_add_(0, places, each)

        def mixture(x: Tensor) -> Tensor:
            """The chains are a sample of this mixture of the centres' distributions."""
            return (self.log_masses(centres, x) - log_weights.logsumexp(0)[:, None]).logsumexp(0)

        if not is_flow and _DRAWS * conditional.enumeration_cost <= _POOL_EFFORT:
            states, parts, variance = self._pooled(points.double(), mixture, generator)
            if variance < each @ each:
                points, shares = states.byte(), parts
        if len(points) > _POINTS:
            chances = _chances(shares)
            kept = annealing.picks(chances, _POINTS, generator).unique()
            points, shares = points[kept], shares[kept] / chances[kept]
        return Sum(points, shares.log() - mixture(points))

    def _pooled(
        self,
        states: Tensor,
        log_mass: Callable[[Tensor], Tensor],
        generator: torch.Generator | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a pool around these states, each one's share, and the variance of their sum.

        It finds the states that chains are slow to reach, and the likely ones add no noise.
        """
        proposal = pool.Proposal.of(self.base.machine.view(), states[:_POINTS])
        cover = Cover(proposal, _DRAWS, states, torch.zeros_like(states[:, 0]))
        shares = log_mass(states).softmax(0)
        for _ in range(_REFITS):
            likely = cover.states[annealing.picks(shares.sqrt(), _POINTS // 4, generator)]
            sure = cover.states[shares.topk(min(len(shares), _POINTS)).indices]
            centres = torch.cat([likely, proposal.law.settled(likely)])
            cover = cover.around(sure, centres, _DRAWS, generator)
            shares = (log_mass(cover.states) - cover.log_chances).softmax(0)
        return cover.states, shares, -cover.log_chances.expm1() @ shares**2

    def _centres(self, shifts: Shifts) -> Shifts:
        """Return the means of cells around the mean and the particles that are furthest apart."""
        places = shifts[0].float()
        if len(shifts) > 1 and (self.base.binary or self.observed.any()):
            scale = cast(Stack, self.base.machine.view()).layers[0].scale
            moves = shifts[1] if scale is None else shifts[1] * scale**0.5
            places = torch.cat([places, moves.float()], 1)
        gaps = (places - places.mean(0)).norm(dim=1)
        cells = torch.zeros_like(gaps, dtype=torch.int64)
        for cell in range(1, _CENTRES):
            if not gaps.max() > _NEAR:
                break
            new = (places - places[gaps.argmax()]).norm(dim=1)
            cells, gaps = cells.masked_fill(new < gaps, cell), gaps.minimum(new)
        members = (cells == cells.unique()[:, None]).float()
        return [(members @ x.float() / members.sum(1, True)).to(x) for x in shifts]

    def draw(
        self, shifts: Shifts, points: Tensor, terms: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Return a whole frame for each particle, given the logs of its terms."""
        # Evenly spread places give each point its share of particles that are alike, without noise.
        order, offset = uniform((2, len(terms), 1), terms.device, generator)
        edges = terms.softmax(1).cumsum(1)
        places = (order.argsort(0) + offset) * edges[:, -1:] / len(terms)
        picked = points[(edges[:, :-1] <= places).sum(1)]
        if isinstance(self._model, PIAF):
            # As chains of one row, the particles tune their steps together.
            flow = self._model.shifted(*(x[:, None] for x in shifts))
            chains = flow.given(self.visible[None], self.observed[None])
            return chains.sweep(chains.start(picked[:, None]), _SWEEPS, generator)[0][:, 0]
        drawn = self._given(shifts).from_hidden(picked, generator)[0]
        return self.base.decode(drawn) if isinstance(self.base, PIAF) else drawn.to(self.visible)
