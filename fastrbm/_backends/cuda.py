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
from fastrbm._backends.cuda_operands import Layers, Weights, address, flat, kinds, stream
from fastrbm._backends.cuda_sites import SiteSweeps
from fastrbm._backends.dispatch import KernelError, Variant
from fastrbm._backends.flows import Autoregression
from fastrbm._backends.operands import Operand
from fastrbm._backends.problem import Exchange, Ladder, Problem, Tempered
from fastrbm._backends.site_energies import SiteEnergies
from fastrbm._backends.subjects import Subject, outline

SWEEPS = "gibbs", "anneal", "tempered_gibbs", "mean_field"

# Blocks that share some chains and divide the units. More than one needs sm_90's clusters.
TEAMS = (1, 2, 4, 8, 16)

# A launch cannot be interrupted, and a display's watchdog ends one that lasts for seconds.
MOST_STEPS_A_LAUNCH = 4096

# Beyond this many weights times groups of 16 chains, arithmetic outweighs launches, and each group
# reading all the weights for itself loses to Triton's larger tiles.
_MOST_WEIGHT_READS = 2**28

# An energy has a block for each 64 units, along an axis that counts in 16 bits.
_MOST_SCORED_UNITS = 2**21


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


@functools.lru_cache(1024)
def _plan(native: Any, *arguments: Any) -> Any:
    """Making a plan asks the driver several questions."""
    return native.Plan(*arguments)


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
    """A team takes ``groups`` times 16 chains.

    In tempering it owns ``whole`` ladders, or else each round is a launch. The ``plain`` kernels
    take only problems that are `_is_plain`.
    """

    name = "cuda"
    team: int = 1
    groups: int = 1
    whole: bool = True
    plain: bool = False

    def plan(self, op: str, problem: Problem, sizes: Sequence[int] = ()) -> Any:
        sizes = tuple(sizes or problem.sizes())
        bits = [op != "mean_field" and operands.sends_bits(problem, i) for i in range(len(sizes))]
        layers: list[Any] = [*problem.layers, *problem.base] if self.plain else []
        by_row = any(layer.bias.ndim > 1 for layer in layers)
        model = problem.rows, sizes, kinds(problem), tuple(bits), problem.terms, self.plain, by_row
        rungs = problem.batch[0] if op == "tempered_gibbs" else 1
        division = self.team, self.groups, rungs, self.whole
        return _plan(_load()[0], problem.device.index or 0, *model, *division)

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]:
        return _Call(self, "gibbs", problem).sweep(steps, key.contiguous())

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]:
        call, ends = _Call(self, "mean_field", problem), cuda_operands.held_ends(problem)
        kept = problem.empty((call.plan.kept_values,)) if any(x is not None for x in ends) else None
        return call.sweep(steps, kept=kept, ends=ends)

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        betas, call = operands.schedule(betas, problem), _Call(self, "anneal", problem)
        sums = problem.empty((call.plan.parts, *problem.batch), torch.float64)
        return call.sweep(len(betas) - 1, key.contiguous(), betas, sums), sums.sum(0)

    def tempered_gibbs(self, problem: Problem, key: Tensor, ladder: Ladder, steps: int) -> Tempered:
        call = _Call(self, "tempered_gibbs", problem)
        state, tallies = call.empty_state(), operands.tallies(problem)
        gains = problem.empty((2, call.plan.parts, problem.rows), torch.float64)
        kept = problem.empty((call.plan.kept_values,))
        tensors = *cuda_operands.ladder_tensors(problem, key, ladder, tallies), kept
        launch, addresses = call.launcher(call.plan.temper, state), list(map(address, tensors))
        # A turn ends one round and begins the next.
        turns, most = steps + 1, MOST_STEPS_A_LAUNCH if self.whole else 1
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
        return _score(problem, None)

    def free_energy(self, problem: Problem, with_means: bool) -> tuple[Tensor, Tensor]:
        means = problem.empty(problem.shapes()[1] if with_means else (0,))
        return _score(problem, means if with_means else None), means

    def made_inverse(self, network: Autoregression) -> Tensor:
        y, weights, biases, degrees, activation, held = network
        x = operands.empty(y, y.shape)
        layers = [
            (flat(operands.matrix(weight)), flat(Operand(bias, bias.stride(0))), address(below))
            for weight, bias, below in zip(weights, biases, [None, *degrees], strict=True)
        ]
        tensors = flat(operands.matrix(y)), flat(operands.matrix(held)), layers, x.data_ptr()
        _checked(_inverse_plan(network).invert, stream(y.device), *tensors, activation)
        return x


