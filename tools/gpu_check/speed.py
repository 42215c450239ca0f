"""Time the samplers beside plain torch, torch.compile with CUDA graphs, and the bare products."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, dispatch
from fastrbm.benchmark.timing import BASELINE, captured, interleave
from fastrbm.benchmark.workloads import Workload

# visible, hidden, chains, steps, dtype
SHAPES = {
    "headline": [(784, 500, 256, 100, torch.float32), (4096, 4096, 8192, 20, torch.bfloat16)],
    "others": [
        (64, 32, 64, 100, torch.float32),
        (784, 500, 256, 20, torch.float32),
        (4096, 4096, 8192, 20, torch.float32),
        (784, 500, 8192, 20, torch.float32),
    ],
}
REHEARSAL = [(20, 7, 3, 2, torch.float32)]

# visible, hidden, rungs, chains, steps
LADDERS = {"cuda": (784, 500, 16, 32, 100), "cpu": (20, 7, 3, 2, 2)}


def _forced(name: str, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    def run() -> Tensor:
        with fastrbm.backend(name):
            return call()

    return run


def rivals(workload: Workload, errors: dict[str, str]) -> dict[str, Callable[[], Tensor]]:
    gpu = workload.weight.is_cuda
    capture = captured if gpu else lambda run: run
    torch.compiler.reset()
    sweep = torch.compile(
        workload.plain_sweep, fullgraph=True, dynamic=False, backend="inductor" if gpu else "eager"
    )

    def compiled() -> Tensor:
        visible = workload.start
        for _ in range(workload.steps):
            visible = sweep(visible)
        return visible

    # All the sweeps of a call go into one graph, which is the best that torch can do.
    makers = {
        "fastrbm": lambda: workload.run_fastrbm,
        "fastrbm, graph": lambda: capture(workload.run_fastrbm),
        BASELINE: lambda: workload.run_plain_torch,
        "torch.compile, graph": lambda: capture(compiled),
        "bare matmuls, graph": lambda: capture(workload.run_bare_matmuls),
    }
    for name in choice.FAMILIES:
        if workload.weight.numel() < 10**6 and not choice.why_off(name):
            makers[name] = partial(_forced, name, workload.run_fastrbm)
    return working(makers, errors)


def working(
    makers: Mapping[str, Callable[[], Callable[[], Tensor]]], errors: dict[str, str]
) -> dict[str, Callable[[], Tensor]]:
    runs = {}
    for name, make in makers.items():
        try:
            run = make()
            run()
        except Exception as error:
            errors[name] = repr(error)[:600]
        else:
            runs[name] = run
    return runs


def tempering_rivals(
    workload: Workload, rungs: int, errors: dict[str, str]
) -> dict[str, Callable[[], Tensor]]:
    """Tempered rounds beside Gibbs sweeps of as many rows, which make no swaps."""
    capture = captured if workload.weight.is_cuda else lambda run: run
    layers = ops.Bernoulli(workload.visible_bias), ops.Bernoulli(workload.hidden_bias)
    model = (workload.start.unflatten(0, (rungs, -1)), None), [workload.weight], layers
    betas = torch.linspace(0, 1, rungs, device=workload.weight.device)

    def tempered() -> Tensor:
        return ops.tempered_gibbs(*model, base=layers, betas=betas, steps=workload.steps).state[0]

    makers = {
        "gibbs": lambda: workload.run_fastrbm,
        BASELINE: lambda: workload.run_plain_torch,
        "tempered_gibbs": lambda: tempered,
        "tempered_gibbs, graph": lambda: capture(tempered),
    }
    for name in choice.FAMILIES:
        if not choice.why_off(name):
            makers[f"tempered_gibbs, {name}"] = partial(_forced, name, tempered)
    return working(makers, errors)


def units_that_differ(workload: Workload) -> float:
    """Return the share of one sweep's draws that the reference makes otherwise."""
    draws = []
    for block in (nullcontext(), fastrbm.backend("reference")):
        torch.manual_seed(0)
        with block:
            draws.append(replace(workload, steps=1).run_fastrbm())
    return (draws[0] != draws[1]).float().mean().item()


def _report(
    row: dict[str, Any],
    workload: Workload,
    runs: dict[str, Callable[[], Tensor]],
    errors: dict[str, str],
) -> bool:
    """Time the runs, print their row, and return whether anything failed."""
    timings, weight = interleave(runs, rounds=5), workload.weight
    choices = getattr(choice.choose(weight), "choices", {})
    row |= {
        "dtype": str(weight.dtype),
        "device": torch.cuda.get_device_name() if weight.is_cuda else weight.device.type,
        "chosen": repr(list(choices.values())[-1]) if choices else None,
        "switched_off": list(dispatch.switched_off.values()),
        "errors": errors,
        "timings": list(map(asdict, timings)),
    }
    print(json.dumps(row))
    return bool(errors or dispatch.switched_off)


def main(device: str, group: str) -> int:
    failed = False
    for *sizes, dtype in SHAPES[group] if device == "cuda" else REHEARSAL:
        workload, errors = Workload.random(*sizes, device=device, dtype=dtype), dict[str, str]()
        if (differing := units_that_differ(workload)) > 1e-3:
            errors["agreement"] = "the timed sampler differs from the reference"
        row = dict(zip(("visible", "hidden", "chains", "steps"), sizes, strict=True))
        runs = rivals(workload, errors)
        failed |= _report({**row, "units_that_differ": differing}, workload, runs, errors)
    if group == "headline":
        visible, hidden, rungs, chains, steps = LADDERS[device]
        workload = Workload.random(visible, hidden, rungs * chains, steps, device=device)
        names, errors = ("visible", "hidden", "rungs", "chains", "steps"), {}
        row = dict(zip(names, LADDERS[device], strict=True))
        failed |= _report(row, workload, tempering_rivals(workload, rungs, errors), errors)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
