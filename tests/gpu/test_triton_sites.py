"""Triton's kernels for categorical layers: the shipped tiles, and bad indices."""

import math

import oracle
import pytest
import torch
from oracle import key, random_model, random_state, widened
from torch.testing import assert_close

import fastrbm
from fastrbm import ops
from fastrbm._backends import faults
from fastrbm._backends.triton import tiles

pytestmark = pytest.mark.kernels


def run(op, state, model, base, clamp):
    options = {"clamp": clamp, "key": key()}
    if op == "gibbs":
        return ops.gibbs(state, *model, **options)
    if op == "anneal":
        return ops.anneal(state, *model, base=base, betas=[0.25, 0.75], **options)
    if op == "mean_field":
        return ops.mean_field(state, *model, steps=2, clamp=clamp)
    rungs = [x.expand(2, -1, -1) for x in state]
    result = ops.tempered_gibbs(rungs, *model, base=base, betas=[0.5, 1], **options)
    return result.state, result.accepted


def assert_right(block, op, state, model, base, clamp):
    with fastrbm.backend("reference"):
        exact = widened(state), model.double(), oracle.Model([], base).double().layers
        expected = run(op, *exact, clamp)
    with block:
        actual = run(op, state, model, base, clamp)
    assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize(
    ("op", "tile"), [(op, x) for op, shipped in tiles.WITH_SITES.items() for x in shipped], ids=str
)
def test_each_shipped_tile(on_tile, op, tile):
    """There are two tiles of rows and of sites, and two chunks of categories."""
    kinds, sizes = ("CB", (17, 3)) if tile == tiles.NARROW else ("BC", (3, 2))
    model, base = random_model(kinds, sizes, q=9), oracle.random_layers(kinds, sizes, q=9)
    state = random_state(model, 3 if op == "tempered_gibbs" else 5)
    clamp = [torch.arange(size) % 3 == 1 for size in sizes]
    assert_right(on_tile(tile), op, state, model, base, clamp)


@pytest.mark.parametrize("op", tiles.WITH_SITES)
def test_odd_and_even_layers_both_gather_and_multiply(on_tile, op):
    kinds, sizes, options = "CCGSCCB", (2, 3, 4, 2, 3, 2, 3), {"q": 3, "rows": (4,)}
    model = random_model(kinds, sizes, scaled=True, **options)
    base, state = oracle.random_layers(kinds, sizes, **options), random_state(model, 4)
    clamp = [torch.rand(4, size) < 0.4 for size in sizes]
    # What an odd layer does not hold is never read.
    state[1] = state[1].where(clamp[1], 2**40)
    assert_right(on_tile(), op, state, model, base, clamp)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_rows_are_gathered_exactly(on_tile, dtype):
    model = random_model("CC", (5, 4), q=3, spread=1.0).map(lambda x: x.to(dtype))
    state = random_state(model, 50)
    with fastrbm.backend("reference"):
        expected = ops.gibbs(state, *model.double(), key=key())
    with on_tile():
        assert_close(ops.gibbs(state, *model, key=key()), expected)


def test_whole_chunks_of_categories_may_have_no_mass(on_tile):
    bias = torch.full((2, 25), -math.inf)
    bias[0, [9, 10]] = bias[1, [8, 16, 17, 24]] = 0
    model = [torch.zeros(50, 1)], [ops.Categorical(bias), ops.Bernoulli(0.0)]
    start = torch.zeros(16, 2, dtype=torch.int64), None
    with fastrbm.backend("reference"):
        expected = ops.gibbs(start, *model, key=key())
    with on_tile(tiles.NARROW):
        assert_close(ops.gibbs(start, *model, key=key()), expected)
        assert_close(ops.mean_field(start, *model, steps=1)[0][3], bias.softmax(-1))


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("op", tiles.WITH_SITES)
@pytest.mark.parametrize("layer", [0, 1], ids=["start", "held"])
def test_a_bad_index_spoils_its_chain_and_is_named_later(on_tile, device, monkeypatch, op, layer):
    if device.type != "cpu":
        pytest.skip("the ferry to a device waits for each call")
    monkeypatch.setattr(faults, "_records", {})
    model = random_model("CC", (3, 2))
    state, clamp = random_state(model, 2), [None, torch.tensor([True, False])]
    state[layer][1, 0] = 2**32 + 1
    with on_tile(), monkeypatch.context() as patch:
        patch.setattr(faults, "_take", lambda device: None)  # The call has not finished.
        result = run(op, state, model, model.layers, clamp)
    visible = result[0] if op in ("gibbs", "mean_field") else result[0][0]
    spoiled = visible.isnan().all(-1) if op == "mean_field" else visible == -1
    assert spoiled[..., 1, :].all() and not spoiled[..., 0, :].any()
    with pytest.raises(ValueError, match=rf"An earlier fastrbm call.*state\[{layer}\] must"):
        faults.raise_reported(device)
