"""Ladders whose rungs are whole models: moving samples from one rung to another."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fastrbm._arguments import generator_device
from fastrbm.views.protocol import State, View, view_of


class Rung(Protocol):
    def view(self) -> View: ...

    def state_energy(self, state: State) -> Tensor: ...


def rung_of(model: Any) -> Any:
    """Return the machine beneath any wrappers, which is where the chains live."""
    view_of(model)
    while hasattr(model, "base"):
        model = model.base
    return model


def layout(model: Any) -> str:
    """Return in words what the rungs of one ladder must share."""
    like = next(model.parameters())
    shapes = ", ".join(str(tuple(x.shape)) for x in model.state_dict().values())
    return f"a {type(model).__name__} with {like.dtype} tensors of {shapes} on {like.device}"


@torch.no_grad()
def energy(model: Rung, state: State) -> Tensor:
    """Return the free energy of each chain in float64. A sweep must follow any move made on it."""
    return model.state_energy(state).double()


def taken(state: State, indices: Tensor | slice) -> State:
    return tuple(x[indices] for x in state)


def joined(states: Sequence[State]) -> State:
    return tuple(torch.cat(layers) for layers in zip(*states, strict=True))


def uniform(
    shape: Sequence[int], device: torch.device, generator: torch.Generator | None
) -> Tensor:
    source = generator_device(generator, device)
    return torch.rand(shape, generator=generator, device=source, dtype=torch.float64).to(device)


def resampled(state: State, log_weights: Tensor, generator: torch.Generator | None) -> State:
    """Return as many chains, with each one in proportion to its weight, to within one.

    They are counted off in the order of their weights, so a mode that gains or loses as a whole
    gets its share with hardly any noise.
    """
    n, device = len(log_weights), log_weights.device
    ordered, order = log_weights.sort(stable=True)
    points = (torch.arange(n, device=device) + uniform((), device, generator)) / n
    places = torch.searchsorted(ordered.softmax(0).cumsum(0), points).clamp(max=n - 1)
    shuffle = uniform((n,), device, generator).argsort()
    return taken(state, order[places[shuffle]])


def acceptance(lower: Tensor, upper: Tensor) -> float:
    """Return the mean chance of a swap, over all pairs of a lower rung's sample and an upper one's.

    Each argument is the lower rung's energy less the upper one's, at one rung's samples.
    """
    lower = lower.sort().values
    below = torch.searchsorted(lower, upper.contiguous())
    sums = torch.cat([lower.new_full((1,), -torch.inf), lower.logcumsumexp(0)])
    return ((len(lower) - below + (sums[below] - upper).exp()).mean() / len(lower)).item()
