"""Each kind of model as a `jumps.Marginal`: a law of its binary hidden units, in float64."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends.formulas import field
from fastrbm._backends.slabs import Fields, Slabs
from fastrbm._backends.spikes import Spikes
from fastrbm.units.states import scaled
from fastrbm.units.unit import Unit


def _wide(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts), -1) if len(parts) > 1 else parts[0]


class OddLayers:
    """The odd layers of a stack, side by side. They are Bernoulli, and have no scales."""

    def __init__(self, weights: Sequence[Tensor], layers: Sequence[Unit]) -> None:
        self.weights, self.layers = weights, layers
        self.sizes = [weight.shape[1] for weight in weights[::2]]
        self.size = sum(self.sizes)

    def of_rows(self, rows: Tensor) -> "OddLayers":
        def taken(x: Tensor) -> Tensor:
            return x.index_select(0, rows) if x.ndim > 1 else x

        return OddLayers(self.weights, [layer.map(taken) for layer in self.layers])

    @cached_property
    def _in_float64(self) -> tuple[list[Tensor], list[Unit]]:
        return list(map(_wide, self.weights)), [layer.map(_wide) for layer in self.layers]

    @cached_property
    def _bias(self) -> Tensor:
        odd = [layer.tensors()["bias"] for layer in self._in_float64[1][1::2]]
        biases = [x.expand(*x.shape[:-1], size) for x, size in zip(odd, self.sizes, strict=True)]
        # A unit that is off adds nothing, even at a bias of -inf.
        return _joined(biases).clamp(min=-1e300)

    def _inputs(self, parity: int, others: Sequence[Tensor]) -> list[tuple[Unit, Tensor]]:
        """Return the layers of this parity, each with its input from the ``others``."""
        weights, layers = self._in_float64
        state: list[Any] = [None] * len(layers)
        state[1 - parity :: 2] = others
        return [
            (layers[i], scaled(layers[i], field(i, state, weights, layers)))
            for i in range(parity, len(layers), 2)
        ]

    def _even(self, hidden: Tensor) -> list[tuple[Unit, Tensor]]:
        return self._inputs(0, hidden.split_with_sizes(self.sizes, -1))

    def log_mass(self, hidden: Tensor) -> Tensor:
        first, *rest = (layer.log_partition(x).sum(-1) for layer, x in self._even(hidden))
        return sum(rest, first).add_(torch.einsum("...j,...j->...", hidden, self._bias))

    def posterior(self, given: Sequence[Tensor]) -> Tensor:
        inputs = self._inputs(1, list(map(_wide, given)))
        return _joined([x for _, x in inputs]).add_(self._bias).sigmoid_()

    def settled(self, hidden: Tensor) -> Tensor:
        return self.posterior([layer.mean(x) for layer, x in self._even(hidden)])


class SpikeLayer(Spikes):
    """The spikes of a spike-and-slab RBM, whose only even layer is the visibles."""

    def __init__(self, model: Slabs) -> None:
        tensors: list[Any] = [x if x is None else x.double() for x in model[1:]]
        super().__init__(Slabs((), *tensors))
        self.size = model.weight.shape[1]

    def of_rows(self, rows: Tensor) -> "SpikeLayer":
        biases = self.model.spike_bias.index_select(0, rows)
        return SpikeLayer(self.model._replace(spike_bias=biases))

    def posterior(self, given: Sequence[Tensor]) -> Tensor:
        fields = Fields.of(self.model, given[0] - self.model.visible)
        return fields.tilt(self.model, 1.0).add_(self.model.spike_bias).sigmoid_()

    def settled(self, hidden: Tensor) -> Tensor:
        return self.posterior([self.visible_mean(hidden)])
