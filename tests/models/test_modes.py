"""Default samples, conditional means and log Z of clustered models, against their enumeration."""

import copy
import itertools
import math
import warnings
from functools import partial

import clustered
import pytest
import safetensors.torch
import torch
from clustered import KINDS, Mixture, by_hand, fitted
from oracle import Z_LIMIT, assert_identical
from torch.nn.functional import softplus
from torch.testing import assert_close

import fastrbm
from fastrbm.modes import enumeration, means, pilot, pool
from fastrbm.stack.stack import Stack

LIMIT = 0.03


@pytest.fixture
def no_enumeration(monkeypatch):
    monkeypatch.setattr(enumeration, "MODEL_COST", 0)
    monkeypatch.setattr(enumeration, "ROW_COST", 0)
    for name in ("draws_of_model", "every_state"):
        monkeypatch.setattr(enumeration, name, None)


@pytest.fixture
def annealing_only(no_enumeration, monkeypatch):
    monkeypatch.setattr(pool, "fit", lambda *_: None)


def share_error(case, n=4000):
    right = clustered.shares(case, Mixture(case.model).sample(40_000))
    return (clustered.shares(case, case.model.sample(n)) - right).abs().max().item()


def mean_error(case, n_rows=7):
    """The largest, in probabilities or else in standard deviations of the column."""
    model, law, rows = case.model, Mixture(case.model), case.rows[:n_rows]
    observed, unit = clustered.masks(rows), torch.ones(rows.shape[1])
    if "Categorical" in law.kind:
        found = means.of_rows(model.view(), model.given(rows, observed), 100, None)
        found = found.unflatten(1, (rows.shape[1], -1))
        assert_identical(model.impute(rows, observed), rows.where(observed, found.argmax(2)))
    else:
        found = model.impute(rows.masked_fill(~observed, math.nan))
        unit = (
            law.sample(4000).std(0) if clustered.is_real(law.kind) else unit + ("Spin" in law.kind)
        )
    return max(
        ((x[~seen] - law.conditional_mean(row, seen)).movedim(0, -1) / unit[~seen]).abs().max()
        for x, row, seen in zip(found, rows, observed, strict=True)
    ).item()


def sigmas(case, **options):
    with warnings.catch_warnings(action="ignore", category=fastrbm.AISWarning):
        estimate = fastrbm.ais(case.model, **options)
    assert estimate.stderr < 0.1
    return abs(estimate.log_z - Mixture(case.model).log_z) / estimate.stderr


@pytest.mark.slow
def test_a_family_of_clustered_models_is_right_without_enumeration(no_enumeration):
    builders = [fitted, fitted, partial(fitted, n_clusters=12), by_hand, by_hand]
    cases = [
        make(kind, 100 + 10 * i + j)
        for i, kind in enumerate(KINDS)
        for j, make in enumerate(builders)
    ]
    assert len(cases) == 45
    for case in cases[::2]:  # As in a file of version 1
        case.model.modes = None
    errors = torch.tensor([(share_error(x), mean_error(x), sigmas(x)) for x in cases])
    print(
        f"shares and means within {errors.amax(0)[:2]}; {(errors[:, 2] < 3).sum()} within 3 sigma"
    )
    assert errors[:, :2].max() < LIMIT
    assert (errors[:, 2] < 3).float().mean() >= 0.95


def wrapped_errors(base, rows, samples, impute):
    """Return the worst share and mean of a flow, or of a frame whose law is that of ``base``."""
    right = clustered.exact_rows(base, 100_000)
    unit = right.std(0) if not base.binary else torch.ones(base.n_visible)
    # The cells around far-apart samples are the clusters, and parts of them.
    centres = right[:1]
    for _ in range(5):
        furthest = torch.cdist(right[:200] / unit, centres / unit).amin(1).argmax()
        centres = torch.cat([centres, right[furthest][None]])
    found, wanted = (
        torch.cdist(x / unit, centres / unit).argmin(1).bincount(minlength=6) / len(x)
        for x in (samples, right)
    )
    rows, observed = rows[:7], clustered.masks(rows[:7])
    if base is base.machine:
        means = [*map(Mixture(base).conditional_mean, rows, observed)]
    else:
        observed = torch.arange(base.n_visible) < observed.sum(1, keepdim=True)
        means = [
            clustered.exact_rows(base, 100_000, row[seen]).mean(0)[~seen]
            for row, seen in zip(rows, observed, strict=True)
        ]
    filled = impute(rows.masked_fill(~observed, math.nan))
    errors = (filled[~observed] - torch.cat(means)) / unit.expand_as(rows)[~observed]
    return (found - wanted).abs().max().item(), errors.abs().max().item()


