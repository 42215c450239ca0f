"""Bad arguments of the flow ops get an error that names them."""

import re

import pytest
import torch
from flow_oracle import random_layer, random_made

from fastrbm import ops

FLOATS = {
    "list": (torch.Tensor.tolist, TypeError),
    "sparse": (torch.Tensor.to_sparse, TypeError),
    "integer": (torch.Tensor.long, TypeError),
    "complex": (torch.Tensor.cfloat, TypeError),
    "float8": (lambda x: x.to(torch.float8_e5m2), TypeError),
    "device": (lambda x: x.to("meta"), ValueError),
    "units": (lambda x: x[..., :2], ValueError),
}
ALIKE = FLOATS | {
    "float64": (torch.Tensor.double, TypeError),
    "scalar": (lambda x: x.sum(), ValueError),
}
DEGREES = {
    "floats": (torch.Tensor.float, TypeError),
    "booleans": (torch.Tensor.bool, TypeError),
    "a list of floats": (lambda x: x.float().tolist(), TypeError),
    "beyond 64 bits": (lambda x: [2**64] * len(x), TypeError),
    "none": (lambda _: None, TypeError),
    "device": (lambda x: x.to("meta"), ValueError),
    "too few": (lambda x: x[1:], ValueError),
    "a column": (lambda x: x[:, None], ValueError),
}


def raises(kind, name):
    return pytest.raises(kind, match=rf"(^| ){re.escape(name)}[ ,.]")


def each_spoiled(tensors, names, spoil):
    for index, name in enumerate(names):
        yield name, [*tensors[:index], spoil(tensors[index]), *tensors[index + 1 :]]


@pytest.mark.parametrize("fault", ALIKE)
def test_a_masked_layer_names_a_tensor_that_does_not_fit(fault):
    (spoil, kind), (tensors, options) = ALIKE[fault], random_layer([4], 5, 3)
    for name, spoiled in each_spoiled(tensors, ["x", "weight", "bias"], spoil):
        with raises(kind, name):
            ops.masked_linear(*spoiled, **options)


@pytest.mark.parametrize("fault", FLOATS)
def test_a_gated_step_names_a_tensor_that_does_not_fit(fault):
    spoil, kind = FLOATS[fault]
    for name, spoiled in each_spoiled(torch.randn(3, 4, 5), ["x", "shift", "gate_logit"], spoil):
        with raises(kind, name):
            ops.gated_affine(*spoiled)


def test_a_gated_step_needs_an_axis():
    with raises(ValueError, "must broadcast to (..., n)"):
        ops.gated_affine(*torch.randn(3))


@pytest.mark.parametrize("fault", ALIKE)
def test_an_inverse_names_a_tensor_that_does_not_fit(fault):
    (spoil, kind), (weights, biases, degrees, _) = ALIKE[fault], random_made(5, (3,))
    names = ["y", "weights[0]", "weights[1]", "biases[0]", "biases[1]"]
    for name, (y, *others) in each_spoiled([torch.randn(4, 5), *weights, *biases], names, spoil):
        with raises(kind, name):
            ops.made_inverse(y, others[:2], others[2:], degrees=degrees)


@pytest.mark.parametrize("name", ["weights", "biases", "degrees"])
def test_an_inverse_needs_lists_of_matching_lengths(name):
    network, y = random_made(5, (3,)), torch.randn(4, 5)
    own = getattr(network, name)
    for kind, value in [(TypeError, own[0]), (ValueError, own[1:]), (ValueError, own * 2)]:
        with raises(kind, name):
            network._replace(**{name: value}).invert(y)


def test_an_inverse_needs_two_outputs_for_each_column():
    with raises(ValueError, "weights[0] must have shape (10, 5)"):
        ops.made_inverse(torch.randn(5), [torch.randn(5, 5)], [torch.randn(5)], degrees=[])


@pytest.mark.parametrize("fault", DEGREES)
def test_bad_degrees_are_named(fault):
    (spoil, kind), (tensors, options) = DEGREES[fault], random_layer([4], 5, 3)
    for name, degrees in options.items():
        with raises(kind, name):
            ops.masked_linear(*tensors, **options | {name: spoil(degrees)})
    network = random_made(5, (3, 4))
    network.degrees[1] = spoil(network.degrees[1])
    with raises(kind, "degrees[1]"):
        network.invert(tensors[0])


@pytest.mark.parametrize("activation", ["gelu", torch.relu, ["relu"], 1])
def test_an_unknown_activation_is_refused_with_the_choices(activation):
    tensors, options = random_layer([4], 5, 3, activation=activation)
    with raises(ValueError, "activation must be one of None, 'relu'"):
        ops.masked_linear(*tensors, **options)
    with raises(ValueError, "activation must be one of None, 'relu'"):
        random_made(5, activation=activation).invert(tensors[0])
