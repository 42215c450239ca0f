"""A stack of layers with the parts that its view, its paths and its inference share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm._backends import formulas
from fastrbm._backends.gathering import gather_held
from fastrbm._domains import BINARY, REAL, SPIN, Domain
from fastrbm._torch import is_transformed
from fastrbm.ops._checks import cast
from fastrbm.ops._crossing import checked_layers
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.codes import unflatten
from fastrbm.units.states import scaled
from fastrbm.units.unit import Unit
from fastrbm.views.protocol import State

# A state whose odd layers may be absent.
Partial = Sequence[Tensor | None]

MEAN_FIELD_STEPS = 25


@dataclass(frozen=True)
class Sides:
    """The odd layers and the even ones, each of which are independent given the others."""

    weights: Sequence[Tensor]
    units: Sequence[Unit]

    def tilts(self, parity: int, state: Partial) -> dict[int, Tensor]:
        """Return the input of each odd or each even layer, from the others."""
        given: Sequence[Tensor] = state  # type: ignore[assignment]
        return {
            i: scaled(self.units[i], formulas.field(i, given, self.weights, self.units))
            for i in range(parity, len(self.units), 2)
        }

    def log_mass(self, parity: int, state: Partial) -> Tensor:
        """Return ``log Σ exp(-E)`` over the layers of the other parity, in float64.

        Only the layers of this parity are read. They must have the weights' dtype.
        """
        tilts = self.tilts(1 - parity, state)
        terms = [
            layer.log_partition(tilts[i]) if i in tilts else -layer.energy(x)  # type: ignore[arg-type]
            for i, (layer, x) in enumerate(zip(self.units, state, strict=True))
        ]
        return torch.stack([term.sum(-1, dtype=torch.float64) for term in terms]).sum(0)

    def means(self, parity: int, state: Partial) -> State:
        """Return the state with the layers of this parity at their means, given the others."""
        means = {i: self.units[i].mean(x) for i, x in self.tilts(parity, state).items()}
        return tuple(means.get(i, x) for i, x in enumerate(state))  # type: ignore[misc]


@dataclass(frozen=True)
class Stack:
    """Visibles of any kind under any number of Bernoulli layers without scales."""

    weights: Sequence[Tensor]
    layers: Sequence[Unit]

    @property
    def sizes(self) -> list[int]:
        return [self.weights[0].shape[0], *(weight.shape[1] for weight in self.weights)]

    @property
    def n_weights(self) -> int:
        return sum(weight.numel() for weight in self.weights)

    @property
    def domain(self) -> Domain:
        lowest = self.layers[0]
        if isinstance(lowest, ops.Categorical):
            return Domain("categorical", lowest.bias.shape[-1])
        return (
            REAL
            if isinstance(lowest, ops.Gaussian)
            else SPIN
            if isinstance(lowest, ops.Spin)
            else BINARY
        )

    @property
    def widths(self) -> list[int]:
        """The columns of each layer's samples."""
        lowest, *upper = self.sizes
        return [lowest // self.domain.units_a_column, *upper]

    def typed(self, visible: Tensor) -> Tensor:
        return self.domain.typed(visible, self.weights[0])

    def visible_layer(self, bias: Tensor) -> Unit:
        """Return discrete visibles of this kind with a bias for each unit."""
        if categories := self.domain.categories:
            return ops.Categorical(bias.unflatten(-1, (-1, categories)))
        return ops.Spin(bias) if self.domain == SPIN else ops.Bernoulli(bias)

    def units(self, dtype: torch.dtype | None = None) -> list[Unit]:
        """Return the layers' mathematics, in ``dtype`` or else the weights'."""
        dtype = dtype or self.weights[0].dtype
        parameters, codes = checked_layers(self.weights, self.layers)
        return unflatten([cast(x, dtype) for x in parameters], codes)

    def biases(self) -> list[Tensor]:
        """Return each layer's biases, or a Gaussian one's means, with an entry for each unit."""
        firsts = (next(iter(layer.tensors().values())) for layer in self.units())
        return [x.expand(*x.shape[:-1], n) for x, n in zip(firsts, self.sizes, strict=True)]

    def sides(self, dtype: torch.dtype | None = None) -> Sides:
        """Return the odd and the even layers, to compute in ``dtype`` or else the weights'."""
        dtype = dtype or self.weights[0].dtype
        return Sides([weight.to(dtype) for weight in self.weights], self.units(dtype))

    def log_mass(self, parity: int, state: Partial) -> Tensor:
        return self.sides().log_mass(parity, state)

    def free_energy_of_even(self, state: Partial) -> Tensor:
        """Return ``-log_mass(0, state)`` by the kernels, in the precision of the ops.

        Each even layer is an RBM with the odd one above it, whose bias takes in the next even one.
        """
        even: Sequence[Tensor] = state  # type: ignore[assignment]
        units, terms = self.units(), []
        for i in range(0, len(self.weights), 2):
            bias = units[i + 1].tensors()["bias"]
            if i + 1 < len(self.weights):
                bias = torch.nn.functional.linear(even[i + 2], self.weights[i + 1], bias)
            layers = self.layers[i], ops.Bernoulli(bias)
            terms.append(ops.free_energy(even[i], self.weights[i], layers))
        if len(units) % 2:
            terms.append(units[-1].energy(even[-1]).sum(-1, dtype=terms[0].dtype))
        return sum(terms[1:], terms[0])

    def means(self, parity: int, state: Partial) -> State:
        return self.sides().means(parity, state)

    def posterior(self, visible: Tensor, steps: int = MEAN_FIELD_STEPS) -> State:
        """Return the visibles and the mean field over them, which is exact for one hidden layer.

        If a gradient is wanted, the sweeps run in plain torch, which records them.
        """
        lowest, first, *upper = self.units()
        bias = formulas.sent(lowest, visible, self.weights[0]) + first.tensors()["bias"]
        if not upper:
            return visible, bias.sigmoid()
        # The visibles' input is the same in every sweep, so it is the bias of a shorter stack.
        weights, units = (
            self.weights[1:],
            [Bernoulli(cast(bias, self.weights[0].dtype)), *upper],
        )
        means = _bottom_up(weights, units)
        if means[-1].requires_grad or is_transformed():
            return visible, *formulas.mean_field(means, weights, units, [None] * len(units), steps)
        try:
            return visible, *_relaxed(means, weights, units, steps)
        except ValueError as error:
            refusal = error
        # The shorter stack numbers its parameters from the first hidden layer. Ask the whole one.
        lowest_row, *rows = (weights[0].new_zeros(1, width) for width in self.widths)
        ops.mean_field([self.typed(lowest_row), *rows], self.weights, self.layers, steps=1)
        raise refusal

    def start(self, visible: Tensor) -> State:
        """Return chains at these visible rows. A sweep reads only their even layers."""
        visible, like = self.typed(visible.detach()), self.weights[0]
        if len(self.weights) > 1:
            with torch.no_grad():
                return visible, *(x.to(like.dtype) for x in self.posterior(visible)[1:])
        return visible, like.new_zeros(*visible.shape[:-1], self.sizes[1])

    @torch.no_grad()
    def completion(self, visible: Tensor, observed: Tensor, steps: int) -> State:
        """Return the mean field over the hidden units and the visibles that are not observed."""
        like, clamp = self.weights[0], [observed, *[None] * len(self.weights)]
        prior = self.means(0, [like.new_full((size,), 0.5) for size in self.sizes])[0]
        if not (categories := self.domain.categories):
            start = self.posterior(torch.where(observed, visible.to(like.dtype), prior), 0)
            start = tuple(x.to(start[0].dtype) for x in start)
            return ops.mean_field(start, self.weights, self.layers, steps=steps, clamp=clamp)
        # Known sites gather their rows into the first hidden bias, and then send nothing.
        observed = observed.expand(visible.shape)
        bias = self.units()[1].tensors()["bias"] + gather_held(visible, observed, like)
        layers = [self.layers[0], ops.Bernoulli(bias.to(like.dtype)), *self.layers[2:]]
        known, by_site = observed.unsqueeze(-1), (-1, categories)
        guess = torch.where(known, 0, prior.unflatten(-1, by_site))
        hidden = Stack(self.weights, layers).posterior(guess.flatten(-2), 0)[1:]
        start = guess, *(x.to(guess.dtype) for x in hidden)
        free, *means = ops.mean_field(start, self.weights, layers, steps=steps, clamp=clamp)
        marks = self.domain.units(visible, free.dtype).unflatten(-1, by_site)
        return torch.where(known, marks, free), *means


def _relaxed(
    means: Sequence[Tensor], weights: Sequence[Tensor], units: Sequence[Unit], steps: int
) -> Sequence[Tensor]:
    """Run mean field by the op, on layers of bits."""
    layers = [ops.Bernoulli(layer.tensors()["bias"]) for layer in units]
    # The op refuses NaN, which a row of features passes on as an RBM's does.
    bad = means[0].isnan().any(-1, keepdim=True)
    layers[0] = ops.Bernoulli(units[0].tensors()["bias"].masked_fill(bad, 0))
    start = [x.masked_fill(bad, 0) for x in means]
    result = ops.mean_field(start, weights, layers, steps=steps)
    return [x.masked_fill(bad, math.nan) for x in result]


def _bottom_up(weights: Sequence[Tensor], units: Sequence[Unit]) -> list[Tensor]:
    """Set each layer of bits in turn, while those above it are undecided.

    A start at one half stays the same if a unit's 0 and 1 are swapped.
    """
    means: list[Tensor] = []
    for i, layer in enumerate(units):
        field = layer.tensors()["bias"]
        if i < len(weights):
            field = torch.add(field, weights[i].sum(1), alpha=0.5)
        means.append((field + means[-1] @ weights[i - 1] if i else field).sigmoid())
    return [cast(x, weights[0].dtype) for x in means]
