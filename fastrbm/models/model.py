"""What every model offers, given its view and its free energy."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from fastrbm import _data
from fastrbm._arguments import count
from fastrbm._backends.faults import is_asynchronous
from fastrbm._data import require_numbers
from fastrbm._domains import REAL, Domain
from fastrbm._torch import own_parameters
from fastrbm.modes import draws, means
from fastrbm.sampling.sampler import Sampler
from fastrbm.sampling.samples import draw_samples
from fastrbm.views.protocol import Conditional, Partial, View, checked_log_z


def sound(model: nn.Module, result: Tensor) -> Tensor:
    """Return the result, unless it has NaN from the model. A GPU is not made to wait for that."""
    if not (_data.skips_checks() or is_asynchronous(result.device)) and result.sum().isnan():
        require_numbers(model)
    return result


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
    # Hidden states in the modes, which `fit` leaves in the machine. It is no buffer, so that a
    # state_dict has the same keys and shapes before and after.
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

    domain: Domain = REAL
    is_deep: bool = False  # Whether only a bound on the likelihood is known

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

    def of_rows(self, rows: Tensor | slice) -> Self:
        """Return the model of some of the rows, if it is `shifted`."""
        return self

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

    def data_state(self, visible: Tensor, generator: torch.Generator | None = None) -> Partial:
        """Return the state that stands for these rows in a loss."""
        return (visible,)

    def state_energy(self, state: Partial) -> Tensor:
        """Return the free energy of a chain's state, or of `data_state`."""
        return self.free_energy(state[0])

    def remembering(self, modes: Tensor) -> Self:
        """Return the model with other `modes`."""
        return rebound(self, modes=modes)

    def sample(
        self,
        n: int,
        *,
        steps: int | None = None,
        sampler: Sampler | None = None,
        data: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw ``n`` rows from the model's distribution, with each mode in its right share.

        Args:
            steps: Further steps of ``sampler``, which is `Gibbs` by default. With ``sampler`` or
                ``data`` the default is 1,000, and otherwise none are needed.
            data: Start the chains at these rows in turn, and not at the model's samples.
        """
        return draw_samples(self, self.machine, n, steps, sampler, data, generator)

    def given(self, visible: Tensor, observed: Tensor) -> Conditional:
        """Return the distribution of each row of a matrix, given its observed values."""
        return self.view().given(visible, observed)

    @torch.no_grad()
    def impute(
        self,
        visible: Any,
        observed: Any = None,
        *,
        sample: bool = False,
        steps: int = 100,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Fill in the missing values with their conditional means: ``(..., n) -> (..., n)``.

        A categorical site gets its likeliest category.

        Args:
            visible: NaN is missing, unless there is a mask.
            observed: A boolean mask that broadcasts, so each row may have its own. What ``visible``
                holds where it is false is ignored.
            sample: Draw the missing values from their conditional distribution instead.
            steps: The sweeps of each chain.
        """
        visible, observed = self.partly_observed(visible, observed)
        steps, shape = count("steps", steps), visible.shape
        rows, observed = (
            x.detach().expand(shape).reshape(-1, shape[-1]) for x in (visible, observed)
        )
        result: Tensor = rows.clone()
        gappy = (~observed).any(1).nonzero()[:, 0]
        if len(gappy):
            require_numbers(self)
            model = self.snapshot()
            model.view().require_chains(0)
            conditional = model.given(rows, observed).take(gappy)
            if sample:
                filled = draws.of_rows(model.view(), conditional, steps, generator)
            else:
                filled = means.of_rows(model.view(), conditional, steps, generator)
                if categories := self.domain.categories:
                    filled = filled.unflatten(1, (-1, categories)).argmax(2)
            result[gappy] = rows[gappy].where(observed[gappy], filled.to(rows))
        return result.view(shape)

    def partly_observed(self, visible: Any, observed: Any) -> tuple[Tensor, Tensor]:
        """Return checked rows with their gaps filled, and the mask. This is no public API."""
        visible = _data.placed(_data.with_gaps(visible), self.n_visible, first_parameter(self))
        observed = ~visible.isnan() if observed is None else _data.as_real("observed", observed)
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

    def _visible(self, visible: Any) -> Tensor:
        return self.domain.placed(visible, self.n_visible, first_parameter(self))