@pytest.mark.slow
@pytest.mark.parametrize("is_fitted", [True, False], ids=["fitted", "by hand"])
@pytest.mark.parametrize("kind", ["GaussianRBM", "SpikeSlabRBM"])
def test_clustered_flows_are_right_without_enumeration(kind, is_fitted, no_enumeration):
    model, rows = clustered.flow_case(kind, 300, is_fitted)
    errors = wrapped_errors(model, rows, model.sample(4000), model.impute)
    estimate = fastrbm.ais(model)
    miss = abs(estimate.log_z - Mixture(model.base).log_z) / estimate.stderr
    print(f"shares and means within {errors}; log Z within {miss:.1f} sigma")
    assert max(errors) < LIMIT and miss < 3 and estimate.stderr < 0.1


@pytest.mark.long
@pytest.mark.parametrize("is_fitted", [True, False], ids=["fitted", "by hand"])
@pytest.mark.parametrize(
    ("kind", "flow"),
    [("RBM", False), *itertools.product(["GaussianRBM", "SpikeSlabRBM"], [False, True])],
)
def test_clustered_sequences_are_right_without_enumeration(kind, flow, is_fitted, no_enumeration):
    model, x = clustered.recurrent_case(kind, 400, is_fitted, flow=flow)
    base, first = clustered.after(model, x[0, :1]), x[:1, :1]

    def impute(rows):
        return model.impute(torch.cat([first.expand(len(rows), 1, -1), rows[:, None]], 1))[:, 1]

    samples = model.generate(first.expand(3000, 1, -1), n_frames=1)[:, 0]
    errors = wrapped_errors(base, x[:, 1], samples, impute)

    # A frame that is missing between two others, by exact draws that the later one weighs.
    tried = x[:1].repeat(100_000, 1, 1)
    tried[:, 1] = clustered.exact_rows(base, len(tried))
    law = model.log_prob(tried, log_z=model.exact_log_z(tried))[:, 2].softmax(0).float()
    unit = 1 if base.binary else tried[:, 1].std(0)
    filled = model.impute(x[:1].index_fill(1, torch.tensor(1), math.nan))[0, 1]
    errors += (((filled - law @ tried[:, 1]) / unit).abs().max().item(),)

    estimate = model.ais(x)
    exact = [[clustered.after(model, y[:t]).machine for t in (1, 2)] for y in x]
    exact = torch.tensor([[Mixture(y).log_z for y in row] for row in exact], dtype=torch.float64)
    misses = (estimate.log_z[:, 1:] - exact).abs() / estimate.stderr[:, 1:]
    print(f"shares and means within {errors}; {(misses < 3).sum()} of 16 within 3 sigma")
    assert max(errors) < LIMIT and (misses < 3).sum() >= 15


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_fitted_model_is_right_by_annealing_alone(kind, annealing_only):
    case = fitted(kind, 200)
    assert sigmas(case) < Z_LIMIT and share_error(case) < LIMIT and mean_error(case) < LIMIT


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_right_by_a_pool(kind, no_enumeration, monkeypatch):
    monkeypatch.setattr(pilot, "trial", None)
    case = by_hand(kind, 1)
    assert share_error(case) < LIMIT and mean_error(case, 4) < LIMIT


def one_of_many(n):
    """Each hidden unit turns on a block of 20 visibles, and excludes the others."""
    model, blocks = (
        fastrbm.RBM(20 * n, n).requires_grad_(False),
        torch.eye(n).repeat_interleave(20, 0),
    )
    model.weight[:], model.visible_bias[:], model.hidden_bias[:] = 16 * blocks - 8, -4, -40
    return model, blocks


