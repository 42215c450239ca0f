"""Bad arguments get an error that names them."""

import contextlib
import math
import re

import op_calls
import pytest
import torch
from op_calls import example
from oracle import Model, assert_identical, key, random_model, random_state

from fastrbm import ops

each_op = pytest.mark.parametrize("op", op_calls.LAYERED)
each_sweep = pytest.mark.parametrize("op", op_calls.SWEEPS)


def raises(kind, text):
    return pytest.raises(kind, match=re.escape(text))


SPOILERS = {
    "list": (torch.Tensor.tolist, TypeError),
    "array": (torch.Tensor.numpy, TypeError),
    "sparse": (torch.Tensor.to_sparse, TypeError),
    "float64": (torch.Tensor.double, TypeError),
    "bfloat16": (torch.Tensor.bfloat16, TypeError),
    "integer": (torch.Tensor.long, TypeError),
    "device": (lambda x: x.to("meta"), ValueError),
    "units": (lambda x: x[..., :2], ValueError),
}


@each_op
@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_state_is_named(op, fault):
    (state, model), (spoil, kind) = example("GB", 4), SPOILERS[fault]
    with raises(kind, "visible" if op is op_calls.free_energy else "state[0]"):
        op([spoil(state[0]), state[1]], model)


@pytest.mark.parametrize("fault", SPOILERS)
@pytest.mark.parametrize(
    ("index", "name"), [(0, "location"), (0, "variance"), (0, "scale"), (1, "bias")]
)
def test_a_bad_parameter_is_named(index, name, fault):
    (state, model), (spoil, kind) = example("GB", 4), SPOILERS[fault]
    layer = model.layers[index]
    model.layers[index] = layer.replace(**{name: spoil(getattr(layer, name))})
    for op in op_calls.LAYERED:
        with raises(kind, f"layers[{index}].{name}"):
            op(state, model)


@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_later_weight_is_named(fault):
    (state, model), (spoil, kind) = example("GBB", 4), SPOILERS[fault]
    model.weights[1] = spoil(model.weights[1].T)
    for op in (ops.gibbs, ops.energy):
        with raises(kind, "weights[1]"):
            op(state, *model)


@pytest.mark.parametrize(
    ("weight", "kind"),
    [
        (None, TypeError),
        (torch.ones(5, 3, dtype=torch.int64), TypeError),
        (torch.ones(5, 3, dtype=torch.complex64), TypeError),
        (torch.ones(5), ValueError),
        (torch.ones(1, 5, 3), ValueError),
        (torch.ones(5, 0), ValueError),
    ],
)
def test_a_bad_first_weight_is_named(weight, kind):
    state, model = example("GB", 4)
    with raises(kind, "weights[0] must"):
        ops.gibbs(state, [weight], model.layers)
    with raises(kind, "weight must"):
        ops.free_energy(state[0], weight, model.layers)


@pytest.mark.parametrize("op", [ops.gibbs, ops.energy])
def test_bad_containers_are_named(op):
    state, (weights, layers) = example("GB", 2)
    for arguments, kind, text in [
        ((state[0], weights, layers), TypeError, "state must be a tuple"),
        ((state, weights[0], layers), TypeError, "weights must be a tuple"),
        ((state, weights, layers[0]), TypeError, "layers must be a tuple"),
        ((state[:1], weights, layers), ValueError, "state must have 2 entries"),
        ((state, [], layers), ValueError, "weights must hold"),
        ((state, weights, layers * 2), ValueError, "layers must have 2 entries"),
        ((state, weights, [layers[0], torch.zeros(3)]), TypeError, "layers[1] must be an ops."),
        (([state[0], torch.zeros(3, 3)], weights, layers), ValueError, "state[1] has batch shape"),
        (([state[0], torch.zeros(())], weights, layers), ValueError, "state[1] must have shape"),
        (([state[0], torch.zeros(2, 1)], weights, layers), ValueError, "state[1] must have shape"),
    ]:
        with raises(kind, text):
            op(*arguments)


def test_only_an_unclamped_odd_layer_of_a_sweep_may_be_none():
    (visible, hidden), model = example("GB", 4)
    with raises(ValueError, "state[0] is None"):
        ops.gibbs([None, hidden], *model)
    with raises(ValueError, "state[1] is None"):
        ops.gibbs([visible, None], *model, clamp=[None, torch.tensor(True)])
    with raises(TypeError, "state[1]"):
        ops.gibbs([visible, None], *model, steps=0)
    with raises(TypeError, "state[1]"):
        ops.energy([visible, None], *model)


