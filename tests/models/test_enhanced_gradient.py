import copy
import math

import oracle
import pytest
import torch
from rbms import ALL_KINDS, defined, exact_log_mass, parts, tiny
from torch.testing import assert_close

import fastrbm
from fastrbm import AdaptiveRate, EnhancedGradient, Gibbs, Phases
from fastrbm.training import trust


class Given:
    """A sampler whose samples are always these."""

    def __init__(self, state):
        self.state = tuple(state)

    def init(self, *arguments, **options):
        return self.state

    def step(self, model, state, **options):
        return state, None

    visible, joint = Gibbs.visible, Gibbs.joint


def setting(kind):
    """Return a model, a batch, and samples of every layer."""
    model = tiny(kind, 5, spread=0.5).double()
    draws = (oracle.random_state(defined(model), n) for n in (20, 13))
    (batch, *_), samples = ([x.double() for x in state] for state in draws)
    return model, batch, samples


def stepped(model, batch, samples, *, enhanced=True, weight_decay=0.1):
    model = copy.deepcopy(model)
    loss, sgd = (
        fastrbm.ContrastiveLoss(model, Given(samples)),
        torch.optim.SGD(model.parameters(), 0.3),
    )
    loss(batch).backward()
    if enhanced:
        EnhancedGradient(model, sgd, weight_decay=weight_decay).step(loss.phases)
        assert all(x.grad is None for x in model.parameters())
    else:
        sgd.step()
    return model


@torch.no_grad()
def relabelled(model, layer, changed):
    """Flip some binary units of a layer, or shift some Gaussian ones by 3."""
    model = copy.deepcopy(model)
    weights, biases = parts(model)
    if layer == 0 and hasattr(model, "log_variance"):
        biases[0] -= 3 * changed
        biases[1] += 3 * changed / model.log_variance.exp() @ weights[0]
        return model, lambda x: x - 3 * changed
    joins = [(weights[layer], biases[layer + 1])] if layer < len(weights) else []
    for weight, bias in joins + ([(weights[layer - 1].T, biases[layer - 1])] if layer else []):
        bias += weight[changed].sum(0)
        weight[changed] *= -1
    biases[layer][changed] *= -1
    return model, lambda x: torch.where(changed, 1 - x, x)


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("enhanced", [True, False])
def test_only_the_enhanced_step_commutes_with_flips_and_shifts(kind, enhanced):
    model, batch, samples = setting(kind)
    for layer, x in enumerate(samples):
        changed = torch.arange(x.shape[1]) % 2 == 0
        other, relabel = relabelled(model, layer, changed)
        other_samples = [relabel(x) if i == layer else x for i, x in enumerate(samples)]
        other_batch = batch if layer else relabel(batch)
        first = stepped(other, other_batch, other_samples, enhanced=enhanced)
        second, _ = relabelled(stepped(model, batch, samples, enhanced=enhanced), layer, changed)
        pairs = zip(first.parameters(), second.parameters(), strict=True)
        difference = max((x - y).abs().max() for x, y in pairs)
        assert difference < 1e-12 if enhanced else difference > 1e-3


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_step_is_the_papers(kind):
    model, batch, samples = setting(kind)
    definition = defined(model).map(torch.Tensor.detach)
    data = [*model.mean_field(batch, steps=100)] if "DBM" in kind else [batch, None]
    for state in data, samples:
        for i in range(1, len(state), 2):
            state[i] = (oracle.tilt(i, state, definition) + definition.layers[i].bias).sigmoid()
    if "Gaussian" in kind:
        model.log_variance.requires_grad_(False)
    weights, biases = parts(stepped(model, batch, samples))
    if "Gaussian" in kind:
        data[0], samples[0] = (x / model.log_variance.exp() for x in (batch, samples[0]))

    def covariance(state, i):
        return (state[i] - state[i].mean(0)).T @ state[i + 1] / len(state[i])

    centres = [(x.mean(0) + y.mean(0)) / 2 for x, y in zip(data, samples, strict=True)]
    ascents = [x.mean(0) - y.mean(0) for x, y in zip(data, samples, strict=True)]
    for i, weight in enumerate(definition.weights):
        ascent = covariance(data, i) - covariance(samples, i) - 0.1 * weight
        assert_close(weights[i], weight + 0.3 * ascent)
        ascents[i] = ascents[i] - ascent @ centres[i + 1]
        ascents[i + 1] = ascents[i + 1] - centres[i] @ ascent
    assert_close(biases, [x + 0.3 * y for x, y in zip(parts(model)[1], ascents, strict=True)])


