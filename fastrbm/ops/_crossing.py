"""How a model and its state cross the schema of a sweeping op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastrbm._arguments import count
from fastrbm._backends.problem import Problem
from fastrbm._backends.units import categories_of, unflatten

Optionals = Sequence[Tensor | None]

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
        if x._is_zerotensor()
        else x.resolve_neg()
    )


def check_call(problem: Problem, key: Tensor | None, steps: int, *, annealed: bool) -> None:
    """Refuse direct calls of ``torch.ops.fastrbm`` that would leave results unwritten."""
    if (
        steps < 1
        or not (key is None or is_key(key))
        or len(problem.layers) != len(problem.weights) + 1
        or list(map(type, problem.base)) != list(map(type, problem.layers if annealed else ()))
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
