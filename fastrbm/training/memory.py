"""What a fitted model keeps of where its modes are."""

import torch
from torch import Tensor

from fastrbm._ranks import Ranks, seeded
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent
from fastrbm.modes.grouping import hidden_of

# Chains start at this many rows. They take this many sweeps, so that what is kept are states of the
# model and not codes of the rows.
_MOST_ROWS, _SWEEPS = 1024, 100

# This many states are kept as they come, and as many for being the furthest from those before.
_KEPT = 64


@torch.no_grad()
def remember(model: Model | Recurrent, rows: Tensor, ranks: Ranks) -> None:
    """Set ``model.machine.modes`` to hidden states of chains that started at some training rows."""
    view = (model.base if isinstance(model, Recurrent) else model).view()

    def hidden_states() -> Tensor:
        start = view.start(view.rows("data", rows[:_MOST_ROWS]))
        hidden = hidden_of(view.sweep(start, _SWEEPS, seeded(0, start[0].device))).cpu()
        signs, kept = 2 * hidden.float() - 1, [*range(min(_KEPT, len(hidden)))]
        likeness = (signs @ signs[kept].T).amax(1)
        while len(kept) < 2 * _KEPT and likeness.min() < signs.shape[1]:
            kept.append(int(likeness.argmin()))
            likeness = likeness.maximum(signs @ signs[kept[-1]])
        return hidden[kept]

    model.machine.modes = ranks.first(hidden_states)