def test_thirty_clusters_are_all_found():
    model, blocks = one_of_many(30)
    assert (model.sample(900) @ blocks).argmax(1).bincount(minlength=30).min() >= 20
    exact = math.log(30) - 40 + softplus(model.weight[:, 0].double() - 4).sum()
    estimate = fastrbm.ais(model)
    assert abs(estimate.log_z - exact) < Z_LIMIT * estimate.stderr < 0.1
    assert abs(estimate.reverse_log_z - exact) < Z_LIMIT * estimate.reverse_stderr < 0.2
    rows = blocks.T.masked_fill(torch.arange(600) % 4 > 0, math.nan)
    assert_identical(model.impute(rows).round(), blocks.T)


def test_independent_blocks_keep_their_shares():
    model = fastrbm.RBM(240, 32).requires_grad_(False)
    model.weight.zero_()[:, :12] = torch.block_diag(*[torch.full((20, 1), 6.0)] * 12)
    model.visible_bias[:], model.hidden_bias[:12] = -3, math.log(4) - 60
    shares = (model.sample(4000).view(-1, 12, 20).mean(2) > 0.5).float().mean(0)
    assert (shares - 0.8).abs().max() < LIMIT
    assert (model.impute(torch.full((240,), math.nan)) - 0.772).abs().max() < LIMIT


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_right_by_annealing(kind, annealing_only):
    case = by_hand(kind, 1)
    assert len(case.centres) > 1
    assert share_error(case, 1000) < LIMIT and mean_error(case, 4) < LIMIT
    assert sigmas(case, n_steps=500) < Z_LIMIT


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_right_by_enumeration(kind):
    case = by_hand(kind, 1)
    assert share_error(case, 20_000) < 0.015 and mean_error(case) < 1e-4


def test_chains_alone_get_these_shares_wrong():
    case, sampler = by_hand("RBM", 1), fastrbm.Gibbs(100)
    rows = sampler.step(case.model, sampler.init(case.model, 2000))[0][0]
    right = clustered.shares(case, Mixture(case.model).sample(20_000))
    assert (clustered.shares(case, rows) - right).abs().max() > 0.1


def two_modes(share, n_hidden=1):
    """Nearly all off, or with this share nearly all on. Further hidden units do nothing."""
    model = fastrbm.RBM(30, n_hidden).requires_grad_(False)
    model.weight.zero_()[:, 0] = 6
    model.visible_bias.fill_(-3)
    model.hidden_bias[0] = math.log(share / (1 - share)) - 90
    return model


def share_on(rows):
    return (rows.float().mean(-1) > 0.5).float().mean().item()


@pytest.mark.parametrize("n_hidden", [1, 60])
@pytest.mark.parametrize(
    "options", [{}, {"steps": 3}, {"steps": 20, "sampler": fastrbm.ParallelTempering(3)}]
)
@pytest.mark.filterwarnings("ignore::fastrbm.TemperingWarning")
def test_steps_and_samplers_go_on_from_right_samples(options, n_hidden):
    assert share_on(two_modes(0.8, n_hidden).sample(3000, **options)) == pytest.approx(
        0.8, abs=LIMIT
    )


def test_a_few_samples_at_a_time_have_the_right_shares(annealing_only):
    model = two_modes(0.3)
    shares = [share_on(model.sample(1)) for _ in range(25)]
    assert 1 < sum(shares) < 16


def test_a_model_with_few_visibles_is_enumerated_over_those():
    model = fastrbm.CategoricalRBM(2, 40, n_categories=3).requires_grad_(False)
    model.weight.normal_(0, 0.3)
    every = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    found = (model.sample(40_000) @ torch.tensor([3, 1])).bincount(minlength=9) / 40_000
    assert_close(found, (-model.free_energy(every)).softmax(0), atol=0.01, rtol=0)


