"""Derivatives of the energies, by autograd, forward mode and torch.func."""

import math

import op_calls
import oracle
import pytest
import torch
from op_calls import example
from oracle import random_model, random_state
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

from fastrbm import ops

CASES = [("energy", kinds) for kinds in ("BB", "GGB", "DDB")]
CASES += [("free_energy", kinds) for kinds in ("BB", "GB", "BG", "GG", "DD", "RR")]
each_case = pytest.mark.parametrize(("name", "kinds"), CASES)


def as_functions(name, state, model):
    """Return the op and its formula as functions of a flat list of tensors, and that list."""
    given = len(state) if name == "energy" else 1

    def op(*tensors):
        return getattr(op_calls, name)(tensors[:given], model.holding(tensors[given:]))[0]

    def formula(*tensors):
        state = tensors[:given] if name == "energy" else tensors[0]
        return getattr(oracle, name)(state, model.holding(tensors[given:]))

    return op, formula, (*state[:given], *model.tensors())


def leaves(tensors, dtype=torch.float32):
    return [x.detach().to(dtype).requires_grad_() for x in tensors]


@each_case
@pytest.mark.parametrize(("batch", "rows"), [((), ()), ((2,), ()), ((2, 1), (2,))], ids=str)
def test_first_and_second_derivatives_match_finite_differences(name, kinds, batch, rows):
    model = random_model(kinds, (3, 2, 1)[: len(kinds)], scaled=True, rows=rows)
    op, _, tensors = as_functions(name, random_state(model, *batch), model)
    tensors = leaves(tensors, torch.float64)
    assert gradcheck(op, tensors, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(op, tensors, check_fwd_over_rev=True, fast_mode=True)


@each_case
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "scaled"])
def test_float32_gradients_match_float64(backend, name, kinds, scaled):
    model = random_model(kinds, (130, 67, 9)[: len(kinds)], scaled=scaled)
    op, formula, tensors = as_functions(name, random_state(model, 3, 11), model)
    single, double, outer = leaves(tensors), leaves(tensors, torch.float64), torch.randn(3, 11)
    actual = torch.autograd.grad(op(*single), single, outer)
    for x, exact in zip(
        actual, torch.autograd.grad(formula(*double), double, outer.double()), strict=True
    ):
        assert (x - exact).abs().max() <= 2e-6 * exact.abs().max()


@each_case
def test_a_gradient_penalty_is_differentiable(backend, name, kinds):
    op, formula, tensors = as_functions(name, *example(kinds, 4))

    def penalty_gradients(function):
        inputs = leaves(tensors)
        first = torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(x.square().mean() for x in first), inputs)

    assert_close(penalty_gradients(op), penalty_gradients(formula), rtol=1e-4, atol=1e-4)


@each_case
def test_each_tensor_can_be_the_only_one_that_needs_a_gradient(name, kinds):
    op, formula, tensors = as_functions(name, *example(kinds, 4))
    for index in range(len(tensors)):
        inputs = [x.detach().requires_grad_(i == index) for i, x in enumerate(tensors)]
        gradients = [torch.autograd.grad(f(*inputs).sum(), inputs[index]) for f in (op, formula)]
        assert_close(*gradients)


@pytest.mark.parametrize("name", ["energy", "free_energy"])
@pytest.mark.parametrize("shape", [(), (1,), (4, 1)], ids=str)
def test_gradients_are_summed_over_broadcast_units(backend, name, shape):
    state, model = example("GG", 4)
    model = model.holding([*model.weights, *(0.5 + torch.rand(shape) for _ in range(6))])
    op, formula, tensors = as_functions(name, state, model)
    tensors = leaves(tensors)
    assert_close(*(torch.autograd.grad(f(*tensors).sum(), tensors) for f in (op, formula)))


@pytest.mark.parametrize("name", ["energy", "free_energy"])
def test_a_result_may_be_changed_in_place(backend, name):
    op, formula, tensors = as_functions(name, *example("BB", 4))
    tensors = leaves(tensors)
    assert_close(*(torch.autograd.grad(f(*tensors).mul_(2).sum(), tensors) for f in (op, formula)))