def test_weighted_chains_count_as_repeated_ones_and_frozen_parameters_stay():
    model, batch, samples = setting("GaussianDBM")
    model.biases[2].requires_grad_(False)
    counts, results = torch.arange(1, 14), []
    for phases in (
        Phases(model.mean_field(batch), samples, counts.double().log()),
        Phases(model.mean_field(batch), [x.repeat_interleave(counts, 0) for x in samples]),
    ):
        moved = copy.deepcopy(model)
        moved.free_energy(batch).mean().backward()
        sgd = torch.optim.SGD(moved.parameters(), 0.3)
        EnhancedGradient(moved, sgd, trust_limit=math.inf).step(phases)
        assert torch.equal(moved.biases[2], model.biases[2])
        results.append(moved.state_dict())
    assert_close(*results)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_parameters_outside_the_optimiser_count_as_frozen(kind):
    model, batch, samples = setting(kind)
    for name, start in model.named_parameters():
        frozen, moved = copy.deepcopy(model), copy.deepcopy(model)
        frozen.get_parameter(name).requires_grad_(False)
        loss, outside = fastrbm.ContrastiveLoss(moved, Given(samples)), moved.get_parameter(name)
        loss(batch).backward()
        gradient = outside.grad.clone()
        sgd = torch.optim.SGD([x for x in moved.parameters() if x is not outside], 0.3)
        EnhancedGradient(moved, sgd, weight_decay=0.1).step(loss.phases)
        assert torch.equal(outside, start) and torch.equal(outside.grad, gradient)
        assert_close(moved.state_dict(), stepped(frozen, batch, samples).state_dict())


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_autocast_does_not_change_the_step(kind):
    start, results = tiny(kind), []
    for enabled in (False, True):
        torch.manual_seed(0)
        model = copy.deepcopy(start)
        loss = fastrbm.ContrastiveLoss(model, Gibbs())
        loss(torch.rand(8, model.n_visible).round()).backward()
        with torch.autocast("cpu", enabled=enabled):
            EnhancedGradient(model, torch.optim.SGD(model.parameters(), 0.3)).step(loss.phases)
        results.append(model.state_dict())
    oracle.assert_identical(*results)


def test_zero_grad_clears_the_gradients():
    model = tiny("DBM")
    enhanced = EnhancedGradient(model, torch.optim.SGD(model.parameters(), 0.3))
    fastrbm.ContrastiveLoss(model, Gibbs())(torch.ones(3, 4)).backward()
    enhanced.zero_grad(set_to_none=False)
    assert not any(x.grad.any() for x in model.parameters())
    enhanced.zero_grad()
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_the_trust_region_shortens_only_a_step_that_passes_its_limit(kind):
    model, batch, samples = setting(kind)
    phases = Phases(model.data_state(batch), samples)
    direction = [1e-4 * torch.randn_like(x) for x in model.parameters()]

    def energies(model):
        return torch.cat([model.state_energy(x) for x in (phases.data, phases.model)]).detach()

    def spread_within(limit):
        moved = copy.deepcopy(model)
        with trust.region(moved, phases, energies(model), limit):
            for x, step in zip(moved.parameters(), direction, strict=True):
                x.detach().add_(step)
        return (energies(moved) - energies(model)).std().item()

    full = spread_within(1e9)
    assert spread_within(1.01 * full) == full
    assert spread_within(0.1 * full) == pytest.approx(0.1 * full, rel=0.01)


