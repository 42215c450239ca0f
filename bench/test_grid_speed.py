"""The samplers against plain torch over many shapes, to find any where they lose.

Plain torch draws in place here, which is its fastest way.
"""

from dataclasses import replace

import annealing
import jobs
import page
import pytest
import sites
import torch
import training
from test_spike_slab_speed import Chains

import fastrbm
from fastrbm import ops
from fastrbm.benchmark.timing import BASELINE, interleave
from fastrbm.benchmark.workloads import MeanFieldWorkload, Stack, TemperingWorkload, Workload, fire

SHAPES = (
    *((16, 16), (100, 37), (1000, 16), (16, 4096), (4096, 16)),
    *((256, 256), (784, 500), (1500, 1001), (4096, 4096)),
)
CHAINS = 1, 3, 17, 64, 255, 1024, 4096

# In a call of more multiply-adds than this, further steps only dilute the packing.
LONG_CALL = 2e10


def gibbs(workload):
    return workload.run_fastrbm, workload.run_plain_torch


def tempering(workload):
    stack = Stack([workload.weight], [workload.visible_bias, workload.hidden_bias])
    start = stack.random_state(2, -(-len(workload.start) // 2))
    return gibbs(TemperingWorkload(stack, start, workload.steps))


# the calls, Gaussian visibles, steps
KINDS = {
    "Gibbs, 1 step": (gibbs, False, 1),
    "Gibbs, 10 steps": (gibbs, False, 10),
    "Gaussian Gibbs, 1 step": (gibbs, True, 1),
    "Gaussian Gibbs, 10 steps": (gibbs, True, 10),
    "`anneal`, 1 step": (annealing.bare_steps, False, 1),
    "`tempered_gibbs`, 1 round": (tempering, False, 1),
}


def ratio(fused, plain, *, long):
    runs = {"fastrbm": fused, BASELINE: plain}
    first = interleave(runs, rounds=3 if long else 5)[0].speedup
    # A close call gets a longer run, whose result stands whichever way it goes.
    return first if first > 1.2 else interleave(runs, rounds=7 if long else 31)[0].speedup


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape(shape, tables):
    models = {x: Workload.random(*shape, max(CHAINS), 1, gaussian=x) for x in (False, True)}
    row, worst = {"Units": f"{shape[0]} × {shape[1]}"}, {}
    for chains in CHAINS:
        ratios, work = {}, 2 * chains * shape[0] * shape[1]
        for kind, (calls, gaussian, steps) in KINDS.items():
            if steps == 1 or steps * work < LONG_CALL:
                model = models[gaussian]
                workload = replace(model, start=model.start[:chains], steps=steps, draw=fire)
                ratios[kind] = ratio(*calls(workload), long=work > LONG_CALL)
        least = min(ratios, key=ratios.get)
        row[f"{chains:,}"], worst[least, chains] = page.number(ratios[least]), ratios[least]
    kind, _ = min(worst, key=worst.get)
    tables["grid"].append(row | {"Least in the row": kind})
    # With half their units on, the models give the kernels no sparsity to gain by.
    assert (
        abs(replace(models[False], start=models[False].start[:255]).run_fastrbm().mean() - 0.5)
        < 0.1
    )


def to_train(rows, units):
    return fastrbm.RBM(units, units), torch.rand(4, rows, units).round().unbind(), 0.01


def pcd_step(rows, units):
    given = to_train(rows, units)
    return training.DescentStep(*given, fastrbm.Gibbs()), training.PlainRBMStep(
        *given, 1, draw=fire
    )


def autograd_step(rows, units):
    given = to_train(rows, units)
    return training.FusedStep(*given, fastrbm.Gibbs()), training.PlainAutogradStep(*given)


def autograd_against_written_out(rows, units):
    return autograd_step(rows, units)[0], pcd_step(rows, units)[1]


def masked_layer(rows, units):
    job = jobs.masked_linear(None, jobs.Scale(), rows, units)
    return job.fused, job.plain


def mean_field(rows, units):
    stack = Stack.random([units] * 3)
    return gibbs(MeanFieldWorkload(stack, stack.random_state(rows), 3))


def slab_sweep(rows, units):
    chains = Chains(units, units, rows)
    model = chains.start, chains.weight, chains.units
    return lambda: ops.spike_slab_gibbs(*model)[0], lambda: chains.plain_gibbs(1)


OTHERS = {
    "Gibbs, sites of 4 categories, 1 step": lambda rows, n: gibbs(
        sites.OneHot(n // 4, 4, n, rows, 1, fire)
    ),
    "Gibbs, spins, 1 step": lambda rows, n: gibbs(sites.Spins(n, rows)),
    "PCD-1 step": pcd_step,
    "PCD-1 step with autograd": autograd_step,
    "The same against the written-out update": autograd_against_written_out,
    "`masked_linear` and its backward": masked_layer,
    "`mean_field`, 3 sweeps": mean_field,
    "`spike_slab_gibbs`, 1 step": slab_sweep,
}


@pytest.mark.parametrize("units", [16, 100, 700, 4096])
@pytest.mark.parametrize("name", OTHERS)
def test_other_work(name, units, tables):
    row = {"Work": name, "Units a layer": f"{units:,}"}
    for rows in (1, 3, 17, 64, 255, 1024, 4096):
        fused, plain = OTHERS[name](rows, units)
        assert fused().isfinite().all() and plain().isfinite().all()
        row[f"{rows:,}"] = page.number(ratio(fused, plain, long=rows * units**2 > LONG_CALL / 8))
    tables["other-grid"].append(row)
