"""Deep Boltzmann machines with binary hidden layers."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from fastrbm._arguments import count
from fastrbm._domains import REAL
from fastrbm.models.layered import INITIAL_STD, LayeredModel
from fastrbm.models.machine import Tensors
from fastrbm.stack.mean_field import MEAN_FIELD_STEPS


class DeepModel(LayeredModel):
    """One visible layer under one or more binary hidden layers."""

    is_deep = True

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        mean_field_steps: int = MEAN_FIELD_STEPS,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(sizes, str) or not hasattr(sizes, "__len__"):
            raise TypeError(f"sizes must list each layer's units, visible first, not be {sizes!r}.")
        if len(sizes) < 2:
            raise ValueError(f"sizes must list at least 2 layers, not {len(sizes)}.")
        self.sizes = tuple(count(f"sizes[{i}]", size) for i, size in enumerate(sizes))
        self.n_visible = self.sizes[0]
        self.mean_field_steps = count("mean_field_steps", mean_field_steps)
        units = self.n_visible * self.domain.units_a_column, *self.sizes[1:]
        self.weights = nn.ParameterList(
            INITIAL_STD * torch.randn(shape, device=device, dtype=dtype)
            for shape in pairwise(units)
        )
        like = self.weights[0]
        self.biases = nn.ParameterList(
            [self._new_visible_bias(like), *map(like.new_zeros, units[1:])]
        )

    def tensors(self) -> Tensors:
        return Tensors(list(self.weights), list(self.biases), self._log_variance())

    def extra_repr(self) -> str:
        return f"sizes={self.sizes}"


class DBM(DeepModel):
    """A binary deep Boltzmann machine. With ``x_0`` the visibles,

        E = -Σ_l biases[l] · x_l - Σ_l (x_l @ weights[l]) · x_{l+1}

    Example:
        >>> model = DBM([6, 5, 4])
        >>> model(torch.ones(3, 6)).shape, model(torch.ones(3, 6), layer=1).shape
        (torch.Size([3, 4]), torch.Size([3, 5]))
    """


class GaussianDBM(DeepModel):
    """A deep Boltzmann machine with real visibles, which enter as in `GaussianRBM`.

    ``biases[0]`` is their mean when no hidden unit is on. With ``learn_variance=False``,
    ``log_variance`` is a buffer, and stays at 0 unless you set it.
    """

    log_variance: Tensor
    domain = REAL

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        learn_variance: bool = True,
        mean_field_steps: int = MEAN_FIELD_STEPS,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(sizes, mean_field_steps=mean_field_steps, device=device, dtype=dtype)
        self._add_log_variance(learn_variance)
