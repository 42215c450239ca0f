"""The rows that a gradient was estimated from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm.models.machine import BoltzmannMachine
from fastrbm.stack.stack import Stack
from fastrbm.views.protocol import Partial


@dataclass(frozen=True, eq=False)
class Phases:
    """The data and the model's samples of one update, as ``(rows, units)`` for each layer.

    Only the even layers are read, so the odd ones may be None. An RBM needs just ``(visible,)``.

    Attributes:
        data: The batch, and a deep model's mean field over it. For a wrapper, the rows that its
            RBM sees, and their features.
        model: The chains' samples.
        log_weights: The chains' log-weights, if they do not count equally.
    """

    data: Partial
    model: Partial
    log_weights: Tensor | None = None
    hidden: Tensor | None = None  # The chains' first hidden layer, if known. It is no public API.


def joined(*states: Partial) -> list[Tensor | None]:
    """Return the even layers of several states as one, and None for the odd layers."""
    return [
        None if i % 2 else torch.cat([state[i] for state in states])  # type: ignore[misc]
        for i in range(len(states[0]))
    ]


def checked(phases: Phases | None, stack: Stack) -> Phases:
    """Return the phases with an entry for each layer, and with normalised log-weights."""
    if not isinstance(phases, Phases):
        raise TypeError(
            f"phases must be a fastrbm.Phases, such as loss.phases after a call of the loss, not "
            f"{type(phases).__name__}."
        )
    data, model = (_padded(name, getattr(phases, name), stack) for name in ("data", "model"))
    log_weights, equal = phases.log_weights, stack.weights[0].new_zeros(len(model[0]))  # type: ignore[arg-type]
    if log_weights is not None and log_weights.shape != equal.shape:
        raise ValueError(f"phases.log_weights must have shape {tuple(equal.shape)}.")
    return Phases(data, model, (equal if log_weights is None else log_weights).log_softmax(0))


def _padded(name: str, state: Partial, stack: Stack) -> Partial:
    sizes = stack.widths
    if not isinstance(state, tuple | list) or len(state) > len(sizes):
        raise TypeError(f"phases.{name} must be a tuple with a tensor for each layer.")
    even = [*state, *[None] * len(sizes)][: len(sizes) : 2]
    rows = len(even[0]) if isinstance(even[0], Tensor) and even[0].ndim else 0
    padded: list[Tensor | None] = [None] * len(sizes)
    for i, x in zip(range(0, len(sizes), 2), even, strict=True):
        if not (rows and isinstance(x, Tensor) and x.shape == (rows, sizes[i])):
            raise ValueError(f"phases.{name}[{i}] must be a tensor of shape (rows, {sizes[i]}).")
        padded[i] = stack.typed(x.detach(), i)
    return padded


def check_layered(model: BoltzmannMachine) -> BoltzmannMachine:
    if not isinstance(model, BoltzmannMachine):
        raise TypeError(
            f"model must be a fastrbm model of plain layers, such as an RBM or a DBM, not "
            f"{type(model).__name__}."
        )
    return model
