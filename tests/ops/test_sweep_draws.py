"""Sweeps of real sizes, draw by draw."""

import math

import pytest
import torch
from oracle import Model, assert_identical, key, random_layers, random_model, random_state
from sweep_check import assert_sweep

import fastrbm
from fastrbm import ops

KINDS = ["BB", "GB", "BG", "GG", "BBBB", "GBGBB", "BD", "DDG", "RR"]
SIZES = (150, 67, 128, 17, 1)


@pytest.mark.parametrize("fractional", [False, True], ids=["binary", "fractional"])
@pytest.mark.parametrize("rows", [(), (37,)], ids=["shared", "per row"])
@pytest.mark.parametrize("kinds", KINDS)
def test_every_unit_is_drawn_from_its_own_word(backend, kinds, rows, fractional):
    model = random_model(kinds, SIZES[: len(kinds)], scaled=True, rows=rows, spread=0.3)
    start = random_state(model, 37, fractional=fractional)
    clamp = [torch.rand(*rows, size) < 0.3 for size in model.sizes]
    for held in (None, clamp):
        result = ops.gibbs(start, *model, clamp=held, key=key())
        assert_sweep(start, result, model, key(), held)


@pytest.mark.parametrize("words", [(0, 0), (-1, -1), (2**63 - 1, 2**63 - 1), (-(2**63), 2**32)])
def test_all_the_bits_of_a_key_count(backend, words):
    model = random_model("GB", (70, 70))
    start = random_state(model, 9)
    assert_sweep(start, ops.gibbs(start, *model, key=key(*words)), model, key(*words))


def test_a_model_of_mnist_size_is_drawn_right_and_a_wrong_one_is_noticed(backend):
    model = random_model("BB", (784, 500), spread=0.1)
    start = random_state(model, 64)
    result = ops.gibbs(start, *model, key=key())
    assert_sweep(start, result, model, key())
    with pytest.raises(AssertionError, match="wrong at"):
        assert_sweep(start, result, model.map(lambda x: 1.002 * x), key())


@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e30, -1e30])
def test_an_outlier_does_not_blur_the_weights_beside_it(backend, outlier):
    model = random_model("BB", (100, 70), spread=0.2)
    model.weights[0][3, 5] = outlier
    start = random_state(model, 200)
    assert_sweep(start, ops.gibbs(start, *model, key=key()), model, key())


@pytest.mark.parametrize("size", [1e-8, 1e-15, 1e-25])
def test_tiny_weights_count_when_a_scale_makes_up_for_them(backend, size):
    model = random_model("BB", (100, 70), spread=0.2 * size)
    model.layers[1] = ops.Bernoulli(model.layers[1].bias, scale=torch.tensor(1 / size))
    start = random_state(model, 50)
    assert_sweep(start, ops.gibbs(start, *model, key=key()), model, key())


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-42])
def test_vanishing_weights_leave_the_biases_to_decide(backend, size):
    model = random_model("BB", (100, 70), spread=size)
    start = random_state(model, 50)
    assert_sweep(start, ops.gibbs(start, *model, key=key()), model, key())


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_possible_sum_does_not_wrap(backend, sign):
    # 512 weights of this size sum to just under a power of two.
    weight = torch.full((512, 3), sign * (1 - 2**-24) / 256)
    model = Model([weight], [ops.Bernoulli(torch.zeros(512)), ops.Bernoulli(torch.zeros(3))])
    start = [torch.ones(100, 512), None]
    assert_sweep(start, ops.gibbs(start, *model, key=key()), model, key())


@pytest.mark.parametrize("size", [200.0, 1e38, math.inf])
def test_extreme_biases_decide_their_units(backend, size):
    wanted = [torch.rand(units).round() for units in (70, 30)]
    layers = [ops.Bernoulli((2 * x - 1) * size) for x in wanted]
    result = ops.gibbs([torch.ones(300, 70), None], [torch.randn(70, 30)], layers, steps=3)
    assert_identical(result, [x.expand(300, -1) for x in wanted])


def test_sums_have_not_drifted_after_many_sweeps(backend):
    # Only the CPU kernels carry sums from sweep to sweep, and the others are slow here.
    steps = {"cpu": 20_000, "reference": 100}.get(backend, 30)
    model = random_model("BBB", (70, 40, 10), spread=0.3)
    start = random_state(model, 4)
    before = ops.gibbs(start, *model, steps=steps, key=key())
    after = ops.gibbs(start, *model, steps=steps + 1, key=key())
    assert_sweep(before, after, model, key(offset=steps))
    assert_identical(after, ops.gibbs(before, *model, key=key(offset=steps)))


@pytest.mark.parametrize("clamped", [False, True], ids=["free", "clamped"])
@pytest.mark.parametrize("rows", [(), (50,)], ids=["shared", "per row"])
@pytest.mark.parametrize("kinds", KINDS)
def test_annealing_agrees_with_the_reference_in_float64(backend, kinds, rows, clamped):
    sizes = SIZES[: len(kinds)]
    model = random_model(kinds, sizes, scaled=True, rows=rows)
    base = Model([], random_layers(kinds, sizes, rows=rows))
    start = random_state(model, 50, fractional=clamped)
    clamp = [torch.rand(*rows, size) < 0.3 for size in sizes] if clamped else None
    options = {"betas": [0.25, 0.5, 0.4375], "clamp": clamp, "key": key()}
    state, log_weights = ops.anneal(start, *model, base=base.layers, **options)
    with fastrbm.backend("reference"):
        exact_state, exact = ops.anneal(
            [x.double() for x in start], *model.double(), base=base.double().layers, **options
        )
    # Rounding flips a borderline unit in about one row in 10,000, and that row then differs.
    same = (torch.cat(state, -1) - torch.cat(exact_state, -1)).abs().amax(-1) < 1e-3
    assert same.sum() >= 49
    torch.testing.assert_close(log_weights[same], exact[same], rtol=0, atol=1e-4)
