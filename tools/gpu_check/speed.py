"""Timing a job beside plain torch, and beside torch.compile in a CUDA graph at three precisions."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import fastrbm
from bench.jobs import Job, Place, Run, Style
from bench.training import Training
from fastrbm._backends import choice
from fastrbm.benchmark.timing import BASELINE, Rival, summarise, take_turns
from gpu_check.costs import profiled, step_profile
from gpu_check.findings import await_turn, finding, needs_gpu
from gpu_check.graphs import captured
from gpu_check.kernels import forced
from gpu_check.timed import DEFAULT_FIT, TIMED, Timed

OWN, GRAPH, COMPILED = "fastrbm", "fastrbm graph", "compiled float32"

# How many times as fast as each rival a default step of `fit` aims to be.
_GOALS = {COMPILED: 3, BASELINE: 10}

# A result is wrong if its error passes this share of its length, or so many of its draws differ.
_ERRORS, _DIFFERING = {torch.float32: 1e-4, torch.bfloat16: 3e-2}, 1e-3

Makers = dict[str, Callable[[], Rival]]


@contextmanager
def _tf32() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _within(block: Callable[[], AbstractContextManager[None]], make: Callable[[], Rival]) -> Rival:
    with block():
        run = make()

    def inside() -> Tensor | float:
        with block():
            return run()

    return inside


def _compiled(device: str) -> Style:
    how: dict[str, Any] = {"backend": "eager"} if device == "cpu" else {}
    compiler = partial(torch.compile, fullgraph=True, dynamic=False, **how)
    return Style(compiler, partial(captured, device))


def _seeded(timed: Timed, place: Place, steps: int | None = None) -> Any:
    torch.manual_seed(0)
    return timed.at(place, steps)


def epoch_seconds(history: fastrbm.History) -> float:
    """The first epoch is left out, as it holds the set-up and the capture."""
    return statistics.median(after - before for before, after in pairwise(history.seconds))


def _training_makers(training: Training) -> Makers:
    return {OWN: lambda: lambda: epoch_seconds(training.fit(4))}


def _job_makers(device: str, timed: Timed, job: Job, halved: Callable[[], Job]) -> Makers:
    makers: Makers = {OWN: lambda: job.own}
    # Only an op can be captured: `ais` reads its result back.
    graphed = partial(captured, device) if timed.compared else lambda run: run
    if timed.compared:
        makers[GRAPH] = lambda: graphed(job.own)
    if timed.halves:
        makers["fastrbm bfloat16"] = lambda: graphed(halved().own)
    if timed.each_backend and device != "cpu":
        for name in ("triton", "cuda"):
            makers[f"fastrbm {name}"] = partial(
                _within, partial(forced, name), lambda: graphed(job.own)
            )
    return makers | {name: partial(captured, device, x) for name, x in job.yardsticks.items()}


def _plain_of(job: Callable[[], Job], style: Style) -> Run:
    return job().plain(style)


def _makers(device: str, timed: Timed) -> Makers:
    job, style = _seeded(timed, Place(device)), _compiled(device)
    if isinstance(job, Training):
        with finding("a first epoch", unless_passed=True):
            job.started()
        makers = _training_makers(job)
        in_halves = partial(job.plain, style, torch.bfloat16)
    else:
        halved = cache(partial(_seeded, timed, Place(device, torch.bfloat16)))
        makers = _job_makers(device, timed, job, halved)
        in_halves = partial(_plain_of, halved, style)
    return makers | {
        BASELINE: partial(job.plain, Style()),
        COMPILED: partial(job.plain, style),
        "compiled TF32": partial(_within, _tf32, partial(job.plain, style)),
        "compiled bfloat16": in_halves,
    }


def _made(makers: Makers) -> dict[str, Rival]:
    """Return the rivals that work, each of which has run once. The others are reported."""
    rivals = {}
    for name, make in makers.items():
        with finding(name, unless_passed=True):
            result = (run := make())()
            assert torch.as_tensor(result).isfinite().all(), "its result is not finite"
            rivals[name] = run
    return rivals


def _error(device: str, timed: Timed, dtype: torch.dtype) -> tuple[float, float]:
    """Return the error of fastrbm's results against float64, and the most that is allowed."""
    results, steps = [], 1 if timed.compared == "draws" else None
    for backend, widened in (("default", False), ("reference", True)):
        job = _seeded(timed, Place(device, dtype, widened), steps)
        with forced(backend):
            results.append([x.double() for x in (job.in_full() if job.in_full else [job.own()])])
    if timed.compared == "values":
        errors = torch.stack([(x - y).norm() / y.norm() for x, y in zip(*results, strict=True)])
        return float(errors.max()), _ERRORS[dtype]
    (found,), (expected,) = results
    if torch.equal(expected, expected.round()):
        return float((found != expected).double().mean()), _DIFFERING
    # Rounding may flip a borderline spike, so the worst hundredth of the chains is left out.
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1)
    return float(errors.quantile(0.99)), _ERRORS[dtype]


def agreement(device: str, timed: Timed) -> None:
    for dtype in (torch.float32, torch.bfloat16) if timed.halves else (torch.float32,):
        with finding(f"{dtype} agrees with float64") as figures:
            figures["error"], allowed = _error(device, timed, dtype)
            assert figures["error"] <= allowed, f"the error is {figures['error']:.2g}"


def time(device: str, name: str) -> None:
    if (timed := TIMED[name]).compared:
        agreement(device, timed)
    makers, steps = _makers(device, timed), timed.n_steps(device)
    rivals, job = _made(makers), _seeded(timed, Place(device))
    for rival in (BASELINE, COMPILED) if isinstance(job, Job) and job.agree else ():
        with finding(f"{rival} does the same work"):
            assert job.agree(rivals[OWN](), rivals[rival]())
    await_turn(device)
    rivals |= _made({x: makers[x] for x in rivals if x.startswith(OWN)})
    with finding("timing") as figures:
        turns = take_turns(rivals, 1 if device == "cpu" else 9, seconds=1)
        own, *others = summarise(turns, OWN)
        ratios = {x.name: 1 / x.speedup for x in others}
        listed = ", ".join(f"{rival} {ratio:.2f}" for rival, ratio in ratios.items())
        says = f"{1e6 * own.seconds / steps:,.1f} µs a step. Times as long: {listed}"
        for rival, goal in _GOALS.items() if name == DEFAULT_FIT else ():
            met = ratios.get(rival, 0) >= goal
            says += f". The goal of {goal} against {rival} is {'met' if met else 'not met'}"
        timings = [*map(asdict, (own, *others))]
        figures |= {
            "says": says,
            "steps": steps,
            "ratios": ratios,
            "timings": timings,
            "turns": turns,
            "choices": [f"{call}: {x}" for call, x in choice.dispatchers()[0].choices.items()],
        }
        needs_gpu(device)
    # The profiler comes last, as it leaves launches slower.
    with finding("profile") as figures:
        if isinstance(job, Training):
            figures["busy_by_name"] = step_profile(
                device, replace(job, data=job.data[: 8 * job.batch_size])
            )["busy"]
        else:
            busy = profiled(device, rivals[OWN])["busy"].most_common()
            figures["busy_by_name"] = {name: x / steps for name, x in busy}
        needs_gpu(device)
