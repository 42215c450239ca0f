"""The sweeps of a model with a categorical layer, which are all one CUDA kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import cuda_operands, faults, operands
from fastrbm._backends.cuda_operands import address, flat, kinds
from fastrbm._backends.problem import Ladder, Problem, Tempered
from fastrbm.units.states import categories_of

_NO_LADDER = (None,) * 9


@dataclass(frozen=True)
class SiteSweeps:
    """``run(launch, steps, *arguments)`` adds each launch's first step and its number of steps."""

    name = "cuda"
    native: Callable[[], Any] = field(repr=False)
    run: Callable[..., None] = field(repr=False)

    def plan(self, op: str, problem: Problem) -> Any:
        categories = list(map(categories_of, problem.layers))
        rungs = problem.batch[0] if op == "tempered_gibbs" else 1
        where = problem.device.index or 0, problem.rows, problem.sizes(), kinds(problem)
        return self.native().SitePlan(*where, categories, rungs, op == "mean_field")

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]:
        return self._sweep("gibbs", problem, steps, key.contiguous())[0]

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]:
        return self._sweep("mean_field", problem, steps)[0]

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        betas = operands.schedule(betas, problem)
        state, sums = self._sweep("anneal", problem, len(betas) - 1, key.contiguous(), betas)
        return state, sums.sum(0).view(problem.batch)

    def tempered_gibbs(self, problem: Problem, key: Tensor, ladder: Ladder, steps: int) -> Tempered:
        key, tallies = key.contiguous(), operands.tallies(problem)
        tensors = cuda_operands.ladder_tensors(problem, key, ladder, tallies)
        state = self._sweep("tempered_gibbs", problem, steps, key, ladder=tensors)[0]
        return Tempered(state, *tallies)

    def _sweep(
        self,
        op: str,
        problem: Problem,
        steps: int,
        key: Tensor | None = None,
        betas: Tensor | None = None,
        ladder: Sequence[Tensor | None] = _NO_LADDER,
    ) -> tuple[list[Tensor], Tensor]:
        plan, means = self.plan(op, problem), op == "mean_field"
        floats, indices = _start(problem, means)
        ends = cuda_operands.held_ends(problem) if means else ()
        layers = cuda_operands.Layers(replace(problem, state=floats), problem.sizes(), ends)
        weights = problem.widened().weights
        from_below = [None, *(x.contiguous() for x in weights)]
        from_above = [*(x.T.contiguous() for x in weights), None]
        links = zip(indices, from_below, from_above, strict=True)

        state, scratch = _results(problem, means), problem.empty((plan.scratch_values,))
        parts = plan.parts if op in ("anneal", "tempered_gibbs") else 0
        sums = problem.empty((parts, problem.rows), torch.float64)
        self.run(
            *(plan.sweep, steps, cuda_operands.stream(problem.device), address(scratch)),
            layers.flat,
            [(flat(x), address(below), address(above)) for x, below, above in links],
            list(map(address, state)),
            *map(address, (faults.slots(problem.device), sums, key, betas)),
            list(map(address, (*ladder, None))),
            steps,
        )
        return state, sums


def _start(problem: Problem, means: bool) -> tuple[list[Tensor | None], list[operands.Operand]]:
    """Part the state into floats and indices. Only in mean field may sites start from floats."""
    floats, indices = [], []
    for x, layer, width in zip(problem.state, problem.layers, problem.columns(), strict=True):
        picked = categories_of(layer) > 1 and not (
            means and x is not None and x.is_floating_point()
        )
        floats.append(None if picked else x)
        indices.append(operands.operand(x if picked else None, problem, width, torch.int64))
    return floats, indices


def _results(problem: Problem, means: bool) -> list[Tensor]:
    if means:
        return [problem.empty(shape) for shape in problem.shapes()]
    return [
        problem.empty(shape, torch.int64 if categories_of(layer) > 1 else None)
        for shape, layer in zip(problem.sample_shapes(), problem.layers, strict=True)
    ]
