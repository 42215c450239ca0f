"""Machines with categorical visibles and with spins, against enumeration of every state."""

import itertools

import oracle
import pytest
import torch
from oracle import FALSE_ALARM, Enumeration
from torch.testing import assert_close

import fastrbm

KINDS = {
    "categorical": lambda n, *sizes, q=3: fastrbm.CategoricalRBM(n, sizes[0], n_categories=q),
    "deep categorical": lambda *sizes, q=3: fastrbm.CategoricalDBM(sizes, n_categories=q),
    "spin": lambda n, *sizes, q=0: fastrbm.SpinRBM(n, sizes[0]),
    "deep spin": lambda *sizes, q=0: fastrbm.SpinDBM(sizes),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def random_machine(kind, *sizes, **options):
    model = KINDS[kind](*sizes, **options)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.8)
    return model.requires_grad_(False)


def enumerated(model):
    return Enumeration(oracle.Model(model.tensors().weights, model.layers()))


def every_row(model):
    values = range(model.n_categories) if model.domain.categories else (-1, 1)
    return torch.tensor(list(itertools.product(values, repeat=model.n_visible)))


def exact_law(model):
    """Return the probability of each of `every_row`."""
    exact = enumerated(model)
    same = (exact.state[0][:, 0] == every_row(model)[:, None]).all(-1)
    return same.double() @ exact.law.sum(1)


def likelihood(model, rows):
    score = model.elbo if hasattr(model, "elbo") else model.log_prob
    return score(rows, log_z=fastrbm.exact_log_z(model))


def clusters(kind, n, sites=8, q=4):
    """Return noisy copies of two rows, and the nats of the source and of independent sites."""
    q = 2 if "spin" in kind else q
    laws = torch.full((2, sites, q), 0.1 / (q - 1))
    laws[0, :, 0] = laws[1, :, 1] = 0.9
    rows = torch.distributions.Categorical(laws[torch.randint(2, (n,))]).sample()
    chances = laws[:, torch.arange(sites), rows]
    nats = chances.prod(-1).mean(0).log().mean(), chances.mean(0).log().sum(-1).mean()
    return 2 * rows - 1 if "spin" in kind else rows, *nats


@each_kind
@pytest.mark.parametrize("sizes", [(3, 2, 1), (2, 7, 1)], ids=["few hiddens", "few visibles"])
def test_log_z_and_likelihoods_are_exact(kind, sizes):
    model = random_machine(kind, *sizes)
    log_z, rows = enumerated(model).log_z, every_row(model)
    assert fastrbm.exact_log_z(model) == pytest.approx(log_z, abs=1e-9)
    estimate = fastrbm.ais(model, n_steps=200, data=model.sample(500, steps=30))
    assert abs(estimate.log_z - log_z) < 5 * estimate.stderr < 0.2
    gaps = exact_law(model).log() - likelihood(model, rows.numpy())
    assert gaps.min() > -1e-5 and gaps.max() < (1 if "deep" in kind else 1e-5)


def test_300_categories_wrap_in_no_dtype():
    model = random_machine("categorical", 1, 2, q=300)
    assert_close(
        likelihood(model, every_row(model)).exp().double(), exact_law(model), rtol=1e-5, atol=0
    )
    model.visible_bias[0, 299] = 100
    assert model.bfloat16().sample(4, steps=1, data=[[299]]).tolist() == [[299]] * 4
    loss = fastrbm.ContrastiveLoss(model.requires_grad_(), fastrbm.Gibbs())
    loss(torch.tensor([[297]])).backward()
    assert model.visible_bias.grad[0, 296:].tolist() == [0, -1, 0, 1]


@each_kind
@pytest.mark.parametrize("base", [None, "centred", "cho"])
def test_samplers_reach_the_exact_law(kind, base):
    model = random_machine(kind, 2, 2, 1)
    sampler = fastrbm.ParallelTempering(2, base=base) if base else fastrbm.Gibbs()
    state, _ = sampler.step(model, sampler.init(model, 5000), repeats=30)
    assert enumerated(model).p_value(sampler.joint(state)) > FALSE_ALARM
    assert enumerated(random_machine(kind, 2, 2, 1)).p_value(sampler.joint(state)) < FALSE_ALARM


@each_kind
def test_gaps_are_filled_from_the_conditional_law(kind):
    model, observed = random_machine(kind, 3, 2, 1), torch.tensor([True, False, True])
    rows, law = every_row(model), exact_law(model)
    fits = (rows[:, observed] == 1).all(1)
    given = torch.tensor([1, torch.nan, 1])
    drawn = model.impute(given.expand(8000, -1), observed, sample=True, steps=20)
    assert (drawn[:, observed] == 1).all()
    hits = (drawn[:, 1, None] == rows[fits, 1]).double()
    assert oracle.z_score(hits, law[fits] / law[fits].sum()).abs().max() < oracle.Z_LIMIT
    best, means = model.impute(given, observed)[1], model.reconstruct(drawn[:2])
    if model.domain.categories:
        assert best == law[fits].argmax() and means.shape == (2, 3, 3)
        assert_close(means.sum(-1), torch.ones(2, 3))
    else:
        assert abs(best - drawn[:, 1].mean()) < 0.1
    if "deep" in kind:
        bound = model.elbo(given, log_z=fastrbm.exact_log_z(model), observed=observed)
        assert -1e-5 < law[fits].sum().log() - bound < 0.3


