import math

import pytest
import torch
from oracle import Z_LIMIT, assert_identical
from rbms import KINDS, exact, tiny

import fastrbm
from fastrbm.modes import pool

pytestmark = pytest.mark.filterwarnings("error::fastrbm.AISWarning")


@pytest.mark.parametrize(
    ("kind", "sizes"), [("RBM", (3, 6)), ("RBM", (6, 3)), ("RBM", (1, 1)), ("GaussianRBM", (2, 4))]
)
def test_exact_log_z_is_the_sum_over_all_states(kind, sizes):
    model = tiny(kind, *sizes, spread=0.5).double()
    assert fastrbm.exact_log_z(model) == pytest.approx(exact(model).log_z, abs=1e-6)


@pytest.mark.parametrize("sizes", [(14, 300), (300, 14)])
def test_exact_log_z_enumerates_the_smaller_layer_in_pieces(sizes):
    model = tiny("RBM", *sizes, spread=0.0)
    biases = torch.cat([model.visible_bias, model.hidden_bias]).double()
    assert fastrbm.exact_log_z(model) == pytest.approx(biases.exp().log1p().sum().item(), abs=1e-9)


def test_exact_log_z_refuses_what_it_cannot_sum():
    with pytest.raises(ValueError, match=r"2\^40 states.*fastrbm\.ais"):
        fastrbm.exact_log_z(fastrbm.GaussianRBM(2, 40))
    model = tiny("RBM")
    model.weight.data[0, 0] = math.nan
    with pytest.raises(ValueError, match="not all finite"):
        fastrbm.exact_log_z(model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("with_data", [False, True])
def test_both_directions_find_the_exact_log_z(kind, with_data, backend):
    model = tiny(kind, 10, 8, spread=0.4)
    data = model.sample(300, steps=50) if with_data else None
    estimate, log_z = fastrbm.ais(model, n_steps=100, data=data), fastrbm.exact_log_z(model)
    assert abs(estimate.log_z - log_z) < Z_LIMIT * estimate.stderr < 0.3
    assert abs(estimate.reverse_log_z - log_z) < Z_LIMIT * estimate.reverse_stderr < 0.3
    assert estimate.doubts == ()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_steps", [1, 2, 4])
def test_few_temperatures_and_many_chains_give_the_exact_ratio(kind, n_steps):
    model = tiny(kind, spread=0.5)
    estimate = fastrbm.ais(model, n_steps=n_steps, n_chains=200_000, reverse=False)
    assert abs(estimate.log_z - exact(model).log_z) < Z_LIMIT * estimate.stderr < 0.02
    assert estimate.reverse_log_z is None


def test_the_standard_error_is_the_spread_of_repeated_estimates():
    model = tiny("RBM", 10, 8)
    data = model.sample(300, steps=50)
    runs = [fastrbm.ais(model, n_steps=30, data=data, reverse=False) for _ in range(200)]
    log_z = fastrbm.exact_log_z(model)
    scores = torch.tensor([(run.log_z - log_z) / run.stderr for run in runs])
    # The standard deviation of 200 unit normals is 1 to within 0.05.
    assert abs(scores.std() - 1) < Z_LIMIT * 0.05


def test_the_summary_follows_from_the_log_weights():
    estimate = fastrbm.ais(tiny("RBM"), n_steps=5, n_chains=50, reverse=False)
    weights = estimate.log_weights.exp()
    assert weights.shape == (50,) and weights.dtype == torch.float64
    assert estimate.log_z == pytest.approx(estimate.base_log_z + weights.mean().log().item())
    assert estimate.ess == pytest.approx((weights.sum() ** 2 / weights.square().sum()).item())


def test_gaussian_visibles_far_from_the_origin_are_no_harder():
    model = tiny("GaussianRBM", 10, 8, spread=0.4)
    with torch.no_grad():
        model.visible_bias += 300
        model.hidden_bias -= 300 / model.log_variance.exp() @ model.weight
    estimate = fastrbm.ais(model, n_steps=200)
    assert abs(estimate.log_z - fastrbm.exact_log_z(model)) < Z_LIMIT * estimate.stderr < 0.3


def test_too_short_a_run_warns():
    with pytest.warns(fastrbm.AISWarning, match="effective sample size.*nats apart"):
        estimate = fastrbm.ais(tiny("RBM", 300, 300, spread=0.4), n_steps=1)
    assert estimate.ess < 10 and estimate.doubts


@pytest.mark.parametrize("bias", [-580.0, -600.0, -640.0])
@pytest.mark.parametrize("rows_on", [None, 0, 10, 100])
def test_the_estimate_covers_both_modes_wherever_the_data_lies(rows_on, bias):
    # Nearly all off, and nearly all on. Their odds are decided near β = 1, long after chains have
    # stopped crossing.
    model = fastrbm.RBM(200, 1).requires_grad_(False)
    model.weight.fill_(6.0), model.visible_bias.fill_(-3.0), model.hidden_bias.fill_(bias)
    data = (torch.arange(100) < (rows_on or 0))[:, None] ^ (torch.rand(100, 200) < 0.05)
    estimate = fastrbm.ais(model, n_steps=300, data=None if rows_on is None else data)
    log_z = fastrbm.exact_log_z(model)
    assert abs(estimate.log_z - log_z) < Z_LIMIT * estimate.stderr < 0.2
    assert abs(estimate.reverse_log_z - log_z) < 0.05


def test_a_narrow_mode_that_needs_many_hidden_units_at_once_is_found():
    model, signs = fastrbm.RBM(100, 16).requires_grad_(False), torch.randn(100).sign()
    model.weight[:] = signs[:, None]
    gain = torch.nn.functional.softplus(16 * signs).sum() - 100 * math.log(2)
    model.hidden_bias.fill_((20 - gain) / 16)
    estimate = fastrbm.ais(model, n_steps=300, data=torch.rand(500, 100).round())
    assert abs(estimate.log_z - fastrbm.exact_log_z(model)) < Z_LIMIT * estimate.stderr < 0.2


def blocks(n):
    """Independent blocks, each nearly all off or all on, give 2ⁿ modes."""
    model = fastrbm.RBM(20 * n, n).requires_grad_(False)
    model.weight[:] = torch.block_diag(*[torch.full((20, 1), 6.0)] * n)
    model.visible_bias.fill_(-3.0), model.hidden_bias.fill_(-60.0)
    return model


@pytest.mark.parametrize("n", [5, 10])
def test_many_modes_are_all_counted(n):
    estimate = fastrbm.ais(model := blocks(n), n_steps=300)
    assert abs(estimate.log_z - fastrbm.exact_log_z(model)) < Z_LIMIT * estimate.stderr < 0.3


def test_annealing_with_more_modes_than_bases_gives_a_warning(monkeypatch):
    monkeypatch.setattr(pool, "fit", lambda *_: None)
    with pytest.warns(fastrbm.AISWarning, match="where no forward one went"):
        fastrbm.ais(blocks(10), n_steps=300)


def test_a_handful_of_chains_is_called_too_few():
    with pytest.warns(fastrbm.AISWarning, match="10 chains are too few to judge the error"):
        fastrbm.ais(tiny("RBM"), n_steps=50, n_chains=10)


def test_a_generator_fixes_the_estimate():
    model = tiny("RBM")
    first, second = (
        fastrbm.ais(model, n_steps=50, generator=torch.Generator().manual_seed(3)) for _ in range(2)
    )
    assert_identical(first.log_weights, second.log_weights)
    assert first.reverse_log_z == second.reverse_log_z


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_steps": 0}, "n_steps must be at least 1"),
        ({"n_chains": 1}, "n_chains must be at least 2"),
        ({"data": torch.ones(3, 5)}, "data must have a column for each of the 4"),
        ({"data": torch.ones(0, 4)}, "data has no rows"),
        ({"data": torch.full((3, 4), 16)}, "runs from 16 to 16"),
    ],
)
def test_bad_arguments_to_ais_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fastrbm.ais(tiny("RBM"), **options)
