import copy
import math

import oracle
import pytest
import torch
from oracle import assert_identical
from rbms import ALL_KINDS, DEEP_KINDS, defined, likelihood, tiny, two_clusters
from torch.testing import assert_close

import fastrbm

ENTROPY = math.log(2) - 12 * (0.05 * math.log(0.05) + 0.95 * math.log(0.95))


def randomise(machine, rows):
    for parameter in machine.parameters():
        parameter.detach().normal_()


def fit(model, data, **options):
    return fastrbm.fit(model, data, progress=False, **options)


@pytest.mark.parametrize("kind", DEEP_KINDS)
@pytest.mark.parametrize("upper", [(), (3,), (3, 2), (2, 2, 2)])
def test_a_pretrained_model_has_half_the_energy_of_its_rbms(kind, upper):
    model, seen = tiny(kind, upper=upper).double(), []
    data = torch.rand(9, model.n_visible).round().double()

    def train(machine, rows):
        randomise(machine, rows)
        seen.append(rows)

    machines = fastrbm.pretrain(model, data, train)
    for machine, below, above in zip(machines, seen, seen[1:], strict=False):
        assert_close(above, machine(below))
    state = [x.double() for x in oracle.random_state(defined(model), 20)]
    copies = 2 if upper and kind == "DBM" else 1
    assert_identical(seen[0], data.repeat(1, copies))
    doubled = [state[0].repeat(1, copies), *state[1:]]
    total = sum(oracle.energy(doubled[i : i + 2], defined(x)) for i, x in enumerate(machines))
    assert_close(oracle.energy(state, defined(model)), total / 2 if upper else total)


def test_a_fixed_variance_is_halved_for_the_rbm_and_stays_in_the_model():
    model = fastrbm.GaussianDBM([2, 3, 2], learn_variance=False)
    model.log_variance.fill_(1.0)
    first, _ = fastrbm.pretrain(model, torch.randn(9, 2), randomise)
    assert_close(first.log_variance.exp() * 2, model.log_variance.exp())
    assert model.log_variance.tolist() == [1, 1]


def test_pretraining_that_fails_or_is_refused_leaves_the_model_as_it_was():
    model = tiny("DBM")
    before = copy.deepcopy(model.state_dict())

    def interrupted(machine, rows):
        if machine.n_hidden == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fastrbm.pretrain(model, torch.ones(5, 4), interrupted)
    with pytest.raises(ValueError, match="gradient must be one of"):
        fit(model, torch.ones(5, 4), epochs=1, pretrain_epochs=1, gradient="natural")
    model.weights[1].requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        fit(model, torch.ones(5, 4), epochs=1, pretrain_epochs=1)
    assert_identical(model.state_dict(), before)
    with pytest.raises(ValueError, match="only to a deep model"):
        fit(tiny("RBM"), torch.ones(5, 4), epochs=1, pretrain_epochs=1)
    with pytest.raises(TypeError, match="must be a DBM"):
        fastrbm.pretrain(tiny("RBM"), torch.ones(5, 4), randomise)


def test_fit_pretrains_a_fresh_dbm_once_and_comes_near_the_source_with_every_layer_in_use():
    model, train, test = fastrbm.DBM([12, 6, 4, 3]), two_clusters(600), two_clusters(10_000)
    history = fit(model, train, epochs=10)
    assert [len(x.loss) for x in history.pretraining] == [10, 10, 10]
    assert likelihood(model, test) > -ENTROPY - 0.3
    assert model(test).std(0).min() > 0.3
    before = copy.deepcopy(model.state_dict())
    assert fit(model, train, epochs=0).pretraining == []
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (100, 1000)])
@pytest.mark.long
def test_a_gaussian_dbm_comes_near_the_source_in_any_units(scale, shift):
    def blobs(n_rows):
        return scale * (torch.randn(n_rows, 3) + 6 * (torch.rand(n_rows, 1) < 0.3)) + shift

    model = fastrbm.GaussianDBM([3, 4, 3])
    fit(model, blobs(1000), epochs=15)
    entropy = 0.611 + 1.5 * math.log(2 * math.pi * math.e * scale**2)
    assert likelihood(model, blobs(10_000)) > -entropy - 0.3