class _Call:
    """The packed weights of one call, and launches on torch's current stream."""

    def __init__(self, kernels: Kernels, op: str, problem: Problem) -> None:
        self.problem, self.sizes, device = problem, problem.sizes(), problem.device
        self.plan, self.faults = kernels.plan(op, problem, self.sizes), faults.slots(device)
        self.packed = problem.empty((self.plan.packed_bytes,), torch.uint8)
        self.weights = Weights(problem)
        self.leading = stream(device), self.weights.flat, self.packed.data_ptr()
        _checked(self.plan.pack, *self.leading)

    def empty_state(self) -> list[Tensor]:
        return [self.problem.empty((*self.problem.batch, size)) for size in self.sizes]

    def launcher(
        self, kernel: Any, outputs: Sequence[Tensor | None], ends: Sequence[Tensor | None] = ()
    ) -> Callable[..., None]:
        """Return a function of a kernel's own arguments, which serves until the next is made."""
        self.layers = Layers(self.problem, self.sizes, ends)
        tensors = self.layers.flat, list(map(address, outputs)), self.faults.data_ptr()
        return functools.partial(_checked, kernel, *self.leading, *tensors)

    def sweep(
        self,
        steps: int,
        key: Tensor | None = None,
        betas: Tensor | None = None,
        sums: Tensor | None = None,
        kept: Tensor | None = None,
        ends: Sequence[Tensor | None] = (),
    ) -> list[Tensor]:
        state: list[Tensor] = []
        for first in range(0, steps, MOST_STEPS_A_LAUNCH):
            if state:
                self.problem = replace(self.problem, state=state)
            state, count = self.empty_state(), min(steps - first, MOST_STEPS_A_LAUNCH)
            launch = self.launcher(self.plan.sweep, state, ends)
            launch(first, count, *map(address, (key, betas, sums, kept)))
        return state


def _score(problem: Problem, means: Tensor | None) -> Tensor:
    native, sizes, device = _load()[0], problem.sizes(), problem.device
    weights, layers = Weights(problem), Layers(problem, sizes)
    sums = problem.empty((native.score_parts(sizes), problem.rows), torch.float64)
    energies, outputs = problem.empty(problem.batch), [0, address(means), *[0] * (len(sizes) - 2)]
    shape = device.index or 0, problem.rows, sizes, kinds(problem)
    given = *shape, stream(device), weights.flat, layers.flat
    _checked(native.score, *given, outputs, *map(address, (faults.slots(device), sums, energies)))
    return energies


def _inverse_plan(network: Autoregression) -> Any:
    sizes = [weight.shape[1] for weight in network.weights]
    return _load()[0].InversePlan(network.y.device.index or 0, len(network.y), sizes)


def _is_plain(op: str, problem: Problem) -> bool:
    """Whether all the layers send bits."""
    layers = range(len(problem.layers))
    return op != "mean_field" and all(operands.sends_bits(problem, i) for i in layers)


def _offers(op: str, problem: Problem) -> dict[Kernels, Any]:
    """Return the plan of each team that has enough to divide, the likeliest first.

    A team owns whole ladders if it can, and takes the fewest groups that let all teams run at once.
    """
    offers, plain = {}, _is_plain(op, problem)
    # The miniature that checks a kernel may need more shared memory than the call itself.
    checked = replace(problem, terms=3), outline(problem).small
    groups = range(1, _load()[0].MOST_GROUPS + 1)
    for team in reversed(TEAMS):
        for whole in (True, False):
            each = [Kernels(team, n, whole, plain) for n in groups]
            each = [x for x in each if x.plan(op, *checked).fits]
            fitting = [(x, plan) for x in each if (plan := x.plan(op, problem)).fits]
            if fitting and fitting[0][1].is_busy:
                kernels, plan = next((x for x in fitting if x[1].has_room), fitting[-1])
                offers[kernels] = plan
                break
    return dict(sorted(offers.items(), key=lambda offer: not offer[1].has_room))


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
        groups, sizes = -(-problem.rows // 16), problem.sizes()
        weights = sum(lower * upper for lower, upper in pairwise(sizes))
        if not forced and groups * weights > _MOST_WEIGHT_READS:
            return []
        if not _load()[0].takes(kinds(problem), bool(problem.base)):
            return []
        if problem.has_sites:
            return [SITE_SWEEPS] if SITE_SWEEPS.plan(op, problem).fits else []
        if op in SWEEPS:
            return [*_offers(op, problem)]
        fits = len(sizes) <= _load()[0].MOST_LAYERS and sum(sizes) <= _MOST_SCORED_UNITS
        return [Kernels()] if fits else []

    def is_unrivalled(self, op: str, problem: Subject) -> bool:
        if not isinstance(problem, Problem):
            # Triton takes longer over each small launch.
            return op != "made_inverse"
        if problem.has_sites:
            # The energies differ in one small launch. The sweeps do without the tensor cores.
            return op not in SWEEPS
        # With the weights on chip as well, a sweep takes less than Triton's launches do.
        # Real values are too many bytes to hand round a team for that to be sure.
        offers = _offers(op, problem).items() if op in SWEEPS else ()
        sure = (plan for x, plan in offers if x.plain or x.team == 1)
        return any(plan.holds_weights and plan.has_room for plan in sure)
