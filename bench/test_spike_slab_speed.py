"""Spike-and-slab sweeps and annealing, against a loop in plain torch that works in place."""

import functools
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from fastrbm import ops
from fastrbm.benchmark.timing import BASELINE, interleave

# visible, hidden, chains
SIZES = {
    "digits": (784, 100, 125),
    "frames": (56, 200, 2000),
    "tiny": (22, 5, 128),
}


@functools.cache
def spectral_norm(*shape):
    """Return that of the matrix that `Chains` draws. A large one takes many seconds."""
    return torch.linalg.matrix_norm(
        torch.randn(shape, generator=torch.Generator().manual_seed(0)), 2
    )


class Chains:
    """A random model that has a distribution. About half of its spikes are on."""

    def __init__(self, n_visible, n_hidden, chains):
        torch.manual_seed(0)
        weight = torch.randn(n_visible, n_hidden)
        self.weight = 0.8 * weight / spectral_norm(n_visible, n_hidden)
        self.units = ops.SpikeSlab(
            1 + torch.rand(n_visible),
            torch.randn(n_hidden),
            slab_mean=0.3 * torch.randn(n_hidden),
            modulation=torch.rand_like(weight) / n_visible,
        )
        self.start = torch.randn(chains, n_visible) * self.units.precision.rsqrt()
        self.title = f"{n_visible} × {n_hidden}, {chains:,} chains"

    def fields(self, visible):
        return visible @ self.weight, visible.square() @ self.units.modulation

    def logits(self, linear, quadratic, beta):
        tilt = torch.add(self.units.slab_mean, linear, alpha=beta / 2)
        logits = torch.addcmul(self.units.spike_bias, linear, tilt, value=beta)
        return logits.sub_(quadratic, alpha=beta / 2)

    def draw(self, linear, logits, beta):
        spike = torch.rand_like(logits).lt_(logits.sigmoid_())
        gated = torch.randn_like(linear).add_(linear, alpha=beta).add_(self.units.slab_mean)
        precision = torch.addmm(self.units.precision, spike, self.units.modulation.T, alpha=beta)
        field, deviation = gated.mul_(spike) @ self.weight.T, precision.rsqrt()
        return torch.randn_like(field).addcmul_(field, deviation, value=beta).mul_(deviation)

    def plain_gibbs(self, steps):
        visible = self.start
        for _ in range(steps):
            linear, quadratic = self.fields(visible)
            visible = self.draw(linear, self.logits(linear, quadratic, 1.0), 1.0)
        return visible

    def plain_anneal(self, betas):
        visible, log_weights = self.start, torch.zeros(len(self.start), dtype=torch.float64)
        for before, after in pairwise(betas.tolist()):
            linear, quadratic = self.fields(visible)
            old, new = (self.logits(linear, quadratic, beta) for beta in (before, after))
            log_weights += functional.softplus(new).sub_(functional.softplus(old)).sum(-1)
            visible = self.draw(linear, new, after)
        return log_weights


def assert_same_mean(first, second):
    """Both hold a figure for each of their independent chains."""
    error = ((first.var() + second.var()) / len(first)).sqrt()
    assert abs(first.mean() - second.mean()) < 5 * error


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("name", SIZES)
def test_gibbs(name, steps, report):
    chains = Chains(*SIZES[name])
    model = chains.start, chains.weight, chains.units
    runs = {
        "fastrbm": lambda: ops.spike_slab_gibbs(*model, steps=steps)[0],
        BASELINE: lambda: chains.plain_gibbs(steps),
    }
    title = f"{chains.title}, {steps} sweep{'s' * (steps > 1)}"
    report("slabs", title, interleave(runs, rounds=9))
    assert_same_mean(*(run().square().mean(-1) for run in runs.values()))


@pytest.mark.parametrize("name", SIZES)
def test_anneal(name, report):
    chains, betas = Chains(*SIZES[name]), torch.linspace(0, 1, 51)
    model = chains.start, chains.weight, chains.units
    runs = {
        "fastrbm": lambda: ops.spike_slab_anneal(*model, betas=betas)[1],
        BASELINE: lambda: chains.plain_anneal(betas),
    }
    title = f"{chains.title}, {len(betas) - 1} annealing steps"
    report("slabs", title, interleave(runs, rounds=5))
    assert_same_mean(*(run() for run in runs.values()))
