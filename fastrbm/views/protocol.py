"""The small interface through which any model is sampled and normalised."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from fastrbm.ops import TemperedResult

# One tensor for each layer, visible first.
State = tuple[Tensor, ...]

# A state whose odd layers may be absent.
Partial = Sequence[Tensor | None]

# Drawing a unit takes about as long as this many of a product's multiplications.
DRAW_COST = 200

# The `View.n_enumerated` of a model with no finite set of states to sum over.
UNCOUNTABLE = 2**62


class Path(Protocol):
    """A family of distributions from independent units, at β = 0, to a model, at β = 1."""

    @property
    def base_log_z(self) -> Tensor:
        """In float64. It broadcasts against the chains' batch shape."""

    def anneal(
        self, state: State, betas: Tensor, generator: torch.Generator | None
    ) -> tuple[State, Tensor]:
        """Return the state at ``betas[-1]``, and the log-weights. From 0, any start will do."""


class Conditional(Protocol):
    """A distribution for each of some rows, which differ in observed values or in biases.

    A state is ``(..., rows, units)`` for each layer. A model without either has one row.
    """

    @property
    def n_rows(self) -> int: ...

    @property
    def n_units(self) -> int: ...

    @property
    def cost(self) -> int:
        """The work of one chain's sweep, in multiplications."""

    @property
    def device(self) -> torch.device: ...

    @property
    def is_real(self) -> bool: ...

    def take(self, rows: Tensor | slice) -> Self: ...

    def start(self, visible: Tensor) -> State:
        """Return chains at ``(..., rows or 1, n_visible)`` values, except where observed."""

    def from_hidden(self, hidden: Tensor, generator: torch.Generator | None) -> State:
        """Return chains drawn from ``(..., rows or 1, units)`` odd layers or spikes, or means."""

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State: ...

    def visible_mean(self, state: State) -> Tensor:
        """Return a value for each visible unit whose mean over chains is that unit's mean."""

    def inputs(self, state: State) -> Tensor:
        """Return the hidden units' inputs, which tell modes apart."""

    def statistics(self, state: State) -> tuple[Tensor, Tensor]:
        """Return the `inputs`, and values whose means over chains are moments of all the units."""

    def path(self, moments: Tensor, is_broad: bool = False) -> Path:
        """Return a path from independent units that have these means of the moments.

        If they are those of the whole model, a quicker path from another broad base will do.
        """


@runtime_checkable
class Enumerable(Conditional, Protocol):
    """One in which all else can be summed out, given the hidden state that `from_hidden` takes."""

    @property
    def n_enumerated(self) -> int: ...

    @property
    def enumeration_cost(self) -> float:
        """The multiplications of `given_hidden`, for one state and one row."""

    def given_hidden(self, bits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-mass and the visibles' means at a matrix of hidden states.

        Both are ``(states, rows or 1, ...)``. The first leaves out a constant for each row.
        """


class Ladder(Protocol):
    """A tempered family that ends at a model, over states of shape ``(rungs, chains, units)``."""

    def run(
        self,
        state: State,
        betas: Tensor,
        steps: int,
        parity: Tensor,
        headings: Tensor,
        generator: torch.Generator | None,
    ) -> TemperedResult: ...


class View(Protocol):
    """A model's distribution, as its parameters stand."""

    @property
    def modes(self) -> Tensor | None:
        """The hidden states that the model remembers, as `start_from_odd` takes them.

        If it `is_shifted`, they are the landmarks of the model without its shifts.
        """

    @property
    def n_weights(self) -> int: ...

    @property
    def is_shifted(self) -> bool:
        """Whether the biases differ by row."""

    @property
    def has_marginal(self) -> bool:
        """Whether the jump op, and so a pool, takes it. Its hidden states are then bits."""

    def rows(self, name: str, data: Any) -> Tensor:
        """Return ``data`` as a checked matrix of visible rows, in its own dtype.

        Behind a flow, the rows are encoded.
        """

    def start(self, visible: Tensor) -> State:
        """Return chains that stand at these visible rows."""

    def visible_units(self, visible: Tensor) -> Tensor:
        """Return a state's visibles with a value for each unit, in place of any indices."""

    def require_chains(self, n_chains: int) -> None:
        """Raise if that many chains cannot fit in memory, or would have no distribution."""

    def random_start(self, n_chains: int, generator: torch.Generator | None) -> State: ...

    def scattered_start(self, n_chains: int, generator: torch.Generator | None) -> State:
        """Return chains that are spread widely, with no regard to where the model's mass lies."""

    def start_from_odd(self, odd: Tensor, generator: torch.Generator | None) -> State:
        """Return chains at these odd layers, or spikes, with the rest drawn from them."""

    def start_from_enumerated(self, bits: Tensor, generator: torch.Generator | None) -> State:
        """Return chains at these states of `log_marginal`, with the rest drawn from them."""

    def for_jumps(self) -> tuple[Sequence[Tensor], Any]:
        """Return the weights and the units, as the jump op takes them."""

    def sweep(self, state: State, steps: int, generator: torch.Generator | None) -> State: ...

    def certify(self) -> None:
        """Raise unless Z is sure to be finite."""

    def given(self, visible: Tensor | None = None, observed: Tensor | None = None) -> Conditional:
        """Return the distribution given the observed entries of a matrix of checked rows."""

    def ladder(self, mean: Tensor | None, variance: Tensor) -> Ladder:
        """Return a family whose base has these moments, or a mean that favours no mode."""

    @property
    def n_enumerated(self) -> int:
        """The number of binary units that are left when all the others are summed out."""

    @property
    def enumeration_cost(self) -> float:
        """The multiplications of `log_marginal` for one state, or infinity if it may refuse."""

    def log_marginal(self, bits: Tensor) -> Tensor:
        """Return the unnormalised float64 log-probability of ``(rows, n_enumerated)`` states."""


class Viewable(Protocol):
    def view(self) -> View: ...


def view_of(model: Viewable) -> View:
    if isinstance(model, Tensor) or not hasattr(model, "view"):
        raise TypeError(f"model must be a fastrbm model or a Stack, not {type(model).__name__}.")
    return model.view()


def checked_log_z(log_z: float | Tensor) -> float | Tensor:
    if hasattr(log_z, "log_z") or log_z is None:
        raise TypeError("log_z must be a number: exact_log_z(model), or ais(model).log_z.")
    return log_z


def joined(states: Sequence[State]) -> State:
    """Return the chains of them all."""
    return tuple(torch.cat(layers) for layers in zip(*states, strict=True))
