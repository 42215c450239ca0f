"""A stack of any layers in the estimators, the samplers and a user's own model."""

import math

import pytest
import torch
from quadrature import FINITE, KINDS, Binomial, Exact
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import fastrbm
from fastrbm import Stack, ops

SHALLOW = [("bernoulli", x) for x in KINDS[1:]] + [(x, "bernoulli") for x in KINDS[3:]]
SHALLOW += [("categorical", "drelu"), ("gaussian", "gaussian"), ("gaussian", "drelu")]
SHALLOW += [("gaussian", "binomial"), ("drelu", "categorical")]
DEEP = [("spin", x, y) for x, y in zip(KINDS, KINDS[1:] + KINDS[:1], strict=True)]
DEEP += [("categorical", "drelu", "bernoulli", "gaussian")]
every_stack = pytest.mark.parametrize("kinds", SHALLOW + DEEP, ids="-".join)


def exact_of(kinds, dtype=torch.float32):
    return Exact(kinds, (2, 2, 1, 1)[: len(kinds)], dtype, scaled=len(set(kinds)) > 1)


class Holder(fastrbm.BoltzmannMachine):
    def __init__(self, stack):
        super().__init__()
        self.leaves = nn.ParameterList(x.detach().clone() for x in tree_leaves(stack))
        self.like = stack

    def stack(self):
        leaves = iter(self.leaves)
        return tree_map(lambda _: next(leaves), self.like)


@every_stack
def test_log_z_is_exact_or_estimated_well(kinds):
    exact = exact_of(kinds)
    if {*kinds[::2]} <= {*FINITE} or {*kinds[1::2]} <= {*FINITE}:
        assert fastrbm.exact_log_z(exact.stack) == pytest.approx(exact.log_z.item(), abs=1e-5)
    else:
        with pytest.raises(ValueError, match=r"Estimate log Z with fastrbm\.ais"):
            fastrbm.exact_log_z(exact.stack)
    estimate = fastrbm.ais(exact.stack, n_steps=40, n_chains=200)
    assert estimate.stderr < 0.02
    assert abs(estimate.log_z - exact.log_z) < 4 * estimate.stderr + 1e-4


@every_stack
def test_tempering_keeps_the_exact_moments(kinds):
    exact, sampler = exact_of(kinds), fastrbm.ParallelTempering(3)
    state, _ = sampler.step(exact.stack, sampler.init(exact.stack, 2000), repeats=10)
    assert exact.errors(*sampler.joint(state)[:2]).max() < 4.5


@pytest.mark.parametrize("kinds", [SHALLOW[3], ("gaussian", "drelu"), DEEP[2]], ids="-".join)
def test_samples_have_the_exact_moments(kinds):
    exact = exact_of(kinds)
    assert exact.errors(exact.stack.sample(500)).max() < 4.5


def test_a_trajectory_of_stacks_samples_the_last():
    exact = exact_of(("spin", "drelu"))
    half = Stack([0.5 * exact.weights[0]], exact.stack.layers)
    sampler = fastrbm.TrajectoryTempering(fastrbm.Trajectory([half, exact.stack]))
    state, _ = sampler.step(exact.stack, sampler.init(exact.stack, 2000), repeats=4)
    assert exact.errors(*sampler.joint(state)).max() < 4.5


@every_stack
def test_a_model_bounds_and_imputes_as_the_table_says(kinds):
    exact = exact_of(kinds, torch.float64)
    model, log_z = Holder(exact.stack), exact.log_z.item()
    row = exact.even[0][exact.chances.argmax()]
    shares = exact.chances * (exact.even[0][:, 0] == row[0])
    is_first, tolerance = torch.tensor([True, False]), 0.03
    if kinds[0] != "categorical":
        mean = shares @ exact.even[0][:, 1] / shares.sum()
        assert abs(model.impute(row, is_first, steps=12)[1] - mean) < tolerance
    assert model.impute(row, is_first, mean_field=True, sample=True, steps=3)[0] == row[0]
    if kinds[0] in (*FINITE, "binomial"):
        whole = exact.chances[(exact.even[0] == row).all(1)].sum().log()
        assert -1e-9 < whole - model.elbo(row, log_z=log_z) < (0.2 if len(kinds) > 2 else 1e-9)
        assert 0 < shares.sum().log() - model.elbo(row, log_z=log_z, observed=is_first) < 0.3
    assert_close(model.free_energy(row), exact.stack.free_energy(row))
    assert model.reconstruct(row).shape[0] == 2


@pytest.mark.parametrize("kinds", [("spin", x) for x in KINDS] + DEEP, ids="-".join)
def test_the_loss_has_no_gradient_on_the_models_own_samples(kinds):
    """For a deep machine that holds only as far as its mean field is right."""
    exact = exact_of(kinds)
    model, rows = Holder(exact.stack), torch.multinomial(exact.chances, 20_000, replacement=True)
    loss = fastrbm.ContrastiveLoss(model, fastrbm.Gibbs(3))
    loss(exact.even[0][rows]).backward()
    assert max(x.grad.abs().max() for x in model.parameters()) < (0.05 if len(kinds) < 3 else 0.2)


