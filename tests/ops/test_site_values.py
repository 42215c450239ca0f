"""Categorical layers and spins at ragged sizes and strides, against float64; and their errors."""

import math

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import among_junk, transposed
from oracle import assert_identical, key, random_model, random_state, widened
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import choice, cpu, dispatch

CLOSE = {"rtol": 1e-5, "atol": 2e-4, "check_dtype": False}

# kinds, columns, categories, rows
SHAPES = [
    ("CB", (67, 70), 5, 19),
    ("CS", (3, 5), 70, 3),
    ("BCG", (5, 66, 3), 2, 17),
    ("CC", (2, 17), 21, 2),
    ("CBC", (31, 33, 1), 21, 5),
    ("SS", (131, 130), 0, 5),
    ("SBS", (70, 65, 17), 0, 41),
    ("GS", (17, 70), 0, 3),
    ("DC", (70, 5), 4, 5),
    ("CR", (5, 70), 4, 5),
    ("CD", (31, 100), 21, 9),
]


def example(kinds, sizes, q, rows, by_row=False, layout=torch.clone):
    options = {"rows": (rows,) * by_row, "q": q}
    model = random_model(kinds, sizes, scaled=by_row, spread=0.2, **options).map(layout)
    state = [layout(x.double()).to(x.dtype) for x in random_state(model, rows)]
    clamp = [torch.rand(rows, n) < 0.3 if by_row else None for n in sizes]
    return state, model, oracle.random_layers(kinds, sizes, **options), clamp


def samplers(state, model, base, clamp):
    """Return results whose first axis counts the chains."""
    options = {"clamp": clamp, "key": key()}
    annealed, log_weights = ops.anneal(state, *model, base=base, betas=[0.5, 0.75, 1], **options)
    rungs = [x.expand(3, -1, -1) for x in state]
    tempered = ops.tempered_gibbs(
        rungs, *model, base=base, betas=[0.9, 0.95, 1], steps=2, **options
    )
    ladders = [x.transpose(0, 1) for x in (*tempered.state, tempered.accepted)]
    return [*ops.gibbs(state, *model, steps=2, **options), *annealed, log_weights, *ladders]


def assert_right(state, model, base, clamp):
    exact = widened(state), model.double()
    with fastrbm.backend("reference"):
        expected = samplers(*exact, oracle.Model([], base).double().layers, clamp)
    assert_close(samplers(state, model, base, clamp), expected, **CLOSE)
    means = ops.mean_field(state, *model, steps=2, clamp=clamp)
    assert_close([x.flatten(1) for x in means], oracle.mean_field(*exact, clamp, 2), **CLOSE)
    assert_close(ops.energy(state, *model), oracle.energy(*exact), **CLOSE)
    flat = [x.flatten(1).double() for x in means]
    assert_close(ops.energy(means, *model), oracle.energy(flat, exact[1]), **CLOSE)
    two = oracle.Model(exact[1].weights[:1], exact[1].layers[:2])
    found = ops.free_energy(state[0], model.weights[0], model.layers[:2])
    assert_close(found, oracle.free_energy(exact[0][0], two), **CLOSE)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape[0])
def test_every_op_is_right(backend, shape):
    by_row = SHAPES.index(shape) % 2 == 0
    assert_right(*example(*shape, by_row, among_junk if by_row else torch.clone))


