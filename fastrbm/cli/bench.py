"""Time Gibbs sampling beside plain torch, on a random RBM of the shape that you give."""

import argparse
import json
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch

from fastrbm._arguments import usable_device
from fastrbm._backends import cpu
from fastrbm._backends.choice import backend, choose
from fastrbm.benchmark import machine
from fastrbm.benchmark.timing import compare
from fastrbm.benchmark.workloads import Workload
from fastrbm.cli.options import positive


def add_options(parser: argparse.ArgumentParser) -> None:
    for flag, default, meaning in (
        ("--visible", 784, "visible units"),
        ("--hidden", 500, "hidden units"),
        ("--chains", 256, "chains"),
        ("--steps", 20, "sweeps in each call"),
        ("--rounds", 11, "timed turns for each sampler"),
    ):
        text = f"{meaning} (default: {default})"
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=text)
    parser.add_argument("--threads", type=positive, metavar="N", help="default: torch's")
    parser.add_argument("--gaussian", action="store_true", help="use Gaussian visible units")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    parser.add_argument("--backend", help="force one of those that `fastrbm info` lists")
    parser.add_argument("--instruction-set", help="force one for the cpu backend")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _measure(options: argparse.Namespace) -> dict[str, Any]:
    if options.threads:
        torch.set_num_threads(options.threads)
    sizes = {name: getattr(options, name) for name in ("visible", "hidden", "chains", "steps")}
    device = usable_device("--device", options.device)
    workload = Workload.random(*sizes.values(), gaussian=options.gaussian, device=device)
    forced = options.backend or ("cpu" if options.instruction_set else None)
    with backend(forced, instruction_set=options.instruction_set) if forced else nullcontext():
        name = choose(workload.weight).name
        timings = compare(workload, options.rounds)
    sweeps = options.chains * options.steps
    return {
        **sizes,
        "units": "gaussian" if options.gaussian else "bernoulli",
        "dtype": "float32",
        "device": str(device),
        "backend": name,
        "instruction_set": (options.instruction_set or cpu.BEST) if name == "cpu" else None,
        "threads": torch.get_num_threads(),
        "processor": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else machine.processor(),
        "torch": torch.__version__,
        "rounds": options.rounds,
        "results": [
            {**asdict(timing), "sweeps_per_second": sweeps / timing.seconds} for timing in timings
        ],
    }


def run(options: argparse.Namespace) -> None:
    report = _measure(options)
    if options.json:
        print(json.dumps(report, indent=2))
        return
    kernels = " ".join(filter(None, [report["backend"], report["instruction_set"]]))
    print("{visible} {units} x {hidden}, {chains} chains, {steps} sweeps a call".format(**report))
    print("{dtype} on {device}, {processor}, {threads} threads, backend".format(**report), kernels)
    print(f"\n{'':<14}{'ms a call':>11}{'chain sweeps/s':>16}{'speed':>9}  quartiles")
    for row in report["results"]:
        low, high = row["speedup_quartiles"]
        print(
            f"{row['name']:<14}{1e3 * row['seconds']:>11.3f}{row['sweeps_per_second']:>16,.0f}"
            f"{row['speedup']:>8.2f}x  {low:.2f} to {high:.2f}"
        )