def test_gradients_and_transforms_reach_a_stacks_tensors():
    exact, visible = exact_of(("spin", "drelu")), torch.ones(2)
    grads = torch.func.grad(Stack.free_energy)(exact.stack, visible)
    wanted = torch.autograd.grad(exact.stack.free_energy(visible), tree_leaves(exact.stack))
    assert_close(tree_leaves(grads), wanted)


@pytest.mark.parametrize(
    ("weights", "layers", "error", "message"),
    [
        ([torch.ones(2, 3)], [ops.Spin(0.0)], ValueError, "must have 2 entries"),
        ([torch.ones(2, 3)], [ops.Spin(0.0), "relu"], TypeError, r"must be an ops\.Unit"),
        ([torch.ones(2, 3)], [ops.Spin(torch.ones(3))] * 2, ValueError, r"layers\[0\]\.bias"),
    ],
)
def test_a_stack_is_checked_as_it_is_built(weights, layers, error, message):
    with pytest.raises(error, match=message):
        Stack(weights, layers)


def test_a_batch_of_models_has_no_one_log_z():
    stack = Stack([torch.ones(2, 3)], [ops.Spin(torch.zeros(5, 2)), ops.Spin(0.0)])
    with pytest.raises(ValueError, match="differ by row"):
        fastrbm.exact_log_z(stack)


class Exponential(ops.Unit):
    def energy(self, x):
        return x

    def log_partition(self, input):
        return -(1 - input).log()

    def mean(self, input):
        return 1 / (1 - input)

    def sample(self, input, uniform):
        return -uniform.log() * self.mean(input)


USES = [
    lambda x: fastrbm.ais(x, n_steps=10),
    lambda x: x.sample(2),
    lambda x: fastrbm.Gibbs().init(x, 2),
    lambda x: fastrbm.ParallelTempering(2).init(x, 2),
    lambda x: Holder(x).impute(torch.tensor([1, math.nan])),
    lambda x: fastrbm.ContrastiveLoss(Holder(x), fastrbm.Gibbs()),
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("layers", "limit", "reason"),
    [
        ([ops.Gaussian(0.0, 4.0), ops.Gaussian(0.0, 1.0)], 0.25, "spectral norm of 1.01"),
        ([ops.Gaussian(0.0, 1.0, scale=2.0), ops.DReLU(0.0, 0.0, 9.0, 4.0)], 0.5, "of 1.01"),
        ([ops.Spin(0.0), Exponential()], 0.5, "no finite log_partition"),
        ([ops.Gaussian(0.0, 1.0), Exponential()], 0.01, "heavier tails"),
    ],
)
def test_a_z_that_can_be_infinite_is_refused_with_the_reason(layers, limit, reason, use):
    with pytest.raises(ValueError, match=f"Z can be infinite.*{reason}"):
        use(Stack([torch.full((2, 2), 1.01 * limit)], layers))
    if "heavier" not in reason:
        Stack([torch.full((2, 2), 0.99 * limit)], layers).certify()


def test_the_weights_on_both_sides_of_a_layer_count_together():
    layers, weight = [ops.Gaussian(0.0, 1.0)] * 3, torch.full((1, 1), 0.72)
    Stack([weight, 0.95 * weight], layers).certify()
    with pytest.raises(ValueError, match=r"spectral norm of 1\.02"):
        Stack([weight, weight], layers).certify()


def test_fit_refuses_a_model_whose_z_it_could_make_infinite():
    with pytest.raises(ValueError, match="layers 0 and 1 are both unbounded"):
        fastrbm.fit(Holder(exact_of(("gaussian", "drelu")).stack), torch.randn(40, 2), epochs=1)