@pytest.mark.parametrize("n_hidden", [1, 60])
def test_imputation_weighs_the_modes_that_the_observed_values_leave_open(n_hidden):
    model, row = two_modes(0.6, n_hidden), torch.full((30,), math.nan)
    row[:2] = torch.tensor([1.0, 0.0])
    on = torch.tensor(3.0).sigmoid().item()
    assert_close(
        model.impute(row)[2:], torch.full((28,), 0.6 * on + 0.4 * (1 - on)), atol=0.01, rtol=0
    )
    assert share_on(model.impute(row.expand(500, 30), sample=True)) == pytest.approx(0.6, abs=0.09)
    assert abs(model.impute(row, mean_field=True)[5] - 0.5) > 0.4


def test_means_repeat_and_leave_the_global_generator_alone():
    model, rows = two_modes(0.6, 60), torch.tensor([[1.0, 0.0, *[math.nan] * 28], [1.0] * 30])
    before = torch.get_rng_state()
    assert_identical(model.impute(rows), model.impute(rows))
    assert_identical(torch.get_rng_state(), before)


def switching(n_hidden):
    """A frame is on with a chance that the frame before it decides."""
    model = fastrbm.Recurrent(two_modes(0.3, n_hidden), hidden_size=2).requires_grad_(False)
    model.rnn.weight_ih_l0.fill_(0.1), model.readout.weight.zero_()
    model.readout.weight[0] = 3
    return model


@pytest.mark.parametrize("n_hidden", [1, 14])
def test_frames_have_their_right_shares_means_and_log_z(n_hidden):
    model, prefix = switching(n_hidden), torch.zeros(1, 1, 30)
    prefix[..., :9] = 1
    both = torch.cat([prefix, torch.zeros(1, 1, 30)], 1).repeat(2, 1, 1)
    both[1, 1] = 1
    log_z = model.exact_log_z(both)
    # A mode's two extreme frames have the same share of it.
    share = model.log_prob(both, log_z=log_z)[:, 1].softmax(0)[1].item()
    assert 0.35 < share < 0.97
    assert share_on(model.generate(prefix.expand(600, 1, 30), n_frames=1)) == pytest.approx(
        share, abs=0.08
    )
    assert share_on(model.sample(600, n_frames=1, steps=2)) == pytest.approx(0.3, abs=0.08)
    estimate = model.ais(both, n_steps=100, n_chains=1000)
    assert_close(estimate.log_z, log_z, atol=LIMIT, rtol=0)
    assert_close(estimate.reverse_log_z, log_z, atol=LIMIT, rtol=0)
    both[:, 1] = math.nan
    assert model.impute(both)[0, 1].mean() == pytest.approx(0.047 + 0.905 * share, abs=0.01)


def test_a_flow_weighs_its_modes(annealing_only):
    base = fastrbm.GaussianRBM(2, 1).requires_grad_(False)
    base.weight[:, 0], base.hidden_bias[0] = torch.tensor([0.5, 12.0]), -73.0
    model, line = fastrbm.PIAF(base, hidden=[4]), torch.linspace(-10, 25, 2001)
    law = (-model.free_energy(torch.stack([torch.zeros_like(line), line], 1))).softmax(0).detach()
    mean, spread = law @ line, (law @ line**2 - (law @ line) ** 2).sqrt()
    assert spread > 2
    assert abs(model.impute(torch.tensor([0.0, math.nan]), steps=60)[1] - mean) < LIMIT * spread
    far = model.encode(model.sample(2000))[0][:, 1] > 6
    assert far.float().mean() == pytest.approx(1 / (1 + math.exp(0.875)), abs=LIMIT)


def test_a_fitted_model_remembers_hidden_states_and_its_file_keeps_them(tmp_path):
    model = fitted("DBM", 0).model
    assert model.modes.dtype == torch.bool and model.modes.shape[1] == model.sizes[1]
    assert model.state_dict().keys() == clustered.build("DBM", 3, 2).state_dict().keys()
    fastrbm.save(fastrbm.Scaled(model), path := tmp_path / "model")
    assert_identical(fastrbm.load(path).base.modes, model.modes)
    assert_identical(copy.deepcopy(model).modes, model.modes)
    assert len(safetensors.torch.load_file(path)) == len(model.state_dict()) + 3


