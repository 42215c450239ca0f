"""RBMs with other hidden units than bits, with masks, and with L1 penalties."""

import copy

import clustered
import pytest
import torch
from torch.testing import assert_close

import fastrbm
from fastrbm._ranks import ALONE
from fastrbm.models.hidden import HIDDEN_UNITS
from fastrbm.training import input_jumps
from fastrbm.training.hidden_scale import HiddenScale
from fastrbm.training.sparsity import PenaliseStack

OTHERS = [x for x in HIDDEN_UNITS if x != "bernoulli"]
REAL = [name for name, x in HIDDEN_UNITS.items() if x.sides]


def sites(n_hidden=4, **options):
    return fastrbm.CategoricalRBM(6, n_hidden, n_categories=3, **options)


def paired(n):
    """Return rows whose last three sites mostly copy the first three."""
    first = torch.randint(3, (n, 3))
    return torch.cat([first, first.where(torch.rand(n, 3) < 0.8, torch.randint(3, (n, 3)))], 1)


def fit(model, rows, **options):
    options = {"epochs": 3, "sampler": fastrbm.Gibbs(2), "progress": False} | options
    return fastrbm.fit(model, rows, **options)


def log_probs(model, rows):
    return model.log_prob(rows, log_z=fastrbm.exact_log_z(model))


def randomised(model):
    for x in model.parameters():
        x.detach().normal_(0, 0.4)
    return model


@pytest.mark.parametrize("kind", OTHERS)
def test_fit_comes_near_the_true_likelihood_at_a_variance_of_1(kind):
    model, rows, held = sites(8, hidden_units=kind), paired(3000), paired(3000)
    fit(model, rows, epochs=10, jump=False)
    best = 3 * (
        torch.tensor([0.8 + 0.2 / 3, 0.2 / 3, 0.2 / 3]).xlogy(torch.tensor([13, 1, 1]) / 45).sum()
    )
    assert log_probs(model, held).mean() > best - 0.35  # Independent sites are 1.84 nats short.
    if kind in REAL:
        hidden = model.stack().draw(1, [held, None], None)[1]
        assert_close(hidden.var(0), torch.ones(8), rtol=0, atol=0.15)


@pytest.mark.parametrize("kind", REAL)
def test_rescaling_the_hidden_units_changes_no_probability(kind):
    model, rows = randomised(sites(hidden_units=kind).double()), paired(50)
    before, weight = log_probs(model, rows), model.weight.detach().clone()
    (rule,) = HiddenScale.of(model, ALONE, None)
    with torch.no_grad():
        rule.enter(fastrbm.Phases((rows,), (rows,)), ())
        rule.leave(())
    assert (model.weight != weight).all()
    assert_close(log_probs(model, rows), before)


@pytest.mark.parametrize("kind", OTHERS)
def test_jumps_keep_the_models_law_whatever_the_batch(kind):
    model = randomised(fastrbm.SpinRBM(4, 3, hidden_units=kind)).requires_grad_(False)
    stack, every = model.view(), torch.cartesian_prod(*[torch.tensor([-1.0, 1])] * 4)
    found, chances = [], log_probs(model, every).exp()
    for _ in range(150):
        chains = stack.start(every[torch.multinomial(chances, 100, replacement=True)])
        odd, _ = input_jumps.jump(stack, chains, [torch.ones(300, 4)], None, 8, None)
        found.append(stack.start_from_odd(odd, None)[0].mean(0))
    found = torch.stack(found)
    assert ((found.mean(0) - chances @ every).abs() < 4 * found.std(0) / len(found) ** 0.5).all()


@pytest.mark.parametrize("kind", OTHERS)
def test_a_saved_model_gives_clusters_their_shares(kind, tmp_path):
    torch.manual_seed(2)
    centres, rows = clustered.clusters("RBM", 640, 3)
    fit(model := fastrbm.RBM(rows.shape[1], 8, hidden_units=kind), rows, epochs=16)
    fastrbm.save(model, tmp_path / "model")
    loaded = fastrbm.load(tmp_path / "model")
    assert_close((loaded.state_dict(), loaded.modes), (model.state_dict(), model.modes))
    shares = (
        torch.cdist(x, centres).argmin(1).bincount(minlength=3) / len(x)
        for x in (loaded.sample(4000), rows)
    )
    assert_close(*shares, rtol=0, atol=0.035)


