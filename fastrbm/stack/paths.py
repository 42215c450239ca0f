"""Tempered families of a stack of layers: for annealing, and for parallel tempering."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from fastrbm import ops
from fastrbm.ops._checks import cast
from fastrbm.units.gaussian import Gaussian
from fastrbm.units.linear import Linear
from fastrbm.units.states import further, scaled
from fastrbm.units.unit import Unit, as_tensor
from fastrbm.views.protocol import State

if TYPE_CHECKING:
    from fastrbm.stack.stack import Stack

# A ladder's base keeps each discrete visible this far from certainty.
_LEAST_PROBABILITY = 1e-3


def working_dtype(stack: "Stack") -> torch.dtype:
    return torch.promote_types(stack.weights[0].dtype, torch.float32)


def _measured(
    stack: "Stack", base: Sequence[Unit], origin: Tensor | None
) -> tuple["Stack", list[Unit], Tensor | None]:
    """Return an equivalent stack and base whose Gaussian visibles start at ``origin``, and that.

    That leaves Z as it is, and keeps the path from depending on where the data's origin lies. The
    sums are in the origin's dtype. It is dropped if the hidden layer cannot take up the shift.
    """
    dtype = working_dtype(stack)
    weights = [cast(weight.detach(), dtype) for weight in stack.weights]
    lowest, first, *upper = stack.units(dtype if origin is None else origin.dtype)
    start, *above = base
    if isinstance(lowest, Gaussian) and isinstance(start, Gaussian):
        # A mixture is never narrower than its components, even if the rows are.
        least = as_tensor(lowest.variance, weights[0])
        start = start.replace(variance=as_tensor(start.variance, least).clamp(min=least))
        if origin is not None:
            moved = further(first, scaled(lowest, origin) @ cast(stack.weights[0], origin.dtype))
            if type(moved) is type(first):
                lowest, start = (x.replace(location=x.location - origin) for x in (lowest, start))
                first = moved
            else:
                origin = None

    layers = [x.in_dtype(dtype) for x in (lowest, first, *upper)]
    return stack.unchecked(weights, layers), [start.in_dtype(dtype), *above], origin


@dataclass(frozen=True)
class StackPath:
    """From ``base`` to ``stack``, whose visibles are measured from any ``origin``."""

    stack: "Stack"
    base: Sequence[Unit]
    origin: Tensor | None
    visible: Tensor | None
    observed: Tensor | None

    @classmethod
    def of(
        cls, stack: "Stack", base: Sequence[Unit], visible: Tensor | None, observed: Tensor | None
    ) -> Self:
        """Gaussian visibles are measured from their base's mean, which is in float64."""
        origin = base[0].tensors()["location"] if isinstance(base[0], Gaussian) else None
        return cls(*_measured(stack, base, origin), visible, observed)

    def _measured(self, visible: Tensor) -> Tensor:
        return visible if self.origin is None else (visible - self.origin).to(self.stack.weights[0])

    @cached_property
    def base_log_z(self) -> Tensor:
        layers = self.stack.unchecked(self.stack.weights, self.base).units(torch.float64)
        nothing = self.stack.weights[0].new_zeros((), dtype=torch.float64)
        terms = [layer.log_partition(nothing) for layer in layers]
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
            betas=betas.to(self.stack.weights[0].device),
            clamp=[self.observed, *[None] * len(self.stack.weights)],
            generator=generator,
        )
        if self.origin is not None:
            visible = (visible + self.origin).to(visible)
            if self.visible is not None and self.observed is not None:
                visible = self.visible.where(self.observed, visible)
        return (visible, *hidden), log_weights


class StackLadder:
    """From independent visibles with given moments, under unbiased hidden units, to the model.

    Without a mean, discrete visibles are uniform too. Gaussian ones are then centred on, and
    measured from, their mean under those hidden units, so that no rung favours a value of any.
    """

    @torch.no_grad()
    def __init__(self, stack: "Stack", mean: Tensor | None, variance: Tensor) -> None:
        sides, origin = stack.sides(working_dtype(stack)), None
        lowest, base = sides.units[0], [layer.unbiased() for layer in sides.units]
        if isinstance(lowest, Gaussian):
            if mean is None:
                mean = origin = lowest.mean(sides.input(0, [None, sides.undecided(1)]))
            base[0] = Gaussian(mean, variance)
        elif mean is not None and isinstance(lowest, Linear):
            base[0] = lowest.with_mean(mean, _LEAST_PROBABILITY)
        self.stack, self.base, self.origin = _measured(stack, base, origin)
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
        visible, *hidden = (self.stack.typed(x, i) for i, x in enumerate(state))
        result = ops.tempered_gibbs(
            (visible if self.origin is None else visible - self.origin, *hidden),
            self.stack.weights,
            self.stack.layers,
            base=self.base,
            betas=betas,
            steps=steps,
            parity=parity,
            headings=headings,
            generator=generator,
        )
        if self.origin is not None:
            result.state[0].add_(self.origin)
        if self.dtype == self.stack.weights[0].dtype:
            return result
        return replace(
            result,
            state=tuple(x.to(self.dtype) if x.is_floating_point() else x for x in result.state),
        )
