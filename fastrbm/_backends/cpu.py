"""The adapter from tensors to the native CPU module, which sees only addresses and strides."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from fastrbm._backends import cpu_flows, cpu_slabs, values
from fastrbm._backends.cpu_native import LOAD_FAILURE, Runtime, address, native, operand
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.held_first import held_first, restored
from fastrbm._backends.problem import Exchange, Ladder, Problem, Tempered
from fastrbm._backends.reference import ReferenceBackend
from fastrbm._backends.slabs import Slabs
from fastrbm._backends.units import GaussianUnits, Units

UNAVAILABLE = LOAD_FAILURE

# Whether this processor can run each build of the kernels, fastest first.
INSTRUCTION_SETS: dict[str, bool] = native.instruction_sets() if native else {}
BEST = next((name for name, runs in INSTRUCTION_SETS.items() if runs), "")


@functools.cache
def parallel_for_address() -> int:
    """Find libtorch's ``torch_parallel_for``, or return 0.

    Borrowing torch's threads keeps ``torch.set_num_threads`` in charge, and avoids a second
    OpenMP runtime in the process.
    """
    libraries = [*(Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"), torch._C.__file__]
    for library in libraries:
        try:
            function = ctypes.CDLL(str(library)).torch_parallel_for
        except (OSError, AttributeError):
            continue
        return ctypes.cast(function, ctypes.c_void_p).value or 0
    return 0


def _is_odd(parity: Tensor) -> bool:
    return parity.item() % 2 == 1


def _explain(problem: Problem, conditions: Iterable[values.Condition]) -> NoReturn:
    """Name the bad value that a kernel met."""
    values.check(conditions)
    values.explain_failed_draw(problem)


def _location_and_variance(layer: Units | None) -> tuple[Any, Any]:
    if isinstance(layer, GaussianUnits):
        return operand(layer.mean), operand(layer.variance)
    return None if layer is None else operand(layer.bias), None


@dataclass(frozen=True)
class CpuBackend:
    """Tests force ``method`` and ``split``, which change the speed and never the result."""

    name = "cpu"
    instruction_set: str = BEST
    method: Literal["automatic", "lists", "tables"] = "automatic"
    split: Literal["automatic", "rows", "tiles"] = "automatic"

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cpu":
            return f"the tensors are on {device}"
        if dtype == torch.float64:
            return f"it computes in float32, and the weights are {dtype}"
        return UNAVAILABLE

    def gibbs(self, problem: Problem, key: Tensor, steps: int) -> list[Tensor]:
        state = [problem.empty(shape) for shape in problem.shapes()]
        self._run("gibbs", problem, state, *key.tolist(), steps)
        return state

    def anneal(self, problem: Problem, key: Tensor, betas: Tensor) -> tuple[list[Tensor], Tensor]:
        state = [problem.empty(shape) for shape in problem.shapes()]
        values.check(values.of_betas(betas))
        betas = betas.contiguous()
        log_weights = betas.new_empty(problem.batch, dtype=torch.float64)
        arguments = betas.numel() - 1, address(betas), log_weights.data_ptr()
        self._run("anneal", problem, state, *key.tolist(), *arguments)
        return state, log_weights

    def tempered_gibbs(self, problem: Problem, key: Tensor, ladder: Ladder, steps: int) -> Tempered:
        state = [problem.empty(shape) for shape in problem.shapes()]
        betas, (rungs, *chains) = ladder.betas.contiguous(), problem.batch
        shapes = (rungs - 1, *chains), problem.batch, chains
        tallies = [problem.empty(shape, torch.int64) for shape in shapes]
        addresses = [address(x, torch.int64) for x in (ladder.headings, *tallies)]
        arguments = steps, rungs, address(betas), _is_odd(ladder.parity), *addresses
        if not self._succeeds("tempered_gibbs", problem, state, *key.tolist(), *arguments):
            _explain(problem, values.of_tempering(problem, betas))
        return Tempered(state, *tallies)

    def replica_exchange(self, exchange: Exchange) -> tuple[list[Tensor], Tensor]:
        state, log_ratio, parity, key = exchange
        rungs, chains = log_ratio.shape[0] + 1, math.prod(log_ratio.shape[1:])
        copies = [x.new_empty(x.shape) for x in state]
        swapped = log_ratio.new_empty(log_ratio.shape, dtype=torch.bool)
        cargo = [
            (x.data_ptr(), copy.data_ptr(), x.nbytes // max(rungs * chains, 1))
            for x, copy in zip(state, copies, strict=True)
        ]
        pairs = _is_odd(parity), address(log_ratio, torch.float64), swapped.data_ptr()
        with contextlib.suppress(native.BadValue):
            native.replica_exchange(cargo, *key.tolist(), rungs, chains, *pairs, self._runtime())
            return copies, swapped
        values.check(values.of_log_ratio(log_ratio, parity))
        raise RuntimeError("log_ratio changed during the call.")

    def mean_field(self, problem: Problem, steps: int) -> list[Tensor]:
        state = [problem.empty(shape) for shape in problem.shapes()]
        arranged, orders = held_first(problem)
        if not self._succeeds("mean_field", arranged, state, steps):
            _explain(problem, values.of_sweep(problem))
        return restored(state, orders)

    def energy(self, problem: Problem) -> Tensor:
        energy = problem.empty(problem.batch)
        self._run("energy", problem, [None] * len(problem.layers), energy.data_ptr())
        return energy

    def free_energy(self, problem: Problem, with_means: bool) -> tuple[Tensor, Tensor]:
        energy = problem.empty(problem.batch)
        means = energy.new_empty(problem.shapes()[1] if with_means else 0)
        self._run("free_energy", problem, [None, means if with_means else None], energy.data_ptr())
        return energy, means

    def gradients(
        self, problem: Problem, grad: Tensor, means: Tensor | None, needed: Sequence[bool]
    ) -> list[Tensor]:
        return ReferenceBackend().gradients(problem, grad, means, needed)

    def spike_slab_gibbs(self, model: Slabs, key: Tensor, steps: int) -> list[Tensor]:
        return cpu_slabs.sweeps(model, key, steps, None, self._runtime())

    def spike_slab_anneal(self, model: Slabs, key: Tensor, betas: Tensor) -> list[Tensor]:
        return cpu_slabs.sweeps(model, key, len(betas) - 1, betas, self._runtime())

    def masked_linear(self, layer: Masked) -> Tensor:
        return cpu_flows.masked_linear(layer, self._runtime())

    def masked_linear_gradients(
        self, layer: Masked, output: Tensor, grad: Tensor, needed: Sequence[bool]
    ) -> list[Tensor]:
        return cpu_flows.masked_linear_gradients(layer, output, grad, needed, self._runtime())

    def gated_affine(self, step: Gated) -> tuple[Tensor, Tensor]:
        return cpu_flows.gated_affine(step, self._runtime())

    def gated_affine_gradients(
        self, step: Gated, grad_y: Tensor, grad_log_det: Tensor
    ) -> list[Tensor]:
        return cpu_flows.gated_affine_gradients(step, grad_y, grad_log_det, self._runtime())

    def made_inverse(self, network: Autoregression) -> Tensor:
        return cpu_flows.made_inverse(network, self._runtime())

    def _runtime(self) -> Runtime:
        return (
            self.instruction_set,
            parallel_for_address(),
            torch.get_num_threads(),
            ("automatic", "lists", "tables").index(self.method),
            ("automatic", "rows", "tiles").index(self.split),
        )

    def _run(
        self, name: str, problem: Problem, outputs: Sequence[Tensor | None], *arguments: int
    ) -> None:
        if not self._succeeds(name, problem, outputs, *arguments):
            _explain(problem, values.of_sweep(problem))

    def _succeeds(
        self, name: str, problem: Problem, outputs: Sequence[Tensor | None], *arguments: int
    ) -> bool:
        """Call the native module, and return False if it met a bad value."""
        problem, sizes = problem.widened(), problem.sizes()
        layers = [
            (
                isinstance(layer, GaussianUnits),
                sizes[i],
                operand(problem.state[i]),
                operand(problem.clamp[i], torch.bool),
                *_location_and_variance(layer),
                operand(layer.scale),
                *_location_and_variance(problem.base[i] if problem.base else None),
                0 if output is None else output.data_ptr(),
            )
            for i, (layer, output) in enumerate(zip(problem.layers, outputs, strict=True))
        ]
        weights = [(address(weight), *weight.stride()) for weight in problem.weights]
        try:
            getattr(native.Call(problem.batch, layers, weights, self._runtime()), name)(*arguments)
        except native.BadValue:
            return False
        if 0 in problem.batch:
            values.check(values.of_variances(problem))
        return True
