"""A call that goes around the checks in Python or the dispatcher gives what they would."""

import contextlib
import math
from dataclasses import replace

import op_calls
import pytest
import slab_oracle
import torch
from layouts import among_junk
from op_calls import example
from oracle import assert_identical, key, random_model, random_state
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastrbm import ops
from fastrbm.ops import _checks


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.append(str(function))
        return function(*arguments, **options or {})


class Called(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.names.append(str(function))
        return function(*arguments, **options or {})


def sweeps(state, model, **options):
    """Return the four sweeping ops, as calls that need nothing converted."""
    base, betas = [replace(x, scale=None) for x in model.layers], torch.tensor([0.25, 0.5, 1])
    rungs = [x.expand(3, *x.shape) for x in state]

    def tempered(steps, parity, headings):
        given = {"steps": steps, "parity": parity, "headings": headings}
        return vars(ops.tempered_gibbs(rungs, *model, base=base, betas=betas, **given, **options))

    return [
        lambda: ops.gibbs(state, *model, steps=2, **options),
        lambda: ops.anneal(state, *model, base=base, betas=betas, **options),
        lambda: tempered(1, 0, None),
        lambda: tempered(2, 3, None),
        lambda: tempered(3, torch.tensor(1), torch.ones(rungs[0].shape[:-1], dtype=torch.int64)),
        lambda: ops.mean_field(state, *model, steps=2),
    ]


@pytest.mark.parametrize("batch", [(), (4,), (2, 3)], ids=str)
@pytest.mark.parametrize("source", ["global", "generator", "key"])
def test_ordinary_sweeps_skip_the_checks_and_change_no_bit(monkeypatch, batch, source):
    state, model = example("GBB", *batch)
    model.layers[2] = ops.Bernoulli(0.25, scale=among_junk(torch.rand(*batch, 1)))

    def results():
        torch.manual_seed(5)
        given = {"generator": torch.Generator().manual_seed(3), "key": key()}
        options = {source: given[source]} if source in given else {}
        return [call() for call in sweeps(state, model, **options)], torch.rand(())

    with Dispatched() as mode:
        expected = results()
    assert sum("fastrbm" in name for name in mode.names) == 6
    monkeypatch.setattr(_checks.Arguments, "__init__", None)
    assert_identical(results(), expected)


@pytest.mark.parametrize("batch", [(), (4,), (2, 3)], ids=str)
@pytest.mark.parametrize("op", op_calls.ENERGIES)
@pytest.mark.parametrize("kinds", ["GB", "CB", "SG"])
def test_energies_skip_the_checks_and_change_no_bit(monkeypatch, op, batch, kinds):
    (state, model), outer = example(kinds, *batch), torch.randn(batch)
    learned = [x.requires_grad_() for x in model.tensors()]
    if kinds == "GB":
        model.layers[1] = replace(model.layers[1], scale=0.5)

    def results():
        with torch.no_grad():
            constant = op(state, model)
        return constant, torch.autograd.grad(
            op(state, model), learned, outer, materialize_grads=True
        )

    with Dispatched():
        expected = results()
    monkeypatch.setattr(_checks.Arguments, "__init__", None)
    assert_identical(results(), expected)


@pytest.mark.parametrize("op", op_calls.ENERGIES)
def test_an_energy_keeps_the_gradient_in_any_one_tensor(op):
    state, model = example("GB", 4)
    for x in (state[0], model.weights[0], model.layers[0].variance, model.layers[1].bias):
        x.requires_grad_()
        assert all(result.requires_grad for result in op(state, model))
        x.requires_grad_(False)


def test_ordinary_slabs_and_flows_skip_the_checks_and_change_no_bit(monkeypatch):
    start, model = torch.randn(2, 3, 5), slab_oracle.random_model(5, 4, rows=(3,))
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 5), (4, 5), 4)]
    degrees = {"in_degrees": torch.arange(5), "out_degrees": torch.arange(4)}

    def results():
        torch.manual_seed(5)
        output = ops.masked_linear(*inputs, **degrees, strict=True, activation="tanh")
        step = ops.gated_affine(output, inputs[0][:, 1:], inputs[1].T[:3], inverse=True)
        grads = torch.randn(3, 4), torch.randn(1).expand(3)
        return [
            ops.spike_slab_gibbs(start, *model, beta=torch.rand(3), clamp=start > 0),
            ops.spike_slab_gibbs(start, model.weight, ops.SpikeSlab(2.0, 0.5), beta=0.5),
            ops.spike_slab_anneal(start, *model, betas=torch.rand(3)),
            [x.detach() for x in (output, *step)],
            torch.autograd.grad(step, inputs, grads),
        ]

    with Dispatched():
        expected = results()
    monkeypatch.setattr(_checks.Placement, "__init__", None)
    assert_identical(results(), expected)


