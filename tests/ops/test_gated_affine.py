"""``gated_affine`` and its gradients against the definition in float64."""

import math

import flow_oracle
import pytest
import torch
from flow_oracle import gradients, random_made
from layouts import among_junk, misaligned, transposed
from oracle import assert_identical, widened
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from fastrbm import ops

each_way = pytest.mark.parametrize("inverse", [False, True])


def random_grads(*shape):
    return [torch.randn(shape), torch.randn(shape[:-1])]


def assert_right(tensors, inverse, grads=None):
    grads = grads or random_grads(*torch.broadcast_shapes(*(x.shape for x in tensors)))
    actual = gradients(ops.gated_affine, tensors, grads, inverse=inverse)
    exact = gradients(flow_oracle.gated_affine, widened(tensors), widened(grads), inverse=inverse)
    assert_close(actual, [x.float() for x in exact], rtol=3e-6, atol=1e-5)
    assert all(x.is_contiguous() for x in actual[:2])


@each_way
@pytest.mark.parametrize(
    "shape",
    [(1,), (3, 7), (2, 3, 16), (67, 65), (261, 3), (2, 2100), (0, 5), (4, 0), (2, 0, 3)],
    ids=str,
)
def test_ragged_and_empty_sizes(backend, shape, inverse):
    assert_right(list(torch.randn(3, *shape)), inverse)


@each_way
@pytest.mark.parametrize("layout", [among_junk, transposed, misaligned])
def test_any_strides(backend, layout, inverse):
    grads = list(map(layout, random_grads(19, 37)))
    assert_right(list(map(layout, torch.randn(3, 19, 37))), inverse, grads)


@each_way
def test_interleaved_shifts_and_gates_and_the_gradients_of_a_sum(backend, inverse):
    grads = [torch.tensor(0.5).expand(19, 37), torch.tensor(-2.0).expand(19)]
    assert_right([torch.randn(19, 37), *torch.randn(19, 37, 2).unbind(-1)], inverse, grads)


@pytest.mark.parametrize(
    "shapes",
    [((4, 19), (19,), ()), ((), (4, 1), (19,)), ((19,), (2, 1, 19), (3, 1)), ((1,), (), ())],
    ids=str,
)
def test_the_tensors_broadcast(backend, shapes):
    assert_right([torch.randn(shape) for shape in shapes], inverse=True)


@each_way
def test_extreme_gates_keep_their_relative_accuracy(backend, inverse):
    sizes = torch.tensor([0, 1e-6, 0.5, 3, 9, 15, 18, 25, 40, 80])
    logit = torch.cat([sizes, -sizes])[:, None].repeat(2, 1)
    # In each half one term of y is absent, so that the other must be right however small it is.
    x = (torch.arange(40) < 20).float()[:, None]
    tensors, grads = [x, 1 - x, logit], [torch.ones(40, 1), torch.zeros(40)]
    gate, shut = torch.sigmoid(logit.double()), torch.sigmoid(-logit.double())
    if inverse:
        y, slopes = (x - shut * (1 - x)) / gate, [1 / gate, -shut / gate, (1 - 2 * x) * shut / gate]
    else:
        y, slopes = gate * x + shut * (1 - x), [gate, shut, (2 * x - 1) * gate * shut]
    log_det = flow_oracle.gated_affine(*widened(tensors), inverse)[1]
    actual = gradients(ops.gated_affine, tensors, grads, inverse=inverse)
    assert_close(actual.pop(1).double(), log_det, rtol=1e-6, atol=2e-7)
    assert_close(widened(actual), [y, *slopes], rtol=1e-5, atol=0)


@pytest.mark.parametrize("size", [110, 1e4, 1e30, math.inf])
def test_saturated_gates_pass_the_input_or_the_shift(backend, size):
    x, shift = torch.randn(2, 2, 1)
    logit, ones = torch.tensor([[size], [-size]]).float(), [torch.ones(2, 1), torch.ones(2)]
    opened = torch.tensor([[1.0], [0.0]])
    expected = [x.where(logit > 0, shift), logit[:, 0].clamp(max=0), opened, 1 - opened, 1 - opened]
    assert_close(gradients(ops.gated_affine, [x, shift, logit], ones), expected)
    y, log_det = ops.gated_affine(x, shift, logit, inverse=True)
    assert_close([y[0], log_det], [x[0], -expected[1]])


@each_way
def test_nan_stays_in_its_place_and_its_row(backend, inverse):
    clean = torch.randn(3, 5, 19)
    spoiled, places = clean.clone(), (torch.arange(3), torch.tensor([18, 0, 7]))
    spoiled[torch.arange(3), *places] = math.nan
    y, log_det = ops.gated_affine(*clean, inverse=inverse)
    y[places], log_det[2] = math.nan, math.nan
    actual = ops.gated_affine(*spoiled, inverse=inverse)
    assert_close(actual, (y, log_det), rtol=0, atol=0, equal_nan=True)


def test_the_two_directions_undo_each_other(backend):
    x, shift, logit = torch.randn(3, 6, 21)
    y, log_det = ops.gated_affine(x, shift, logit)
    assert_close(ops.gated_affine(y, shift, logit, inverse=True), (x, -log_det))


@pytest.mark.parametrize("kind", ["sorted", "unsorted"])
def test_the_log_determinant_is_that_of_the_jacobian_through_a_masked_network(backend, kind):
    network, x = random_made(6, (11, 9), kind, "tanh"), torch.randn(6)
    # Each copy of the row gives one row of the Jacobian.
    copies = x.repeat(6, 1).requires_grad_()
    y, log_det = network.encode(copies, ops.masked_linear, ops.gated_affine)
    (jacobian,) = torch.autograd.grad(y.trace(), copies)
    assert not jacobian.triu(1).any() and jacobian.tril(-1).any()
    assert_close(log_det, jacobian.logdet().expand(6))


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_computed_in_float32(dtype, inverse):
    x, shift, logit = torch.randn(3, 4, 19).to(dtype)
    y, log_det = ops.gated_affine(x.float(), shift.float(), logit.float(), inverse=inverse)
    assert_identical(ops.gated_affine(x, shift, logit, inverse=inverse), (y.to(dtype), log_det))
    assert_identical(ops.gated_affine(x.float(), shift, logit, inverse=inverse), (y, log_det))


@each_way
@pytest.mark.parametrize("shapes", [[(2, 3)] * 3, [(2, 1, 3), (2, 1), (3,)]], ids=str)
def test_first_and_second_derivatives_match_differences(shapes, inverse):
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    tensors[2][..., 0] = 0  # Stable formulas change their branch here.
    tensors = [x.requires_grad_() for x in tensors]

    def step(*tensors):
        return ops.gated_affine(*tensors, inverse=inverse)

    assert gradcheck(step, tensors, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(step, tensors, check_fwd_over_rev=True, fast_mode=True)
