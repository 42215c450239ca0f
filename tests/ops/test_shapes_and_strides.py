"""Any shape, layout and dtype gives what plain contiguous float32 gives."""

import math

import numpy as np
import op_calls
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import among_junk, misaligned, negated, transposed
from op_calls import example
from oracle import assert_identical, key, random_layers, random_model, random_state
from sweep_check import assert_sweep, checked_round
from torch.testing import assert_close

import fastrbm
from fastrbm import ops

each_op = pytest.mark.parametrize("op", op_calls.LAYERED)


@st.composite
def problems(draw, rungs=()):
    """Draw a state, a model and a clamp, each tensor with its own broadcasting and layout."""
    torch.manual_seed(draw(st.integers(0, 99)))
    kinds = draw(st.text("BG", min_size=2, max_size=4))
    sizes = [draw(st.sampled_from([1, 2, 7, 16, 17, 63, 64, 65, 130])) for _ in kinds]
    batch = draw(st.sampled_from([(), (1,), (0,), (5,), (33,), (2, 3), (3, 0), (2, 1, 4)]))

    def laid_out(x):
        return draw(st.sampled_from([torch.clone, among_junk, transposed, misaligned]))(x)

    def broadcast(x, keep_units=False):
        full = x.shape
        for axis in range(x.ndim - keep_units):
            if x.shape[axis] and draw(st.booleans()):
                x = x.narrow(axis, 0, 1)
        while x.ndim > keep_units and len(x) == 1 and draw(st.booleans()):
            x = x[0]
        return laid_out(x).expand(full) if draw(st.booleans()) else laid_out(x)

    model = random_model(kinds, sizes, scaled=draw(st.booleans()), rows=batch)
    parameters = model.tensors()[len(model.weights) :]
    model = model.holding([*map(laid_out, model.weights), *map(broadcast, parameters)])
    visible, *rest = random_state(model, *rungs, *batch, fractional=draw(st.booleans()))
    state = [laid_out(visible), *(broadcast(x, keep_units=True) for x in rest)]
    clamp = [broadcast(torch.rand(*batch, n) < 0.4) if draw(st.booleans()) else None for n in sizes]
    return state, model, clamp


@given(problems())
def test_every_op_is_right_for_any_shapes_and_strides(backend, problem):
    state, model, clamp = problem
    batch, exact_state = state[0].shape[:-1], [x.double() for x in state]

    result = ops.gibbs(state, *model, clamp=clamp, key=key())
    assert [x.shape for x in result] == [(*batch, size) for size in model.sizes]
    assert all(x.is_contiguous() for x in result)
    assert_sweep(state, result, model, key(), clamp)

    close = {"rtol": 1e-5, "atol": 1e-4, "check_dtype": False}
    assert_close(ops.energy(state, *model), oracle.energy(exact_state, model.double()), **close)
    bottom = oracle.Model(model.weights[:1], model.layers[:2]).double()
    expected = oracle.free_energy(exact_state[0], bottom)
    assert_close(op_calls.free_energy(state, model), [expected], **close)

    with fastrbm.backend("reference"):
        expected = op_calls.anneal(exact_state, model.double(), clamp=clamp)
    assert_close(op_calls.anneal(state, model, clamp=clamp), expected, **close)

    expected = oracle.mean_field(exact_state, model.double(), clamp, 1)
    expected = [x.expand(*batch, -1) for x in expected]
    assert_close(op_calls.mean_field(state, model, clamp=clamp, steps=1), expected, **close)


