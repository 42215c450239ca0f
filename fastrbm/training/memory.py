"""What a fitted model keeps of where its modes are."""

import torch
from torch import Tensor

from fastrbm._ranks import Ranks, seeded
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.modes.grouping import hidden_of

# Chains start at this many rows, and take this many sweeps.
_MOST_ROWS, _SWEEPS = 1024, 20

# A chain can stay at its row, and its hidden state then spells that out. So only the majority of at
# least this many similar chains is kept (microaggregation).
_GROUP = 10


@torch.no_grad()
def remember(model: Model | Recurrent, rows: Tensor, ranks: Ranks) -> None:
    """Set ``model.machine.modes`` to hidden states that many of these training rows lead to."""
    view = (model.base if isinstance(model, Recurrent) else model).view()

    def hidden_states() -> Tensor | None:
        start = view.start(view.rows("data", rows[:_MOST_ROWS]))
        state = view.sweep(start, _SWEEPS, seeded(0, start[0].device))
        left, kept = hidden_of(state).cpu().float(), []
        while len(left) >= _GROUP:
            outermost = left[(left - left.mean(0)).abs().sum(1).argmax()]
            order = (left - outermost).abs().sum(1).argsort()
            kept.append(left[order[:_GROUP]].mean(0) > 0.5)
            left = left[order[_GROUP:]]
        return torch.stack(kept) if kept else None

    model.machine.modes = ranks.first(hidden_states)
