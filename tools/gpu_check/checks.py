"""Checks through the public API that need a device: graphs, streams, errors, a whole training run.

On the CPU they run as a rehearsal, in which a replay is a fresh call and a stream does nothing.
"""

import json
import math
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, dispatch, faults
from fastrbm.benchmark import machine
from fastrbm.benchmark.timing import captured
from gpu_check.made import Made


class Job:
    """A Gaussian RBM that is wide enough for a cluster of blocks, and every op on it."""

    variance_name = "layers[0].variance"

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        torch.manual_seed(0)
        sizes = (300, 130) if device.type == "cuda" else (7, 5)
        self.visible, self.mean, self.bias, self.weight = (
            (0.1 * torch.randn(shape)).to(device, dtype)
            for shape in ((40, sizes[0]), *sizes, sizes)
        )
        self.variance, self.key = torch.ones_like(self.mean), torch.tensor([1, 2], device=device)
        self.betas = torch.linspace(0, 1, 4, device=device)
        self.parity = torch.ones((), dtype=torch.int64, device=device)
        self.layers = ops.Gaussian(self.mean, self.variance), ops.Bernoulli(self.bias)

    def gibbs(self, key: Tensor | None = None) -> Tensor:
        return ops.gibbs((self.visible, None), [self.weight], self.layers, steps=3, key=key)[0]

    def tempering(self) -> Tensor:
        """Return a row for each chain: its rungs after tempering and one more swap, and tallies."""
        start = self.visible.expand(len(self.betas), -1, -1), None
        result = ops.tempered_gibbs(
            start,
            [self.weight],
            self.layers,
            base=self.layers,
            betas=self.betas,
            steps=3,
            parity=self.parity,
            key=self.key,
        )
        visible = result.state[0][..., :8]
        visible, swapped = ops.replica_exchange(
            visible, visible[1:, :, 0], parity=result.parity, key=self.key
        )
        tallies = torch.cat([result.accepted, result.headings, swapped]).T
        return torch.cat([*visible, tallies], 1)

    def all_ops(self) -> Tensor:
        """Return a row of results for each chain."""
        weight = self.weight.detach().requires_grad_()
        state, log_weights = ops.anneal(
            (self.visible, None),
            [weight],
            self.layers,
            base=self.layers,
            betas=self.betas,
            key=self.key,
        )
        energy = ops.energy(state, [weight], self.layers)
        free_energy = ops.free_energy(self.visible, weight, self.layers)
        (gradient,) = torch.autograd.grad(free_energy.sum(), weight)
        gradient = gradient.flatten()[:20].expand(len(energy), -1)
        columns = torch.stack([log_weights, energy, free_energy], 1).detach()
        means = ops.mean_field((self.visible, None), [weight], self.layers, steps=3)[1]
        return torch.cat([self.gibbs(self.key), self.tempering(), means, columns, gradient], 1)


class FlowJob(Job):
    """The same tensors as a spike-and-slab RBM and as a step of a flow, and every op on those."""

    variance_name = "units.precision"

    def _slabs(self) -> tuple[Tensor, Tensor, ops.SpikeSlab]:
        units = ops.SpikeSlab(self.variance, self.bias, modulation=self.weight.square())
        return self.visible, self.weight / 8, units

    def gibbs(self, key: Tensor | None = None) -> Tensor:
        return ops.spike_slab_gibbs(*self._slabs(), steps=3, key=key)[0]

    def all_ops(self) -> Tensor:
        state, log_weights = ops.spike_slab_anneal(*self._slabs(), betas=self.betas, key=self.key)
        x, weight = (tensor.detach().requires_grad_() for tensor in (self.visible, self.weight))
        made = Made(
            [weight.T, weight.repeat_interleave(2, 0)], [self.bias, self.mean.repeat_interleave(2)]
        )
        y, log_det = made.encode(x)
        of_x, of_weight = torch.autograd.grad(y.square().sum() + log_det.sum(), (x, weight))
        of_weight = of_weight.flatten()[:20].expand(len(x), -1)
        sums = torch.stack([log_weights, log_det], 1)
        return torch.cat(
            [self.gibbs(self.key), *state, sums, y, of_x, of_weight, made.invert(y)], 1
        ).detach()


def agreement(device: torch.device, make: type[Job] = Job) -> None:
    with fastrbm.backend("reference"):
        expected = make(device, torch.float64).all_ops()
    same = torch.isclose(make(device).all_ops(), expected, rtol=1e-4, atol=1e-4).all(1)
    # Rounding may flip a borderline unit in one chain.
    assert same.sum() >= len(same) - 1, f"{int((~same).sum())} chains differ from the reference"