def adaptive_step(model, batch, sampler, n_chains, rate, *, enhanced, **options):
    model = copy.deepcopy(model)
    loss = fastrbm.ContrastiveLoss(model, sampler, n_chains=n_chains)
    sgd = torch.optim.SGD(model.parameters(), rate)
    torch.manual_seed(1)
    loss(batch).backward()
    optimiser = EnhancedGradient(model, sgd, trust_limit=math.inf) if enhanced else sgd
    if not options:
        optimiser.step(*[loss.phases] * enhanced)
        return model
    options |= {} if enhanced else {"trust_limit": math.inf}
    used = AdaptiveRate(model, optimiser, **options).step(loss.phases, batch)
    assert sgd.param_groups[0]["lr"] == used
    return model, used


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("enhanced", [True, False])
def test_the_adaptive_rate_picks_the_step_with_the_best_exact_likelihood(kind, enhanced):
    model = tiny(kind, 2, 2, upper=(2,), spread=0.4)
    if "Gaussian" in kind:
        model.log_variance.requires_grad_(False)
    batch = torch.tensor([[1.0, 0], [1, 1], [0, 1], [1, 1]])
    call, picks = (model, batch, Gibbs(10), 20_000), set()

    def exact_likelihood(model):
        masses = [exact_log_mass(model, row)[0] for row in batch]
        return sum(masses) / len(masses) - fastrbm.exact_log_z(model)

    for rate in (0.01, 0.1, 6 if "Gaussian" not in kind else 2):
        steps = {f: adaptive_step(*call, f * rate, enhanced=enhanced) for f in (0.5, 1, 1.5)}
        best = max(steps, key=lambda factor: exact_likelihood(steps[factor]))
        moved, used = adaptive_step(*call, rate, enhanced=enhanced, upper_bound=99, change=0.5)
        assert used == pytest.approx(best * rate)
        assert_close(moved.state_dict(), steps[best].state_dict())
        picks.add(best)
    assert picks >= {0.5, 1.5}


@pytest.mark.parametrize("rate", [0.00999, 0.01, 5.0])
def test_no_step_passes_the_upper_bound(rate):
    call = tiny("RBM"), torch.ones(3, 4), Gibbs(10), 1000
    moved, used = adaptive_step(*call, rate, enhanced=False, upper_bound=0.01)
    assert used == pytest.approx(0.01) and used <= 0.01
    assert_close(moved.state_dict(), adaptive_step(*call, 0.01, enhanced=False).state_dict())


def test_bad_arguments_are_named_before_anything_moves():
    model = tiny("DBM")
    sgd, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    loss = fastrbm.ContrastiveLoss(model, Gibbs())
    with pytest.raises(TypeError, match=r"loss\.phases after a call"):
        EnhancedGradient(model, sgd).step(loss.phases)
    loss(torch.ones(3, 4)).backward()
    with pytest.raises(ValueError, match=r"phases.data\[2\] must be a tensor of shape \(rows, 2\)"):
        EnhancedGradient(model, sgd).step(Phases([torch.ones(3, 4)], loss.phases.model))
    with pytest.raises(ValueError, match="batch must have a column for each"):
        AdaptiveRate(model, sgd, upper_bound=1).step(loss.phases, torch.ones(3, 5))
    with pytest.raises(TypeError, match="must be a torch optimiser"):
        EnhancedGradient(model, torch.optim.SGD)
    with pytest.raises(ValueError, match="holds none of model's parameters"):
        EnhancedGradient(tiny("DBM"), sgd)
    with pytest.raises(ValueError, match="holds none of model's parameters"):
        AdaptiveRate(tiny("DBM"), sgd, upper_bound=1)
    with pytest.raises(ValueError, match="upper_bound must be finite and positive"):
        AdaptiveRate(model, sgd, upper_bound=0)
    oracle.assert_identical(model.state_dict(), before)
