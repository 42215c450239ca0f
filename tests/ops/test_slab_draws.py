"""Spike-and-slab sweeps draw by draw, against float64 and the random words of their key."""

import math

import pytest
import slab_oracle
import torch
from layouts import among_junk, misaligned, transposed
from oracle import assert_identical, key
from slab_oracle import random_model
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import philox

each_form = pytest.mark.parametrize("modulated", [False, True], ids=["plain", "modulated"])


def assert_sweep(start, result, model, key, beta=1.0, clamp=None):
    """Check each draw from the values that it really read, so that no flip spreads.

    The margins are some float32 roundings of the largest sums that a unit could meet.
    """
    assert all(x.dtype == torch.float32 and x.is_contiguous() for x in result)
    (weight, units), (visible, spike, slab) = model.double(), (x.double() for x in result)
    start, modulation = start.double(), model.double().modulation()
    beta = torch.as_tensor(beta).double()[..., None]
    assert spike.shape == slab.shape == (*visible.shape[:-1], weight.shape[1])

    def noise(layer, x):
        words = philox.words(key, 0, layer, x.shape)
        return philox.normals(words, torch.float64)[..., : x.shape[-1]]

    def check(name, good):
        assert good.all(), f"the {name} are wrong at {(~good).nonzero()[:5].tolist()}"

    field, error = beta * (start @ weight), 1e-6 * (start.abs() @ weight.abs())
    k = (philox.words(key, 0, 1, spike.shape)[..., : spike.shape[-1]] >> 8).double()
    logits = slab_oracle.spike_logits(start, model.double(), beta)
    excess = logits - torch.log((k + 0.5) / (2**24 - k))
    margin = 1e-5 + error * (field.abs() + units.slab_mean.abs()) + 1e-6 * start**2 @ modulation
    check("spikes", ((spike == 1) & (excess > -margin)) | ((spike == 0) & (excess < margin)))

    # Near a radius of zero, Box and Muller's transform magnifies the word's rounding.
    def is_normal(x, mean, deviation, layer, error):
        return (x - mean - deviation * noise(layer, x)).abs() <= error + 1e-4 * deviation

    check("slabs", is_normal(slab, (field + units.slab_mean) * spike, 1, 2, error))
    precision = units.precision + beta * (spike @ modulation.T)
    mean = beta * ((spike * slab) @ weight.T) / precision
    error = 1e-6 * (1 + (spike * slab).abs() @ weight.abs().T) / precision
    good = is_normal(visible, mean, precision.rsqrt(), 0, error)
    check("visibles", good if clamp is None else torch.where(clamp, visible == start, good))


def checked_sweep(start, model, **options):
    result = ops.spike_slab_gibbs(start, *model, key=key(), **options)
    assert_sweep(start, result, model, key(), **options)
    return result


def checked_step(start, model, betas=(0.25, 0.75)):
    """Check one step of annealing: its weight comes from the start, and its sweep is at the end."""
    result, log_weights = ops.spike_slab_anneal(start, *model, betas=betas, key=key())
    assert_sweep(start, result, model, key(), betas[1])
    old, new = (slab_oracle.free_energy(start.double(), model.double(), x) for x in betas)
    close = {"rtol": 1e-5, "atol": 2e-6 * math.sqrt(sum(model.weight.shape))}
    assert_close(log_weights, (old - new).expand(result[0].shape[:-1]), **close)


@pytest.mark.parametrize(
    ("rows", "sizes", "modulated"),
    [
        (1, (1, 1), True),
        (1, (130, 67), False),
        (3, (17, 33), False),
        (64, (64, 128), True),
        (67, (65, 129), False),
        (67, (129, 65), True),
        (5, (270, 130), True),
    ],
    ids=str,
)
def test_ragged_sizes(backend, rows, sizes, modulated):
    model, start = random_model(*sizes, modulated=modulated), torch.randn(rows, sizes[0])
    checked_sweep(start, model)
    checked_step(start, model)


@each_form
def test_each_of_many_rows_has_its_own_beta_bias_and_clamp(backend, modulated):
    model, start = random_model(70, 9, modulated=modulated, rows=(1100,)), torch.randn(1100, 70)
    beta = (1.2 * torch.rand(1100) - 0.1).clamp(0, 1)
    checked_sweep(start, model, beta=beta, clamp=torch.rand(1100, 70) < 0.3)
    checked_step(start, model)


@pytest.mark.parametrize(
    ("batch", "start", "bias", "beta", "clamp"),
    [
        ((), (), (), (), (5,)),
        ((0,), (0,), (), (0,), ()),
        ((2, 0), (2, 1), (0,), (), (5,)),
        ((3,), (), (3,), (1,), (3, 1)),
        ((3,), (), (), (3,), ()),
        ((3,), (), (), (), (3, 5)),
        ((2, 3), (3,), (2, 1), (3,), (2, 1, 5)),
        ((2, 3, 4), (2, 1, 4), (3, 1), (2, 1, 4), (3, 1, 1)),
    ],
    ids=str,
)
def test_the_batch_may_come_from_any_argument(backend, batch, start, bias, beta, clamp):
    model, start = random_model(5, 3, rows=bias), torch.randn(*start, 5)
    result = checked_sweep(start, model, beta=torch.rand(beta), clamp=torch.rand(clamp) < 0.4)
    assert result[0].shape == (*batch, 5)
    checked_step(start, model)


