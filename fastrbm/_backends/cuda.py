"""The adapter from tensors to the native CUDA module, which is loaded when it is first wanted."""

import functools
import importlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastrbm._backends import cuda_operands, faults, operands
from fastrbm._backends.cuda_operands import Layers, address, flat, stream
from fastrbm._backends.cuda_sites import SiteSweeps
from fastrbm._backends.dispatch import KernelError, Variant
from fastrbm._backends.flows import Autoregression
from fastrbm._backends.operands import Operand
from fastrbm._backends.problem import Exchange, Ladder, Problem, Tempered
from fastrbm._backends.site_energies import SiteEnergies
from fastrbm._backends.subjects import Subject

SWEEPS = "gibbs", "anneal", "tempered_gibbs", "mean_field"

# Blocks that share 16 chains and divide the units. More than one needs sm_90's clusters.
TEAMS = (1, 2, 4, 8)

# A launch cannot be interrupted, and a display's watchdog ends one that lasts for seconds.
MOST_STEPS_A_LAUNCH = 4096

# Beyond this many weights times groups of 16 chains, arithmetic outweighs launches, and each group
# reading all the weights for itself loses to Triton's larger tiles.
_MOST_WEIGHT_READS = 2**25


@functools.cache
def _load() -> tuple[Any, str | None]:
    try:
        return importlib.import_module("fastrbm._cuda"), None
    except ImportError as error:
        return None, f"the CUDA module did not load ({error}). It is built when nvcc is found"


@functools.cache
def _refusal(device: torch.device) -> str | None:
    native = _load()[0]
    if device.type != native.DEVICE_TYPE:
        return f"the tensors are on {device}"
    try:
        native.check_device(device.index or 0)
    except RuntimeError as error:
        return str(error)
    return None


def _checked(function: Callable[..., None], *arguments: Any) -> None:
    try:
        function(*arguments)
    except RuntimeError as error:
        raise KernelError(str(error)) from error


def _in_launches(launch: Callable[..., None], steps: int, *arguments: Any) -> None:
    for first in range(0, steps, MOST_STEPS_A_LAUNCH):
        _checked(launch, *arguments, first, min(steps - first, MOST_STEPS_A_LAUNCH))


def _gather_rows(indices: Tensor, weight: Tensor, out: Tensor) -> None:
    where = out.device.index or 0, stream(out.device), *out.shape, out.data_ptr()
    given = indices.shape[1], len(weight) // indices.shape[1], indices.data_ptr()
    _checked(_load()[0].gather_rows, *where, *given, flat(operands.matrix(weight)))


SITE_SWEEPS = SiteSweeps(lambda: _load()[0], _in_launches)
SITE_ENERGIES = SiteEnergies("cuda", _gather_rows)


@dataclass(frozen=True)
class Kernels:
    """In tempering, a cluster of ``span`` teams owns whole ladders. With 0, a round is a launch."""

    name = "cuda"
    team: int = 1
    span: int = 1

    def plan(self, op: str, problem: Problem) -> Any:
        sizes = problem.sizes()
        counts = [
            1 if op != "mean_field" and operands.sends_bits(problem, i) else problem.terms
            for i in range(len(sizes))
        ]
        weight_terms = max(operands.weight_terms(problem, weight) for weight in problem.weights)
        where = problem.device.index or 0, problem.rows, sizes, counts
        ladder = (problem.batch[0], self.span) if op == "tempered_gibbs" else (1, 1)
        return _load()[0].Plan(
            *where, weight_terms, problem.terms, self.team, op in SWEEPS, *ladder
        )

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]:
        return self._sweep("gibbs", problem, key.contiguous(), steps, None)[0]

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]:
        return self._sweep("mean_field", problem, None, steps, None)[0]

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        betas = operands.schedule(betas, problem)
        state, sums = self._sweep("anneal", problem, key.contiguous(), len(betas) - 1, betas)
        return state, sums.sum(0).view(problem.batch)

    def tempered_gibbs(self, problem: Problem, key: Tensor, ladder: Ladder, steps: int) -> Tempered:
        call = _Call(problem, self.plan("tempered_gibbs", problem))
        state = [problem.empty(shape) for shape in problem.shapes()]
        tallies = operands.tallies(problem)
        gains = problem.empty((2, call.plan.parts, problem.rows), torch.float64)
        kept = problem.empty((call.plan.kept_values,))
        tensors = *cuda_operands.ladder_tensors(problem, key, ladder, tallies), kept
        launch, addresses = call.launcher("temper", problem, state), list(map(address, tensors))
        # A turn ends one round and begins the next.
        turns, most = steps + 1, MOST_STEPS_A_LAUNCH if self.span else 1
        for first in range(0, turns, most):
            launch(gains.data_ptr(), addresses, steps, first, min(turns - first, most))
        return Tempered(state, *tallies)

    def replica_exchange(self, exchange: Exchange) -> tuple[list[Tensor], Tensor]:
        (state, copies), log_ratio = operands.copies(exchange), exchange.log_ratio
        swapped, device = log_ratio.new_empty(log_ratio.shape, dtype=torch.bool), log_ratio.device
        tensors = log_ratio, exchange.parity, exchange.key.contiguous(), swapped
        _checked(
            _load()[0].exchange,
            *(device.index or 0, stream(device), swapped.numel(), swapped[0].numel()),
            *map(address, [*tensors, faults.slots(device)]),
            [(old.data_ptr(), new.data_ptr(), n, old.itemsize) for old, new, n in copies],
        )
        return state, swapped

    def energy(self, problem: Problem) -> Tensor:
        return self._score(problem, None)

    def free_energy(self, problem: Problem, with_means: bool) -> tuple[Tensor, Tensor]:
        means = problem.empty(problem.shapes()[1] if with_means else (0,))
        return self._score(problem, means if with_means else None), means

    def made_inverse(self, network: Autoregression) -> Tensor:
        y, weights, biases, degrees, activation = network
        x = operands.empty(y, y.shape)
        layers = [
            (flat(operands.matrix(weight)), flat(Operand(bias, bias.stride(0))), address(below))
            for weight, bias, below in zip(weights, biases, [None, *degrees], strict=True)
        ]
        tensors = flat(operands.matrix(y)), layers, x.data_ptr()
        _checked(_inverse_plan(network).invert, stream(y.device), *tensors, activation)
        return x

    def _sweep(
        self, op: str, problem: Problem, key: Tensor | None, steps: int, betas: Tensor | None
    ) -> tuple[list[Tensor], Tensor]:
        call = _Call(problem, self.plan(op, problem))
        sums = problem.empty((0 if betas is None else call.plan.parts, problem.rows), torch.float64)
        ends = cuda_operands.held_ends(problem) if op == "mean_field" else []
        kept = problem.empty((call.plan.kept_values,)) if any(x is not None for x in ends) else None
        addresses = list(map(address, (key, betas, sums, kept)))
        for first in range(0, steps, MOST_STEPS_A_LAUNCH):
            state = [problem.empty(shape) for shape in problem.shapes()]
            schedule = first, min(steps - first, MOST_STEPS_A_LAUNCH)
            call.launcher("sweep", problem, state, ends)(*schedule, *addresses)
            problem = replace(problem, state=state)
        return state, sums

    def _score(self, problem: Problem, means: Tensor | None) -> Tensor:
        call = _Call(problem, self.plan("energy", problem))
        sums = problem.empty((call.plan.parts, problem.rows), torch.float64)
        outputs = [None, means, *[None] * (len(problem.layers) - 2)]
        call.launcher("score", problem, outputs)(sums.data_ptr())
        # Autograd would refuse a write to a view.
        return sums.view(sums.shape[0], *problem.batch).sum(0).float()


