"""The values of energy and free_energy."""

import math

import oracle
import pytest
import torch
from oracle import Enumeration, Model, random_model, random_state

from fastrbm import ops


def assert_as_accurate_as_torch(actual, formula, state, model):
    """Allow twice plain float32's own worst error against float64, and one rounding."""
    exact = formula([x.double() for x in state], model.double())
    allowed = 2 * (formula(state, model) - exact).abs().max() + 2**-23 * exact.abs().max()
    assert actual.dtype == torch.float32
    assert actual.shape == exact.shape
    assert (actual - exact).abs().max() <= allowed


def assert_energy(state, model):
    assert_as_accurate_as_torch(ops.energy(state, *model), oracle.energy, state, model)


def assert_free_energy(state, model):
    actual = ops.free_energy(state[0], model.weights[0], model.layers)
    assert_as_accurate_as_torch(actual, lambda x, m: oracle.free_energy(x[0], m), state, model)


@pytest.mark.parametrize("kinds", ["BB", "GB", "BG", "GG", "BD", "DD", "RR"])
def test_the_free_energy_sums_out_the_hidden_layer(backend, kinds):
    model = random_model(kinds, (3, 2), scaled=True)
    state = random_state(model, fractional=True)
    exact = Enumeration(model, state, [torch.ones(3, dtype=torch.bool), None])
    actual = ops.free_energy(state[0], model.weights[0], model.layers)
    assert actual.item() == pytest.approx(-exact.log_z, abs=1e-5)


@pytest.mark.parametrize("fractional", [False, True], ids=["binary", "fractional"])
@pytest.mark.parametrize(
    ("sizes", "scaled", "rows"),
    [((5, 3), False, ()), ((130, 67), True, (64,)), ((64, 128), True, ()), ((784, 500), False, ())],
    ids=str,
)
@pytest.mark.parametrize("kinds", ["BB", "GB", "BG", "GG", "BD", "DD", "RR"])
def test_two_layers_are_as_accurate_as_plain_torch(backend, kinds, sizes, scaled, rows, fractional):
    model = random_model(kinds, sizes, scaled=scaled, rows=rows, spread=0.2)
    state = random_state(model, 64, fractional=fractional)
    assert_energy(state, model)
    assert_free_energy(state, model)


@pytest.mark.parametrize("kinds", ["BBBB", "GBGBB", "DGDB"])
def test_deep_energies_are_as_accurate_as_plain_torch(backend, kinds):
    model = random_model(kinds, (90, 65, 1, 130, 7)[: len(kinds)], scaled=True, spread=0.3)
    assert_energy(random_state(model, 64), model)


@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e30])
@pytest.mark.parametrize("reached", [0.0, 1.0], ids=["beside it", "through it"])
def test_an_outlier_weight_costs_no_accuracy(backend, outlier, reached):
    model = random_model("BB", (100, 70), spread=0.2)
    model.weights[0][3, 5] = outlier
    state = random_state(model, 64)
    state[0][:, 3] = reached
    assert_energy(state, model)
    assert_free_energy(state, model)


@pytest.mark.parametrize("size", [1e-6, 1e-15])
def test_tiny_weights_keep_their_relative_accuracy(backend, size):
    model = Model([size * torch.randn(100, 70)], [ops.Bernoulli(torch.zeros(()))] * 2)
    assert_energy(random_state(model, 64), model)


def test_energies_are_defined_outside_the_unit_interval(backend):
    model = random_model("BB", (20, 9))
    state = [3 * torch.randn(64, size) for size in model.sizes]
    assert_energy(state, model)
    assert_free_energy(state, model)


def test_saturated_hidden_units_do_not_overflow(backend):
    model = random_model("BB", (20, 70), spread=100.0)
    assert_free_energy(random_state(model, 64), model)


@pytest.mark.parametrize("rows", [3, 70])
def test_a_hidden_unit_that_is_certainly_off_gets_no_gradient(backend, rows):
    """A mean of 1e-18 in its place would make denormal products, which are slow."""
    model = random_model("BB", (150, 130))
    bias = model.layers[1].bias
    bias[::2], bias[1] = -200, -math.inf
    bias.requires_grad_()
    ops.free_energy(random_state(model, rows)[0], model.weights[0], model.layers).sum().backward()
    assert torch.equal(bias.grad == 0, bias < -100)


def test_a_unit_with_a_bias_of_minus_infinity_is_as_good_as_absent(backend):
    model = random_model("BB", (6, 5))
    state = random_state(model, 8)
    smaller = model.map(lambda x: x[1:, 1:] if x.ndim == 2 else x[1:])
    for layer, x in zip(model.layers, state, strict=True):
        layer.bias[0], x[:, 0] = -math.inf, 0
    rest = [x[:, 1:] for x in state]
    free_energy = ops.free_energy(state[0], model.weights[0], model.layers)
    torch.testing.assert_close(free_energy, oracle.free_energy(rest[0], smaller))
    torch.testing.assert_close(ops.energy(state, *model), oracle.energy(rest, smaller))
    state[0][:, 0] = 1
    assert ops.energy(state, *model).isposinf().all()


@pytest.mark.parametrize("kinds", ["BB", "GG", "DD"])
def test_nan_in_one_row_stays_in_that_row(backend, kinds):
    model = random_model(kinds, (70, 9))
    state = random_state(model, 3)
    state[0][1, 66] = math.nan
    free_energy = ops.free_energy(state[0], model.weights[0], model.layers)
    assert free_energy.isnan().tolist() == [False, True, False]
    assert ops.energy(state, *model).isnan().tolist() == [False, True, False]


def test_a_nan_weight_gives_nan(backend):
    model = random_model("BB", (70, 9))
    model.weights[0][66, 2] = math.nan
    state = random_state(model, 8)
    assert ops.free_energy(state[0], model.weights[0], model.layers).isnan().all()
    assert ops.energy(state, *model).isnan().all()
