"""What every model offers, given its view and its free energy."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from fastrbm import _data
from fastrbm._arguments import count
from fastrbm._domains import REAL, Domain
from fastrbm._torch import own_parameters
from fastrbm.sampling.gibbs import Gibbs
from fastrbm.sampling.sampler import Sampler, check_sampler
from fastrbm.views.protocol import View
from fastrbm.views.stack import Partial


def checked_log_z(log_z: float | Tensor) -> float | Tensor:
    if hasattr(log_z, "log_z") or log_z is None:
        raise TypeError("log_z must be a number: exact_log_z(model), or ais(model).log_z.")
    return log_z


_Module = TypeVar("_Module", bound=nn.Module)


def rebound(module: _Module, **attributes: Any) -> _Module:
    """Return a shallow copy in which these stand for the parameters or modules of their names."""
    # A parametrised module refuses copy.copy.
    other = object.__new__(type(module))
    vars(other).update(vars(module), **attributes)
    return other


def first_parameter(module: nn.Module) -> Tensor:
    """Return the one that gives a model its device and dtype."""
    # Torch's walk over all of them is slow to start.
    own = next(iter(own_parameters(module).values()), None)
    return next(module.parameters()) if own is None else own


class Reduced(NamedTuple):
    """A batch as a loss sees it: the rows of a machine with no wrappers, and what those add."""

    machine: "Model"
    rows: Tensor
    log_det: Tensor | float = 0.0  # The mean over the rows, as is the auxiliary loss
    auxiliary: Tensor | None = None


class Model(nn.Module, ABC):
    """Methods take tensors or arrays of shape ``(..., n_visible)`` and any real dtype."""

    n_visible: int
    modes: Tensor | None = None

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

    # From here to `sample`, nothing is public API.

    @property
    def domain(self) -> Domain:
        return REAL

    @property
    def binary(self) -> bool:
        return self.domain.kind == "binary"

    @property
    def machine(self) -> "Model":
        """The model beneath any wrappers."""
        return self

    @property
    def shift_sizes(self) -> tuple[int, ...]:
        """The widths of the arguments of `shifted`."""
        raise NotImplementedError

    def shifted(self, *shifts: Tensor) -> Self:
        """Return the model with its hidden biases, and any visible ones, shifted for each row."""
        raise NotImplementedError

    def snapshot(self) -> Self:
        """Return the model with what it derives from its parameters computed once."""
        return self

    def checked_rows(self, name: str, data: Any) -> Tensor:
        dtype = first_parameter(self).dtype
        return self.domain.checked_rows(name, data, self.n_visible, dtype)

    def encoded_rows(self, name: str, data: Any) -> Tensor:
        """Return checked rows as `machine` sees them, without gradient."""
        return self.checked_rows(name, data).detach()

    def reduce(self, rows: Tensor) -> Reduced:
        return Reduced(self.snapshot(), rows)

    def data_state(self, visible: Tensor) -> Partial:
        """Return the state that stands for these rows in a loss."""
        return (visible,)

    def state_energy(self, state: Partial) -> Tensor:
        """Return the free energy of a chain's state, or of `data_state`."""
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

    def partly_observed(self, visible: Any, observed: Any) -> tuple[Tensor, Tensor]:
        """Return checked rows with their gaps filled, and the mask. This is no public API."""
        visible = self._placed(_data.with_gaps(visible), first_parameter(self))
        observed = _data.as_real("observed", observed)
        if observed.dtype != torch.bool:
            raise TypeError(
                f"observed must be a boolean mask that is true where a value is known, not of "
                f"dtype {observed.dtype}."
            )
        try:
            torch.broadcast_shapes(observed.shape, visible.shape)
            fits = observed.shape[-1:] in ((), (1,), (self.n_visible,))
        except RuntimeError:
            fits = False
        if not fits:
            raise ValueError(
                f"observed has shape {tuple(observed.shape)}, which does not broadcast with the "
                f"{tuple(visible.shape)} of visible."
            )
        observed = observed.to(visible.device)
        filled = torch.where(observed, visible, int(self.domain.kind == "spin"))
        return self._valid(self._visible(filled)), observed

    def _valid(self, visible: Tensor) -> Tensor:
        if visible.numel():
            self.checked_rows("visible", visible)
        return visible

    def _placed(self, visible: Any, like: Tensor) -> Tensor:
        if isinstance(visible, Tensor) and visible.device != like.device:
            raise ValueError(f"visible is on {visible.device}, but the model is on {like.device}.")
        return _data.as_tensor("visible", visible, self.n_visible).to(like.device)

    def _visible(self, visible: Any) -> Tensor:
        like, domain = first_parameter(self), self.domain
        visible = self._placed(visible, like)
        if domain.categories and visible.numel():
            domain.check_members("visible", visible)
        return domain.typed(visible, like)
