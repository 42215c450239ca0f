"""``made_inverse`` undoes a step of a flow that the definitions made in float64."""

import math

import pytest
import torch
from flow_oracle import ACTIVATIONS, mask, random_made
from layouts import among_junk, misaligned, transposed
from oracle import assert_identical
from torch.testing import assert_close

from fastrbm import ops


def assert_inverts(network, *batch, layout=torch.clone):
    x = torch.randn(*batch, network.weights[0].shape[1])
    y, _ = network.map(torch.Tensor.double).encode(x.double())
    actual = network.invert(layout(y.float()))
    assert_close(actual, x, rtol=1e-5, atol=2e-5)
    assert actual.is_contiguous()


@pytest.mark.parametrize(
    ("rows", "n", "hidden"),
    [(1, 1, (1,)), (67, 5, ()), (261, 3, (5,)), (3, 4, (270, 140)), (2, 9, (3, 17, 2, 8))],
    ids=str,
)
def test_ragged_sizes_and_any_depth(backend, rows, n, hidden):
    assert_inverts(random_made(n, hidden), rows)


@pytest.mark.parametrize("shape", [(7,), (19, 7), (2, 19, 7)], ids=str)
def test_held_columns_stay_and_steer_the_later_ones(backend, shape):
    network, x, held = random_made(7, (9,)), torch.randn(2, 19, 7), torch.rand(shape) < 0.4
    y, _ = network.map(torch.Tensor.double).encode(x.double())
    actual = network.invert(x.where(held, y.float()), held)
    assert_close(actual, x, rtol=1e-5, atol=2e-5)
    assert_identical(actual * held, x * held)


def test_held_must_be_a_mask_that_fits():
    network, y = random_made(3), torch.ones(2, 3)
    with pytest.raises(TypeError, match="held"):
        network.invert(y, y)
    with pytest.raises(ValueError, match="held has shape"):
        network.invert(y, torch.ones(4, 3) > 0)


@pytest.mark.parametrize(("hidden", "kind"), [((), "sorted"), ((130, 70), "unsorted")], ids=str)
def test_more_columns_than_a_tile(backend, hidden, kind):
    assert_inverts(random_made(67, hidden, kind), 3)


@pytest.mark.parametrize(
    ("batch", "n", "hidden"),
    [((), 3, (4,)), ((2, 3), 3, (4,)), ((2, 0), 3, (4,)), ((2,), 0, (4,)), ((2,), 3, (4, 0, 2))],
    ids=str,
)
def test_leading_axes_and_empty_sizes(backend, batch, n, hidden):
    assert_inverts(random_made(n, hidden), *batch)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(backend, activation):
    assert_inverts(random_made(4, (19, 7), activation=activation), 5)


@pytest.mark.parametrize("kind", ["unsorted", "descending", "repeated", "extreme"])
def test_each_kind_of_degrees(backend, kind):
    assert_inverts(random_made(6, (21, 18), kind, "tanh"), 3)


def test_degrees_beyond_the_columns_keep_their_order(backend):
    # Units of a degree below 0 see no column, but they see each other as their degrees say.
    degrees = torch.tensor([-(2**40), -3, -2, -1, 0, 1, 2, 3, 4, 2**32, 2**32 + 1, 1 - 2**32])
    network = random_made(4, (24, 24), activation="tanh")
    network.degrees[:] = [degrees.repeat(2)[torch.randperm(24)] for _ in range(2)]
    assert_inverts(network, 3)


@pytest.mark.parametrize("layout", [among_junk, transposed, misaligned])
def test_any_strides(backend, layout):
    network = random_made(5, (19,), "unsorted").map(layout)
    assert_inverts(network._replace(degrees=list(map(layout, network.degrees))), 7, layout=layout)


def test_expanded_tensors(backend):
    network, y = random_made(4, (9,)).map(lambda x: x[:1].expand_as(x)), torch.randn(4)
    expected = network.map(torch.Tensor.contiguous).invert(y.repeat(3, 1))
    assert_close(network.invert(y.expand(3, -1)), expected)


@pytest.mark.parametrize("kind", ["sorted", "unsorted"])
def test_masked_weights_may_hold_anything(backend, kind):
    network, y = random_made(5, (21, 18), kind), torch.randn(3, 5)
    layers = zip(network.weights, network.options(), strict=True)
    spoiled = [weight.where(mask(**options), math.nan) for weight, options in layers]
    assert_identical(network._replace(weights=spoiled).invert(y), network.invert(y))


def test_a_row_does_not_depend_on_the_others(backend):
    network, y, kept = random_made(4, (19,)), torch.randn(70, 4), torch.arange(70) % 3 == 0
    expected, actual = network.invert(y), network.invert(y.where(kept[:, None], math.nan))
    assert_identical(actual[kept], expected[kept])
    assert actual[~kept].isnan().all()
    assert_close(network.invert(y[69]), expected[69])


def test_saturated_gates_pass_the_input_or_the_shift(backend):
    bias, y = torch.tensor([1.0, 200, 2, -200, 3, 1e30, 4, -1e30]), torch.randn(3, 4)
    x = ops.made_inverse(y, [torch.zeros(8, 4)], [bias], degrees=[])
    assert_close(x, y.where(bias[1::2] > 0, bias[::2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_computed_in_float32(dtype):
    network, y = random_made(3, (9,)).map(lambda x: x.to(dtype)), torch.randn(4, 3).to(dtype)
    assert_identical(network.invert(y), network.map(torch.Tensor.float).invert(y.float()).to(dtype))


def test_it_undoes_the_ops_in_float64():
    network = random_made(9, (14, 11), "unsorted", "elu").map(torch.Tensor.double)
    x = torch.randn(5, 9, dtype=torch.float64)
    y, _ = network.encode(x, ops.masked_linear, ops.gated_affine)
    assert_close(network.invert(y), x, rtol=1e-12, atol=1e-12)
