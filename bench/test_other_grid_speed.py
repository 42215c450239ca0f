"""Training steps, masked layers and the other ops against plain torch over many shapes."""

from dataclasses import replace
from functools import partial

import jobs
import page
import pytest
import sites
import torch
import training
from grids import gibbs, ratio
from test_spike_slab_speed import Chains
from torch.nn import functional

import fastrbm
from fastrbm import ops
from fastrbm.benchmark.workloads import MeanFieldWorkload, Stack, Workload, fire

SHAPES = (16, 16), (100, 37), (4096, 16), (16, 4096), (784, 500), (4096, 4096)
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
    # At full length, one step of the largest model would take minutes.
    sweeps, rungs = (25, 6) if units < 4096 else (3, 3)
    model = fastrbm.GaussianDBM([units] * 4, mean_field_steps=sweeps)
    return (model, torch.randn(4, rows, units).unbind(), 1e-5), rungs


def deep_descent(rows, units):
    given, rungs = deep_steps(rows, units)
    sampler = fastrbm.ParallelTempering(rungs, rule="fixed")
    return training.DescentStep(*given, sampler), training.PlainDeepStep(*given, rungs)


def deep_autograd(rows, units):
    given, rungs = deep_steps(rows, units)
    sampler = fastrbm.ParallelTempering(rungs, rule="fixed")
    return training.FusedStep(*given, sampler), training.PlainAutogradDeepStep(*given, rungs)


def gaussian_descent(rows, units):
    given = fastrbm.GaussianRBM(units, units), torch.randn(4, rows, units).unbind(), 1e-5
    return training.DescentStep(*given, fastrbm.Gibbs()), training.PlainGaussianStep(*given)


def binary_deep_descent(rows, units):
    model = fastrbm.DBM([units] * 3, mean_field_steps=25 if units < 4096 else 3)
    given = model, torch.rand(4, rows, units).round().unbind(), 0.01
    return training.DescentStep(*given, fastrbm.Gibbs()), training.PlainBinaryDeepStep(*given)


def flow_step(rows, units):
    model = fastrbm.PIAF(fastrbm.GaussianRBM(units, units), activation="relu")
    given = model, torch.rand(4, rows, units).unbind(), 1e-5
    fused = training.FusedStep(*given, fastrbm.Gibbs(), torch.optim.Adam, persistent=False)
    return fused, training.PlainFlowStep(*given)


def masked_layer(rows, shape, shuffled=False):
    job = jobs.masked_linear(None, jobs.Scale(), rows, shape, shuffled)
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


def clamped_sweep(rows, shape):
    rbm = Workload.random(*shape, rows, 1)
    rbm, held = replace(rbm, draw=fire), torch.rand(rbm.start.shape) < 0.5
    model = (rbm.start, None), [rbm.weight], rbm.layers
    return (
        lambda: ops.gibbs(*model, clamp=(held, None))[0],
        lambda: torch.where(held, rbm.start, rbm.run_plain_torch()),
    )


def grey(rows, shape):
    return replace(Workload.random(*shape, 1, 1), start=torch.rand(rows, shape[0]), draw=fire)


def plain_free_energy(visible, weight, visible_bias, hidden_bias):
    hidden = functional.softplus(torch.addmm(hidden_bias, visible, weight)).sum(1)
    return hidden.addmv_(visible, visible_bias, beta=-1, alpha=-1)


def free_energy(rbm):
    return (
        partial(ops.free_energy, rbm.start, rbm.weight, rbm.layers),
        partial(plain_free_energy, rbm.start, rbm.weight, rbm.visible_bias, rbm.hidden_bias),
    )


def both_ways(calls, tensors, rows):
    learned, grad = [x.requires_grad_() for x in tensors], torch.randn(rows)
    return [lambda call=call: torch.autograd.grad(call(), learned, grad)[0] for call in calls]


def free_energy_both_ways(rows, shape):
    rbm = Workload.random(*shape, rows, 1)
    return both_ways(free_energy(rbm), [rbm.weight, rbm.visible_bias, rbm.hidden_bias], rows)


def gaussian_energy_both_ways(rows, shape):
    rbm, hidden = Workload.random(*shape, rows, 1, gaussian=True), torch.rand(rows, shape[1])
    visible, mean, variance = rbm.start, rbm.visible_bias, rbm.variance

    def fused():
        lowest = ops.Gaussian(mean, variance, scale=variance.reciprocal())
        return ops.energy((visible, hidden), [rbm.weight], (lowest, rbm.layers[1]))

    def plain():
        precision = variance.reciprocal()
        coupled = (torch.addmm(rbm.hidden_bias, visible * precision, rbm.weight) * hidden).sum(1)
        return torch.addmv(coupled, (visible - mean).square(), precision, beta=-1, alpha=0.5)

    return both_ways((fused, plain), [visible, rbm.weight, mean, variance, rbm.hidden_bias], rows)


