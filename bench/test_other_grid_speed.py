"""Training steps, masked layers and the other ops against plain torch over many shapes."""

import jobs
import page
import pytest
import sites
import torch
import training
from grids import LEAST_RATIO, LONG_CALL, gibbs, ratio
from test_spike_slab_speed import Chains
from torch.nn import functional

import fastrbm
from fastrbm import ops
from fastrbm.benchmark.workloads import MeanFieldWorkload, Stack, Workload, fire

SHAPES = (16, 16), (100, 37), (4096, 16), (16, 4096), (784, 500), (4096, 4096)
# The page explains this loss, which fails the run only below this ratio.
KNOWN_LOSSES = {("`free_energy`", (4096, 16)): 0.25}
ROWS = 1, 3, 17, 33, 130, 1024, 4096


def to_train(rows, shape):
    return fastrbm.RBM(*shape), torch.rand(4, rows, shape[0]).round().unbind(), 0.01


def pcd_step(rows, shape):
    given = to_train(rows, shape)
    plain = training.PlainRBMStep(*given, 1, draw=fire)
    return training.DescentStep(*given, fastrbm.Gibbs()), plain


def autograd_step(rows, shape):
    given = to_train(rows, shape)
    return training.FusedStep(*given, fastrbm.Gibbs()), training.PlainAutogradStep(*given)


def deep_steps(rows, units):
    model, sampler = fastrbm.GaussianDBM([units] * 4), fastrbm.ParallelTempering(6, rule="fixed")
    return (model, torch.randn(4, rows, units).unbind(), 1e-5), sampler


def deep_descent(rows, units):
    given, sampler = deep_steps(rows, units)
    return training.DescentStep(*given, sampler), training.PlainDeepStep(*given, 6)


def deep_autograd(rows, units):
    given, sampler = deep_steps(rows, units)
    return training.FusedStep(*given, sampler), training.PlainAutogradDeepStep(*given, 6)


def flow_step(rows, units):
    model = fastrbm.PIAF(fastrbm.GaussianRBM(units, units), activation="relu")
    given = model, torch.rand(4, rows, units).unbind(), 1e-5
    fused = training.FusedStep(*given, fastrbm.Gibbs(), torch.optim.Adam, persistent=False)
    return fused, training.PlainFlowStep(*given)


def masked_layer(rows, shape):
    job = jobs.masked_linear(None, jobs.Scale(), rows, shape)
    return job.fused, job.plain


def mean_field(rows, shape):
    stack = Stack.random([*shape, shape[0]])
    return gibbs(MeanFieldWorkload(stack, stack.random_state(rows), 3))


def deep_sweep(rows, shape):
    stack = Stack.random([*shape, shape[0]])
    start, layers = stack.random_state(rows), stack.layers()

    def plain():
        state = list(start)
        for i in (1, 2, 0):
            state[i] = fire(stack.field(i, state, stack.biases[i]))
        return state[0]

    return lambda: ops.gibbs(start, stack.weights, layers)[0], plain


def free_energy(rows, shape):
    rbm = Workload.random(*shape, rows, 1)

    def plain():
        hidden = functional.softplus(torch.addmm(rbm.hidden_bias, rbm.start, rbm.weight)).sum(1)
        return hidden.addmv_(rbm.start, rbm.visible_bias, beta=-1, alpha=-1)

    return lambda: ops.free_energy(rbm.start, rbm.weight, rbm.layers), plain


def slab_sweep(rows, shape):
    chains = Chains(*shape, rows)
    model = chains.start, chains.weight, chains.units
    return lambda: ops.spike_slab_gibbs(*model)[0], lambda: chains.plain_gibbs(1)


OTHERS = {
    "Gibbs, sites of 4 categories": lambda rows, shape: gibbs(
        sites.OneHot(shape[0] // 4, 4, shape[1], rows, 1, fire)
    ),
    "Gibbs, spins": lambda rows, shape: gibbs(sites.Spins(shape, rows)),
    "Gibbs, three layers": deep_sweep,
    "`spike_slab_gibbs`": slab_sweep,
    "`mean_field`, 3 sweeps": mean_field,
    "`free_energy`": free_energy,
    "PCD-1 step by `descend`": pcd_step,
    "PCD-1 step with autograd": autograd_step,
    "`masked_linear` and its backward": masked_layer,
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", OTHERS)
def test_other_work(name, shape, tables, cell):
    row = {"Work": name, "Units": f"{shape[0]} × {shape[1]}"}
    for rows in ROWS:
        fused, plain = OTHERS[name](rows, shape)
        long = rows * shape[0] * shape[1] > LONG_CALL / 10
        assert long or (fused().isfinite().all() and plain().isfinite().all())
        least = KNOWN_LOSSES.get((name, shape), LEAST_RATIO)
        row[f"{rows:,}"] = cell(ratio(fused, plain, long=long), name, shape, rows, least)
    tables["other-grid"].append(row)


STEPS = {
    "GDBM step by `descend`": deep_descent,
    "GDBM step with autograd": deep_autograd,
    "pIAF-GRBM step": flow_step,
}


@pytest.mark.parametrize("units", [16, 100, 700])
@pytest.mark.parametrize("name", STEPS)
def test_whole_steps(name, units, tables, cell):
    row = {"Work": name, "Units a layer": f"{units:,}"}
    for rows in ROWS[:-1]:
        fused, plain = STEPS[name](rows, units)
        assert fused().isfinite().all() and plain().isfinite().all()
        row[f"{rows:,}"] = cell(ratio(fused, plain, long=rows * units > 5e4), name, units, rows)
    tables["step-grid"].append(row)


@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[1], SHAPES[4]], ids=str)
def test_what_autograd_costs(shape, tables):
    row = {"Units": f"{shape[0]} × {shape[1]}"}
    for rows in ROWS:
        steps = autograd_step(rows, shape)[0], pcd_step(rows, shape)[1]
        assert all(step().isfinite().all() for step in steps)
        row[f"{rows:,}"] = page.number(ratio(*steps, long=False))
    tables["autograd"].append(row)
