"""Restricted Boltzmann machines with binary hidden units."""

from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fastrbm import _data, ops
from fastrbm._arguments import count
from fastrbm._backends.choice import without_autocast
from fastrbm._backends.gathering import gather_rows
from fastrbm.models.layered import INITIAL_STD, LayeredModel, Tensors
from fastrbm.models.model import rebound, sound


class RestrictedModel(LayeredModel):
    """One visible layer under one binary hidden layer."""

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_visible, self.n_hidden = count("n_visible", n_visible), count("n_hidden", n_hidden)
        weight = torch.randn(
            self.n_visible * self.domain.units_a_column, self.n_hidden, device=device, dtype=dtype
        )
        self.weight = nn.Parameter(INITIAL_STD * weight)
        self.visible_bias = nn.Parameter(self._new_visible_bias(weight))
        self.hidden_bias = nn.Parameter(weight.new_zeros(self.n_hidden))

    def tensors(self) -> Tensors:
        biases: list[Tensor] = [self.visible_bias, self.hidden_bias]
        return Tensors([self.weight], biases, self._log_variance())

    @property
    def shift_sizes(self) -> tuple[int, ...]:
        return self.n_hidden, self.n_visible

    def shifted(self, *shifts: Tensor) -> Self:
        hidden, visible = shifts
        if (scale := self.layers()[0].scale) is not None:
            # With this, a shift of real visibles moves the density and leaves its shape.
            with without_autocast(visible.device):
                hidden = hidden - (visible * scale) @ self.weight
        biases = self.hidden_bias + hidden, self.visible_bias + visible
        return rebound(self, hidden_bias=biases[0], visible_bias=biases[1])

    def of_rows(self, rows: Tensor | slice) -> Self:
        if self.hidden_bias.ndim == 1:
            return self
        return rebound(
            self, hidden_bias=self.hidden_bias[rows], visible_bias=self.visible_bias[rows]
        )

    def free_energy(self, visible: Any) -> Tensor:
        """Return ``-log Σ_h exp(-E(v, h))`` in nats: ``(..., n_visible) -> (...)``."""
        return sound(self, ops.free_energy(self._visible(visible), self.weight, self.layers()))

    def forward(self, visible: Any) -> Tensor:
        """Return the features ``P(h = 1 | v)``: ``(..., n_visible) -> (..., n_hidden)``."""
        visible, (lowest, hidden) = self._visible(visible), self.layers()
        bias = torch.as_tensor(cast(ops.Bernoulli, hidden).bias).to(self.weight)
        if self.domain.categories:
            return sound(self, torch.sigmoid(gather_rows(visible, self.weight) + bias))
        inputs = visible if lowest.scale is None else visible * lowest.scale
        return sound(self, torch.sigmoid(nn.functional.linear(inputs, self.weight.T, bias)))

    def extra_repr(self) -> str:
        return f"n_visible={self.n_visible}, n_hidden={self.n_hidden}"


class RBM(RestrictedModel):
    """A binary RBM: ``E = -visible_bias · v - hidden_bias · h - (v @ weight) · h``.

    Example:
        >>> model = RBM(6, 4)
        >>> model(torch.ones(5, 6)).shape, model.sample(3, steps=10).shape
        (torch.Size([5, 4]), torch.Size([3, 6]))
    """

    @classmethod
    def from_sklearn(cls, estimator: Any) -> Self:
        """Return a copy of a fitted scikit-learn ``BernoulliRBM``, in its dtype."""
        names = "components_", "intercept_visible_", "intercept_hidden_"
        if not all(hasattr(estimator, name) for name in names):
            raise TypeError(f"estimator must be a fitted BernoulliRBM, not {estimator!r}.")
        weight, visible, hidden = (_data.as_real(x, getattr(estimator, x)) for x in names)
        with torch.random.fork_rng([]):
            model = cls(len(visible), len(hidden), device="cpu", dtype=weight.dtype)
        model.load_state_dict({"weight": weight.T, "visible_bias": visible, "hidden_bias": hidden})
        return model


class GaussianRBM(RestrictedModel):
    """An RBM with real visibles. With ``σ² = exp(log_variance)``,

        E = Σ (v - visible_bias)² / (2σ²) - hidden_bias · h - ((v / σ²) @ weight) · h

    With ``learn_variance=False``, ``log_variance`` is a buffer, and stays at 0 unless you set it.
    """

    log_variance: Tensor
    _is_gaussian = True

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        learn_variance: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_visible, n_hidden, device=device, dtype=dtype)
        self._add_log_variance(learn_variance)
