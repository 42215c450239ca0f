"""The ops under vmap, autocast, checkpointing, inference mode and on the meta device."""

import op_calls
import oracle
import pytest
import torch
from op_calls import example
from oracle import assert_identical, key, random_model, random_state
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fastrbm import ops

each_op = pytest.mark.parametrize("op", op_calls.LAYERED)
each_random_op = pytest.mark.parametrize("op", op_calls.SAMPLERS)


def stacked(results):
    return [torch.stack(entries) for entries in zip(*results, strict=True)]


@each_random_op
def test_vmap_equals_a_loop_over_keys_states_and_weights(backend, op):
    (visible, _), model = example("GB", 4, 3)
    weights, keys = torch.randn(3, 5, 3), torch.randint(99, (3, 2))

    def run(visible, weight, key):
        return op([visible, None], model._replace(weights=[weight]), key=key)

    expected = stacked(map(run, visible.unbind(1), weights, keys))
    assert_identical(func.vmap(run, in_dims=(1, 0, 0))(visible, weights, keys), expected)


def test_vmap_of_mean_field_equals_a_batch_and_asks_for_no_randomness(backend):
    state, model = example("GBB", 2, 4)
    mapped = func.vmap(lambda x: op_calls.mean_field(x, model))(state)
    assert_close(mapped, op_calls.mean_field(state, model))


def test_vmap_of_replica_exchange_equals_a_loop(backend):
    def run(state, log_ratio, parity, key):
        return ops.replica_exchange(state, log_ratio, parity=parity, key=key)

    given = torch.randn(2, 5, 9, 3), torch.randn(2, 4, 9), torch.arange(2), torch.eye(2).long()
    assert_identical(func.vmap(run)(*given), stacked(map(run, *given)))


@each_random_op
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_honours_its_randomness(op, randomness):
    state, model = example("GB", 4)
    run = func.vmap(lambda x: op([x, None], model, key=None)[0], randomness=randomness)
    first, second = run(state[0].expand(2, -1, -1))
    assert ((first == second) if randomness == "same" else (first != second)).all()


@each_random_op
def test_vmap_refuses_to_guess_the_randomness(op):
    state, model = example("GB", 4)
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(lambda x: op([x, None], model, key=None))(state[0])


@each_op
def test_vmap_over_no_entries_gives_empty_results(op):
    state, model = example("GB", 0, 4)
    assert_identical(func.vmap(lambda x: op(x, model))(state), op(state, model))


def contrastive_loss(weight, state, model, **options):
    model = model._replace(weights=[weight])
    samples = ops.gibbs(state, *model, **options)
    return (op_calls.free_energy(state, model)[0] - op_calls.free_energy(samples, model)[0]).sum()


def test_samples_are_constants_to_torch_func():
    state, model = example("GB", 4)
    weight, samples = model.weights[0], ops.gibbs(state, *model, key=key())

    def formula(weight):
        moved = model._replace(weights=[weight])
        return (oracle.free_energy(state[0], moved) - oracle.free_energy(samples[0], moved)).sum()

    def loss(weight):
        return contrastive_loss(weight, state, model, key=key())

    assert_close(func.grad(loss)(weight), func.grad(formula)(weight))
    assert_close(func.jvp(loss, (weight,), (weight,)), func.jvp(formula, (weight,), (weight,)))


@pytest.mark.parametrize("op", op_calls.SWEEPS)
def test_samples_carry_no_tangent_in_forward_mode(backend, op):
    state, model = example("GG", 4)
    with forward_ad.dual_level():
        duals = model.map(lambda x: forward_ad.make_dual(x, torch.ones_like(x)))
        assert all(forward_ad.unpack_dual(x).tangent is None for x in op(state, duals))


@each_op
def test_autocast_changes_no_result(backend, op):
    model = random_model("GB", (70, 33), scaled=True)
    state = random_state(model, 9)
    with torch.autocast("cpu", torch.bfloat16):
        actual = op(state, model)
    assert_identical(actual, op(state, model))


@pytest.mark.parametrize("op", op_calls.ENERGIES)
@pytest.mark.parametrize("create_graph", [False, True])
def test_autocast_changes_no_gradient(backend, op, create_graph):
    state, model = example("GB", 9)
    tensors = [x.requires_grad_() for x in (state[0], *model.tensors())]

    def gradients():
        return torch.autograd.grad(op(state, model)[0].sum(), tensors, create_graph=create_graph)

    with torch.autocast("cpu", torch.bfloat16):
        actual = gradients()
    assert_identical(actual, gradients())


@pytest.mark.parametrize("op", op_calls.ENERGIES)
def test_autocast_changes_no_gradient_under_torch_func(op):
    state, model = example("GB", 9)
    gradient = func.grad(lambda weight: op(state, model._replace(weights=[weight]))[0].sum())
    with torch.autocast("cpu", torch.bfloat16):
        actual = gradient(model.weights[0])
    assert_close(actual, gradient(model.weights[0]))


@each_op
def test_autocast_lets_half_precision_activations_meet_float32_weights(backend, op):
    state, model = example("GB", 4)
    state = [x.bfloat16() for x in state]
    with torch.autocast("cpu", torch.bfloat16):
        actual = op(state, model)
    assert_identical(actual, op([x.float() for x in state], model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_draws(backend, reentrant):
    state, model = example("GB", 4)
    plain, replayed = (model.weights[0].clone().requires_grad_() for _ in range(2))
    torch.manual_seed(1)
    contrastive_loss(plain, state, model).backward()
    torch.manual_seed(1)
    checkpoint(contrastive_loss, replayed, state, model, use_reentrant=reentrant).backward()
    assert_identical(replayed.grad, plain.grad)


@each_op
def test_inference_mode_changes_no_result(backend, op):
    state, model = example("GB", 4)
    model = model.map(torch.nn.Parameter)
    with torch.inference_mode():
        actual = op([x.clone() for x in state], model)
    assert_identical(actual, op(state, model))


@each_op
def test_meta_tensors_get_the_real_shapes_and_dtypes(op):
    state, model = example("GBB", 2, 1, rows=(4,))
    actual = op([x.to("meta") for x in state], model.map(lambda x: x.to("meta")))
    assert_identical(actual, [x.to("meta") for x in op(state, model)])


@pytest.mark.parametrize("op", op_calls.ENERGIES)
def test_meta_tensors_work_under_torch_func(op):
    state, model = example("GB", 4)
    state, model = [x.to("meta") for x in state], model.map(lambda x: x.to("meta"))
    assert_identical(func.vmap(lambda x: op(x, model))(state), op(state, model))


@each_op
def test_the_default_dtype_and_device_do_not_leak_in(backend, op):
    state, model = example("GB", 4)
    model.layers[1] = ops.Bernoulli(0.5)
    expected = op(state, model)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = op(state, model)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_identical(actual, expected)
