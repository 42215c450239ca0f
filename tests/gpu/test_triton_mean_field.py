"""Triton's mean field sums once over what is held."""

import oracle
import pytest
import torch
from oracle import random_model, random_state, widened
from torch.testing import assert_close

from fastrbm import ops
from fastrbm._backends import dispatch
from fastrbm._backends.triton import tiles

pytestmark = pytest.mark.kernels

ROWS, DEPTH = 3, 16


@pytest.fixture(autouse=True)
def small_tiles(on_tile):
    with on_tile(tiles.Tile(16, 64, DEPTH, warps=4, stages=1, strip=64)):
        yield


def mask(name, columns):
    place = (torch.arange(columns) + 0.5) / columns
    return {
        "front": place < 0.4,
        "back": place > 0.55,
        "ends": (place < 0.4) | (place > 0.75),
        "middle": (place > 0.2) & (place < 0.8),
        "all": torch.tensor(True),
        "none": place < 0,
        "by row": (place < torch.tensor([[0.8], [0.4], [1]])) | (place > 0.85),
    }[name]


@pytest.mark.parametrize("held", ["front", "back", "ends", "middle", "all", "none", "by row"])
@pytest.mark.parametrize(
    ("kinds", "sizes", "layer", "indexed"),
    [
        ("GB", (57, 5), 0, False),
        ("BSB", (3, 57, 2), 1, False),
        ("CB", (11, 5), 0, True),
        ("BC", (3, 11), 1, True),
        ("CC", (11, 2), 0, False),
    ],
    ids=["even", "odd", "even indices", "odd indices", "probabilities"],
)
def test_the_means_are_those_of_float64(kinds, sizes, layer, indexed, held):
    model = random_model(kinds, sizes, scaled=True, q=5)
    state = random_state(model, ROWS, fractional=True)
    if kinds[layer] == "C" and not indexed:
        state[layer] = torch.randn(ROWS, sizes[layer], 5).softmax(-1)
    clamp = [mask(held, size) if i == layer else None for i, size in enumerate(sizes)]
    means = ops.mean_field(state, *model, steps=2, clamp=clamp)
    exact = oracle.mean_field([x.flatten(1) for x in widened(state)], model.double(), clamp, 2)
    assert_close([x.flatten(1).double() for x in means], exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("held", "free_tiles"), [("none", 4), ("front", 3), ("back", 2), ("ends", 2), ("all", 0)]
)
@pytest.mark.parametrize(("kinds", "columns"), [("BB", 57), ("CB", 19)])
def test_a_further_step_multiplies_only_the_free_span(
    device, monkeypatch, kinds, columns, held, free_tiles
):
    if device.type != "cpu":
        pytest.skip("needs the interpreter")
    from triton.runtime.interpreter import interpreter_builder as builder

    products, dot, counts = [], builder.create_dot, []
    monkeypatch.setattr(builder, "create_dot", lambda *x: products.append(1) or dot(*x))
    # With one term, each tile of inputs is one product.
    monkeypatch.setattr(dispatch, "allowed_terms", lambda: 1)
    model = random_model(kinds, (columns, 5))
    for steps in (2, 3):
        products.clear()
        clamp = [mask(held, columns), None]
        ops.mean_field(random_state(model, ROWS), *model, steps=steps, clamp=clamp)
        counts.append(len(products))
    # The visibles are one tile, with one product unless all are held.
    assert counts[1] - counts[0] == free_tiles + (held != "all")
