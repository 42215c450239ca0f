"""How a model and its state cross the schema of a sweeping op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._arguments import count
from fastrbm._backends.problem import HALVES, Problem
from fastrbm._torch import is_zero_tensor
from fastrbm.ops._checks import Arguments, require_tensor
from fastrbm.ops._signatures import Checked, Optionals, checked
from fastrbm.units.codes import flatten, unflatten
from fastrbm.units.states import categories_of
from fastrbm.units.unit import Unit

MODEL = (
    "SymInt[] batch, Tensor?[] state, Tensor[] weights, Tensor[] parameters, int[] codes, "
    "Tensor?[] clamp"
)
MISFIT = "The arguments do not fit together. Call the op through fastrbm.ops."


def count_steps(steps: int, *, least: int = 0) -> int:
    steps = count("steps", steps, least=least)
    if steps >= 2**63:
        raise ValueError(f"steps must be below 2**63, not {steps}.")
    return steps


def checked_layers(
    weights: Sequence[Tensor], layers: Sequence[Unit]
) -> tuple[Sequence[Tensor], Sequence[int]]:
    """Return the layers' parameters and codes, as an op would take them."""
    call = checked(_check_layers, (), weights, layers)
    return call.parameters, call.codes


def _check_layers(
    state: Optionals, weights: Sequence[Tensor], layers: Sequence[Unit], _: None
) -> Checked:
    arguments = Arguments(weights)
    parameters, codes = flatten(arguments.layers(layers))
    return Checked(arguments.batch, (), arguments.weights, parameters, codes, ())


def unswept(batch: Sequence[int], state: Sequence[Any]) -> list[Tensor]:
    """Return the result of no sweeps, for which every layer must be given."""
    for index, x in enumerate(state):
        require_tensor(f"state[{index}]", x)
    return [x.detach().expand(*batch, -1).clone() for x in state]


def as_samples(state: Sequence[Tensor], weight: Tensor) -> tuple[Tensor, ...]:
    """Return a result in the weight's dtype, apart from its indices."""
    if weight.dtype not in HALVES:
        return tuple(state)
    return tuple([x.to(weight.dtype) if x.is_floating_point() else x for x in state])


def problem_of(
    batch: Sequence[int],
    state: Optionals,
    weights: Sequence[Tensor],
    parameters: Sequence[Tensor],
    codes: Sequence[int],
    clamp: Optionals,
) -> Problem:
    layers = unflatten(parameters, codes)
    state = [None if x is None else _in_memory(x) for x in state]
    return Problem(batch, state, weights, layers[: len(state)], clamp, layers[len(state) :])


def _in_memory(x: Tensor) -> Tensor:
    """The dispatcher resolves lazy negations and zeros, but not in a list of optional tensors."""
    return (
        torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        if is_zero_tensor(x)
        else x.resolve_neg()
    )


def check_call(problem: Problem, key: Tensor | None, steps: int, *, annealed: bool) -> None:
    """Refuse direct calls of ``torch.ops.fastrbm`` that would leave results unwritten."""
    if (
        steps < 1
        or not (key is None or is_key(key))
        or len(problem.layers) != len(problem.weights) + 1
        or [x.kind for x in problem.base] != [x.kind for x in problem.layers if annealed]
        or any(
            x is None and (index % 2 == 0 or held is not None)
            for index, (x, held) in enumerate(zip(problem.state, problem.clamp, strict=True))
        )
    ):
        raise ValueError(MISFIT)


def is_key(key: Tensor) -> bool:
    return (key.shape, key.dtype) == ((2,), torch.int64)


def empty_state(*model: Any) -> list[Tensor]:
    problem = problem_of(*model)
    dtypes = [torch.int64 if categories_of(layer) > 1 else None for layer in problem.layers]
    return list(map(problem.empty, problem.sample_shapes(), dtypes))