@pytest.mark.parametrize("op", op_calls.SAMPLERS)
@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"key": 3}, TypeError, "key"),
        ({"key": key().int()}, TypeError, "key"),
        ({"key": key()[:1]}, ValueError, "key"),
        ({"key": key().to("meta")}, ValueError, "key"),
        ({"generator": torch.Generator()}, ValueError, "a generator or a key"),
        ({"key": None, "generator": 3}, TypeError, "generator"),
        ({"clamp": torch.tensor([True, False])}, TypeError, "clamp"),
        ({"clamp": [None]}, ValueError, "clamp"),
        ({"clamp": [True, None]}, TypeError, "clamp[0]"),
        ({"clamp": [torch.ones(5), None]}, TypeError, "clamp[0]"),
        ({"clamp": [None, torch.ones(5).bool()]}, ValueError, "clamp[1]"),
        ({"clamp": [None, torch.ones(2, 3).bool()]}, ValueError, "clamp[1]"),
        ({"clamp": [None, torch.ones(3).bool().to("meta")]}, ValueError, "clamp[1]"),
    ],
)
def test_bad_sampling_options_are_named(op, options, kind, text):
    with raises(kind, text):
        op(*example("GB", 4), **options)


@pytest.mark.parametrize(
    ("steps", "kind"),
    [(-1, ValueError), (2**63, ValueError), (1.0, TypeError), (True, TypeError), (None, TypeError)],
)
@pytest.mark.parametrize("op", [op_calls.gibbs, op_calls.tempered_gibbs, op_calls.mean_field])
def test_bad_steps_are_named(op, steps, kind):
    with raises(kind, "steps must"):
        op(*example("GB", 4), steps=steps)


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("betas", [], ValueError),
        ("betas", [0.5], ValueError),
        ("betas", 10, ValueError),
        ("betas", None, TypeError),
        ("betas", ["0", "1"], TypeError),
        ("betas", torch.tensor([0j, 1j]), TypeError),
        ("betas", torch.zeros(2, 2), ValueError),
        ("betas", torch.zeros(2, device="meta"), ValueError),
        ("betas", [0, 1.5], ValueError),
        ("betas", [-0.1, 1], ValueError),
        ("betas", [0, math.nan], ValueError),
        ("log_weights", 0.0, TypeError),
        ("log_weights", torch.zeros(4), TypeError),
        ("log_weights", torch.zeros(3, dtype=torch.float64), ValueError),
        ("base", [ops.Gaussian(0.0, 1.0)], ValueError),
        ("base", [ops.Bernoulli(0.0)] * 2, ValueError),
        ("base", [ops.Gaussian(0.0, 1.0, scale=2.0), ops.Bernoulli(0.0)], ValueError),
        ("base", [ops.Gaussian(torch.zeros(2), 1.0), ops.Bernoulli(0.0)], ValueError),
    ],
)
def test_bad_annealing_options_are_named(name, value, kind):
    with raises(kind, name):
        op_calls.anneal(*example("GB", 4), **{name: value})


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("betas", [1.0], ValueError),
        ("betas", [0, 0.5, 0.7, 1], ValueError),
        ("parity", -1, ValueError),
        ("parity", 1.0, TypeError),
        ("parity", torch.tensor(1.0), TypeError),
        ("parity", torch.tensor([1]), ValueError),
        ("parity", torch.tensor(1, device="meta"), ValueError),
        ("headings", [[0] * 4] * 3, TypeError),
        ("headings", torch.zeros(3, 4), TypeError),
        ("headings", torch.zeros(3, 1).long(), ValueError),
        ("base", [ops.Bernoulli(0.0)], ValueError),
        ("base", [ops.Bernoulli(torch.zeros(3, 1, 1))] * 2, ValueError),
        ("clamp", [torch.ones(3, 4, 5).bool(), None], ValueError),
    ],
)
def test_bad_tempering_options_are_named(name, value, kind):
    state, model = example("BB", 3, 4)
    options = {"base": [ops.Bernoulli(0.0)] * 2, "betas": [0, 0.5, 1], name: value}
    with raises(kind, name):
        ops.tempered_gibbs(state, *model, **options)


@pytest.mark.parametrize(
    ("rows", "text"), [((), "state must have a first axis"), ((2,), "the same on every rung")]
)
def test_the_rungs_must_come_from_the_state_and_not_from_the_layers(rows, text):
    state, model = example("BB", rows=rows)
    with raises(ValueError, text):
        ops.tempered_gibbs(state, *model, base=[ops.Bernoulli(0.0)] * 2, betas=[0, 1])