@pytest.mark.parametrize("activation", [None, "tanh"])
def test_the_shortcuts_of_a_flow_take_a_batch_of_gradients(activation):
    inputs, degrees = (torch.randn(3, 4), torch.randn(4, 4)), torch.arange(4)

    def step(x, weight):
        options = {"in_degrees": degrees, "out_degrees": degrees, "activation": activation}
        return ops.gated_affine(x, ops.masked_linear(x, weight, **options), x)

    together, singly = (
        torch.autograd.functional.jacobian(step, inputs, vectorize=x) for x in (True, False)
    )
    torch.testing.assert_close(together, singly)


@pytest.mark.parametrize("op", op_calls.LAYERED)
@pytest.mark.parametrize("mode", [Dispatched, Called])
def test_modes_see_each_op(op, mode):
    with mode() as watcher:
        op(*example("GB", 4))
    assert f"fastrbm.{op.__name__}.default" in watcher.names


def test_the_profiler_sees_an_op():
    with torch.profiler.profile() as profile:
        op_calls.gibbs(*example("GB", 4))
    assert "fastrbm::gibbs" in [event.name for event in profile.events()]


@pytest.mark.parametrize("op", [op_calls.gibbs, op_calls.energy])
def test_a_subclass_sees_an_op(op):
    names = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            names.append(str(function))
            return super().__torch_function__(function, types, arguments, options)

    state, model = example("GB", 4)
    op(state, model._replace(weights=[model.weights[0].as_subclass(Watching)]))
    assert f"fastrbm.{op.__name__}.default" in names


@pytest.mark.parametrize("op", [op_calls.gibbs, op_calls.energy])
def test_a_tensor_of_zeros_without_memory_is_read_as_zeros(op):
    state, model = example("GB", 4)
    lazy, real = ([make(4, 5), state[1]] for make in (torch._efficientzerotensor, torch.zeros))
    assert_identical(op(lazy, model), op(real, model))


def test_a_failed_draw_is_not_tried_again_with_another_key():
    # A chain overflows only if its one spike comes on, as it does half of the time.
    layers, weight = [ops.Gaussian(0.0, 1e30), ops.Bernoulli(0.0)], torch.full((1, 1), 1e30)

    def failures(block):
        outcomes = []
        for seed in range(20):
            torch.manual_seed(seed)
            with block, contextlib.suppress(ValueError):
                ops.gibbs((torch.zeros(1), None), [weight], layers)
                outcomes.append(seed)
        return outcomes

    expected = failures(Dispatched())
    assert 3 < len(expected) < 17 and failures(contextlib.nullcontext()) == expected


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


def test_scratch_that_is_used_again_carries_nothing_over():
    model = random_model("BGB", (130, 70, 33))
    state = random_state(model, 40)
    expected = [op(state, model) for op in op_calls.LAYERED]
    for op, result in zip(op_calls.LAYERED, expected, strict=True):
        with contextlib.suppress(ValueError):
            op(state, model._replace(weights=[x * math.nan for x in model.weights]))
        assert_identical(op(state, model), result)
