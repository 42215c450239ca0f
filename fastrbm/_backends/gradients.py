"""The energy's derivatives in plain torch. All is differentiable, for second derivatives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from torch import Tensor

from fastrbm._backends.formulas import field
from fastrbm._backends.problem import Problem
from fastrbm.units.codes import flatten
from fastrbm.units.states import as_means, scaled
from fastrbm.units.unit import Fused


def inputs(problem: Problem) -> list[Tensor]:
    """Return an energy's tensors: the given states, the weights, then the layers' parameters."""
    given = [x for x in problem.state if x is not None]
    return [*given, *problem.weights, *flatten(problem.layers)[0]]


def sum_outer_products(left: Tensor, right: Tensor, factors: Tensor) -> Tensor:
    """Return ``Σ factor * outer(left, right)`` over the rows. ``factors`` is a column."""
    return left.T @ (factors * right)


def of_energy(
    problem: Problem,
    grad: Tensor,
    means: Tensor | None,
    needed: Sequence[bool],
    outer: Callable[[Tensor, Tensor, Tensor], Tensor] = sum_outer_products,
) -> list[Tensor]:
    """Return the derivative of ``Σ grad * E`` in each of the `inputs` that is ``needed``.

    With ``means`` for a layer that was summed out, they are those of the free energy.
    """
    layers = cast(Sequence[Fused], problem.layers)
    weights, tensors = problem.widened().weights, inputs(problem)
    given = [x for x in problem.state if x is not None]
    batch = tuple(problem.batch)
    samples = given if means is None else [*given, means]
    samples = [x if x.shape[:-1] == batch else x.expand(*batch, x.shape[-1]) for x in samples]
    # Fields gather by the indices. The derivatives in a site's parameters are sums of its marks.
    state = list(map(as_means, layers, samples))
    minus = -grad.unsqueeze(-1)
    factors = minus.reshape(-1, 1)
    results: list[Tensor | None] = []
    fields: dict[int, Tensor] = {}

    def received(i: int) -> Tensor:
        if i not in fields:
            fields[i] = field(i, samples, weights, layers)
        return fields[i]

    def input_of(i: int) -> Tensor:
        return scaled(layers[i], received(i))

    def sent(i: int) -> Tensor:
        return _rows(scaled(layers[i], state[i]))

    def wanted() -> bool:
        return needed[len(results)]

    def weighed(terms: Tensor) -> Tensor:
        # For a parameter that all rows share, a product makes one pass in place of two.
        shared = tensors[len(results)].ndim < 2
        return _rows(terms).T @ factors[:, 0] if shared else minus * terms

    for i, layer in enumerate(layers[: len(given)]):
        results.append(minus * (input_of(i) - layer.slope(state[i])) if wanted() else None)
    for i in range(len(weights)):
        results.append(outer(sent(i), sent(i + 1), factors) if wanted() else None)
    for i, (layer, x) in enumerate(zip(layers, state, strict=True)):
        count = len(layer.tensors()) - (layer.scale is not None)
        terms: Sequence[Tensor | None] = [None] * count
        if any(needed[len(results) :][:count]):
            input = partial(input_of, i)
            terms = layer.statistics(x) if i < len(given) else layer.mean_statistics(x, input)
        for term in terms:
            results.append(weighed(term) if term is not None and wanted() else None)
        if layer.scale is not None:
            results.append(weighed(x * received(i)) if wanted() else None)
    return [
        result if result.shape == tensor.shape else result.sum_to_size(tensor.shape)
        for result, tensor in zip(results, tensors, strict=True)
        if result is not None
    ]


def _rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
