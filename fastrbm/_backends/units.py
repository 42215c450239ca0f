"""The mathematics of one layer, in plain torch and unit by unit.

A layer is a distribution ``exp(-potential(x))`` that its neighbours tilt by ``exp(tilt * x)``,
where ``tilt`` is the layer's scale times its field.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm._backends import philox


@dataclass(frozen=True)
class BernoulliUnits:
    """Units in {0, 1}."""

    bias: Tensor
    scale: Tensor | None = None

    def parameters(self) -> dict[str, Tensor]:
        return {"bias": self.bias}

    def potential(self, x: Tensor) -> Tensor:
        # A unit that is off costs nothing, even at a bias of -inf.
        return -torch.where((x == 0) & (self.bias == -math.inf), 0.0, self.bias) * x

    def log_partition(self, tilt: Tensor) -> Tensor:
        return -torch.nn.functional.logsigmoid(-(self.bias + tilt))

    def expectation(self, tilt: Tensor) -> Tensor:
        return torch.sigmoid(self.bias + tilt)

    def draw(self, tilt: Tensor, words: Tensor) -> Tensor:
        logit = self.bias + tilt
        k = (words[..., : tilt.shape[-1]] >> 8).to(logit.dtype)
        fired = (k + 0.5) * torch.exp(-logit) < 2**24 - k
        return torch.where(logit.isnan(), logit, fired)

    def tempered(self, base: Units, beta: Tensor, odd: bool) -> BernoulliUnits:
        assert isinstance(base, BernoulliUnits)
        return BernoulliUnits(base.bias + beta * (self.bias - base.bias), self.scale)

    def slope(self, x: Tensor) -> Tensor:
        """Return the derivative of the potential in ``x``."""
        return -self.bias


@dataclass(frozen=True)
class GaussianUnits:
    """Real units."""

    mean: Tensor
    variance: Tensor
    scale: Tensor | None = None

    def parameters(self) -> dict[str, Tensor]:
        return {"mean": self.mean, "variance": self.variance}

    def potential(self, x: Tensor) -> Tensor:
        return 0.5 * (x - self.mean).square() / self.variance

    def log_partition(self, tilt: Tensor) -> Tensor:
        normaliser = 0.5 * torch.log(2 * math.pi * self.variance)
        return tilt * (self.mean + 0.5 * self.variance * tilt) + normaliser

    def expectation(self, tilt: Tensor) -> Tensor:
        return self.mean + self.variance * tilt

    def draw(self, tilt: Tensor, words: Tensor) -> Tensor:
        noise = philox.normals(words, tilt.dtype)[..., : tilt.shape[-1]]
        return self.expectation(tilt) + self.variance.sqrt() * noise

    def tempered(self, base: Units, beta: Tensor, odd: bool) -> GaussianUnits:
        """Follow the path that ``ops.anneal`` describes."""
        assert isinstance(base, GaussianUnits)
        mean = beta * self.mean + (1 - beta) * base.mean
        if odd:
            precision = beta / self.variance + (1 - beta) / base.variance
            return GaussianUnits(mean, 1 / precision, self.scale)
        variance = beta * self.variance + (1 - beta) * base.variance
        return GaussianUnits(mean, variance, scaled(self, self.variance) / variance)

    def slope(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.variance


Units = BernoulliUnits | GaussianUnits

# An op's schema has no room for objects, so layers cross it as a list of tensors and a code each.
GAUSSIAN, SCALED = 1, 2


def scaled(layer: Units, x: Tensor) -> Tensor:
    return x if layer.scale is None else layer.scale * x


def named_tensors(layer: Units) -> dict[str, Tensor]:
    return (
        layer.parameters() if layer.scale is None else {**layer.parameters(), "scale": layer.scale}
    )


def flatten(layers: Sequence[Units]) -> tuple[list[Tensor], list[int]]:
    tensors = [tensor for layer in layers for tensor in named_tensors(layer).values()]
    codes = [
        GAUSSIAN * isinstance(layer, GaussianUnits) + SCALED * (layer.scale is not None)
        for layer in layers
    ]
    return tensors, codes


def unflatten(tensors: Sequence[Tensor], codes: Sequence[int]) -> list[Units]:
    layers: list[Units] = []
    start = 0
    for code in codes:
        end = start + 1 + bool(code & GAUSSIAN) + bool(code & SCALED)
        layers.append((GaussianUnits if code & GAUSSIAN else BernoulliUnits)(*tensors[start:end]))
        start = end
    if start != len(tensors):
        raise ValueError(f"The layers' codes call for {start} tensors, not {len(tensors)}.")
    return layers
