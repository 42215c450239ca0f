"""Machines whose visibles are sites that each take one of some categories (Potts units)."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._arguments import count
from fastrbm._domains import Domain
from fastrbm.models.dbm import DeepModel
from fastrbm.models.layered import LayeredModel
from fastrbm.models.rbm import RestrictedModel
from fastrbm.stack.mean_field import MEAN_FIELD_STEPS


def common_part(by_site: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean of ``(sites, q, hidden)`` weights over each site, unless a mask splits it."""
    common = by_site.mean(1, keepdim=True)
    return common if mask is None else common * mask.view_as(by_site).all(1, keepdim=True)


class CategoricalModel(LayeredModel):
    """``n_categories`` is set before the parameters are made, which take their shapes from it."""

    n_categories: int

    @property
    def domain(self) -> Domain:  # type: ignore[override]
        return Domain("categorical", self.n_categories)

    @torch.no_grad()
    def settle_gauge(self, free: Container[Tensor]) -> None:
        (weight, *_), (visible, hidden, *_), _ = self.tensors()
        if visible in free:
            visible -= visible.mean(1, keepdim=True)
        if weight in free and hidden in free:
            by_site = torch.unflatten(weight, 0, visible.shape)
            common = common_part(by_site, self.weight_masks().get(weight))
            by_site -= common
            hidden += common.sum((0, 1))

    def fix_gauge(self) -> None:
        """Make each site's biases, and its weights to each hidden unit, sum to zero.

        That changes no probability, but it moves log Z. `fit` and `EnhancedGradient` do it at every
        step. Frozen parameters stay, and so do weights whose hidden biases are frozen.
        """
        self.settle_gauge({x for x in self.parameters() if x.requires_grad})

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, n_categories={self.n_categories}"


class CategoricalRBM(CategoricalModel, RestrictedModel):
    """An RBM over ``n_visible`` sites, whose rows are indices from 0 to ``q - 1``.

        E = -Σ_i visible_bias[i, v_i] - hidden_bias · h - Σ_i weight[i q + v_i] · h

    ``hidden_units`` and ``mask`` are as for `RBM`.

    Example:
        >>> model = CategoricalRBM(6, 4, n_categories=21)
        >>> model.weight.shape, model.visible_bias.shape, model.sample(3, steps=10).dtype
        (torch.Size([126, 4]), torch.Size([6, 21]), torch.int64)
    """

    def __init__(
        self,
        n_visible: int,
        n_hidden: int,
        *,
        n_categories: int,
        hidden_units: str = "bernoulli",
        mask: Any = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.n_categories = count("n_categories", n_categories, least=2)
        super().__init__(
            n_visible, n_hidden, hidden_units=hidden_units, mask=mask, device=device, dtype=dtype
        )


class CategoricalDBM(CategoricalModel, DeepModel):
    """A `DBM` over ``sizes[0]`` sites, which enter as in `CategoricalRBM`."""

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        n_categories: int,
        mean_field_steps: int = MEAN_FIELD_STEPS,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.n_categories = count("n_categories", n_categories, least=2)
        super().__init__(sizes, mean_field_steps=mean_field_steps, device=device, dtype=dtype)
