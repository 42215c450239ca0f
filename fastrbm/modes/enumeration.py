"""Sums over every hidden state, which take the place of annealing in a small model."""

from collections.abc import Iterator
from typing import NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor

from fastrbm._arguments import uniform
from fastrbm.views.protocol import Conditional, Enumerable, State, View

# A sum may take this many multiplications for a model, and this many for one of its rows.
MODEL_COST, ROW_COST = 2**27, 2**20

# Or it may have this many states for each sample, which is about what annealing would cost.
_STATES_A_SAMPLE, _MOST_UNITS = 128, 24

CHUNK = 2**12

_Kind = TypeVar("_Kind", bound=Conditional)


def bits(states: Tensor, n_units: int) -> Tensor:
    """Return the binary digits of some integers, along a new last axis."""
    return states[..., None] >> torch.arange(n_units, device=states.device) & 1


def every_state(n_units: int, chunk: int = CHUNK) -> Iterator[Tensor]:
    """Yield the bits of all the states in order, a chunk at a time."""
    for first in range(0, 2**n_units, chunk):
        yield bits(torch.arange(first, min(first + chunk, 2**n_units), device="cpu"), n_units)


def suits_model(view: View, n_samples: int) -> bool:
    cost = view.enumeration_cost
    if view.n_enumerated > _MOST_UNITS or not MODEL_COST or cost == torch.inf:
        return False
    return bool(2**view.n_enumerated <= max(MODEL_COST / cost, _STATES_A_SAMPLE * n_samples))


def suits_rows(conditional: Conditional) -> TypeGuard[Enumerable]:
    return isinstance(conditional, Enumerable) and bool(
        2**conditional.n_enumerated <= ROW_COST / conditional.enumeration_cost
    )


def _drawn(log_mass: Tensor, n: int, generator: torch.Generator | None) -> Tensor:
    """``(..., states) -> (..., n)``. Torch's multinomial has a limit on the states."""
    edges = log_mass.softmax(-1).cumsum(-1)
    if not edges[..., -1].isfinite().all():
        raise ValueError("The model has no distribution, as its parameters are not all finite.")
    points = uniform((*edges.shape[:-1], n), edges.device, generator) * edges[..., -1:]
    return torch.searchsorted(edges, points, right=True)


def draws_of_model(view: View, n: int, generator: torch.Generator | None) -> State:
    log_mass = torch.cat([*map(view.log_marginal, every_state(view.n_enumerated))])
    states = _drawn(log_mass, n, generator)
    return view.start_from_enumerated(bits(states, view.n_enumerated), generator)


class Table(NamedTuple):
    """Hidden states, with their log-weights and the visibles' means by ``(states, rows or 1)``."""

    states: Tensor
    log_weights: Tensor
    means: Tensor

    @classmethod
    def of(cls, conditional: Enumerable, states: Tensor | None = None) -> "Table":
        """Without ``states``, it has them all."""
        if states is None:
            (states,) = every_state(conditional.n_enumerated, 2**conditional.n_enumerated)
        return cls(states.to(conditional.device), *conditional.given_hidden(states))


def parts(conditional: _Kind, size: int) -> Iterator[_Kind]:
    return (conditional.take(slice(i, i + size)) for i in range(0, conditional.n_rows, size))


def rows_at_a_time(conditional: Enumerable, n_states: int) -> int:
    return max(1, int(2**28 / (conditional.enumeration_cost + 64) / n_states))


def draws_of_rows(
    conditional: Conditional, table: Table, generator: torch.Generator | None
) -> Tensor:
    log_weights = table.log_weights.T.expand(conditional.n_rows, -1).contiguous()
    states = table.states[_drawn(log_weights, 1, generator)[:, 0]]
    return conditional.from_hidden(states, generator)[0]


def means_of_rows(_: Conditional, table: Table) -> Tensor:
    return torch.einsum("sr,srd->rd", table.log_weights.softmax(0), table.means)
