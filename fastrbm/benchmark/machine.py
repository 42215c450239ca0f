"""What this installation runs on, and with."""

import platform
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fastrbm
from fastrbm._backends import choice, cpu, dispatch, gradients
from fastrbm._backends.flows import Autoregression, Gated, Masked
from fastrbm._backends.philox import Coins, Uniforms
from fastrbm._backends.problem import Exchange, Problem
from fastrbm._backends.resampling import Population
from fastrbm._backends.slabs import Slabs
from fastrbm._backends.subjects import Subject
from fastrbm.units.bernoulli import Bernoulli
from fastrbm.units.drelu import DReLU
from fastrbm.units.gaussian import Gaussian

# An op, and as much of its arguments as decides which kernels are offered and how they are checked.
_Call = tuple[str, Subject, tuple[Any, ...]]


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _layered_calls(one: Tensor) -> list[_Call]:
    """Return those of small Gaussian and dReLU RBMs, and of a medium and a large binary one."""
    bits, reals = Bernoulli(one), Gaussian(one, one, scale=one)
    calls: list[_Call] = [("replica_exchange", Exchange([], one[None], one, one), ())]
    for rows, sizes, layers in (
        (16, (70, 37), [reals, bits]),
        (16, (70, 37), [bits, DReLU(one, one, one, one)]),
        (256, (784, 500), [bits, bits]),
        (8192, (4096, 4096), [bits, bits]),
    ):
        problem = Problem([rows], [one, one], [one.expand(sizes)], layers, [None, None])
        annealed = replace(problem, base=[x.replace(scale=None) for x in layers])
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
    return calls


def _slab_and_flow_calls(one: Tensor) -> list[_Call]:
    """Return those of a spike-and-slab RBM and of a flow, both on 784 columns."""
    rows, weight = one.expand(256, 784), one.expand(512, 784)
    model, step = (
        Slabs([256], rows, weight.T, one, one, one, weight.T),
        Gated(rows, rows, rows, True),
    )
    layer = Masked(rows, weight, one, one, one, False, 1)
    network = Autoregression(rows, [weight, one.expand(1568, 512)], [], [], 1)
    return [
        ("spike_slab_gibbs", model, ()),
        ("spike_slab_anneal", model, ()),
        ("masked_linear", layer, ()),
        ("masked_linear_gradients", layer, ((True, True, True),)),
        ("gated_affine", step, ()),
        ("gated_affine_gradients", step, ()),
        ("made_inverse", network, ()),
    ]


def _training_calls(one: Tensor) -> list[_Call]:
    chains = one.expand(128)
    return [
        ("uniforms", Uniforms(one, 1000), ()),
        ("bernoulli", Coins(chains, one), ()),
        ("resample", Population(chains, chains, chains, 128, one), ()),
    ]


def _check_each_variant(family: dispatch.Family, device: torch.device) -> None:
    one = torch.ones((), dtype=torch.float32, device=device)
    for op, given, arguments in [
        *_layered_calls(one),
        *_slab_and_flow_calls(one),
        *_training_calls(one),
    ]:
        for variant in family.variants(op, given, False) if op in family.ops else ():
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
    return {
        "available": True,
        "reason": None,
        "checked_on": where,
        "switched_off": failures,
        "no_kernel": [op for op in dispatch.OPS if op not in family.ops],
    }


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
