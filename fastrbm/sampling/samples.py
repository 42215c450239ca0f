"""What the ``sample`` of a model or a stack does."""

from typing import Any

import torch
from torch import Tensor

from fastrbm._arguments import count
from fastrbm._data import require_numbers
from fastrbm.modes import draws
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.sampler import Sampler, check_sampler
from fastrbm.views.protocol import Viewable

_STEPS = 1000


@torch.no_grad()
def draw_samples(
    model: Viewable,
    machine: Viewable,
    n: int,
    steps: int | None,
    sampler: Sampler | None,
    data: Any,
    generator: torch.Generator | None,
) -> Tensor:
    """``machine`` is the model without any wrappers."""
    n, view = count("n", n, least=0), model.view()
    if steps is None:
        steps = 0 if data is None and sampler is None else _STEPS
    sampler = Gibbs() if sampler is None else check_sampler(sampler)
    steps = count("steps", steps, least=0)
    if data is None:
        if isinstance(model, torch.nn.Module):
            require_numbers(model)
        view.require_chains(n)
        state: Any = draws.of_model(view, n, generator)
        if not isinstance(sampler, Gibbs):
            state = sampler.init(machine, n, data=state[0] if n else None, generator=generator)
    else:
        state = sampler.init(model, n, data=data, generator=generator)
    state, _ = sampler.step(model, state, repeats=steps, generator=generator)
    return sampler.visible(state)
