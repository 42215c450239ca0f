"""Machines whose visibles are sites that each take one of some categories (Potts units)."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm._arguments import count
from fastrbm._domains import Domain
from fastrbm.models.dbm import DeepModel
from fastrbm.models.layered import LayeredModel, Tensors
from fastrbm.models.rbm import RestrictedModel
from fastrbm.units.unit import Unit
from fastrbm.views.stack import MEAN_FIELD_STEPS


class _SiteTensors(Tensors):
    def lowest(self) -> Unit:
        return ops.Categorical(self.biases[0])

    @torch.no_grad()
    def fix_gauge(self, free: Container[Tensor]) -> None:
        weight, (visible, hidden, *_) = self.weights[0], self.biases
        if visible in free:
            visible -= visible.mean(1, keepdim=True)
        if weight in free and hidden in free:
            by_site = torch.unflatten(weight, 0, visible.shape)
            common = by_site.mean(1, keepdim=True)
            by_site -= common
            hidden += common.sum((0, 1))


class CategoricalModel(LayeredModel):
    """``n_categories`` is set before the parameters are made, which take their shapes from it."""

    n_categories: int

    @property
    def domain(self) -> Domain:
        return Domain("categorical", self.n_categories)

    def _new_visible_bias(self, like: Tensor) -> Tensor:
        return like.new_zeros(self.n_visible, self.n_categories)

    def fix_gauge(self) -> None:
        """Make each site's biases, and its weights to each hidden unit, sum to zero.

        That changes no probability, but it moves log Z. `fit` and `EnhancedGradient` do it at every
        step. Frozen parameters stay, and so do weights whose hidden biases are frozen.
        """
        self.tensors().fix_gauge({x for x in self.parameters() if x.requires_grad})

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, n_categories={self.n_categories}"


class CategoricalRBM(CategoricalModel, RestrictedModel):
    """An RBM over ``n_visible`` sites, whose rows are indices from 0 to ``q - 1``.

        E = -Σ_i visible_bias[i, v_i] - hidden_bias · h - Σ_i weight[i q + v_i] · h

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.n_categories = count("n_categories", n_categories, least=2)
        super().__init__(n_visible, n_hidden, device=device, dtype=dtype)

    def tensors(self) -> Tensors:
        return _SiteTensors(*RestrictedModel.tensors(self))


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

    def tensors(self) -> Tensors:
        return _SiteTensors(*DeepModel.tensors(self))