class _Call:
    """The packed weights of one call, and launches on torch's current stream."""

    def __init__(self, problem: Problem, plan: Any) -> None:
        self.plan, self.packed = plan, problem.empty((plan.packed_bytes,), torch.uint8)
        self.leading = stream(problem.device), self.packed.data_ptr()
        weights = problem.widened().weights
        _checked(plan.pack, *self.leading, [(x.data_ptr(), *x.stride()) for x in weights])

    def launcher(
        self,
        name: str,
        problem: Problem,
        outputs: Sequence[Tensor | None],
        ends: Sequence[Tensor | None] = (),
    ) -> Callable[..., None]:
        """Return a function of a kernel's own arguments, which serves until the next is made."""
        self.layers = Layers(problem, ends)
        tensors = (
            self.layers.flat(),
            list(map(address, outputs)),
            faults.slots(problem.device).data_ptr(),
        )
        return functools.partial(_checked, getattr(self.plan, name), *self.leading, *tensors)


def _inverse_plan(network: Autoregression) -> Any:
    sizes = [weight.shape[1] for weight in network.weights]
    return _load()[0].InversePlan(network.y.device.index or 0, len(network.y), sizes)


def _likeliest(op: str, problem: Problem, team: int) -> Kernels:
    """Return a team's kernels, with the smallest cluster that can own whole ladders, if any."""
    if op != "tempered_gibbs":
        return Kernels(team)
    spanning = (Kernels(team, span) for span in TEAMS)
    return next((x for x in spanning if x.plan(op, problem).fits), Kernels(team, 0))


class Family:
    name = "cuda"
    ops: Collection[str] = (*SWEEPS, "replica_exchange", "energy", "free_energy", "made_inverse")

    def why_off(self) -> str | None:
        if torch.version.hip:
            return "torch is built for ROCm"
        native, reason = _load()
        if native and native.DEVICE_TYPE == "cuda" and not torch.cuda.is_available():
            return "it is built, but torch sees no GPU"
        return reason

    def refusal(self, device: torch.device) -> str | None:
        return self.why_off() or _refusal(device)

    def variants(self, op: str, problem: Subject, forced: bool) -> Sequence[Variant]:
        if isinstance(problem, Autoregression):
            return [Kernels()] if _inverse_plan(problem).fits else []
        if not isinstance(problem, Problem):
            return [Kernels()]
        if problem.has_sites and op not in SWEEPS:
            return [SITE_ENERGIES]
        groups = -(-problem.rows // 16)
        weights = sum(lower * upper for lower, upper in pairwise(problem.sizes()))
        if not forced and groups * weights > _MOST_WEIGHT_READS:
            return []
        if problem.has_sites:
            return [SITE_SWEEPS] if SITE_SWEEPS.plan(op, problem).fits else []
        offered = (_likeliest(op, problem, team) for team in reversed(TEAMS))
        plans = {kernels: kernels.plan(op, problem) for kernels in offered}
        # A larger team pays only while it has tiles to divide and the GPU has room for it.
        return [x for x, plan in plans.items() if plan.fits and (x.team == 1 or plan.has_room)]

    def is_unrivalled(self, op: str, problem: Subject) -> bool:
        if not isinstance(problem, Problem):
            # Triton takes longer over each small launch, and keeps an inverse's units off chip.
            return True
        if problem.has_sites:
            # The energies differ in one small launch. The sweeps do without the tensor cores.
            return op not in SWEEPS
        # With the weights on chip as well, a sweep takes less than one launch does.
        return (
            op in SWEEPS
            and problem.rows <= 4096
            and _likeliest(op, problem, 1).plan(op, problem).holds_weights
        )
