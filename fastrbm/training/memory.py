"""What a fitted model keeps of where its modes are, and what may be stored in place of rows."""

import torch
from torch import Tensor

from fastrbm._ranks import Ranks, seeded
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.modes.grouping import hidden_of
from fastrbm.views.protocol import State, View

# Chains start at this many rows, and take this many sweeps.
_MOST_ROWS, _SWEEPS = 1024, 20

# A chain can stay at its row, and its hidden state then spells that out. So only the mean of at
# least this many similar chains is kept (microaggregation), and of bits their majority.
_GROUP = 10

# At most this many earlier states stay, where they are further from the new ones than this share of
# the rows' chains are.
_MOST_EARLIER, _COVERED = 64, 0.9


@torch.no_grad()
def remember(model: Model | Recurrent, rows: Tensor, ranks: Ranks) -> None:
    """Set ``model.machine.modes`` to hidden states that many of these training rows lead to.

    The modes of earlier rows may have survived, so those that these rows do not show are kept too.
    """
    view = (model.base if isinstance(model, Recurrent) else model).view()

    def settled(state: State) -> Tensor:
        return hidden_of(view.sweep(state, _SWEEPS, seeded(0, state[0].device))).cpu().float()

    def hidden_states() -> Tensor | None:
        start = view.start(view.rows("data", rows[:_MOST_ROWS]))
        if len(start[0]) < _GROUP:
            return view.modes
        kept = _group_means(chains := settled(start))
        if view.has_marginal:
            kept = (kept > 0.5).float()
        if view.modes is not None:
            earlier = settled(view.start_from_odd(view.modes, seeded(1, start[0].device)))
            reach = _distances(chains, kept).amin(1).quantile(_COVERED)
            kept = torch.cat([kept, _beyond(earlier, kept, reach)])
        return kept.bool() if view.has_marginal else kept

    model.machine.modes = ranks.first(hidden_states)


@torch.no_grad()
def stand_ins(view: View, state: State, generator: torch.Generator) -> State:
    """Return new chains that owe nothing to these but the nearest of the remembered states."""
    if view.modes is None:
        fresh = view.random_start(len(state[0]), generator)
    else:
        hidden = hidden_of(view.sweep(state, 1, generator)).float()
        modes = view.modes.to(hidden)
        fresh = view.start_from_odd(modes[_distances(hidden, modes).argmin(1)], generator)
    return view.sweep(fresh, _SWEEPS, generator)


def _distances(these: Tensor, those: Tensor) -> Tensor:
    """Return each pair's squared distance, which is the number of bits in which they differ."""
    return these.square().sum(1, keepdim=True) - 2 * these @ those.T + those.square().sum(1)


def _group_means(left: Tensor) -> Tensor:
    kept, squares = [], left.square().sum(1)
    while len(left) >= _GROUP:
        # These are squared distances, less a constant.
        outermost = left[squares.addmv(left, left.mean(0), alpha=-2).argmax()]
        order = squares.addmv(left, outermost, alpha=-2).argsort()
        kept.append(left[order[:_GROUP]].mean(0))
        left, squares = left[rest := order[_GROUP:]], squares[rest]
    return torch.stack(kept)


def _beyond(states: Tensor, kept: Tensor, reach: Tensor) -> Tensor:
    """Return states that are out of the reach of those kept and of each other, furthest first."""
    gaps, picks = _distances(states, kept).amin(1), list[int]()
    while len(picks) < _MOST_EARLIER and gaps.max() > reach:
        picks.append(int(gaps.argmax()))
        gaps = gaps.minimum(_distances(states, states[picks[-1:]])[:, 0])
    return states[picks]
