"""Energies and their gradients where the CPU kernels read whole rows under shared parameters."""

import op_calls
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from instruction_sets import each_set
from layouts import among_junk, misaligned, transposed
from oracle import assert_identical, random_model, random_state

import fastrbm
from fastrbm._backends import gradients

SIZES = st.sampled_from([1, 2, 7, 16, 23, 37, 64, 65, 130, 531])


def between_junk(x):
    """Return rows that are consecutive, but lie apart."""
    junk = torch.full_like(x, torch.nan)
    return torch.cat([junk, x, junk], -1)[..., x.shape[-1] : 2 * x.shape[-1]]


def results(score, state, model, outer, wanted=lambda _: True):
    tensors = [
        x.detach().requires_grad_(wanted(i)) for i, x in enumerate([*state, *model.tensors()])
    ]
    value = score(tensors[: len(state)], model.holding(tensors[len(state) :]))
    learned = [x for x in tensors if x.requires_grad]
    return value.detach(), *torch.autograd.grad(value, learned, outer.to(value))


def by_op(state, model):
    return (op_calls.energy if len(state) > 1 else op_calls.free_energy)(state, model)[0]


def by_formula(state, model):
    return oracle.energy(state, model) if len(state) > 1 else oracle.free_energy(state[0], model)


@each_set
@given(data=st.data())
def test_any_shape_has_the_value_and_the_gradients_of_float64(monkeypatch, instruction_set, data):
    monkeypatch.setattr(gradients, "of_energy", None)
    torch.manual_seed(0)
    kinds = data.draw(st.text("BGS", min_size=2, max_size=3))
    sizes = [data.draw(SIZES) for _ in kinds]
    batch = data.draw(st.sampled_from([(), (1,), (5,), (13,), (3, 23), (203,)]))
    model = random_model(kinds, sizes, scaled=data.draw(st.booleans()), spread=0.1)
    model = model.map(data.draw(st.sampled_from([misaligned, transposed, among_junk])))
    if data.draw(st.booleans()):
        model = model.map(lambda x: x[0] if x.ndim == 1 else x)
    state = [between_junk(x) for x in random_state(model, *batch, fractional=True)]
    state = state[:1] if len(kinds) == 2 and data.draw(st.booleans()) else state
    outer, every = torch.randn(batch), data.draw(st.integers(1, 3))

    def wanted(i):
        return i % every == 0

    with fastrbm.backend("cpu", instruction_set=instruction_set):
        found = results(by_op, state, model, outer, wanted)
    single = results(by_formula, state, model, outer, wanted)
    exact = results(by_formula, [x.double() for x in state], model.double(), outer, wanted)
    for x, plain, y in zip(found, single, exact, strict=True):
        assert x.shape == y.shape
        # The terms are of order 1, and a result may be a lone sum in which they cancel.
        assert (x - y).abs().max() <= 2 * (plain - y).abs().max() + 1e-5 * (1 + y.abs().max())


@each_set
@pytest.mark.parametrize("sizes", [(1, 256), (19, 1030, 300), (531, 257)], ids=str)
def test_a_lone_row_under_long_rows_of_weights_has_the_energy_of_float64(instruction_set, sizes):
    model = random_model("GBS"[: len(sizes)], sizes, scaled=True)
    model = model.map(lambda x: between_junk(x) if x.ndim == 2 else x)
    state = [between_junk(x) for x in random_state(model, 1, fractional=True)]
    with fastrbm.backend("cpu", instruction_set=instruction_set):
        found = by_op(state, model)
    exact = by_formula(oracle.widened(state), model.double())
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_a_lone_row_keeps_an_infinite_energy_at_a_ragged_width():
    state = torch.tensor([1.0, torch.inf, 0.0]), torch.ones(257)
    layers = [fastrbm.ops.Bernoulli(1.0)] * 2
    assert fastrbm.ops.energy(state, [torch.ones(3, 257)], layers) == -torch.inf


@each_set
def test_a_lone_row_sums_weights_of_both_signs_before_an_infinite_unit(instruction_set):
    weight, hidden = torch.ones(8, 256), torch.ones(256)
    weight[4:], hidden[0] = -0.5, torch.inf
    layers = [fastrbm.ops.Bernoulli(1.0)] * 2
    with fastrbm.backend("cpu", instruction_set=instruction_set):
        assert fastrbm.ops.energy((torch.ones(8), hidden), [weight], layers) == -torch.inf


@pytest.mark.parametrize("kinds", ["CB", "CC", "GC"])
@pytest.mark.parametrize("given_layers", [1, 2])
def test_sites_have_the_gradients_of_float64(monkeypatch, kinds, given_layers):
    monkeypatch.setattr(gradients, "of_energy", None)
    model, outer = random_model(kinds, (23, 7)), torch.randn(2, 5)
    state = random_state(model, 2, 5)[:given_layers]

    def parameters(i):
        return i >= given_layers

    found = results(by_op, state, model, outer, parameters)
    exact = results(by_formula, oracle.widened(state), model.double(), outer, parameters)
    torch.testing.assert_close(found, exact, rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("sizes", [(900, 23), (23, 900), (531, 400)], ids=str)
@pytest.mark.parametrize("rows", [1, 11, 40, 203])
@pytest.mark.parametrize("given_layers", [1, 2])
def test_threads_change_no_bit(set_threads, sizes, rows, given_layers):
    model, outer, found = random_model("GB", sizes, scaled=True), torch.randn(rows), []
    state = random_state(model, rows)[:given_layers]
    for threads in (1, 2, 5):
        set_threads(threads)
        found.append(results(by_op, state, model, outer))
    assert_identical(found[1:], found[:1] * 2)


@pytest.mark.parametrize("kinds", ["GB", "CB"])
@pytest.mark.parametrize("given_layers", [1, 2])
def test_a_change_before_the_backward_pass_is_noticed(kinds, given_layers):
    state, model = op_calls.example(kinds, 4)
    model.weights[0].requires_grad_()
    value = by_op(state[:given_layers], model)
    state[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        value.sum().backward()