def test_features_and_their_derivatives_are_those_of_one_hot_rows():
    model = random_machine("categorical", 4, 3).double().requires_grad_()
    rows = torch.randint(3, (2, 5, 4))

    def derivatives(features):
        (first,) = torch.autograd.grad(features.square().sum(), model.weight, create_graph=True)
        return features, first, torch.autograd.grad(first.square().sum(), model.weight)

    dense = oracle.one_hot(model.layers()[0], rows) @ model.weight + model.hidden_bias
    assert_close(derivatives(model(rows.float())), derivatives(dense.sigmoid()))


@pytest.mark.parametrize("kind", ["categorical", "deep categorical"])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_fixing_the_gauge_changes_no_probability(kind, frozen):
    model = random_machine(kind, 3, 2, 2).requires_grad_()
    (weight, *_), biases, _ = model.tensors()
    if frozen is not None:
        biases[frozen].requires_grad_(False)
    before = exact_law(model)
    model.fix_gauge()
    assert_close(exact_law(model), before, rtol=1e-5, atol=0)
    assert (biases[0].sum(1).abs().max() < 1e-6) == (frozen != 0)
    assert (weight.view(3, 3, 2).sum(1).abs().max() < 1e-6) == (frozen != 1)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        (
            "categorical",
            {
                "gradient": "enhanced",
                "adaptive_rate": True,
                "sampler": fastrbm.ParallelTempering(3),
            },
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "recipe" if x else "default",
)
def test_fit_learns_two_clusters_and_survives_a_file(kind, options, tmp_path):
    (rows, source, independent), model = clusters(kind, 1024), KINDS[kind](8, 3, 2, q=4)
    epochs = 16 if options else 4  # SGD leaves small weights more slowly than Adam does.
    fastrbm.fit(model, rows.to(torch.int8), epochs=epochs, batch_size=64, progress=False, **options)
    assert likelihood(model, rows).mean() > 0.7 * source + 0.3 * independent
    if model.domain.categories:
        (weight, *_), (bias, *_), _ = model.tensors()
        assert max(weight.view(8, 4, -1).sum(1).abs().max(), bias.sum(1).abs().max()) < 1e-5
    fastrbm.save(fastrbm.Scaled(model, columns=list("abcdefgh")), path := tmp_path / "model")
    loaded = fastrbm.load(path)
    assert torch.equal(likelihood(loaded.base, rows), likelihood(model, rows))
    assert loaded.sample(2, steps=1, data=rows).is_floating_point() == ("spin" in kind)


@pytest.mark.parametrize("kind", ["categorical", "spin"])
def test_a_fresh_model_starts_at_the_weighted_frequencies(kind):
    rows, model = (
        torch.tensor([[1, 1], [1, -1 if kind == "spin" else 2]]).repeat(500, 1),
        KINDS[kind](2, 2),
    )
    weights = torch.tensor([1.0, 3.0]).repeat(500)
    fastrbm.fit(model, rows, epochs=0, sample_weight=weights, progress=False)
    assert_close(likelihood(model, rows[:2]).exp(), torch.tensor([0.25, 0.75]), rtol=0, atol=0.005)


def test_persistent_indices_follow_the_model_to_another_dtype():
    loss = fastrbm.ContrastiveLoss(KINDS["categorical"](3, 2), fastrbm.ParallelTempering(2))
    for dtype in (torch.float32, torch.float32, torch.float64):
        loss.to(dtype)(torch.ones(4, 3))
        assert [x.dtype for x in loss.chains["chains"]] == [torch.int64, dtype]


@pytest.mark.parametrize(
    ("kind", "value"),
    [("categorical", 3), ("categorical", -1), ("deep categorical", 0.5), ("spin", 0)],
)
def test_a_value_that_is_no_state_is_named_with_its_place(kind, value):
    model, rows = KINDS[kind](3, 2, 2), torch.ones(40, 3)
    rows[37, 2] = value
    calls = [
        lambda: fastrbm.fit(model, rows, epochs=1),
        lambda: likelihood(model, rows),
        lambda: model.sample(2, steps=1, data=rows),
        lambda: model.impute(rows, torch.tensor(True)),
        *([lambda: model(rows)] if model.domain.categories else []),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=f"row 37, column 2 is {float(value)}"):
            call()


def test_what_cannot_hold_categories_says_so():
    model = KINDS["categorical"](3, 2)
    with pytest.raises(ValueError, match="n_categories must be at least 2"):
        fastrbm.CategoricalRBM(3, 2, n_categories=1)
    with pytest.raises(ValueError, match="takes no location and no scale"):
        fastrbm.Scaled(model, scale=2)
    with pytest.raises(TypeError, match="not CategoricalRBM"):
        fastrbm.Recurrent(model, hidden_size=2)