def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    mask = torch.rand(6, 4) < 0.6
    models = [sites(hidden_units="drelu", mask=mask)]
    models, rows = [*models, copy.deepcopy(models[0])], paired(100)

    def run(model, stop, **options):
        callbacks = [lambda _, history: len(history.loss) == stop]
        generator = torch.Generator().manual_seed(0)
        fit(model, rows, l1_squared=0.1, callbacks=callbacks, generator=generator, **options)

    run(models[0], 0)
    for stop in (1, 0):
        run(models[1], stop, checkpoint=tmp_path / "run")
    assert_close(*(x.state_dict() for x in models), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"l1 is 0\.0, and here 0\.5"):
        run(models[1], 0, checkpoint=tmp_path / "run", l1=0.5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fastrbm.RBM(3, 2, hidden_units="dReLU"), "hidden_units must be"),
        (lambda: fastrbm.GaussianRBM(3, 2, hidden_units="drelu"), "could make Z infinite"),
        (lambda: fastrbm.PIAF(fastrbm.GaussianRBM(3, 2, hidden_units="spin")), "must have bern"),
        (
            lambda: fastrbm.Recurrent(fastrbm.RBM(3, 2, hidden_units="drelu"), hidden_size=2),
            "must have bern",
        ),
        (lambda: sites(mask=torch.ones(4, 6)), r"shape \(6, 4\) or \(18, 4\), not \(4, 6\)"),
        (lambda: sites(mask=torch.full((6, 4), 0.5)), "only true and false"),
        (lambda: fit(sites(), paired(9), l1=-1), "l1 must be"),
        (lambda: fit(fastrbm.SpikeSlabRBM(3, 2), torch.randn(9, 3), l1=1), "do not apply"),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


MASKED = {
    "sites": lambda mask: (sites(mask=mask, hidden_units="drelu"), paired(100)),
    "letters": lambda _: (sites(mask=torch.rand(18, 4) < 0.6), paired(100)),
    "spins": lambda mask: (fastrbm.SpinRBM(6, 4, mask=mask.numpy()), torch.randn(100, 6).sign()),
    "real": lambda mask: (fastrbm.GaussianRBM(6, 4, mask=mask.int()), 3 + torch.randn(100, 6)),
}


@pytest.mark.parametrize("kind", MASKED)
@pytest.mark.parametrize(
    "options",
    [
        {"l1": 0.01, "weight_decay": 0.01},
        {"gradient": "enhanced", "adaptive_rate": True},
        {"sampler": fastrbm.TrajectoryTempering()},
    ],
    ids=lambda x: next(iter(x)),
)
def test_masked_weights_stay_exactly_zero(kind, options, tmp_path):
    model, rows = MASKED[kind](torch.rand(6, 4) < 0.6)
    fit(model, rows, epochs=1, **options)
    fastrbm.save(model, tmp_path / "model")
    loaded = fastrbm.load(tmp_path / "model")
    assert torch.equal(loaded.weight != 0, model.mask) and torch.equal(loaded.mask, model.mask)


@pytest.mark.parametrize("wrap", [fastrbm.PIAF, lambda x: fastrbm.Recurrent(x, hidden_size=3)])
def test_a_mask_holds_behind_a_network(wrap):
    model = wrap(base := fastrbm.GaussianRBM(6, 4, mask=torch.rand(6, 4) < 0.6))
    fit(model, torch.randn(*[8, 5] if hasattr(model, "readout") else [40], 6), l1=0.01)
    assert torch.equal(base.weight != 0, base.mask)


def test_a_masked_weight_has_no_effect_and_no_gradient():
    model, rows = randomised(sites(mask=torch.rand(18, 4) < 0.8)), paired(20)
    plain = sites()
    plain.load_state_dict(model.state_dict(), strict=False)
    plain.weight.detach().mul_(model.mask)
    model.free_energy(rows).sum().backward()
    assert not model.weight.grad[~model.mask].any()
    model.fix_gauge()
    assert_close(log_probs(model, rows), log_probs(plain, rows))


def test_the_penalties_have_the_published_gradients_in_the_zero_sum_gauge():
    model = randomised(sites())
    model.fix_gauge()
    weight = model.weight.detach().clone()
    model.weight.detach().add_(torch.randn(6, 4).repeat_interleave(3, 0))
    PenaliseStack(model, None, 0.3, 0.7, 0).enter(None, [model.weight])
    wanted = (weight.sign() * (0.3 + 0.7 * weight.abs().mean(0))).view(6, 3, 4)
    assert_close(model.weight.grad.view(6, 3, 4), wanted - wanted.mean(1, keepdim=True))


@pytest.mark.parametrize("penalty", [{"l1": 0.02}, {"l1_squared": 0.2}], ids=str)
def test_a_penalty_ties_each_hidden_unit_to_one_pair_of_sites(penalty):
    model = sites(6, hidden_units="drelu")
    fit(model, paired(2000), epochs=12, jump=False, **penalty)
    norms = model.weight.detach().view(2, 3, 3, 6).abs().sum((0, 2))
    assert norms.amax(0).sum() > 0.9 * norms.sum() > 5
