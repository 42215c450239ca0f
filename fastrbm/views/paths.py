"""Tempered families of a stack of layers: for annealing, and for parallel tempering."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.ops._checks import cast
from fastrbm.units.states import scaled
from fastrbm.units.unit import Unit
from fastrbm.views.protocol import State
from fastrbm.views.stack import Stack

# A path's base keeps each discrete unit this far from certainty.
_LEAST_IN_BASE = 1e-4

# A ladder's base keeps each discrete visible this far from certainty.
_LEAST_PROBABILITY = 1e-3

_FAIR = ops.Bernoulli(0.0)


def working_dtype(stack: Stack) -> torch.dtype:
    return torch.promote_types(stack.weights[0].dtype, torch.float32)


def _measured_from(stack: Stack, mean: Tensor) -> tuple[Stack, Tensor]:
    """Return an equivalent stack and its visibles' origin, working in the dtype of ``mean``."""
    dtype = working_dtype(stack)
    lowest, *hidden = stack.units(mean.dtype)
    biases = [layer.tensors()["bias"] for layer in hidden]
    first: Unit
    if stack.domain.discrete:
        first = stack.visible_layer(cast(lowest.tensors()["bias"], dtype))
        mean = torch.zeros_like(mean)
    else:
        own_mean, variance, *_ = lowest.tensors().values()
        biases[0] = biases[0] + scaled(lowest, mean) @ cast(stack.weights[0], mean.dtype)
        scale = None if lowest.scale is None else cast(lowest.scale, dtype)
        first = ops.Gaussian(cast(own_mean - mean, dtype), cast(variance, dtype), scale=scale)
    layers = [first, *(ops.Bernoulli(cast(bias, dtype)) for bias in biases)]
    return Stack([cast(weight.detach(), dtype) for weight in stack.weights], layers), mean


def _visible_base(stack: Stack, bias: Tensor, mean: Tensor, variance: Tensor) -> Unit:
    dtype, lowest = stack.weights[0].dtype, stack.layers[0]
    if not isinstance(lowest, ops.Gaussian):
        return stack.visible_layer(bias.to(dtype))
    # A mixture is never narrower than its components, even if the rows are.
    return ops.Gaussian(cast(mean, dtype), cast(variance, dtype).clamp(min=lowest.variance))


@dataclass(frozen=True)
class LayeredPath:
    """From ``base`` to ``stack``, whose visibles are measured from ``origin``."""

    stack: Stack
    origin: Tensor
    base: Sequence[Unit]
    visible: Tensor | None
    observed: Tensor | None

    @classmethod
    def of(
        cls,
        stack: Stack,
        means: Sequence[Tensor],
        variance: Tensor,
        visible: Tensor | None,
        observed: Tensor | None,
    ) -> Self:
        """Return the path from independent units with these float64 means, a tensor for each layer.

        Gaussian visibles are measured from their mean. That leaves Z as it is, and keeps the path
        from depending on where the data's origin lies.
        """
        (mean, *hidden), domain, dtype = means, stack.domain, stack.weights[0].dtype
        measured, origin = _measured_from(stack, mean)
        if domain.discrete:
            chances = domain.probability(mean).clamp(_LEAST_IN_BASE, 1 - _LEAST_IN_BASE)
            mean = domain.bias(chances)
        lowest = _visible_base(measured, mean, torch.zeros_like(mean), variance)
        upper = [ops.Bernoulli(x.logit(_LEAST_IN_BASE).to(dtype)) for x in hidden]
        return cls(measured, origin, [lowest, *upper], visible, observed)

    def _measured(self, visible: Tensor) -> Tensor:
        if self.stack.domain.discrete:
            return visible
        return (visible - self.origin).to(self.stack.weights[0])

    @cached_property
    def base_log_z(self) -> Tensor:
        layers = Stack(self.stack.weights, self.base).units(torch.float64)
        terms = [layer.log_partition(self.origin.new_zeros(())) for layer in layers]
        if self.visible is not None and self.observed is not None:
            held = -layers[0].energy(self._measured(self.visible))
            terms[0] = held.where(self.observed, terms[0])
        first, *others = (x.sum(-1) for x in terms)
        return sum(others, first)

    def anneal(
        self, state: State, betas: Tensor, generator: torch.Generator | None
    ) -> tuple[State, Tensor]:
        (visible, *hidden), log_weights = ops.anneal(
            (self._measured(state[0]), *state[1:]),
            self.stack.weights,
            self.stack.layers,
            base=self.base,
            betas=betas.to(self.origin.device),
            clamp=[self.observed, *[None] * len(self.stack.weights)],
            generator=generator,
        )
        if not self.stack.domain.discrete:
            visible = (visible + self.origin).to(visible)
            if self.visible is not None and self.observed is not None:
                visible = self.visible.where(self.observed, visible)
        return (visible, *hidden), log_weights


class LayeredLadder:
    """From independent visibles with given moments, under fair coins, to the model.

    Without a mean, discrete visibles are uniform too. Gaussian ones are then centred on, and
    measured from, their mean under the coins, so that no rung favours a value of any hidden unit.
    """

    @torch.no_grad()
    def __init__(self, stack: Stack, mean: Tensor | None, variance: Tensor) -> None:
        dtype, lowest = working_dtype(stack), stack.layers[0]
        origin = bias = torch.zeros_like(variance, dtype=dtype)
        if mean is None and isinstance(lowest, ops.Gaussian):
            mean = origin = torch.add(
                lowest.location, stack.weights[0].sum(1, dtype=dtype), alpha=0.5
            )
        self.stack, self.origin = _measured_from(stack, origin)
        if mean is not None and stack.domain.discrete:
            chances = stack.domain.probability(mean)
            bias = stack.domain.bias(chances.clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))
        lowest = _visible_base(
            self.stack, bias, origin if mean is None else mean - origin, variance
        )
        self.base = [lowest, *[_FAIR] * len(stack.weights)]
        self.dtype = stack.weights[0].dtype

    def run(
        self,
        state: State,
        betas: Tensor,
        steps: int,
        parity: Tensor,
        headings: Tensor,
        generator: torch.Generator | None,
    ) -> ops.TemperedResult:
        visible, hidden = (
            self.stack.typed(state[0]),
            [cast(x, self.origin.dtype) for x in state[1:]],
        )
        discrete = self.stack.domain.discrete
        result = ops.tempered_gibbs(
            (visible if discrete else visible - self.origin, *hidden),
            self.stack.weights,
            self.stack.layers,
            base=self.base,
            betas=betas,
            steps=steps,
            parity=parity,
            headings=headings,
            generator=generator,
        )
        if not discrete:
            result.state[0].add_(self.origin)
        if self.dtype == self.origin.dtype:
            return result
        return replace(
            result,
            state=tuple(x.to(self.dtype) if x.is_floating_point() else x for x in result.state),
        )
