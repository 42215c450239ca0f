"""What a fitted model keeps of where its modes are."""

import torch
from torch import Tensor

from fastrbm._ranks import Ranks, seeded
from fastrbm.models.model import Model
from fastrbm.models.recurrent import Recurrent

_SWEEPS = 100


@torch.no_grad()
def remember(model: Model | Recurrent, rows: Tensor, ranks: Ranks) -> None:
    """Set ``model.machine.modes`` to hidden states of chains that started at some training rows."""
    view = (model.base if isinstance(model, Recurrent) else model).view()

    def hidden_states() -> Tensor:
        start = view.start(view.rows("data", rows))
        state = view.sweep(start, _SWEEPS, seeded(0, start[0].device))
        return torch.cat(state[1::2], 1).bool().unique(dim=0).cpu()

    model.machine.modes = ranks.first(hidden_states)