@each_op
@pytest.mark.parametrize("chains", [0, 4])
def test_a_bad_variance_is_named_with_its_place(backend, op, chains):
    for index in range(2):
        for variance in (0.0, -1.0, 1e-42, math.nan, math.inf):
            state, model = example("GG", chains)
            model.layers[index].variance[2] = variance
            with pytest.raises(ValueError, match=rf"layers\[{index}\].variance must .* at \[2\]"):
                op(state, model)


@pytest.mark.parametrize("op", [op_calls.anneal, op_calls.tempered_gibbs])
def test_a_bad_variance_in_the_base_is_named(backend, op):
    with raises(ValueError, "base[0].variance must be positive"):
        op(*example("GB", 3), base=[ops.Gaussian(0.0, 0.0), ops.Bernoulli(0.0)])


@each_op
@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.jacrev])
def test_a_bad_variance_is_named_under_torch_func(op, transform):
    state, model = example("GB", 4)

    def run(variance):
        return op(state, model._replace(layers=[ops.Gaussian(0.0, variance), model.layers[1]]))

    with raises(ValueError, "layers[0].variance must be positive"):
        transform(run)(torch.tensor([[1.0], [1.0], [-1.0], [1.0]]))


@each_sweep
@pytest.mark.parametrize(
    ("kinds", "value"),
    [("BBB", 255.0), ("BBB", -0.01), ("BBB", math.nan), ("GGG", math.inf), ("GGG", math.nan)],
)
def test_a_state_out_of_range_is_named_with_its_place(backend, op, kinds, value):
    for index in range(3):
        state, model = example(kinds, 600)
        state[index][599, 2] = value
        with pytest.raises(ValueError, match=rf"state\[{index}\] must .* at \[599, 2\]"):
            op(state, model, clamp=[None, torch.tensor(True), None])


@each_sweep
@pytest.mark.parametrize("kinds", ["BBB", "GBG"])
def test_nan_in_any_parameter_is_named(backend, op, kinds):
    state, model = example(kinds, 4)
    names = ["weights[0]", "weights[1]"]
    names += [f"layers[{i}].{name}" for i, layer in enumerate(model.layers) for name in vars(layer)]
    for index, name in enumerate(names):
        spoiled = model.map(torch.clone)
        spoiled.tensors()[index].view(-1)[1] = math.nan
        with raises(ValueError, name):
            op(state, spoiled)


@each_sweep
def test_an_infinite_weight_is_named(backend, op):
    state, model = example("BB", 40)
    model.weights[0][1, 2] = math.inf
    with raises(ValueError, "weights[0] must be finite"):
        op(state, model)


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("bias", [math.inf, -math.inf])
@pytest.mark.parametrize("betas", [[0, 0.5, 1], [1, 0.5, 0]], ids=["forward", "reversed"])
def test_annealing_between_a_base_and_an_infinite_bias_is_refused(backend, index, bias, betas):
    state, model = example("BB", 4)
    model.layers[index].bias[1] = bias
    with raises(ValueError, f"layers[{index}].bias must be finite"):
        op_calls.anneal(state, model, base=[ops.Bernoulli(0.0)] * 2, betas=betas)


@pytest.mark.parametrize(("index", "bias"), [(0, math.inf), (1, -math.inf)])
def test_tempering_towards_an_infinite_bias_is_refused(backend, index, bias):
    state, model = example("BB", 4)
    model.layers[index].bias[1] = bias
    with raises(ValueError, f"layers[{index}].bias must be finite"):
        op_calls.tempered_gibbs(state, model, betas=[0, 0.5, 1])


@pytest.mark.parametrize("op", [op_calls.gibbs, op_calls.tempered_gibbs, op_calls.mean_field])
def test_chains_that_explode_say_why(backend, op):
    model = Model([torch.full((2, 2), 1e4)], [ops.Gaussian(0.0, 1.0)] * 2)
    with raises(ValueError, "coupled too strongly"):
        op([torch.ones(3, 2), None], model, steps=6)


def test_scratch_that_is_used_again_carries_nothing_over():
    model = random_model("BGB", (130, 70, 33))
    state = random_state(model, 40)
    expected = [op(state, model) for op in op_calls.LAYERED]
    for op, result in zip(op_calls.LAYERED, expected, strict=True):
        with contextlib.suppress(ValueError):
            op(state, model._replace(weights=[x * math.nan for x in model.weights]))
        assert_identical(op(state, model), result)
