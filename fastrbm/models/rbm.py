"""Restricted Boltzmann machines."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from fastrbm import _data
from fastrbm._arguments import count, one_of
from fastrbm._backends.choice import without_autocast
from fastrbm._domains import REAL
from fastrbm.models.hidden import HIDDEN_UNITS, Hidden
from fastrbm.models.layered import INITIAL_STD, LayeredModel
from fastrbm.models.machine import Tensors
from fastrbm.models.model import Model, rebound
from fastrbm.units.unit import Unit


class RestrictedModel(LayeredModel):
    """One visible layer under one hidden layer."""

    hidden_units, masked, is_deep = "bernoulli", False, False
    mask: Tensor | None

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        hidden_units: str = "bernoulli",
        mask: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.n_visible, self.n_hidden = count("n_visible", n_visible), count("n_hidden", n_hidden)
        self.hidden_units = one_of("hidden_units", hidden_units, tuple(HIDDEN_UNITS))
        if (sides := self.hidden_kind.sides) and not self.domain.discrete:
            raise ValueError(
                f"Gaussian visibles cannot take {hidden_units} hidden units: both are unbounded, "
                "so training could make Z infinite. Use bernoulli or spin hidden units."
            )
        weight = torch.randn(
            self.n_visible * self.domain.units_a_column, self.n_hidden, device=device, dtype=dtype
        )
        self.masked = mask is not None
        self.register_buffer("mask", self._checked_mask(mask, weight) if self.masked else None)
        self.weight = nn.Parameter(self._masked(INITIAL_STD * weight))
        self.visible_bias = nn.Parameter(self._new_visible_bias(weight))
        self.hidden_bias = nn.Parameter(weight.new_zeros(self.n_hidden))
        if sides:
            self.hidden_log_precision = nn.Parameter(weight.new_zeros(sides, self.n_hidden))
        if sides > 1:
            self.hidden_split = nn.Parameter(weight.new_zeros(self.n_hidden))

    def _checked_mask(self, given: Any, weight: Tensor) -> Tensor:
        mask, shapes = _data.as_real("mask", given), {(self.n_visible, self.n_hidden), weight.shape}
        if mask.shape not in shapes:
            wanted = " or ".join(str(tuple(x)) for x in sorted(shapes))
            raise ValueError(f"mask must have shape {wanted}, not {tuple(mask.shape)}.")
        if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
            raise ValueError("mask must hold only true and false, or 1 and 0.")
        return mask.to(weight.device, torch.bool).repeat_interleave(len(weight) // len(mask), 0)

    def _masked(self, weight: Tensor) -> Tensor:
        return weight.where(self.mask, 0) if self.masked and self.mask is not None else weight

    def _weights(self) -> list[Tensor]:
        return [self._masked(self.weight)]

    def weight_masks(self) -> dict[Tensor, Tensor]:
        return {self.weight: self.mask} if self.masked and self.mask is not None else {}

    @property
    def hidden_kind(self) -> Hidden:
        return HIDDEN_UNITS[self.hidden_units]

    def hidden_splits(self) -> list[Tensor]:
        return [self.hidden_split] if self.hidden_kind.sides > 1 else []

    def _hidden_layer(self, bias: Tensor) -> Unit:
        if not (kind := self.hidden_kind).sides:
            return kind.layer(bias)
        return kind.layer(bias, *self.hidden_splits(), *self.hidden_log_precision.exp())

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
                hidden = hidden - (visible * scale) @ self._masked(self.weight)
        biases = self.hidden_bias + hidden, self.visible_bias + visible
        return rebound(self, hidden_bias=biases[0], visible_bias=biases[1])

    def of_rows(self, rows: Tensor | slice) -> Self:
        if self.hidden_bias.ndim == 1:
            return self
        return rebound(
            self, hidden_bias=self.hidden_bias[rows], visible_bias=self.visible_bias[rows]
        )

    def extra_repr(self) -> str:
        kind = f", hidden_units={self.hidden_units!r}" * (self.hidden_units != "bernoulli")
        return f"n_visible={self.n_visible}, n_hidden={self.n_hidden}{kind}"


def require_binary_hiddens(base: Model) -> None:
    if isinstance(base, RestrictedModel) and base.hidden_units != "bernoulli":
        raise ValueError(f"base must have bernoulli hidden units, not {base.hidden_units} ones.")


class RBM(RestrictedModel):
    """A binary RBM: ``E = -visible_bias · v - hidden_bias · h - (v @ weight) · h``.

    Args:
        hidden_units: "bernoulli", "spin", "gaussian", "relu" or "drelu". The real kinds add
            ``exp(hidden_log_precision) h² / 2`` to the energy, with a row of that parameter for
            each side of zero that has its own, and dReLU units ``-hidden_split |h|``.
        mask: Booleans of shape ``(n_visible, n_hidden)``, or the weight's. A weight is zero, and
            stays so, where it is false. It becomes the buffer ``mask``.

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
    ``mask`` and ``hidden_units`` are as for `RBM`, but the hidden units must be bounded.
    """

    log_variance: Tensor
    domain = REAL

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        learn_variance: bool = True,
        hidden_units: str = "bernoulli",
        mask: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            n_visible, n_hidden, hidden_units=hidden_units, mask=mask, device=device, dtype=dtype
        )
        self._add_log_variance(learn_variance)
