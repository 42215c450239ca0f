"""What every model offers, given its view and its free energy."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from fastrbm import _data
from fastrbm._arguments import count
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.sampler import Sampler, check_sampler
from fastrbm.views.protocol import View
from fastrbm.views.stack import Partial


def checked_log_z(log_z: float | Tensor) -> float | Tensor:
    if hasattr(log_z, "log_z") or log_z is None:
        raise TypeError("log_z must be a number: exact_log_z(model), or ais(model).log_z.")
    return log_z


class Model(nn.Module, ABC):
    """Methods take tensors or arrays of shape ``(..., n_visible)`` and any real dtype."""

    n_visible: int

    @abstractmethod
    def view(self) -> View:
        """Return what samplers and estimators see. This is no part of the public API."""

    @abstractmethod
    def free_energy(self, visible: Any) -> Tensor:
        """Return ``-log Σ_h exp(-E(v, h))`` in nats: ``(..., n_visible) -> (...)``."""

    def log_prob(self, visible: Any, *, log_z: float | Tensor) -> Tensor:
        """Return ``log p(v)`` in nats per row, given log Z from `exact_log_z` or `ais`."""
        log_z = checked_log_z(log_z)
        return -self.free_energy(self._valid(self._visible(visible))) - log_z

    def data_state(self, visible: Tensor) -> Partial:
        """Return the state that stands for these rows in a loss. This is no public API."""
        return (visible,)

    def state_energy(self, state: Partial) -> Tensor:
        """Return the free energy of a chain's state, or of `data_state`. This is no public API."""
        return self.free_energy(state[0])

    def sample(
        self,
        n: int,
        *,
        steps: int,
        sampler: Sampler | None = None,
        data: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return the visibles of ``n`` chains after ``steps`` steps of ``sampler``.

        The sampler is `Gibbs` by default. Chains start at random, or at the rows of ``data``.
        """
        n, steps = count("n", n, least=0), count("steps", steps, least=0)
        sampler = Gibbs() if sampler is None else check_sampler(sampler)
        state = sampler.init(self, n, data=data, generator=generator)
        state, _ = sampler.step(self, state, repeats=steps, generator=generator)
        return sampler.visible(state)

    def _valid(self, visible: Tensor) -> Tensor:
        if visible.numel():
            self.view().rows("visible", visible)
        return visible

    def _visible(self, visible: Any) -> Tensor:
        like = next(self.parameters())
        if isinstance(visible, Tensor) and visible.device != like.device:
            raise ValueError(f"visible is on {visible.device}, but the model is on {like.device}.")
        return _data.as_tensor("visible", visible, self.n_visible).to(like)
