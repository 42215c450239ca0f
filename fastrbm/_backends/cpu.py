"""The adapter from tensors to the native CPU module."""

import contextlib
import ctypes
import functools
import importlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from fastrbm._backends import gradients, jumps, operands, resampling, slabs, values
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.held_first import held_first, restored
from fastrbm._backends.marginals import OddLayers
from fastrbm._backends.philox import Coins, Uniforms
from fastrbm._backends.problem import Exchange, Ladder, Problem, Tempered
from fastrbm._backends.resampling import Population
from fastrbm._backends.slabs import Slabs
from fastrbm._torch import EXTENSION_PATH
from fastrbm.units.codes import flatten

# The instruction set, the address of torch_parallel_for, the threads, method, split and grid.
Runtime = tuple[str, int, int, int, int, int]


def _load() -> tuple[Any, str | None]:
    try:
        return importlib.import_module("fastrbm._cpu"), None
    except ImportError as error:
        return None, (
            f"the native module did not load ({error}). Install again with GCC or Clang present, "
            "and with FASTRBM_REQUIRE_NATIVE=1 set to see why a build fails. In the clone's own "
            "folder, Python finds the unbuilt sources first: leave it, or install with pip's -e"
        )


native, UNAVAILABLE = _load()

# Whether this processor can run each build of the kernels, fastest first.
INSTRUCTION_SETS: dict[str, bool] = native.instruction_sets() if native else {}
BEST = next((name for name, runs in INSTRUCTION_SETS.items() if runs), "")

# Multiply-adds below which looking for zeros costs more than it can save.
_LEAST_SPARSE_PRODUCT = 2**21

# As in csrc/cpu/runtime.h.
_METHODS = {"automatic": 0, "lists": 1, "tables": 2}
_SPLITS = {"automatic": 0, "rows": 1, "tiles": 2}
_GRIDS = {"automatic": 0, "fine": 1, "coarse": 2}


