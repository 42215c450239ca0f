"""The CPU kernel for jumps against their definition in torch."""

import math
from unittest import mock

import pytest
import torch
from instruction_sets import each_set
from oracle import FALSE_ALARM, assert_identical, key
from rbms import exact, tiny

import fastrbm
from fastrbm._backends import jumps as steps
from fastrbm._backends.marginals import OddLayers
from fastrbm.ops._jumps import jump
from fastrbm.stack.stack import Stack
from fastrbm.training import jumps

KINDS = "RBM", "GaussianRBM", "SpinRBM"


def example(kind, shape, n_rows, n_chains, strength=1.0):
    model = getattr(fastrbm, kind)(*shape).requires_grad_(False)
    for x in model.parameters():
        x.normal_()
    model.weight *= strength / math.sqrt(max(shape))
    return model.view(), *(model.sample(n, steps=1) for n in (n_rows, n_chains))


def assert_agree(view, data, chains):
    """Return the last jump's hidden states, after a few in which the scouts carry on."""
    scouts = None
    for seed in range(3):
        call = view.weights, view.layers, [data], [chains], scouts, jumps.POOL
        with mock.patch.object(steps, "jump", side_effect=AssertionError("not by the kernel")):
            found = jump(*call, key=key(seed))
        with fastrbm.backend("reference"):
            assert_identical(found, jump(*call, key=key(seed)))
        scouts = found[1]
    return found[0]


@each_set
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "n_rows", "n_chains", "strength"),
    [
        ((1, 1), 1, 1, 1),
        ((16, 16), 17, 128, 3),
        ((37, 65), 50, 7, 1),
        ((1100, 3), 5, 49, 5),
        ((5, 130), 3, 20, 5),
        ((20, 9), 9, 30, 1000),
    ],
    ids=str,
)
def test_the_kernel_makes_the_same_jumps(instruction_set, kind, shape, n_rows, n_chains, strength):
    with fastrbm.backend("cpu", instruction_set=instruction_set):
        assert_agree(*example(kind, shape, n_rows, n_chains, strength))


@pytest.mark.parametrize("kind", KINDS)
def test_strides_and_threads_change_nothing(kind, set_threads):
    view, data, chains = example(kind, (130, 67), 40, 100)
    wanted = assert_agree(view, data, chains)
    set_threads(3)
    turned = Stack([view.weights[0].T.contiguous().T], view.layers)
    gapped = torch.stack([chains, chains], -1)[..., 1]
    assert torch.equal(assert_agree(turned, data.T.contiguous().T, gapped), wanted)


def test_units_with_a_bias_of_minus_infinity_stay_off():
    view, data, chains = example("RBM", (9, 6), 10, 200)
    view.layers[0].bias[0] = view.layers[1].bias[2] = -math.inf
    for way in ("cpu", "reference"):
        with fastrbm.backend(way):
            (visible, hidden), _ = jumps.jump(view, (chains,), (data,), None, None)
        assert not visible[:, 0].any() and not hidden[:, 2].any() and hidden.any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("pool", "n_calls", "n_chains"), [(1, 2000, 1), (200_000, 1, 10_000)])
def test_the_kernel_keeps_the_models_law(kind, pool, n_calls, n_chains, monkeypatch):
    monkeypatch.setattr(jumps, "POOL", pool)
    monkeypatch.delattr(steps, "jump")
    model = tiny(kind, 2, 3)
    law, view, data = exact(model), model.view(), (torch.ones(20, 2),)
    starts = law.sample(n_calls * n_chains)[0].float().split(n_chains)
    moved = [jumps.jump(view, (chains,), data, None, None)[0] for chains in starts]
    assert law.p_value([torch.cat(layer) for layer in zip(*moved, strict=True)]) > FALSE_ALARM


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_weight_that_is_not_finite_is_named(kind, value):
    model = getattr(fastrbm, kind)(6, 4)
    batch = model.sample(20, steps=1)
    model.weight.data[0, 0] = value
    with pytest.raises(ValueError, match=r"weights\[0\] must (be finite|not hold NaN)"):
        fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(2), jump=True)(batch)


def test_what_the_kernel_cannot_take_goes_to_torch():
    view, data, chains = example("RBM", (6, 4), 5, 8)
    for rows, scouts in ((data.double(), None), (data, torch.ones(steps.SCOUTS, 4))):
        with mock.patch.object(steps, "jump", wraps=steps.jump) as in_torch:
            assert jumps.jump(view, (chains,), (rows,), scouts, None)[0][0].shape == (8, 6)
        assert in_torch.called


@pytest.mark.parametrize("kind", ["GaussianRBM", "CategoricalRBM", "SpinDBM"])
def test_the_odd_layers_have_the_law_of_their_stack(kind):
    options = {"n_categories": 3} if kind == "CategoricalRBM" else {}
    model = getattr(fastrbm, kind)(*([[5, 3, 4, 2]] if "DBM" in kind else (5, 3)), **options)
    for x in model.requires_grad_(False).parameters():
        x.normal_()
    view = model.view()
    own, sides = OddLayers(view.weights, view.units()), view.sides(torch.float64)
    state = [torch.rand(9, size).round().double() for size in view.sizes]
    hidden, settled = torch.cat(state[1::2], 1), sides.means(1, sides.means(0, state))
    torch.testing.assert_close(own.log_mass(hidden), sides.log_mass(1, state))
    torch.testing.assert_close(own.settled(hidden), torch.cat(settled[1::2], 1))