class Counts(fastrbm.BoltzmannMachine):
    """Binomial visibles, and weights of low rank."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Parameter(0.1 * torch.randn(x)) for x in [(6, 2), (2, 3)])
        self.visible, self.hidden = (nn.Parameter(torch.zeros(n)) for n in (6, 3))

    def stack(self):
        layers = [Binomial(self.visible, 3), ops.Bernoulli(self.hidden)]
        return Stack([self.left @ self.right], layers)


def counts(n):
    """Return rows of two kinds, and their true log-probabilities."""
    chances = torch.tensor([[0.2] * 3 + [0.7] * 3, [0.8] * 3 + [0.3] * 3])
    law = torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(torch.tensor([0.7, 0.3])),
        torch.distributions.Independent(torch.distributions.Binomial(3, chances), 1),
    )
    return (rows := law.sample([n])), law.log_prob(rows)


def test_fit_trains_a_users_model_of_a_users_units():
    model, (rows, _), (held, best) = Counts(), counts(2000), counts(2000)
    fastrbm.fit(model, rows, epochs=6, sampler=fastrbm.Gibbs(1), progress=False)
    found = model.log_prob(held, log_z=fastrbm.exact_log_z(model))
    assert found.mean() > best.mean() - 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"gradient": "enhanced"},
        {"gradient": "whitened", "l1_squared": 0.01},
        {"adaptive_rate": True},
        {"sampler": fastrbm.ParallelTempering(3)},
        {"sampler": fastrbm.TrajectoryTempering()},
        {"persistent": False},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "kinds", [("spin", "categorical"), DEEP[1], ("spin", "spin", "drelu")], ids="-".join
)
def test_each_way_to_fit_raises_the_likelihood_of_any_stack(kinds, options):
    model, rows = Holder(exact_of(kinds).stack), (torch.rand(64, 2) < 0.9) * 2.0 - 1
    model.like = tree_map(Tensor.detach, model.like)

    def score():
        return model.elbo(rows, log_z=fastrbm.exact_log_z(model)).mean()

    before, options = score(), {"sampler": fastrbm.Gibbs()} | options
    fastrbm.fit(model, rows, epochs=3, learning_rate=0.03, progress=False, **options)
    assert score() > before + 0.02


def test_weight_decay_reaches_weights_that_are_computed():
    norms = []
    for decay in (0, 10):
        torch.manual_seed(0)
        fastrbm.fit(model := Counts(), counts(200)[0], epochs=3, weight_decay=decay, progress=False)
        norms.append(model.stack().weights[0].norm())
    assert norms[1] < 0.3 * norms[0]


class Far(fastrbm.BoltzmannMachine):
    def __init__(self, lowest):
        super().__init__()
        self.lowest, self.weight = lowest, nn.Parameter(0.01 * torch.randn(4, 2))
        self.bias, self.log, self.hidden = (nn.Parameter(torch.zeros(n)) for n in (4, 4, 2))

    def stack(self):
        layers = [self.lowest(self.bias, self.log.exp()), ops.Bernoulli(self.hidden)]
        return Stack([self.weight], layers)


@pytest.mark.parametrize(
    "lowest",
    [
        lambda bias, _: ops.Gaussian(bias, 1.2),
        lambda bias, variance: ops.Gaussian(bias, variance, scale=1 / variance),
        lambda bias, _: ops.ReLU(bias, 1.0),
    ],
)
def test_a_users_real_visibles_start_at_data_that_lies_far_from_zero(lowest):
    model, rows = Far(lowest), 100 + torch.randn(400, 4)
    fastrbm.fit(model, rows, epochs=3, sampler=fastrbm.Gibbs(), progress=False)
    best = torch.distributions.Normal(100, 1).log_prob(rows).sum(1).mean()
    assert model.log_prob(rows, log_z=fastrbm.exact_log_z(model)).mean() > best - 0.2


class Levels(ops.Unit):
    """Its energy is finite anywhere, and its table is no parameter."""

    def __init__(self, scale):
        self._values, self.scale = torch.tensor([-1.0, 0, 1]), scale

    def energy(self, x):
        return self.scale * x**2

    def _logits(self, input):
        return input[..., None] * self._values - self.energy(self._values)

    def log_partition(self, input):
        return self._logits(input).logsumexp(-1)

    def mean(self, input):
        return self._logits(input).softmax(-1) @ self._values

    def sample(self, input, uniform):
        return (self._logits(input).softmax(-1).cumsum(-1)[..., :2] < uniform[..., None]).sum(
            -1
        ) - 1


def test_a_unit_may_have_tables_and_read_its_scale():
    stack = Stack([torch.randn(3, 2)], [Levels(0.5), ops.Bernoulli(0.0)])
    every = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 3)
    exact, sampler = (-stack.free_energy(every)).logsumexp(0), fastrbm.ParallelTempering(2)
    assert abs(fastrbm.exact_log_z(stack) - exact) < 1e-5
    assert abs(fastrbm.ais(stack, n_steps=50).log_z - exact) < 0.03
    assert stack.sample(50, steps=2, sampler=sampler).unique().tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("lowest", "bad"),
    [(lambda *_: Levels(0.5), 7), (lambda x, _: Binomial(x, 3), 4), (ops.ReLU, -1)],
)
def test_a_value_that_the_visibles_cannot_take_is_named(lowest, bad):
    model, rows = Far(lowest), torch.ones(40, 4)
    rows[5, 2] = bad
    for call in (
        lambda: fastrbm.fit(model, rows, epochs=1),
        lambda: model.log_prob(rows, log_z=0),
        lambda: model.stack().log_prob(rows, log_z=0),
        lambda: model.impute(rows),
        lambda: fastrbm.ContrastiveLoss(model, fastrbm.Gibbs())(rows),
    ):
        with pytest.raises(ValueError, match=f"can take, but row 5, column 2 is {bad}"):
            call()


def test_a_fresh_model_of_your_own_compiles():
    model, rows = Far(ops.Gaussian), torch.randn(3, 4)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(rows), model(rows))
