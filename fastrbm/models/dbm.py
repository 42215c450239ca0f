"""Deep Boltzmann machines with binary hidden layers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from fastrbm import ops
from fastrbm._arguments import count
from fastrbm.models.layered import INITIAL_STD, LayeredModel, Tensors
from fastrbm.models.model import checked_log_z, sound
from fastrbm.units.gaussian import Gaussian
from fastrbm.views.protocol import State
from fastrbm.views.stack import MEAN_FIELD_STEPS, Partial


class DeepModel(LayeredModel):
    """One visible layer under one or more binary hidden layers."""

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

    def mean_field(self, visible: Any, *, observed: Any = None, steps: int | None = None) -> State:
        """Return the means of every layer given ``visible``, which comes first.

        With ``observed``, a mask as for `impute`, the other visible units are inferred too, and the
        means carry no gradient; categorical ones then come as probabilities.
        ``steps`` is ``mean_field_steps`` by default.
        """
        name = "mean_field_steps" if steps is None else "steps"
        steps = count(name, self.mean_field_steps if steps is None else steps)
        if observed is None:
            *lower, top = self.view().posterior(self._visible(visible), steps)
            return *lower, sound(self, top)
        return self.view().completion(*self.partly_observed(visible, observed), steps)

    def forward(self, visible: Any, *, layer: int = -1) -> Tensor:
        """Return a hidden layer's means: ``(..., n_visible) -> (..., sizes[layer])``."""
        depth = len(self.sizes) - 1
        if count("layer", layer, least=-depth) not in (*range(-depth, 0), *range(1, depth + 1)):
            raise ValueError(f"layer must be a hidden one, from 1 to {depth}, not {layer}.")
        return self.mean_field(visible)[layer]

    def _first_features(self, visible: Any) -> Tensor:
        return self.mean_field(visible)[1]

    def free_energy(self, visible: Any) -> Tensor:
        """Return the mean-field upper bound on ``-log Σ_h exp(-E(v, h))``, in nats per row."""
        return self._variational(self.mean_field(visible))

    def elbo(self, visible: Any, *, log_z: float | Tensor, observed: Any = None) -> Tensor:
        """Return the mean-field lower bound on ``log p(v)``, in nats per row.

        With ``observed``, a mask as for `impute`, it bounds the probability of those units alone.
        """
        log_z = checked_log_z(log_z)
        if observed is None:
            return -self.free_energy(self._valid(self._visible(visible))) - log_z
        visible, observed = self.partly_observed(visible, observed)
        means, *hidden = self.view().completion(visible, observed, self.mean_field_steps)
        lowest = self.view().units()[0]
        if self.domain.categories:
            freedom = torch.special.entr(means).sum(-1)
        else:
            freedom = (
                0.5 * torch.log(2 * math.pi * lowest.variance)
                if isinstance(lowest, Gaussian)
                else _entropy(self.domain.probability(means))
            )
            means = visible.where(observed, means)
        missing = torch.where(observed, 0, freedom).sum(-1)
        return missing - self._variational((means, *hidden)) - log_z

    def log_prob(self, visible: Any, *, log_z: float | Tensor) -> Tensor:
        """Raise an error: use `elbo`."""
        raise NotImplementedError(
            "A deep machine's log-probability has no closed form. model.elbo gives a lower bound."
        )

    def _variational(self, means: State) -> Tensor:
        view = self.view()
        energy = ops.energy(means, view.weights, view.layers)
        return sound(self, energy) - sum(_entropy(x.to(energy.dtype)).sum(-1) for x in means[1:])

    def data_state(self, visible: Tensor) -> Partial:
        with torch.no_grad():
            return self.mean_field(visible)

    def state_energy(self, state: Partial) -> Tensor:
        # With the odd layers summed out, the gradient takes their means and not their samples.
        return self.view().free_energy_of_even(state)

    def extra_repr(self) -> str:
        return f"sizes={self.sizes}"


def _entropy(means: Tensor) -> Tensor:
    # A mean that has been rounded to 0 or 1 would have an infinite derivative.
    tiny = torch.finfo(means.dtype).tiny
    return -sum(x * x.clamp(min=tiny).log() for x in (means, 1 - means))  # type: ignore[return-value]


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
    _is_gaussian = True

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