@settings(max_examples=settings().max_examples // 2)
@given(problems(rungs=(3,)), st.integers(0, 1))
def test_tempering_is_right_for_any_shapes_and_strides(backend, problem, parity):
    state, model, clamp = problem
    kinds = ["G" if isinstance(layer, ops.Gaussian) else "B" for layer in model.layers]
    base = oracle.Model([], random_layers(kinds, model.sizes)).map(among_junk).layers
    checked_round(
        *(state, model, base),
        betas=among_junk(torch.tensor([0.875, 0.9375, 1])),
        parity=parity,
        headings=transposed(torch.randint(3, state[0].shape[:-1])),
        clamp=clamp,
        key=among_junk(key()),
    )


@each_op
@pytest.mark.parametrize("batch", [(), (1,), (0,), (2, 0), (2, 3)], ids=str)
def test_leading_dimensions_are_rows_in_order(backend, op, batch):
    state, model = example("GBB", *batch)
    rows = op([x.reshape(math.prod(batch), x.shape[-1]) for x in state], model)
    assert_close(op(state, model), [x.view((*batch, *x.shape[1:])) for x in rows])


@each_op
def test_the_batch_may_come_from_one_parameter_alone(backend, op):
    state, model = example("GB")
    model.layers[1] = ops.Bernoulli(torch.randn(2, 4, 3))
    assert_close(op(state, model), op([x.expand(2, 4, -1) for x in state], model))


@each_op
def test_numbers_stand_for_constant_parameters(backend, op):
    state, model = example("GB", 4)
    numbers = model.holding([model.weights[0], 1, 0.5, np.float32(2), -0.25, np.int64(3)])
    tensors = model.holding(
        [model.weights[0], *(torch.tensor(float(x)) for x in numbers.tensors()[1:])]
    )
    assert_identical(op(state, numbers), op(state, tensors))


@each_op
def test_lazily_negated_views_are_read_with_their_sign(backend, op):
    state, model = example("GB", 4)
    assert_close(op([negated(x) for x in state], model), op(state, model))
    assert_close(op(state, model.map(negated)), op(state, model))


@each_op
def test_boolean_states_count_as_zeros_and_ones(backend, op):
    state, model = example("BB", 4)
    assert_identical(op([x.bool() for x in state], model), op(state, model))


@each_op
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_computed_in_float32(backend, op, dtype):
    state, model = example("GB", 4)
    state, model = [x.to(dtype) for x in state], model.map(lambda x: x.to(dtype))
    expected = op([x.float() for x in state], model.map(torch.Tensor.float))
    if op in op_calls.SWEEPS:
        expected[:2] = [x.to(dtype) for x in expected[:2]]
    assert_identical(op(state, model), expected)


def test_float64_is_computed_in_float64():
    state, model = example("GG", 4)
    state, model = [x.double() for x in state], model.double()
    close = {"rtol": 1e-13, "atol": 1e-13}
    assert_close(ops.energy(state, *model), oracle.energy(state, model), **close)
    assert_close(op_calls.free_energy(state, model), [oracle.free_energy(state[0], model)], **close)
    for op in op_calls.SWEEPS:
        results = [x for x in op(state, model) if x.dtype != torch.int64]
        assert all(x.dtype == torch.float64 and (x != x.float()).all() for x in results)


@pytest.mark.parametrize("op", op_calls.SWEEPS)
def test_free_odd_units_are_never_read(backend, op):
    state, model = example("BBBG", 4)
    expected = op(state, model)
    assert_identical(op([state[0], None, state[2], None], model), expected)
    state[1][:], state[3][:] = 7, math.nan
    nothing = torch.tensor(False)
    assert_identical(op(state, model), expected)
    assert_identical(op(state, model, clamp=[None, nothing, None, nothing]), expected)


@pytest.mark.parametrize("op", [ops.gibbs, ops.mean_field])
def test_zero_steps_give_the_state_broadcast(backend, op):
    state, model = example("GBB", rows=(4,))
    assert_identical(op(state, *model, steps=0), [x.expand(4, -1) for x in state])


CARRIED = {"parity": torch.tensor(1), "headings": torch.full((3, 4), 2)}


@pytest.mark.parametrize(
    ("op", "options"),
    [(op, {}) for op in op_calls.LAYERED]
    + [(op, {"clamp": [torch.tensor(True)] * 3, "key": key()}) for op in op_calls.SAMPLERS]
    + [(op_calls.mean_field, {"clamp": [torch.tensor(True)] * 3})]
    + [(op, {"steps": 0}) for op in (op_calls.gibbs, op_calls.mean_field)]
    + [
        (op_calls.tempered_gibbs, {"steps": steps, **CARRIED, "betas": torch.ones(3)})
        for steps in (0, 1)
    ]
    + [(op_calls.anneal, {"log_weights": torch.ones(4, dtype=torch.float64)})],
)
def test_inputs_are_neither_written_nor_aliased(backend, op, options):
    state, model = example("GBB", 4)
    inputs = [*state, *model.tensors(), *filter(torch.is_tensor, options.values())]
    before = [x.clone() for x in inputs]
    for result in op(state, model, **options):
        result.fill_(-7)
    assert_identical(inputs, before)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        (op_calls.gibbs, {"steps": 0}),
        (op_calls.gibbs, {"clamp": [torch.tensor(True), None]}),
        (op_calls.mean_field, {"steps": 0}),
        (op_calls.mean_field, {"clamp": [torch.tensor(True), None]}),
        (op_calls.tempered_gibbs, {"steps": 0}),
        (op_calls.tempered_gibbs, {"betas": torch.tensor([0.0, 1.0], requires_grad=True)}),
        (op_calls.anneal, {"betas": torch.tensor([0.0, 1.0], requires_grad=True)}),
        (op_calls.anneal, {"log_weights": torch.ones(4, dtype=torch.float64, requires_grad=True)}),
    ],
)
def test_samples_and_weights_carry_no_gradient(backend, op, options):
    state, model = example("GB", 4)
    state, model = [x.requires_grad_() for x in state], model.map(torch.Tensor.requires_grad_)
    assert not any(x.requires_grad for x in op(state, model, **options))
