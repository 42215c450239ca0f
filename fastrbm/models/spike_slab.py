"""The spike-and-slab RBM of Courville, Bergstra and Bengio, as Liu, Xie and Wang (2019) use it."""

import math
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fastrbm import ops
from fastrbm._arguments import count
from fastrbm._data import is_traced
from fastrbm._torch import own_parameters
from fastrbm.models.model import Model, rebound, sound
from fastrbm.views.spike_slab import SpikeSlabView

# The scaled weights' squared norm stays this far below 1, which float32's rounding cannot bridge.
# So no direction has more than 10⁵ times the variance that it has with the spikes off.
_MARGIN = 1e-5

# At first, all the spikes together raise a precision by this share, and the weights have this norm.
_INITIAL_MODULATION, _INITIAL_NORM = 0.1, 0.5


class SpikeSlabRBM(Model):
    """An RBM with real visibles, in which each binary spike ``h`` gates a real slab ``s``.

    With ``u = v - visible_bias`` and ``λ = exp(log_precision)``,

        E = ½ Σ (λ + h @ modulation.T) u² - (u @ weight) · (s h)
            + ½ Σ (s - slab_mean h)² - hidden_bias · h

    Args:
        modulated: Whether a spike also raises the visibles' precision, by `modulation`.
        constrained: Whether `weight` is a function of ``free_weight`` that keeps Z finite. If not,
            it is a parameter, and the model has a likelihood only while it can be certified.

    Example:
        >>> model = SpikeSlabRBM(6, 4)
        >>> model(torch.ones(5, 6)).shape, model.sample(3, steps=10).shape
        (torch.Size([5, 4]), torch.Size([3, 6]))
    """

    free_weight: Tensor
    log_modulation: Tensor | None

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        modulated: bool = True,
        constrained: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_visible, self.n_hidden = count("n_visible", n_visible), count("n_hidden", n_hidden)
        self.constrained = bool(constrained)
        weight = torch.randn(self.n_visible, self.n_hidden, device=device, dtype=dtype)
        std = _INITIAL_NORM / sum(map(math.sqrt, weight.shape))
        own_parameters(self)["free_weight" if constrained else "weight"] = nn.Parameter(
            std * weight
        )
        self.visible_bias = nn.Parameter(weight.new_zeros(self.n_visible))
        self.hidden_bias = nn.Parameter(weight.new_zeros(self.n_hidden))
        self.slab_mean = nn.Parameter(weight.new_zeros(self.n_hidden))
        self.log_precision = nn.Parameter(weight.new_zeros(self.n_visible))
        shares = torch.full_like(weight, math.log(_INITIAL_MODULATION / self.n_hidden))
        self.register_parameter("log_modulation", nn.Parameter(shares) if modulated else None)
        self._fixed: SpikeSlabView | None = None

    @property
    def weight(self) -> Tensor:
        """``(n_visible, n_hidden)``. If constrained, its rows over ``√λ`` have a norm below 1."""
        if not self.constrained:
            return cast(Tensor, own_parameters(self)["weight"])
        scale = torch.exp(0.5 * self.log_precision.double()) * math.sqrt(1 - _MARGIN)
        return (scale[:, None] * _contracted(self.free_weight.double())).to(self.free_weight)

    @property
    def modulation(self) -> Tensor | None:
        """``λ[:, None] * exp(log_modulation)``, or None."""
        if self.log_modulation is None:
            return None
        return torch.exp(self.log_precision[:, None] + self.log_modulation)

    def units(self) -> ops.SpikeSlab:
        """Return the units as the ops take them, for visibles less ``visible_bias``."""
        return self.view().units

    def view(self) -> SpikeSlabView:
        return self._fixed or SpikeSlabView(
            self.weight,
            self.visible_bias,
            self.log_precision.exp(),
            self.hidden_bias,
            self.slab_mean,
            self.modulation,
            self.constrained,
            self.modes,
        )

    def snapshot(self) -> Self:
        return rebound(self, _fixed=self.view())

    @property
    def shift_sizes(self) -> tuple[int, ...]:
        return (self.n_hidden,)

    def shifted(self, *shifts: Tensor) -> Self:
        view = self.view()
        return rebound(self, _fixed=replace(view, spike_bias=view.spike_bias + shifts[0]))

    def of_rows(self, rows: Tensor | slice) -> Self:
        if not (view := self.view()).is_shifted:
            return self
        return rebound(self, _fixed=replace(view, spike_bias=view.spike_bias[rows]))

    def free_energy(self, visible: Any) -> Tensor:
        """Return ``-log Σ_h ∫ exp(-E) ds`` in nats: ``(..., n_visible) -> (...)``."""
        centred, view = self._visible(visible) - self.visible_bias, self.view()
        return sound(self, ops.spike_slab_free_energy(centred, view.weight, view.units))

    def log_prob(self, visible: Any, *, log_z: float | Tensor) -> Tensor:
        """Return ``log p(v)`` in nats per row, or raise if Z may be infinite."""
        model = self
        if not is_traced():
            model = self.snapshot()
            model.view().certify()
        elif not self.constrained:
            raise RuntimeError(
                "With constrained=False, log_prob must check that Z is finite, which it cannot "
                "under torch.compile or torch.func. Use free_energy there."
            )
        return Model.log_prob(model, visible, log_z=log_z)

    def forward(self, visible: Any) -> Tensor:
        """Return the features ``E[s h | v]``: ``(..., n_visible) -> (..., n_hidden)``."""
        return sound(self, self.view().posterior(self._visible(visible))[1])

    def reconstruct(self, visible: Any) -> Tensor:
        """Return the visibles' mean, with ``h`` and ``s h`` at their means given ``visible``."""
        view = self.view()
        return sound(self, view.visible_mean(*view.posterior(self._visible(visible))))

    def extra_repr(self) -> str:
        return (
            f"n_visible={self.n_visible}, n_hidden={self.n_hidden}, "
            f"modulated={self.log_modulation is not None}, constrained={self.constrained}"
        )


def _contracted(free: Tensor) -> Tensor:
    """Map any matrix U to ``U C⁻ᵀ`` for ``C Cᵀ = I + Uᵀ U``, whose singular values are below 1."""
    if free.shape[1] > free.shape[0]:
        return _contracted(free.T).T
    identity = torch.eye(free.shape[1], dtype=free.dtype, device=free.device)
    factor = torch.linalg.cholesky_ex(torch.addmm(identity, free.T, free)).L
    result: Tensor = torch.linalg.solve_triangular(factor.T, free, upper=True, left=False)
    return result
