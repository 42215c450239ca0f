"""What this installation runs on, and with."""

import platform
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import fastrbm
from fastrbm._backends import choice, cpu, dispatch, gradients
from fastrbm._backends.problem import Exchange, Problem
from fastrbm._backends.units import BernoulliUnits, GaussianUnits


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _check_each_variant(family: dispatch.Family, device: torch.device) -> None:
    """Check what a small Gaussian, a medium and a large binary RBM would be offered."""
    one = torch.ones((), dtype=torch.float32, device=device)
    bits, reals = BernoulliUnits(one), GaussianUnits(one, one, one)
    calls: list[tuple[str, Problem | Exchange, tuple[Any, ...]]] = [
        ("replica_exchange", Exchange([], one, one, one), ())
    ]
    for rows, sizes, lowest in (
        (16, (70, 37), reals),
        (256, (784, 500), bits),
        (8192, (4096, 4096), bits),
    ):
        problem = Problem([rows], [one, one], [one.expand(sizes)], [lowest, bits], [None, None])
        annealed = replace(problem, base=[replace(lowest, scale=None), bits])
        summed_out = replace(problem, state=[one, None])
        needed = (False, *[True] * (len(gradients.inputs(summed_out)) - 1))
        calls += [
            ("gibbs", problem, ()),
            ("anneal", annealed, ()),
            ("tempered_gibbs", replace(annealed, batch=[16, rows // 16]), ()),
            ("mean_field", problem, ()),
            ("energy", problem, ()),
            ("free_energy", summed_out, (True,)),
            ("gradients", summed_out, (one, one, needed)),
        ]
    for op, given, arguments in calls:
        for variant in family.variants(op, given, False):
            dispatch.passes(variant, op, given, arguments)


def _describe_family(family: dispatch.Family) -> dict[str, Any]:
    """Check a family's kernels on the device that they would run on."""
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    device = gpu if gpu and family.refusal(torch.device("cpu")) else torch.device("cpu")
    if reason := family.refusal(device):
        return {"available": False, "reason": reason}
    with warnings.catch_warnings(action="ignore"):
        _check_each_variant(family, device)
    failures = [
        {"op": op, "device": str(place), "reason": reason}
        for (variant, op, place), reason in dispatch.switched_off.items()
        if variant.name == family.name
    ]
    where = (
        f"{device}, {torch.cuda.get_device_name(device)}" if device == gpu else "the CPU, simulated"
    )
    return {"available": True, "reason": None, "checked_on": where, "switched_off": failures}


def describe() -> dict[str, Any]:
    reasons = {name: choice.why_off(name) for name in choice.NAMES}
    backends: dict[str, dict[str, Any]] = {
        name: {"available": reason is None, "reason": reason} for name, reason in reasons.items()
    }
    for name, family in choice.FAMILIES.items():
        if reasons[name] is None:
            backends[name] = _describe_family(family)
    if backends["cpu"]["available"]:
        backends["cpu"] |= {
            "instruction_set": cpu.BEST,
            "instruction_sets": cpu.INSTRUCTION_SETS,
            "threaded": bool(cpu.parallel_for_address()),
        }
    return {
        "fastrbm": fastrbm.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "processor": processor(),
        "threads": torch.get_num_threads(),
        "backends": backends,
    }