def test_parameters_may_be_numbers_or_broadcast_over_units(backend):
    model, start = random_model(19, 21), torch.randn(4, 19)
    one = {"precision": torch.tensor(1.5), "slab_mean": torch.tensor([-0.5])}
    expanded = model.map(lambda x: x[..., :1].expand_as(x))
    checked_sweep(start[:, :1].expand(-1, 19), expanded.having(spike_bias=torch.randn(4, 1), **one))
    expected = checked_sweep(start, model.having(spike_bias=torch.tensor(1.0), **one), beta=0.5)
    numbers = model.having(precision=1.5, spike_bias=1, slab_mean=-0.5)
    assert_identical(ops.spike_slab_gibbs(start, *numbers, beta=0.5, key=key()), expected)


@pytest.mark.parametrize("layout", [among_junk, transposed, misaligned])
def test_any_strides(backend, layout):
    model, start = random_model(37, 21, rows=(3, 4)).map(layout), layout(torch.randn(3, 4, 37))
    options = {"beta": layout(torch.rand(3, 4)), "clamp": layout(torch.rand(3, 4, 37) < 0.3)}
    result = ops.spike_slab_gibbs(start, *model, key=layout(key()), **options)
    assert_sweep(start, result, model, key(), **options)
    checked_step(start, model, layout(torch.tensor([1.0, 0.5])))


def test_large_logits_decide_their_spikes_and_weigh_without_overflow(backend):
    model = random_model(9, 6).having(spike_bias=torch.tensor([-math.inf, -200, -30, 0, 0, 30]))
    checked_step(40 * torch.randn(8, 9), model.having(modulation=None))
    model.units.spike_bias[3] = math.inf
    _, spike, _ = checked_sweep(torch.randn(8, 9), model)
    assert spike[:, 3].all() and not spike[:, 0].any()


@pytest.mark.parametrize(("modulated", "offset"), [(True, 2**32 - 2), (False, -2)])
def test_adding_steps_to_the_key_continues_the_stream(backend, modulated, offset):
    model, state = random_model(70, 20, modulated=modulated), [torch.randn(5, 70)]
    options = {"beta": torch.rand(5), "clamp": torch.rand(70) < 0.3} if offset > 0 else {}
    whole = ops.spike_slab_gibbs(state[0], *model, steps=3, key=key(-3, offset), **options)
    for step in range(3):
        start, own = state[0], key(-3, offset + step)
        state = ops.spike_slab_gibbs(start, *model, key=own, **options)
        assert_sweep(start, state, model, own, **options)
    assert_identical(state, whole)


@each_form
def test_annealing_resumes(backend, modulated):
    model, start = random_model(19, 67, modulated=modulated), torch.randn(5, 19)
    betas = [0.0, 0.3, 1.0, 0.6]
    whole = ops.spike_slab_anneal(start, *model, betas=betas, key=key())
    state, first = ops.spike_slab_anneal(start, *model, betas=betas[:2], key=key())
    rest = ops.spike_slab_anneal(
        state[0], *model, betas=betas[1:], log_weights=first, key=key(offset=1)
    )
    assert_identical(rest[0], whole[0])
    assert_close(rest[1], whole[1], rtol=0, atol=1e-5)


def test_annealing_on_the_spot_is_gibbs_sampling_of_no_weight(backend):
    model, start = random_model(19, 21), torch.randn(4, 19)
    state, log_weights = ops.spike_slab_anneal(start, *model, betas=[0.5] * 3, key=key())
    assert_close(state, ops.spike_slab_gibbs(start, *model, beta=0.5, steps=2, key=key()))
    assert_close(log_weights, torch.zeros(4).double(), rtol=0, atol=1e-6)


@each_form
def test_several_sweeps_are_those_of_the_float64_reference(backend, modulated):
    model, start = random_model(37, 21, modulated=modulated), torch.randn(9, 37)
    betas = [0.0, 0.25, 0.5, 1.0]
    state, log_weights = ops.spike_slab_anneal(start, *model, betas=betas, key=key())
    with fastrbm.backend("reference"):
        exact = ops.spike_slab_anneal(start.double(), *model.double(), betas=betas, key=key())
    assert_close([*state, log_weights], [*exact[0], exact[1]], rtol=0, atol=1e-4, check_dtype=False)


def test_a_chain_does_not_depend_on_the_others(backend):
    model, start, kept = random_model(37, 21), torch.randn(70, 37), torch.arange(70) % 3 == 0
    expected, actual, few = (
        ops.spike_slab_gibbs(x, *model, steps=2, key=key())
        for x in (start, start.where(kept[:, None], 9.0), start[:3])
    )
    assert_identical([x[kept] for x in actual], [x[kept] for x in expected])
    assert_close(few, [x[:3] for x in expected])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_computed_in_float32(dtype):
    model, start = random_model(5, 3).map(lambda x: x.to(dtype)), torch.randn(4, 5).to(dtype)
    wide, path = (start.float(), *model.map(torch.Tensor.float)), {"betas": [0.3, 1], "key": key()}
    expected = [x.to(dtype) for x in ops.spike_slab_gibbs(*wide, steps=2, key=key())]
    assert_identical(ops.spike_slab_gibbs(start, *model, steps=2, key=key()), expected)
    state, log_weights = ops.spike_slab_anneal(*wide, **path)
    expected = [x.to(dtype) for x in state], log_weights
    assert_identical(ops.spike_slab_anneal(start, *model, **path), expected)
    assert_identical(ops.spike_slab_free_energy(start, *model), ops.spike_slab_free_energy(*wide))
