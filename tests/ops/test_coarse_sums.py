"""Draws from the CPU kernels' 16-bit sums have the very bits of those from 32-bit sums."""

import math

import pytest
import torch
from instruction_sets import each_set
from oracle import assert_identical, key, random_model, random_state
from sweep_check import assert_sweep

from fastrbm import ops
from fastrbm._backends import cpu
from fastrbm._backends.choice import force


def with_outliers(*shape):
    return torch.randn(shape) / 20 + 30 * torch.randn(shape) * (torch.rand(shape) < 0.002)


# The first has wide margins, so that many draws are in doubt. The others fill the 16 bits.
WEIGHTS = {
    "large": lambda *shape: 2 * torch.randn(shape),
    "of one sign": lambda *shape: 0.2 + 1e-3 * torch.rand(shape),
    "negative": lambda *shape: -0.2 - 1e-3 * torch.rand(shape),
    "with outliers": with_outliers,
    "of one size": lambda *shape: 0.1 * torch.randn(shape).sign(),
    "zero": torch.zeros,
}


def assert_same_on_both_grids(instruction_set, run):
    with force(cpu.CpuBackend(instruction_set, grid="fine")):
        expected = run()
    for method, grid in [("lists", "coarse"), ("tables", "coarse"), ("automatic", "automatic")]:
        with force(cpu.CpuBackend(instruction_set, method, grid=grid)):
            assert_identical(run(), expected)


@pytest.mark.parametrize("sizes", [(333, 200), (130, 577)], ids=str)
@pytest.mark.parametrize("name", WEIGHTS)
@each_set
def test_gibbs(instruction_set, name, sizes):
    weight = WEIGHTS[name](*sizes)
    layers = ops.Bernoulli(-weight.sum(1) / 2), ops.Bernoulli(-weight.sum(0) / 2)
    # The rows run from all off to all on.
    start = (torch.rand(211, sizes[0]) < torch.linspace(0, 1, 211)[:, None]).float(), None
    assert_same_on_both_grids(
        instruction_set, lambda: ops.gibbs(start, [weight], layers, steps=5, key=key())
    )


@pytest.mark.parametrize("far", [0.0, 1e6])
@pytest.mark.parametrize("kind", [ops.Bernoulli, ops.Spin])
@each_set
def test_scales_and_paths_from_a_base(instruction_set, kind, far):
    weight, betas = torch.randn(300, 150), torch.tensor([0.3, 0.9, 1])
    layers = (
        ops.Bernoulli(-weight.sum(1) / 2, scale=torch.rand(300) + 0.5),
        kind(-weight.sum(0) / 2, scale=torch.randn(150)),
    )
    # A far base leaves few bits of a logit at β = 1, and those must be the same too.
    base, start = (
        (ops.Bernoulli(0.0), kind(far + torch.randn(150))),
        torch.rand(3, 120, 300).round(),
    )
    given, path = ((start, None), [weight], layers), {"base": base, "betas": betas, "key": key()}

    def run():
        tempered = ops.tempered_gibbs(*given, steps=4, **path)
        return ops.gibbs(*given, steps=3, key=key()), ops.anneal(*given, **path), vars(tempered)

    assert_same_on_both_grids(instruction_set, run)


@each_set
def test_certain_units_stay_certain(instruction_set):
    weight, start = torch.randn(200, 192), (torch.rand(300, 200).round(), None)
    bias = torch.tensor([math.inf, -math.inf, 1e30, -1e30, 9000, 0]).repeat(32)
    layers = ops.Bernoulli(0.0), ops.Bernoulli(bias)

    def run():
        state = ops.gibbs(start, [weight], layers, steps=4, key=key())
        assert (state[1] == (bias > 0))[:, bias != 0].all()
        return state

    assert_same_on_both_grids(instruction_set, run)


@pytest.mark.parametrize("kinds", ["BB", "BBB"])
def test_a_sweep_is_that_of_the_oracle(kinds):
    model = random_model(kinds, (260, 200, 140)[: len(kinds)])
    start = random_state(model, 1100)
    assert_sweep(start, ops.gibbs(start, *model, key=key()), model, key())
