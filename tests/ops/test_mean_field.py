"""Mean field against its bound, the exact likelihood and float64."""

import math

import oracle
import pytest
import torch
from instruction_sets import each_set
from oracle import Enumeration, assert_identical, bound, random_model, random_state, widened
from torch.testing import assert_close

import fastrbm
from fastrbm import ops

SIZES = (150, 67, 128, 17, 1)


@pytest.mark.parametrize("held", ["nothing", "visibles", "some of each row"])
@pytest.mark.parametrize("kinds", ["BB", "GB", "BBBB", "GGGBB", "DDB", "RRB"])
def test_the_means_are_those_of_float64(backend, kinds, held):
    sizes, varied = SIZES[: len(kinds)], held == "some of each row"
    model = random_model(kinds, sizes, scaled=varied, rows=(37,) * varied)
    start = random_state(model, 37, fractional=held != "visibles")
    clamp = [torch.rand(37, size) < 0.3 if varied else None for size in sizes]
    if held == "visibles":
        clamp[0] = torch.tensor(True)
    means = ops.mean_field(start, *model, steps=2, clamp=clamp)
    exact = oracle.mean_field(widened(start), model.double(), clamp, 2)
    assert_close(widened(means), exact, rtol=1e-5, atol=1e-5)
    for x, given, mask in zip(means, start, clamp, strict=True):
        assert mask is None or torch.equal(x * mask, given * mask)


