"""A few rows, which the CPU kernels sum with the weights in place."""

import math

import op_calls
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import RUNNABLE
from layouts import among_junk, misaligned, transposed
from oracle import key, random_model, random_state
from sweep_check import assert_sweep, checked_round
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, cpu

CLOSE = {"rtol": 1e-5, "atol": 1e-4, "check_dtype": False}
LARGE = [(129, 131), (1171, 15), (3, 5463), (70, 257, 67), (256, 64), (300, 16), (200, 50)]
SMALL = [(1, 1), (16, 16), (17, 5, 33)]


@pytest.fixture(params=RUNNABLE)
def native(request):
    with fastrbm.backend("cpu", instruction_set=request.param):
        yield


@st.composite
def problems(draw, rungs=()):
    torch.manual_seed(draw(st.integers(0, 99)))
    sizes = draw(st.sampled_from(LARGE + SMALL))
    kinds = draw(st.text("BG", min_size=len(sizes), max_size=len(sizes)))
    rows = draw(st.integers(1, (16 if sizes in LARGE else 4) // math.prod(rungs)))
    model = random_model(
        kinds, sizes, scaled=draw(st.booleans()), rows=(rows,) * draw(st.booleans())
    )
    layout = draw(st.sampled_from([torch.clone, transposed, misaligned, among_junk]))
    model = model._replace(weights=list(map(layout, model.weights)))
    state = random_state(model, *rungs, rows, fractional=draw(st.booleans()))
    # Some masks hold whole tiles, which mean field sums over only once.
    masks = [[None, torch.rand(rows, n) < 0.4, torch.arange(n) < 128] for n in sizes]
    return state, model, [options[draw(st.integers(0, 2))] for options in masks]


@given(problems())
def test_every_op_is_right(native, problem):
    state, model, clamp = problem
    exact = [x.double() for x in state], model.double()
    assert_sweep(state, ops.gibbs(state, *model, clamp=clamp, key=key()), model, key(), clamp)
    expected = oracle.mean_field(*exact, clamp, 2)
    assert_close(op_calls.mean_field(state, model, clamp=clamp), expected, **CLOSE)
    # An energy adds up thousands of terms of order 1.
    close = CLOSE | {"atol": 1e-6 * sum(model.sizes)}
    assert_close(ops.energy(state, *model), oracle.energy(*exact), **close)
    options = {"clamp": clamp, "betas": [0.5, 0.75]}
    with fastrbm.backend("reference"):
        expected = op_calls.anneal(*exact, **options)
    assert_close(op_calls.anneal(state, model, **options), expected, **close)


@pytest.mark.parametrize("sizes", [(40, 4201), (700, 450)], ids=str)
def test_a_row_alone_on_its_thread_is_summed_as_among_others(native, sizes):
    model = random_model("GB", sizes)
    state = random_state(model, 3, fractional=True)
    together = ops.mean_field(state, *model, steps=1)
    alone = ops.mean_field([x[2:] for x in state], *model, steps=1)
    oracle.assert_identical(list(alone), [x[2:] for x in together])


@settings(max_examples=10)
@given(problems(rungs=(2,)))
def test_a_round_of_tempering_is_right(native, problem):
    state, model, clamp = problem
    checked_round(state, model, base_of(model), betas=[0.9375, 1], clamp=clamp, key=key())


def base_of(model):
    kinds = ["G" if isinstance(layer, ops.Gaussian) else "B" for layer in model.layers]
    return oracle.random_layers(kinds, model.sizes)


@pytest.mark.parametrize("held", [None, True])
@pytest.mark.parametrize("layout", [torch.clone, transposed])
def test_a_nan_weight_is_noticed_between_units_that_are_off(native, layout, held):
    weight = torch.zeros(200, 100)
    weight[150, 70] = math.nan
    layers, clamp = [ops.Bernoulli(-math.inf)] * 2, [held and torch.tensor(held), None]
    with pytest.raises(ValueError, match=r"weights\[0\] must not hold NaN"):
        ops.gibbs((torch.zeros(2, 200), None), [layout(weight)], layers, clamp=clamp)


@pytest.mark.parametrize("rows", [2, 24, 25])
def test_a_nan_weight_is_noticed_between_a_unit_that_is_off_and_an_unused_category(native, rows):
    weight, bias = torch.zeros(200, 150), torch.zeros(50, 3)
    weight[150, 70], bias[:, 1] = math.nan, -math.inf
    layers = ops.Bernoulli(-math.inf), ops.Categorical(bias)
    with pytest.raises(ValueError, match=r"weights\[0\] must not hold NaN"):
        ops.gibbs((torch.zeros(rows, 200), None), [weight], layers)


def test_short_calls_follow_the_chain_of_a_long_one_that_packs(native):
    model = random_model("BB", (150, 130))
    state = start = random_state(model, 2)
    for step in range(40):
        state = ops.gibbs(state, *model, key=key(offset=step))
    # The two round differently, which flips one unit in millions. This key meets no such unit.
    oracle.assert_identical(state, ops.gibbs(start, *model, steps=40, key=key()))


@pytest.mark.parametrize("steps", [2, 3])
def test_huge_weights_packed_at_every_step_give_the_bits_of_stored_ones(steps, set_threads):
    model = random_model("BB", (2100, 2050), spread=0.02)
    start, results = random_state(model, 90), []
    set_threads(2)
    for split in ("tiles", "rows"):
        with choice.force(cpu.CpuBackend(split=split)):
            results.append(ops.gibbs(start, *model, steps=steps, key=key()))
    oracle.assert_identical(*results)
