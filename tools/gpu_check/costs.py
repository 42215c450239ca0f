"""What the host pays: the launches of a training step, and the time to issue an op."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from bench.jobs import Place
from bench.training import Training
from fastrbm._backends import faults
from gpu_check.findings import await_turn, finding, needs_gpu
from gpu_check.kernels import forced
from gpu_check.timed import DEFAULT_FIT, TIMED, rbm

_MOST_LAUNCHES, _MOST_MICROSECONDS = 15, 25


def profiled(device: str, call: Callable[[], object]) -> dict[str, Counter[str]]:
    """Count by name what the host and the device do in a call, and the device's microseconds."""
    activity = ProfilerActivity.CPU if device == "cpu" else ProfilerActivity.CUDA
    with profile(activities=[activity], acc_events=True) as profiler:
        call()
        faults.wait(torch.device(device))
    totals: dict[str, Counter[str]] = {name: Counter() for name in ("host", "device", "busy")}
    for event in profiler.events():
        side = "host" if event.device_type.name == "CPU" else "device"
        totals[side][event.name[:120]] += 1
        if side == "device":
            totals["busy"][event.name[:120]] += event.time_range.elapsed_us()
    return totals


def step_profile(device: str, training: Training) -> dict[str, dict[str, float]]:
    """Profile two runs of `fit`. What the longer adds is one epoch, with no set-up or capture."""
    short, long = (profiled(device, partial(training.fit, epochs)) for epochs in (1, 2))
    return {
        side: {name: x / training.steps for name, x in (long[side] - short[side]).most_common()}
        for side in long
    }


def launches(device: str) -> None:
    training = TIMED[DEFAULT_FIT].at(Place(device), 2 if device == "cpu" else 32)
    with finding("a first epoch", unless_passed=True):
        training.started()
    await_turn(device)
    with finding("launches") as figures:
        training.fit(1)  # This chooses the kernels.
        each = step_profile(device, training)
        kernels, busy = (sum(each[side].values()) for side in ("device", "busy"))
        issued, waits = (
            sum(x for name, x in each["host"].items() if any(word in name for word in words))
            for words in (("Launch", "Memcpy", "Memset"), ("Synchronize",))
        )
        figures |= {f"{side}_by_name": x for side, x in each.items()}
        figures["says"] = (
            f"a step is {kernels:.1f} kernels and copies (the goal is {_MOST_LAUNCHES}), "
            f"which work for {busy:.0f} µs. The host launches {issued:.1f} times and waits "
            f"{waits:.2f} times"
        )
        needs_gpu(device)
        assert kernels > 0, "the profiler saw no kernel"


def host(device: str) -> None:
    """Issue so few calls between waits that the queue of launches never fills."""
    workload, calls = rbm(Place(device), 784, 500, 256, 1), 2 if device == "cpu" else 40
    backends = ("default",) if device == "cpu" else ("default", "triton", "cuda")
    for backend in backends:
        with finding(backend, unless_passed=True), forced(backend):
            workload.run_fastrbm()
    await_turn(device)
    for backend in backends:
        with finding(backend) as figures, forced(backend):
            times = []
            for _ in range(21):
                workload.run_fastrbm().sum().item()
                began = time.perf_counter()
                for _ in range(calls):
                    workload.run_fastrbm()
                times.append(1e6 * (time.perf_counter() - began) / calls)
            figures["microseconds"] = median = statistics.median(times)
            figures["says"] = (
                f"on the {backend} backend, the host takes {median:.1f} µs for a sweep by "
                f"ops.gibbs (the goal is {_MOST_MICROSECONDS})"
            )
            needs_gpu(device)
