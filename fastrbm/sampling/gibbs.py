"""Block Gibbs sampling."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastrbm._arguments import count
from fastrbm.views.protocol import State, Viewable, view_of


@dataclass(frozen=True)
class GibbsInfo:
    """What a step did."""

    sweeps: int


@dataclass(frozen=True)
class Gibbs:
    """Block Gibbs sampling, with ``steps`` sweeps to a step.

    Its state is that of the ops: a ``(n_chains, units)`` tensor for each layer, visible first.

    Example:
        >>> model, sampler = fastrbm.RBM(6, 4), Gibbs(steps=10)
        >>> state, info = sampler.step(model, sampler.init(model, 5))
        >>> sampler.visible(state).shape
        torch.Size([5, 6])
    """

    steps: int = 1

    def __post_init__(self) -> None:
        count("steps", self.steps)

    def init(
        self,
        model: Viewable,
        n_chains: int,
        *,
        data: Any = None,
        generator: torch.Generator | None = None,
    ) -> State:
        """Start chains at random, or at the rows of ``data`` in turn."""
        view, n_chains = view_of(model), count("n_chains", n_chains, least=0)
        view.require_chains(n_chains)
        if data is None:
            return view.random_start(n_chains, generator)
        rows = view.rows("data", data)
        return view.start(rows[torch.arange(n_chains, device=rows.device) % len(rows)])

    def step(
        self,
        model: Viewable,
        state: State,
        *,
        repeats: int = 1,
        generator: torch.Generator | None = None,
    ) -> tuple[State, GibbsInfo]:
        """Advance the chains by ``repeats`` steps, in one call to the kernels."""
        sweeps = self.steps * count("repeats", repeats, least=0)
        return view_of(model).sweep(state, sweeps, generator), GibbsInfo(sweeps)

    def visible(self, state: State) -> Tensor:
        """Return the chains' samples, as ``(n_chains, n_visible)``."""
        return state[0]

    def joint(self, state: State) -> State:
        """Return the chains' samples of every layer, visible first."""
        return state
