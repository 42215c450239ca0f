"""Comparing a kernel with the reference, on a small model of the same form as a real one."""

from collections.abc import Callable, Hashable
from itertools import cycle, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from fastrbm._backends import faults
from fastrbm._backends.problem import Exchange, Ladder, Problem
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.units import BernoulliUnits, GaussianUnits, Units, flatten

# What a call works on: the first argument of each of a backend's methods.
Subject = Problem | Exchange

SWEEPS = "gibbs", "anneal", "tempered_gibbs", "mean_field"

# Ragged, and beyond one tile of 64.
_ROWS, _RUNGS, _FEWEST_UNITS = 70, 5, (70, 37)

# On a GPU, enough to fill a product's pipeline and to overflow the weights' room in shared memory.
_MOST_UNITS = {"cuda": 600, "cpu": 83}

# For each unit of the widest layer, rounding gives errors up to about 1e-7, and a lost second term
# of the weights 1e-5.
_RELATIVE, _ABSOLUTE_A_UNIT = 1e-5, 3e-6

# Rounding flips a borderline unit about once in a million draws, and its chain then differs.
_STRAY_CHAINS = 3


def device_of(subject: Subject) -> torch.device:
    return subject.key.device if isinstance(subject, Exchange) else subject.device


def map_call(function: Callable[[Tensor], Tensor], *arguments: Any) -> Any:
    """Apply ``function`` to each tensor among a call's arguments."""

    def each(x: Any) -> Any:
        if isinstance(x, Problem):
            return x.map(function)
        return function(x) if isinstance(x, Tensor) else x

    return tree_map(each, arguments)


def _sizes(problem: Problem) -> tuple[int, ...]:
    most, fewest = _MOST_UNITS[problem.device.type], cycle(_FEWEST_UNITS)
    return tuple(min(max(size, next(fewest)), most) for size in problem.sizes())


def form(problem: Subject) -> Hashable:
    """Return all that the miniature of a problem depends on."""
    if isinstance(problem, Exchange):
        return None
    held = tuple(mask is not None for mask in problem.clamp)
    return tuple(flatten(problem.layers)[1]), held, problem.weights[0].dtype, _sizes(problem)


def _miniature(problem: Problem, batch: list[int], generator: torch.Generator) -> Problem:
    def uniform(low: float, high: float, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        return values.uniform_(low, high, generator=generator)

    def like(layer: Units, size: int) -> Units:
        scale = None if layer.scale is None else uniform(0.6, 1.2, size)
        if isinstance(layer, GaussianUnits):
            return GaussianUnits(uniform(-1, 1, size), uniform(0.5, 1.2, size), scale)
        return BernoulliUnits(uniform(-1, 1, size), scale)

    sizes = _sizes(problem)
    most = 1.25 / max(sizes) ** 0.5
    return Problem(
        batch,
        [
            x if x is None else uniform(0, 1, *batch, n)
            for x, n in zip(problem.state, sizes, strict=True)
        ],
        [uniform(-most, most, *shape).to(problem.weights[0].dtype) for shape in pairwise(sizes)],
        list(map(like, problem.layers, sizes)),
        [
            x if x is None else uniform(0, 1, n) < 0.3
            for x, n in zip(problem.clamp, sizes, strict=True)
        ],
        list(map(like, problem.base, sizes)),
    )


def _small_exchange(batch: list[int], generator: torch.Generator) -> Exchange:
    values = torch.randn(*batch, 37, generator=generator, dtype=torch.float64, device="cpu")
    # Rows of whole words, and of odd bytes.
    state = [values.float(), values > 0]
    return Exchange(state, values[1:, :, 0].contiguous() - 1, torch.tensor(1, device="cpu"), _key())


def _key() -> Tensor:
    return torch.tensor([0x0123456789ABCDEF, 2**32 - 1], device="cpu")


def _arguments(op: str, small: Problem, real: tuple[Any, ...]) -> tuple[Any, ...]:
    key, ramp = _key(), torch.linspace(-1, 1, _ROWS, dtype=torch.float32, device="cpu")
    if op == "gibbs":
        return key, 2
    if op == "mean_field":
        return (2,)
    if op == "tempered_gibbs":
        # Gaps at which some swaps are made and some refused.
        betas = 1 - 2 * ramp.new_tensor(range(_RUNGS)).flip(0) / sum(small.sizes()) ** 0.5
        headings = torch.arange(small.rows, device="cpu").view(small.batch) % 3
        return key, Ladder(betas, key.new_ones(()), headings), 2
    if op == "anneal":
        return key, ramp.new_tensor([0.25, 0.75, 0.5])
    if op == "gradients":
        means = None if real[1] is None else ramp.abs().outer(small.weights[0][0].float().cos())
        return ramp, means, real[2]
    return real


def disagreement(
    run: Callable[..., Any], op: str, problem: Subject, arguments: tuple[Any, ...]
) -> str | None:
    """Say how ``run`` differs from the float64 reference on a miniature of a call, if it does."""
    device, generator = device_of(problem), torch.Generator("cpu").manual_seed(0)
    ladders = [_RUNGS, -(-_ROWS // _RUNGS)]
    batch = ladders if op in ("tempered_gibbs", "replica_exchange") else [_ROWS]
    call: tuple[Any, ...]
    if isinstance(problem, Exchange):
        call, absolute = (_small_exchange(batch, generator),), 0.0
    else:
        small = _miniature(problem, batch, generator)
        call = small, *_arguments(op, small, arguments)
        absolute = _ABSOLUTE_A_UNIT * max(small.sizes())

    def results(run: Callable[..., Any], move: Callable[[Tensor], Tensor]) -> list[Tensor]:
        return [x.cpu().double() for x in tree_leaves(run(*map_call(move, *call)))]

    expected = results(
        getattr(ReferenceBackend(), op), lambda x: x.double() if x.is_floating_point() else x
    )
    with faults.set_aside(device):
        actual = results(run, lambda x: x.to(device))
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return "its results have the wrong shapes"
    wrong = [~x.isclose(y, _RELATIVE, absolute) for x, y in zip(actual, expected, strict=True)]
    if op in ("gibbs", "anneal", "tempered_gibbs"):
        # Swaps carry a flip to other rungs, but not to other chains.
        chains = batch[-1]
        by_chain = [x.movedim(min(x.ndim, len(batch)) - 1, 0).reshape(chains, -1) for x in wrong]
        count = int(torch.cat(by_chain, 1).any(1).sum())
        differ = f"{count} of {chains} chains differ from the reference"
        return differ if count > _STRAY_CHAINS else None
    count = sum(int(x.sum()) for x in wrong)
    return f"{count} values differ from the reference" if count else None