@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_without_pretraining_a_fresh_model_starts_as_the_best_independent_one(kind):
    data = (torch.rand(2000, 6) < torch.linspace(0.1, 0.9, 6)).float()
    units = torch.distributions.Bernoulli(data.mean(0))
    if kind == "GaussianDBM":
        data = 50 * data + 200
        units = torch.distributions.Normal(data.mean(0), data.std(0))
    model = getattr(fastrbm, kind)([6, 4, 3, 2])
    fit(model, data, epochs=0)
    assert likelihood(model, data) == pytest.approx(
        units.log_prob(data).sum(1).mean().item(), abs=0.01
    )


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.long
def test_the_papers_recipe_learns_and_repeats_from_a_generator(kind):
    data, results = two_clusters(256, noise=0.2), []
    data = data + 0.3 * torch.randn(data.shape) if "Gaussian" in kind else data
    sizes = [[12, 6, 3]] if kind in DEEP_KINDS else [12, 6]
    start = getattr(fastrbm, kind)(*sizes)
    options = {"gradient": "enhanced", "adaptive_rate": True, "batch_size": 32}
    options["sampler"] = fastrbm.ParallelTempering(4)
    for epochs in (0, 2, 2, 40):
        model, generator = copy.deepcopy(start), torch.Generator().manual_seed(1)
        history = fit(model, data, epochs=epochs, generator=generator, **options)
        results.append(model)
    assert_identical(results[1].state_dict(), results[2].state_dict())
    assert likelihood(model, data) > likelihood(results[0], data) + 0.7
    assert len(set(history.learning_rate)) > 1


@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_constant_columns_stay_finite_and_divergence_keeps_the_last_good_model(kind):
    data, model = two_clusters(64), getattr(fastrbm, kind)([12, 4, 3])
    data[:, 0], data[:, 1] = 0, 1
    fit(model, data.numpy(), epochs=5)
    assert math.isfinite(likelihood(model, data))
    with pytest.raises(RuntimeError, match=r"diverged at step \d"):
        fit(model, data, epochs=5, learning_rate=1e6)
    assert all(x.isfinite().all() for x in model.parameters())


def clusters(seed, n_columns, spread):
    """Return training rows, test rows, and the latter's score under independent units."""
    torch.manual_seed(seed)
    centres = spread * torch.randn(3, n_columns)
    rows = centres[torch.randint(3, (700,))] + torch.randn(700, n_columns)
    train, test = rows[:512], rows[512:]
    units = torch.distributions.Normal(train.mean(0), train.std(0))
    return train, test, units.log_prob(test).sum(1).mean().item()


@pytest.mark.long
def test_joint_training_improves_on_pretraining_with_well_separated_clusters():
    train, test, _ = clusters(2, 30, 10)
    model = fastrbm.GaussianDBM([30, 8, 4])
    fit(model, train, epochs=0, pretrain_epochs=10)
    pretrained = likelihood(model, test)
    fit(model, train, epochs=10)
    assert likelihood(model, test) > pretrained + 5


def test_the_enhanced_gradient_comes_near_gaussian_clusters():
    train, test, independent = clusters(1, 10, 3)
    model = fastrbm.GaussianRBM(10, 8)
    fit(model, train, epochs=10, gradient="enhanced")
    source = -math.log(3) - 5 * math.log(2 * math.pi * math.e)
    assert source - likelihood(model, test) < 0.25 * (source - independent)


@pytest.mark.parametrize("deep", [False, True])
def test_the_papers_recipe_beats_independent_units_on_well_separated_clusters(deep):
    train, test, independent = clusters(0, 30, 10)
    model = fastrbm.GaussianDBM([30, 8, 4]) if deep else fastrbm.GaussianRBM(30, 8)
    sampler = fastrbm.ParallelTempering(8)
    fit(model, train, epochs=5, sampler=sampler, gradient="enhanced", adaptive_rate=True)
    assert likelihood(model, test) > independent + 10


def test_pretraining_works_in_inference_mode():
    data, results = two_clusters(32), []
    for inference in (False, True):
        torch.manual_seed(0)
        model = fastrbm.DBM([12, 4, 3])
        with torch.inference_mode(inference):
            fastrbm.pretrain(model, data.clone(), lambda rbm, rows: fit(rbm, rows, epochs=1))
        results.append(model.state_dict())
    assert_identical(*results)


@pytest.mark.parametrize("kind", DEEP_KINDS)
def test_fit_with_a_generator_leaves_the_global_one_alone(kind):
    data, model = two_clusters(32), getattr(fastrbm, kind)([12, 4, 3])
    before = torch.get_rng_state()
    fit(model, data, epochs=1, generator=torch.Generator().manual_seed(1))
    assert torch.equal(torch.get_rng_state(), before)
