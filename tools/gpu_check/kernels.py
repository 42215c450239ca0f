"""What only a device can tell about one op on one backend."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

import fastrbm
from bench.jobs import Place
from fastrbm import ops
from gpu_check.calls import OPS, SAMPLERS, Calls
from gpu_check.findings import finding, needs_gpu
from gpu_check.graphs import Captured

Op = Callable[[Calls], Tensor]

# What each op calls the variance in its error.
_VARIANCES = {
    "gibbs": "layers[0].variance",
    "drelu_gibbs": "precision",
    "spike_slab_gibbs": "units.precision",
}


def forced(backend: str) -> AbstractContextManager[None]:
    return nullcontext() if backend == "default" else fastrbm.backend(backend)


def agreement(device: str, op: Op) -> None:
    with fastrbm.backend("reference"):
        expected = op(Calls(Place(device, widened=True)))
    same = torch.isclose(op(Calls(Place(device))), expected, rtol=1e-4, atol=1e-4).all(1)
    # Rounding may flip a borderline unit in one chain.
    assert same.sum() >= len(same) - 1, f"{int((~same).sum())} chains differ from the reference"


def graph_replay(device: str, op: Op) -> None:
    needs_gpu(device)
    calls = Calls(Place(device))
    replay = Captured(partial(op, calls))
    before = replay().clone()
    calls.change_in_place()
    assert not torch.equal(replay(), before), "a replay ignored its new inputs"
    assert_close(replay().float(), op(calls).float())
    if op in SAMPLERS:
        unkeyed = Calls(Place(device))
        unkeyed.key = None
        sample = Captured(partial(op, unkeyed))
        assert not torch.equal(sample().clone(), sample()), "a replay repeated its samples"


def side_stream(device: str, op: Op) -> None:
    needs_gpu(device)
    calls, square = Calls(Place(device)), torch.ones(8192, 8192, device=device)
    expected, inputs = op(calls), {x: x.clone() for x in (calls.visible, calls.weight)}
    for x in inputs:
        x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would start during these products, and read zeros.
        for _ in range(10):
            torch.mm(square, square)
        for x, values in inputs.items():
            x.copy_(values)
        actual = op(calls)
    torch.cuda.synchronize()
    assert_close(actual.float(), expected.float())


def no_host_reads(device: str, op: Op) -> None:
    needs_gpu(device)
    op(calls := Calls(Place(device)))
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        op(calls)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def late_error(device: str, op: Op) -> None:
    expected = op(calls := Calls(Place(device)))
    calls.variance[2] = -1
    try:
        assert op(calls).isnan().any(), "a bad variance gave samples"
        calls.variance[2] = 1
        op(calls)
    except ValueError as error:
        assert _VARIANCES[op.__name__] in str(error), error
    else:
        raise AssertionError("a bad variance was never reported")
    calls.variance[2] = 1
    assert_close(op(calls).float(), expected.float())


def check(device: str, backend: str, name: str) -> None:
    # A failed capture can spoil the stream, so it comes last.
    late = [late_error] if name in _VARIANCES else []
    for aspect in (agreement, no_host_reads, side_stream, *late, graph_replay):
        with finding(aspect.__name__), forced(backend):
            aspect(device, OPS[name])


def launch(device: str, backend: str, name: str) -> None:
    """Only run the op's kernels, for a sanitizer to watch."""
    with finding("launch"), forced(backend):
        assert OPS[name](Calls(Place(device))).isfinite().all()


def compiled(device: str) -> None:
    calls, compiler = Calls(Place(device)), "aot_eager" if device == "cpu" else "inductor"

    def loss(weight: Tensor) -> Tensor:
        visible, _ = ops.gibbs((calls.visible, None), [weight], calls.layers, key=calls.key)
        return ops.free_energy(visible, weight, calls.layers).sum()

    with finding("torch.compile"):
        weight = calls.weight.requires_grad_()
        functions = torch.compile(loss, fullgraph=True, backend=compiler), loss
        found, expected = (torch.autograd.grad(f(weight), weight) for f in functions)
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