@each_set
def test_every_width_of_a_ragged_tile(instruction_set):
    for width in range(1, 65):
        model = random_model("BBB", (64 + width, width, 130))
        start = random_state(model, 59, fractional=True)
        with fastrbm.backend("cpu", instruction_set=instruction_set):
            means = ops.mean_field(start, *model, steps=3)
        exact = oracle.mean_field(widened(start), model.double(), [None] * 3, 3)
        assert_close(widened(means), exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kinds", ["BB", "BBBB", "GBB", "GGB"])
def test_no_half_sweep_lowers_the_bound_and_it_stays_below_the_exact_likelihood(backend, kinds):
    """Each row has its own visibles missing: none, the first, the second, or both."""
    model = random_model(kinds, (2, 1 if kinds == "GGB" else 3, 2, 2)[: len(kinds)], scaled=True)
    observed = torch.tensor([[True, True], [False, True], [True, False], [False, False]])
    clamp = [observed] + [None] * (len(kinds) - 1)
    state = random_state(model, 4, fractional=True)
    exact = [
        Enumeration(model, [x[row] for x in state], [observed[row], *clamp[1:]]).log_z
        for row in range(4)
    ]
    bounds = [bound(state, model, clamp)]
    for _ in range(3):
        means = ops.mean_field(state, *model, steps=1, clamp=clamp)
        state[1::2] = means[1::2]
        bounds += [bound(state, model, clamp), bound(means, model, clamp)]
        state = list(means)
    # Rounding a mean that is at its best costs only the square of the error.
    assert (torch.stack(bounds).diff(dim=0) > -1e-10).all()
    assert (bounds[-1] > bounds[0] + 1e-3).all()
    # The quadrature is good to 1e-6.
    gaps = torch.tensor(exact, dtype=torch.float64) - bounds[-1]
    assert (gaps > -1e-6).all() and (gaps < 0.5).all()


@pytest.mark.parametrize("kinds", ["BB", "GB", "BG"])
def test_two_layers_with_every_visible_held_are_exact_in_one_sweep(backend, kinds):
    model = random_model(kinds, (3, 2), scaled=True)
    start, clamp = random_state(model), [torch.ones(3, dtype=torch.bool), None]
    means = ops.mean_field([start[0], None], *model, steps=1, clamp=clamp)
    exact = Enumeration(model, start, clamp)
    expected = (exact.law[..., None] * exact.state[1]).sum((0, 1))
    assert_close(means[1].double(), expected, rtol=0, atol=1e-5)
    assert bound(means, model, clamp).item() == pytest.approx(exact.log_z, abs=1e-5)


def test_the_means_settle_where_the_bound_is_flat(backend):
    model = random_model("GBBB", (5, 4, 3, 2), scaled=True, spread=0.2)
    clamp = [torch.rand(6, 5) < 0.5, None, None, None]
    means = ops.mean_field(random_state(model, 6), *model, steps=10, clamp=clamp)
    means = [x.requires_grad_() for x in widened(means)]
    visible, *hidden = torch.autograd.grad(bound(means, model, clamp).sum(), means)
    assert torch.cat([visible * ~clamp[0], *hidden], -1).abs().max() < 1e-4
    assert visible[clamp[0]].abs().max() > 0.1


@pytest.mark.parametrize("observed", [True, [True, False] * 35], ids=["all", "some"])
def test_a_resumed_run_equals_one_call(backend, observed):
    model, clamp = random_model("GBB", (70, 33, 9)), [torch.tensor(observed), None, None]
    start = random_state(model, 11)
    first = ops.mean_field(start, *model, steps=1, clamp=clamp)
    assert_close(
        ops.mean_field(first, *model, steps=2, clamp=clamp),
        ops.mean_field(start, *model, steps=3, clamp=clamp),
    )


@pytest.mark.parametrize("size", [200.0, 1e38, math.inf])
def test_extreme_biases_give_means_that_can_start_another_call(backend, size):
    wanted = [torch.rand(units).round() for units in (70, 30)]
    layers = [ops.Bernoulli((2 * x - 1) * size) for x in wanted]
    means = ops.mean_field([torch.ones(70), None], [torch.randn(70, 30)], layers, steps=2)
    assert all(((x >= 0) & (x <= 1)).all() for x in means)
    assert_close(means, wanted, rtol=0, atol=1e-30)


@pytest.mark.parametrize("width", [16, 23])
@pytest.mark.parametrize("rows", [3, 7, 23, 64, 65, 131])
def test_a_narrow_layer_between_long_ones(width, rows):
    model = random_model("BBB", (600, width, 530))
    state, clamp = random_state(model, rows, fractional=True), [torch.tensor(True), None, None]
    expected = oracle.mean_field(oracle.widened(state), model.double(), clamp, 2)
    found = ops.mean_field(state, *model, clamp=clamp, steps=2)
    assert_close(list(found), list(expected), rtol=0, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("row", [0, 15, 16, 39])
def test_a_bad_mean_is_found_in_any_long_row(row):
    model = random_model("BB", (600, 5))
    state = random_state(model, 40, fractional=True)
    state[0][row, -1] = 1.5
    with pytest.raises(ValueError, match="state"):
        ops.mean_field(state, *model, steps=1)


def test_no_random_number_is_drawn():
    model = random_model("GB", (3, 2))
    state = random_state(model)
    before = torch.get_rng_state()
    ops.mean_field(state, *model, steps=1)
    assert_identical(torch.get_rng_state(), before)


@each_set
@pytest.mark.parametrize("held", ["nothing", "visibles", "some of each row"])
@pytest.mark.parametrize("kinds", ["BBBB", "GBGB"])
def test_wide_layers_that_relay_a_few_rows(instruction_set, kinds, held):
    sizes, varied = (330, 700, 256, 449), held == "some of each row"
    for rows in (1, 3, 8):
        model = random_model(kinds, sizes, scaled=varied, rows=(rows,) * varied)
        start = random_state(model, rows, fractional=True)
        clamp = [torch.rand(rows, size) < 0.3 if varied else None for size in sizes]
        if held == "visibles":
            clamp[0] = torch.tensor(True)
        with fastrbm.backend("cpu", instruction_set=instruction_set):
            means = ops.mean_field(start, *model, steps=2, clamp=clamp)
            first = ops.mean_field(start, *model, steps=1, clamp=clamp)
            assert_identical(ops.mean_field(first, *model, steps=1, clamp=clamp), means)
        exact = oracle.mean_field(widened(start), model.double(), clamp, 2)
        assert_close(widened(means), exact, rtol=1e-5, atol=1e-5)


@each_set
@pytest.mark.parametrize("width", [1, 4, 5, 8, 15, 16, 17, 32, 33])
def test_a_lone_row_between_long_and_short_layers(instruction_set, width):
    model = random_model("BBBB", (600, width, 512, width))
    start = random_state(model, 1, fractional=True)
    with fastrbm.backend("cpu", instruction_set=instruction_set):
        means = ops.mean_field(start, *model, steps=3)
    exact = oracle.mean_field(widened(start), model.double(), [None] * 4, 3)
    assert_close(widened(means), exact, rtol=1e-5, atol=1e-5)


@each_set
def test_a_lone_row_over_ragged_layers(instruction_set):
    model = random_model("BGB", (71, 133, 203))
    start = random_state(model, 1, fractional=True)
    clamp = [None, torch.arange(133) < 64, None]
    with fastrbm.backend("cpu", instruction_set=instruction_set):
        means = ops.mean_field(start, *model, steps=2, clamp=clamp)
    exact = oracle.mean_field(widened(start), model.double(), clamp, 2)
    assert_close(widened(means), exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("sizes", "rows"), [((320, 320), 2), ((320, 64), 1)])
@pytest.mark.parametrize("layer", [0, 1])
def test_a_nan_bias_among_a_few_rows_is_refused(sizes, rows, layer):
    model = random_model("BB", sizes)
    model.layers[layer].bias[-1] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        ops.mean_field([torch.rand(rows, size) for size in sizes], *model, steps=1)


@each_set
def test_rows_that_outgrow_the_cache_have_the_bits_of_fewer(instruction_set):
    model = random_model("BB", (2700, 40))
    start = random_state(model, 400, fractional=True)
    with fastrbm.backend("cpu", instruction_set=instruction_set):
        means = ops.mean_field(start, *model, steps=1)
        few = ops.mean_field([x[-90:] for x in start], *model, steps=1)
    assert_identical([x[-90:] for x in means], few)
