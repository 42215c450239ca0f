"""Ladders whose rungs are whole models: moving samples from one rung to another."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastrbm._torch import tree_flatten
from fastrbm.modes.annealing import picks
from fastrbm.views.protocol import State, View, view_of


class Rung(Protocol):
    def view(self) -> View: ...

    def state_energy(self, state: State) -> Tensor: ...


class _HeldStack(nn.Module):
    """A stack's tensors as a module, which a trajectory can copy and move."""

    def __init__(self, stack: Any) -> None:
        super().__init__()
        leaves, self.structure = tree_flatten(stack)
        self.leaves = nn.ParameterList(nn.Parameter(x, requires_grad=False) for x in leaves)

    def view(self) -> Any:
        return self.structure.unflatten([*self.leaves])

    def state_energy(self, state: State) -> Any:
        return self.view().state_energy(state)


def rung_of(model: Any) -> Any:
    """Return the machine beneath any wrappers, which is where the chains live."""
    if view_of(model) is model:
        return _HeldStack(model)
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


def resampled(state: State, log_weights: Tensor, generator: torch.Generator | None) -> State:
    """Return as many chains, with each one in proportion to its weight, to within one.

    They are counted off in the order of their weights, so a mode that gains or loses as a whole
    gets its share with hardly any noise.
    """
    ordered, order = log_weights.sort(stable=True)
    return taken(state, order[picks(ordered.softmax(0), len(order), generator)])


def acceptance(lower: Tensor, upper: Tensor) -> float:
    """Return the mean chance of a swap, over all pairs of a lower rung's sample and an upper one's.

    Each argument is the lower rung's energy less the upper one's, at one rung's samples.
    """
    lower = lower.sort().values
    below = torch.searchsorted(lower, upper.contiguous())
    sums = torch.cat([lower.new_full((1,), -torch.inf), lower.logcumsumexp(0)])
    return ((len(lower) - below + (sums[below] - upper).exp()).mean() / len(lower)).item()