@each_case
def test_zero_rows_give_zero_gradients(backend, name, kinds):
    op, _, tensors = as_functions(name, *example(kinds, 0))
    tensors = leaves(tensors)
    gradients = torch.autograd.grad(op(*tensors).sum(), tensors)
    assert_close(gradients, [torch.zeros_like(x) for x in tensors])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_gradients_are_rounded_once(backend, dtype):
    op, formula, tensors = as_functions("free_energy", *example("GB", 4))
    half = leaves(tensors, dtype)
    double = leaves(half, torch.float64)
    exact = torch.autograd.grad(formula(*double).sum(), double)
    assert_close(torch.autograd.grad(op(*half).sum(), half), [x.to(dtype) for x in exact])


@pytest.mark.parametrize("transformed", [False, True], ids=["autograd", "func"])
def test_a_bias_of_minus_infinity_leaves_the_gradients_finite(backend, transformed):
    state, model = example("BB", 4)
    state[0][:, 0] = model.layers[0].bias[0] = 0

    def gradients(bias):
        model.layers[0].bias[0] = model.layers[1].bias[0] = bias

        def total(*tensors):
            return op_calls.free_energy(state, model.holding(tensors))[0].sum()

        tensors = leaves(model.tensors())
        if transformed:
            return func.grad(total, tuple(range(len(tensors))))(*tensors)
        return torch.autograd.grad(total(*tensors), tensors)

    assert_close(gradients(-math.inf), gradients(-100.0))


def summed(function):
    return lambda *tensors: function(*tensors).sum()


def dual_tangent(function, tensors):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.cos()) for x in tensors]
        return forward_ad.unpack_dual(function(*duals)).tangent


def every(tensors):
    return tuple(range(len(tensors)))


def by_row(function, tensors):
    return func.vmap(lambda row: function(row, *tensors[1:]))(tensors[0])


TRANSFORMS = {
    "grad": lambda f, x: func.grad(summed(f), every(x))(*x),
    "jacrev": lambda f, x: func.jacrev(f, every(x))(*x),
    "jacfwd": lambda f, x: func.jacfwd(f, every(x))(*x),
    "jvp": lambda f, x: func.jvp(f, x, tuple(y.cos() for y in x)),
    "hessian": lambda f, x: func.hessian(summed(f), every(x))(*x),
    "vmap over rows": by_row,
    "vmap over models": lambda f, x: func.vmap(f)(*(torch.stack([y, 1.1 * y]) for y in x)),
    "gradients per row": lambda f, x: by_row(func.grad(summed(f), every(x)), x),
    "forward mode": dual_tangent,
}


@each_case
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_of_an_op_equal_those_of_its_formula(name, kinds, transform):
    op, formula, tensors = as_functions(name, *example(kinds, 2))
    actual, expected = (TRANSFORMS[transform](f, tensors) for f in (op, formula))
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_torch_func_differentiates_through_a_layer_object():
    (visible, _), model = example("GB", 4)
    layers = func.grad(lambda x: ops.free_energy(visible, model.weights[0], x).sum())(model.layers)
    model = model.holding(leaves(model.tensors()))
    expected = torch.autograd.grad(oracle.free_energy(visible, model).sum(), model.tensors()[1:])
    assert_close(oracle.Model([], layers).tensors(), expected)


@pytest.mark.parametrize("op", op_calls.ENERGIES)
def test_an_energy_keeps_the_gradient_in_any_one_tensor(op):
    state, model = example("GB", 4)
    for x in (state[0], model.weights[0], model.layers[0].variance, model.layers[1].bias):
        x.requires_grad_()
        assert all(result.requires_grad for result in op(state, model))
        x.requires_grad_(False)


@pytest.mark.parametrize("density", [0.0, 0.1, 0.5])
@pytest.mark.parametrize("rows", [(300,), (7, 40)], ids=str)
def test_the_gradient_of_sparse_rows_is_that_of_float64(rows, density):
    model = random_model("BB", (130, 70))
    visible, outer = (torch.rand(*rows, 130) < density).float(), torch.randn(rows)
    # One unit is on in only one row, whose tiny share must keep its own precision.
    visible[..., 0] = 0
    visible.view(-1, 130)[0, 0], outer.view(-1)[0] = 1, 1e-20

    def gradient(model):
        weight = model.weights[0].detach().requires_grad_()
        energy = ops.free_energy(visible.to(weight), weight, model.layers)
        return torch.autograd.grad(energy, weight, outer.to(energy))[0]

    found, exact = gradient(model), gradient(model.double())
    torch.testing.assert_close(found.double(), exact, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(found[0].double(), exact[0], rtol=1e-5, atol=0)