@functools.cache
def parallel_for_address() -> int:
    """Find libtorch's ``torch_parallel_for``, or return 0.

    Borrowing torch's threads keeps ``torch.set_num_threads`` in charge, and avoids a second
    OpenMP runtime in the process.
    """
    libraries = [*(Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"), EXTENSION_PATH]
    for library in libraries:
        try:
            function = ctypes.CDLL(str(library)).torch_parallel_for
        except (OSError, AttributeError):
            continue
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


def _is_odd(parity: Tensor) -> bool:
    return parity.item() % 2 == 1


def _checked(
    problem: Problem, results: list[Tensor] | None, conditions: Iterable[values.Condition]
) -> list[Tensor]:
    """Return the native module's results, or name the bad value that it met."""
    if results is None:
        values.check(conditions)
        values.explain_failed_draw(problem)
    if 0 in problem.batch:
        values.check(values.of_variances(problem))
    return results


def _checked_slabs(
    model: Slabs, results: list[Tensor] | None, betas: Tensor | None
) -> list[Tensor]:
    if results is None or 0 in model.batch:
        values.check(slabs.conditions(model, betas))
    if results is None:
        slabs.explain_failed_draw(model)
    return results


@dataclass(frozen=True)
class CpuBackend:
    """Tests force ``method``, ``split`` and ``grid``, which change the speed and no result."""

    name = "cpu"
    instruction_set: str = BEST
    method: Literal["automatic", "lists", "tables"] = "automatic"
    split: Literal["automatic", "rows", "tiles"] = "automatic"
    grid: Literal["automatic", "fine", "coarse"] = "automatic"

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cpu":
            return f"the tensors are on {device}"
        if dtype == torch.float64:
            return f"it computes in float32, and the weights are {dtype}"
        return UNAVAILABLE

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]:
        state = self._call(problem).gibbs(*key.tolist(), steps)
        return _checked(problem, state, values.of_sweep(problem))

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        results = self._call(problem).anneal(*key.tolist(), betas.contiguous())
        *state, log_weights = _checked(problem, results, values.of_sweep(problem, betas))
        return state, log_weights

    def tempered_gibbs(self, problem: Problem, key: Tensor, ladder: Ladder, steps: int) -> Tempered:
        rungs = ladder.betas.contiguous(), _is_odd(ladder.parity), ladder.headings
        results = self._call(problem).tempered_gibbs(*key.tolist(), steps, *rungs)
        results = _checked(problem, results, values.of_tempering(problem, ladder.betas))
        return Tempered(results[:-3], *results[-3:])

    def replica_exchange(self, exchange: Exchange) -> tuple[list[Tensor], Tensor]:
        state, log_ratio, parity, key = exchange
        rungs, chains = log_ratio.shape[0] + 1, math.prod(log_ratio.shape[1:])
        copies = [x.new_empty(x.shape) for x in state]
        swapped = log_ratio.new_empty(log_ratio.shape, dtype=torch.bool)
        cargo = [
            (x.data_ptr(), copy.data_ptr(), x.nbytes // max(rungs * chains, 1))
            for x, copy in zip(state, copies, strict=True)
        ]
        pairs = _is_odd(parity), log_ratio.data_ptr(), swapped.data_ptr()
        with contextlib.suppress(native.BadValue):
            native.replica_exchange(cargo, *key.tolist(), rungs, chains, *pairs, self.runtime())
            return copies, swapped
        values.check(values.of_log_ratio(log_ratio, parity))
        raise RuntimeError("log_ratio changed during the call.")

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]:
        arranged, orders = held_first(problem.relaxed())
        state = self._call(arranged).mean_field(steps)
        return restored(_checked(problem, state, values.of_sweep(problem)), orders)

    def energy(self, problem: Problem) -> Tensor:
        return _checked(problem, self._call(problem).energy(), values.of_energy(problem))[0]

    def free_energy(self, problem: Problem, with_means: bool) -> tuple[Tensor, Tensor]:
        results = self._call(problem).free_energy(with_means)
        energy, means = _checked(problem, results, values.of_energy(problem))
        return energy, means

    def gradients(
        self, problem: Problem, grad: Tensor, means: Tensor | None, needed: Sequence[bool]
    ) -> list[Tensor]:
        given = grad, means, gradients.inputs(problem), flatten(problem.layers)[1], needed
        if found := native.energy_gradients(*given, self.runtime()):
            return list(found)
        results = gradients.of_energy(problem, grad, means, needed, self._sum_outer_products)
        return [x.contiguous() for x in results]

    def _sum_outer_products(self, left: Tensor, right: Tensor, factors: Tensor) -> Tensor:
        result: Tensor | None = None
        if left.numel() * right.shape[1] >= _LEAST_SPARSE_PRODUCT:
            result = native.sum_outer_products(left, right, factors, self.runtime())
        return gradients.sum_outer_products(left, right, factors) if result is None else result

    def uniforms(self, stream: Uniforms) -> Tensor:
        drawn = torch.empty(stream.length, dtype=torch.float64, device="cpu")
        native.uniforms(stream.key.tolist(), stream.length, drawn.data_ptr(), self.runtime())
        return drawn

    def bernoulli(self, coins: Coins) -> Tensor:
        chances, key = coins
        bits = torch.empty_like(chances)
        given = bits.numel(), chances.data_ptr(), bits.data_ptr()
        native.bernoulli(key.tolist(), *given, self.runtime())
        return bits

    def resample(self, population: Population) -> list[Tensor]:
        *vectors, n_rows, key = population
        results = operands.for_resampling(population.now, n_rows)
        given = population.now.shape[0], n_rows, [x.data_ptr() for x in (*vectors, *results)]
        native.resample(key.tolist(), *given, resampling.CONSTANTS, self.runtime())
        return results

    def jump(self, job: jumps.Jump, key: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel takes a float32 RBM of bits, spins or Gaussians, with finite weights."""
        if isinstance(model := job.model, OddLayers) and len(model.weights) == 1 and not job.kept:
            given = model.weights[0], model.layers, job.data[0], job.chains[0], job.scouts
            settings = jumps.SCOUTS, jumps.FLIPS, jumps.RESTART_RATE, job.pool
            if results := native.jump(*given, settings, *key.tolist(), self.runtime()):
                return results[0], results[1]
        return jumps.jump(job, key, self.uniforms)

    def spike_slab_gibbs(self, model: Slabs, key: Tensor, steps: int) -> list[Tensor]:
        results = native.SlabCall(model, self.runtime()).gibbs(*key.tolist(), steps)
        return _checked_slabs(model, results, None)

    def spike_slab_anneal(self, model: Slabs, key: Tensor, betas: Tensor) -> list[Tensor]:
        results = native.SlabCall(model, self.runtime()).anneal(*key.tolist(), betas.contiguous())
        return _checked_slabs(model, results, betas)

    def masked_linear(self, layer: Masked) -> Tensor:
        bias = None if layer.bias is None else layer.bias.float()
        result: Tensor = self._masked_call(layer).forward(bias)
        return result.to(layer.x.dtype)

    def masked_linear_gradients(
        self, layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool]
    ) -> list[Tensor]:
        results = self._masked_call(layer).gradients(output.float(), grad.float(), needed)
        return [x.to(layer.x.dtype) for x in results]

    def gated_affine(self, step: Gated) -> tuple[Tensor, Tensor]:
        y, log_det = native.GatedCall(*step, self.runtime()).forward()
        return y, log_det

    def gated_affine_gradients(
        self, step: Gated, grad_y: Tensor, grad_log_det: Tensor
    ) -> list[Tensor]:
        return list(native.GatedCall(*step, self.runtime()).gradients(grad_y, grad_log_det))

    def made_inverse(self, network: Autoregression) -> Tensor:
        call = native.InverseCall(*network[:4], network.held, self.runtime())
        x: Tensor = call.invert(network.activation)
        return x

    def runtime(self) -> Runtime:
        return (
            self.instruction_set,
            parallel_for_address(),
            torch.get_num_threads(),
            _METHODS[self.method],
            _SPLITS[self.split],
            _GRIDS[self.grid],
        )

    def _call(self, problem: Problem) -> Any:
        model = problem.widened().weights, problem.layers, problem.clamp, problem.base
        return native.Call(problem.batch, problem.state, *model, self.runtime())

    def _masked_call(self, layer: Masked) -> Any:
        x, weight, _, *mask = layer
        return native.MaskedCall(x.float(), weight.float(), *mask, self.runtime())