def test_the_error_bar_of_spikes_and_slabs_is_honest():
    """Annealing this model was up to 8 standard errors low."""
    model = clustered.fitted("SpikeSlabRBM", 305).model
    exact, estimates = Mixture(model).log_z, [fastrbm.ais(model) for _ in range(6)]
    assert all(abs(x.log_z - exact) < 3 * x.stderr and x.stderr < 0.02 for x in estimates)


def test_the_memory_does_not_spell_out_the_training_rows():
    # With a stiff hidden unit for each visible one, a chain's hidden state stays a copy of its row.
    model, rows = fastrbm.RBM(100, 100), torch.rand(40, 100).round()
    with torch.no_grad():
        model.weight.copy_(30 * torch.eye(100))
        model.visible_bias.fill_(-15), model.hidden_bias.fill_(-15)
    assert_identical(model.sample(40, steps=100, data=rows), rows)
    fastrbm.fit(model, rows, epochs=0, progress=False)
    assert torch.cdist(model.modes.float(), rows, p=1).min() > 15
    for memory in (model.modes, None):  # So few rows add nothing, and take nothing away.
        model.modes = memory
        fastrbm.fit(model, rows[:9], epochs=0, progress=False)
        assert model.modes is None if memory is None else torch.equal(model.modes, memory)


def test_half_precision_and_autocast_are_taken():
    model = fastrbm.PIAF(fastrbm.GaussianRBM(2, 2), hidden=[4]).bfloat16()
    filled = model.impute(torch.tensor([0.5, math.nan]), steps=4, sample=True)
    assert filled.dtype == torch.bfloat16 and filled.isfinite().all()
    model = fastrbm.SpikeSlabRBM(6, 8)
    with torch.autocast("cpu"):
        estimate = fastrbm.ais(model, n_steps=20)
    assert abs(estimate.log_z - fastrbm.exact_log_z(model)) < Z_LIMIT * estimate.stderr


def test_the_memory_leads_to_a_mode_that_the_scouts_miss(monkeypatch):
    monkeypatch.setattr(Stack, "scattered_start", Stack.random_start)
    monkeypatch.setattr(pool, "fit", lambda *_: None)
    model = two_modes(0.8, 60)
    assert share_on(model.sample(500)) < 0.1
    model.modes = torch.ones(1, 60, dtype=torch.bool)
    assert share_on(model.sample(3000)) == pytest.approx(0.8, abs=LIMIT)


class Shifted(fastrbm.RBM):
    def layers(self):
        visible, hidden = super().layers()
        return fastrbm.ops.Bernoulli(visible.bias + 3), fastrbm.ops.Bernoulli(hidden.bias - 1)


def test_overridden_layers_reach_every_method():
    model, plain = Shifted(6, 3), fastrbm.RBM(6, 3).requires_grad_(False)
    plain.load_state_dict(model.state_dict())
    plain.visible_bias += 3
    plain.hidden_bias -= 1
    rows, observed = torch.rand(5, 6).round(), torch.arange(6) < 3
    for call in [
        fastrbm.exact_log_z,
        lambda x: fastrbm.ais(x, n_steps=10).log_z,
        lambda x: (x(rows), x.reconstruct(rows), x.free_energy(rows), x.sample(9, steps=2)),
        lambda x: (x.impute(rows, observed), x.impute(rows, observed, mean_field=True)),
    ]:
        assert_close(*((torch.manual_seed(0), call(x))[1] for x in (model, plain)))


def test_layers_may_change_the_hidden_kind_but_not_the_visibles_values():
    class Other(fastrbm.RBM):
        def layers(self):
            layers = [*super().layers()]
            layers[self.changed] = fastrbm.ops.Spin(layers[self.changed].bias)
            return layers

    model, plain = Other(3, 2), fastrbm.RBM(3, 2, hidden_units="spin")
    plain.load_state_dict(model.state_dict())
    model.changed = 1
    assert fastrbm.exact_log_z(model) == fastrbm.exact_log_z(plain)
    model.changed = 0
    with pytest.raises(TypeError, match=r"Other changes the values"):
        fastrbm.exact_log_z(model)