def site_energy_both_ways(rows, shape):
    rbm = sites.OneHot(shape[0] // 4, 4, shape[1], rows, 1)
    layers = ops.Categorical(rbm.bias), ops.Bernoulli(rbm.hidden_bias)
    calls = (
        lambda: ops.free_energy(rbm.start, rbm.weight, layers),
        lambda: plain_free_energy(
            rbm.marks(rbm.start), rbm.weight, rbm.bias.flatten(), rbm.hidden_bias
        ),
    )
    return both_ways(calls, [rbm.weight, rbm.bias, rbm.hidden_bias], rows)


def energy(rows, shape):
    rbm = Workload.random(*shape, rows, 1)
    hidden = torch.rand(rows, shape[1]).round()

    def plain():
        coupled = torch.addmm(rbm.hidden_bias, rbm.start, rbm.weight).mul_(hidden).sum(1)
        return coupled.addmv_(rbm.start, rbm.visible_bias, beta=-1, alpha=-1)

    return lambda: ops.energy((rbm.start, hidden), [rbm.weight], rbm.layers), plain


def slab_sweep(rows, shape):
    chains = Chains(*shape, rows)
    model = chains.start, chains.weight, chains.units
    return lambda: ops.spike_slab_gibbs(*model)[0], lambda: chains.plain_gibbs(1)


OTHERS = {
    "Gibbs, sites of 4 categories": lambda rows, shape: gibbs(
        sites.OneHot(shape[0] // 4, 4, shape[1], rows, 1, fire)
    ),
    "Gibbs, spins": lambda rows, shape: gibbs(sites.Spins(shape, rows)),
    "Gibbs, half held": clamped_sweep,
    "Gibbs, from grey rows": lambda rows, shape: gibbs(grey(rows, shape)),
    "Gibbs, three layers": deep_sweep,
    "`spike_slab_gibbs`": slab_sweep,
    "`mean_field`, 3 sweeps": mean_field,
    "`energy`": energy,
    "`free_energy`": lambda rows, shape: free_energy(Workload.random(*shape, rows, 1)),
    "`free_energy`, grey rows": lambda rows, shape: free_energy(grey(rows, shape)),
    "`free_energy` and its backward": free_energy_both_ways,
    "the same, sites of 4 categories": site_energy_both_ways,
    "Gaussian `energy` and its backward, in the rows too": gaussian_energy_both_ways,
    "PCD-1 step by `descend`": pcd_step,
    "PCD-1 step with autograd": autograd_step,
    "`masked_linear` and its backward": masked_layer,
    "the same, unsorted degrees": lambda rows, shape: masked_layer(rows, shape, shuffled=True),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", OTHERS)
def test_other_work(name, shape, tables, cell):
    row = {"Work": name, "Units": f"{shape[0]} × {shape[1]}"}
    for rows in ROWS:
        row[f"{rows:,}"] = cell(ratio(*OTHERS[name](rows, shape)), name, shape, rows)
    tables["other-grid"].append(row)


STEPS = {
    "GRBM step by `descend`": gaussian_descent,
    "DBM step by `descend`": binary_deep_descent,
    "GDBM step by `descend`": deep_descent,
    "GDBM step with autograd": deep_autograd,
    "pIAF-GRBM step": flow_step,
}


@pytest.mark.parametrize("units", [16, 100, 700, 4096])
@pytest.mark.parametrize("name", STEPS)
def test_whole_steps(name, units, tables, cell):
    row = {"Work": name, "Units a layer": f"{units:,}"}
    for rows in ROWS:
        row[f"{rows:,}"] = cell(ratio(*STEPS[name](rows, units)), name, units, rows)
    tables["step-grid"].append(row)


@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[1], SHAPES[4]], ids=str)
def test_what_autograd_costs(shape, tables):
    row = {"Units": f"{shape[0]} × {shape[1]}"}
    for rows in ROWS:
        steps = autograd_step(rows, shape)[0], pcd_step(rows, shape)[1]
        row[f"{rows:,}"] = page.number(ratio(*steps))
    tables["autograd"].append(row)