def graph_replay(device: torch.device, make: type[Job] = Job) -> None:
    job, capture = make(device), captured if device.type == "cuda" else lambda run: run
    sample, everything = capture(job.gibbs), capture(job.all_ops)
    first, second = sample().clone(), sample().clone()
    assert (first != second).float().mean() > 0.99, "a replay repeated its samples"
    before = everything().clone()
    job.key += 1
    job.weight *= 2
    job.parity -= 1
    job.betas.sqrt_()
    assert not torch.equal(everything(), before), "a replay ignored its new inputs"
    assert_close(everything(), job.all_ops())


def side_stream(device: torch.device, make: type[Job] = Job) -> None:
    job, gpu = make(device), device.type == "cuda"
    expected, weight = job.all_ops(), job.weight.clone()
    job.weight.zero_()
    faults.wait(device)
    with torch.cuda.stream(torch.cuda.Stream()) if gpu else nullcontext():
        # A kernel on any other stream would start during this pause, and read zeros.
        if gpu:
            torch.cuda._sleep(400_000_000)
        job.weight.copy_(weight)
        actual = job.all_ops()
    faults.wait(device)
    assert_close(actual, expected)


def no_host_reads(device: torch.device, make: type[Job] = Job) -> None:
    job = make(device)
    expected = job.all_ops()
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else str
    with warnings.catch_warnings(action="ignore"):
        set_mode("error")
    try:
        actual = job.all_ops()
    finally:
        set_mode("default")
    assert_close(actual, expected)


def bad_values(device: torch.device, make: type[Job] = Job) -> None:
    job = make(device)
    expected = job.gibbs(job.key)
    job.variance[2] = -1
    try:
        assert job.gibbs().isnan().any(), "a bad variance gave samples"
        job.variance[2] = 1
        job.gibbs()
    except ValueError as error:
        assert job.variance_name in str(error), error
    else:
        raise AssertionError("a bad variance was never reported")
    job.variance[2] = 1
    assert_close(job.gibbs(job.key), expected)


def main_job(device: torch.device) -> None:
    torch.manual_seed(0)
    data = ((torch.rand(512, 1) < 0.5) ^ (torch.rand(512, 12) < 0.05)).float().to(device)
    model = fastrbm.RBM(12, 4, device=device)
    fastrbm.fit(model, data, epochs=10, progress=False)
    estimate, log_z = fastrbm.ais(model, n_steps=500, data=data), fastrbm.exact_log_z(model)
    assert abs(estimate.log_z - log_z) < 5 * estimate.stderr < 0.5, (estimate, log_z)
    assert model.log_prob(data, log_z=log_z).mean() > -6 * math.log(2), "the model did not learn"


def compiled(device: torch.device) -> None:
    job, compiler = Job(device), "inductor" if device.type == "cuda" else "aot_eager"
    weight = job.weight.requires_grad_()

    def loss(weight: Tensor) -> Tensor:
        return ops.free_energy(job.gibbs(job.key), weight, job.layers).sum()

    functions = torch.compile(loss, fullgraph=True, backend=compiler), loss
    assert_close(*(torch.autograd.grad(f(weight), weight) for f in functions), rtol=1e-4, atol=1e-4)


def _report(name: str, backend: str, check: Callable[[], None]) -> bool:
    row = {"check": name, "backend": backend}
    try:
        with (
            warnings.catch_warnings(),
            nullcontext() if backend == "any" else fastrbm.backend(backend),
        ):
            warnings.filterwarnings("error", "fastrbm has switched off")
            check()
    except Exception as error:
        traceback.print_exc()
        row["error"] = repr(error)
    print(json.dumps(row))
    return "error" not in row


def main(device_type: str, group: str) -> int:
    """Check the "layers", the "flows" and slabs, or only the kernels' "agreement" on both."""
    device = torch.device("cuda:0" if (gpu := device_type == "cuda") else "cpu")
    if group == "layers":
        print(json.dumps(machine.describe()))
    # On a GPU, a family that is off fails its checks, with the reason.
    families = [name for name in choice.FAMILIES if gpu or not choice.why_off(name)]
    each = [agreement, graph_replay, side_stream, no_host_reads, bad_values]
    backends = [*families, "reference", "any"]
    # The interpreter is slow, and the other checks ask nothing more of it.
    flows = [x for x in product(each, backends) if gpu or x[0] is agreement or x[1] not in families]
    groups: dict[str, list[tuple[Any, ...]]] = {
        "layers": [*product(each, backends), (main_job, "any"), (compiled, "any")],
        "flows": [(*x, FlowJob) for x in flows],
        "agreement": [*product([agreement], families, [Job, FlowJob])],
    }
    passed = [
        _report(check.__name__, name, partial(check, device, *make))
        for check, name, *make in groups[group]
    ]
    return int(not (passed and all(passed)) or bool(dispatch.switched_off))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
