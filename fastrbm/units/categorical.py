"""Potts units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from fastrbm._torch import are_transforms_active
from fastrbm.units.linear import BITS, Linear, surprise


@dataclass(frozen=True, eq=False)
class Categorical(Linear, kind=3):
    """Sites that each take one of q categories, with the energy ``-bias[i, x_i]``.

    ``bias`` broadcasts against ``(..., sites, q)``, and its last axis sets q. The state is
    ``(..., sites)`` integers. The weights have ``sites * q`` rows or columns for the layer, and
    number ``i * q + x_i`` of them is that of site ``i``. Inputs and means are as wide as that.
    """

    bias: Tensor
    scale: ClassVar[None] = None  # type: ignore[misc]

    @property
    def categories(self) -> int:
        return self.bias.shape[-1]

    def energy(self, x: Tensor) -> Tensor:
        """``x`` may also be a probability for each unit. An index out of range gives NaN."""
        return -self._picked(self.bias, x)

    def log_partition(self, input: Tensor) -> Tensor:
        return self._logits(input).logsumexp(-1)

    def mean(self, input: Tensor) -> Tensor:
        return self._logits(input).softmax(-1).flatten(-2)

    def draw(self, input: Tensor, noise: Tensor) -> Tensor:
        """Pick the first category at which the running sum reaches a uniform share of the total."""
        logits = self._logits(input)
        sums = (logits - logits.amax(-1, keepdim=True)).exp().cumsum(-1)
        share = (noise + 0.5) * 2.0**-BITS * sums[..., -1]
        return (sums < share.unsqueeze(-1)).sum(-1).where(~share.isnan(), -1)

    def entropy(self, mean: Tensor) -> Tensor:
        return surprise(mean)

    def with_mean(self, mean: Tensor, least: float) -> "Categorical":
        logs = self.by_site(mean.clamp(least, 1 - least).log())
        return Categorical(logs - logs.mean(-1, keepdim=True))

    def tempered(self, base: Linear, beta: Tensor, odd: bool) -> Self:  # type: ignore[override]
        return self.replace(bias=base.bias + beta.unsqueeze(-1) * (self.bias - base.bias))

    def tensors(self) -> dict[str, Tensor]:
        return {"bias": self.bias.flatten(-2)}

    def with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        return self.replace(bias=self.by_site(tensors[0]))

    def _logits(self, input: Tensor) -> Tensor:
        return self.bias + (self.by_site(input) if input.ndim else input)

    def by_site(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (x.shape[-1] // self.categories, self.categories))

    def is_index(self, x: Tensor) -> Tensor:
        return (x >= 0) & (x < self.categories)

    def picked(self, terms: Tensor, x: Tensor) -> Tensor:
        """Return each site's term for its index, or its mean term under its probabilities."""
        return self._picked(self.by_site(terms), x)

    def _picked(self, terms: Tensor, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return (terms.where(self.by_site(x) != 0, 0.0) * self.by_site(x)).sum(-1)
        shape, index = torch.broadcast_shapes(terms.shape[:-1], x.shape), self._safe(x)
        chosen = terms.expand(*shape, -1).gather(-1, index.expand(*shape, 1)).squeeze(-1)
        return chosen.where(self.is_index(x), math.nan)

    def _safe(self, x: Tensor) -> Tensor:
        return x.clamp(0, self.categories - 1).unsqueeze(-1)

    def probabilities(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x
        ones = torch.ones_like(x, dtype=self.bias.dtype).where(self.is_index(x), math.nan)
        blank = ones.new_zeros(*x.shape, self.categories)
        # vmap has no rule for the faster way.
        scatter = blank.scatter if are_transforms_active() else blank.scatter_
        return scatter(-1, self._safe(x), ones.unsqueeze(-1)).flatten(-2)
