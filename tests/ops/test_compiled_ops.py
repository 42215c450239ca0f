"""The ops under torch.compile, each in one graph."""

import op_calls
import pytest
import torch
from op_calls import example
from oracle import assert_identical, key, random_model, random_state
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from fastrbm import ops


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def every_op(state, weights, layers, base, clamp, key):
    samples = ops.gibbs([state[0], None], weights, layers, steps=2, clamp=clamp, key=key)
    annealed = ops.anneal(state, weights, layers, base=base, betas=[0.0, 0.5, 1.0], key=key)
    loss = ops.energy(state, weights, layers) - ops.free_energy(samples[0], weights[0], layers)
    means = ops.mean_field(state, weights, layers, steps=2, clamp=clamp)
    rungs = [torch.stack([state[0], means[0], samples[0]]), None]
    tempered = ops.tempered_gibbs(rungs, weights, layers, base=base, betas=[0, 0.5, 1], key=key)
    exchanged = ops.replica_exchange(
        tempered.state, torch.stack([loss, -loss]), parity=tempered.parity, key=key
    )
    return loss, samples, annealed, means, tree_leaves(tempered), exchanged


def assert_same_as_eager(function, state, model):
    tensors = [x.requires_grad_() for x in (state[0], *model.tensors())]
    base = [ops.Gaussian(0.0, 1.0), ops.Bernoulli(0.0)]
    arguments = state, *model, base, [torch.rand(model.sizes[0]) < 0.3, None], key()
    actual, expected = function(*arguments), every_op(*arguments)
    assert_identical(actual, expected)
    assert not any(x.requires_grad for x in tree_leaves(actual[1:]))
    assert_close(*(torch.autograd.grad(x[0].sum(), tensors) for x in (actual, expected)))


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)], ids=str)
def test_traced_results_and_gradients_equal_eager_ones(batch):
    assert_same_as_eager(compiled(every_op), *example("GB", *batch))


def test_inductor_gives_eager_results_and_gradients():
    state, model = example("GB", 4)
    model.weights[0] = model.weights[0].T.contiguous().T
    assert_same_as_eager(compiled(every_op, "inductor"), state, model)


def test_one_dynamic_graph_serves_every_size():
    function = compiled(every_op, dynamic=True)
    assert_same_as_eager(function, *example("GB", 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        for chains, *sizes in [(9, 70, 6), (33, 8, 8)]:
            model = random_model("GB", sizes, scaled=True)
            assert_same_as_eager(function, random_state(model, chains), model)


def test_a_number_as_a_parameter_can_vary():
    state, model = example("BB", 4)

    def run(bias):
        return ops.energy(state, model.weights, [ops.Bernoulli(bias), ops.Bernoulli(1)])

    function = compiled(run)
    for bias in (0.5, 0.25, -1.5):
        assert_close(function(bias), run(bias))


def test_the_number_of_steps_can_vary_without_recompiling():
    state, model = example("GB", 4)
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(ops.gibbs, counter)
    for steps in range(2, 7):
        expected = ops.gibbs(state, *model, steps=steps, key=key())
        assert_identical(function(state, *model, steps=steps, key=key()), expected)
    assert counter.frame_count <= 2


def test_one_graph_carries_tempering_on_for_any_number_of_rounds():
    state, model = example("BB", 3, 4)
    counter, carried = CompileCounterWithBackend("aot_eager"), {"parity": torch.tensor(0)}
    carried["headings"] = torch.zeros(3, 4, dtype=torch.int64)
    function = compiled(ops.tempered_gibbs, counter)
    for steps in range(2, 6):
        options = {"base": [ops.Bernoulli(0.0)] * 2, "betas": torch.tensor([0, 0.5, 1]), **carried}
        actual = function(state, *model, steps=steps, key=key(), **options)
        expected = ops.tempered_gibbs(state, *model, steps=steps, key=key(), **options)
        assert_identical(vars(actual), vars(expected))
        state, carried = list(actual.state), {"parity": actual.parity, "headings": actual.headings}
    assert counter.frame_count <= 2


@pytest.mark.parametrize("compiler", ["aot_eager", "aot_eager_decomp_partition"])
def test_two_identical_calls_draw_differently(compiler):
    state, model = example("GB", 4)
    # Common subexpressions are merged only in a graph that has a backward pass, and by
    # the partitioner that the second compiler shares with inductor.
    model.weights[0].requires_grad_()

    def twice(state, weights, layers):
        base = [ops.Gaussian(layers[0].location, layers[0].variance), ops.Bernoulli(layers[1].bias)]
        draws = [ops.gibbs(state, weights, layers)[0] for _ in range(2)]
        draws += [ops.anneal(state, weights, layers, base=base, betas=[0, 1])[0][0] for _ in "ab"]
        for _ in range(2):
            rungs = ops.tempered_gibbs(state, weights, layers, base=base, betas=[0, 0.5, 0.5, 1])
            draws.append(rungs.state[0])
        return draws, weights[0].T

    function = compiled(twice, compiler)
    draws = torch.stack(function(state, *model)[0] + function(state, *model)[0])
    assert draws.unique().numel() == draws.numel()


@pytest.mark.parametrize("op", op_calls.ENERGIES)
@pytest.mark.parametrize("transform", ["grad", "jvp", "gradients per row"])
def test_function_transforms_compile(op, transform):
    state, model = example("GB", 4)

    def total(weight, state):
        return op(state, type(model)([weight], model.layers))[0].sum()

    def run(weight):
        if transform == "grad":
            return torch.func.grad(total)(weight, state)
        if transform == "jvp":
            return torch.func.jvp(lambda x: total(x, state), (weight,), (weight.cos(),))
        return torch.func.vmap(torch.func.grad(total), (None, 0))(weight, state)

    assert_close(compiled(run)(model.weights[0]), run(model.weights[0]))


def test_compiled_autocast_keeps_float32_accuracy():
    state, model = example("GB", 4)
    weight = model.weights[0].requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        actual = compiled(ops.free_energy)(state[0], weight, model.layers)
    expected = ops.free_energy(state[0], weight, model.layers)
    assert_identical(actual, expected)
    assert_close(*(torch.autograd.grad(x.sum(), weight) for x in (actual, expected)))


def test_values_are_still_checked_in_a_compiled_graph():
    state, model = example("GB", 4)
    function = compiled(ops.gibbs)
    function(state, *model)
    model.layers[0].variance[2] = 0
    with pytest.raises(ValueError, match=r"layers\[0\].variance"):
        function(state, *model)