@settings(max_examples=20)
@given(st.data())
def test_any_shape_on_any_way_of_the_cpu(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    kinds = data.draw(st.text("BSC", min_size=2, max_size=3))
    sizes = [data.draw(st.sampled_from([1, 2, 17, 64, 65, 130])) for _ in kinds]
    q, rows = (data.draw(st.sampled_from(x)) for x in ([2, 3, 16, 21], [1, 4, 17, 45]))
    sizes = [
        min(n, 300 // q) if kind == "C" and "CC" in kinds else n
        for kind, n in zip(kinds, sizes, strict=True)
    ]
    layout = data.draw(st.sampled_from([torch.clone, transposed]))
    method, split = (
        data.draw(st.sampled_from(["automatic", *x]))
        for x in (["lists", "tables"], ["rows", "tiles"])
    )
    with choice.force(cpu.CpuBackend(method=method, split=split)):
        assert_right(*example(kinds, sizes, q, rows, data.draw(st.booleans()), layout))


def test_threads_change_no_bit(set_threads):
    problem, results = example("CSC", (70, 90, 5), 7, 150), []
    for threads, split in [(1, "rows"), (3, "rows"), (3, "tiles")]:
        set_threads(threads)
        with choice.force(cpu.CpuBackend(split=split)):
            results.append(samplers(*problem))
    assert_identical(results[1:], results[:1] * 2)


def test_mean_field_sums_once_over_the_sites_that_all_rows_hold(backend):
    state, model, *_ = example("CBB", (150, 5, 4), 3, 4)
    for held in (torch.arange(150) % 5 > 0, torch.tensor(True)):
        clamp = [held, None, None]
        means = ops.mean_field(state, *model, steps=2, clamp=clamp)
        expected = oracle.mean_field(widened(state), model.double(), clamp, 2)
        assert_close([x.flatten(1) for x in means], expected, **CLOSE)
    assert_close(ops.mean_field(state, *model, steps=0)[0], means[0])
    assert_close(ops.mean_field(means, *model, steps=0), means)


@pytest.mark.parametrize("kinds", ["CB", "BC", "CC", "SS", "CD"])
def test_derivatives_are_those_of_one_hot_rows(backend, kinds):
    state, model, *_ = example(kinds, (3, 2), 4, 5)
    model, outer = model.map(torch.Tensor.requires_grad_), torch.randn(5)
    exact, tensors = model.double(), model.tensors()
    found = ops.energy(state, *model) + ops.free_energy(state[0], model.weights[0], model.layers)
    expected = oracle.energy(widened(state), exact) + oracle.free_energy(widened(state)[0], exact)

    def derivatives(energies):
        plain = torch.autograd.grad(energies, tensors, outer.to(energies), retain_graph=True)
        first = torch.autograd.grad(energies, tensors, outer.to(energies), create_graph=True)
        size = sum(x.square().sum() for x in first)
        return plain, first, torch.autograd.grad(size, tensors, materialize_grads=True)

    assert_close(derivatives(found), derivatives(expected), **CLOSE)


def test_transforms_and_the_compiler_give_eager_results():
    state, model, *_ = example("CS", (3, 2), 4, 5)

    def energy(weight, visible):
        return ops.free_energy(visible, weight, model.layers).sum()

    def sweeps(visible):
        return ops.gibbs((visible, None), *model, key=key()), ops.mean_field(
            (visible, None), *model, steps=1
        )

    weight = model.weights[0].requires_grad_()
    (expected,) = torch.autograd.grad(energy(weight, state[0]), weight)
    each = torch.func.vmap(torch.func.grad(energy), (None, 0))(weight.detach(), state[0])
    assert_close(each.sum(0), expected)
    compiled = torch.compile(
        lambda *x: (energy(*x), sweeps(x[1])), fullgraph=True, backend="aot_eager"
    )
    value, results = compiled(weight, state[0])
    assert_close(torch.autograd.grad(value, weight)[0], expected)
    assert_identical(results, sweeps(state[0]))


def test_narrow_indices_change_no_bit():
    state, model, *_ = example("CS", (5, 4), 3, 6)
    expected = ops.gibbs([state[0].int(), None], *model, key=key())
    assert_identical(ops.gibbs(state, *model, key=key()), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_the_gpu_kernels_pass_the_comparison_of_their_first_use(gpu_backend, name):
    with choice.force(gpu_backend(name)):
        assert_right(*example("CS", (3, 2), 7, 2, by_row=True))
    assert not dispatch.switched_off


CALLS = {
    "gibbs": lambda state, model: ops.gibbs(state, *model),
    "anneal": lambda state, model: ops.anneal(state, *model, base=model.layers, betas=[0, 1]),
    "mean_field": lambda state, model: ops.mean_field(state, *model, steps=1),
    "energy": lambda state, model: ops.energy(state, *model),
    "free_energy": lambda state, model: ops.free_energy(state[0], model.weights[0], model.layers),
}


@pytest.mark.parametrize("op", CALLS)
def test_an_index_out_of_range_is_named_with_its_place(backend, op):
    state, model, *_ = example("CB", (70, 2), 3, 4)
    for value in (3, -1, 2**32 + 1):
        state[0][2, 65] = value
        with pytest.raises(
            ValueError,
            match=rf"state\[0\] must hold indices from 0 to 2, but it has {value} at \[2, 65\]",
        ):
            CALLS[op](state, model)


@pytest.mark.parametrize("op", ["gibbs", "mean_field"])
@pytest.mark.parametrize(
    ("value", "text"),
    [
        (math.nan, r"not hold NaN, .* at \[1, 0\]"),
        (-math.inf, r"have a finite maximum .* at \[1\]"),
    ],
)
def test_a_site_without_a_distribution_is_named(backend, op, value, text):
    state, model, *_ = example("CB", (3, 2), 3, 4)
    model.layers[0].bias[1] = value
    with pytest.raises(ValueError, match=rf"layers\[0\].bias must {text}"):
        CALLS[op](state, model)


def test_a_spin_out_of_range_is_named_with_its_place(backend):
    state, model, *_ = example("SB", (3, 2), 0, 4)
    state[0][3, 1] = -1.5
    with pytest.raises(ValueError, match=r"lie in \[-1, 1\].* -1.5 at \[3, 1\]"):
        ops.gibbs(state, *model)


@pytest.mark.parametrize(
    ("change", "kind", "text"),
    [
        ({"visible": torch.zeros(4, 3)}, TypeError, "must hold integer indices"),
        ({"visible": torch.zeros(4, 12).long()}, ValueError, r"must have shape \(..., 3\)"),
        ({"bias": torch.zeros(3, 5)}, ValueError, r"must have shape \(..., sites, categories\)"),
        ({"bias": torch.zeros(12, 1)}, ValueError, "at least 2 categories"),
        ({"bias": 0.0}, TypeError, "bias must be a tensor"),
        ({"base": torch.zeros(6, 2)}, ValueError, "as many categories"),
        ({"clamp": torch.ones(12).bool()}, ValueError, r"clamp\[0\] must broadcast to shape"),
        ({"hidden": torch.ones(4, 2).bool()}, TypeError, r"state\[1\] has dtype torch.bool"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_arguments_that_do_not_fit_are_named(change, kind, text):
    good = {"visible": torch.zeros(4, 3).long(), "hidden": None, "clamp": None}
    x = good | {"bias": torch.zeros(3, 4), "base": torch.zeros(4)} | change
    layers, base = ([ops.Categorical(x[name]), ops.Spin(0.0)] for name in ("bias", "base"))
    options = {"base": base, "betas": torch.tensor([0.0, 1]), "clamp": [x["clamp"], None]}
    with pytest.raises(kind, match=text):
        ops.anneal((x["visible"], x["hidden"]), [torch.zeros(12, 2)], layers, **options)


def test_an_empty_batch_gives_empty_results(backend):
    state, model, *_ = example("CB", (3, 2), 3, 0)
    assert [x.shape for x in CALLS["gibbs"](state, model)] == [(0, 3), (0, 2)]
    assert CALLS["mean_field"](state, model)[0].shape == (0, 3, 3)
    assert CALLS["free_energy"](state, model).shape == (0,)
